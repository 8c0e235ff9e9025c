"""Kernels for NVIDIA and AMD GPUs. They compute in fp32 whatever they load, and use int64 offsets."""

from anytune.kernels.triton.cross_entropy import cross_entropy_
from anytune.kernels.triton.nf4 import nf4_decode
from anytune.kernels.triton.rms_norm import rms_norm_backward, rms_norm_forward
from anytune.kernels.triton.rope import rope_rotate
from anytune.kernels.triton.swiglu import swiglu_backward, swiglu_forward

NAME = "Triton"

__all__ = [
    "NAME",
    "cross_entropy_",
    "nf4_decode",
    "rms_norm_backward",
    "rms_norm_forward",
    "rope_rotate",
    "swiglu_backward",
    "swiglu_forward",
]
