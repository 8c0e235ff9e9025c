"""Our matmul against torch's in fp64."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from anytune.hardware.selection import named_device
from anytune.hardware.self_tests import Samples
from anytune.kernels import cpu
from anytune.ops import matmul
from anytune.ops.matmul import multiply, transposed
from anytune.ops.quantized import BLOCK_SIZES, int8_quantize, nf4_quantize, sample_of_checkpoint
from tests.tiny import relative_error

CPU = torch.device("cpu")
SIZES = [1, 2, 5, 6, 15, 16, 17, 64, 97, 193, 577, 1153]


def test_random_sizes_strides_and_kinds_of_weight(lanes, several_threads):
    draw, make = random.Random(0), Samples(CPU, torch.float32)

    def of_checkpoint(like):
        return sample_of_checkpoint(make, tuple(like.shape), draw.choice(BLOCK_SIZES), draw.random() < 0.5)

    for _ in range(300):
        (m, n, k), flipped = draw.choices(SIZES, k=3), draw.random() < 0.5
        exact = make.normal(*((n, k + 3) if flipped else (k, n + 3)))[:, 3:]
        floats = [lambda x: x, torch.Tensor.bfloat16, torch.Tensor.half]
        stored = draw.choice([*floats, nf4_quantize, int8_quantize, of_checkpoint])(exact)
        exact = stored if torch.is_tensor(stored) else stored.decode_into(torch.empty(exact.shape), reference=True)
        a = draw.choice([make.normal(m, k + 1)[:, 1:], make.normal(k, m).T, make.normal(1, 1).expand(m, k)])
        buffer = make.normal(m + 1, n + 20)
        before, out = buffer.clone(), buffer[:m, 2 : n + 2]
        onto = draw.choice([None, out, make.normal(n)])
        rank = draw.choice([0, 1, 16, 64])
        low, up = make.normal(m, rank + 2)[:, 2:], draw.choice([make.normal(rank, n), make.normal(n, rank).T])
        expected = 0.5 * (a.double() @ (exact.T if flipped else exact).double() + 0.25 * low.double() @ up.double())
        expected += 0 if onto is None else onto
        if onto is None:
            out.fill_(torch.nan)
        matmul.multiply_in_c(out, a, [stored], flipped, onto, [(low, up, 0.25) if rank else None], 0.5)
        assert (out - expected).abs().max() <= 1e-5 * max(expected.abs().max(), k**0.5), (m, n, k)
        before[:m, 2 : n + 2] = out
        assert torch.equal(buffer, before)


def test_every_fp16_value_is_read_exactly(lanes):
    weight, out = torch.arange(-(2**15), 2**15).short().view(torch.float16)[None], torch.empty(1, 2**16)
    matmul.multiply_in_c(out, torch.ones(1, 1), [weight], False, None, [None])
    torch.testing.assert_close(out, weight.float(), rtol=0, atol=0, equal_nan=True)


def test_the_number_of_threads_changes_no_bit(several_threads):
    make = Samples(CPU, torch.float32)
    a, b = make.normal(301, 700), make.normal(700, 333).bfloat16()
    if not matmul.reads_as_stored(b, torch.float32):
        pytest.skip("torch's matmul runs here")
    first = multiply(torch.empty(301, 333), a, b)
    torch.set_num_threads(1)
    assert torch.equal(first, multiply(torch.empty(301, 333), a, b))


@pytest.mark.any_device
@pytest.mark.parametrize("sizes", [(0, 4, 5), (20, 0, 5), (20, 4, 0), (20, 30, 40)], ids=str)
def test_empty_sizes_and_a_transposed_output(device, sizes):
    (m, n, k), make = sizes, Samples(device, torch.float32)
    a, b, out = make.normal(m, k), make.normal(k, n), torch.full((n, m), torch.nan, device=device).T
    torch.testing.assert_close(multiply(out, a, b, alpha=2.0), 2 * a @ b)


def test_an_apple_gpu_never_multiplies_into_part_of_a_tensor(monkeypatch):
    def addmm(*args, out, addmm=torch.addmm, **options):
        assert out.is_contiguous() and not out.storage_offset()
        return addmm(*args, out=out, **options)

    monkeypatch.setattr(matmul, "describe", lambda device: named_device("apple-m2"))
    monkeypatch.setattr(torch, "addmm", addmm)
    make = Samples(CPU, torch.float32)
    a, b, buffer = make.normal(4, 5), make.normal(5, 6), make.normal(9, 6)
    for out in (buffer[5:], buffer[:6, :4].T):
        expected = out + a @ b
        torch.testing.assert_close(multiply(out, a, b, out), expected)


@pytest.mark.parametrize("store", [torch.Tensor.bfloat16, nf4_quantize], ids=["bf16", "nf4"])
def test_a_subclass_of_tensor_gets_the_same_product(store):
    class Marked(torch.Tensor):
        pass

    make = Samples(CPU, torch.float32)
    a, b = make.normal(20, 30), transposed(store(make.normal(40, 30)))
    plain, marked = (multiply(torch.empty(20, 40), x, b) for x in (a, a.as_subclass(Marked)))
    assert relative_error(marked, plain) < 1e-6


NEEDS_JIT = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has dropped jit.trace")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=NEEDS_JIT), "fx"])
def test_a_tracer_sees_the_matmul(tracer):
    trace = torch.jit.trace if tracer == "jit" else lambda function, x: make_fx(function)(x)
    a, other, b = Samples(CPU, torch.float32).normal(3, 20, 20)
    traced = trace(lambda x: multiply(torch.empty_like(x), x, b), a)
    assert relative_error(traced(other), other @ b) < 1e-6


@NEEDS_JIT
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_tracer_is_refused_by_the_other_kernels(lanes):
    with pytest.raises(RuntimeError, match="cannot follow anytune's C kernels"):
        torch.jit.trace(lambda x: cpu.rope_rotate(x, x[0, :, :4], x[0, :, :4], x, False) or x, torch.ones(4, 4, 8))


def test_a_weight_that_changes_is_read_anew():
    make = Samples(CPU, torch.float32)
    a, weight = make.normal(20, 30), make.normal(40, 30)
    multiply(torch.empty(20, 40), a, weight.T)
    weight.data.neg_()
    assert relative_error(multiply(torch.empty(20, 40), a, weight.T), a @ weight.T) < 1e-6


def test_sizes_that_do_not_match_raise():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        multiply(torch.empty(20, 40), torch.empty(20, 30), torch.empty(31, 40))
