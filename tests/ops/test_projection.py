import pytest
import torch

from anytune.hardware.self_tests import Samples
from anytune.ops.adapters import Adapter, Projection, kept_by
from anytune.ops.cpu_lora import CpuLora
from anytune.ops.matmul import reads_as_stored
from anytune.ops.projection import Joined, project, project_reference
from tests.tiny import relative_error


def projection(make, out, rank=3, dropout=0.0, bias=True):
    a, b = make.normal(rank, 20).requires_grad_(), make.normal(out, rank).requires_grad_()
    return Projection(make.normal(out, 20), make.normal(out) if bias else None, Adapter(a, b, 0.7, dropout))


@pytest.fixture
def make():
    return Samples(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("dropout", [0.05, 0.5])
def test_dropout_has_the_gradients_of_the_masks_that_forward_drew(make, dropout):
    adapted = [projection(make, 7, dropout=dropout), projection(make, 5, rank=2, dropout=dropout, bias=False)]
    plain = Projection(make.normal(4, 20))
    x, grad = make.normal(300, 20).requires_grad_(), make.normal(300, 16)
    joined = Joined([adapted[0], plain, adapted[1]], torch.float32)
    torch.manual_seed(0)
    with torch.no_grad():
        y, saved = joined.forward(x)
        x_grad, adapter_grads = joined.backward(grad, x, saved, True)

    masks = [kept_by(key, *x.shape, dropout) for key in saved[0::2]]
    assert not torch.equal(*masks)
    assert all(abs(1 - mask.float().mean() - dropout) < 0.02 for mask in masks)
    first, last = (
        torch.nn.functional.linear(x, p.weight, p.bias)
        + (x * mask / (1 - dropout)) @ p.adapter.a.T @ p.adapter.b.T * 0.7
        for p, mask in zip(adapted, masks, strict=True)
    )
    expected = torch.cat([first, x @ plain.weight.T, last], dim=1)
    expected_grads = torch.autograd.grad(expected, [x, *joined.parameters], grad)
    for actual, exact in zip([y, x_grad, *adapter_grads], [expected, *expected_grads], strict=True):
        assert relative_error(actual, exact) < 1e-5


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("tokens", "ranks"), [(13, (16, 0, 5)), (700, (64, 1, 17)), (40, (0, 0, 0)), (40, (65, 3, 3))])
def test_plain_adapters_of_any_ranks_on_some_projections(make, monkeypatch, several_threads, tokens, ranks, bias):
    layers = [
        projection(make, out, rank, bias=bias) if rank else Projection(make.normal(out, 20))
        for out, rank in zip((215, 7, 96), ranks, strict=True)
    ]
    x, skip = make.normal(tokens, 23)[:, 3:].requires_grad_(), make.normal(tokens, 318).requires_grad_()
    joined, grad, calls = Joined(layers, torch.float32), make.normal(tokens, 320)[:, 2:], []
    monkeypatch.setattr(CpuLora, "backward", lambda *args, own=CpuLora.backward: calls.append(1) or own(*args))
    outputs = project(x, joined, x.dtype, skip), torch.cat([project_reference(x, each) for each in layers], 1) + skip
    actual, exact = ([y, *torch.autograd.grad(y, [x, skip, *joined.parameters], grad)] for y in outputs)
    assert max(map(relative_error, actual, exact)) < 2e-6
    assert bool(calls) == (max(ranks) <= 64 and reads_as_stored(layers[0].weight, x.dtype))


@pytest.mark.parametrize("wrong", ["x", "a", "b", "bias"])
def test_shapes_that_do_not_fit_raise(make, wrong):
    shapes = {"x": (30, 20), "a": (3, 20), "b": (7, 3), "bias": (7,)}
    shapes[wrong] = (*shapes[wrong][:-1], shapes[wrong][-1] + 1)
    x, a, b, bias = (make.normal(*shape) for shape in shapes.values())
    with pytest.raises(RuntimeError):
        project(x, Joined([Projection(make.normal(7, 20), bias, Adapter(a, b, 1.0))], x.dtype), x.dtype)


def test_leading_dimensions_and_a_strided_input(make):
    layer, x = projection(make, 7), make.normal(3, 20, 2).transpose(1, 2)
    expected = x @ (layer.weight + 0.7 * layer.adapter.b @ layer.adapter.a).T + layer.bias
    assert relative_error(project(x, Joined([layer], x.dtype), x.dtype), expected) < 1e-6


def test_weights_in_the_compute_dtype_are_never_copied(make):
    storage = make.normal(12, 20).half()
    first, second = storage.split([7, 5])
    (joined,) = Joined([Projection(first), Projection(second)], storage.dtype).matrices()
    assert joined.data_ptr() == storage.data_ptr() and torch.equal(joined, storage)
    apart = Joined([Projection(second), Projection(first)], storage.dtype).matrices()
    assert [matrix.data_ptr() for matrix in apart] == [second.data_ptr(), first.data_ptr()]
