"""A mixture of experts with LoRA adapters: for each token, the sum over its experts of weight * down(act(up(x))).

Each pair of a token and one of its experts is a row, and rows are sorted by expert. An adapter acts on those rows, so
no adapted weight is ever built. The routing weight multiplies a row's activation and not its output, so backward does
not need that output. Backward keeps `x`, the up projection's output, each adapter's product with A, and the order of
the rows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.ops.activations import ActivationKernel
from anytune.ops.adapters import Adapter
from anytune.ops.autograd import Function, GradScale
from anytune.ops.grouped import Groups, Stack, groups_for


@dataclass(frozen=True)
class ExpertProjection:
    # The weight is frozen, and so is the bias, which is [experts, out].
    weight: Stack
    bias: Tensor | None = None
    # A is [experts, rank, in], and B is [experts, out, rank].
    adapter: Adapter | None = None


@dataclass(frozen=True)
class Experts:
    up: ExpertProjection
    down: ExpertProjection
    # Any function that treats each row on its own.
    activation: Callable[[Tensor], Tensor]

    @property
    def adapters(self) -> list[Adapter]:
        return [projection.adapter for projection in (self.up, self.down) if projection.adapter is not None]


def mix_reference(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """What `mix` computes, in plain PyTorch. Every expert sees every token, so it is for small sizes only."""

    def project(rows: Tensor, projection: ExpertProjection) -> Tensor:
        y = rows @ projection.weight.whole(x.dtype, reference=True)
        if (adapter := projection.adapter) is not None:
            y = y + adapter.scale * (rows @ adapter.a.to(x.dtype).mT @ adapter.b.to(x.dtype).mT)
        return y if projection.bias is None else y + projection.bias[:, None].to(x.dtype)

    up_out = project(x, experts.up)
    outputs = project(experts.activation(up_out.flatten(0, 1)).unflatten(0, up_out.shape[:2]), experts.down)
    return (outputs * _by_expert(chosen, weights, len(outputs)).T[..., None]).sum(0).to(x.dtype)


def mix(x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, dtype: torch.dtype) -> Tensor:
    """The experts' output for `x` [tokens, hidden], in the dtype of `x`.

    `chosen` and `weights` are [tokens, k]: each token's experts, and its routing weight for each.
    """
    matrices = [matrix for adapter in experts.adapters for matrix in (adapter.a, adapter.b)]
    return _Mix.apply(x, chosen, weights, experts, dtype, *matrices)


def _by_expert(chosen: Tensor, weights: Tensor, count: int) -> Tensor:
    """The routing weights as [tokens, experts], with zeros for the experts that a token has not chosen."""
    return weights.new_zeros(len(chosen), count).scatter_add(1, chosen, weights)


class _SortedRows:
    """Moves values between tokens and their rows, which are sorted by expert."""

    def __init__(self, order: Tensor, shape: torch.Size) -> None:
        self._order, self._tokens = order, order // shape[1]
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        self._places = places.view(shape)

    def of_tokens(self, x: Tensor) -> Tensor:
        return torch.index_select(x, 0, self._tokens, out=empty(x, (len(self._tokens), x.shape[1])))

    def summed_by_token(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows, added in a fixed order. A GPU's `index_add` has no fixed order."""
        return F.embedding_bag(self._places, rows, mode="sum")

    def of_choices(self, values: Tensor) -> Tensor:
        return values.flatten()[self._order, None]

    def by_choice(self, values: Tensor) -> Tensor:
        return values[self._places]


