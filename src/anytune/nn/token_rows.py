"""Trained rows of single tokens, which stand in for those of a frozen embedding or head."""

from collections.abc import Sequence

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
