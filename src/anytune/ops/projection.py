"""Linear layers with LoRA adapters: y = x W.T + b + scale * dropout(x) A.T B.T, with a hand-written backward.

Projections that read the same input are joined: one matmul serves their weights, and one their A matrices.
Everything is computed in one given dtype. A trained weight's gradient is summed and returned in fp32.
DoRA's magnitudes then scale the output, as `ops/dora.py` describes.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.projection import Activation
from anytune.ops.adapters import AdapterGroup, Projection, masked
from anytune.ops.autograd import Function, GradScale
from anytune.ops.cpu_lora import CpuLora
from anytune.ops.deferred import Operand, computed, source_of
from anytune.ops.dora import DropoutChange, Magnitudes, inverse_norms
from anytune.ops.fused_lora import FusedLora
from anytune.ops.matmul import (
    Matrices,
    Update,
    matrices_of,
    multiply,
    multiply_in_c,
    multiply_updated,
    runs_in_c,
    transposed,
    weight_grad,
)


def project_reference(x: Tensor, projection: Projection) -> Tensor:
    """What `project` computes for one projection, in plain PyTorch and with autograd's own backward."""
    weight, bias, adapter, rows = projection.weight, projection.bias, projection.adapter, projection.rows
    dense = weight if isinstance(weight, Tensor) else weight.decode_into(x.new_empty(weight.shape), reference=True)

    def base(x: Tensor, bias: Tensor | None) -> Tensor:
        y = F.linear(x, dense.to(x.dtype), None if bias is None else bias.to(x.dtype))
        if rows is None:
            return y
        own_bias = None if bias is None else bias[rows.ids].to(rows.values.dtype)
        return y.index_copy(-1, rows.ids, F.linear(x.to(rows.values.dtype), rows.values, own_bias).to(y.dtype))

    y = base(x, bias)
    if adapter is None:
        return y
    dropped = F.dropout(x.to(adapter.a.dtype), adapter.dropout)
    update = F.linear(F.linear(dropped, adapter.a), adapter.b) * adapter.scale
    if adapter.magnitude is not None:
        factors = adapter.magnitude * inverse_norms(dense, dense, adapter, rows, None, torch.float32)
        unbiased = base(dropped.to(x.dtype), None) if adapter.dropout or bias is not None else y
        update = (factors - 1) * unbiased + factors * update
    return (y + update).to(x.dtype)


