"""The int16 matmul against its plain form, and against torch's in fp64."""

import gc
import random

import pytest
import torch

from anytune.hardware.selection import named_device
from anytune.hardware.self_tests import Samples
from anytune.kernels.cpu import products
from anytune.ops import matmul
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.grouped import CGroupedMatmul, ExpertLoop, Stack
from anytune.ops.int16 import int16_product
from anytune.ops.matmul import multiply, multiply_in_c, why_no_int16
from anytune.ops.projection import Joined, project, project_reference
from anytune.ops.quantized import Fp8Weight, int8_quantize, nf4_quantize
from tests.int16 import require_kernel
from tests.tiny import relative_error

CPU = torch.device("cpu")
# Rounding two operands to steps of norm / 46,000 errs by 2.1e-4 in a slice of 576. bf16 errs by 2.3e-3.
ERROR = 3e-4
STORES = {"fp32": torch.clone, "bf16": torch.Tensor.bfloat16, "fp16": torch.Tensor.half}
STORES |= {"nf4": nf4_quantize, "int8": int8_quantize}


@pytest.fixture
def kernel():
    require_kernel()


@pytest.fixture(params=["kernel by rows", "kernel by columns", "plain"])
def times(request):
    """`a @ b` in int16."""
    if request.param == "plain":
        return int16_product
    request.getfixturevalue("kernel")
    laid_out = torch.Tensor.contiguous if request.param == "kernel by rows" else lambda b: b.T.contiguous().T
    return lambda a, b: in_int16(a, laid_out(b))


@pytest.fixture
def normal():
    return Samples(CPU, torch.float32).normal


def in_int16(a, b):
    return multiply(torch.full((len(a), b.shape[1]), torch.nan), a, b, int16=True)


def dense(weight):
    return weight.float() if torch.is_tensor(weight) else weight.decode_into(torch.empty(weight.shape), reference=True)


def errors(actual, a, b, dim=None):
    exact = a.double() @ b.double()
    return (actual - exact).norm(dim=dim) / exact.norm(dim=dim)


def test_random_sizes_strides_and_kinds_of_weight(kernel, lanes, normal, several_threads):
    draw, sizes = random.Random(0), [1, 2, 5, 6, 15, 16, 17, 33, 64, 97, 193, 577, 1153]
    for _ in range(80):
        m, width, flipped = draw.choice(sizes[:-2]), draw.choice(sizes), draw.random() < 0.5
        heights = draw.choices(sizes[:-1], k=draw.choice([1, 1, 3]))
        stores = [*STORES.values(), lambda x: x, lambda x: x.T.contiguous().T]
        weights = [draw.choice(stores)((normal(x, width + 3) + draw.choice([0, 2]))[:, 3:]) for x in heights]
        k, n = (width, sum(heights)) if flipped else (sum(heights), width)
        a = draw.choice([normal(m, k + 1)[:, 1:], normal(k, m).T])
        buffer = normal(m + 1, n + 20)
        before, out = buffer.clone(), buffer[:m, 2 : n + 2]
        onto = draw.choice([None, out, normal(n), normal(m, n)])
        ranks = draw.choices([0, 1, 16, 64, 65], k=len(heights))
        ups = [normal(rank, height if flipped else n) for rank, height in zip(ranks, heights, strict=True)]
        updates = [(normal(m, len(up)), up, 0.25) if len(up) else None for up in ups]
        added = [0.25 * x[0] @ up if x else torch.zeros(m, up.shape[1]) for x, up in zip(updates, ups, strict=True)]
        if flipped:
            expected = int16_product(a, torch.cat([dense(x) for x in weights]).T) + torch.cat(added, 1)
        else:
            expected = sum(map(int16_product, a.split(heights, 1), map(dense, weights))) + sum(added)
        expected = 0.5 * expected + (0 if onto is None else onto)
        multiply_in_c(out, a, weights, flipped, onto, updates, 0.5, int16=True)
        # The two differ only where a value lies halfway between two integers.
        assert (out - expected).norm() <= 5e-5 * max(expected.norm(), k**0.5), (m, heights, width, flipped)
        before[:m, 2 : n + 2] = out
        assert torch.equal(buffer, before)


