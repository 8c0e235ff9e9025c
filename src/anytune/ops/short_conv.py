"""The short causal convolution of recurrent layers, along each column of [tokens, width]. It never crosses rows.

`taps` is fp32 [count, width], and the last tap weighs a token itself. `offsets` is each token's place in its row.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.self_tests import Samples
from anytune.ops.dispatch import with_kernel
from anytune.ops.layout import Layout

_offsets: weakref.WeakKeyDictionary[Layout, Tensor] = weakref.WeakKeyDictionary()


def offsets_of(layout: Layout) -> Tensor:
    """Each token's place in its row. That is its position too, unless a caller chose the positions."""
    assert not layout.shared
    if not layout.reaches:
        return layout.positions
    if layout not in _offsets:
        tokens = torch.arange(layout.tokens, device=layout.bounds.device)
        bounds = layout.bounds.long()
        _offsets[layout] = tokens - bounds[torch.bucketize(tokens, bounds[1:], right=True)]
    return _offsets[layout]


def _lagged(x: Tensor, offsets: Tensor, lag: int) -> Tensor:
    """For each token from `lag` on, the token that far before it, or zero if that belongs to another row."""
    return x[:-lag].where(offsets[lag:, None] >= lag, 0) if lag else x


def _convolved(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor) -> Tensor:
    total = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
    for lag in range(1, len(taps)):
        total[lag:].addcmul_(_lagged(x, offsets, lag), taps[-1 - lag])
    return total


def _example(make: Samples, width: int, count: int, has_bias: bool) -> tuple[Any, ...]:
    taps, bias = make.normal(count, width, dtype=torch.float32), make.normal(width, dtype=torch.float32)
    offsets = torch.tensor([0, 1, 2, 3, 4, 0, 0, 1, 2], device=make.device)
    # Both are slices of wider rows, as they are in a layer.
    x, out = make.normal(9, width + 16)[:, :width], make.normal(9, width + 32)[:, 16:-16]
    return x, taps, bias if has_bias else None, offsets, out


@with_kernel(lambda make, width: [(*_example(make, width, 3, True), False), (*_example(make, width, 4, False), True)])
def short_conv_forward(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, out: Tensor, silu: bool) -> None:
    total = _convolved(x, taps, bias, offsets)
    out.copy_(F.silu(total, inplace=True) if silu else total)


@with_kernel(lambda make, width: [_example(make, width, 4, False)])
def short_conv_silu_backward_(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor, grad: Tensor) -> None:
    """Overwrite `grad`, the gradient of the SiLU's output, with the gradient of the SiLU's input."""
    grad.copy_(torch.ops.aten.silu_backward(grad.float(), _convolved(x, taps, bias, offsets)))


def _backward_examples(make: Samples, width: int) -> list[tuple[Any, ...]]:
    examples = (_example(make, width, count, False) for count in (3, 4))
    return [(x, taps, offsets, out) for x, taps, _, offsets, out in examples]


@with_kernel(_backward_examples)
def short_conv_backward(grad: Tensor, taps: Tensor, offsets: Tensor, out: Tensor) -> None:
    """Write the input's gradient into `out`. `grad` is that of the convolution's output, before any SiLU."""
    total = grad * taps[-1]
    for lag in range(1, len(taps)):
        total[:-lag].addcmul_(grad[lag:].where(offsets[lag:, None] >= lag, 0), taps[-1 - lag])
    out.copy_(total)


def taps_grad(x: Tensor, grad: Tensor, offsets: Tensor, count: int) -> Tensor:
    """The gradient of the taps, in fp32."""
    return torch.stack([(grad[lag:].float() * _lagged(x, offsets, lag)).sum(0) for lag in reversed(range(count))])
