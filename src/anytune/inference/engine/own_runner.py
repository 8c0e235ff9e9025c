"""Runs rows through a model's own layers and transformers' cache.

A model that passes the self-test for it runs its rows as one batch, padded on the left, which rows join and leave. Any
other runs a row at a time: with its own cache if that passes a self-test, and else by reading the whole row again.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import DynamicCache

from anytune.hardware.device import FOR_ANY_SHAPE, send
from anytune.hardware.self_tests import agree
from anytune.images.spans import Spans
from anytune.inference.engine.rows import Request, Row
from anytune.model_types import CausalLM
from anytune.models.linears import compute_of, matmul_dtype
from anytune.models.own_layers import vocabulary_sizes, why_self_test_fails
from anytune.models.rotary import depends_on_length, forget_longer_rows
from anytune.models.vision import known_vision
from anytune.nn.instances import parameter_names, running_device
from anytune.ops.image_layout import positions_on_axes
from anytune.planner.generation import GenerationPlan

# The names under which models take and return their cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# For each layer, keys and values as [rows, heads, columns, head_dim].
_Layers = list[tuple[Tensor, Tensor]]


@sdpa_kernel(FOR_ANY_SHAPE)
def _call(
    model: CausalLM, ids: Sequence[Sequence[int]], lengths: Sequence[int], cache: Any, images: Sequence[Spans] = ()
) -> tuple[Tensor, Any]:
    """The logits after each row's new `ids`, and the cache. With those, the rows have these lengths.

    `images` has each row's. They are read with the whole of their row, and no other.
    """
    device, names = running_device(model.get_input_embeddings()), parameter_names(model)
    name = next((x for x in _CACHE_NAMES if x in names), "")
    positions = torch.arange(-max(lengths), 0, device="cpu") + torch.tensor(lengths, device="cpu")[:, None]
    given = {"input_ids": torch.tensor(ids, device="cpu"), "position_ids": positions[:, -len(ids[0]) :]}
    given |= {"attention_mask": (positions >= 0).long()} if len(set(lengths)) > 1 else {}
    if any(span.grid for spans in images for span in spans):
        by_row = (positions_on_axes(x, range(n)[-len(ids[0]) :]) for x, n in zip(images, lengths, strict=True))
        given["position_ids"] = torch.stack(list(map(torch.from_numpy, by_row)), dim=1)
    arguments: dict[str, Any] = {key: send(x, device) for key, x in given.items() if key in names or key == "input_ids"}
    if any(images) and len(ids[0]) == lengths[0]:
        arguments |= known_vision(model).own_arguments(arguments["input_ids"], *images)
    arguments |= {"logits_to_keep": 1} if "logits_to_keep" in names else {}
    arguments |= {name: cache} if name and cache is not None else {}
    output = model(**arguments, use_cache=bool(name), return_dict=True)
    return output.logits[:, -1].float(), next((output[x] for x in _CACHE_NAMES if x in output), cache)


class SingleRunner:
    """Each row has a cache of the model's own kind, or with `caches` false none."""

    def __init__(self, model: CausalLM, caches: bool) -> None:
        self._model, self._caches = model, caches
        self._cache_of: dict[Row, Any] = {}

    def admit(self, row: Row) -> bool:
        return not self._cache_of and self._cache_of.setdefault(row) is None

    def grow(self, row: Row) -> bool:
        return True

    def release(self, row: Row) -> None:
        del self._cache_of[row]

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        (row,), model, images = rows, self._model, rows[0].request.images
        forget_longer_rows(model, len(row.tokens))
        if not self._caches:
            ids = send(torch.tensor([row.tokens], device="cpu"), running_device(model.get_input_embeddings()))
            arguments = known_vision(model).own_arguments(ids, images) if images else {"input_ids": ids}
            with sdpa_kernel(FOR_ANY_SHAPE):
                return [row], model(**arguments, use_cache=False, return_dict=True).logits[:, -1].float()
        new = row.tokens[0 if (cache := self._cache_of[row]) is None else -1 :]
        logits, self._cache_of[row] = _call(model, [new], [len(row.tokens)], cache, [images])
        return [row], logits


