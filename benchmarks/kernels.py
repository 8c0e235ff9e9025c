"""Times each kernel against its plain PyTorch form, taking turns. To add one, write a function under `@benchmark`."""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune import ops
from anytune.errors import AnytuneError
from anytune.hardware.device import describe, wait_for
from anytune.hardware.memory import reuse_freed_memory
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name, planned_arithmetic
from anytune.hardware.selection import choose_device
from anytune.ops import activations, losses, norms, quantized, rotation
from anytune.ops.adapters import Adapter, Projection
from anytune.ops.dispatch import Op
from anytune.ops.losses import chunk_rows
from anytune.ops.matmul import multiply
from anytune.ops.projection import Joined, project, project_reference
from anytune.ops.quantized import choose_quantizer
from benchmarks.shapes import SHAPES, Shape

_RANK = 16
_ROUNDS = 7


@dataclass(frozen=True)
class Bench:
    shape: Shape
    rows: int
    length: int
    device: torch.device
    dtype: torch.dtype

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def normal(self, *sizes: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(sizes, dtype=dtype or self.dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    ours: Callable[[], object]
    plain: Callable[[], object]
    # What one call cannot avoid: bytes read and written, or else FLOP.
    moved: int = 0
    flops: int = 0


BENCHMARKS: dict[str, Callable[[Bench], Case]] = {}


def benchmark(function: Callable[[Bench], Case]) -> Callable[[Bench], Case]:
    BENCHMARKS[function.__name__] = function
    return function


def _of_op(op: Op[..., Any], *args: Any, moved: int) -> Case:
    return Case(lambda: op(*args), lambda: op.plain(*args), moved=moved)


@benchmark
def rms_norm_forward(on: Bench) -> Case:
    x = on.normal(on.tokens, on.shape.hidden)
    return _of_op(norms.rms_norm_forward, x, on.normal(on.shape.hidden), 1e-5, moved=2 * x.nbytes)


@benchmark
def rms_norm_backward(on: Bench) -> Case:
    x, grad, skip = (on.normal(on.tokens, on.shape.hidden) for _ in range(3))
    return _of_op(norms.rms_norm_backward, x, on.normal(on.shape.hidden), 1e-5, grad, skip, moved=4 * x.nbytes)


@benchmark
def rope_rotate(on: Bench) -> Case:
    """In place, on the queries and keys of a joined projection."""
    shape = on.shape
    x = on.normal(on.tokens, shape.heads + 2 * shape.kv_heads, shape.head_dim)[:, : -shape.kv_heads]
    angles = on.normal(on.tokens, shape.head_dim // 2, dtype=torch.float32)
    return _of_op(rotation.rope_rotate, x, angles.cos(), angles.sin(), x, False, moved=2 * (x.nbytes + angles.nbytes))


@benchmark
def gated_forward(on: Bench) -> Case:
    gate_up = on.normal(on.tokens, 2 * on.shape.intermediate)
    return _of_op(activations.gated_forward, gate_up, False, moved=gate_up.nbytes * 3 // 2)


@benchmark
def gated_backward(on: Bench) -> Case:
    gate_up, grad = on.normal(on.tokens, 2 * on.shape.intermediate), on.normal(on.tokens, on.shape.intermediate)
    return _of_op(activations.gated_backward, gate_up, grad, False, moved=2 * gate_up.nbytes + grad.nbytes)


@benchmark
def cross_entropy_(on: Bench) -> Case:
    """One chunk of logits. Each call takes the last one's gradient as its logits, which costs the same."""
    logits = on.normal(min(on.tokens, chunk_rows(describe(on.device))), on.shape.vocabulary)
    targets = torch.randint(on.shape.vocabulary, (len(logits),), device=on.device)
    return _of_op(losses.cross_entropy_, logits, targets, 1.0, 0.0, 1.0, moved=2 * logits.nbytes)


@benchmark
def nf4_decode(on: Bench) -> Case:
    out = on.normal(on.shape.intermediate, on.shape.hidden)
    weight = quantized.nf4_quantize(out)
    moved = out.nbytes + weight.packed.nbytes + weight.scales.nbytes
    return _of_op(quantized.nf4_decode, out, [weight.as_part()], moved=moved)


@benchmark
def int8_decode(on: Bench) -> Case:
    out = on.normal(on.shape.intermediate, on.shape.hidden)
    weight = quantized.int8_quantize(out)
    return _of_op(quantized.int8_decode, out, *weight.kernel_arguments(), moved=out.nbytes + weight.packed.nbytes)


def _attention(on: Bench, backward: bool) -> Case:
    """Against one call of torch's fused attention on the rows as a batch."""
    shape = on.shape
    heads = shape.heads, shape.kv_heads, shape.kv_heads
    q, k, v = (on.normal(on.tokens, count, shape.head_dim).requires_grad_(backward) for count in heads)
    grad = on.normal(*q.shape)

    def batched(x: Tensor) -> Tensor:
        return x.unflatten(0, (on.rows, on.length)).transpose(1, 2)

    def finish(out: Tensor, out_grad: Tensor) -> object:
        return torch.autograd.grad(out, (q, k, v), out_grad) if backward else out

    def plain() -> object:
        out = F.scaled_dot_product_attention(*map(batched, (q, k, v)), is_causal=True, enable_gqa=True)
        return finish(out, batched(grad))

    pairs = on.tokens * (on.length + 1) // 2
    flops = (12 if backward else 4) * pairs * shape.heads * shape.head_dim
    return Case(lambda: finish(ops.attention(q, k, v, [on.length] * on.rows), grad), plain, flops=flops)


@benchmark
def attention_forward(on: Bench) -> Case:
    return _attention(on, backward=False)


@benchmark
def attention_both_ways(on: Bench) -> Case:
    return _attention(on, backward=True)


def _matmul(on: Bench, int16: bool) -> Case:
    x, weight = on.normal(on.tokens, on.shape.hidden), on.normal(on.shape.intermediate, on.shape.hidden)
    y, flops = on.normal(on.tokens, on.shape.intermediate), 2 * on.tokens * weight.numel()
    return Case(lambda: multiply(y, x, weight.T, int16=int16), lambda: torch.mm(x, weight.T, out=y), flops=flops)


@benchmark
def matmul(on: Bench) -> Case:
    """Ours is torch's, except in fp32 on a CPU."""
    return _matmul(on, int16=False)


@benchmark
def matmul_int16(on: Bench) -> Case:
    """Against torch's in the compute dtype. Ours includes quantising both sides, and is int16 only in fp32 on a CPU."""
    return _matmul(on, int16=True)


@benchmark
def nf4_quantize(on: Bench) -> Case:
    weight, quantize = on.normal(on.shape.intermediate, on.shape.hidden), choose_quantizer(on.device, on.dtype)
    return Case(
        lambda: quantize(weight), lambda: quantized.nf4_quantize(weight), moved=weight.nbytes + weight.numel() // 2
    )


def _projection(on: Bench, store: Callable[[Tensor], Any], int16: bool = False) -> Case:
    """The MLP's up projection with its adapter, forward and backward."""
    out, inner = on.shape.intermediate, on.shape.hidden
    weight, a, b = (
        on.normal(*sizes, dtype=torch.float32) / 50 for sizes in ((out, inner), (_RANK, inner), (out, _RANK))
    )
    x, grad = on.normal(on.tokens, inner), on.normal(on.tokens, out)
    inputs = [tensor.requires_grad_() for tensor in (x, a, b)]
    projection = Projection(store(weight), adapter=Adapter(a, b, scale=2.0))
    ours = replace(projection, int16=int16)
    return Case(
        lambda: torch.autograd.grad(project(x, Joined([ours], on.dtype), on.dtype), inputs, grad),
        lambda: torch.autograd.grad(project_reference(x, projection), inputs, grad),
        flops=on.tokens * (4 * out * inner + 6 * _RANK * (out + inner)),
    )


@benchmark
def projection_fp32(on: Bench) -> Case:
    return _projection(on, Tensor.float)


@benchmark
def projection_bf16(on: Bench) -> Case:
    return _projection(on, Tensor.bfloat16)


@benchmark
def projection_nf4(on: Bench) -> Case:
    return _projection(on, quantized.nf4_quantize)


@benchmark
def projection_bf16_int16(on: Bench) -> Case:
    return _projection(on, Tensor.bfloat16, int16=True)


@benchmark
def projection_nf4_int16(on: Bench) -> Case:
    return _projection(on, quantized.nf4_quantize, int16=True)


def seconds_per_call(calls: Sequence[Callable[[], object]], device: torch.device, seconds: float) -> list[float]:
    """The median for each call, over rounds in which they take turns. Each gets about `seconds` in all."""

    def timed(call: Callable[[], object], times: int) -> float:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(times):
            call()
        wait_for(device)
        return (time.perf_counter() - started) / times

    for call in calls:
        call()  # Self-tests and compilation.
    repeats = [math.ceil(seconds / _ROUNDS / timed(call, 1)) for call in calls]
    rounds = [[timed(call, times) for call, times in zip(calls, repeats, strict=True)] for _ in range(_ROUNDS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _run(args: argparse.Namespace) -> None:
    device = choose_device(args.device)
    dtype = choose_precision(device, args.precision).compute
    name = args.shape or ("smollm2-135m" if device.is_cpu else "llama3-8b")
    bench = Bench(SHAPES[name], args.rows, args.length or (256 if device.is_cpu else 2048), device.torch_device, dtype)
    # As in training. Otherwise both forms would mostly time page faults.
    reuse_freed_memory(device)
    print(f"{device}, torch {torch.__version__}, {dtype_name(dtype)}; {name}, {bench.rows} rows of {bench.length}")
    print(f"{'':<22}{'ours, ms':>10}{'plain, ms':>11}{'ratio':>8}{'our rate':>10}")
    with planned_arithmetic(device):
        for name in args.names or BENCHMARKS:
            case = BENCHMARKS[name](bench)
            ours, plain = seconds_per_call([case.ours, case.plain], bench.device, args.seconds)
            rate = f"{(case.flops or case.moved) / ours / 1e9:>10,.1f} {'GFLOP/s' if case.flops else 'GB/s'}"
            print(f"{name:<22}{ours * 1e3:>10.3f}{plain * 1e3:>11.3f}{plain / ours:>8.2f}{rate}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(BENCHMARKS)}")
    add("--device", default="auto")
    add("--precision", choices=["auto", *DTYPES], default="auto")
    add("--shape", choices=SHAPES, help="by default smollm2-135m on a CPU, and llama3-8b on a GPU")
    add("--rows", type=int, default=4)
    add("--length", type=int, help="tokens a row: by default 256 on a CPU, and 2,048 on a GPU")
    add("--seconds", type=float, default=0.5, help="to spend on each form of each kernel")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark '{unknown[0]}'. They are: {', '.join(BENCHMARKS)}")
    if any(value is not None and value <= 0 for value in (args.rows, args.length, args.seconds)):
        parser.error("--rows, --length and --seconds must be above 0")
    try:
        _run(args)
    except AnytuneError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
