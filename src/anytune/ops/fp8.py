"""A checkpoint's weights in 8-bit floats: each byte's level, times a scale for each run of values in a row.

That covers one scale for a tensor, for a row or for a square block. Bytes are looked up, so no device needs FP8.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel

# Values decoded at a time, which bounds the fp32 temporaries.
_CHUNK = 1 << 22


@dataclass(frozen=True)
class Fp8Weight:
    packed: Tensor  # uint8 [values, 1]
    levels: Tensor  # fp32 [256]
    scales: Tensor  # fp32 [out, ceil(in / run)]
    run: int
    shape: tuple[int, int]
    kind: ClassVar[str] = "fp8"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor, Tensor, int]:
        return self.packed, self.levels, self.scales, self.run

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (fp8_decode.plain if reference else fp8_decode)(out, *self.kernel_arguments())
        return out

    def rows(self, start: int, stop: int) -> "Fp8Weight":
        width = self.shape[1]
        packed, scales = self.packed[start * width : stop * width], self.scales[start:stop]
        return replace(self, packed=packed, scales=scales, shape=(stop - start, width))


def levels_of(dtype: torch.dtype) -> Tensor:
    """What each byte means in one of torch's 8-bit floats."""
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    def example(rows: int, width: int, run: int) -> tuple[Any, ...]:
        packed = make.integers(256, rows * width, 1).to(torch.uint8)
        levels, scales = (make.normal(*shape, dtype=torch.float32) for shape in ((256,), (rows, -(-width // run))))
        return make.normal(rows, width), packed, levels, scales, run

    # Whole runs; a short last one in rows wider than a tile; and one scale for a row.
    return [example(48, 256, 128), example(3, 4099, 128), example(5, 72, 72)]


@with_kernel(_examples, sized=False)
def fp8_decode(out: Tensor, packed: Tensor, levels: Tensor, scales: Tensor, run: int) -> None:
    """Fill contiguous `out` [out, in] with level * scale, computed in fp32 and rounded once."""
    width = out.shape[1]
    step = max(_CHUNK // width, 1)
    for rows, codes, own in zip(out.split(step), packed.view(out.shape).split(step), scales.split(step), strict=True):
        values = levels.index_select(0, F.pad(codes.int(), (0, -width % run)).flatten()).view(*own.shape, run)
        rows.copy_(values.mul_(own[..., None]).flatten(1)[:, :width])
