"""The wrapper of the C kernel that decodes 8-bit floats."""

from torch import Tensor

from anytune.kernels.cpu.calls import call


def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    call("decode_fp8", out.dtype, out, packed, levels, scales, run, *out.shape)
