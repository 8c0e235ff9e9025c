"""What backward computes again instead of keeping. It changes time and memory, and never a result."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anytune.hardware.offload import Offloaded

R = TypeVar("R")


@dataclass(frozen=True)
class Recompute:
    # The norms and the gated activation, which cost no matmul.
    cheap_ops: bool = True
    # So many layers, from the first, keep only their MLP's input. It then runs in tiles of this many tokens.
    mlps: int = 0
    tile: int = 1024
    # So many of those keep only the layer's input,
    layers: int = 0
    # and keep it in the host's memory.
    offload: bool = False

    def describe(self, layer_count: int) -> str:
        def some(number: int, what: str) -> str:
            return f"all {what}" if number >= layer_count else f"{number} of {layer_count} {what}"

        parts = [some(self.layers, "layers")] if self.layers else []
        parts += [f"{some(self.mlps, 'MLPs')} in tiles of {self.tile:,} tokens"] if self.mlps else []
        text = ", ".join(parts) or ("norms and activations" if self.cheap_ops else "nothing")
        return text + ", with layers' inputs offloaded to the host" * self.offload


def recomputed(run: Callable[[Tensor, bool], R], x: Tensor, offload: bool) -> R:
    """`run(x, is_replay)`, keeping only `x`. A replay's output is not read, so it may stop short of computing it."""
    calls = itertools.count()
    with torch.autograd.graph.saved_tensors_hooks(Offloaded, Offloaded.restored) if offload else nullcontext():
        return checkpoint(lambda x: run(x, next(calls) > 0), x, use_reentrant=False)
