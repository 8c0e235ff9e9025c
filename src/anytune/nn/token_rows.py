"""Trained rows of single tokens, which stand in for those of a frozen embedding or head."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anytune.ops.replaced_rows import ReplacedRows


class TokenAdapter(nn.Module):
    """Holds the rows under PEFT's names. Despite its name, the parameter is the rows themselves."""

    ids: Tensor
    # For each token of the vocabulary, its place among the rows, or -1.
    slots: Tensor

    def __init__(self, token_ids: Sequence[int], values: Tensor, vocabulary: int, device: torch.device) -> None:
        super().__init__()
        self.token_ids = tuple(token_ids)
        self.trainable_tokens_delta = nn.Parameter(values.detach().to(device, torch.float32, copy=True).contiguous())
        ids, slots = torch.tensor(self.token_ids), torch.full((vocabulary,), -1, dtype=torch.int32)
        slots[ids] = torch.arange(len(ids), dtype=torch.int32)
        self.register_buffer("ids", ids.to(device), persistent=False)
        self.register_buffer("slots", slots.to(device), persistent=False)

    def rows(self) -> ReplacedRows:
        return ReplacedRows(self.ids, self.trainable_tokens_delta)


def token_adapter_of(module: nn.Module) -> TokenAdapter | None:
    adapter = module._modules.get("token_adapter")
    return adapter if isinstance(adapter, TokenAdapter) else None


class EmbeddingWithRows:
    def forward(self: Any, input_ids: Tensor) -> Tensor:
        frozen: Tensor = super().forward(input_ids)  # type: ignore[misc]
        if (adapter := token_adapter_of(self)) is None:
            return frozen
        # The embedding's own code runs again over the rows alone, so that they get whatever it does, such as a scale.
        small = copy.copy(self)
        small._parameters = self._parameters | {"weight": adapter.trainable_tokens_delta}
        is_padding = self.padding_idx in adapter.token_ids
        small.padding_idx = adapter.token_ids.index(self.padding_idx) if is_padding else None
        slots = adapter.slots[input_ids]
        trained = super(EmbeddingWithRows, small).forward(slots.clamp(min=0))  # type: ignore[misc]
        return torch.where(slots[..., None] >= 0, trained.to(frozen.dtype), frozen)
