"""Compiles every Triton kernel for a device, as real models would launch it. It needs no GPU."""

from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.hardware.samples import Samples
from anytune.kernels import triton_kernels
from anytune.ops.attend.own import triton_attention
from anytune.ops.attend.plain import Scoring
from anytune.ops.delta.heads import DeltaHeads
from anytune.ops.inventory import DECODERS, LayerShape, kernel_uses
from anytune.ops.layout import Layout
from anytune.ops.method_kernels import method_uses

# Layers and vocabularies, from the narrowest to the widest. GPT-2's is odd.
MODELS = {
    "SmolLM2 135M": (LayerShape(576, 1536, 9, 3, 64), 49_152),
    "GPT-2 XL": (LayerShape(1600, 6400, 25, 25, 64), 50_257),
    "Llama 3 8B": (LayerShape(4096, 14_336, 32, 8, 128), 128_256),
    "Qwen3.5 9B": (LayerShape(4096, 12_288, 16, 4, 256, 256, 64, DeltaHeads(16, 32, 128, 128)), 248_320),
    "Gemma 3 12B": (LayerShape(3840, 15_360, 16, 8, 256, query_norm=256), 262_144),
    "OLMo 2 32B": (LayerShape(5120, 27_648, 40, 8, 128, query_norm=5120), 100_352),
    "Llama 3 405B": (LayerShape(16_384, 53_248, 128, 8, 128), 128_256),
}
# Attention takes seconds to compile, so only its usual form and its largest are.
_ATTENTION = {"Llama 3 8B": Scoring(1.0), "Gemma 3 12B": Scoring(1.0, 8, 50.0, torch.zeros(16))}


def compile_kernels(device: Device, dtype: torch.dtype, model: str) -> list[dict[str, Any]]:
    """An entry for each launch that the model's shapes lead to: its threads, its shared memory and any failure."""
    kernels = triton_kernels(device)
    from anytune.kernels.triton.cross_compile import compile_launch
    from anytune.kernels.triton.launch import rehearsing

    launches = []
    with rehearsing(device, lambda *launch: launches.append(compile_launch(device, *launch) | {"model": model})):
        for op, sizes in (kernel_uses(*MODELS[model], DECODERS) | method_uses()).items():
            for args in op.examples(Samples(torch.device("cpu"), dtype), *sizes):
                getattr(kernels, op.name)(*args)
        if model in _ATTENTION and dtype != torch.float32 and device.native_bf16:
            _attend(MODELS[model][0], _ATTENTION[model], dtype)
    return launches


@torch.enable_grad()
def _attend(layer: LayerShape, scoring: Scoring, dtype: torch.dtype) -> None:
    layout, counts = Layout.of([9, 7], torch.device("cpu"), [0, 3]), [layer.heads, layer.kv_heads, layer.kv_heads]
    joined = torch.zeros(layout.tokens, sum(counts), layer.head_dim, dtype=dtype, requires_grad=True)
    q, k, v = joined.split(counts, dim=1)
    triton_attention(q, k, v, layout, scoring).sum().backward()
