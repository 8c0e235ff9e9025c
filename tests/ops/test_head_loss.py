import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.losses import LogitTransform, chunk_rows, head_loss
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
    hidden, head, targets = inputs()
    actual = head_loss(hidden, Joined([head], torch.float32), targets, transform, loss_scale)
    expected = F.cross_entropy(transform(project_reference(hidden, head)), targets, reduction="sum")
    assert relative_error(actual, expected) < 1e-6
    leaves = [hidden, head.adapter.a, head.adapter.b]
    for ours, exact in zip(*(torch.autograd.grad(loss * -3, leaves) for loss in (actual, expected)), strict=True):
        assert relative_error(ours, exact) < 1e-5


def test_no_tensor_holds_more_than_a_chunk_of_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    hidden, head, targets = inputs()
    # The first call runs the kernels' trials.
    head_loss(hidden, Joined([head], torch.float32), targets, LogitTransform())
    with Sizes():
        head_loss(hidden, Joined([head], torch.float32), targets, LogitTransform()).backward()
    assert VOCABULARY * POSITIONS / 5 < max(sizes) <= VOCABULARY * chunk_rows(describe(CPU))
