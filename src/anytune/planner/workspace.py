"""The owner of a loaded network's memory plan: it runs work under that plan, and shrinks the plan when memory fails.

The plan decides how sums are rounded, so a checkpoint stores it as JSON, and a resumed run reuses it.
"""

import dataclasses
import gc
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from anytune.data.batching import Limits
from anytune.hardware.arena import Arena, allocating_from
from anytune.hardware.memory import (
    is_out_of_memory,
    map_large_blocks,
    peak_bytes,
    return_freed_memory,
    reuse_freed_memory,
)
from anytune.hardware.precision import dtype_name
from anytune.models.linears import compute_of
from anytune.models.network import Network
from anytune.models.overflow import upcast
from anytune.nn.recompute import Recompute
from anytune.notices import in_units, notify
from anytune.ops.dora import LoopBuffers
from anytune.planner.search import MemoryPlan, Planner

R = TypeVar("R")

# If one of these conditions changes, the stored micro-batches would be a poor choice or a wrong one.
_DECIDE_THE_PLAN = {"device", "precision", "rows", "kernels", "recompute", "share_prefix", "processes", "shard"}
# The keys under which state.json stores the fields of `Limits`.
_STORED_LIMITS = {"max_tokens": "tokens", "max_cached_prefix": "held", "pass_cost": "pass_cost"}


class Workspace:
    """A loaded network with its planner, its current `memory` plan and the buffers that steps reuse."""

    def __init__(self, network: Network, planner: Planner, memory: MemoryPlan) -> None:
        self.network, self.planner, self.memory = network, planner, memory
        self.packing, self.device = planner.workload.packing, planner.device.torch_device
        self.free()
        if planner.tower and planner.tower.trains:
            map_large_blocks(planner.device)
        elif network.packing != "flat" and not planner.sizing.parallelism.is_sharded:
            # A model's own layers take their memory from malloc, and not from the arena.
            reuse_freed_memory(planner.device)
        self._peak = planner.free_memory.earlier_peak_bytes

    def run(self, what: str, work: Callable[[], R]) -> R:
        """Call `work`, and again with a smaller plan each time that it runs out of memory. `what` names it in notes.

        `work` must read `memory` each time that it starts, be safe to start again, and change no weight.
        """
        compute = compute_of(self.network.model)
        while True:
            compute.buffers = self._buffers
            try:
                with allocating_from(self._arena):
                    result = work()
                break
            except (RuntimeError, MemoryError) as error:
                # The other ranks of a sharded model are in the middle of the same pass, so one cannot retry alone.
                if self.network.is_sharded or not (is_out_of_memory(error) and self.shrink()):
                    raise
            finally:
                compute.buffers = None
                self._buffers.of_trained.clear()
            # The traceback holds the failed attempt's tensors until the except block has ended.
            gc.collect()
            notify(f"{what} ran out of memory, and runs again with {self.memory.summary}. Only the speed changes.")
        self._check_limit(what)
        return result

    def shrink(self) -> bool:
        """Switch to a plan that needs much less memory. Returns whether there is one."""
        if (smaller := self.planner.smaller_than(self.memory)) is None:
            return False
        self.memory = smaller
        self.free()
        return True

    def upcast(self) -> bool:
        """After an overflow in forward, go on in fp32 if that is allowed. Returns whether it is."""
        if is_upcast := upcast(self.network.model):
            # The same activations now take twice the memory.
            self.shrink()
        return is_upcast

    def free(self) -> None:
        """Release the reused buffers. The next `run` makes new ones."""
        self._arena, self._buffers = Arena(), LoopBuffers()
        return_freed_memory()

    def _check_limit(self, what: str) -> None:
        """Nothing stops a CPU's process at memory_limit, so a prediction that was too low shows only afterwards."""
        free_memory, before = self.planner.free_memory, self._peak
        if free_memory.is_requested:
            self._peak = peak_bytes(self.planner.device)
        if self._peak > max(before, free_memory.limit_bytes):
            remedy = f"The run goes on with {self.memory.summary}" if self.shrink() else "There is no smaller plan"
            notify(f"by the end of {what} the peak was {in_units(self._peak)}, which is over memory_limit. {remedy}.")


def plan_to_json(workspace: Workspace) -> dict[str, Any]:
    """The current plan and the conditions that it was made for, as a checkpoint's state.json stores them.

    `is_widened` says whether fp16 has been upcast to fp32, and `budget` holds the limits of a micro-batch.
    """
    memory, network = workspace.memory, workspace.network
    return {
        "conditions": _conditions(workspace.planner, network),
        "is_widened": compute_of(network.model).may_upcast and network.dtype == torch.float32,
        "budget": {key: getattr(memory.limits, field) for field, key in _STORED_LIMITS.items()},
        "recompute": dataclasses.asdict(memory.recompute),
        **({"spare_bytes": memory.spare_bytes} if memory.sampling_bytes else {}),
    }


def plan_from_json(stored: Mapping[str, Any], planner: Planner) -> MemoryPlan:
    """The plan that `plan_to_json` stored, with this planner's prediction of its memory."""
    limits = Limits(**{field: stored["budget"][key] for field, key in _STORED_LIMITS.items()})
    return planner.plan_with(limits, Recompute(**stored["recompute"]), stored.get("spare_bytes"))


def reusable_plan(stored: Mapping[str, Any], planner: Planner, network: Network) -> MemoryPlan | None:
    """A checkpoint's plan, if it still suits the run. A note names every condition that has changed."""
    now, before = _conditions(planner, network), {"processes": 1, "shard": "none"} | stored["conditions"]
    changes = {key: f"{key} was {before[key]} and is now {now[key]}" for key in before if now[key] != before[key]}
    reasons, memory = list(changes.values()), None
    if not changes.keys() & _DECIDE_THE_PLAN:
        memory = plan_from_json(stored, planner)
        if not memory.fits:
            reasons.append(f"it needs {in_units(memory.peak_bytes)}, and a margin beside")
            memory = None
    if reasons:
        fate = "is reused, but" if memory else "cannot be reused:"
        masks = " and perhaps other dropout masks" if planner.sizing.dropout else ""
        notify(
            f"the checkpoint's plan {fate} {'; '.join(reasons)}. "
            f"The run goes on with the same rows in each step, with other rounding{masks}."
        )
    return memory


def _conditions(planner: Planner, network: Network) -> dict[str, Any]:
    sizing = planner.sizing
    return {
        "device": planner.device.name,
        "precision": "int16" if sizing.storage.int16 else dtype_name(network.dtype),
        "rows": planner.workload.packing.kind,
        "kernels": "reference" if sizing.reference else "auto",
        "recompute": sizing.recompute,
        "share_prefix": sizing.share_prefix,
        "tf32": sizing.tf32,
        "processes": sizing.parallelism.processes,
        "shard": "fsdp" if sizing.parallelism.is_sharded else "none",
        "torch": str(torch.__version__),
        "the number of threads": torch.get_num_threads() if planner.device.is_cpu else None,
    }
