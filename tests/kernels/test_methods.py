"""The kernels of dropout, DoRA and 8-bit AdamW against their plain forms."""

import pytest
import torch

from anytune.ops import adamw8bit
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
@pytest.mark.parametrize("size", [1, 256, 9001])
def test_adamw8bit(bench, size, monkeypatch):
    monkeypatch.setattr(adamw8bit, "_PIECE", 2048)
    values = bench.normal(size)
    codes = values.new_zeros(size, dtype=torch.int8), values.new_zeros(size, dtype=torch.uint8)
    state, numbers = [values, *codes, values.new_zeros(-(-size // 256), 2)], (0.1, 0.9, 0.999, 1e-8, 0.3)
    for step, skip in [(1, 0), (2, 0), (2, 1), (3, 0)]:
        grad = bench.normal(size) * (3 * bench.normal(size)).exp() * (torch.nan if skip else 1)
        grad[512:768] = 0
        before, expected = ([x.clone() for x in state] for _ in range(2))
        for update, (values, *moments) in ((bench.kernels.adamw8bit_, state), (adamw8bit_.plain, expected)):
            update(values, grad, *moments, values.new_full((), step), values.new_full((), skip), *numbers)
        assert adamw8bit_.agree(state, expected, torch.float32)
        assert all(map(torch.equal, state, before)) == all(map(torch.equal, expected, before)) == bool(skip)
