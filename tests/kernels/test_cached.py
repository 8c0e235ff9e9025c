"""The kernels that go on from a cache, and their plain forms, against the ops that training uses."""

import pytest
import torch
import torch.nn.functional as F

from anytune.ops.attend.plain import Scoring, tiled_attention
from anytune.ops.cached import cached_attention, cached_delta_rule
from anytune.ops.delta_rule import EPS, DeltaHeads, chunked_forward
from anytune.ops.layout import Layout

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 6), (6, 2, 72)])
@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(0, 0.0, False), (40, 2.0, True)])
def test_attention(bench, heads, kv_heads, dim, window, cap, has_sinks):
    lengths, device = [75, 1, 33], bench.device
    q, k, v = bench.normal(sum(lengths), heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
    sinks, last = bench.normal(heads) if has_sinks else None, torch.tensor(lengths, device=device).cumsum(0) - 1
    scoring = Scoring(0.2, window or None, cap or None, sinks)
    expected = tiled_attention(q.float(), k.float(), v.float(), Layout.of(lengths, device), scoring)[last]
    slots = torch.randperm(120, generator=torch.Generator().manual_seed(0))[: sum(lengths)].to(device)
    table = torch.stack([F.pad(own, (0, 80 - len(own)), value=int(own[-1])) for own in slots.split(lengths)]).int()
    whole = q.new_full((120, 2, kv_heads, dim), torch.nan).index_copy(0, slots, torch.stack([k, v], dim=1))
    for function in (cached_attention.plain, bench.kernels.cached_attention):
        cache, counts = whole.index_fill(0, slots[last], torch.nan), torch.tensor(lengths, device=device).int()
        bench.close(function(q[last], k[last], v[last], cache, table, counts, 0.2, window, cap, sinks), expected)
        assert torch.equal(cache[slots], whole[slots])


def test_the_delta_rule_in_two_parts(bench):
    heads, device = DeltaHeads(2, 4, 12, 40), bench.device
    qkv, (g, beta) = bench.normal(12, heads.width), bench.normal(2, 12, 4, dtype=torch.float32)
    g, beta = F.softplus(g) / -9, beta.sigmoid()
    expected = chunked_forward(qkv.float(), g, beta, heads, Layout.of([7, 5], device))
    for function in (cached_delta_rule.plain, bench.kernels.cached_delta_rule):
        states, places = torch.zeros(3, 4, 12, 40, device=device), torch.tensor([2, 0], device=device)
        for tokens, lengths in (([0, 1, 7, 8, 9, 10], (2, 4)), ([2, 3, 4, 5, 6, 11], (5, 1))):
            rows = states, places, Layout.of(lengths, device).bounds, lengths
            bench.close(function(*heads.split(qkv[tokens]), g[tokens], beta[tokens], *rows, EPS), expected[tokens])
        assert not states[1].any()
