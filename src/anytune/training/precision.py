"""The precision of a run, which a resume keeps and all ranks share."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import torch

from anytune.distributed.world import World
from anytune.errors import InputError
from anytune.hardware.device import Device
from anytune.hardware.precision import Precision, choose_precision, dtype_name, is_emulated
from anytune.notices import notify
from anytune.ops.matmul import why_no_int16
from anytune.ops.precision import precision_for
from anytune.recipe.schema import Recipe


def precision_of_run(device: Device, recipe: Recipe, stored_plan: Mapping[str, Any] | None = None) -> Precision:
    """The recipe's precision. With a checkpoint's `stored_plan`, `auto` is the run's own if the device has it."""
    reference = recipe.kernels == "reference"
    chosen = precision_for(device, recipe.precision, reference=reference, is_full=recipe.method == "full")
    if stored_plan is None or recipe.precision != "auto":
        return chosen
    conditions = stored_plan["conditions"]
    # A run that overflowed fp16 keeps its weights in 16 bits, and is upcast again once they have loaded.
    for name in ("fp16", "fp32") if stored_plan["is_widened"] else (conditions["precision"],):
        if name == chosen.name:
            return chosen
        if name == "int16" and (reference or not _has_int16(device)):
            continue
        if is_emulated(device, name) and conditions["device"] != device.name:
            continue
        try:
            kept = choose_precision(device, name)
        except InputError:
            continue
        notify(f"the run stays in {conditions['precision']}. A new one would take --precision {chosen.name} here.")
        return replace(kept, reason="as before the run was resumed", may_upcast=name == "fp16")
    return chosen


def precision_of_all(world: World, device: Device, names: Set[str]) -> Precision:
    """A precision that every rank has, given the different ones that they have chosen. All ranks call it."""
    if "int16" in names and all(world.all_gather(_has_int16(device))):
        return Precision(torch.float32, "all the devices have int16", int16=True)
    dtype = torch.float16 if names <= {"bf16", "fp16"} else torch.float32
    return Precision(dtype, f"all the devices have {dtype_name(dtype)}", may_upcast=dtype == torch.float16)


def _has_int16(device: Device) -> bool:
    return device.is_x86 and not why_no_int16(device)
