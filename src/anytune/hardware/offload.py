"""Keeps a device's tensor in the host's memory until it is needed again."""

import torch
from torch import Tensor

from anytune.hardware.device import describe

# torch rounds pinned memory up to a power of two, and reuses a block only for its own size.
PIECE_BYTES = 32 << 20


class Offloaded:
    """Both copies go through the device's queue, so the host waits for neither."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._device, self._pinned = tensor.shape, tensor.device, describe(tensor.device).has_own_memory
        self._pieces = []
        for piece in _pieces_of(tensor.detach()):
            copy = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=self._pinned)
            self._pieces.append(copy.copy_(piece, non_blocking=self._pinned))

    def restored(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._pieces[0].dtype, device=self._device)
        for piece, copy in zip(_pieces_of(tensor), self._pieces, strict=True):
            piece.copy_(copy, non_blocking=self._pinned)
        return tensor


def _pieces_of(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.flatten().split(PIECE_BYTES // tensor.element_size())
