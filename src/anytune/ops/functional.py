"""The public ops. Kernels trust the sizes that they are given, so these functions check every size first."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.ops.activations import Gated
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.attend.choice import attend
from anytune.ops.attend.plain import Scoring
from anytune.ops.autograd import without_autocast
from anytune.ops.layout import Layout
from anytune.ops.losses import CrossEntropy, LogitTransform, head_loss, labelled_positions
from anytune.ops.norms import RmsNorm
from anytune.ops.projection import Joined, project
from anytune.ops.rotation import Rope

Reduction = Literal["mean", "sum"]


def _check_shapes(first: Tensor, **shapes: tuple[Tensor | None, Sequence[int]]) -> None:
    """Each keyword is an argument with the shape that it must have. All must be on the device of `first`."""
    if first.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"The first argument is {first.dtype}, but should be fp32, bf16 or fp16.")
    for name, (tensor, shape) in shapes.items():
        if tensor is not None and (tuple(tensor.shape), tensor.device) != (tuple(shape), first.device):
            raise InputError(
                f"{name} is {tuple(tensor.shape)} on {tensor.device}, but should be {tuple(shape)} on {first.device}."
            )


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _reduce(total: Tensor, count: int, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "sum"):
        raise InputError(f"reduction is {reduction!r}, but should be 'mean' or 'sum'.")
    return total / count if reduction == "mean" else total


@without_autocast
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    _check_shapes(x, weight=(weight, x.shape[-1:]))
    return RmsNorm.apply(_rows(x), weight, float(eps)).view(x.shape)


@without_autocast
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate `x` [tokens, heads, dim], pairing dimension i with i + dim / 2 as transformers does.

    `cos` and `sin` are constants, [tokens, dim / 2].
    """
    if x.ndim != 3 or x.shape[-1] % 2:
        raise InputError(f"x is {tuple(x.shape)}, but should be [tokens, heads, dim] with an even dim.")
    if cos.requires_grad or sin.requires_grad:
        raise InputError("rope gives no gradient to cos and sin. Detach them.")
    _check_shapes(x, cos=(cos, (len(x), x.shape[-1] // 2)), sin=(sin, cos.shape))
    return Rope.apply(x, cos.float(), sin.float())


def _gated(gate: Tensor, up: Tensor, gelu: bool) -> Tensor:
    _check_shapes(gate, up=(up, gate.shape))
    return Gated.apply(torch.cat([_rows(gate), _rows(up).to(gate.dtype)], dim=1), gelu).view(gate.shape)


@without_autocast
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`."""
    return _gated(gate, up, gelu=False)


@without_autocast
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate, approximate="tanh") * up`."""
    return _gated(gate, up, gelu=True)


@without_autocast
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    soft_cap: float | None = None,
) -> Tensor:
    """The fp32 loss of `logits` [..., vocabulary] against `targets` [...]. The targets are not shifted."""
    _check_shapes(logits, targets=(targets, logits.shape[:-1]))
    rows, chosen = labelled_positions(targets, logits.shape[-1], ignore_index)
    return _reduce(CrossEntropy.apply(_rows(logits)[rows], chosen, float(soft_cap or 0)), len(chosen), reduction)


@without_autocast
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    soft_cap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(hidden, weight, bias), targets)`, holding only a chunk of the logits at a time."""
    shapes = {"weight": (weight, (len(weight), hidden.shape[-1])), "bias": (bias, weight.shape[:1])}
    _check_shapes(hidden, targets=(targets, hidden.shape[:-1]), **shapes)
    rows, chosen = labelled_positions(targets, len(weight), ignore_index)
    head, transform = Joined([Projection(weight, bias)], hidden.dtype), LogitTransform(cap=soft_cap or 0.0)
    return _reduce(head_loss(_rows(hidden)[rows], head, chosen, transform), len(chosen), reduction)


@without_autocast
def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float = 1.0,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """`x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`. Pass a `dropout` of 0 outside training."""
    if isinstance(scale, Tensor):
        raise InputError("scale is a tensor, but should be a number: it gets no gradient.")
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout}, but should be at least 0 and below 1.")
    out, inner, rank = len(weight), x.shape[-1], len(a)
    _check_shapes(x, weight=(weight, (out, inner)), a=(a, (rank, inner)), b=(b, (out, rank)), bias=(bias, (out,)))
    return project(x, Joined([Projection(weight, bias, Adapter(a, b, scale, dropout))], x.dtype), x.dtype)


@without_autocast
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Sequence[int] | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
) -> Tensor:
    """Causal attention within each of the rows of `lengths` tokens, which lie end to end.

    `q` is [tokens, heads, dim], and `k` and `v` may have fewer heads. With a `window`, a token sees that many
    tokens, itself included.
    """
    if q.ndim != 3 or k.ndim != 3 or q.shape[1] % k.shape[1]:
        raise InputError(
            f"q is {tuple(q.shape)} and k is {tuple(k.shape)}, but both should be [tokens, heads, dim], "
            "and q's heads a multiple of k's."
        )
    _check_shapes(q, k=(k, (len(q), k.shape[1], q.shape[2])), v=(v, k.shape))
    lengths = [len(q)] if lengths is None else list(map(int, lengths))
    if sum(lengths) != len(q) or min(lengths, default=0) < 1:
        raise InputError(f"lengths should be positive and add up to the {len(q)} tokens, but are {lengths}.")
    if window is not None and window < 1:
        raise InputError(f"window is {window}, but should be at least 1.")
    scoring = Scoring(q.shape[2] ** -0.5 if scale is None else scale, window, soft_cap or None)
    return attend(q, k.to(q.dtype), v.to(q.dtype), Layout.of(lengths, q.device), scoring)
