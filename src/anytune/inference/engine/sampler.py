"""Picks each row's next token from its logits, on the device.

A token is drawn by two exponential races: one among blocks of the vocabulary, and one inside the winning block. That
takes a few hundred random numbers, which the host makes from the row's seed and length. So a seed draws alike on every
device and in every batch, and logits that differ by rounding seldom change the winner.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.device import send
from anytune.inference.engine.rows import Row

_BLOCK = 256
# Top-p sorts the whole vocabulary only if so many of the likeliest tokens do not add up to p.
_CANDIDATES = 512


class Picks(NamedTuple):
    """For each row: its token, that token's log-probability, and the likeliest tokens with theirs."""

    tokens: list[int]
    logprobs: list[float]
    top: list[list[tuple[int, float]]]


def pick(logits: Tensor, rows: Sequence[Row]) -> Picks:
    """`logits` is fp32 [rows, vocabulary]. A row whose logits overflowed gets a log-probability that is not finite."""
    temperatures = [[row.request.logprob_temperature] for row in rows]
    tempered = logits if all(x == [1] for x in temperatures) else logits / _sent(temperatures, logits, torch.float32)
    logprobs, scores = tempered.log_softmax(1), _allowed(logits, rows)
    sampled = [index for index, row in enumerate(rows) if row.request.sampling.temperature]
    if len(sampled) == len(rows):
        tokens = _drawn(scores, rows)
    else:
        tokens = _argmax(scores)
        if sampled:
            places = _sent(sampled, logits)
            tokens.index_copy_(0, places, _drawn(scores.index_select(0, places), [rows[x] for x in sampled]))
    # With NaN among the scores, the padding of the last block may win.
    tokens, top = tokens.clamp_(max=logits.shape[1] - 1), [list[tuple[int, float]]() for _ in rows]
    if most := min(max(row.request.top_logprobs for row in rows), logits.shape[1]):
        values, ids = (x.tolist() for x in logprobs.topk(most))
        top = [
            list(zip(*pair, strict=True))[: row.request.top_logprobs]
            for row, *pair in zip(rows, ids, values, strict=True)
        ]
    return Picks(tokens.tolist(), logprobs.gather(1, tokens[:, None])[:, 0].tolist(), top)


def _sent(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return send(torch.as_tensor(values, dtype=dtype, device="cpu"), like.device)


def _allowed(logits: Tensor, rows: Sequence[Row]) -> Tensor:
    """The logits, with -inf for each token that a row's constraint rules out."""
    if not any(row.constraint for row in rows):
        return logits
    allowed = np.ones(logits.shape, np.bool_)
    for own, row in zip(allowed, rows, strict=True):
        if row.constraint:
            own[:] = row.constraint.allowed()[: len(own)]
    return logits.where(_sent(allowed, logits), -torch.inf)


def _in_blocks(values: Tensor, filler: float) -> Tensor:
    spare = -values.shape[1] % _BLOCK
    return (F.pad(values, (0, spare), value=filler) if spare else values).unflatten(1, (-1, _BLOCK))


def _block_of_each(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks.gather(1, chosen[:, None, None].expand(-1, 1, _BLOCK))[:, 0]


def _argmax(scores: Tensor) -> Tensor:
    """A CPU finds a maximum several times faster than its place, so the place is looked for in one block."""
    blocks = _in_blocks(scores, -torch.inf)
    chosen = blocks.amax(2).argmax(1)
    return chosen * _BLOCK + _block_of_each(blocks, chosen).argmax(1)


def _drawn(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    # Beyond these bounds fp32 would make NaN, and the draws are the same anyway.
    temperatures = [[min(max(row.request.sampling.temperature, 1e-30), 1e30)] for row in rows]
    scaled = (scores - scores.amax(1, keepdim=True)).div_(_sent(temperatures, scores, torch.float32))
    if any(row.request.sampling.top_k or (row.request.sampling.top_p or 1) < 1 for row in rows):
        scaled.masked_fill_(scaled < _least_kept(scaled, rows, _CANDIDATES), -torch.inf)
    blocks = _in_blocks(scaled.exp_(), 0)
    count = blocks.shape[1]
    times = np.stack(
        [np.random.default_rng([row.seed, len(row.tokens)]).exponential(size=count + _BLOCK) for row in rows]
    )
    of_blocks, inside = _sent(times.clip(1e-30), scores, torch.float32).split([count, _BLOCK], dim=1)
    chosen = (blocks.sum(2) / of_blocks).argmax(1)
    return chosen * _BLOCK + (_block_of_each(blocks, chosen) / inside).argmax(1)


def _least_kept(scaled: Tensor, rows: Sequence[Row], candidates: int) -> Tensor:
    """For each row, the lowest of its scaled scores that top-k and top-p keep. Tokens that tie with it are kept too."""
    vocabulary, settings = scaled.shape[1], [row.request.sampling for row in rows]
    # A row without top-k has a k of 0, and one without top-p a p that no sum reaches.
    ks, ps = [min(int(x.top_k or 0), vocabulary) for x in settings], [x.top_p or 1 for x in settings]
    k, p = _sent(ks, scaled)[:, None], _sent([2 if x == 1 else x for x in ps], scaled, torch.float32)[:, None]
    top = scaled.topk(width := min(max(candidates, *ks), vocabulary)).values
    sums = top.exp().cumsum(1)
    totals = sums.gather(1, (k - 1).clamp(min=0)).where(k > 0, scaled.exp().sum(1, keepdim=True))
    last = (sums < p * totals).sum(1, keepdim=True)
    last = last.minimum(k - 1).where(k > 0, last)
    if width < vocabulary and ((last == width) & (p < 1)).any():
        return _least_kept(scaled, rows, vocabulary)
    return top.gather(1, last.clamp(max=width - 1)).where(last < width, -torch.inf)
