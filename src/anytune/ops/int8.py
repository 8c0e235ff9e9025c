"""Weights in 8 bits: whole numbers from -127 to 127, times a scale for each row. Activations are not quantised."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from anytune.hardware.samples import Samples
from anytune.ops.dispatch import with_kernel

# Values quantised at a time, which bounds the fp32 temporaries.
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Int8Weight:
    # int8 [values, 1], so that code which takes it for the matrix fails instead of leaving the scales out.
    packed: Tensor
    scales: Tensor  # fp32 [out]
    shape: tuple[int, int]
    kind: ClassVar[str] = "int8"

    @property
    def device(self) -> torch.device:
        return self.packed.device

    def kernel_arguments(self) -> tuple[Tensor, Tensor]:
        return self.packed, self.scales

    def decode_into(self, out: Tensor, reference: bool = False) -> Tensor:
        (int8_decode.plain if reference else int8_decode)(out, *self.kernel_arguments())
        return out

    def rows(self, start: int, stop: int) -> "Int8Weight":
        width = self.shape[1]
        return Int8Weight(self.packed[start * width : stop * width], self.scales[start:stop], (stop - start, width))


def int8_quantize(weight: Tensor) -> Int8Weight:
    """Quantise [out, in] on its own device."""
    (height, width), weight = weight.shape, weight.detach()
    packed = torch.empty(height, width, dtype=torch.int8, device=weight.device)
    scales = torch.empty(height, dtype=torch.float32, device=weight.device)
    step = max(_CHUNK // width, 1)
    for rows, codes, scale in zip(weight.split(step), packed.split(step), scales.split(step), strict=True):
        # A GPU divides by a number as a product with its inverse, so that is what every device does.
        torch.mul(rows.abs().amax(dim=1).float(), 1 / 127, out=scale)
        # The floor turns an all-zero row into zeros, not NaN.
        codes.copy_((rows / scale.clamp(min=1e-37)[:, None]).round_())
    return Int8Weight(packed.view(-1, 1), scales, (height, width))


def _examples(make: Samples) -> list[tuple[Any, ...]]:
    # Rows of whole vectors, and odd ones that are wider than a tile.
    shapes = (48, 128), (3, 4099)
    return [(make.normal(*shape), *int8_quantize(make.normal(*shape)).kernel_arguments()) for shape in shapes]


@with_kernel(_examples, sized=False)
def int8_decode(out: Tensor, packed: Tensor, scales: Tensor) -> None:
    """Fill contiguous `out` [out, in] with value * scale, computed in fp32 and rounded once."""
    out.copy_(packed.view(out.shape) * scales[:, None])
