"""Trains the embedding and head rows of single tokens, and finds the tokens that a model never learned.

The model's vocabulary grows to hold the rows of new tokens.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.model_types import CausalLM
from anytune.models.vocabulary import (
    base_vocabulary_size,
    distinct_embedding_and_head,
    embedding_and_head,
    is_tied,
    resize_vocabulary,
    vocabulary_size,
    why_rows_cannot_train,
)
from anytune.nn.embedding import AdaptableEmbedding, TokenAdapter, token_adapter_of
from anytune.nn.instances import extend, parameter_names, running_device

# The number of rows sampled to learn what an ordinary row looks like.
_SAMPLE = 256
# Reserved and spare rows lie at the ends of a vocabulary, or around the special tokens.
_AT_EACH_END, _AROUND = 128, 8
# Tokens whose rows are compared at once.
_AT_A_TIME = 32
# A row is near zero below this share of the median norm. Trained rows of GPT-2 and SmolLM2 have over 0.5.
_NEAR_ZERO = 0.1
# Two rows are near copies within this share of the median distance from the mean. Unused rows are within 0.07 of each
# other, and trained ones are 0.14 or more apart.
_NEAR_COPY = 0.1
# A single copy proves nothing, since a new token may have been initialised from a trained one.
_MIN_COPIES = 2
# Noise on a new row, as a share of each dimension's deviation: enough to tell rows apart, yet keep a copy's meaning.
_NOISE_ON_MEAN, _NOISE_ON_COPY = 0.5, 0.1
# A token is likely above this many times 1 / vocabulary. Training pushes unseen tokens far below that.
_TIMES_UNIFORM = 10


@dataclass(frozen=True)
class Rows:
    ids: tuple[int, ...]
    values: Tensor  # [ids, width]


@dataclass(frozen=True)
class TokenRows:
    """The part of an adapter that trains single rows of the embedding and head, or resizes them."""

    # By the name of the embedding or the head. A tied head with none of its own has the embedding's.
    trained: dict[str, Rows] = field(default_factory=dict)
    # The complete embedding and head by parameter name, which PEFT stores for a resized model. They give the added
    # rows that do not train.
    resized: dict[str, Tensor] = field(default_factory=dict)
    # The size of the vocabulary, where a fully trained embedding or head states it; otherwise 0.
    size: int = 0

    @property
    def ids(self) -> set[int]:
        return {token for rows in self.trained.values() for token in rows.ids}

    def vocabulary_on(self, model: CausalLM) -> int:
        """The size of the model's vocabulary once it has these rows."""
        stated = max([self.size, *map(len, self.resized.values())])
        return max(stated or base_vocabulary_size(model), max(self.ids, default=-1) + 1)

    def resizes(self, model: CausalLM) -> bool:
        return self.vocabulary_on(model) != base_vocabulary_size(model)


def why_rows_do_not_fit(model: CausalLM, tokens: TokenRows, fully_trained: Collection[str]) -> str:
    """Why a model or meta model cannot take these rows; or "". `fully_trained` names parameters."""
    if not (tokens.trained or tokens.resized or tokens.resizes(model)):
        return ""
    if reason := why_rows_cannot_train(model):
        return f"has rows for single tokens or another vocabulary, which this model cannot take: {reason}"
    own, base, size = embedding_and_head(model), base_vocabulary_size(model), tokens.vocabulary_on(model)
    for name, rows in tokens.trained.items():
        if name not in own:
            return f"has token rows for '{name}', which is neither this model's embedding nor its head"
        if rows.values.shape[1] != (width := own[name].weight.shape[1]):
            return f"has token rows of {rows.values.shape[1]:,} values, but those of '{name}' have {width:,}"
    for name, stored in tokens.resized.items():
        table, _, kind = name.rpartition(".")
        parameter = getattr(own.get(table), kind, None)
        if parameter is None or stored.shape != (size, *parameter.shape[1:]):
            return f"carries a '{name}' that fits neither this model's embedding nor its head"
    used = rows_by_table(model, tokens)
    shares = is_tied(model) and any(x.endswith(".weight") for x in tokens.resized)
    for name in own:
        added = sum(token >= base for token in used[name].ids) if name in used else 0
        if added < size - base and not shares and f"{name}.weight" not in {*tokens.resized, *fully_trained}:
            return f"needs a vocabulary of {size:,}, but '{name}' has {base:,} rows and it does not bring all the rest"
    return ""


def rows_by_table(model: CausalLM, tokens: TokenRows) -> dict[str, Rows]:
    """The rows that the embedding and the head use, by name. A tied head shares the embedding's object."""
    found = dict(tokens.trained)
    if found and is_tied(model):
        embedding, head = embedding_and_head(model)
        if embedding in found and found.get(head, found[embedding]).ids == found[embedding].ids:
            found[head] = found[embedding]
    return found


def attach_rows(model: CausalLM, tokens: TokenRows, fully_trained: Collection[str]) -> None:
    """Put the rows on the model in place of any others, and resize its vocabulary to fit."""
    if not (tokens.trained or attached_rows(model).trained or tokens.vocabulary_on(model) != vocabulary_size(model)):
        return
    if reason := why_rows_do_not_fit(model, tokens, fully_trained):
        raise InputError(f"The adapter {reason}.")
    base = base_vocabulary_size(model)
    resize_vocabulary(model, tokens.vocabulary_on(model), tokens.resized)
    embedding, head = embedding_and_head(model).values()
    wanted = {module: tokens.trained.get(name) for name, module in embedding_and_head(model).items()}
    first, second = wanted[embedding], wanted[head]
    shares = is_tied(model) and first is not None and (second is None or second.ids == first.ids)
    embedding.token_adapter = _token_adapter(embedding, first, vocabulary_size(model))
    head.token_adapter = embedding.token_adapter if shares else _token_adapter(head, second, vocabulary_size(model))
    extend(embedding, AdaptableEmbedding)
    embedding.resized_names = tuple(tokens.resized)
    for name, module in distinct_embedding_and_head(model).items():
        if (rows := wanted[module]) is not None and f"{name}.weight" not in tokens.resized:
            _fill_added_rows(module.weight.data, rows, base)


