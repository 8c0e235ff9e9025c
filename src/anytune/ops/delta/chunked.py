"""The rule from PyTorch's own ops, in fp32. It runs anywhere, and is the reference.

Rows are cut into chunks. Inside a chunk the rule is a triangular system, solved for all chunks at once. Only the
state passes from chunk to chunk, and each of those turns serves every row that is still running.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.hardware.device import send
from anytune.ops.delta.heads import EPS, DeltaHeads
from anytune.ops.layout import Layout

CHUNK = 64
# Smaller decays become zero, which keeps slow subnormal numbers out of the matmuls.
_LEAST_LOG = -30.0


def heads_at_once(tokens: int, heads: DeltaHeads, is_cpu: bool) -> int:
    """So many key heads run together, which bounds the work space. `tokens` counts whole chunks."""
    values = tokens * heads.group * max(heads.key_dim, heads.value_dim)
    return min(max((1 << 19 if is_cpu else 1 << 24) // values, 1), heads.key_heads)


class _Chunks:
    """First every row's first chunk, then the second ones, and so on; each time from the longest row."""

    def __init__(self, layout: Layout) -> None:
        lengths = torch.tensor(layout.lengths, device="cpu")
        self.size = min(CHUNK, layout.longest)
        counts = -(-lengths // self.size)
        running = counts.bincount().flip(0).cumsum(0).flip(0)[1:]
        self.starts = [0, *running.cumsum(0).tolist()]
        rows = torch.repeat_interleave(lengths)
        offsets = torch.arange(len(rows), device="cpu") - (lengths.cumsum(0) - lengths)[rows]
        ranks = counts.argsort(descending=True, stable=True).argsort()
        chunks = (running.cumsum(0) - running)[offsets // self.size] + ranks[rows]
        self.chunks, self.places = (send(x, layout.bounds.device) for x in (chunks, offsets % self.size))


_chunks: weakref.WeakKeyDictionary[Layout, _Chunks] = weakref.WeakKeyDictionary()


class _Blocks:
    """Moves some heads between [tokens, heads, ...] and [chunks * heads, chunk, ...], which has zeros after a row."""

    def __init__(self, chunks: _Chunks, heads: int) -> None:
        self.size, self.heads, self.count = chunks.size, heads, chunks.starts[-1] * heads
        blocks = chunks.chunks[:, None] * heads + torch.arange(heads, device=chunks.chunks.device)
        self._index = (blocks * self.size + chunks.places[:, None]).flatten()
        # The blocks of each turn. Those of the next turn continue the first of them.
        self.turns = [slice(start * heads, end * heads) for start, end in itertools.pairwise(chunks.starts)]
        self.later = slice(self.turns[0].stop, None)

    def cut(self, x: Tensor) -> Tensor:
        values = x.float().reshape(len(self._index), -1)
        blocks = empty(values, (self.count * self.size, values.shape[1])).zero_()
        return blocks.index_copy_(0, self._index, values).view(self.count, self.size, -1)

    def joined(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(0, 1).index_select(0, self._index).unflatten(0, (-1, self.heads))

    def followed(self) -> Iterator[tuple[slice, slice, slice]]:
        """Each turn's blocks, those of them that the next turn continues, and the next turn's."""
        for now, after in itertools.pairwise([*self.turns, slice(self.count, self.count)]):
            yield now, slice(now.start, now.start + after.stop - after.start), after


def _decay(log: Tensor) -> Tensor:
    return log.clamp(min=_LEAST_LOG).exp_().masked_fill_(log < _LEAST_LOG, 0)


def _inverse_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_().add_(EPS).rsqrt_()


class _Pass:
    """The rule on some heads. After it, `updates` holds what each token wrote, and `states` what each chunk met."""

    def __init__(self, blocks: _Blocks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
        self.blocks, self.scale, group = blocks, q.shape[2] ** -0.5, v.shape[1] // q.shape[1]
        units = q * _inverse_length(q).mul_(self.scale), k * _inverse_length(k)
        self.q, self.k = (blocks.cut(x[:, :, None].expand(-1, -1, group, -1)) for x in units)
        self.beta, log = blocks.cut(beta), blocks.cut(g).cumsum_(1)
        # From a chunk's start to a token, from a token to the chunk's end, and from one token to a later one.
        self.since, self.until = _decay(log), _decay(log[:, -1:] - log)
        self.between = _decay((log - log.mT).clamp_(max=0)).tril_()
        self.overlaps = self.k @ self.k.mT
        # Decays factor out of the inverse, so the solver never meets tiny numbers.
        identity = torch.eye(blocks.size, dtype=torch.float32, device=q.device).expand_as(self.overlaps)
        inverse = torch.linalg.solve_triangular(self.overlaps * self.beta, identity, upper=False, unitriangular=True)
        self.inverse = self.between * inverse
        self.scores = (self.q @ self.k.mT).mul_(self.between)
        # The values, less what the state at the chunk's start predicts of them.
        self.errors = blocks.cut(v)
        self.updates, self.states = torch.empty_like(self.errors), self._new_states()
        for now, going, after in blocks.followed():
            if now.start:
                self.errors[now].addcmul_(self.k[now] @ self.states[now], self.since[now], value=-1)
            torch.bmm(self.inverse[now], self.errors[now] * self.beta[now], out=self.updates[now])
            torch.bmm((self.k[going] * self.until[going]).mT, self.updates[going], out=self.states[after])
            if now.start:
                self.states[after].addcmul_(self.states[going], self.since[going, -1:])

    def _new_states(self) -> Tensor:
        """Those of the first turn are zero, and never read."""
        return empty(self.k, (len(self.k), self.k.shape[2], self.errors.shape[2]))

    def output(self) -> Tensor:
        out, later = self.scores @ self.updates, self.blocks.later
        out[later].addcmul_(self.q[later] @ self.states[later], self.since[later])
        return self.blocks.joined(out)

    def backward(self, grad: Tensor) -> list[Tensor]:
        """Of the scaled queries and keys, for each value head; and of v, g and beta."""
        blocks, later, k, grad = self.blocks, self.blocks.later, self.k, self.blocks.cut(grad)
        # It becomes the gradient of the system's right side, beta * errors.
        side_grad, state_grad = self.scores.mT @ grad, k[:0]
        k_grad, log_grad = torch.zeros_like(k), torch.zeros_like(self.since)
        for now, going, _ in reversed(list(blocks.followed())):
            if len(after_grad := state_grad):
                side_grad[going].addcmul_(k[going] @ after_grad, self.until[going])
                k_grad[going] = (self.updates[going] @ after_grad.mT).mul_(self.until[going])
                through_keys = _dot(k[going], k_grad[going])[:, :-1]
                log_grad[going, :-1] -= through_keys
                log_grad[going, -1] += through_keys.sum(1)
            side_grad[now] = self.inverse[now].mT @ side_grad[now]
            if now.start:
                state_grad = self.q[now].mT @ (grad[now] * self.since[now])
                state_grad.baddbmm_(k[now].mT, side_grad[now] * (self.beta[now] * self.since[now]), alpha=-1)
                if len(after_grad):
                    carried = after_grad.mul_(self.since[going, -1:])
                    log_grad[going, -1] += _dot(carried.flatten(1), self.states[going].flatten(1))
                    state_grad[: len(carried)] += carried

        beta_grad = _dot(side_grad, self.errors)
        scores_grad = grad @ self.updates.mT
        system_grad = (side_grad @ self.updates.mT).mul_(self.between).tril_(-1).neg_()
        beta_grad += _dot(system_grad, self.overlaps)
        # The diagonal has no decay. Its two terms would cancel, and leave their rounding.
        of_decays = (scores_grad * self.scores).tril_(-1).addcmul_(system_grad.mul_(self.beta), self.overlaps)
        log_grad += (of_decays.sum(2) - of_decays.sum(1))[..., None]
        q_grad = scores_grad.mul_(self.between) @ k
        k_grad.baddbmm_(scores_grad.mT, self.q).baddbmm_(system_grad + system_grad.mT, k)
        v_grad = side_grad.mul_(self.beta)
        for x, x_grad, outer, sign in ((self.q, q_grad, grad, 1), (k, k_grad, v_grad, -1)):
            through_state = (outer[later] @ self.states[later].mT).mul_(self.since[later] * sign)
            log_grad[later] += _dot(x[later], through_state)
            x_grad[later] += through_state
        del grad, outer, through_state, scores_grad, system_grad, of_decays
        g_grad = log_grad.flip(1).cumsum_(1).flip(1)
        return [blocks.joined(x) for x in (q_grad, k_grad, v_grad, g_grad, beta_grad)]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _parts(heads: DeltaHeads, layout: Layout) -> Iterator[tuple[_Blocks, slice, slice]]:
    """Some key heads at a time, and their value heads."""
    if (chunks := _chunks.get(layout)) is None:
        chunks = _chunks[layout] = _Chunks(layout)
    most = heads_at_once(chunks.starts[-1] * chunks.size, heads, layout.bounds.is_cpu)
    blocks = functools.cache(lambda count: _Blocks(chunks, count * heads.group))
    for start in range(0, heads.key_heads, most):
        end = min(start + most, heads.key_heads)
        yield blocks(end - start), slice(start, end), slice(start * heads.group, end * heads.group)


def chunked_forward(qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout) -> Tensor:
    q, k, v = heads.split(qkv)
    out = empty(v, v.shape)
    for blocks, keys, values in _parts(heads, layout):
        out[:, values] = _Pass(blocks, q[:, keys], k[:, keys], v[:, values], g[:, values], beta[:, values]).output()
    return out


def chunked_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (q, k, v), grads = heads.split(qkv), (empty(qkv, qkv.shape), g.new_empty(g.shape), g.new_empty(g.shape))
    q_grad, k_grad, v_grad = heads.split(grads[0])
    for blocks, keys, values in _parts(heads, layout):
        run = _Pass(blocks, q[:, keys], k[:, keys], v[:, values], g[:, values], beta[:, values])
        *of_units, v_grad[:, values], grads[1][:, values, None], grads[2][:, values, None] = run.backward(
            grad[:, values]
        )
        for x, x_grad, unit_grad, scale in zip((q, k), (q_grad, k_grad), of_units, (run.scale, 1), strict=True):
            total, inverse = unit_grad.unflatten(1, (-1, heads.group)).sum(2), _inverse_length(x[:, keys])
            unit = x[:, keys] * inverse
            x_grad[:, keys] = total.addcmul_(unit, _dot(unit, total), value=-1).mul_(inverse * scale)
        del run, of_units
    return grads
