"""An embedding that trains: all of it, the rows of single tokens, or a LoRA adapter on it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.internals import own_children, set_own_parameters
from anytune.nn.compute import AdapterSwitch, trainable_copy
from anytune.ops.adapters import Adapter, ReplacedRows
from anytune.ops.dora import row_norms


class TokenAdapter(AdapterSwitch, nn.Module):
    """Trained rows of single tokens, which take the place of those in a frozen embedding or head.

    The parameter has PEFT's name, but holds the rows themselves and not a delta.
    """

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
    adapter = own_children(module).get("token_adapter")
    return adapter if isinstance(adapter, TokenAdapter) and adapter.is_adapter_on else None


class AdaptableEmbedding(AdapterSwitch):
    """To LoRA an embedding is a linear layer on one-hot rows, so A is [rank, vocabulary] and B [width, rank]."""

    # If the weight is an fp32 master, the dtype that it had before.
    frozen_dtype: torch.dtype | None = None

    @property
    def is_adapted(self) -> bool:
        return hasattr(self, "lora_embedding_A")

    def adapt(self: Any, adapter: Adapter, device: torch.device) -> None:
        """Train fp32 copies of the adapter's tensors. As in PEFT, a lookup has no dropout."""
        tensors = {"lora_embedding_A": adapter.a, "lora_embedding_B": adapter.b}
        for name, value in (tensors | {"lora_magnitude_vector": adapter.magnitude}).items():
            self.register_parameter(name, trainable_copy(value, device, getattr(self, name, None)))
        self.lora_scale, self.lora_dropout = adapter.scale, adapter.dropout

    def remove_adapter(self: Any) -> None:
        del self.lora_embedding_A, self.lora_embedding_B, self.lora_magnitude_vector

    def adapter(self: Any) -> Adapter | None:
        if not self.is_adapted:
            return None
        return Adapter(self.lora_embedding_A, self.lora_embedding_B, self.lora_scale, 0.0, self.lora_magnitude_vector)

    def base_weight(self: Any) -> Tensor:
        return self.weight.T

    def forward(self: Any, input_ids: Tensor) -> Tensor:
        if not (self.is_adapted or self.frozen_dtype or token_adapter_of(self)):
            return super().forward(input_ids)  # type: ignore[misc]
        rows, stored = self._rows(input_ids.flatten()), self.frozen_dtype or self.weight.dtype
        stream = self.compute.stream(stored, self.compute.dtype(stored, rows.device), fused=False)
        # The embedding's own code runs over these rows alone, so that they get whatever it does, such as a scale.
        small = copy.copy(self)
        set_own_parameters(small, {})
        vars(small).update(weight=rows.to(stream), padding_idx=None)
        places = torch.arange(len(rows), device=rows.device).view(input_ids.shape)
        return super(AdaptableEmbedding, small).forward(places)  # type: ignore[misc]

    def _rows(self: Any, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.weight, self.padding_idx)
        if (tokens := token_adapter_of(self)) is not None:
            padding = tokens.token_ids.index(self.padding_idx) if self.padding_idx in tokens.token_ids else None
            slots = tokens.slots[ids]
            trained = F.embedding(slots.clamp(min=0), tokens.trainable_tokens_delta, padding)
            rows = torch.where(slots[:, None] >= 0, trained, rows)
        if not self.is_adapter_on or (adapter := self.adapter()) is None:
            return rows
        with torch.autocast(rows.device.type, enabled=False):
            rows = rows + F.embedding(ids, adapter.a.T, self.padding_idx) @ adapter.b.T * adapter.scale
            if adapter.magnitude is None:
                return rows
            return rows * (adapter.magnitude / row_norms(self.base_weight(), adapter).clamp(min=1e-30))
