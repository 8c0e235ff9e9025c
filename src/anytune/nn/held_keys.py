"""Carries a shared prefix's keys and values to the batches that continue it, and their gradients back."""

import torch
from torch import Tensor

from anytune.hardware.arena import empty


class PrefixKVCache:
    """For one batch. `earlier` is that of the batch which it continues, and `holds` says that others continue it."""

    def __init__(self, earlier: "PrefixKVCache | None", holds: bool) -> None:
        self._before: tuple[PrefixKVCache, ...] = () if earlier is None else (*earlier._before, earlier)
        self._holds = holds
        # By layer, the keys and the values: each as computed, and as a leaf at which later batches' backward stops.
        self._held: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def join(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """This batch's keys and values, after those of the batches that it continues."""
        # A recomputed layer comes here twice.
        if self._holds and layer not in self._held:
            self._held[layer] = [_with_leaf(k), _with_leaf(v)]
        if not self._before:
            return k, v
        keys, values = ([earlier._held[layer][part][1] for earlier in self._before] for part in (0, 1))
        return torch.cat([*keys, k]), torch.cat([*values, v])

    def release(self) -> list[tuple[Tensor, Tensor]]:
        """Each held tensor that later batches left a gradient for, with that gradient."""
        pairs = [pair for layer in self._held.values() for pair in layer]
        self._held, self._holds = {}, False
        return [(computed, leaf.grad) for computed, leaf in pairs if leaf.grad is not None]


def _with_leaf(heads: Tensor) -> tuple[Tensor, Tensor]:
    # The view would keep the queries alive too.
    computed = empty(heads, heads.shape).copy_(heads)
    leaf = computed.detach().requires_grad_(computed.requires_grad)
    leaf.grad_dtype = torch.float32
    return computed, leaf
