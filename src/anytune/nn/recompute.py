"""What backward computes again instead of keeping. It changes time and memory, and never a result."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anytune.hardware.device import random_state, replaying_random_state
from anytune.hardware.memory import Offloaded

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
        replayable = _with_same_draws(lambda x: run(x, next(calls) > 0), x.device)
        return checkpoint(replayable, x, use_reentrant=False, preserve_rng_state=False)


def _with_same_draws(run: Callable[..., R], device: torch.device) -> Callable[..., R]:
    """`run`, whose later calls draw the random numbers of its first.

    torch's checkpoint restores a device's generator only if its module has `_initialized`, which `torch.mps` lacks.
    """
    states: list[Tensor] = []

    def replayable(*args: Any, **kwargs: Any) -> R:
        if not states:
            states.append(random_state(device))
            return run(*args, **kwargs)
        with replaying_random_state(device, states[0]):
            return run(*args, **kwargs)

    return replayable


@dataclass(frozen=True)
class _CheckpointWithSameDraws:
    checkpoint: Callable[..., Any]
    device: torch.device

    def __call__(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(_with_same_draws(run, self.device), *args, **kwargs)


def replay_dropout(model: nn.Module, device: torch.device) -> None:
    """Have the layers that transformers checkpoints draw the same dropout masks when backward runs them again."""
    for module in model.modules():
        if (own := vars(module).get("_gradient_checkpointing_func")) is not None:
            own = own.checkpoint if isinstance(own, _CheckpointWithSameDraws) else own
            vars(module)["_gradient_checkpointing_func"] = _CheckpointWithSameDraws(own, device)
