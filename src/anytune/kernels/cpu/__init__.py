"""Kernels for CPUs. The C sources are in `csrc/`, and the modules here hand them their tensors."""

# ruff: noqa: F401 (an op finds its kernel here by name)
from anytune.kernels.cpu.cached import cached_attention, cached_delta_rule
from anytune.kernels.cpu.matmuls import fp8_decode, int8_decode, nf4_decode
from anytune.kernels.cpu.recurrent import (
    gated_norm_backward,
    gated_norm_forward,
    short_conv_backward,
    short_conv_forward,
    short_conv_silu_backward_,
)
from anytune.kernels.cpu.rowwise import (
    adamw8bit_,
    clamped_backward,
    clamped_forward,
    cross_entropy_,
    gated_backward,
    gated_forward,
    head_norm_backward_,
    head_norm_forward,
    masked,
    rms_norm_backward,
    rms_norm_forward,
    rope_rotate,
    scale_columns,
    scale_columns_backward,
)

NAME = "C"
