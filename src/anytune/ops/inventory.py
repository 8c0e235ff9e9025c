"""Which kernels a model of a given shape calls, and at what sizes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from anytune.ops.delta.heads import DeltaHeads
from anytune.ops.dispatch import Op
from anytune.ops.fp8 import fp8_decode
from anytune.ops.gated import gated_backward, gated_forward
from anytune.ops.gated_norm import gated_norm_backward, gated_norm_forward
from anytune.ops.int8 import int8_decode
from anytune.ops.losses import cross_entropy_
from anytune.ops.nf4 import nf4_decode
from anytune.ops.norms import head_norm_backward_, head_norm_forward, rms_norm_backward, rms_norm_forward
from anytune.ops.rotation import rope_rotate
from anytune.ops.short_conv import short_conv_backward, short_conv_forward, short_conv_silu_backward_

Uses = dict[Op[..., Any], tuple[int, ...]]
# By the format that each reads.
DECODERS: dict[str, Op[..., Any]] = {
    "nf4": nf4_decode,
    "fp4": nf4_decode,
    "mxfp4": nf4_decode,
    "int8": int8_decode,
    "fp8": fp8_decode,
}


@dataclass(frozen=True)
class LayerShape:
    hidden: int
    # 0 where every MLP is a mixture of experts.
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    # The width of the queries' norm, which is one head or all; 0 without one.
    query_norm: int = 0
    # How much of a head RoPE turns; 0 for all of it.
    rotated: int = 0
    # Of a hybrid's other layers: their Gated DeltaNet, or whether they are gated convolutions.
    delta: DeltaHeads | None = None
    convolves: bool = False


def kernel_uses(layer: LayerShape | None, vocabulary: int | None, stored: Collection[str]) -> Uses:
    """`layer` and `vocabulary` are None where the layers and the head are not fused. `stored` names formats."""
    uses: Uses = {}
    if layer is not None:
        uses[rms_norm_forward] = uses[rms_norm_backward] = (layer.hidden,)
        if layer.heads:
            uses[rope_rotate] = (layer.heads + layer.kv_heads, layer.rotated or layer.head_dim)
        if width := layer.query_norm:
            uses[head_norm_forward] = uses[head_norm_backward_] = (layer.heads * layer.head_dim // width, width)
        if layer.intermediate:
            uses[gated_forward] = uses[gated_backward] = (2 * layer.intermediate,)
        if (delta := layer.delta) is not None:
            uses[short_conv_forward] = uses[short_conv_backward] = uses[short_conv_silu_backward_] = (delta.width,)
            uses[gated_norm_forward] = uses[gated_norm_backward] = (delta.value_heads, delta.value_dim)
        elif layer.convolves:
            uses[short_conv_forward] = uses[short_conv_backward] = (layer.hidden,)
    if vocabulary is not None:
        uses[cross_entropy_] = (vocabulary,)
    uses |= {op: () for kind, op in DECODERS.items() if kind in stored}
    return uses
