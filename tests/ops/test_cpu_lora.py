"""The C kernel of joined projections, with activations that it makes itself, against autograd in fp64."""

import random

import pytest
import torch
import torch.nn.functional as F

from anytune.hardware.self_tests import Samples
from anytune.kernels.cpu import projection as cpu_projection
from anytune.ops import deferred
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.cpu_lora import CpuLora, why_kernel_fails
from anytune.ops.projection import Joined, project_reference
from tests.int16 import require_kernel
from tests.tiny import relative_error

# As in test_int16.py.
INT16_ERROR = 3e-4


@pytest.fixture
def normal():
    return Samples(torch.device("cpu"), torch.float32).normal


@pytest.fixture(params=[False, True], ids=["fp32", "int16"])
def int16(request):
    if request.param:
        require_kernel()
    return request.param


def gated(gate_up, gelu):
    gate, up = gate_up.chunk(2, 1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)) * up


def some_input(kind, normal, tokens, width):
    """The input as the kernel is told of it, and its values in fp64."""
    x = normal(tokens, (1 if kind in ("stored", "normed") else 2) * width + 3)[:, 3:]
    if kind == "stored":
        return x, x.double()
    if kind == "normed":
        weight = normal(width)
        return deferred.normed(x, weight, 0.1, 1.0), F.rms_norm(x.double(), (width,), weight.double() + 1, 0.1)
    return deferred.gated(x, kind == "gelu"), gated(x.double(), kind == "gelu")


