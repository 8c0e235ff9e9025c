"""Inspects and resizes a model's embedding and head, and places the other large lookup tables of a few families."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.hardware.device import send
from anytune.internals import PinsWeight
from anytune.model_types import CausalLM
from anytune.models.linears import find_linears
from anytune.nn.instances import extend

_LARGE_TABLES = (".embed_tokens_per_layer", ".ngram_embedding")


def is_tied(model: CausalLM) -> bool:
    return model.get_input_embeddings().weight is getattr(model.get_output_embeddings(), "weight", None)


def embedding_and_head(model: CausalLM) -> dict[str, Any]:
    """The embedding and then the head, by name."""
    names = {module: name for name, module in model.named_modules()}
    return {names[x]: x for x in (model.get_input_embeddings(), model.get_output_embeddings()) if x is not None}


def distinct_embedding_and_head(model: CausalLM) -> dict[str, Any]:
    """Like `embedding_and_head`, but without a head that is tied to the embedding."""
    return dict(list(embedding_and_head(model).items())[: 1 if is_tied(model) else 2])


def vocabulary_size(model: CausalLM) -> int:
    return len(model.get_input_embeddings().weight)


def base_vocabulary_size(model: CausalLM) -> int:
    """The size of the vocabulary without the rows that an adapter has added."""
    return vocabulary_size(model) - int(getattr(model.get_input_embeddings(), "added_rows", 0))


def why_rows_cannot_train(model: CausalLM) -> str:
    """Why the embedding and head rows of single tokens cannot be trained on this model; "" if they can."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not isinstance(embedding, nn.Embedding):
        return "its embedding is not a lookup table"
    if not (isinstance(head, nn.Linear) and head in find_linears(model).values() and head.weight.is_floating_point()):
        return "its head is not an unquantised linear layer"
    if len(head.weight) != len(embedding.weight):
        return "its head and its embedding have different vocabularies"
    if getattr(model.config.get_text_config(decoder=True), "hidden_size_per_layer_input", None):
        return "each of its layers has an embedding too"
    return ""


def with_rows(table: Tensor, size: int) -> Tensor:
    """A copy with `size` rows. New weights are zero, and new biases the mean, as in transformers."""
    added = table.new_zeros(size - len(table), *table.shape[1:])
    return torch.cat([table, added.copy_(table.mean(dtype=torch.float32)) if table.ndim == 1 else added])


def resize_vocabulary(model: CausalLM, size: int, stored: Mapping[str, Tensor]) -> None:
    """Grow or cut the embedding and head to `size` rows. `stored` may give the added rows, by parameter.

    transformers' own resizing would draw random numbers for every row, and replace the head.
    """
    base, before = min(base_vocabulary_size(model), size), vocabulary_size(model)
    if size == base == before:
        return
    embedding, head = embedding_and_head(model).values()
    given = {model.get_parameter(name): value for name, value in stored.items()}
    for parameter in {embedding.weight, head.weight, head.bias} - {None}:
        parameter.data = with_rows(parameter.data[:base], size)
        if parameter in given:
            parameter.data[base:] = given[parameter][base:]
    embedding.num_embeddings = head.out_features = size
    embedding.added_rows = size - base
    for owner in (model, model.get_decoder(), model.config.get_text_config(decoder=True)):
        if getattr(owner, "vocab_size", None) == before:
            owner.vocab_size = size


def large_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    """By name, Gemma 4's per-layer embedding and Qwen4's n-gram embeddings, of which a batch reads few rows."""
    return {
        name: x
        for name, x in model.named_modules()
        if isinstance(x, nn.Embedding) and f".{name}".endswith(_LARGE_TABLES)
    }


class _LargeTable(PinsWeight):
    """Mixin for an embedding whose weight stays in 16 bits or in host memory, unlike the rest of the model."""

    rows_dtype: torch.dtype

    def forward(self: Any, input_ids: Tensor) -> Tensor:
        rows = F.embedding(input_ids.flatten().to(self.weight.device), self.weight, self.padding_idx)
        # The table's own code runs over these rows alone, so that they get whatever it does, such as a scale.
        small = copy.copy(self)
        vars(small).update(weight=send(rows, input_ids.device).to(self.rows_dtype), padding_idx=None)
        indices = torch.arange(len(rows), device=input_ids.device).view(input_ids.shape)
        return super(_LargeTable, small).forward(indices)  # type: ignore[misc]


def place_large_tables(model: nn.Module, in_host: bool, narrowed: Callable[[Tensor], Tensor] | None) -> None:
    """Keep the large tables in host memory or in 16 bits. Call this before the model moves to its device."""
    table: Any
    for table in large_tables(model).values() if in_host or narrowed else ():
        extend(table, _LargeTable)
        table.rows_dtype, table.is_weight_pinned = table.weight.dtype, in_host
        if narrowed is not None:
            table.weight.data = narrowed(table.weight.data)


def tables_in_host(model: nn.Module) -> list[str]:
    return [name for name, table in large_tables(model).items() if getattr(table, "is_weight_pinned", False)]