@pytest.mark.parametrize("k", [576, 14_336])
def test_the_error_is_that_of_rounding_whatever_the_width(times, normal, k):
    a, b = normal(30, k), normal(k, 40)
    assert ERROR / 3 < errors(times(a, b), a, b) < ERROR


@pytest.mark.parametrize("k", [1, 2, 3, 576, 14_336])
def test_rows_that_line_up_with_columns_cannot_overflow(times, normal, k):
    signs = normal(k).sign()
    a = torch.stack([signs, -signs, signs * (torch.arange(k) < 2), signs * (torch.arange(k) < 1)])
    # Equal values all round the same way, so their errors add up.
    assert errors(times(a, a.T), a, a.T, 1).max() < 2 * ERROR


@pytest.mark.parametrize(("of_a", "of_b"), [(1e3, 1), (1e3, 1e-3), (1, 1e3), (1e-3, 1e3), (1e3, 0), (1e6, 1e-6)])
def test_outlier_channels_cost_no_accuracy(times, normal, of_a, of_b):
    a, b, channels = normal(30, 1536), normal(1536, 200), [3, 700, 701, 1500]
    a[:, channels] *= of_a
    b[channels] *= of_b
    assert errors(times(a, b), a, b) < ERROR


def test_a_constant_that_cancels_costs_no_accuracy(times, normal):
    """The gradient of logits sums to zero, and some columns of GPT-2's head are almost constant."""
    a, b = (3 * normal(30, 5000)).softmax(1) - torch.eye(30, 5000), normal(5000, 40)
    b[:, ::3] += 200
    assert errors(times(a, b), a, b, 0).max() < 2 * ERROR


def test_one_huge_column_costs_the_others_no_accuracy(times, normal):
    a, b = normal(100, 576), normal(576, 40)
    b[:, 7] *= 1e20
    assert errors(times(a, b), a, b, 0).max() < ERROR


@pytest.mark.parametrize(("of_a", "of_b"), [(1e-33, 1), (1e35, 1), (1, 1e-33), (1, 1e30), (1e30, 1e-30), (1e-30, 1e30)])
def test_tiny_and_huge_magnitudes(times, normal, of_a, of_b):
    a, b = normal(7, 700) * of_a, normal(700, 40) * of_b
    assert errors(times(a, b), a, b) < ERROR


def test_zeros_stay_zeros_and_subnormals_stay_finite(times, normal):
    a, b = normal(7, 1152), normal(1152, 40)
    a[1], a[2, :576], b[:, 1], b[576:, 3], b[5] = 0, 0, 0, 0, 0
    a[3], b[:, 4] = 1e-43, 1e-43
    actual = times(a, b)
    assert not actual[1].any() and not actual[:, 1].any() and errors(actual, a, b) < ERROR
    assert not times(a, torch.zeros_like(b)).any()


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_an_inf_or_nan_spoils_its_own_row_or_column_alone(times, normal, bad):
    a, b = normal(7, 700), normal(700, 40)
    a[2, 650], b[9, 30] = bad, bad
    actual, expected = times(a, b), a @ b
    assert torch.equal(actual.isfinite(), finite := expected.isfinite())
    assert relative_error(actual[finite], expected[finite]) < ERROR


def test_an_overflow_is_visible(times):
    assert not times(torch.full((3, 64), 1e30), torch.full((64, 20), 1e10)).isfinite().any()


def test_no_bit_of_a_row_depends_on_the_other_rows_or_on_the_threads(kernel, normal, several_threads):
    a, b = normal(2100, 700), normal(233, 700).bfloat16().T
    whole = in_int16(a, b)
    torch.set_num_threads(1)
    for rows in (slice(0, 1), slice(5, 16), slice(1000, 1100), slice(2097, None)):
        assert torch.equal(in_int16(a[rows], b), whole[rows])


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda w: w.mul_(100), lambda w: w.neg_(), lambda w: w[3].mul_(1e-3), lambda w: w[-1, -1:].fill_(50)],
    ids=["all", "signs", "row", "value"],
)
def test_scales_follow_a_weight_that_changes_behind_autograd(kernel, normal, change, flipped):
    a, b, onto = normal(30, 600), normal(600, 600), normal(30, 600)
    b = b.T if flipped else b
    in_int16(a, b)
    change(b.data)
    out = onto.clone()
    assert torch.equal(multiply(out, a, b, out, int16=True), multiply(onto, a, b.clone(), onto, int16=True))


