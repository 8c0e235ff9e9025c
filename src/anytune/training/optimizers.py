"""The optimisers that a recipe can name."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.internals import foreach_add_
from anytune.ops.adamw8bit import BLOCK, adamw8bit_

_BETAS, _EPS = (0.9, 0.999), 1e-8


class AdamW8bit(torch.optim.Optimizer):
    """AdamW with torch's defaults, for fp32 parameters on one device. `ops/adamw8bit.py` codes its moments."""

    # As for torch's fused optimisers: an fp32 number on the device, 1 to skip the update and 0 to make it.
    found_inf: Tensor | None = None

    def __init__(self, groups: Iterable[Any], lr: float = 1e-3, weight_decay: float = 1e-2) -> None:
        super().__init__(groups, {"lr": lr, "betas": _BETAS, "eps": _EPS, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (reached := [x for x in group["params"] if x.grad is not None]):
                continue
            states = [self._state_of(parameter) for parameter in reached]
            skip = reached[0].new_zeros(()) if self.found_inf is None else self.found_inf
            foreach_add_([state["step"] for state in states], [1 - skip] * len(states))
            tensors = [
                (x.contiguous(), x.grad.contiguous(), state["first"], state["second"], state["scales"], state["step"])
                for x, state in zip(reached, states, strict=True)
            ]
            beta1, beta2 = group["betas"]
            adamw8bit_(skip, tensors, group["lr"], beta1, beta2, group["eps"], group["weight_decay"])
            for parameter, (dense, *_) in zip(reached, tensors, strict=True):
                if dense is not parameter:
                    parameter.copy_(dense)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter.dtype != torch.float32:
            raise TypeError(f"adamw8bit updates fp32 parameters, and one is {parameter.dtype}")
        size, state = parameter.numel(), self.state[parameter]
        # The kernels trust these sizes, and a restored state comes from a file.
        kinds = {"first": (torch.int8, (size,)), "second": (torch.uint8, (size,))}
        layout = kinds | {"scales": (torch.float32, (math.ceil(size / BLOCK), 2)), "step": (torch.float32, ())}
        if not state:
            state.update({name: parameter.new_zeros(shape, dtype=dtype) for name, (dtype, shape) in layout.items()})
        elif {name: (x.dtype, x.shape) for name, x in state.items()} != layout:
            raise InputError(
                f"The optimiser's state is not that of adamw8bit for a parameter of {tuple(parameter.shape)}. "
                "Start from the checkpoint's weights in a new folder."
            )
        return state


def make_optimizer(
    optimizer: str,
    parameters: Mapping[str, Tensor],
    weight_decay: float,
    betas: tuple[float, float] = _BETAS,
    eps: float = _EPS,
) -> torch.optim.Optimizer:
    """As in transformers' Trainer, the model's own norms and biases do not decay."""
    by_decay: dict[float, list[Tensor]] = {}
    for name, parameter in parameters.items():
        by_decay.setdefault(weight_decay if parameter.ndim > 1 or "lora_" in name else 0.0, []).append(parameter)
    groups = [
        {"params": members, "weight_decay": decay, "betas": betas, "eps": eps} for decay, members in by_decay.items()
    ]
    return AdamW8bit(groups) if optimizer == "adamw8bit" else torch.optim.AdamW(groups, fused=True)
