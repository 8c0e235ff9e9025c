"""The public ops against torch's own, in output and in every gradient."""

import pytest
import torch
import torch.nn.functional as F

import anytune
from anytune import ops
from anytune.hardware.self_tests import Samples
from tests.oracle import textbook_attention
from tests.tiny import relative_error, skip_unless_supported

ANGLES = torch.linspace(0, 9, 35).view(7, 5)
TARGETS = torch.tensor([[3, -100, 0], [10, 10, 5]])


def rotated(x):
    cos, sin = (torch.cat([half, half], dim=1)[:, None] for half in (ANGLES.cos(), ANGLES.sin()))
    return x * cos + torch.cat([-x[..., 5:], x[..., :5]], dim=-1) * sin


def loss(logits, **options):
    return F.cross_entropy(logits.flatten(0, 1), TARGETS.flatten(), **options)


# Ours, the reference, and the shapes of the arguments.
CASES = {
    "rms_norm": (ops.rms_norm, lambda x, w: F.rms_norm(x, [37], w, 1e-6), [(2, 3, 37), (37,)]),
    "rope": (lambda x: ops.rope(x, ANGLES.cos().to(x.device), ANGLES.sin().to(x.device)), rotated, [(7, 3, 10)]),
    "swiglu": (ops.swiglu, lambda gate, up: F.silu(gate) * up, [(2, 3, 37)] * 2),
    "geglu": (ops.geglu, lambda gate, up: F.gelu(gate, approximate="tanh") * up, [(2, 3, 37)] * 2),
    "cross_entropy": (lambda x: ops.cross_entropy(x, TARGETS.to(x.device)), loss, [(2, 3, 11)]),
    "linear_cross_entropy": (
        lambda x, w, b: ops.linear_cross_entropy(x, w, TARGETS.to(x.device), b, reduction="sum", soft_cap=4),
        lambda x, w, b: loss(torch.tanh(F.linear(x, w, b) / 4) * 4, reduction="sum"),
        [(2, 3, 5), (11, 5), (11,)],
    ),
    "lora_linear": (
        lambda x, w, a, b, bias: ops.lora_linear(x, w, a, b, 0.5, bias),
        lambda x, w, a, b, bias: F.linear(x, w + 0.5 * b @ a, bias),
        [(2, 3, 9), (7, 9), (2, 9), (7, 2), (7,)],
    ),
    "attention": (
        lambda q, k, v: ops.attention(q, k, v, [8, 3], window=5),
        lambda q, k, v: textbook_attention(q, k, v, [8, 3], 0.25, 5),
        [(11, 4, 16), (11, 2, 16), (11, 2, 16)],
    ),
}


def test_every_op_has_a_case():
    assert sorted(CASES) == anytune.ops.__all__


@pytest.mark.any_device
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients(device, name, dtype, tolerance, autocast):
    skip_unless_supported(device, dtype)
    (ours, reference, shapes), make = CASES[name], Samples(device, dtype)
    inputs = [make.normal(*shape, 2)[..., 0].requires_grad_() for shape in shapes]
    wide = [x.detach().cpu().double().requires_grad_() for x in inputs]
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        actual, expected = ours(*inputs), reference(*wide)
        grad = make.normal(*actual.shape, dtype=actual.dtype)
        actual.backward(grad)
    expected.backward(grad.cpu().double())
    assert actual.dtype == (dtype if actual.ndim else torch.float32)
    assert relative_error(actual, expected) < tolerance
    for x, exact in zip(inputs, wide, strict=True):
        assert torch.equal(x.cpu().double(), exact) and relative_error(x.grad, exact.grad) < tolerance


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x, torch.ones(3)), r"weight is \(3,\) on cpu, but should be \(4,\)"),
        (lambda x: ops.rms_norm(x.double(), torch.ones(4)), "should be fp32, bf16 or fp16"),
        (lambda x: ops.rope(x, torch.ones(5, 4), torch.ones(5, 4)), r"should be \(5, 2\)"),
        (lambda x: ops.swiglu(x, x[:1]), "up is"),
        (lambda x: ops.cross_entropy(x, torch.full((5, 2), 4)), "Label 4"),
        (lambda x: ops.cross_entropy(x, torch.zeros(5, 2, dtype=torch.long), reduction="none"), "'mean' or 'sum'"),
        (lambda x: ops.attention(x, x, x, [2, 2]), "add up to the 5 tokens"),
        (lambda x: ops.attention(x, x[:4], x[:4]), "k is"),
    ],
)
def test_sizes_that_a_kernel_would_read_past_are_refused(call, message):
    with pytest.raises(anytune.InputError, match=message):
        call(torch.ones(5, 2, 4))
