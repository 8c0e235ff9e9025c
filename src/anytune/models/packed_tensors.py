"""Reads the 4-bit weights that bitsandbytes saves, each as several tensors, without bitsandbytes."""

import functools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError, first_line
from anytune.ops.nf4 import BLOCK_SIZES, GROUP, NF4Weight, code_tables

_PART = re.compile(r"(.+\.weight)\.((?:nested_)?(?:absmax|quant_map)|quant_state(?=\.bitsandbytes__\w+$)).*")
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class _State:
    kind: str
    block: int
    dtype: torch.dtype
    shape: tuple[int, int]
    # None unless the scales are quantised too.
    offset: float | None


class PackedTensor:
    """A weight that `packed` reads as it is stored, and `[...]` decodes to the dtype that it was made from."""

    def __init__(self, name: str, parts: dict[str, Any], folder: Path) -> None:
        self._name, self._parts, self._folder = name, parts, folder

    @property
    def shape(self) -> tuple[int, int]:
        """(out, in), even for a layer that keeps its weight the other way round."""
        return self._state.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._state.dtype

    def __getitem__(self, index: Any) -> Tensor:
        return self.packed(torch.device("cpu")).decode_into(torch.empty(self.shape, dtype=self.dtype), True)[index]

    def packed(self, device: torch.device) -> NF4Weight:
        """Kernels trust these sizes, so each is checked."""
        state, values = self._state, math.prod(self.shape)
        blocks = -(-values // state.block)

        def read(part: str, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            tensor = self._read(part).flatten()
            if part == "weight":
                # For sharding, the bytes may be stored as any dtype.
                tensor = tensor.view(torch.uint8)
            if len(tensor) != size or not (
                tensor.dtype == dtype or (tensor.is_floating_point() and dtype.is_floating_point)
            ):
                raise self._damage(f"its {part} is {len(tensor):,} of {tensor.dtype}, not {size:,} of {dtype}")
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
    def _state(self) -> _State:
        try:
            values = json.loads(self._read("quant_state").numpy().tobytes())
            kind, block, (height, width) = values["quant_type"], values["blocksize"], values["shape"]
            is_nested = "nested_offset" in values
            if (
                kind not in ("nf4", "fp4")
                or block not in BLOCK_SIZES
                or (is_nested and values["nested_blocksize"] != GROUP)
            ):
                raise ValueError("its type or its blocks are none that bitsandbytes writes")
            if not all(type(size) is int and size > 0 for size in (height, width, block)):
                raise ValueError("its sizes are not whole numbers")
            offset = float(values["nested_offset"]) if is_nested else None
            return _State(kind, block, _DTYPES[values["dtype"]], (height, width), offset)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damage(f"its quant_state cannot be read ({first_line(error)})") from error

    def _read(self, part: str) -> Tensor:
        if part not in self._parts:
            raise self._damage(f"its {part} is missing")
        return self._parts[part][...]

    def _damage(self, cause: str) -> InputError:
        return InputError(f"4-bit weight '{self._name}' in '{self._folder}' is damaged: {cause}. Download it again.")


def whole_name(key: str) -> str:
    """Of the tensor that this one is a part of, or else its own."""
    return match[1] if (match := _PART.fullmatch(key)) else key


def with_parts_joined(tensors: dict[str, Any], folder: Path) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    for key, lazy in tensors.items():
        if match := _PART.fullmatch(key):
            parts.setdefault(match[1], {})[match[2]] = lazy
        else:
            whole[key] = lazy
    for name, own in parts.items():
        whole[name] = PackedTensor(name, own | ({"weight": whole[name]} if name in whole else {}), folder)
    return whole
