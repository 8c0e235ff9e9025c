"""Generates completions that stop where training taught the model to stop.

`generate` continues one prompt, greedy or sampled, through transformers. `BatchGenerator` continues many greedily, and
computes their shared prefix once.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, StoppingCriteria, TextStreamer

from anytune.data.chat.generation import ReplyParser
from anytune.hardware.memory import is_out_of_memory
from anytune.hardware.self_tests import agree
from anytune.inference.sampling import Sampler
from anytune.model_types import CausalLM
from anytune.models.families import largest_over_layers
from anytune.models.linears import matmul_dtype
from anytune.models.network import Network
from anytune.models.overflow import may_upcast, upcast
from anytune.models.own_layers import why_self_test_fails
from anytune.models.rotary import depends_on_length, forget_longer_rows
from anytune.nn.instances import parameter_names, running_device
from anytune.notices import count, notify

_MOST_ROWS = 32
# Prompts are prefilled this many tokens at a time, which bounds the activations.
_TOKENS_IN_A_CALL = 1024
# Prompts are sorted by length within windows of this size, so that completions come nearly in order.
_ROWS_SORTED = 256
# A completion that has begun gets this many tokens, even after the deadline.
_LEAST_TOKENS = 12
# Each new token makes a new shape, for which cuDNN's attention would take a second to build a plan.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    max_new_tokens: int


class Completion(NamedTuple):
    text: str
    # False if a limit on tokens or time cut the completion short.
    finished: bool


class _Stops:
    """The tokens and strings that end a completion: the chat template's, and the checkpoint's end tokens."""

    def __init__(self, model: CausalLM, replies: ReplyParser) -> None:
        own = model.generation_config.eos_token_id
        self.replies = replies
        self.ids = sorted((replies.stop_ids | set(own if isinstance(own, list) else [own])) - {None})

    def has_ended(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these generated tokens ends the completion."""
        return tokens[-1] in self.ids or self.replies.has_stopped(tokens)

    def completion(self, tokens: Sequence[int]) -> Completion:
        is_unknown_to_template = tokens[-1] in self.ids and tokens[-1] not in self.replies.stop_ids
        return Completion(
            self.replies.decoded(tokens[:-1] if is_unknown_to_template else tokens), self.has_ended(tokens)
        )


@torch.no_grad()
@sdpa_kernel(_NOT_CUDNN)
def generate(
    model: CausalLM,
    prompt: Tensor,
    replies: ReplyParser,
    max_new_tokens: int,
    on_text: Callable[[str], None] | None = None,
    sampler: Sampler | None = None,
    is_late: Callable[[int], bool] = lambda tokens: False,
) -> Completion:
    """The completion of `prompt` [1, tokens]. `is_late` gets the number of new tokens, and may cut it short."""
    stops, length, own_config = _Stops(model, replies), prompt.shape[1], model.generation_config
    streamer = None if on_text is None else _Streamer(stops, on_text)
    # The config is replaced, since transformers would fill any gaps with the checkpoint's sampling and penalties.
    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=stops.ids, pad_token_id=min(stops.ids, default=0)
    )

    def go_on_from(ids: Tensor) -> Tensor:
        forget_longer_rows(model, ids.shape[1])
        processors: list[LogitsProcessor] = [_Finite()] if may_upcast(model) else []
        if sampler is not None:
            processors.append(_Drawn(sampler))
        if streamer is not None:
            streamer.next_tokens_are_prompt = True
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length + max_new_tokens - ids.shape[1],
            logits_processor=processors,
            stopping_criteria=[_Ending(lambda tokens: stops.has_ended(tokens) or is_late(len(tokens)), length)],
            streamer=streamer,
        )

    try:
        output = go_on_from(prompt)
    except _OverflowError as overflow:
        upcast(model)
        output = go_on_from(overflow.args[0])
    finally:
        model.generation_config = own_config
    return stops.completion(output[0, length:].tolist())


class _OverflowError(Exception):
    """The logits overflowed fp16. The argument is the tokens so far."""