def _token_adapter(table: Any, rows: Rows | None, vocabulary: int) -> TokenAdapter | None:
    if rows is None:
        return None
    adapter = token_adapter_of(table)
    if adapter is None or adapter.token_ids != rows.ids or len(adapter.slots) != vocabulary:
        return TokenAdapter(rows.ids, rows.values, vocabulary, running_device(table))
    # An optimiser may already hold this parameter.
    adapter.trainable_tokens_delta.data.copy_(rows.values)
    return adapter


def _fill_added_rows(weight: Tensor, rows: Rows, base: int) -> None:
    """Copy the rows of new tokens into the base weight, for code that reads that weight directly."""
    ids = torch.tensor(rows.ids)
    weight[ids[ids >= base]] = rows.values.detach()[ids >= base].to(weight)


def attached_rows(model: CausalLM) -> TokenRows:
    """The token rows that are on a model. They hold the model's live parameters, not copies."""
    trained = {
        name.removesuffix(".token_adapter"): Rows(module.token_ids, module.trainable_tokens_delta)
        for name, module in model.named_modules()
        if isinstance(module, TokenAdapter)
    }
    resized = getattr(model.get_input_embeddings(), "resized_names", ())
    return TokenRows(trained, {name: model.get_parameter(name) for name in resized}, vocabulary_size(model))


class TokenTable:
    """An embedding's or a head's weight, with statistics of its ordinary rows. Only a few hundred rows are read."""

    def __init__(self, weight: Tensor, initial_deviation: float | None = None, padding_id: int | None = None) -> None:
        self._weight, self._padding_id = weight.detach(), padding_id
        sample = self.rows(range(0, len(weight), -(-len(weight) // _SAMPLE)))
        self._mean, self._deviation = sample.mean(0), sample.std(0)
        self._norm = float(sample.norm(dim=1).median())
        self._distance = float((sample - self._mean).norm(dim=1).median())
        self._initial_norm = (initial_deviation or 0.0) * math.sqrt(weight.shape[1])

    def rows(self, ids: Iterable[int]) -> Tensor:
        return self._weight[list(ids)].to("cpu", torch.float32)

    def untrained(self, ids: Sequence[int]) -> dict[int, str]:
        """The tokens among `ids` that look untrained, each with a description of its row.

        Such a row is near zero, a near copy of several others, or still has the norm of its random initialisation.
        """
        symptoms: dict[int, str] = {}
        for start in range(0, len(ids), _AT_A_TIME):
            some = ids[start : start + _AT_A_TIME]
            rows = self.rows(some)
            for token, norm, copies in zip(some, rows.norm(dim=1).tolist(), self._copies(some, rows), strict=True):
                if symptom := self._symptom(token, norm, copies):
                    symptoms[token] = symptom
        return symptoms

    def _copies(self, ids: Sequence[int], rows: Tensor) -> list[int]:
        """For each row, the number of other rows that nearly equal it."""
        size = len(self._weight)
        around = {token + step for token in ids for step in range(-_AROUND, _AROUND + 1)}
        others = sorted(x for x in {*range(_AT_EACH_END), *range(size - _AT_EACH_END, size), *around} if 0 <= x < size)
        distances = torch.cdist(rows - self._mean, self.rows(others) - self._mean)
        return ((distances < _NEAR_COPY * self._distance).sum(1) - 1).tolist()

    def _symptom(self, token: int, norm: float, copies: int) -> str:
        # torch keeps this row at zero on purpose.
        if token == self._padding_id and not norm:
            return ""
        if norm < _NEAR_ZERO * self._norm:
            return "near zero"
        if copies >= _MIN_COPIES:
            return "a near copy of unused rows"
        # A random row's norm varies by 1 / sqrt(2 * width) of itself. In a model that never trained, all rows have it.
        is_initial = abs(norm - self._initial_norm) < 4 * self._initial_norm / math.sqrt(2 * len(self._mean))
        return "still at its random start" if is_initial and self._norm > 2 * self._initial_norm else ""

    def start(self, token: int, like: int | None = None) -> Tensor:
        """An initial row for `token`: near the row of token `like`, or else the mean, whatever the run's seed."""
        noise = torch.randn(len(self._mean), generator=torch.Generator().manual_seed(token)) * self._deviation
        return self._mean + _NOISE_ON_MEAN * noise if like is None else self.rows([like])[0] + _NOISE_ON_COPY * noise


@torch.no_grad()
def is_likely_after(model: CausalLM, token: int, context: Sequence[int]) -> bool:
    """Whether the model gives the token a real chance after the context."""
    size = vocabulary_size(model)
    if not (known := [x for x in context if x < size]):
        return False
    input_ids = torch.tensor([known], device=running_device(model.get_input_embeddings()))
    only_last = {"logits_to_keep": 1} if "logits_to_keep" in parameter_names(model) else {}
    logits = model(input_ids=input_ids, use_cache=False, **only_last).logits[0, -1]
    return bool(logits.float().softmax(0)[token] > _TIMES_UNIFORM / size)
