"""The short convolution and the gated norm, against torch's own ops on each row alone."""

import pytest
import torch
import torch.nn.functional as F

from anytune.ops import norms, short_conv
from anytune.ops.layout import Layout

pytestmark = pytest.mark.any_device

LENGTHS = (5, 1, 2)


def forms(bench, op):
    return getattr(bench.kernels, op.name), op.plain


@pytest.mark.parametrize(("layout", "width", "count"), [("sliced", 1031, 4), ("transposed", 7, 3)])
def test_the_convolution_stays_inside_rows(bench, layout, width, count):
    x, grad = (bench.laid_out(layout, sum(LENGTHS), width) for _ in range(2))
    taps, bias = bench.normal(count, width, dtype=torch.float32), bench.normal(width, dtype=torch.float32)
    offsets = Layout.of(LENGTHS, x.device).positions
    wide, weight = x.cpu().float().requires_grad_(), taps.cpu().requires_grad_()
    rows = (F.pad(row.T, (count - 1, 0)) for row in wide.split(LENGTHS))
    plain = torch.cat([F.conv1d(row, weight.T[:, None], bias.cpu(), groups=width).T for row in rows])
    (slope,) = torch.autograd.grad(F.silu(plain), plain, grad.cpu().float())
    x_grad, taps_grad = torch.autograd.grad(plain, (wide, weight), grad.cpu().float())

    def check(op, expected, *arguments):
        for form in forms(bench, op):
            out = bench.laid_out(layout, *x.shape).copy_(grad)
            form(*(out if each is ... else each for each in arguments))
            bench.close(out.cpu(), expected.detach())

    check(short_conv.short_conv_forward, plain, x, taps, bias, offsets, ..., False)
    check(short_conv.short_conv_forward, F.silu(plain), x, taps, bias, offsets, ..., True)
    check(short_conv.short_conv_silu_backward_, slope, x, taps, bias, offsets, ...)
    check(short_conv.short_conv_backward, x_grad, grad, taps, offsets, ...)
    bench.close(short_conv.taps_grad(x, grad, offsets, count).cpu(), taps_grad)


@pytest.mark.parametrize(("layout", "heads", "width", "silu"), [("dense", 9, 128, True), ("sliced", 3, 7, False)])
def test_the_gated_norm(bench, layout, heads, width, silu):
    x, gate, grad = (bench.laid_out(layout, 2, heads, width) for _ in range(3))
    weight = bench.normal(width, dtype=torch.float32)
    leaves = [each.to(torch.float32, copy=True).requires_grad_() for each in (x, gate, weight)]
    out = F.rms_norm(leaves[0], [width], leaves[2], 0.1) * (F.silu if silu else F.sigmoid)(leaves[1])
    *expected, weight_grad = out.detach(), *torch.autograd.grad(out, leaves, grad.float())
    both = forms(bench, norms.gated_norm_forward), forms(bench, norms.gated_norm_backward)
    for forward, backward in zip(*both, strict=True):
        results = [bench.laid_out(layout, *x.shape) for _ in range(3)]
        forward(x, gate, weight, 0.1, silu, results[0])
        backward(x, gate, weight, 0.1, silu, grad, *results[1:])
        for result, wanted in zip(results, expected, strict=True):
            bench.close(result, wanted)
    bench.close(norms.gated_norm_weight_grad(x, gate, 0.1, silu, grad), weight_grad)