def test_scales_are_kept_from_call_to_call_and_die_with_their_weight(kernel, normal, several_threads):
    gc.collect()
    before, b = len(products._tables), normal(700, 900)
    for rows in (1, 100, 7):
        for matrix in (b, b.T):
            in_int16(normal(rows, len(matrix)), matrix)
    tables = list(products._tables[b.untyped_storage()].values())
    # A table's third number counts the calls for which it will be made anew.
    assert [int(table.view(torch.int32)[0, 2]) for table in tables] == [0, 0]
    assert sum(table.nbytes for table in tables) < 0.02 * b.nbytes
    del b, matrix
    assert len(products._tables) == before


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_joined_projections_and_their_gradients(kernel, normal, store):
    def adapter(out):
        return Adapter((normal(4, 64) / 8).requires_grad_(), normal(out, 4).requires_grad_(), 0.7)

    layers = [Projection(store(normal(n, 64)), normal(n), adapter(n), int16=True) for n in (40, 24)]
    x, grad, joined = normal(30, 64).requires_grad_(), normal(30, 64), Joined(layers, torch.float32)
    outputs = project(x, joined, x.dtype), torch.cat([project_reference(x, layer) for layer in layers], 1)
    actual, exact = ([y, *torch.autograd.grad(y, [x, *joined.parameters], grad)] for y in outputs)
    of_y, of_x, *of_adapters = map(relative_error, actual, exact)
    assert 1e-5 < of_y < ERROR and 1e-5 < of_x < ERROR and max(of_adapters) < 1e-6


def test_a_weight_that_trains_stays_in_fp32(normal):
    x, weight = normal(30, 64), normal(40, 64).requires_grad_()
    y = project(x, Joined([Projection(weight, int16=True)], x.dtype), x.dtype)
    assert relative_error(y, x @ weight.T) < 1e-6


def test_fp8_experts_stay_in_fp32(normal):
    codes = (torch.arange(40 * 64) * 7 % 256).to(torch.uint8)[:, None]
    x, weight = normal(30, 64), Fp8Weight(codes, normal(256), normal(40, 1), 64, (40, 64))
    y = CGroupedMatmul(torch.tensor([30], dtype=torch.int32)).times(x, Stack(weight, 1, int16=True))
    assert relative_error(y, x @ dense(weight).T) < 1e-6


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_experts_have_scales_of_their_own(kernel, normal, several_threads, monkeypatch, store, flipped):
    # The plain form is many times slower than fp32.
    monkeypatch.delattr(matmul, "int16_product")
    ends = torch.tensor([0, 3, 3, 140, 141], dtype=torch.int32)
    stored = store((normal(5, 64, 128) * normal(5, 1, 1).exp()).flatten(0, 1))
    stack = Stack(stored.view(5, 64, 128) if torch.is_tensor(stored) else stored, 5, flipped, int16=True)
    (n, k), whole = stack.features, stack.whole(torch.float32, reference=True)
    x, bias, update = normal(141, k), normal(5, n), (normal(141, 70) / 8, normal(5, 70, n))
    actual = CGroupedMatmul(ends).times(x, stack, bias, update)
    exact = ExpertLoop(ends).times(x, Stack(whole, 5, is_transposed=True), bias, update)
    assert 1e-5 < relative_error(actual, exact) < ERROR
    assert relative_error(actual, ExpertLoop(ends).times(x, stack, bias, update)) < 1e-6


def test_the_plain_form_runs_where_there_is_no_kernel(normal, monkeypatch):
    monkeypatch.setattr(matmul, "runs_in_c", lambda *args: False)
    a, b = normal(7, 100), normal(100, 20)
    assert torch.equal(in_int16(a, b), int16_product(a, b))


def test_only_an_x86_cpu_has_the_kernel():
    assert not why_no_int16(named_device("cpu-avx2"))
    assert "x86" in why_no_int16(named_device("apple-m2"))
