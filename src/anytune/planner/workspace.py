"""A network with the memory that it works in: its plan, its reused buffers, and a smaller plan when that fails."""

import gc
from collections.abc import Callable
from typing import TypeVar

from anytune.hardware.arena import Arena, allocating_from
from anytune.hardware.memory import is_out_of_memory, peak_bytes, return_freed_memory, reuse_freed_memory
from anytune.models.linears import compute_of
from anytune.models.network import Network
from anytune.notices import in_units, notify
from anytune.ops.dora import LoopBuffers
from anytune.planner.search import MemoryPlan, Planner

R = TypeVar("R")


class Workspace:
    def __init__(self, network: Network, planner: Planner, memory: MemoryPlan) -> None:
        self.network, self.planner, self.memory = network, planner, memory
        self.packing, self.device = planner.demand.packing, planner.device.torch_device
        self.free()
        if network.packing != "flat" and not network.is_sharded:
            # A model's own layers take their memory from malloc.
            reuse_freed_memory(planner.device)
        self._peak = planner.free_memory.earlier_peak_bytes

    def run(self, what: str, work: Callable[[], R]) -> R:
        """`work` reads `memory` each time that it starts, must be safe to start again, and changes no weight."""
        compute = compute_of(self.network.model)
        while True:
            compute.buffers = self._buffers
            try:
                with allocating_from(self._arena):
                    result = work()
                break
            except (RuntimeError, MemoryError) as error:
                # The other processes of a sharded model are in the middle of the same pass.
                if self.network.is_sharded or not (is_out_of_memory(error) and self.shrink()):
                    raise
            finally:
                compute.buffers = None
                self._buffers.of_trained.clear()
            # Only now has the traceback let go of the failed attempt's tensors.
            gc.collect()
            notify(f"{what} ran out of memory, and runs again with {self.memory.summary}.")
        self._watch_limit(what)
        return result

    def _watch_limit(self, what: str) -> None:
        """Nothing stops a CPU's process at its limit, so a prediction that was too low shows only afterwards."""
        free_memory, before = self.planner.free_memory, self._peak
        if free_memory.is_requested:
            self._peak = peak_bytes(self.planner.device)
        if self._peak > max(before, free_memory.limit_bytes):
            remedy = f"The run goes on with {self.memory.summary}" if self.shrink() else "There is no smaller plan"
            notify(f"by the end of {what} the peak was {in_units(self._peak)}, which is over memory_limit. {remedy}.")

    def shrink(self) -> bool:
        """Take a plan that needs much less, if there is one."""
        if (smaller := self.planner.smaller_than(self.memory)) is None:
            return False
        self.memory = smaller
        self.free()
        return True

    def free(self) -> None:
        self._arena, self._buffers = Arena(), LoopBuffers()
        return_freed_memory()