class _Finite(LogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.isfinite().all():
            raise _OverflowError(input_ids)
        return scores


class _Drawn(LogitsProcessor):
    """Masks every token but the one that the sampler draws, so that greedy search takes that one."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        only = torch.full_like(scores, -torch.inf)
        only[0, self.sampler.draw(scores[0])] = 0
        return only


class _Ending(StoppingCriteria):
    def __init__(self, has_ended: Callable[[list[int]], bool], prompt_length: int) -> None:
        self.has_ended, self.prompt_length = has_ended, prompt_length

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        return torch.tensor([self.has_ended(input_ids[0, self.prompt_length :].tolist())], device=input_ids.device)


class _Streamer(TextStreamer):
    """Passes text on a whole word at a time, so that a stop string is never shown in part."""

    def __init__(self, stops: _Stops, on_text: Callable[[str], None]) -> None:
        super().__init__(stops.replies.tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.stops, self.on_text = stops, on_text

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or value.item() not in self.stops.ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(self.stops.replies.shown(text))


class _Batch:
    """Prompts that are being continued, with their KV cache.

    The batch is padded on the left, so every row keeps its own distances, which sliding windows need. Its first columns
    are not computed: each row takes them from the shared prefix's cache, moved right by the row's padding.
    """

    def __init__(self, model: CausalLM, prompts: Sequence[list[int]], prefix: "_Batch | None" = None) -> None:
        """Every prompt starts with the tokens of `prefix`, which is a batch of one row."""
        self.model, self.cache = model, DynamicCache()
        device, width = running_device(model.get_input_embeddings()), max(map(len, prompts))
        pads = torch.tensor([width - len(ids) for ids in prompts], device=device)
        padded = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts], device=device)
        self.positions = torch.arange(width, device=device) - pads[:, None]
        known = 0 if prefix is None else prefix.positions.shape[1]
        columns = max(_TOKENS_IN_A_CALL // len(prompts), 1)
        sources = self.positions[:, :known].clamp(min=0)
        for index, layer in enumerate(() if prefix is None else prefix.cache.layers):
            self.cache.update(*(x[0][:, sources].transpose(0, 1) for x in (layer.keys, layer.values)), index)
        for start in range(known, width, columns):
            self._forward(padded[:, start : start + columns], min(start + columns, width))

    @sdpa_kernel(_NOT_CUDNN)
    def _forward(self, tokens: Tensor, end: int) -> None:
        self.logits: Tensor = self.model(
            input_ids=tokens,
            attention_mask=(self.positions[:, :end] >= 0).long(),
            position_ids=self.positions[:, end - tokens.shape[1] : end].clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
            # transformers is renaming this argument.
            **{"cache" if "cache" in parameter_names(self.model) else "past_key_values": self.cache},
        ).logits[:, -1]

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Keep only `rows`, and give each its next token."""
        if len(rows) < len(self.positions):
            kept = torch.tensor(rows, device=self.positions.device)
            self.cache.batch_select_indices(kept)
            self.positions = self.positions[kept]
        self.positions = torch.cat([self.positions, self.positions[:, -1:] + 1], 1)
        self._forward(self.positions.new_tensor(tokens)[:, None], self.positions.shape[1])


@torch.no_grad()
def _matches_single_rows(model: CausalLM) -> bool:
    shared = [11, 23, 42]
    rows = [[*shared, 57], [*shared, 64, 31, 75, 19, 88], [*shared, 97, 45]]
    batch = _Batch(model, rows, _Batch(model, [shared]))
    batch.advance([0, 2], [36, 36])
    alone = [model(input_ids=batch.positions.new_tensor([[*ids, 36]]), use_cache=False) for ids in rows[::2]]
    return agree(batch.logits, [output.logits[0, -1] for output in alone], matmul_dtype(model.get_decoder()))


def why_not_batched(network: Network) -> str:
    """Why this model must generate for one prompt at a time; "" if it need not."""
    config = network.model.config.get_text_config(decoder=True)
    if depends_on_length(config):
        return "its RoPE depends on the longest row of a batch"
    if network.packing == "single":
        return network.packing_reason
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of {min(others)}"
    if network.packing != "flat" and (failure := why_self_test_fails(_matches_single_rows, network.model)):
        return f"a padded batch is off: {failure}"
    return ""


def tokens_that_fit(network: Network, spare_bytes: int) -> int:
    """The tokens whose KV cache takes a quarter of `spare_bytes`. The rest is left for activations and copies."""
    config = network.model.config.get_text_config(decoder=True)
    heads = largest_over_layers(config, "num_attention_heads", 1)
    head_size = largest_over_layers(config, "head_dim", largest_over_layers(config, "hidden_size", 4096) // heads)
    width = largest_over_layers(config, "num_key_value_heads", heads) * head_size
    return spare_bytes // 4 // (2 * width * getattr(config, "num_hidden_layers", 32) * torch.float32.itemsize)


class _UpcastError(Exception):
    """fp16 overflowed, and the model now computes in fp32."""


class BatchGenerator:
    """Greedy completions of many prompts, each the same as if its prompt ran alone."""

    def __init__(self, network: Network, replies: ReplyParser, cache_tokens: int) -> None:
        """A batch's KV cache holds at most `cache_tokens`, unless one row alone needs more."""
        self.model, self.replies, self._cache_tokens = network.model.eval(), replies, cache_tokens
        self.why_not_batched, self._stops = why_not_batched(network), _Stops(network.model, replies)
        self._deadline = math.inf
        config = network.model.config.get_text_config(decoder=True)
        self.context: float = getattr(config, "max_position_embeddings", None) or math.inf

    def completions(self, prompts: Sequence[Prompt], seconds: float = math.inf) -> Iterator[tuple[int, Completion]]:
        """Each prompt's index and completion, as it ends. After `seconds`, running ones are cut and no more begin."""
        self._deadline = time.monotonic() + seconds
        for start in range(0, len(prompts), _ROWS_SORTED):
            waiting = dict(enumerate(prompts[start : start + _ROWS_SORTED], start))
            yield from self._singly(waiting) if self.why_not_batched else self._in_batches(waiting)
            if self._is_late():
                return

    def _is_late(self, tokens: int = _LEAST_TOKENS) -> bool:
        return tokens >= _LEAST_TOKENS and time.monotonic() >= self._deadline

    def _singly(self, waiting: dict[int, Prompt]) -> Iterator[tuple[int, Completion]]:
        for index, prompt in waiting.items():
            ids = torch.tensor([prompt.ids], device=running_device(self.model.get_input_embeddings()))
            yield index, generate(self.model, ids, self.replies, prompt.max_new_tokens, is_late=self._is_late)
            if self._is_late():
                return

    @torch.no_grad()
    def _in_batches(self, waiting: dict[int, Prompt]) -> Iterator[tuple[int, Completion]]:
        # Each prompt keeps its last token, whose logits start the completion.
        shared = common_prefix([prompt.ids[:-1] for prompt in waiting.values()]) if len(waiting) > 1 else []
        prefix = None
        while rows := self._next_rows(waiting):
            try:
                prefix = prefix or (_Batch(self.model, [shared]) if shared else None)
                for index, completion in self._continued(rows, prefix):
                    del waiting[index]
                    yield index, completion
                if self._is_late():
                    return
            except _UpcastError:
                prefix = None
            except (RuntimeError, MemoryError) as error:
                if len(rows) == 1 or not is_out_of_memory(error):
                    raise
                self._cache_tokens = _cached_tokens(list(rows.values())) // 2
                notify(f"generating for {count(len(rows), 'row')} at once ran out of memory, so batches shrink.")

    def _next_rows(self, waiting: dict[int, Prompt]) -> dict[int, Prompt]:
        """The next batch: the shortest prompts that fit, which need the least padding."""
        rows: dict[int, Prompt] = {}
        for index in sorted(waiting, key=lambda index: len(waiting[index].ids))[:_MOST_ROWS]:
            cached = _cached_tokens([*rows.values(), waiting[index]])
            # Padding counts as context in some models.
            if rows and cached > min(self._cache_tokens, (len(rows) + 1) * self.context):
                break
            rows[index] = waiting[index]
        return rows

    def _continued(self, rows: dict[int, Prompt], prefix: _Batch | None) -> Iterator[tuple[int, Completion]]:
        batch = _Batch(self.model, [prompt.ids for prompt in rows.values()], prefix)
        generated: dict[int, list[int]] = {index: [] for index in rows}
        for length in itertools.count(1):
            if may_upcast(self.model) and not batch.logits.isfinite().all() and upcast(self.model):
                raise _UpcastError
            going_on, is_late = [], self._is_late(length)
            for row, (index, token) in enumerate(zip(list(generated), batch.logits.argmax(-1).tolist(), strict=True)):
                generated[index].append(token)
                if is_late or length == rows[index].max_new_tokens or self._stops.has_ended(generated[index]):
                    yield index, self._stops.completion(generated.pop(index))
                else:
                    going_on.append(row)
            if not going_on:
                return
            batch.advance(going_on, [tokens[-1] for tokens in generated.values()])


def _cached_tokens(prompts: Sequence[Prompt]) -> int:
    return len(prompts) * (max(len(x.ids) for x in prompts) + max(x.max_new_tokens for x in prompts))


def common_prefix(rows: Sequence[list[int]]) -> list[int]:
    pairs = zip(min(rows), max(rows), strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
