"""The part of a plan that decides how sums are rounded. A resume reuses it, or says why it cannot."""

import dataclasses
from typing import Any

import torch

from anytune.data.batching import Limits
from anytune.hardware.precision import dtype_name
from anytune.models.linears import compute_of
from anytune.models.network import Network
from anytune.nn.recompute import Recompute
from anytune.notices import in_units, notify
from anytune.planner.search import MemoryPlan, Planner
from anytune.planner.workspace import Workspace
from anytune.recipe.schema import Recipe

# With another of these, the stored micro-batches would be a poor choice or a wrong one.
_DECIDE_THE_PLAN = ("device", "precision", "rows", "kernels", "recompute", "share_prefix", "processes", "shard")


def plan_to_store(recipe: Recipe, workspace: Workspace) -> dict[str, Any]:
    memory, network = workspace.memory, workspace.network
    return {
        "conditions": _conditions(recipe, workspace.planner, network),
        "is_widened": compute_of(network.model).may_upcast and network.dtype == torch.float32,
        "budget": dataclasses.asdict(memory.budget),
        "recompute": dataclasses.asdict(memory.recompute),
    }


def reused_plan(stored: dict[str, Any], recipe: Recipe, planner: Planner, network: Network) -> MemoryPlan | None:
    now, before = _conditions(recipe, planner, network), {"processes": 1, "shard": "none"} | stored["conditions"]
    changes = {key: f"{key} was {before[key]} and is now {now[key]}" for key in before if now[key] != before[key]}
    reasons, memory = list(changes.values()), None
    if not changes.keys() & set(_DECIDE_THE_PLAN):
        memory = planner.priced(Limits(**stored["budget"]), Recompute(**stored["recompute"]))
        if not memory.fits:
            reasons.append(f"it needs {in_units(memory.peak_bytes)}, and a margin beside")
            memory = None
    if reasons:
        fate = "is reused, but" if memory else "cannot be reused:"
        effect = "other rounding" + " and perhaps other dropout masks" * bool(recipe.dropout)
        notify(f"the checkpoint's plan {fate} {'; '.join(reasons)}. The run goes on, with {effect}.")
    return memory


def _conditions(recipe: Recipe, planner: Planner, network: Network) -> dict[str, Any]:
    return {
        "device": planner.device.name,
        "precision": dtype_name(network.dtype),
        "rows": planner.demand.packing.kind,
        **{key: getattr(recipe, key) for key in ("kernels", "recompute", "share_prefix", "tf32")},
        "processes": recipe.processes,
        "shard": "none" if planner.demand.packing.holds else "fsdp",
        "torch": str(torch.__version__),
        "the number of threads": torch.get_num_threads() if planner.device.is_cpu else None,
    }
