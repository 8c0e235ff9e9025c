"""Wrappers of the C kernels for attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.hardware.arena import empty
from anytune.kernels.cpu.library import as_dense, launch, with_token_stride

# As in attention.c: the most queries in a tile and keys in a block, and any CPU's widest strip and pair of vectors.
_QUERIES, _KEYS, _STRIP, _PAIR = 96, 96, 48, 32


@dataclass(frozen=True)
class Call:
    """What the kernels need beside the heads."""

    tables: tuple[Tensor, Tensor]
    window: int
    scale: float
    # 0 means none.
    cap: float


def attention_tables(
    spans: Sequence[Sequence[range]], heads: int, kv_heads: int, is_causal: bool = True
) -> tuple[Tensor, Tensor]:
    """The kernels' tiles of queries and spans of keys. `spans` has the keys that each segment sees, its own last."""
    # Tiles shrink where there would be too few to share out evenly.
    fair = sum(len(seen[-1]) for seen in spans) * heads // (8 * torch.get_num_threads())
    size = min(max(fair - fair % _STRIP, _STRIP), _QUERIES)
    tiles, token, first_span = [], 0, 0
    for *earlier, own in spans:
        start, queries = sum(map(len, earlier)), len(own) * heads // kv_heads
        segment = token, start if is_causal else start + len(own), first_span, start + len(own)
        tiles += [(*segment, i, min(size, queries - i)) for i in range(0, queries, size)]
        token, first_span = token + len(own), first_span + len(earlier) + 1
    ends = [(span.start, span.stop) for seen in spans for span in seen]
    return torch.tensor(tiles, dtype=torch.int32, device="cpu"), torch.tensor(ends, dtype=torch.int32, device="cpu")


def _padded(dim: int) -> int:
    """The stride of a head in fp32: pairs of vectors, and an odd number of cache lines so that rows share no set."""
    return dim + -dim % _PAIR + 16


def _scratch_floats(dim: int) -> int:
    return _QUERIES * (5 * _padded(dim) + 2 * _KEYS)


def work_floats(keys: int, kv_heads: int, dim: int, backward: bool) -> tuple[int, int, int]:
    """The sizes of the fp32 work space: the packed keys and values, the threads' tiles, and the gradients' sums."""
    threads, head = torch.get_num_threads(), 2 * keys * _padded(dim)
    return kv_heads * head, threads * _scratch_floats(dim), backward * (kv_heads + threads - 1) * head


def _attend(name: str, qkv: Sequence[Tensor], call: Call, out: Tensor, log_totals: Tensor, *grads: Tensor) -> None:
    (tokens, heads, dim), (keys, kv_heads, _), dtype = qkv[0].shape, qkv[1].shape, qkv[0].dtype
    packed, scratch, _ = floats = work_floats(keys, kv_heads, dim, bool(grads))
    start = (work := empty(out, (sum(floats),), torch.float32)).data_ptr()
    inputs = [value for x in qkv for value in with_token_stride(x, dtype)]
    sizes = call.tables[0].shape[0], tokens, keys, kv_heads, heads // kv_heads, dim, _padded(dim), call.window
    scoring, buffers = (float(call.scale), float(call.cap)), (work, start + 4 * packed, _scratch_floats(dim))
    rest: Sequence[Tensor | int] = (0,) * 7
    if grads:
        grad, q_grad, k_grad, v_grad = grads
        rest = grad, q_grad, q_grad.stride(0), k_grad, v_grad, k_grad.stride(0), start + 4 * (packed + scratch)
    launch(name, dtype, *inputs, *call.tables, *sizes, *scoring, *buffers, out, log_totals, *rest)


def attention_forward(qkv: Sequence[Tensor], call: Call) -> tuple[Tensor, Tensor]:
    """The output, and the log in base 2 of each softmax's denominator as [heads, tokens]."""
    tokens, heads, _ = shape = (q := qkv[0]).shape
    out, log_totals = empty(q, shape), empty(q, (heads, tokens), torch.float32)
    _attend("attention_forward", qkv, call, out, log_totals)
    return out, log_totals


def attention_backward(
    qkv: Sequence[Tensor], out: Tensor, log_totals: Tensor, grad: Tensor, call: Call
) -> Sequence[Tensor]:
    """The gradients of q, k and v. With a key for each query they lie side by side, as the projection needs them."""
    grads: Sequence[Tensor]
    (tokens, heads, dim), (keys, kv_heads, _) = out.shape, qkv[1].shape
    if tokens == keys:
        grads = empty(out, (tokens, heads + 2 * kv_heads, dim)).split_with_sizes((heads, kv_heads, kv_heads), 1)
    else:
        grads = [empty(out, x.shape) for x in qkv]
    _attend("attention_backward", qkv, call, out, log_totals, as_dense(grad, out.dtype), *grads)
    return grads
