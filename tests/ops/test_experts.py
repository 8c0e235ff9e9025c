"""The experts' op against a token-by-token sum in fp64, on weights that have their adapters added."""

import os
import typing

import pytest
import torch
import torch.nn.functional as F

from anytune.hardware import self_tests
from anytune.hardware.device import describe
from anytune.hardware.selection import named_device
from anytune.hardware.self_tests import Samples
from anytune.ops import experts as op
from anytune.ops import grouped
from anytune.ops.activations import GatedKernel
from anytune.ops.adapters import Adapter
from anytune.ops.experts import ExpertProjection, Experts, mix
from anytune.ops.grouped import Stack
from anytune.ops.quantized import int8_quantize, nf4_quantize
from tests import stand_ins
from tests.tiny import relative_error, skip_unless_supported

pytestmark = pytest.mark.any_device
COUNT, HIDDEN, INNER = 6, 40, 24
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}


def interleaved(wide):
    return wide[:, ::2].tanh() * (wide[:, 1::2] + 1)


def swiglu(wide):
    return F.silu(wide[:, :INNER]) * wide[:, INNER:]


def projection(device, shape, rank, quantize, is_transposed):
    weight = torch.randn(COUNT, *shape[:: -1 if is_transposed else 1], device=device) / shape[1] ** 0.5
    stack = Stack(quantize(weight.flatten(0, 1)) if quantize else weight, COUNT, is_transposed)
    a, b = (
        (0.1 * torch.randn(COUNT, *x, device=device)).requires_grad_() for x in ((rank, shape[1]), (shape[0], rank))
    )
    bias = torch.randn(COUNT, shape[0], device=device) if is_transposed else None
    return ExpertProjection(stack, bias, Adapter(a, b, 1.5) if rank else None)


def textbook(x, chosen, weights, experts, activation):
    def project(row, expert, own):
        weight = own.weight.whole(torch.float32, reference=True)[expert].T.double()
        if own.adapter:
            weight = weight + 1.5 * own.adapter.b[expert].double() @ own.adapter.a[expert].double()
        return row @ weight.T + (0 if own.bias is None else own.bias[expert])

    return torch.cat(
        [
            sum(
                w * project(activation(project(row, e, experts.up)), e, experts.down) for e, w in zip(*own, strict=True)
            )
            for row, *own in zip(x.double().split(1), chosen.tolist(), weights.double(), strict=True)
        ]
    )


def skip_unless_triton_runs(device, dtype):
    pytest.importorskip("triton")
    if device.type == "cpu" and ("TRITON_INTERPRET" not in os.environ or dtype == torch.bfloat16):
        pytest.skip("on a CPU this needs Triton's interpreter, whose tl.dot is wrong in bf16")
    if device.type != "cpu" and not (describe(device).native_bf16 and dtype != torch.float32):
        pytest.skip("Triton would use no matrix units")


@pytest.mark.parametrize("kind", typing.get_args(grouped.Groups))
@pytest.mark.parametrize(
    ("dtype", "ranks", "quantize", "is_transposed"),
    [
        (torch.float32, (3, 70), None, False),
        (torch.float32, (0, 5), nf4_quantize, True),
        (torch.float32, (0, 0), int8_quantize, False),
        (torch.bfloat16, (4, 0), nf4_quantize, False),
        (torch.float16, (3, 8), None, True),
    ],
)
def test_the_output_and_every_gradient(device, monkeypatch, kind, dtype, ranks, quantize, is_transposed):
    skip_unless_supported(device, dtype)
    if kind is grouped.TritonGroupedMatmul:
        skip_unless_triton_runs(device, dtype)
    elif kind is grouped.CGroupedMatmul and kind is not grouped._chosen(device, dtype):
        pytest.skip("this device has no such matmul in this dtype")
    monkeypatch.setattr(op, "groups_for", lambda *_: kind)
    torch.manual_seed(0)
    shapes = (2 * INNER, HIDDEN), (HIDDEN, INNER)
    up, down = (projection(device, *x, quantize, is_transposed) for x in zip(shapes, ranks, strict=True))
    experts = Experts(up, down, interleaved if is_transposed else GatedKernel(False))
    # The first, the last and one between get no token.
    chosen = torch.tensor([1, 2, 4], device=device)[torch.rand(19, 3, device=device).topk(2).indices]
    x, weights = (torch.randn(19, width, device=device, requires_grad=True) for width in (HIDDEN, 2))
    leaves = [x, weights, *(matrix for adapter in experts.adapters for matrix in (adapter.a, adapter.b))]
    # Without a scale, this would vanish in fp16.
    grad = 1e-9 * torch.randn(19, HIDDEN, device=device)
    found = mix(x, chosen, weights, experts, dtype)
    expected = textbook(x, chosen, weights, experts, interleaved if is_transposed else swiglu)
    pairs = zip(*([y, *torch.autograd.grad(y, leaves, grad.to(y))] for y in (found, expected)), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < TOLERANCE[dtype]


def test_grouped_matmuls_read_no_value_on_the_host(monkeypatch):
    """Meta tensors have none, and their grouped matmul asks for the strides that a GPU's does."""
    monkeypatch.setattr(op, "groups_for", lambda *_: grouped.TorchGroupedMatmul)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    meta = torch.device("meta")
    for is_transposed in (False, True):
        up, down = (projection(meta, shape, 3, None, is_transposed) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER)))
        x, weights = (torch.empty(19, width, device=meta, requires_grad=True) for width in (HIDDEN, 3))
        chosen = torch.empty(19, 3, dtype=torch.int64, device=meta)
        mix(x, chosen, weights, Experts(up, down, interleaved), torch.bfloat16).sum().backward()
        assert all(leaf.grad.shape == leaf.shape for leaf in (x, weights, up.adapter.a, down.adapter.b))


