"""Kernels for CPUs, in C. An op finds its kernel here by name."""

from anytune.kernels.cpu.adamw8bit import adamw8bit_
from anytune.kernels.cpu.adapters import masked, scale_columns, scale_columns_backward
from anytune.kernels.cpu.attention import attention_backward, attention_forward, attention_tables
from anytune.kernels.cpu.clamped import clamped_backward, clamped_forward
from anytune.kernels.cpu.fp8 import fp8_decode
from anytune.kernels.cpu.matmuls import MOST_RANK, int8_decode, matmul, nf4_decode
from anytune.kernels.cpu.recurrent import (
    gated_norm_backward,
    gated_norm_forward,
    short_conv_backward,
    short_conv_forward,
    short_conv_silu_backward_,
)
from anytune.kernels.cpu.rowwise import (
    cross_entropy_,
    gated_backward,
    gated_forward,
    head_norm_backward_,
    head_norm_forward,
    rms_norm_backward,
    rms_norm_forward,
    rope_rotate,
)

NAME = "C"

__all__ = [
    "MOST_RANK",
    "NAME",
    "adamw8bit_",
    "attention_backward",
    "attention_forward",
    "attention_tables",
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
    "matmul",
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
