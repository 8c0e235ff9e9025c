"""Token mixers that go on from a cache, for generation. They have no gradient, and write the cache in place."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.device import send
from anytune.hardware.self_tests import Samples
from anytune.ops.dispatch import with_kernel

# The plain form of attention gathers about this many keys at a time.
GATHERED_KEYS = 8192


def _attention_examples(make: Samples, heads: int, dim: int) -> Iterator[tuple[Any, ...]]:
    kv_heads = heads // next((group for group in (3, 2) if heads % group == 0), 1)
    lengths = torch.tensor([70, 1, 9], dtype=torch.int32, device=make.device)
    # The last row shares its first slots with the first.
    table = torch.tensor([[*range(79, 9, -1)], [3] * 70, [79, 78, 77, 0, 1, 2, 5, 6] + [7] * 62], dtype=torch.int32)
    for window, cap, sinks in ((0, 0.0, None), (5, 2.0, make.normal(heads) + 2)):
        qkv = make.normal(3, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)
        yield *qkv, make.normal(80, 2, kv_heads, dim), table.to(make.device), lengths, dim**-0.5, window, cap, sinks


@with_kernel(_attention_examples)
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    table: Tensor,
    lengths: Tensor,
    scale: float,
    window: int,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Attention for one new token of each row, whose key and value are first stored in `cache`.

    `cache` is contiguous [slots, 2, kv_heads, dim]. The int32 `table` has the slots of each row's `lengths` tokens, and
    repeats one of them as padding. The last is the new token's, which no other row sees. A window or cap of 0 is none.
    """
    last = lengths.long()[:, None] - 1
    cache.index_copy_(0, table.gather(1, last)[:, 0].long(), torch.stack([k, v], dim=1))
    if 0 < window < table.shape[1]:
        first = (last + 1 - window).clamp_(min=0)
        table, last = table.gather(1, first + torch.arange(window, device=q.device)), last - first
    is_padding, outputs = torch.arange(table.shape[1], device=q.device) > last, []
    rows = max(GATHERED_KEYS // table.shape[1], 1)
    for queries, slots, hidden in zip(q.split(rows), table.split(rows), is_padding.split(rows), strict=True):
        keys, values = cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).float().permute(2, 0, 3, 1, 4)
        scores = (queries.float() * scale).unflatten(1, (k.shape[1], -1)) @ keys.mT
        scores = (torch.tanh(scores / cap) * cap if cap else scores).masked_fill(hidden[:, None, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(k.shape[1], -1, 1).expand(len(scores), -1, -1, 1)], dim=3)
        outputs.append((scores.softmax(3)[..., : slots.shape[1]] @ values).flatten(1, 2))
    return torch.cat(outputs).to(q.dtype)


def _delta_examples(make: Samples, key_heads: int, dim: int) -> Iterator[tuple[Any, ...]]:
    q, k, v = make.normal(7, 4 * key_heads, dim).split([key_heads, key_heads, 2 * key_heads], dim=1)
    g, beta = make.normal(2, 7, 2 * key_heads, dtype=torch.float32)
    states, places = make.normal(4, 2 * key_heads, dim, dim, dtype=torch.float32), torch.tensor([3, 0, 2])
    rows = places.to(make.device), torch.tensor([0, 2, 6, 7], dtype=torch.int32, device=make.device), (2, 4, 1)
    yield q, k, v, F.softplus(g) / -5, beta.sigmoid(), states, *rows, 1e-6


@with_kernel(_delta_examples)
def cached_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    places: Tensor,
    bounds: Tensor,
    lengths: Sequence[int],
    eps: float,
) -> Tensor:
    """The gated delta rule of `ops/delta_rule.py`, a token at a time, on rows that go on from their states.

    `states` is contiguous fp32 [places, value heads, key_dim, value_dim], and `places` has each row's place in it.
    """
    out, group = v.new_empty(v.shape), v.shape[1] // q.shape[1]
    q, k = (x.float().repeat_interleave(group, dim=1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + eps).rsqrt() for x in (q, k))
    # With the longest row first, those that are still running are always the first few.
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    order = send(torch.tensor(rows, device="cpu"), v.device)
    state, starts = states[places[order]], bounds[order].long()
    for step in range(max(lengths)):
        running = sum(length > step for length in lengths)
        tokens, own = starts[:running] + step, state[:running]
        own.mul_(g[tokens].exp()[..., None, None])
        update = beta[tokens][..., None] * (v[tokens] - (own * k[tokens][..., None]).sum(2))
        own.addcmul_(k[tokens][..., None], update[:, :, None])
        out[tokens] = ((own * q[tokens][..., None]).sum(2) * q.shape[2] ** -0.5).to(out.dtype)
    states[places[order]] = state
    return out
