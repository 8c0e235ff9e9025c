"""The attention and MLP blocks for generation: forward only, and bound to their weights once.

Reading modules and going through autograd would take longer than a small model's decoding step does.
"""

from collections.abc import Callable

from torch import Tensor

from anytune.nn.attention import Heads
from anytune.nn.blocks import BlockWeights
from anytune.nn.kv_cache import CachedContext
from anytune.ops.attend.plain import Scoring
from anytune.ops.deferred import Operand, gated, normed
from anytune.ops.projection import Joined

Block = Callable[[Tensor], Tensor]
# With fewer tokens, an example would be judged as too small for the CPU's kernels.
_EXAMPLE_TOKENS = 16


def example_like(stream: Tensor, width: int) -> Tensor:
    return stream.new_empty(_EXAMPLE_TOKENS, width)


def _from_stream(block: BlockWeights, flat: CachedContext, stream: Tensor) -> Block:
    """The block's norm and input projections. `stream` is like the residual stream."""
    norm = block.norm

    def read(x: Tensor) -> Operand:
        return x if norm is None else normed(x, norm.weight, norm.eps, norm.offset)

    example = read(example_like(stream, block.inputs[0].weight.shape[1]))
    project = Joined(block.inputs, flat.dtype).bound(example, flat.prepacks)
    return lambda x: project(read(x), None)


def _onto_stream(block: BlockWeights, flat: CachedContext, example: Operand) -> Callable[[Operand, Tensor], Tensor]:
    """The block's output projection, added to the residual stream."""
    project, residual = Joined([block.output], flat.dtype).bound(example, flat.prepacks), block.residual
    return project if residual.only_adds else lambda mixed, x: residual.forward(project(mixed, None), x)[0]


def bind_attention(block: BlockWeights, heads: Heads, scoring: Scoring, flat: CachedContext, stream: Tensor) -> Block:
    start = _from_stream(block, flat, stream)
    finish = _onto_stream(block, flat, example_like(stream, block.output.weight.shape[1]))

    def run(x: Tensor) -> Tensor:
        q, k, v, gate = heads.split(heads.in_order(start(x)), flat.angles)
        if flat.query_scales is not None:
            q = (q * flat.query_scales).to(q.dtype)
        mixed = flat.attend(q, k, v, scoring)
        if gate is not None:
            mixed = mixed * flat.kept(gate.flatten(1)).sigmoid()
        return finish(mixed.contiguous(), flat.kept(x))

    return run


def bind_mlp(block: BlockWeights, gelu: bool, flat: CachedContext, stream: Tensor) -> Block:
    start = _from_stream(block, flat, stream)
    finish = _onto_stream(block, flat, gated(example_like(stream, 2 * block.output.weight.shape[1]), gelu))
    return lambda x: finish(gated(start(x), gelu), x)