class Joined:
    """One call of the projections that share an input, such as q, k and v. Their outputs lie side by side."""

    def __init__(self, projections: Sequence[Projection], dtype: torch.dtype, scale: GradScale | None = None) -> None:
        """All calls in one region of fp16 ops must share one `scale`."""
        self.projections, self.dtype, self.scale = projections, dtype, scale or GradScale()
        self.widths = [projection.weight.shape[0] for projection in projections]
        ends = itertools.accumulate(self.widths)
        placed = [(x, slice(end - width, end)) for x, width, end in zip(projections, self.widths, ends, strict=True)]
        adapted = [(projection.adapter, columns) for projection, columns in placed if projection.adapter is not None]
        self.has_dropout = any(adapter.dropout for adapter, _ in adapted)
        self._magnitudes = Magnitudes.of(placed, dtype)
        self._fused = None if self._magnitudes else FusedLora.of(adapted, dtype)
        # Each adapter has its own dropout mask, so only those without dropout can share a matmul.
        groups = [[one] for one in adapted] if self.has_dropout else [adapted]
        self._groups = [] if self._fused else [AdapterGroup(group) for group in groups if group]
        self._trained = [
            (tensor, columns)
            for projection, columns in placed
            for tensor in (projection.weight, projection.bias)
            if isinstance(tensor, Tensor) and tensor.requires_grad
        ]
        self._rows = projections[0].rows
        self._int16 = projections[0].int16 and not any(tensor.ndim == 2 for tensor, _ in self._trained)
        is_plain = dtype == torch.float32 and not (self.has_dropout or self._magnitudes or self._trained or self._rows)
        self._cpu = CpuLora(projections, self.widths, self._int16) if is_plain else None
        # In the order of `backward`'s gradients: each A and B, magnitudes, trained weights and biases, replaced rows.
        self.parameters = [matrix for adapter, _ in adapted for matrix in (adapter.a, adapter.b)]
        if self._magnitudes is not None:
            self.parameters += self._magnitudes.parameters
        self.parameters += [tensor for tensor, _ in self._trained]
        if self._rows is not None:
            self.parameters.append(self._rows.values)

    @property
    def _weight_under_rows(self) -> Tensor:
        (projection,) = self.projections
        assert isinstance(projection.weight, Tensor)
        return projection.weight

    def packs(self, x: Activation) -> bool:
        """Whether these projections run in int16, in the kernel that writes and reads packed activations."""
        return self._int16 and self._cpu is not None and self._cpu.can_make(x)

    def operand(self, x: Activation) -> Operand:
        """An input or a gradient for these projections. It stays deferred where their kernel can make it."""
        return x if self._cpu is not None and self._cpu.can_make(x) else computed(x)

    def matrices(self) -> Matrices:
        weights = [projection.weight for projection in self.projections]
        return matrices_of(weights, self.dtype, self.projections[0].buffers)

    def _bias(self, x: Tensor) -> Tensor | None:
        biases = [projection.bias for projection in self.projections]
        if all(bias is None for bias in biases):
            return None
        pairs = zip(biases, self.widths, strict=True)
        parts = [x.new_zeros(width) if bias is None else bias.to(self.dtype) for bias, width in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _output(
        self, x: Tensor, matrices: Matrices, updates: dict[int, Update], onto: Tensor | None, y: Tensor | None = None
    ) -> Tensor:
        """The projections plus `onto`, which is a bias, a matrix, or the output `y` itself."""
        y, start = empty(x, (x.shape[0], sum(self.widths))) if y is None else y, 0
        if runs_in_c(y, x, matrices, self._int16):
            if isinstance(joined := matrices[0], Tensor) and len(matrices) < len(self.widths):
                matrices = joined.split_with_sizes(self.widths)
            own = [updates.pop(start, None) for start in itertools.accumulate(self.widths[:-1], initial=0)]
            multiply_in_c(y, x, matrices, True, onto, own, 1.0, self._int16)
        else:
            for matrix in matrices:
                columns = slice(start, start := start + matrix.shape[0])
                update = updates.pop(columns.start, None) if len(matrices) == len(self.widths) else None
                out = y[:, columns]
                addend = out if onto is y else None if onto is None else onto[..., columns]
                multiply_updated(out, x, transposed(matrix), addend, update, self._int16)
        for start, (low, up, scale) in updates.items():
            multiply(out := y[:, start : start + up.shape[1]], low, up, out, scale)
        if self._rows is not None:
            self._rows.correct_output(y, x, self._weight_under_rows)
        return y

    def _fused_output(self, x: Tensor, matrices: Matrices, low: Tensor, skip: Tensor | None) -> Tensor:
        """A matmul reads an addend at little cost, so the update comes first, unless rounding could then lose it."""
        assert self._fused is not None
        if (bias := self._bias(x)) is None and skip is None:
            y = self._fused.expand(empty(x, (x.shape[0], sum(self.widths))), low)
            return self._output(x, matrices, {}, y, y)
        y = self._output(x, matrices, {}, bias)
        return self._fused.expand(y if skip is None or skip.dtype == y.dtype else empty(skip, y.shape), low, y, skip)

    def _input_grad(
        self, grad: Tensor, matrices: Matrices, updates: list[Update], keys: Sequence[Any], onto: Tensor | None
    ) -> Tensor:
        x_grad = empty(grad, (grad.shape[0], matrices[0].shape[1])) if onto is None else onto
        folded = updates.pop() if updates and not self.has_dropout else None
        if runs_in_c(x_grad, grad, matrices, self._int16):
            multiply_in_c(x_grad, grad, matrices, False, onto, [folded, *[None] * len(matrices[1:])], 1.0, self._int16)
        else:
            for part, matrix in zip(grad.split_with_sizes([x.shape[0] for x in matrices], 1), matrices, strict=True):
                onto, folded = multiply_updated(x_grad, part, matrix, onto, folded, self._int16), None
        for (low_grad, a, _), key, group in zip(updates, keys, self._groups, strict=False):
            if key is None:
                multiply(x_grad, low_grad, a, x_grad)
            else:
                masked(multiply(empty(x_grad, x_grad.shape), low_grad, a), key, group.rate, 1.0, 0.0, x_grad)
        if self._rows is not None:
            self._rows.correct_input_grad(x_grad, grad, self._weight_under_rows)
        return x_grad

    def forward(
        self, x: Operand, matrices: Matrices | None = None, skip: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The output for [tokens, in], and the tensors that `backward` needs beside `x`.

        The output is in the compute dtype. With `skip`, it is the sum of the two, in the dtype of `skip`.
        """
        self._input_dtype = source_of(x).dtype
        x, onto = x if self._input_dtype == self.dtype else computed(x).to(self.dtype), None
        if self._fused is not None:
            keys, low = self._fused.shrink(x := computed(x))
            return self._fused_output(x, matrices or self.matrices(), low, skip), [keys, low]
        if self._magnitudes is None:
            onto = self._bias(source_of(x))
            if onto is None and skip is not None and skip.is_cpu and skip.dtype == self.dtype == torch.float32:
                onto, skip = skip, None
        if self._cpu is not None and self._cpu.takes(x, onto):
            y, saved = self._cpu.forward(x, onto)
        else:
            x, matrices = computed(x), matrices or self.matrices()
            results = [group.forward(x) for group in self._groups]
            updates = {start: update for _, from_group in results for start, update in from_group.items()}
            # For each group, its dropout key and then its product with the As.
            saved = [tensor for from_group, _ in results for tensor in from_group]
            y = self._output(x, matrices, updates, onto)
            if self._magnitudes is not None:
                y, saved = self._magnitudes.forward(x, y, self._bias(x), matrices, saved[0::2]), [*saved, y]
        return y if skip is None else y.to(skip.dtype).add_(skip), saved

    def bound(self, example: Operand, prepacks: bool) -> Callable[[Operand, Tensor | None], Tensor]:
        """`forward` for generation, from an input like `example` and a `skip`. The weights must stay where they are.

        A decoding step is so short that Python's checks would take as long as the matmuls, so they are made once.
        """
        bias = self._bias(source_of(example))
        if self._cpu is None or not self._cpu.takes(example, bias):
            return lambda x, skip: self.forward(computed(x), skip=skip)[0]
        forward = self._cpu.bound(prepacks)
        if bias is None:
            return forward
        return lambda x, skip: forward(x, bias if skip is None else skip + bias)

    def replay(self, x: Operand) -> list[Tensor | None]:
        """The tensors that an earlier `forward` saved for `backward`. It draws the same random numbers again."""
        if self._cpu is not None and self._cpu.takes(x):
            return self._cpu.forward(x, None, needs_output=False)[1]
        if self._magnitudes is not None:
            return self.forward(x)[1]
        x = computed(x).to(self.dtype)
        if self._fused is not None:
            return list(self._fused.shrink(x))
        return [tensor for group in self._groups for tensor in group.forward(x)[0]]

    def _base_grads(
        self,
        outer: Tensor,
        grad: Tensor,
        x: Tensor,
        changes: Sequence[tuple[DropoutChange, Tensor]],
        sums: Sequence[Tensor],
    ) -> list[Tensor]:
        """The gradients of trained weights, biases and rows.

        `outer` is the gradient of the output, and `grad` that of the output before DoRA scales it.
        """
        grads = []
        for (tensor, columns), total in zip(self._trained, sums or itertools.repeat(None), strict=False):
            if tensor.ndim == 1:
                total = outer[:, columns].sum(0, dtype=torch.float32)
            else:
                total = weight_grad(grad[:, columns], x, total)
                for change, d_grad in changes:
                    if change.columns == columns:
                        weight_grad(d_grad, change.of(x), total)
                if self._rows is not None:
                    total.index_fill_(0, self._rows.ids, 0)
            grads.append(self.scale.restore(total, torch.float32))
        if self._rows is not None:
            total = self._rows.values_grad(grad, x)
            for change, d_grad in changes:
                total += self._rows.values_grad(d_grad, change.of(x))
            grads.append(self.scale.restore(total, self._rows.values.dtype))
        return grads

    def backward(
        self,
        grad: Operand,
        x: Operand | None,
        saved: Sequence[Any],
        needs_input: bool,
        matrices: Matrices | None = None,
        sums: Sequence[Tensor] = (),
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The gradient of `x` if `needs_input`, and the gradients of `parameters`. Only the latter need `x` itself.

        With fp32 `sums`, one for each parameter, each gradient is added to its sum.
        """
        if self._cpu is not None and not sums and self._input_dtype == self.dtype:
            low = saved[1] if saved else None
            if self._cpu.takes(x, None, grad, low):
                return self._cpu.backward(grad, x, low, needs_input)
        grad = outer = self.scale.narrow(computed(grad), self.dtype)
        grads: list[Tensor] = []
        updates: list[Update] = []
        changes: list[tuple[DropoutChange, Tensor]] = []
        keys = saved[0 : 2 * len(self._groups) : 2]
        if self.parameters:
            assert x is not None
            x, magnitude_grads = computed(x).to(self.dtype), list[Tensor]()
            if self._magnitudes is not None:
                grad, magnitude_grads, changes = self._magnitudes.backward(outer, saved[-1], keys, self.scale)
            if self._fused is not None:
                grads, low_grad = self._fused.backward(grad, x, saved[0], saved[1], self.scale)
            for group, key, low in zip(self._groups, keys, saved[1::2], strict=False):
                from_group, update = group.backward(grad, x, key, low, self.scale)
                grads += from_group
                updates.append(update)
            grads += magnitude_grads
            grads += self._base_grads(outer, grad, x, changes, sums[len(grads) :])
            if sums:
                grads = [total if own is total else total.add_(own) for total, own in zip(sums, grads, strict=True)]
        if not needs_input:
            return None, grads
        of_adapters = None if self._fused is None else self._fused.input_grad(low_grad, saved[0])
        x_grad = self._input_grad(grad, matrices := matrices or self.matrices(), updates, keys, of_adapters)
        for change, d_grad in changes:
            change.add_input_grad(x_grad, d_grad, matrices)
        # An input in the compute dtype lies inside the region of fp16 ops, where gradients stay scaled.
        return x_grad if self._input_dtype == self.dtype else self.scale.restore(x_grad, self._input_dtype), grads


def project(x: Tensor, joined: Joined, out_dtype: torch.dtype, skip: Tensor | None = None) -> Tensor:
    """The joined projections of `x` [..., in], with a gradient. `skip` [tokens, out] is added to the output."""
    y = _Project.apply(x.reshape(-1, x.shape[-1]), skip, joined, out_dtype, *joined.parameters)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Project(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, skip: Tensor | None, joined: Joined, out_dtype: torch.dtype, *parameters: Tensor
    ) -> Tensor:
        y, saved = joined.forward(x, skip=skip)
        ctx.save_for_backward(x if parameters else None, *saved)
        ctx.joined = joined
        return y.to(out_dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        x_grad, grads = ctx.joined.backward(grad, x, saved, ctx.needs_input_grad[0])
        return x_grad, grad if ctx.needs_input_grad[1] else None, None, None, *grads
