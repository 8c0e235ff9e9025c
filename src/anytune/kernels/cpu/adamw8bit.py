"""The wrapper of the C kernel for 8-bit AdamW."""

from torch import Tensor

from anytune.kernels.cpu.calls import call


def adamw8bit_(
    values: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    scales: Tensor,
    step: Tensor,
    skip: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
) -> None:
    numbers = map(float, (lr, 1 - beta1, 1 - beta2, eps, 1 - lr * weight_decay))
    call("adamw8bit", values.dtype, values, grad, first, second, scales, step, skip, len(values), *numbers)