def some_grad(kind, normal, tokens, width):
    x = normal(tokens, width + 1)[:, 1:]
    if kind == "stored":
        return x, x.double()
    exact, of_gated = x.double().requires_grad_(), normal(tokens, width // 2 + 2)[:, 2:]
    (expected,) = torch.autograd.grad(gated(exact, kind == "gelu"), exact, of_gated.double())
    return deferred.gated_grad(x, of_gated, kind == "gelu"), expected


def layers_of(normal, depth, widths, ranks, int16):
    return [
        Projection(
            normal(width, depth).bfloat16(),
            adapter=Adapter(normal(rank, depth), normal(width, rank), 0.1) if rank else None,
            int16=int16,
        )
        for width, rank in zip(widths, ranks, strict=True)
    ]


def kernel_of(layers):
    return CpuLora(layers, [len(layer.weight) for layer in layers], layers[0].int16)


def exact_pass(layers, x, grad):
    """The output, the gradient of `x`, and those of each A and B."""
    x, parts, leaves = x.requires_grad_(), [], []
    for layer in layers:
        parts.append(x @ layer.weight.double().T)
        if adapter := layer.adapter:
            leaves += (matrix.double().requires_grad_() for matrix in (adapter.a, adapter.b))
            parts[-1] = parts[-1] + adapter.scale * x @ leaves[-2].T @ leaves[-1].T
    return [y := torch.cat(parts, 1), *torch.autograd.grad(y, [x, *leaves], grad)]


def test_random_sizes_ranks_and_kinds_of_activation(lanes, int16, normal, several_threads):
    draw = random.Random(0)
    for _ in range(40):
        tokens, depth = draw.choice([1, 5, 13, 49, 130]), draw.choice([31, 64, 97, 577, 1153])
        widths = draw.choices([6, 34, 64, 578, 1154], k=draw.choice([1, 2, 3]))
        layers = layers_of(normal, depth, widths, draw.choices([0, 1, 8, 16, 21, 64], k=len(widths)), int16)
        x, exact_x = some_input(draw.choice(["stored", "normed", "silu", "gelu"]), normal, tokens, depth)
        grad, exact_grad = some_grad(draw.choice(["stored", "silu", "gelu"]), normal, tokens, sum(widths))
        kernel, onto = kernel_of(layers), draw.choice([None, normal(sum(widths)), normal(tokens, sum(widths))])
        y, saved = kernel.forward(x, onto)
        low = saved[1] if saved else None
        x_grad, grads = kernel.backward(grad, x, low, needs_input=True)

        exact_y, exact_x_grad, *exact_grads = exact_pass(layers, exact_x, exact_grad)
        case, error = (tokens, depth, widths), 2 * INT16_ERROR if int16 else 2e-6
        assert relative_error(y, exact_y if onto is None else exact_y + onto) < error, case
        assert relative_error(x_grad, exact_x_grad) < error, case
        assert all(relative_error(*pair) < 1e-5 for pair in zip(grads, exact_grads, strict=True)), case
        # Leaving the frozen weights out changes nothing else.
        assert all(map(torch.equal, kernel.forward(x, None, needs_output=False)[1][1:], saved[1:]))
        assert all(map(torch.equal, kernel.backward(grad, x, low, needs_input=False)[1], grads))


def test_no_bit_of_a_token_depends_on_the_other_tokens_or_on_the_threads(lanes, int16, normal, several_threads):
    kernel, gate_up, grad = kernel_of(layers_of(normal, 700, [90], [16], int16)), normal(200, 1400), normal(200, 90)
    gate_up[40, 3] = torch.nan

    def results(rows):
        y, (_, low) = kernel.forward(x := deferred.gated(gate_up[rows], False), None)
        return y, kernel.backward(grad[rows], x, low, needs_input=True)[0]

    y, x_grad = results(slice(None))
    assert y[40].isnan().all()
    torch.set_num_threads(1)
    for rows in (slice(0, 1), slice(29, 40), slice(41, 200)):
        assert all(map(torch.equal, results(rows), (y[rows], x_grad[rows])))


@pytest.mark.parametrize("kind", ["normed", "silu", "gelu"])
def test_a_recomputed_activation_gives_the_bits_of_a_stored_one(lanes, int16, normal, kind):
    kernel = kernel_of(layers_of(normal, 601, [90], [16], int16))
    x, _ = some_input(kind, normal, 200, 601)
    assert torch.equal(kernel.forward(x, None)[0], kernel.forward(deferred.computed(x), None)[0])


def test_an_activation_is_rounded_again_when_the_weight_has_changed(normal):
    require_kernel()
    layers = layers_of(normal, 600, [40, 24], [4, 0], int16=True)
    x, exact_x = some_input("normed", normal, 30, 600)
    grad, exact_grad = some_grad("silu", normal, 30, 64)
    for factor in (1, 1000):
        layers[1].weight[:, ::7] *= factor
        y, (_, low) = kernel_of(layers).forward(x, None)
        x_grad, grads = kernel_of(layers).backward(grad, x, low, needs_input=True)
        pairs = zip([y, x_grad, *grads], exact_pass(layers, exact_x, exact_grad), strict=True)
        assert all(relative_error(*pair) < INT16_ERROR for pair in pairs)


@pytest.mark.parametrize("unreadable", ["rank", "norm"])
def test_an_activation_is_computed_where_the_kernel_cannot_make_it(normal, unreadable):
    layers = layers_of(normal, 40, [30], [65 if unreadable == "rank" else 4], int16=False)
    joined, x, weight = Joined(layers, torch.float32), normal(20, 40), normal(40).bfloat16()
    grad, exact_grad = some_grad("silu", normal, 20, 30)
    normed = joined.operand(deferred.normed(x, weight if unreadable == "norm" else weight.float(), 0.1, 0.0))
    y, saved = joined.forward(normed)
    x_grad, grads = joined.backward(joined.operand(grad), normed, saved, True)
    expected = exact_pass(layers, F.rms_norm(x.double(), (40,), weight.double(), 0.1), exact_grad)
    assert max(map(relative_error, [y, x_grad, *grads], expected)) < 2e-6


def packed_by_kernel(gate_up, gelu=False):
    x, packed = deferred.packing(deferred.gated(gate_up, gelu))
    layer = Projection(torch.ones(8, x.width), int16=True)
    return kernel_of([layer]).forward(x, None)[0], packed


def test_packed_values_keep_ten_bits_and_an_overflow_stays_visible(lanes, normal):
    require_kernel()
    gate_up = normal(30, 1202) * torch.logspace(-4, 8, 30)[:, None]
    gate_up[0, :6] = torch.tensor([0, 1e-12, 1e10, -torch.inf, torch.nan, -7e9])
    _, packed = packed_by_kernel(gate_up)
    values, is_in_range = deferred.unpacked(packed), (gate_up.abs() > 5e-10) & (gate_up.abs() < 8e9)
    assert ((values - gate_up).abs() <= gate_up.abs() * 2**-10)[is_in_range].all()
    assert values[0, :2].tolist() == [0, 0] and values[0, 2:5].isnan().all()
    in_torch, expected = deferred.packing(deferred.gated(gate_up, False))
    deferred.computed(in_torch)
    assert torch.equal(packed.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("gelu", [False, True])
def test_forward_reads_exact_values_and_backward_the_packed_ones(lanes, normal, gelu):
    require_kernel()
    y, packed = packed_by_kernel(gate_up := normal(30, 1202), gelu)
    exact = kernel_of([Projection(torch.ones(8, 601), int16=True)]).forward(deferred.gated(gate_up, gelu), None)[0]
    assert torch.equal(y, exact)
    kernel, grad, results = kernel_of(layers_of(normal, 601, [601, 601], [4, 16], True)), normal(30, 601), []
    for values, is_packed in ((packed, True), (deferred.unpacked(packed), False)):
        x, low = deferred.gated(values, gelu, is_packed), torch.ones(30, 20)
        x_grad, grads = kernel.backward(deferred.gated_grad(values, grad, gelu, is_packed), x, low, True)
        results.append([x_grad, *grads])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("prepacks", [False, True])
@pytest.mark.parametrize(("depth", "widths"), [(7, (3,)), (576, (130, 66)), (1203, (67, 5, 200))])
def test_bound_projections_of_any_number_of_tokens(several_threads, int16, depth, widths, prepacks, monkeypatch):
    assert not why_kernel_fails(int16, is_bound=True)
    monkeypatch.setattr(cpu_projection, "empty", lambda like, shape: like.new_full(shape, torch.nan))
    make = Samples(torch.device("cpu"), torch.float32)
    weights = [make.normal(width, depth).bfloat16() for width in widths]
    adapters = [
        Adapter(make.normal(rank, depth), make.normal(n, rank), 0.01)
        for n, rank in zip(widths, (16, 3, 64), strict=False)
    ]
    projections = [Projection(x, make.normal(len(x)), y, int16=int16) for x, y in zip(weights, adapters, strict=True)]
    bound = Joined(projections, torch.float32).bound(make.normal(16, depth), prepacks)
    for tokens in (1, 9, 2, 3, 4, 8, 9, 33, 56, 57, 200):
        x, skip = make.normal(tokens, depth), make.normal(tokens, sum(widths))
        expected = torch.cat([project_reference(x, projection) for projection in projections], dim=1) + skip
        is_rounded = int16 and (prepacks or tokens > 56)
        assert relative_error(bound(x, skip), expected) < (INT16_ERROR if is_rounded else 1e-5)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_prepacked_weights_are_shared_while_in_use_and_packed_anew_for_each_user(int16, is_transposed):
    make = Samples(torch.device("cpu"), torch.float32)
    first, second, other = (make.normal(70, 40).T if is_transposed else make.normal(40, 70) for _ in range(3))
    x, before = make.normal(20, 70), len(cpu_projection._copies)

    def bound(*weights):
        adapters = [Adapter(make.normal(4, 70), make.normal(40, 4), 0.1) for _ in weights]
        projections = [Projection(w, None, each, int16=int16) for w, each in zip(weights, adapters, strict=True)]
        project = Joined(projections, torch.float32).bound(x, True)
        return lambda: relative_error(project(x, None), torch.cat([project_reference(x, p) for p in projections], 1))

    # The third has the same first weight, and a second one that needs other scales.
    errors = [bound(first, second), bound(first, second), bound(first, other.mul_(torch.logspace(-2, 2, 70)))]
    assert len(cpu_projection._copies) == before + 2 * int16
    assert all(error() < INT16_ERROR for error in errors * 2)
    second.mul_(-50)
    assert bound(first, second)() < INT16_ERROR
    del errors
    assert len(cpu_projection._copies) == before
