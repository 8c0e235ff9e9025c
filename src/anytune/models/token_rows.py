"""Puts an adapter's rows for single tokens on a model, whose vocabulary grows to hold them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.models.vocabulary import (
    base_vocabulary_size,
    distinct_tables,
    is_tied,
    resize_vocabulary,
    tables,
    vocabulary_size,
    why_rows_cannot_train,
)
from anytune.nn.embedding import AdaptableEmbedding
from anytune.nn.instances import extend, running_device
from anytune.nn.token_rows import TokenAdapter, token_adapter_of


@dataclass(frozen=True)
class Rows:
    ids: tuple[int, ...]
    values: Tensor  # [ids, width]


@dataclass(frozen=True)
class TokenRows:
    # By the name of the embedding or the head. A tied head with none of its own has the embedding's.
    trained: dict[str, Rows] = field(default_factory=dict)
    # Whole parameters by name, which PEFT stores for a resized model. They give the added rows that are not trained.
    resized: dict[str, Tensor] = field(default_factory=dict)
    # The vocabulary, where whole tables state it; otherwise 0.
    size: int = 0

    @property
    def ids(self) -> set[int]:
        return {token for rows in self.trained.values() for token in rows.ids}

    @property
    def value_count(self) -> int:
        return sum(rows.values.numel() for rows in self.trained.values())

    def vocabulary_on(self, model: Any) -> int:
        """The size of the model's vocabulary once it has these rows."""
        stated = max([self.size, *map(len, self.resized.values())])
        return max(stated or base_vocabulary_size(model), max(self.ids, default=-1) + 1)

    def resizes(self, model: Any) -> bool:
        return self.vocabulary_on(model) != base_vocabulary_size(model)


def why_rows_do_not_fit(model: Any, tokens: TokenRows, whole: Collection[str]) -> str:
    """`whole` names the parameters that train whole. `model` may be a skeleton."""
    if not (tokens.trained or tokens.resized or tokens.resizes(model)):
        return ""
    if reason := why_rows_cannot_train(model):
        return f"has rows for single tokens or another vocabulary, which this model cannot take: {reason}"
    own, base, size = tables(model), base_vocabulary_size(model), tokens.vocabulary_on(model)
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
    used, shares = rows_by_table(model, tokens), is_tied(model) and any(x.endswith(".weight") for x in tokens.resized)
    for name in own:
        added = sum(token >= base for token in used[name].ids) if name in used else 0
        if added < size - base and not shares and f"{name}.weight" not in {*tokens.resized, *whole}:
            return f"needs a vocabulary of {size:,}, but '{name}' has {base:,} rows and it does not bring all the rest"
    return ""


def rows_by_table(model: Any, tokens: TokenRows) -> dict[str, Rows]:
    """The rows that the embedding and the head use, by name. A tied head that shares them has the very same."""
    found = dict(tokens.trained)
    if found and is_tied(model):
        embedding, head = tables(model)
        if embedding in found and found.get(head, found[embedding]).ids == found[embedding].ids:
            found[head] = found[embedding]
    return found


def attach_rows(model: Any, tokens: TokenRows, whole: Collection[str]) -> None:
    """In place of any that the model had."""
    if not (tokens.trained or attached_rows(model).trained or tokens.vocabulary_on(model) != vocabulary_size(model)):
        return
    if reason := why_rows_do_not_fit(model, tokens, whole):
        raise InputError(f"The adapter {reason}.")
    base = base_vocabulary_size(model)
    resize_vocabulary(model, tokens.vocabulary_on(model), tokens.resized)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    wanted = {module: tokens.trained.get(name) for name, module in tables(model).items()}
    first, second = wanted[embedding], wanted[head]
    shares = is_tied(model) and first is not None and (second is None or second.ids == first.ids)
    embedding.token_adapter = _adapter(embedding, first, vocabulary_size(model))
    head.token_adapter = embedding.token_adapter if shares else _adapter(head, second, vocabulary_size(model))
    extend(embedding, AdaptableEmbedding)
    embedding.resized_names = tuple(tokens.resized)
    for name, module in distinct_tables(model).items():
        if (rows := wanted[module]) is not None and f"{name}.weight" not in tokens.resized:
            _fill_added_rows(module.weight.data, rows, base)


def _adapter(table: Any, rows: Rows | None, vocabulary: int) -> TokenAdapter | None:
    if rows is None:
        return None
    adapter = token_adapter_of(table)
    if adapter is None or adapter.token_ids != rows.ids or len(adapter.slots) != vocabulary:
        return TokenAdapter(rows.ids, rows.values, vocabulary, running_device(table))
    # An optimiser may already hold this parameter.
    adapter.trainable_tokens_delta.data.copy_(rows.values)
    return adapter


def _fill_added_rows(weight: Tensor, rows: Rows, base: int) -> None:
    """For code that reads the weight itself."""
    ids = torch.tensor(rows.ids)
    weight[ids[ids >= base]] = rows.values.detach()[ids >= base].to(weight)


def attached_rows(model: Any) -> TokenRows:
    """The rows on a model, holding the model's own parameters."""
    trained = {
        name.removesuffix(".token_adapter"): Rows(module.token_ids, module.trainable_tokens_delta)
        for name, module in model.named_modules()
        if isinstance(module, TokenAdapter)
    }
    resized = getattr(model.get_input_embeddings(), "resized_names", ())
    return TokenRows(trained, {name: model.get_parameter(name) for name in resized}, vocabulary_size(model))
