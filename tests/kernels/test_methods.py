"""The kernels of dropout, DoRA and 8-bit AdamW against their plain forms."""

from types import SimpleNamespace

import pytest
import torch

from anytune.ops import adamw8bit, dispatch
from anytune.ops.adamw8bit import adamw8bit_
from anytune.ops.adapters import kept_by, masked
from anytune.ops.dora import scale_columns, scale_columns_backward
from tests.kernels.conftest import upcast

pytestmark = pytest.mark.any_device
shapes = pytest.mark.parametrize(
    ("layout", "rows", "width"), [("dense", 1, 1), ("sliced", 35, 77), ("transposed", 3, 1030), ("dense", 17, 1030)]
)


@shapes
def test_dropout(bench, layout, rows, width):
    x, key = bench.laid_out(layout, rows, width), (bench.integers(2**32, 2) - 2**31).int()
    assert torch.equal(bench.kernels.masked(x, key, 0.3, 1.0, 0.0, None), x * kept_by(key, rows, width, 0.3))
    onto = bench.normal(rows, width)
    expected = masked.plain(upcast(x), key, 0.9, 0.5, -1.0, upcast(onto))
    bench.kernels.masked(x, key, 0.9, 0.5, -1.0, onto)
    bench.close(onto, expected)


@shapes
def test_scaling_of_columns(bench, layout, rows, width):
    x, grad = (bench.laid_out(layout, rows, width) for _ in range(2))
    factors = bench.normal(2 * width, dtype=torch.float32)[::2]
    for bias in (None, bench.normal(width)):
        bench.check(scale_columns, x, factors, bias)
    expected = scale_columns_backward.plain(upcast(grad), upcast(x), factors)
    for ours, exact in zip(bench.kernels.scale_columns_backward(grad, x, factors), expected, strict=True):
        bench.close(ours, exact)


@pytest.mark.parametrize("bench", [("triton", torch.float32), ("cpu", torch.float32)], indirect=True, ids=str)
@pytest.mark.parametrize(
    ("sizes", "shift"), [((1,), 0), ((256, 0, 2064, 1024, 16), 0), ((256, 2064), 1), ((9001, 1, 300, 0), 0)], ids=str
)
def test_adamw8bit(bench, sizes, shift, monkeypatch):
    """Gradients lie in one buffer, `shift` values from its start, and each parameter is at a step of its own."""
    monkeypatch.setattr(adamw8bit, "_PIECE", 2048)
    zero, numbers = bench.normal(1).sum().zero_(), (0.1, 0.9, 0.999, 1e-8, 0.3)
    states = [
        [bench.normal(size), *(zero.new_zeros(size, dtype=x) for x in (torch.int8, torch.uint8)), scales]
        for size in sizes
        for scales in [zero.new_zeros(-(-size // 256), 2)]
    ]
    for step, skip in [(1, 0), (2, 0), (2, 1), (3, 0)]:
        flat = bench.normal(shift + sum(sizes)) * (3 * bench.normal(shift + sum(sizes))).exp()
        flat[512:768] = 0
        grads = flat.mul_(torch.nan if skip else 1)[shift:].split(sizes)
        before, expected = ([[x.clone() for x in state] for state in states] for _ in range(2))
        for update, own in ((bench.kernels.adamw8bit_, states), (adamw8bit_.plain, expected)):
            tensors = [(x, grads[index], *moments, zero + step + index) for index, (x, *moments) in enumerate(own)]
            update(zero + skip, tensors, *numbers)
        ours, before, expected = ([x for state in each for x in state] for each in (states, before, expected))
        assert adamw8bit_.agree(ours, expected, torch.float32)
        assert all(map(torch.equal, ours, before)) == all(map(torch.equal, expected, before)) == bool(skip)


def test_a_self_test_compares_the_tensors_in_a_list(monkeypatch):
    def skips_the_last(skip, tensors, *numbers):
        adamw8bit_.plain(skip, tensors[:-1], *numbers)

    for kernel in (adamw8bit_.plain, skips_the_last):
        monkeypatch.setattr(dispatch, "kernels_for", lambda *_, kernel=kernel: SimpleNamespace(adamw8bit_=kernel))
        passes = dispatch._matches_plain(torch.device("cpu"), torch.float32, adamw8bit.__name__, "adamw8bit_", ())
        assert passes == (kernel is not skips_the_last)
