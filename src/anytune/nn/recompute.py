"""Activation checkpointing: what backward computes again instead of keeping. It never changes a result."""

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
from anytune.internals import CHECKPOINT_FUNCTION_KEY

R = TypeVar("R")


@dataclass(frozen=True)
class Recompute:
    """How much a plan recomputes. Checkpoints store these fields by name."""

    # Whether the norms and the gated activation, which cost no matmul, are computed again.
    cheap_ops: bool = True
    # The first `mlps` layers keep only their MLP's input, and run that MLP in tiles of `tile` tokens.
    mlps: int = 0
    tile: int = 1024
    # The first `layers` of those keep only the input of the whole layer.
    layers: int = 0
    # Whether the layers' inputs are kept in the host's memory.
    offload: bool = False
    # The first `attention` recomputed layers also keep attention's output and log-sum-exp, and so run attention once.
    attention: int = 0

    def describe(self, layer_count: int) -> str:
        def some(number: int, what: str) -> str:
            return f"all {what}" if number >= layer_count else f"{number} of {layer_count} {what}"

        parts = [some(self.layers, "layers")] if self.layers else []
        if self.attention:
            parts[0] += " but for attention" + (f" in {self.attention}" if self.attention < self.layers else "")
        parts += [f"{some(self.mlps, 'MLPs')} in tiles of {self.tile:,} tokens"] if self.mlps else []
        text = ", ".join(parts) or ("norms and activations" if self.cheap_ops else "nothing")
        return f"{text}, with layers' inputs offloaded to the host" if self.offload else text


def recomputed(run: Callable[[Tensor, bool], R], x: Tensor, offload: bool) -> R:
    """`run(x, is_replay)`, keeping only `x`. A replay's output is not read, so it may stop short of computing it."""
    calls = itertools.count()
    with torch.autograd.graph.saved_tensors_hooks(Offloaded, Offloaded.restored) if offload else nullcontext():
        replayable = _with_same_draws(lambda x: run(x, next(calls) > 0), x.device)
        return checkpoint(replayable, x, use_reentrant=False, preserve_rng_state=False)


def _with_same_draws(run: Callable[..., R], device: torch.device) -> Callable[..., R]:
    """Wrap `run` so that its later calls draw the same random numbers as its first.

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


def checkpointed(run: Callable[..., R], x: Tensor, *args: Any, **kwargs: Any) -> R:
    """`run(x, *args, **kwargs)`, keeping only the arguments."""
    return checkpoint(
        _with_same_draws(run, x.device), x, *args, use_reentrant=False, preserve_rng_state=False, **kwargs
    )


@dataclass(frozen=True)
class _CheckpointWithSameDraws:
    checkpoint: Callable[..., Any]
    device: torch.device

    def __call__(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.checkpoint(_with_same_draws(run, self.device), *args, **kwargs)


def replay_dropout(model: nn.Module, device: torch.device) -> None:
    """Have the layers that transformers checkpoints draw the same dropout masks when backward runs them again."""
    for module in model.modules():
        if (own := vars(module).get(CHECKPOINT_FUNCTION_KEY)) is not None:
            own = own.checkpoint if isinstance(own, _CheckpointWithSameDraws) else own
            vars(module)[CHECKPOINT_FUNCTION_KEY] = _CheckpointWithSameDraws(own, device)
