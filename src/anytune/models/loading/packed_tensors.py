"""Reads the quantised weights that a checkpoint holds as several tensors each: bitsandbytes', FP8 and MXFP4."""

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError, first_line
from anytune.models.loading.quantization import read_format, unsupported_quantization
from anytune.ops.quantized import BLOCK_SIZES, GROUP, Fp8Weight, NF4Weight, code_tables, levels_of

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_STACK = r".+\.(?:gate_up|up|down)_proj"
# Scales of activations, which only servers use.
_ACTIVATION_SCALES = re.compile(rf"(.+)\.(?:activation_scale|input_scale(?:_ub)?)|({_STACK})_activation_scale")


@dataclass(frozen=True)
class _Settings:
    """The dtype and block size of FP8 and MXFP4 weights, which only config.json states."""

    dtype: torch.dtype
    block: tuple[int, int] | None


class PackedTensor:
    """A quantised weight in a checkpoint. `packed` reads it as stored, and `[...]` decodes it."""

    description: str
    # Matches the keys of this format. The groups are the weight's name and the part's name.
    parts: re.Pattern[str]
    # Whether each matrix of a stack is stored as the transpose of what `shape` says.
    is_stored_transposed = False

    def __init__(self, name: str, parts: dict[str, Any], folder: Path, settings: Callable[[], _Settings]) -> None:
        self._name, self._parts, self._folder, self._settings = name, parts, folder, settings

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return self._settings().dtype

    @property
    def join_key(self) -> tuple[Any, ...] | None:
        """Matrices with equal keys can be concatenated without decoding. None if this one cannot."""
        return None

    def packed(self, device: torch.device) -> NF4Weight | Fp8Weight:
        """The weight, still quantised. A stack's matrices are concatenated along their rows."""
        raise NotImplementedError

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.packed(torch.device("cpu"))
        rows = weight.decode_into(torch.empty(weight.shape, dtype=self.dtype), True)
        stacked = rows.view(*self.shape[:-2], -1, rows.shape[1])
        return (stacked.mT.contiguous() if self.is_stored_transposed else stacked)[index]

    def _lazy(self, part: str) -> Any:
        if part not in self._parts:
            raise self._damaged(f"its {part} is missing")
        return self._parts[part]

    def _read(self, part: str) -> Tensor:
        return self._lazy(part)[...]

    def _shape_of(self, part: str) -> tuple[int, ...]:
        lazy = self._lazy(part)
        return tuple(lazy.get_shape() if hasattr(lazy, "get_shape") else lazy.shape)

    def _damaged(self, cause: str) -> InputError:
        where = f"{self.description} weight '{self._name}' in '{self._folder}'"
        return InputError(f"{where} is damaged: {cause}. Download it again.")


@dataclass(frozen=True)
class _QuantState:
    """The JSON that bitsandbytes stores beside a 4-bit weight."""

    kind: str
    block: int
    dtype: torch.dtype
    shape: tuple[int, int]
    # None unless the scales are quantised too.
    offset: float | None


