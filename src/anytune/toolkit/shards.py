"""Reads and writes whole weights of a model that FSDP or DeepSpeed holds. Every process has to take part."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from anytune.models.stand_ins import is_shard, unsharded_shape, weights_by_name
from anytune.nn.sharders import is_dtensor, is_fsdp1_unit, is_partitioned, without_wrappers


def gathered(weight: Any) -> Tensor:
    """A whole copy on the CPU."""
    if is_partitioned(weight):
        with sys.modules["deepspeed"].zero.GatheredParameters([weight]):
            return weight.detach().to("cpu", copy=True)
    weight = weight.detach()
    # An offloaded shard cannot be sent from where it is.
    return (weight.to(weight.device_mesh.device_type).full_tensor() if is_dtensor(weight) else weight).to(
        "cpu", copy=True
    )


def has_master(weight: Tensor) -> bool:
    """Whether a ZeRO optimiser keeps its own copy, from which each step overwrites the weight."""
    return hasattr(weight, "_hp_mapping") or hasattr(weight, "_z3_optimizer")


@torch.no_grad()
def overwrite(weight: Any, value: Tensor) -> None:
    if is_dtensor(weight):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.to(weight.dtype), weight.device_mesh, weight.placements, src_data_rank=None)
        weight.to_local().copy_(value.to_local())
    elif is_partitioned(weight):
        with sys.modules["deepspeed"].zero.GatheredParameters([weight], modifier_rank=0):
            weight.copy_(value)
    else:
        weight.copy_(value)
    if has_master(weight):
        sys.modules["deepspeed"].utils.safe_set_full_fp32_param(weight, value.to(weight.device, torch.float32))


def leave_whole(model: nn.Module, weights: Collection[Tensor]) -> None:
    """Undo `zero.Init` for these weights. `deepspeed.initialize` partitions them again."""
    whole = {
        x: nn.Parameter(gathered(x).to(x.device), x.requires_grad) for x in dict.fromkeys(weights) if is_partitioned(x)
    }
    for module in model.modules():
        module._parameters.update({name: whole[x] for name, x in module._parameters.items() if x in whole})


def _in_each_fsdp1_unit(root: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each of the model's weights, while it is whole. One unit at a time is gathered."""
    prefixes = {module: without_wrappers(name) for name, module in model.named_modules()}
    for unit in filter(is_fsdp1_unit, root.modules()):
        nested = {x for inner in unit.module.modules() if is_fsdp1_unit(inner) for x in inner.modules()}
        with root.summon_full_params(unit, recurse=False, writeback=False):
            for module in unit.module.modules():
                if module not in nested and module in prefixes:
                    yield from module.named_parameters(prefixes[module], recurse=False)


def whole_shapes(model: nn.Module, fsdp1_root: nn.Module | None) -> dict[str, torch.Size]:
    """Of the weights that are sharded."""
    if fsdp1_root is None:
        return {name: unsharded_shape(x) for name, x in weights_by_name(model).items() if is_shard(x)}
    return {name: weight.shape for name, weight in _in_each_fsdp1_unit(fsdp1_root, model)}


def gathered_by_name(model: nn.Module, fsdp1_root: nn.Module | None, names: Collection[str]) -> dict[str, Tensor]:
    weights = weights_by_name(model).items() if fsdp1_root is None else _in_each_fsdp1_unit(fsdp1_root, model)
    return {name: gathered(weight) for name, weight in weights if name in names}
