"""Calls a C kernel, and puts tensors in the layout that it expects."""

import ctypes

import torch
from torch import Tensor

from anytune.kernels.cpu.build import built_kernels

_NUMBERS = (int, float, bool)


def call(name: str, dtype: torch.dtype, *args: Tensor | int | float | None) -> None:
    values = [x if type(x) in _NUMBERS else 0 if x is None else x.data_ptr() for x in args]  # type: ignore[union-attr]
    function = getattr(built_kernels(dtype), name)
    if function.argtypes is None:
        # Pointers and sizes are both 64 bits.
        function.argtypes = [ctypes.c_float if type(x) is float else ctypes.c_int64 for x in (0, *values)]
    function(torch.get_num_threads(), *values)


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).contiguous()


def has_dense_tokens(heads: Tensor) -> bool:
    return heads[:1].is_contiguous()


def with_token_stride(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """[tokens, heads, dim] and its first stride: a slice of a joined projection needs no copy."""
    heads = heads.to(dtype) if has_dense_tokens(heads) else as_dense(heads, dtype)
    return heads, heads.stride(0)
