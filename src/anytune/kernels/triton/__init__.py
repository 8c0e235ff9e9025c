"""Kernels for NVIDIA, AMD and Intel GPUs. They compute in fp32 whatever they load, and use int64 offsets."""

from anytune.kernels.triton.adamw8bit import adamw8bit_
from anytune.kernels.triton.adapters import masked, scale_columns, scale_columns_backward
from anytune.kernels.triton.clamped import clamped_backward, clamped_forward
from anytune.kernels.triton.cross_entropy import cross_entropy_
from anytune.kernels.triton.fp8 import fp8_decode
from anytune.kernels.triton.gated import gated_backward, gated_forward
from anytune.kernels.triton.gated_norm import gated_norm_backward, gated_norm_forward
from anytune.kernels.triton.head_norm import head_norm_backward_, head_norm_forward
from anytune.kernels.triton.int8 import int8_decode
from anytune.kernels.triton.nf4 import nf4_decode
from anytune.kernels.triton.rms_norm import rms_norm_backward, rms_norm_forward
from anytune.kernels.triton.rope import rope_rotate
from anytune.kernels.triton.short_conv import short_conv_backward, short_conv_forward, short_conv_silu_backward_

NAME = "Triton"

__all__ = [
    "NAME",
    "adamw8bit_",
    "clamped_backward",
    "clamped_forward",
    "cross_entropy_",
    "fp8_decode",
    "gated_backward",
    "gated_forward",
    "gated_norm_backward",
    "gated_norm_forward",
    "head_norm_backward_",
    "head_norm_forward",
    "int8_decode",
    "masked",
    "nf4_decode",
    "rms_norm_backward",
    "rms_norm_forward",
    "rope_rotate",
    "scale_columns",
    "scale_columns_backward",
    "short_conv_backward",
    "short_conv_forward",
    "short_conv_silu_backward_",
]
