"""Greedy answers to many prompts: in batches, with the tokens that they start with computed once.

A batch is padded on the left, so every row keeps its own distances, which sliding windows need. Its first columns are
not computed: each row takes them from the shared prefix's keys and values, moved right by its padding.
"""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from anytune.data.chat.generation import Replies
from anytune.hardware.memory import is_out_of_memory
from anytune.hardware.self_tests import agree, attempt
from anytune.inference.generation import Stops, Written, generate
from anytune.models.families import largest_over_layers
from anytune.models.network import Network
from anytune.models.overflow import may_upcast, upcast
from anytune.models.rotary import depends_on_length
from anytune.nn.instances import parameter_names, running_device
from anytune.notices import count, notify

_MOST_ROWS = 32
# Prompts are read this many tokens at a time, which bounds the activations.
_TOKENS_IN_A_CALL = 1024
# Rows are sorted by length within so many, so that answers come nearly in order.
_ROWS_SORTED = 256
# An answer that has begun gets this many tokens, however late it is.
_LEAST_TOKENS = 12


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    most_new_tokens: int


class _Batch:
    """Rows that are being continued, and their keys and values."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], prefix: "_Batch | None" = None) -> None:
        """Every prompt goes on after the one row of `prefix`."""
        self.model, self.cache = model, DynamicCache()
        device, width = running_device(model.get_input_embeddings()), max(map(len, prompts))
        pads = torch.tensor([width - len(ids) for ids in prompts], device=device)
        padded = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts], device=device)
        self.positions = torch.arange(width, device=device) - pads[:, None]
        known, columns = 0 if prefix is None else prefix.positions.shape[1], max(_TOKENS_IN_A_CALL // len(prompts), 1)
        sources = self.positions[:, :known].clamp(min=0)
        for index, layer in enumerate(() if prefix is None else prefix.cache.layers):
            self.cache.update(*(x[0][:, sources].transpose(0, 1) for x in (layer.keys, layer.values)), index)
        for start in range(known, width, columns):
            self._read(padded[:, start : start + columns], min(start + columns, width))

    def _read(self, tokens: Tensor, end: int) -> None:
        self.logits: Tensor = self.model(
            input_ids=tokens,
            attention_mask=(self.positions[:, :end] >= 0).long(),
            position_ids=self.positions[:, end - tokens.shape[1] : end].clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
            # transformers is renaming this argument.
            **{"cache" if "cache" in parameter_names(self.model) else "past_key_values": self.cache},
        ).logits[:, -1]

    def go_on(self, rows: list[int], tokens: list[int]) -> None:
        """Keep only `rows`, and give each its next token."""
        if len(rows) < len(self.positions):
            kept = torch.tensor(rows, device=self.positions.device)
            self.cache.batch_select_indices(kept)
            self.positions = self.positions[kept]
        self.positions = torch.cat([self.positions, self.positions[:, -1:] + 1], 1)
        self._read(self.positions.new_tensor(tokens)[:, None], self.positions.shape[1])


@torch.no_grad()
def _matches_single_rows(model: Any, dtype: torch.dtype) -> bool:
    shared = [11, 23, 42]
    rows = [[*shared, 57], [*shared, 64, 31, 75, 19, 88], [*shared, 97, 45]]
    batch = _Batch(model, rows, _Batch(model, [shared]))
    batch.go_on([0, 2], [36, 36])
    alone = [model(input_ids=batch.positions.new_tensor([[*ids, 36]]), use_cache=False) for ids in rows[::2]]
    return agree(batch.logits, [output.logits[0, -1] for output in alone], dtype)


def why_not_batched(network: Network) -> str:
    """Why this model must answer a row at a time; "" if it need not."""
    config = network.model.config.get_text_config(decoder=True)
    if depends_on_length(config):
        return "its RoPE depends on the longest row of a batch"
    if network.packing == "single":
        return network.packing_reason
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of {min(others)}"
    if network.packing != "flat" and (failure := attempt(_matches_single_rows, network.model, network.dtype).failure):
        return f"a padded batch is off: {failure}"
    return ""


def tokens_that_fit(network: Network, spare_bytes: int) -> int:
    """Their keys and values take a quarter of those bytes, which leaves room for activations and copies."""
    config = network.model.config.get_text_config(decoder=True)
    heads = largest_over_layers(config, "num_attention_heads", 1)
    head_size = largest_over_layers(config, "head_dim", largest_over_layers(config, "hidden_size", 4096) // heads)
    width = largest_over_layers(config, "num_key_value_heads", heads) * head_size
    return spare_bytes // 4 // (2 * width * getattr(config, "num_hidden_layers", 32) * torch.float32.itemsize)


class _WidenedError(Exception):
    """fp16 overflowed, and the model now computes in fp32."""


class Answerer:
    def __init__(self, network: Network, replies: Replies, most_tokens: int) -> None:
        """A batch holds keys and values for `most_tokens`, unless one row alone needs more."""
        self.model, self.replies, self._most_tokens = network.model.eval(), replies, most_tokens
        self.why_not_batched, self._stops = why_not_batched(network), Stops(network.model, replies)
        self._deadline = math.inf
        config = network.model.config.get_text_config(decoder=True)
        self.context: float = getattr(config, "max_position_embeddings", None) or math.inf

    def answers(self, prompts: Sequence[Prompt], seconds: float = math.inf) -> Iterator[tuple[int, Written]]:
        """Each prompt's index and answer, as it ends. After `seconds`, those under way are cut and no more begin."""
        self._deadline = time.monotonic() + seconds
        for start in range(0, len(prompts), _ROWS_SORTED):
            waiting = dict(enumerate(prompts[start : start + _ROWS_SORTED], start))
            yield from self._singly(waiting) if self.why_not_batched else self._in_batches(waiting)
            if self._is_late():
                return

    def _is_late(self, tokens: int = _LEAST_TOKENS) -> bool:
        return tokens >= _LEAST_TOKENS and time.monotonic() >= self._deadline

    def _singly(self, waiting: dict[int, Prompt]) -> Iterator[tuple[int, Written]]:
        for index, prompt in waiting.items():
            ids = torch.tensor([prompt.ids], device=running_device(self.model.get_input_embeddings()))
            yield index, generate(self.model, ids, self.replies, prompt.most_new_tokens, is_late=self._is_late)
            if self._is_late():
                return

    @torch.no_grad()
    def _in_batches(self, waiting: dict[int, Prompt]) -> Iterator[tuple[int, Written]]:
        # Each prompt keeps its last token, whose logits start the answer.
        shared = shared_start([prompt.ids[:-1] for prompt in waiting.values()]) if len(waiting) > 1 else []
        prefix = None
        while rows := self._next_rows(waiting):
            try:
                prefix = prefix or (_Batch(self.model, [shared]) if shared else None)
                for index, written in self._continued(rows, prefix):
                    del waiting[index]
                    yield index, written
                if self._is_late():
                    return
            except _WidenedError:
                prefix = None
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self._most_tokens = _held_tokens(list(rows.values())) // 2
                notify(f"answering {count(len(rows), 'row')} at once ran out of memory, so fewer are taken.")

    def _next_rows(self, waiting: dict[int, Prompt]) -> dict[int, Prompt]:
        """The shortest that fit, which need the least padding."""
        rows: dict[int, Prompt] = {}
        for index in sorted(waiting, key=lambda index: len(waiting[index].ids))[:_MOST_ROWS]:
            held = _held_tokens([*rows.values(), waiting[index]])
            # Padding counts as context in some models.
            if rows and held > min(self._most_tokens, (len(rows) + 1) * self.context):
                break
            rows[index] = waiting[index]
        return rows

    def _continued(self, rows: dict[int, Prompt], prefix: _Batch | None) -> Iterator[tuple[int, Written]]:
        batch = _Batch(self.model, [prompt.ids for prompt in rows.values()], prefix)
        written: dict[int, list[int]] = {index: [] for index in rows}
        for length in itertools.count(1):
            if may_upcast(self.model) and not batch.logits.isfinite().all() and upcast(self.model):
                raise _WidenedError
            going_on, is_late = [], self._is_late(length)
            for row, (index, token) in enumerate(zip(list(written), batch.logits.argmax(-1).tolist(), strict=True)):
                written[index].append(token)
                if is_late or length == rows[index].most_new_tokens or self._stops.end(written[index]):
                    yield index, self._stops.written(written.pop(index))
                else:
                    going_on.append(row)
            if not going_on:
                return
            batch.go_on(going_on, [tokens[-1] for tokens in written.values()])


def _held_tokens(prompts: Sequence[Prompt]) -> int:
    return len(prompts) * (max(len(x.ids) for x in prompts) + max(x.most_new_tokens for x in prompts))


def shared_start(rows: Sequence[list[int]]) -> list[int]:
    pairs = zip(min(rows), max(rows), strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
