from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.losses import LogitTransform, chunk_rows, head_logprobs, head_loss
from anytune.ops.projection import Joined, project_reference
from tests.tiny import relative_error

CPU = torch.device("cpu")
POSITIONS, VOCABULARY = 3 * chunk_rows(describe(CPU)) + 5, 501


def inputs():
    make = Samples(CPU, torch.float32)
    hidden, a, b = (make.normal(*shape).requires_grad_() for shape in ((POSITIONS, 12), (2, 12), (VOCABULARY, 2)))
    head = Projection(make.normal(VOCABULARY, 12), make.normal(VOCABULARY), Adapter(a, b, 0.5))
    return hidden, head, make.integers(VOCABULARY, POSITIONS)


@pytest.mark.parametrize("loss_scale", [1.0, 128.0])
@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0)], ids=["plain", "capped"])
def test_several_chunks_give_the_loss_and_gradients_of_whole_logits(transform, loss_scale):
    hidden, head, labels = inputs()
    actual = head_loss(hidden, Joined([head], torch.float32), labels, transform, loss_scale)
    expected = F.cross_entropy(transform(project_reference(hidden, head)), labels, reduction="sum")
    assert relative_error(actual, expected) < 1e-6
    leaves = [hidden, head.adapter.a, head.adapter.b]
    for ours, exact in zip(*(torch.autograd.grad(loss * -3, leaves) for loss in (actual, expected)), strict=True):
        assert relative_error(ours, exact) < 1e-5


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0)], ids=["plain", "capped"])
def test_several_chunks_give_the_logprobs_and_gradients_of_whole_logits(transform):
    hidden, head, labels = inputs()
    actual = head_logprobs(hidden, Joined([head], torch.float32), labels, transform)
    expected = -F.cross_entropy(transform(project_reference(hidden, head)), labels, reduction="none")
    assert relative_error(actual, expected) < 1e-6
    leaves, weights = [hidden, head.adapter.a, head.adapter.b], torch.linspace(-2, 3, POSITIONS)
    for ours, exact in zip(*(torch.autograd.grad(x, leaves, weights) for x in (actual, expected)), strict=True):
        assert relative_error(ours, exact) < 1e-5


def test_the_backward_of_logprobs_draws_the_dropout_masks_of_its_forward():
    hidden, head, labels = inputs()
    head = replace(head, adapter=replace(head.adapter, dropout=0.5))
    grads = []
    for op, sign in ((head_loss, 1), (head_logprobs, -1)):
        torch.manual_seed(0)
        total = op(hidden, Joined([head], torch.float32), labels, LogitTransform()).sum()
        grads.append(torch.autograd.grad(sign * total, [hidden, head.adapter.a]))
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*grads, strict=True))


@pytest.mark.parametrize("op", [head_loss, head_logprobs])
def test_no_tensor_holds_more_than_a_chunk_of_logits(op):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, head, labels = inputs()
    # The first call runs the kernels' self-tests.
    op(hidden, Joined([head], torch.float32), labels, LogitTransform())
    with Sizes():
        op(hidden, Joined([head], torch.float32), labels, LogitTransform()).sum().backward()
    assert VOCABULARY * POSITIONS / 5 < max(sizes) <= VOCABULARY * chunk_rows(describe(CPU))