@pytest.mark.parametrize(
    ("sizes", "width", "depth"),
    [
        pytest.param([1], 1, 1, marks=pytest.mark.slow),
        ([0, 128, 1, 127, 0, 0, 257, 64, 0], 144, 80),
        pytest.param([0] * 299 + [5], 16, 16, marks=pytest.mark.full),
        pytest.param([130] * 11, 272, 32, marks=pytest.mark.slow),
    ],
    ids=["one value", "edges of tiles", "many experts", "several bands"],
)
def test_tritons_products_in_fp64_and_with_the_same_bits_each_time(device, sizes, width, depth):
    """A NaN in one row stays in that row and that expert, though tiles reach past an expert's rows."""
    skip_unless_triton_runs(device, torch.float16)
    make, counts = Samples(device, torch.float16), torch.tensor(sizes, device=device)
    groups, owners = grouped.TritonGroupedMatmul(counts.cumsum(0).int()), torch.repeat_interleave(counts)
    x, low, bias = make.normal(len(owners), depth), make.normal(len(owners), 32), make.normal(len(sizes), width)
    weight, up = make.normal(len(sizes), width, depth), make.normal(len(sizes), width, 32)
    if len(owners) > 128:
        x[128, 0] = torch.nan

    def products():
        return groups.times(x, Stack(weight, len(sizes)), bias, (low, up.mT)), groups.outer(low, x)

    rows = [each.double().split(sizes) for each in (x, low)]
    sums = [a @ w.double().T + b @ u.double().T + c for a, b, w, u, c in zip(*rows, weight, up, bias, strict=True)]
    expected = torch.cat(sums), torch.stack([b.T @ a for a, b in zip(*rows, strict=True)])
    for found, again, exact in zip(products(), products(), expected, strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=1e-3, atol=1e-3, equal_nan=True)
        torch.testing.assert_close(found, again, rtol=0, atol=0, equal_nan=True)


def test_a_cuda_graph_of_quantised_experts_follows_a_new_routing(device):
    """A capture fails if anything waits for the device, and a replay is stale if the host has read the routing."""
    if device.type != "cuda" or not describe(device).native_bf16:
        pytest.skip("this needs CUDA graphs and matrix units")
    up, down = (projection(device, shape, 4, nf4_quantize, False) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER)))
    x, weights = (torch.randn(300, width, device=device, requires_grad=True) for width in (HIDDEN, 2))
    chosen, other = (torch.rand(300, COUNT, device=device).topk(2).indices for _ in range(2))

    def passes():
        y = mix(x, chosen, weights, Experts(up, down, GatedKernel(False)), torch.bfloat16)
        return y.detach(), *torch.autograd.grad(y, [x, weights, up.adapter.a, down.adapter.b], y)

    passes()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = passes()
    chosen.copy_(other)
    graph.replay()
    assert all(map(torch.equal, captured, passes()))


