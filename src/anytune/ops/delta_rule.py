"""The gated delta rule on flat rows, which is Gated DeltaNet's linear attention.

Each value head has a state S, [key width, value width], that is zero at the start of a row. For each token,

    S <- exp(g) S;   S <- S + beta k (v - S.T k).T;   output = S.T q / sqrt(key width)

where q and k are first scaled to length one. Consecutive value heads share a head of queries and keys. The back ends
are chunked PyTorch, our C kernel and the `fla` package. Each keeps nothing but its inputs for backward.
"""

import functools
import importlib
import importlib.metadata
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware import self_tests
from anytune.hardware.arena import empty
from anytune.hardware.device import Device, describe, send
from anytune.hardware.self_tests import Samples, agree
from anytune.kernels import why_no_kernels
from anytune.kernels.cpu.recurrent import delta_rule_backward, delta_rule_forward
from anytune.ops.dispatch import notify_fallback
from anytune.ops.layout import Layout

# Added to the squared length of a query or a key.
EPS = 1e-6
CHUNK = 64
# Smaller decays become zero, which keeps slow subnormal numbers out of the matmuls.
_MIN_LOG_DECAY = -30.0


@dataclass(frozen=True)
class DeltaHeads:
    """The heads of a Gated DeltaNet layer. Its input holds all queries, then all keys, then all values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def width(self) -> int:
        return 2 * self.keys + self.values

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [tokens, heads, dim], as views of [tokens, width]."""
        q, k, v = qkv.split([self.keys, self.keys, self.values], dim=1)
        return (
            q.unflatten(1, (-1, self.key_dim)),
            k.unflatten(1, (-1, self.key_dim)),
            v.unflatten(1, (-1, self.value_dim)),
        )


