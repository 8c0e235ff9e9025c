"""Large tables of which a batch reads a few rows: Gemma 4's per-layer embedding, and Qwen4's of n-grams."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.hardware.device import send
from anytune.nn.instances import extend

_NAMES = (".embed_tokens_per_layer", ".ngram_embedding")


def large_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    return {name: x for name, x in model.named_modules() if isinstance(x, nn.Embedding) and f".{name}".endswith(_NAMES)}


class HeldTable:
    """Its weight may be narrower than the rows that it gives, and may stay in the host whatever the model does."""

    rows_dtype: torch.dtype
    in_host: bool

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        held = {"weight": self._parameters.pop("weight")} if self.in_host else {}
        try:
            return super()._apply(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._parameters.update(held)

    def forward(self: Any, input_ids: Tensor) -> Tensor:
        rows = F.embedding(input_ids.flatten().to(self.weight.device), self.weight, self.padding_idx)
        # The table's own code runs over these rows alone, so that they get whatever it does, such as a scale.
        small = copy.copy(self)
        vars(small).update(weight=send(rows, input_ids.device).to(self.rows_dtype), padding_idx=None)
        places = torch.arange(len(rows), device=input_ids.device).view(input_ids.shape)
        return super(HeldTable, small).forward(places)  # type: ignore[misc]


def hold_tables(model: nn.Module, in_host: bool, narrowed: Callable[[Tensor], Tensor] | None) -> None:
    """Before a loaded model moves to its device."""
    table: Any
    for table in large_tables(model).values() if in_host or narrowed else ():
        extend(table, HeldTable)
        table.rows_dtype, table.in_host = table.weight.dtype, in_host
        if narrowed is not None:
            table.weight.data = narrowed(table.weight.data)


def tables_in_host(model: nn.Module) -> list[str]:
    return [name for name, table in large_tables(model).items() if isinstance(table, HeldTable) and table.in_host]
