"""Reuses the memory of a CPU's activations from pass to pass, as the GPU allocators do.

malloc either returns large blocks to the system, and every pass pays page faults to get them back, or keeps them
between small blocks where they cannot merge, and the process grows to twice what it uses.
"""

import bisect
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Pages take no memory until they are written.
_SLAB_BYTES = 512 << 20
# Windows counts even unwritten pages against a limit, so arenas of which there may be many take less at a time.
SMALL_SLAB_BYTES = 32 << 20
# Smaller tensors are left to malloc.
_MIN_BYTES = 8 << 10
_ALIGNMENT = 64
# An address is a slab's number and an offset in it, which takes so many bits.
_OFFSET_BITS = 48
# By the size of a value. A tensor is made from an array in half the time that it takes from a plain buffer.
_ARRAY_TYPES: dict[int, type[np.generic]] = {1: np.uint8, 2: np.float16, 4: np.float32, 8: np.float64}


class Arena:
    """An allocator that prefers low addresses, so that each pass writes the pages that the last one did."""

    def __init__(self, slab_bytes: int | None = None) -> None:
        self._slab_bytes = slab_bytes or _SLAB_BYTES
        self._slabs: list[memoryview] = []
        # The free ranges in order, as each one's start and then its end.
        self._free: list[int] = []
        # By the id of an array's weak reference: that reference, and the array's range.
        self._in_use: dict[int, tuple[object, int, int]] = {}
        # A tensor may die in any thread, or in the middle of `take`.
        self._dead: deque[object] = deque()

    def take(self, shape: Sequence[int], itemsize: int) -> np.ndarray[Any, Any]:
        """An array whose bytes return to the arena once nothing refers to it."""
        size, free = math.prod(shape) * itemsize, self._free
        size += -size % _ALIGNMENT
        while self._dead:
            _, start, end = self._in_use.pop(id(self._dead.popleft()))
            self._release(start, end)
        if (index := self._place_for(size)) is None:
            index, start = len(free), len(self._slabs) << _OFFSET_BITS
            self._slabs.append(_slab(max(size, self._slab_bytes), size))
            free += start, start + len(self._slabs[-1])
        start = free[index]
        free[index] = end = start + size
        if end == free[index + 1]:
            del free[index : index + 2]
        slab, offset = divmod(start, 1 << _OFFSET_BITS)
        array = np.ndarray(shape, _ARRAY_TYPES[itemsize], self._slabs[slab], offset)
        watcher = weakref.ref(array, self._dead.append)
        self._in_use[id(watcher)] = watcher, start, end
        return array

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.from_numpy(self.take(shape, dtype.itemsize))
        return tensor if tensor.dtype is dtype else tensor.view(dtype)

    def _place_for(self, size: int) -> int | None:
        """The first free range that this size about fills, or fits twice; or else the first that it fits.

        Every layer asks for the same sizes, so a rest that holds none of them would be lost once in each layer.
        """
        free, first = self._free, None
        for index in range(0, len(free), 2):
            if (rest := free[index + 1] - free[index] - size) >= 0:
                if not size // 8 < rest < size:
                    return index
                first = index if first is None else first
        return first

    def _release(self, start: int, end: int) -> None:
        """Put a range back on the free list. Where it meets a free neighbour, the boundary between them goes."""
        free = self._free
        index = bisect.bisect(free, start)
        after, before = index < len(free) and free[index] == end, index > 0 and free[index - 1] == start
        free[index - before : index + after] = (start, end)[before : 2 - after]


def _slab(size: int, least: int) -> memoryview:
    """Map `size` bytes, or as few as `least` if the process is short of address space."""
    try:
        # Windows would count copied pages twice, and has no fork to keep them private from.
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    except OSError as error:
        if size > least:
            return _slab(max(size // 4, least), least)
        raise MemoryError(f"no {size:,} bytes are left for activations") from error
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


_current: ContextVar[Arena | None] = ContextVar("arena", default=None)


@contextmanager
def allocating_from(arena: Arena) -> Iterator[None]:
    token = _current.set(arena)
    try:
        yield
    finally:
        _current.reset(token)


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty` for an activation or work space, which comes from the current arena on a CPU."""
    arena, dtype = _current.get(), dtype or like.dtype
    if arena is None or not like.is_cpu or math.prod(shape) * dtype.itemsize < _MIN_BYTES:
        return like.new_empty(shape, dtype=dtype)
    return arena.tensor(shape, dtype)
