"""Each attention back end against the textbook formula in fp64."""

import pytest
import torch

from anytune.kernels import KernelUnavailableError
from anytune.ops import attention as module
from anytune.ops.attention import c_attention, sdpa_attention, varlen_attention
from anytune.ops.dispatch import Samples
from anytune.ops.layout import Layout
from tests.tiny import relative_error

CPU = torch.device("cpu")
# Longer than the C kernel's tiles, a single token, and a tile's edge.
LENGTHS = (203, 1, 33, 96)


def textbook(q, k, v, lengths, scale, window):
    row = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    sees = (row[:, None] == row) & (distance >= 0) & (distance < (window or len(q)))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), v)


def check(attend, dtype, heads, kv_heads, head_dim, window, tolerance):
    make, counts = Samples(CPU, dtype), [heads, kv_heads, kv_heads]
    joined = make.normal(sum(LENGTHS), sum(counts), head_dim).requires_grad_()
    wide, grad = joined.detach().double().requires_grad_(), make.normal(sum(LENGTHS), heads, head_dim)
    try:
        out = attend(*joined.split(counts, dim=1), Layout.of(LENGTHS, CPU), 0.3, window)
    except KernelUnavailableError as error:
        pytest.skip(str(error))
    expected = textbook(*wide.split(counts, dim=1), LENGTHS, 0.3, window)
    out.backward(grad)
    expected.backward(grad.double())
    assert out.dtype == dtype
    assert relative_error(out, expected) < tolerance
    for actual, exact in zip(joined.grad.split(counts, dim=1), wide.grad.split(counts, dim=1), strict=True):
        assert relative_error(actual, exact) < tolerance


@pytest.mark.parametrize("window", [None, 2, 40, 150])
@pytest.mark.parametrize("shape", [(4, 4, 64), (6, 2, 22), (3, 1, 130)], ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("attend", [c_attention, sdpa_attention])
def test_output_and_gradients(attend, dtype, tolerance, shape, window, monkeypatch):
    monkeypatch.setattr(module, "_WINDOW_TILE", 64)
    check(attend, dtype, *shape, window, tolerance)


@pytest.mark.parametrize("window", [None, 40])
def test_varlen_attn_is_asked_for_causal_rows_and_the_right_window(monkeypatch, window):
    """torch's own wrapper runs; only its GPU kernel is stood in for."""
    from torch.nn.attention import varlen

    def flash(q, k, v, cu_q, cu_k, max_q, max_k, is_causal, scale, window_size, *_):
        assert cu_q.dtype == torch.int32 and torch.equal(cu_q, cu_k) and max_q == max_k == max(LENGTHS)
        left, right = window_size
        assert right == 0
        return textbook(q, k, v, cu_q.diff().tolist(), scale, None if left < 0 else left + 1), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", flash)
    assert varlen.varlen_attn
    check(varlen_attention, torch.float32, 6, 2, 16, window, 1e-5)
