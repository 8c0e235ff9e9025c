"""The C quantiser for NF4 gives the same bytes as the plain one."""

import pytest
import torch

from anytune.hardware.device import describe
from anytune.hardware.selection import named_device
from anytune.hardware.self_tests import Samples
from anytune.kernels import KernelUnavailableError, kernels_for
from anytune.ops import quantized
from anytune.ops.quantized import are_identical, c_quantizer, choose_quantizer, code_tables, nf4_quantize

CPU = torch.device("cpu")


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def build(request, several_threads):
    try:
        kernels_for(describe(CPU), request.param)
    except KernelUnavailableError as error:
        pytest.skip(str(error))
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (7, 65), (64, 64), (257, 64), (1030, 1021)])
def test_bytes_are_equal(build, dtype, shape):
    make = Samples(CPU, dtype)
    weight = make.normal(*shape) * make.normal(shape[0], 1)
    assert all(are_identical(c_quantizer(build)(x), nf4_quantize(x)) for x in (weight, weight.T, weight[:, ::2]))


@pytest.mark.parametrize("scale", [1.0, 0.0, 1e-40, 3e38])
def test_values_on_and_beside_every_edge(build, scale):
    levels = code_tables(CPU)[0]
    edges = (levels[:-1] + levels[1:]) / 2
    weight = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), levels])[None] * scale
    assert are_identical(c_quantizer(build)(weight), nf4_quantize(weight))


@pytest.mark.parametrize("bad", [float("inf"), -float("inf"), float("nan")])
def test_a_weight_that_is_not_finite_stays_so(build, bad):
    weight = Samples(CPU, torch.float32).normal(4, 64)
    weight[2, 9] = bad
    ours, plain = c_quantizer(build)(weight), nf4_quantize(weight)
    assert torch.equal(ours.packed, plain.packed) and torch.equal(ours.scales, plain.scales)
    assert not ours.decode_into(torch.empty(4, 64), reference=True).isfinite().any()


def test_the_kernel_is_chosen_after_its_self_test(build, capsys):
    assert choose_quantizer(CPU, build) is not nf4_quantize
    assert not capsys.readouterr().err


def test_one_wrong_bit_turns_the_kernel_off(build, monkeypatch, capsys):
    def wrong(weight):
        result = nf4_quantize(weight)
        result.packed[-1] ^= 1
        return result

    monkeypatch.setattr(quantized, "c_quantizer", lambda _: wrong)
    assert choose_quantizer(CPU, build) is nf4_quantize
    assert "nf4_quantize is off: its results differ" in capsys.readouterr().err


def test_without_c_kernels_the_plain_form_runs_and_says_so(monkeypatch, capsys):
    def absent(*_):
        raise KernelUnavailableError("there are no C kernels")

    monkeypatch.setattr(quantized, "kernels_for", absent)
    assert choose_quantizer(CPU, torch.float32) is nf4_quantize
    assert "there are no C kernels" in capsys.readouterr().err


def test_a_gpu_keeps_the_plain_form_without_a_notice(monkeypatch, capsys):
    monkeypatch.setattr(quantized, "describe", lambda _: named_device("t4"))
    assert choose_quantizer(torch.device("cuda"), torch.float16) is nf4_quantize
    assert not capsys.readouterr().err
