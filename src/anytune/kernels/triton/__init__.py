"""Kernels for NVIDIA, AMD and Intel GPUs. They compute in fp32 whatever they load, and use int64 offsets."""

# ruff: noqa: F401 (an op finds its kernel here by name)
from anytune.kernels.triton.activations import clamped_backward, clamped_forward, gated_backward, gated_forward
from anytune.kernels.triton.adamw8bit import adamw8bit_
from anytune.kernels.triton.adapters import masked, scale_columns, scale_columns_backward
from anytune.kernels.triton.cached import cached_attention, cached_delta_rule
from anytune.kernels.triton.cross_entropy import cross_entropy_
from anytune.kernels.triton.decode import fp8_decode, int8_decode, nf4_decode
from anytune.kernels.triton.lora import lora_expand, lora_grads, lora_shrink
from anytune.kernels.triton.norms import (
    gated_norm_backward,
    gated_norm_forward,
    head_norm_backward_,
    head_norm_forward,
    rms_norm_backward,
    rms_norm_forward,
)
from anytune.kernels.triton.rope import rope_rotate
from anytune.kernels.triton.short_conv import short_conv_backward, short_conv_forward, short_conv_silu_backward_

NAME = "Triton"