def heads_at_once(tokens: int, heads: DeltaHeads, is_cpu: bool) -> int:
    """How many key heads the chunked form runs together, to bound its work space. `tokens` counts whole chunks."""
    values = tokens * heads.group * max(heads.key_dim, heads.value_dim)
    return min(max((1 << 19 if is_cpu else 1 << 24) // values, 1), heads.key_heads)


class _Chunks:
    """The order of a batch's chunks: every row's first, then every row's second, and so on, longest row first."""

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
    """Moves some heads between [tokens, heads, ...] and [chunks * heads, chunk, ...], padded with zeros."""

    def __init__(self, chunks: _Chunks, heads: int) -> None:
        self.size, self.heads, self.count = chunks.size, heads, chunks.starts[-1] * heads
        blocks = chunks.chunks[:, None] * heads + torch.arange(heads, device=chunks.chunks.device)
        self._index = (blocks * self.size + chunks.places[:, None]).flatten()
        # Turn n holds the blocks of every row's nth chunk. The next turn continues this turn's first blocks.
        self.turns = [slice(start * heads, end * heads) for start, end in itertools.pairwise(chunks.starts)]
        self.later = slice(self.turns[0].stop, None)

    def cut(self, x: Tensor) -> Tensor:
        values = x.float().reshape(len(self._index), -1)
        blocks = empty(values, (self.count * self.size, values.shape[1])).zero_()
        return blocks.index_copy_(0, self._index, values).view(self.count, self.size, -1)

    def joined(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(0, 1).index_select(0, self._index).unflatten(0, (-1, self.heads))

    def followed(self) -> Iterator[tuple[slice, slice, slice]]:
        """For each turn: its blocks, those of them that the next turn continues, and the next turn's blocks."""
        for now, after in itertools.pairwise([*self.turns, slice(self.count, self.count)]):
            yield now, slice(now.start, now.start + after.stop - after.start), after


def _decay(log: Tensor) -> Tensor:
    return log.clamp(min=_MIN_LOG_DECAY).exp_().masked_fill_(log < _MIN_LOG_DECAY, 0)


def _inverse_length(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_().add_(EPS).rsqrt_()


class _ChunkedPass:
    """The rule on some heads, from PyTorch's own ops in fp32. It runs anywhere, and is the reference.

    Rows are cut into chunks. Inside a chunk the rule is a triangular system, solved for all chunks at once. Only the
    state passes from chunk to chunk, in turns that each serve every row that is still running. Afterwards, `updates`
    holds what each token wrote to the state, and `states` the state at the start of each chunk.
    """

    def __init__(self, blocks: _Blocks, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
        self.blocks, self.scale, group = blocks, q.shape[2] ** -0.5, v.shape[1] // q.shape[1]
        units = q * _inverse_length(q).mul_(self.scale), k * _inverse_length(k)
        self.q, self.k = (blocks.cut(x[:, :, None].expand(-1, -1, group, -1)) for x in units)
        self.beta, log = blocks.cut(beta), blocks.cut(g).cumsum_(1)
        # The decay from a chunk's start to a token, from a token to the chunk's end, and from one token to a later one.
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
        """Memory for the states. Those of the first turn are zero by definition, and are never read."""
        return empty(self.k, (len(self.k), self.k.shape[2], self.errors.shape[2]))

    def output(self) -> Tensor:
        out, later = self.scores @ self.updates, self.blocks.later
        out[later].addcmul_(self.q[later] @ self.states[later], self.since[later])
        return self.blocks.joined(out)

    def backward(self, grad: Tensor) -> list[Tensor]:
        """The gradients of the normalised queries and keys, for each value head, and of v, g and beta."""
        blocks, later, k, grad = self.blocks, self.blocks.later, self.k, self.blocks.cut(grad)
        # `side_grad` becomes the gradient of the triangular system's right side, beta * errors.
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
        decay_grads = (scores_grad * self.scores).tril_(-1).addcmul_(system_grad.mul_(self.beta), self.overlaps)
        log_grad += (decay_grads.sum(2) - decay_grads.sum(1))[..., None]
        q_grad = scores_grad.mul_(self.between) @ k
        k_grad.baddbmm_(scores_grad.mT, self.q).baddbmm_(system_grad + system_grad.mT, k)
        v_grad = side_grad.mul_(self.beta)
        for x, x_grad, outer, sign in ((self.q, q_grad, grad, 1), (k, k_grad, v_grad, -1)):
            through_state = (outer[later] @ self.states[later].mT).mul_(self.since[later] * sign)
            log_grad[later] += _dot(x[later], through_state)
            x_grad[later] += through_state
        del grad, outer, through_state, scores_grad, system_grad, decay_grads
        g_grad = log_grad.flip(1).cumsum_(1).flip(1)
        return [blocks.joined(x) for x in (q_grad, k_grad, v_grad, g_grad, beta_grad)]


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _parts(heads: DeltaHeads, layout: Layout) -> Iterator[tuple[_Blocks, slice, slice]]:
    """The heads in groups that run together: each group's blocks, key heads and value heads."""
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
        out[:, values] = _ChunkedPass(
            blocks, q[:, keys], k[:, keys], v[:, values], g[:, values], beta[:, values]
        ).output()
    return out


def chunked_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = heads.split(qkv)
    qkv_grad, g_grad, beta_grad = empty(qkv, qkv.shape), g.new_empty(g.shape), g.new_empty(g.shape)
    q_grad, k_grad, v_grad = heads.split(qkv_grad)
    for blocks, keys, values in _parts(heads, layout):
        run = _ChunkedPass(blocks, q[:, keys], k[:, keys], v[:, values], g[:, values], beta[:, values])
        *unit_grads, v_grad[:, values], g_grad[:, values, None], beta_grad[:, values, None] = run.backward(
            grad[:, values]
        )
        for x, x_grad, unit_grad, scale in zip((q, k), (q_grad, k_grad), unit_grads, (run.scale, 1), strict=True):
            total, inverse = unit_grad.unflatten(1, (-1, heads.group)).sum(2), _inverse_length(x[:, keys])
            unit = x[:, keys] * inverse
            x_grad[:, keys] = total.addcmul_(unit, _dot(unit, total), value=-1).mul_(inverse * scale)
        del run, unit_grads
    return qkv_grad, g_grad, beta_grad


# fla rebuilds its tables of chunks, and waits for the device, unless it is given the very same tensors of bounds.
_fla_bounds: weakref.WeakKeyDictionary[Layout, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()


def _c_arguments(heads: DeltaHeads, layout: Layout) -> tuple[Tensor, int, tuple[int, int, int, int], float]:
    return layout.bounds, layout.longest, (heads.key_heads, heads.value_heads, heads.key_dim, heads.value_dim), EPS


def _c_forward(qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout) -> Tensor:
    return delta_rule_forward(qkv, g, beta, *_c_arguments(heads, layout))


def _c_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return delta_rule_backward(qkv, g, beta, grad, *_c_arguments(heads, layout))


def _fla_forward(qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout) -> Tensor:
    if layout not in _fla_bounds:
        _fla_bounds[layout] = (
            layout.bounds.long(),
            torch.tensor([0, *itertools.accumulate(layout.lengths)], device="cpu"),
        )
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    on_device, on_host = _fla_bounds[layout]
    inputs = (x[None] for x in (*heads.split(qkv), g, beta))
    out: Tensor = rule(*inputs, use_qk_l2norm_in_kernel=True, cu_seqlens=on_device, cu_seqlens_cpu=on_host)[0]
    return out.squeeze(0)


def _fla_backward(
    qkv: Tensor, g: Tensor, beta: Tensor, heads: DeltaHeads, layout: Layout, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Run forward again for the gradients, since what fla keeps for backward would double a layer's memory."""
    leaves = [x.detach().requires_grad_() for x in (qkv, g, beta)]
    with torch.enable_grad():
        out = _fla_forward(leaves[0], leaves[1], leaves[2], heads, layout)
    qkv_grad, g_grad, beta_grad = torch.autograd.grad(out, leaves, grad)
    return qkv_grad, g_grad, beta_grad


@dataclass(frozen=True)
class DeltaRule:
    """A back end. `forward` takes qkv [tokens, width], and g and beta as fp32 [tokens, value heads].

    `backward` takes the output's gradient too, and returns the gradients of those three.
    """

    backend: str
    forward: Callable[[Tensor, Tensor, Tensor, DeltaHeads, Layout], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor, DeltaHeads, Layout, Tensor], tuple[Tensor, Tensor, Tensor]]


CHUNKED = DeltaRule("chunked PyTorch", chunked_forward, chunked_backward)
_FAST = {"C": DeltaRule("C", _c_forward, _c_backward), "fla": DeltaRule("fla", _fla_forward, _fla_backward)}


def _version(*packages: str) -> str:
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(package)
    return ""


def _fla_version() -> str:
    return _version("fla-core", "flash-linear-attention")


def _why_not_fla(device: Device, dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "its matmuls would round fp32"
    if not (device.present and _fla_version()):
        return "it is not installed; anytune's 'fla' extra has it"
    return why_no_kernels(device, dtype)


def choose_delta_rule(device: Device, dtype: torch.dtype, heads: DeltaHeads) -> tuple[DeltaRule, str]:
    """The best back end that passes its self-test, and why a faster one was not chosen."""
    name, why_not = ("C", why_no_kernels) if device.is_cpu else ("fla", _why_not_fla)
    reason = why_not(device, dtype)
    if not reason and device.present:
        # The result depends on these versions: on Hopper under Triton 3.4 to 3.7.0, fla's backward needs TileLang.
        versions = () if device.is_cpu else (_fla_version(), _version("tilelang"))
        title = f"the {name} delta rule"
        if reason := self_tests.why_fails(
            title, _matches_reference, device.torch_device, name, dtype, heads, *versions
        ):
            notify_fallback(f"{title} is off: {reason}")
    return (CHUNKED, f"not {name}: {reason}") if reason else (_FAST[name], "")


@functools.cache
def delta_rule_for(device: torch.device, dtype: torch.dtype, heads: DeltaHeads) -> DeltaRule:
    return choose_delta_rule(describe(device), dtype, heads)[0]


def _matches_reference(device: torch.device, name: str, dtype: torch.dtype, heads: DeltaHeads, *_: str) -> bool:
    """A back end's self-test, on uneven rows and with decays slow enough for a state to outlast a chunk.

    The trailing arguments are package versions, which only key the cached result.
    """
    make, layout = Samples(device, dtype), Layout.of((137, 1, 70), device)
    qkv, grad = make.normal(layout.tokens, heads.width), make.normal(layout.tokens, heads.value_heads, heads.value_dim)
    g, beta = make.normal(2, layout.tokens, heads.value_heads, dtype=torch.float32)
    inputs = qkv, F.softplus(g) / -50, beta.sigmoid(), heads, layout

    def results(rule: DeltaRule) -> list[Tensor]:
        qkv_grad, *others = rule.backward(*inputs, grad)
        return [rule.forward(*inputs), *heads.split(qkv_grad), *others]

    return agree(results(_FAST[name]), results(CHUNKED), dtype)