class PaddedRunner:
    """Rows share one cache, padded on the left, so that each keeps its own distances, as sliding windows need."""

    def __init__(self, model: CausalLM, plan: GenerationPlan) -> None:
        self._model, self._plan = model, plan
        self._admitted: set[Row] = set()
        # The rows in the cache, which holds all of their tokens but the last.
        self._rows: list[Row] = []
        self._cache: Any = None
        # The last prompt with its keys and values, which the next one may start like.
        self._last: tuple[list[int], _Layers] = [], []

    def admit(self, row: Row) -> bool:
        self._admitted.add(row)
        if not self.grow(row):
            self.release(row)
        return row in self._admitted

    def grow(self, row: Row) -> bool:
        rows = self._admitted
        return len(rows) == 1 or len(rows) * max(len(x.tokens) for x in rows) <= self._plan.cache_tokens

    def release(self, row: Row) -> None:
        self._admitted.remove(row)
        if row in self._rows:
            kept = [index for index, x in enumerate(self._rows) if x is not row]
            self._rows.remove(row)
            self._cache.batch_select_indices(send(torch.tensor(kept, dtype=torch.int64, device="cpu"), self._device))

    @property
    def _device(self) -> torch.device:
        return running_device(self._model.get_input_embeddings())

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        logits, parts = [], []
        if self._rows:
            lengths = [len(row.tokens) for row in self._rows]
            if self._cache.get_seq_length() >= max(lengths):
                self._cache = _cache_with(_layers_of(self._cache, 1 - max(lengths), None))
            newest, images = [row.tokens[-1:] for row in self._rows], [row.request.images for row in self._rows]
            logits.append(_call(self._model, newest, lengths, self._cache, images)[0])
            parts.append(_layers_of(self._cache))
        if joining := [row for row in rows if row not in self._rows]:
            for row in joining:
                logits.append(self._prefill(row.tokens, row.request.images))
                parts.append(self._last[1])
            self._rows += joining
            width = max(len(row.tokens) for row in self._rows)
            by_layer = (zip(*of_layer, strict=True) for of_layer in zip(*parts, strict=True))
            self._cache = _cache_with([(_stacked(keys, width), _stacked(values, width)) for keys, values in by_layer])
        return list(self._rows), torch.cat(logits)

    def _prefill(self, tokens: list[int], images: Spans) -> Tensor:
        if images:
            logits, _ = _call(self._model, [tokens], [len(tokens)], cache := _cache_with([]), [images])
            # Equal placeholders may stand for another image.
            self._last = tokens[: images[0].start], _layers_of(cache)
            return logits
        earlier, layers = self._last
        shared = len(common_prefix([earlier, tokens[:-1]]))
        cache = _cache_with([(k[:, :, :shared], v[:, :, :shared]) for k, v in layers] if shared else [])
        for start in range(shared, len(tokens), self._plan.step_tokens):
            part = tokens[start : start + self._plan.step_tokens]
            logits, _ = _call(self._model, [part], [start + len(part)], cache)
        self._last = list(tokens), _layers_of(cache)
        return logits


def _layers_of(cache: Any, start: int = 0, end: int | None = None) -> _Layers:
    return [(layer.keys[:, :, start:end], layer.values[:, :, start:end]) for layer in cache.layers]


def _cache_with(layers: _Layers) -> Any:
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def _stacked(parts: Sequence[Tensor], width: int) -> Tensor:
    return torch.cat([F.pad(part, (0, 0, width - part.shape[2], 0)) for part in parts])


def common_prefix(rows: Sequence[list[int]]) -> list[int]:
    pairs = zip(min(rows), max(rows), strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


@torch.no_grad()
def _matches_whole_rows(model: CausalLM, runner: SingleRunner | PaddedRunner) -> bool:
    """A runner's self-test. Rows that start alike join one by one, as far as it takes them, and the longest leaves."""
    prompts = [11, 23, 42, 64, 31, 75, 19, 88], [11, 23, 42, 57], [11, 23, 97, 45, 50], [36]
    running, actual, expected, whole = list[Row](), list[Tensor](), list[Tensor](), SingleRunner(model, caches=False)
    size = min(vocabulary_sizes(model))
    for number, prompt in enumerate(prompts):
        if number == 3:
            runner.release(running.pop(0))
        if runner.admit(row := Row(Request([token % size for token in prompt], 9), lambda _: "")):
            running.append(row)
        for row, logits in zip(*runner.forward(running), strict=True):
            # Some models rule tokens out with their dtype's lowest value, beside which all else would seem to agree.
            actual.append(logits.clamp(min=-1e3))
            expected.append(whole.forward([row])[1][0].clamp(min=-1e3))
            row.tokens.append((36 + number) % size)
    return agree(actual, expected, matmul_dtype(model.get_decoder()))


def _why_fails(model: CausalLM, runner: SingleRunner | PaddedRunner) -> str:
    """The result of a runner's self-test, which the model remembers."""
    results = vars(model).setdefault("runner_self_tests", {})
    if (name := type(runner).__name__) not in results:
        results[name] = why_self_test_fails(lambda model: _matches_whole_rows(model, runner), model)
    return results[name]


def why_no_batches(model: CausalLM) -> str:
    """Why the model's own layers must generate for one row at a time; "" if they need not."""
    config = model.config.get_text_config(decoder=True)
    if compute_of(model).reference:
        return "kernels is 'reference'"
    if depends_on_length(config):
        return "its RoPE depends on the longest row of a batch"
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has layers of {min(others)}"
    plan = GenerationPlan(rows=4, cache_tokens=64, step_tokens=5)
    failure = _why_fails(model, PaddedRunner(model, plan))
    return failure and f"a padded batch is off: {failure}"


def why_no_cache(model: CausalLM) -> str:
    """Why the model's own cache cannot be used; "" if it can."""
    return _why_fails(model, SingleRunner(model, caches=True))