class _BitsandbytesTensor(PackedTensor):
    description = "4-bit"
    parts = re.compile(r"(.+\.weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state(?=\.bitsandbytes__\w+$)).*")

    @property
    def shape(self) -> tuple[int, int]:
        """The (out, in) sizes, even for a layer that keeps its weight transposed."""
        return self._state.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._state.dtype

    @property
    def join_key(self) -> tuple[Any, ...] | None:
        block = self._state.block
        return None if math.prod(self.shape) % block else (block, *self._read("quant_map").tolist())

    def packed(self, device: torch.device) -> NF4Weight:
        """Read the weight, and check the size of each part, since kernels trust those sizes."""
        state, values = self._state, math.prod(self.shape)
        blocks = -(-values // state.block)

        def read(part: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            tensor = self._read(part).flatten()
            if part == "weight":
                # For sharding, the bytes may be stored as any dtype.
                tensor = tensor.view(torch.uint8)
            has_right_dtype = tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)
            if len(tensor) != size or not has_right_dtype:
                raise self._damaged(f"its {part} is {len(tensor):,} of {tensor.dtype}, not {size:,} of {dtype}")
            return tensor.to(device, dtype).contiguous()

        packed, codes = read("weight", (values + 1) // 2, torch.uint8)[:, None], read("quant_map", 16)
        if state.offset is None:
            scales, groups, scale_codes = read("absmax", blocks), None, code_tables(device)[1]
        else:
            scales, groups = read("absmax", blocks, torch.uint8), read("nested_absmax", -(-blocks // GROUP))
            scale_codes = read("nested_quant_map", 256)
        tables = codes, scale_codes
        return NF4Weight(packed, scales, groups, state.offset or 0.0, state.shape, state.block, tables, state.kind)

    @functools.cached_property
    def _state(self) -> _QuantState:
        try:
            values = json.loads(self._read("quant_state").numpy().tobytes())
            kind, block, (height, width) = values["quant_type"], values["blocksize"], values["shape"]
            is_nested = "nested_offset" in values
            is_known = kind in ("nf4", "fp4") and block in BLOCK_SIZES
            if not is_known or (is_nested and values["nested_blocksize"] != GROUP):
                raise ValueError("its type or its blocks are none that bitsandbytes writes")
            if not all(type(size) is int and size > 0 for size in (height, width, block)):
                raise ValueError("its sizes are not whole numbers")
            offset = float(values["nested_offset"]) if is_nested else None
            return _QuantState(kind, block, _DTYPES[values["dtype"]], (height, width), offset)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"its quant_state cannot be read ({first_line(error)})") from error


class _Fp8Tensor(PackedTensor):
    """An FP8 weight. Its scale always multiplies, even where it is named `scale_inv`."""

    description = "FP8"
    parts = re.compile(rf"(.+\.weight|{_STACK}(?=_scale_inv))_(scale)(?:_inv)?")

    @property
    def shape(self) -> tuple[int, ...]:
        if not is_in_8_bit_floats(self._lazy("weight")):
            raise unsupported_quantization(str(self._folder), "scaled weights that are not in FP8")
        if len(shape := self._shape_of("weight")) not in (2, 3) or not all(shape):
            raise self._damaged(f"it has the shape {shape}")
        return shape

    @property
    def join_key(self) -> tuple[Any, ...]:
        return _dtype_of(self._lazy("weight")), self._block

    @functools.cached_property
    def _grid(self) -> tuple[int, ...]:
        """The shape of the scales, padded to as many dimensions as the weight has."""
        given = self._shape_of("scale")
        grid = (1,) * len(self.shape) if math.prod(given) == 1 else (*given, *[1] * (len(self.shape) - len(given)))
        if len(grid) != len(self.shape) or grid[:-2] not in (self.shape[:-2], (1,)) or not all(grid):
            raise self._damaged(f"its scales of {given} do not suit its shape of {self.shape}")
        return grid

    @functools.cached_property
    def _block(self) -> tuple[int, ...]:
        """The rows and columns that share a scale. The last block of either may be short."""
        sizes, grid, stated = self.shape[-2:], self._grid[-2:], self._settings().block
        even = tuple(max(size // count, 1) for size, count in zip(sizes, grid, strict=True))
        for block in (stated, even if stated is None or grid[1] == 1 else None):
            if block and all(-(-size // side) == count for size, side, count in zip(sizes, block, grid, strict=True)):
                return tuple(map(min, block, sizes))
        raise self._damaged(f"its scales of {self._grid} do not suit its shape of {self.shape} and its config's blocks")

    def packed(self, device: torch.device) -> Fp8Weight:
        (*count, rows, columns), (height, run), scales = self.shape, self._block, self._read("scale")
        scales = (_powers_of_two()[scales.int()] if scales.dtype == torch.uint8 else scales.float()).view(self._grid)
        if not scales.isfinite().all():
            raise self._damaged("its scales are not finite")
        by_row = scales.repeat_interleave(height, -2)[..., :rows, :].expand(*count, -1, -1).flatten(0, -2)
        weight = self._read("weight")
        tensors = weight.contiguous().view(torch.uint8).view(-1, 1), levels_of(weight.dtype), by_row.contiguous()
        packed, levels, by_row = (x.to(device) for x in tensors)
        return Fp8Weight(packed, levels, by_row, run, (len(by_row), columns))


class _Mxfp4Tensor(PackedTensor):
    """gpt-oss's experts: 4-bit floats with a power of two for each 32 values, which fit NF4's layout exactly."""

    description = "MXFP4"
    parts = re.compile(rf"({_STACK})_(blocks|scales)")
    is_stored_transposed = True
    _BLOCK, _LEVELS = 32, (0, 0.5, 1, 1.5, 2, 3, 4, 6)

    @property
    def shape(self) -> tuple[int, ...]:
        blocks, scales = self._shape_of("blocks"), self._shape_of("scales")
        if len(scales) != 3 or blocks != (*scales, self._BLOCK // 2) or not all(scales):
            raise self._damaged(f"its blocks of {blocks} do not suit its scales of {scales}")
        return scales[0], scales[2] * self._BLOCK, scales[1]

    def packed(self, device: torch.device) -> NF4Weight:
        (count, columns, rows), blocks, scales = self.shape, self._read("blocks"), self._read("scales")
        if not blocks.dtype == scales.dtype == torch.uint8 or scales.max() == 255:
            raise self._damaged("its blocks and scales are not bytes, or a scale is not a number")
        # A byte has its first value in the low nibble, and NF4 in the high one.
        packed = (blocks << 4).bitwise_or_(blocks >> 4).reshape(-1, 1).to(device)
        levels = torch.tensor(self._LEVELS, dtype=torch.float32, device=device)
        tables = torch.cat([levels, -levels]), _powers_of_two().to(device)
        groups = torch.ones(-(-scales.numel() // GROUP), dtype=torch.float32, device=device)
        shape = count * rows, columns
        return NF4Weight(packed, scales.flatten().to(device), groups, 0.0, shape, self._BLOCK, tables, "mxfp4")


_KINDS = _BitsandbytesTensor, _Fp8Tensor, _Mxfp4Tensor


def _powers_of_two() -> Tensor:
    """The value of each E8M0 byte, which is a bare exponent."""
    return torch.tensor([2.0 ** (byte - 127) for byte in range(256)], dtype=torch.float64, device="cpu").float()


def _dtype_of(lazy: Any) -> Any:
    return _FP8.get(name := lazy.get_dtype(), name) if hasattr(lazy, "get_dtype") else lazy.dtype


def is_in_8_bit_floats(lazy: Any) -> bool:
    """Whether a lazy tensor is in FP8, and has not been joined with scales."""
    return not isinstance(lazy, PackedTensor) and _dtype_of(lazy) in _FP8.values()


@functools.cache
def _part(key: str) -> tuple[type[PackedTensor], str, str] | None:
    """The format, weight name and part name of a key; None for an ordinary tensor.

    Cached, since an export opens a file of thousands of keys again for each of them.
    """
    return next(((kind, match[1], match[2]) for kind in _KINDS if (match := kind.parts.fullmatch(key))), None)


def weight_name(key: str) -> str:
    """The name of the quantised weight that this key is a part of; otherwise the key itself."""
    return found[1] if (found := _part(key)) else key


def with_parts_joined(tensors: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The lazy tensors, with the parts of each quantised weight replaced by one `PackedTensor`."""
    joined: dict[str, Any] = {}
    parts: dict[tuple[type[PackedTensor], str], dict[str, Any]] = {}
    for key, lazy in tensors.items():
        if found := _part(key):
            parts.setdefault(found[:2], {})[found[2]] = lazy
        else:
            joined[key] = lazy
    settings = functools.cache(lambda: _settings_in(folder))
    for (kind, name), own in parts.items():
        joined[name] = kind(name, own | ({"weight": joined[name]} if name in joined else {}), folder, settings)
    for match in filter(None, map(_ACTIVATION_SCALES.fullmatch, [key for key in joined if "_scale" in key])):
        if isinstance(joined.get(match[2] or f"{match[1]}.weight"), _Fp8Tensor):
            del joined[match[0]]
    return joined


def _settings_in(folder: Path) -> _Settings:
    config = json.loads((folder / "config.json").read_bytes())
    named = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    stated = read_format(str(folder), config)
    dtype = next((_DTYPES[x] for x in named if x in _DTYPES), torch.bfloat16)
    return _Settings(dtype, stated.block if stated else None)
