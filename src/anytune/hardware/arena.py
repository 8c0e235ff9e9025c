"""Reuses the memory of a CPU's activations from pass to pass, as the GPU allocators do.

malloc either returns large blocks to the system, and every pass pays page faults to get them back, or keeps them
between small blocks where they cannot merge, and the process grows to twice what it uses.
"""

import bisect
import math
import mmap
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor

# Pages take no memory until they are written.
_SLAB_BYTES = 512 << 20
# Smaller tensors are left to malloc.
_MIN_BYTES = 8 << 10
_ALIGNMENT = 64
# A slab's number, and a range of bytes in it.
_Block = tuple[int, int, int]


class Arena:
    """An allocator that takes the first fit by address, so that each pass writes the pages that the last one did."""

    def __init__(self) -> None:
        self._slabs: list[memoryview] = []
        self._free: list[_Block] = []
        self._in_use: dict[int, tuple[object, _Block]] = {}
        # A tensor may die in any thread, or in the middle of `take`.
        self._dead: deque[object] = deque()

    def take(self, wanted: int) -> memoryview:
        """A buffer of `wanted` bytes, which return to the arena once nothing refers to the buffer."""
        size = wanted + -wanted % _ALIGNMENT
        while self._dead:
            self._release(self._in_use.pop(id(self._dead.popleft()))[1])
        index = next((i for i, (_, start, end) in enumerate(self._free) if end - start >= size), len(self._free))
        if index == len(self._free):
            self._slabs.append(_slab(max(size, _SLAB_BYTES), size))
            self._free.append((len(self._slabs) - 1, 0, len(self._slabs[-1])))
        slab, start, end = self._free[index]
        self._free[index : index + 1] = [(slab, start + size, end)] if start + size < end else []
        view = self._slabs[slab][start : start + wanted]
        watcher = weakref.ref(view, self._dead.append)
        self._in_use[id(watcher)] = watcher, (slab, start, start + size)
        return view

    def _release(self, block: _Block) -> None:
        """Put a block back on the sorted free list, merged with its free neighbours."""
        slab, start, end = block
        low = high = bisect.bisect(self._free, block)
        if high < len(self._free) and self._free[high][:2] == (slab, end):
            end, high = self._free[high][2], high + 1
        if low and self._free[low - 1][::2] == (slab, start):
            start, low = self._free[low - 1][1], low - 1
        self._free[low:high] = [(slab, start, end)]


def _slab(size: int, least: int) -> memoryview:
    """Map `size` bytes, or as few as `least` if the process is short of address space."""
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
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
    if arena is None or not like.is_cpu or (size := math.prod(shape) * dtype.itemsize) < _MIN_BYTES:
        return like.new_empty(shape, dtype=dtype)
    return torch.frombuffer(arena.take(size), dtype=dtype).resize_(shape)
