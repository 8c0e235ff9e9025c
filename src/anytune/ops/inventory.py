"""Which kernels a model calls and at what sizes, for the plan and `doctor`; and compiling them all for any GPU."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.hardware.self_tests import Samples
from anytune.kernels import has_matrix_units, triton_kernels
from anytune.ops.activations import clamped_backward, clamped_forward, gated_backward, gated_forward
from anytune.ops.adamw8bit import adamw8bit_
from anytune.ops.adapters import masked
from anytune.ops.attend.fast import triton_attention
from anytune.ops.attend.plain import Scoring
from anytune.ops.cached import cached_attention, cached_delta_rule
from anytune.ops.delta_rule import DeltaHeads
from anytune.ops.dispatch import Op
from anytune.ops.dora import scale_columns, scale_columns_backward
from anytune.ops.fused_lora import lora_expand, lora_grads, lora_shrink
from anytune.ops.grouped import TritonGroupedMatmul, sample_products
from anytune.ops.layout import Layout
from anytune.ops.losses import cross_entropy_
from anytune.ops.norms import (
    gated_norm_backward,
    gated_norm_forward,
    head_norm_backward_,
    head_norm_forward,
    rms_norm_backward,
    rms_norm_forward,
)
from anytune.ops.quantized import fp8_decode, int8_decode, nf4_decode
from anytune.ops.rotation import rope_rotate
from anytune.ops.short_conv import short_conv_backward, short_conv_forward, short_conv_silu_backward_

# Each op, with the sizes of a row of its first argument.
Uses = dict[Op[..., Any], tuple[int, ...]]
# The op that decodes each format of quantised weights.
DECODERS: dict[str, Op[..., Any]] = {
    "nf4": nf4_decode,
    "fp4": nf4_decode,
    "mxfp4": nf4_decode,
    "int8": int8_decode,
    "fp8": fp8_decode,
}


@dataclass(frozen=True)
class LayerShape:
    """The sizes of a decoder layer that its kernels are compiled for."""

    hidden: int
    # 0 where every MLP is a mixture of experts.
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    # The width of the queries' norm, which is one head or all; 0 without one.
    query_norm: int = 0
    # How many values of a head RoPE rotates; 0 for all of them.
    rotated: int = 0
    # A hybrid's other layers are either Gated DeltaNet with these heads, or gated convolutions.
    delta: DeltaHeads | None = None
    convolves: bool = False


def kernel_uses(layer: LayerShape | None, vocabulary: int | None, stored: Collection[str]) -> Uses:
    """The ops that a model's layers, head and weights call.

    `layer` and `vocabulary` are None where the layers and the head are not fused. `stored` names the quantised formats
    of the weights.
    """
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


def generation_uses(layer: LayerShape) -> Uses:
    """The ops that only generation calls."""
    uses: Uses = {cached_attention: (layer.heads, layer.head_dim)}
    if (delta := layer.delta) is not None:
        uses[cached_delta_rule] = (delta.key_heads, delta.key_dim)
    return uses


def method_uses(dropout: bool = True, dora: bool = True, optimizer: str = "adamw8bit", clamped: bool = True) -> Uses:
    """The ops that only some recipes or models call; by default, all of them. Each serves every size."""
    used: dict[Op[..., Any], bool] = {
        masked: dropout,
        scale_columns: dora,
        scale_columns_backward: dora,
        clamped_forward: clamped,
        clamped_backward: clamped,
        adamw8bit_: optimizer == "adamw8bit",
    }
    return {op: () for op, is_used in used.items() if is_used}


def adapter_uses(device: Device, dtype: torch.dtype) -> Uses:
    """The ops of LoRA's thin matmuls, which have kernels only for a GPU's matrix units. Each serves every size."""
    return dict.fromkeys((lora_shrink, lora_expand, lora_grads), ()) if has_matrix_units(device, dtype) else {}


# The layers and vocabularies that kernels are cross-compiled for, from the smallest up. GPT-2's vocabulary is odd.
MODELS = {
    "SmolLM2 135M": (LayerShape(576, 1536, 9, 3, 64), 49_152),
    "GPT-2 XL": (LayerShape(1600, 6400, 25, 25, 64), 50_257),
    "Llama 3 8B": (LayerShape(4096, 14_336, 32, 8, 128), 128_256),
    "Qwen3.5 9B": (LayerShape(4096, 12_288, 16, 4, 256, 256, 64, DeltaHeads(16, 32, 128, 128)), 248_320),
    "Gemma 3 12B": (LayerShape(3840, 15_360, 16, 8, 256, query_norm=256), 262_144),
    "OLMo 2 32B": (LayerShape(5120, 27_648, 40, 8, 128, query_norm=5120), 100_352),
    "Llama 3 405B": (LayerShape(16_384, 53_248, 128, 8, 128), 128_256),
}
# Attention takes seconds to compile, so it is compiled only in its usual form and its largest.
_ATTENTION = {"Llama 3 8B": Scoring(1.0), "Gemma 3 12B": Scoring(1.0, 8, 50.0, torch.zeros(16))}


def compile_kernels(device: Device, dtype: torch.dtype, model: str) -> list[dict[str, Any]]:
    """Compile each Triton launch of one of the `MODELS` for `device`, which need not be present.

    Returns each launch's threads, its shared memory and any failure.
    """
    kernels = triton_kernels(device)
    from anytune.kernels.triton.cross_compile import compile_launch
    from anytune.kernels.triton.launch import intercepting_launches

    layer, vocabulary = MODELS[model]
    uses, launches = kernel_uses(layer, vocabulary, ()) | generation_uses(layer), []
    # What serves every size is compiled with the first model alone.
    if is_first := model == next(iter(MODELS)):
        uses |= kernel_uses(None, None, DECODERS) | method_uses() | adapter_uses(device, dtype)
    with intercepting_launches(device, lambda *launch: launches.append(compile_launch(device, *launch))):
        for op, sizes in uses.items():
            for args in op.examples(Samples(torch.device("cpu"), dtype), *sizes):
                getattr(kernels, op.name)(*args)
        if has_matrix_units(device, dtype) and model in _ATTENTION:
            _attend(layer, _ATTENTION[model], dtype)
        if has_matrix_units(device, dtype) and is_first:
            sample_products(torch.device("cpu"), dtype, TritonGroupedMatmul, TritonGroupedMatmul)
    return [launch | {"model": model} for launch in launches]


@torch.enable_grad()
def _attend(layer: LayerShape, scoring: Scoring, dtype: torch.dtype) -> None:
    layout, counts = Layout.of([9, 7], torch.device("cpu"), [0, 3]), [layer.heads, layer.kv_heads, layer.kv_heads]
    joined = torch.zeros(layout.tokens, sum(counts), layer.head_dim, dtype=dtype, requires_grad=True)
    q, k, v = joined.split(counts, dim=1)
    triton_attention(q, k, v, layout, scoring).sum().backward()