def _matrices(adapter: Adapter, groups: Groups, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The adapter's A and B in `dtype`, padded to a rank that the grouped matmul takes."""
    a, b = adapter.a.to(dtype), adapter.b.to(dtype)
    more = -a.shape[1] % groups.rank_multiple
    return (F.pad(a, (0, 0, 0, more)), F.pad(b, (0, more))) if more else (a, b)


def _project(
    groups: Groups, x: Tensor, projection: ExpertProjection, bias: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The projection's output, and the adapter's scaled product with A."""
    if (adapter := projection.adapter) is None:
        return groups.times(x, projection.weight, bias), None
    a, b = _matrices(adapter, groups, x.dtype)
    low = groups.times(x, Stack(a, len(a))).mul_(adapter.scale)
    return groups.times(x, projection.weight, bias, (low, b.mT)), low


def _adapter_backward(
    groups: Groups, grad: Tensor, x: Tensor, low: Tensor, adapter: Adapter, scale: GradScale
) -> tuple[list[Tensor], tuple[Tensor, Tensor]]:
    """The gradients of A and B, and the adapter's share of the gradient of `x` as two factors."""
    (a, b), rank = _matrices(adapter, groups, grad.dtype), adapter.a.shape[1]
    low_grad = groups.times(grad, Stack(b, len(b)).T).mul_(adapter.scale)
    grads = groups.outer(low_grad, x)[:, :rank], groups.outer(low, grad)[:, :rank].mT
    return [scale.restore(each, adapter.a.dtype) for each in grads], (low_grad, a)


def _activate_again(
    activation: Callable[[Tensor], Tensor], up_out: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """The activation's output, and a function from that output's gradient to the input's."""
    if isinstance(activation, ActivationKernel):
        return activation(up_out), functools.partial(activation.backward, up_out)
    # A checkpointed layer would count what autograd saves here as its own.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
        inner = activation(leaf := up_out.detach().requires_grad_())
    return inner.detach(), lambda grad: torch.autograd.grad(inner, leaf, grad)[0]


class _Mix(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, dtype: torch.dtype, *matrices: Tensor
    ) -> Tensor:
        up, down, count = experts.up, experts.down, experts.up.weight.count
        in_order, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(count, dtype=chosen.dtype, device=x.device)
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        kind = groups_for(len(order), (up.weight, down.weight), x.device, dtype)
        groups, rows, x_cast = kind(ends), _SortedRows(order, chosen.shape), x.to(dtype)

        up_out, up_low = _project(groups, rows.of_tokens(x_cast), up, None if up.bias is None else up.bias.to(dtype))
        inner = experts.activation(up_out)
        inner = torch.mul(inner, rows.of_choices(weights), out=empty(inner, inner.shape))
        outputs, down_low = _project(groups, inner, down)
        y = rows.summed_by_token(outputs)
        if down.bias is not None:
            y.addmm_(_by_expert(chosen, weights, count).to(dtype), down.bias.to(dtype))

        ctx.save_for_backward(x_cast if up.adapter else None, chosen, weights, order, ends, up_out, up_low, down_low)
        ctx.experts, ctx.kind, ctx.input_dtype = experts, kind, x.dtype
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, chosen, weights, order, ends, up_out, up_low, down_low = ctx.saved_tensors
        up, down, scale = ctx.experts.up, ctx.experts.down, GradScale()
        groups, rows, grad = ctx.kind(ends), _SortedRows(order, chosen.shape), scale.narrow(grad, up_out.dtype)
        inner, activation_backward = _activate_again(ctx.experts.activation, up_out)
        row_weights = rows.of_choices(weights)

        outputs_grad, update = rows.of_tokens(grad), None
        down_grads: list[Tensor] = []
        if down.adapter is not None:
            weighted = torch.mul(inner, row_weights, out=empty(inner, inner.shape))
            down_grads, update = _adapter_backward(groups, outputs_grad, weighted, down_low, down.adapter, scale)
            del weighted
        inner_grad = groups.times(outputs_grad, down.weight.T, update=update)
        del outputs_grad

        weights_grad = None
        if ctx.needs_input_grad[2]:
            products = torch.mul(inner, inner_grad, out=empty(inner, inner.shape))
            weights_grad = rows.by_choice(products.sum(1, dtype=torch.float32))
            del products
            if down.bias is not None:
                weights_grad += (grad @ down.bias.to(grad.dtype).T).gather(1, chosen)
            weights_grad = scale.restore(weights_grad, weights.dtype)
        up_out_grad, update = activation_backward(inner_grad.mul_(row_weights)), None
        del inner, inner_grad, activation_backward

        up_grads: list[Tensor] = []
        if up.adapter is not None:
            up_grads, update = _adapter_backward(groups, up_out_grad, rows.of_tokens(x), up_low, up.adapter, scale)
        x_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = rows.summed_by_token(groups.times(up_out_grad, up.weight.T, update=update))
            x_grad = scale.restore(x_grad, ctx.input_dtype)
        return x_grad, None, weights_grad, None, None, *up_grads, *down_grads