def test_grouped_matmuls_get_only_what_a_gpus_kernel_takes(monkeypatch):
    """A CPU's asks for less. The rules are those of torch's GroupedMMUtils.h and GroupMMCommon.cuh."""
    calls, grouped_mm = [], F.grouped_mm

    def strict(a, b, offs):
        assert a.data_ptr() % 16 == b.data_ptr() % 16 == 0 and len(offs) < 1024
        # Only in this layout may the groups of a sum be empty, or of any size.
        assert b.ndim == 3 or a.stride(0) == b.stride(1) == 1
        calls.append(len(offs))
        return grouped_mm(a, b, offs=offs)

    def in_a_flat_buffer(x):
        return F.pad(x.detach().flatten(), (1, 0))[1:].view(x.shape).requires_grad_()

    monkeypatch.setattr(F, "grouped_mm", strict)
    monkeypatch.setattr(grouped, "_chosen", lambda *_: grouped.TorchGroupedMatmul)
    for count in (COUNT, 1024):
        stack, a, b = (torch.randn(count, 8, 8) for _ in range(3))
        own = ExpertProjection(Stack(stack, count), None, Adapter(in_a_flat_buffer(a), in_a_flat_buffer(b), 1.5))
        call = (
            torch.randn(3, 8),
            torch.tensor([[0, 2], [2, 5], [1, 2]]),
            torch.rand(3, 2),
            Experts(own, own, torch.tanh),
        )
        (y := mix(*call, torch.float32)).sum().backward()
        assert relative_error(y, textbook(*call, torch.tanh)) < 1e-5
    assert set(calls) == {COUNT}


def test_backward_keeps_only_the_input_and_the_first_projections_output(device):
    up, down = (projection(device, shape, 8, None, False) for shape in ((2 * INNER, HIDDEN), (HIDDEN, INNER)))
    x, chosen = torch.randn(50, HIDDEN, device=device), torch.rand(50, COUNT, device=device).topk(3).indices
    y = mix(x, chosen, torch.rand(50, 3, device=device), Experts(up, down, GatedKernel(False)), torch.float32)
    floats = sum(saved.numel() for saved in y.grad_fn.saved_tensors if saved.is_floating_point())
    assert floats == 50 * (HIDDEN + 3 * (2 * INNER + 2 * 8 + 1))


@pytest.mark.parametrize("shape", [(128, 128), (72, 128), (9, 10)], ids=["whole groups", "whole blocks", "neither"])
@pytest.mark.parametrize("quantize", [nf4_quantize, int8_quantize])
def test_an_experts_rows_are_those_of_the_whole(device, quantize, shape):
    weight = quantize(torch.randn(5 * shape[0], shape[1], device=device))
    whole = weight.decode_into(torch.empty(weight.shape, device=device), reference=True)
    for index, expected in enumerate(whole.split(shape[0])):
        rows = weight.rows(index * shape[0], (index + 1) * shape[0])
        found = rows if isinstance(rows, torch.Tensor) else rows.decode_into(torch.empty_like(expected))
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_c_gives_the_same_bits_on_any_number_of_threads(several_threads):
    """One expert is large enough for all threads to share, and each begins a group of NF4's scales."""
    if grouped.choose_matmul(describe(torch.device("cpu")), torch.float32).backend != "C":
        pytest.skip("this machine has no C kernels")
    ends = torch.tensor([2, 2, 9, 400, 405, 431, 440], dtype=torch.int32)
    x, stack = torch.randn(440, 128), Stack(nf4_quantize(torch.randn(7 * 256, 128)), 7)

    def results(groups):
        return torch.cat([groups.times(x, stack).flatten(), groups.outer(x[:, :16], x).flatten()])

    shared = results(grouped.CGroupedMatmul(ends))
    assert relative_error(shared, results(grouped.ExpertLoop(ends))) < 1e-6
    torch.set_num_threads(1)
    assert torch.equal(shared, results(grouped.CGroupedMatmul(ends)))


def test_the_self_test_of_grouped_matmuls_sees_a_wrong_one(monkeypatch):
    cpu, right = torch.device("cpu"), F.grouped_mm
    assert all(grouped._matches_loop(cpu, dtype, grouped.TorchGroupedMatmul) for dtype in TOLERANCE)
    monkeypatch.setattr(F, "grouped_mm", lambda a, b, offs: right(a, b, offs=offs.where(offs != 3, 4)))
    assert not grouped._matches_loop(cpu, torch.float32, grouped.TorchGroupedMatmul)


def test_where_tritons_kernel_fails_its_self_test_torchs_runs(monkeypatch):
    skip_unless_triton_runs(torch.device("cpu"), torch.float16)
    card = stand_ins.as_if(named_device("rtx4090"))
    assert grouped.choose_groups(card, torch.float16).function is grouped.TritonGroupedMatmul
    self_tests.forget_results()
    monkeypatch.setattr(grouped.TritonGroupedMatmul, "times", lambda self, a, stack, *_: a @ stack.whole(a.dtype)[0])
    chosen = grouped.choose_groups(card, torch.float16)
    assert chosen.function is grouped.TorchGroupedMatmul and "in Triton is off: its results differ" in chosen.reason
