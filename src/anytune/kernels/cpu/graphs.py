"""Replays a function's calls of the C kernels without the Python between them, as a CUDA graph does on a GPU.

In a small model's decoding step that Python takes up to a fifth of the time, since matmuls evict it from the caches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anytune.hardware.arena import SMALL_SLAB_BYTES, Arena, allocating_from
from anytune.kernels.cpu.library import Launch, recorded_launches

# The methods of a tensor that describe it or view it. Of these, any that does make a copy is noticed.
_COMPUTE_NOTHING = {
    *("__get__", "__len__", "data_ptr", "stride", "is_contiguous"),
    *("__getitem__", "contiguous", "flatten", "split", "split_with_sizes", "unflatten", "view"),
}
# A server meets many shapes, so all graphs are dropped once they hold this much. A launch takes under a kilobyte.
_MOST_BYTES = 64 << 20


class _Graph(NamedTuple):
    inputs: Sequence[Tensor]
    launches: Sequence[Launch]
    output: Tensor


class _Capture(TorchFunctionMode):
    """Takes new tensors from a pool, and notices any work of torch's own, which a replay would leave out."""

    def __init__(self, pool: Arena) -> None:
        super().__init__()
        self._pool, self.is_whole = pool, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is Tensor.new_empty and result.numel():
            return self._pool.tensor(result.shape, result.dtype)
        self.is_whole &= func.__name__ in _COMPUTE_NOTHING and (
            not isinstance(result, Tensor) or result.untyped_storage() is args[0].untyped_storage()
        )
        return result


class Graphs:
    """The graphs of one function, by the shapes of its inputs."""

    def __init__(self, are_possible: bool) -> None:
        # False for good once the function has turned out to need torch.
        self.are_possible = are_possible
        # Only captures allocate here, so a graph's addresses stay its own while it runs.
        self._pool = Arena(SMALL_SLAB_BYTES)
        self._graphs: dict[tuple[torch.Size, ...], _Graph | None] = {}
        self._bytes = 0

    def run(self, function: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """The function's result, which is valid until the next call.

        `inputs` are all that it reads and that may differ from call to call. Later calls may overwrite them.
        """
        if not self.are_possible:
            return function()
        if (key := tuple(x.shape for x in inputs)) not in self._graphs:
            # A first call also runs self-tests and packs weights, and its shapes may never come again.
            self._graphs[key] = None
            return function()
        if graph := self._graphs[key]:
            for own, given in zip(graph.inputs, inputs, strict=True):
                own.copy_(given)
            for launch in graph.launches:
                launch()
            return graph.output
        if self._bytes > _MOST_BYTES:
            self._graphs, self._bytes = {}, 0
        with allocating_from(self._pool), recorded_launches() as launches, (capture := _Capture(self._pool)):
            output = function()
        self._graphs[key], self.are_possible = _Graph(inputs, launches, output), capture.is_whole
        self._bytes += sum(x.nbytes for x in (*inputs, output)) + 1024 * len(launches)
        return output
