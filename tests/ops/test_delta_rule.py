"""Each back end of the gated delta rule, against the recurrence written out in fp64."""

import pytest
import torch
import torch.nn.functional as F

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.ops import delta_rule
from anytune.ops.delta_rule import DeltaHeads
from anytune.ops.layout import Layout
from tests.tiny import relative_error

pytestmark = pytest.mark.any_device

LENGTHS = (70, 1, 131, 64, 5)
HEADS = DeltaHeads(key_heads=3, value_heads=6, key_dim=40, value_dim=24)


def recurrence(qkv, g, beta, heads, lengths):
    q, k, v = heads.split(qkv)
    q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(heads.group, 1) for x in (q, k))
    tokens, outputs = zip(*(x.unbind() for x in (q, k, v, g, beta)), strict=True), []
    for length in lengths:
        state = v.new_zeros(heads.value_heads, heads.key_dim, heads.value_dim)
        for _, (query, key, value, log, rate) in zip(range(length), tokens, strict=False):
            state = state * log.exp()[:, None, None]
            state = state + key[:, :, None] * (rate[:, None, None] * (value[:, None] - key[:, None] @ state))
            outputs.append((query[:, None] @ state)[:, 0] / heads.key_dim**0.5)
    return torch.stack(outputs)


def inputs_for(device, dtype, heads, lengths, rate):
    make, tokens = Samples(device, dtype), sum(lengths)
    g, beta = make.normal(2, tokens, heads.value_heads, dtype=torch.float32)
    inputs = make.normal(tokens, heads.width), F.softplus(g) * -rate, beta.sigmoid()
    return inputs, make.normal(tokens, heads.value_heads, heads.value_dim)


def results_of(rule, inputs, grad, heads, lengths):
    layout = Layout.of(lengths, grad.device)
    qkv_grad, *others = rule.backward(*inputs, heads, layout, grad)
    return [rule.forward(*inputs, heads, layout), *heads.split(qkv_grad), *others]


def worst_error(rule, device, dtype, heads, lengths, rate):
    inputs, grad = inputs_for(device, dtype, heads, lengths, rate)
    leaves = [x.cpu().double().requires_grad_() for x in inputs]
    out = recurrence(*leaves, heads, lengths)
    qkv_grad, *others = torch.autograd.grad(out, leaves, grad.cpu().double())
    expected = out, *heads.split(qkv_grad), *others
    return max(map(relative_error, results_of(rule, inputs, grad, heads, lengths), expected))


def fast_rule(device, dtype, heads):
    rule, reason = delta_rule.choose_delta_rule(describe(device), dtype, heads)
    assert "differ" not in reason
    if reason:
        pytest.skip(reason)
    return rule


@pytest.fixture(params=["chunked", "fast"])
def rule(request, device):
    return delta_rule.CHUNKED if request.param == "chunked" else fast_rule(device, torch.float32, HEADS)


@pytest.mark.parametrize("rate", [0.01, 20], ids=["slow decay", "fast decay"])
def test_output_and_gradients(rule, device, rate, monkeypatch, several_threads):
    monkeypatch.setattr(delta_rule, "heads_at_once", lambda *_: 2)
    assert worst_error(rule, device, torch.float32, HEADS, LENGTHS, rate) < (1e-5 if rate < 1 else 5e-5)


def test_rows_shorter_than_a_chunk(rule, device):
    assert worst_error(rule, device, torch.float32, HEADS, (2, 7), 0.1) < 1e-5


def test_the_fast_rule_in_bf16_at_a_real_width(device):
    heads = DeltaHeads(1, 2, 128, 128)
    assert worst_error(fast_rule(device, torch.bfloat16, heads), device, torch.bfloat16, heads, (70, 9), 0.05) < 2e-2


def test_not_even_nan_passes_from_one_row_to_another(rule, device):
    inputs, grad = inputs_for(device, torch.float32, HEADS, LENGTHS, 0.01)
    before = results_of(rule, inputs, grad, HEADS, LENGTHS)
    for x in (*inputs, grad):
        x[71:202] = torch.nan
    for old, new in zip(before, results_of(rule, inputs, grad, HEADS, LENGTHS), strict=True):
        assert torch.equal(old[:71], new[:71]) and torch.equal(old[202:], new[202:]) and new[71:202].isnan().any()


def test_the_self_test_notices_state_that_crosses_rows(device, monkeypatch):
    def leaking(qkv, g, beta, heads, layout):
        return delta_rule.chunked_forward(qkv, g, beta, heads, Layout.of([layout.tokens], device))

    monkeypatch.setitem(delta_rule._FAST, "fla", delta_rule.CHUNKED)
    assert delta_rule._matches_reference(device, "fla", torch.bfloat16, HEADS)
    monkeypatch.setitem(delta_rule._FAST, "fla", delta_rule.DeltaRule("fla", leaking, delta_rule.chunked_backward))
    assert not delta_rule._matches_reference(device, "fla", torch.bfloat16, HEADS)
