"""The adapters' Triton kernels, through whole projections, against autograd in fp64."""

import pytest
import torch

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.ops import fused_lora
from anytune.ops.adapters import Adapter, Projection, kept_by
from anytune.ops.projection import Joined
from tests import tiny
from tests.tiers import full

pytestmark = pytest.mark.any_device

# Two roundings of the dtype. The interpreter's bf16 matmul is wrong, so that dtype is tested on a GPU alone.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=TOLERANCE, ids=str)
def make(request, device, use_kernels, monkeypatch):
    if device.type == "cpu":
        if request.param == torch.bfloat16:
            pytest.skip("the interpreter's bf16 matmul is wrong")
        use_kernels("triton")
        monkeypatch.setattr(fused_lora, "has_matrix_units", lambda _, dtype: dtype != torch.float32)
        monkeypatch.setattr("anytune.hardware.self_tests.why_fails", lambda *_, **__: "")
    elif not describe(device).native_bf16:
        pytest.skip("this GPU has no matrix units for Triton")
    return Samples(device, request.param)


def projections_of(make, inner, widths, rank, dropout, biased):
    """A negative width is a projection without an adapter."""

    def trained(*shape):
        return (make.normal(*shape, dtype=torch.float32) / shape[1] ** 0.5).requires_grad_()

    return [
        Projection(
            make.normal(abs(width), inner) / inner**0.5,
            make.normal(abs(width)) if biased else None,
            Adapter(trained(rank, inner), trained(width, rank), 1.5, dropout) if width > 0 else None,
        )
        for width in widths
    ]


def expected_output(x, projections, keys):
    outputs, keys = [], iter(() if keys is None else keys)
    for each in projections:
        y = x @ each.weight.double().T + (0 if each.bias is None else each.bias.double())
        if (adapter := each.adapter) is not None:
            mask = kept_by(next(keys), *x.shape, adapter.dropout) / (1 - adapter.dropout) if adapter.dropout else 1
            y = y + adapter.scale * (x * mask) @ adapter.a.double().T @ adapter.b.double().T
        outputs.append(y)
    return torch.cat(outputs, 1)


@pytest.mark.parametrize(
    ("tokens", "inner", "widths", "rank", "dropout", "biased", "skip"),
    [
        (70, 144, (160, 48, 48), 16, 0.0, False, None),
        (33, 50, (7, -20, 131), 5, 0.25, True, None),
        (9, 130, (40,), 33, 0.25, False, torch.float32),
        (1, 16, (1, 1), 1, 0.0, False, "compute"),
        full(2500, 96, (64, 64), 8, 0.25, False, None),
        full(2049, 48, (-8, 24, 8, 8), 64, 0.0, True, "compute"),
    ],
)
def test_output_and_gradients(make, tokens, inner, widths, rank, dropout, biased, skip):
    projections, width = projections_of(make, inner, widths, rank, dropout, biased), sum(map(abs, widths))
    x, grad, joined = make.normal(tokens, inner), make.normal(tokens, width), Joined(projections, make.dtype)
    skip = skip and make.normal(tokens, width, dtype=None if skip == "compute" else skip)
    assert joined._fused is not None
    with torch.no_grad():
        y, saved = joined.forward(x, skip=skip)
        x_grad, grads = joined.backward(grad, x, saved, True)

    exact = x.double().requires_grad_()
    expected = expected_output(exact, projections, saved[0]) + (0 if skip is None else skip.double())
    expected_grads = torch.autograd.grad(expected, [exact, *joined.parameters], grad.double())
    assert y.dtype == (x if skip is None else skip).dtype and all(x.dtype == torch.float32 for x in grads)
    errors = list(map(tiny.relative_error, [y, x_grad, *grads], [expected, *expected_grads]))
    assert max(errors) <= TOLERANCE[make.dtype], errors


def test_an_update_far_below_the_residual_stream_is_not_rounded_away(make):
    """Added to the stream alone, it would round to nothing in every value. Beside the base's output, it tips some."""
    (projection,) = projections_of(make, 64, (128,), 16, 0.0, False)
    x, skip, step = make.normal(128, 64), make.normal(128, 128).sign() * 24, 16 * torch.finfo(make.dtype).eps
    with torch.no_grad():
        projection.adapter.b.mul_(step / 15)
        update = expected_output(x.double(), [projection], None) - x.double() @ projection.weight.double().T
        adapted = Joined([projection], make.dtype).forward(x, skip=skip)[0]
        projection.adapter.b.zero_()
        change = adapted - Joined([projection], make.dtype).forward(x, skip=skip)[0]
    assert ((change * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.15)


def test_no_tokens_give_gradients_of_zero(make):
    joined, x = Joined(projections_of(make, 32, (16, 16), 8, 0.1, False), make.dtype), make.normal(0, 32)
    with torch.no_grad():
        y, saved = joined.forward(x)
        x_grad, grads = joined.backward(y, x, saved, True)
    assert x_grad.shape == x.shape and len(grads) == 4 and not any(grad.any() for grad in grads)


def test_adapters_that_differ_take_the_general_path(make):
    alike = projections_of(make, 32, (16, 16), 8, 0.0, False)
    assert Joined(alike, make.dtype)._fused is not None
    assert Joined(alike, torch.float32)._fused is None
    for rank, dropout in ((4, 0.0), (8, 0.1)):
        assert Joined([*alike, *projections_of(make, 32, (16,), rank, dropout, False)], make.dtype)._fused is None
    assert Joined(projections_of(make, 32, (16,), 65, 0.0, False), make.dtype)._fused is None
