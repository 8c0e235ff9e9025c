"""Reads and writes the unsharded weights of a model under the user's own DDP, FSDP or DeepSpeed.

Gathering a sharded weight is a collective, in which every rank has to take part.
"""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.internals import has_zero_master_copy, own_parameters
from anytune.models.stand_ins import is_shard, unsharded_shape, weights_by_name
from anytune.nn.sharders import is_dtensor, is_fsdp1_unit, is_partitioned, without_wrappers
from anytune.notices import notify

# Shorter than NCCL's timeout, so that anytune's error comes before that of the other ranks' next collective.
SECONDS_FOR_ALL = 300.0
_SECONDS_UNTIL_NOTE = 15.0
_POLL_SECONDS = 0.01


def gathered(weight: Any) -> Tensor:
    """An unsharded copy of a weight, on the CPU."""
    if is_partitioned(weight):
        with sys.modules["deepspeed"].zero.GatheredParameters([weight]):
            return weight.detach().to("cpu", copy=True)
    weight = weight.detach()
    if is_dtensor(weight):
        # An offloaded shard cannot be sent from where it is.
        weight = weight.to(weight.device_mesh.device_type).full_tensor()
    return weight.to("cpu", copy=True)


@torch.no_grad()
def overwrite(weight: Any, value: Tensor) -> None:
    """Copy an unsharded value into a weight, sharded or not, and into a ZeRO optimiser's master copy of it."""
    if is_dtensor(weight):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value.to(weight.dtype), weight.device_mesh, weight.placements, src_data_rank=None)
        weight.to_local().copy_(value.to_local())
    elif is_partitioned(weight):
        with sys.modules["deepspeed"].zero.GatheredParameters([weight], modifier_rank=0):
            weight.copy_(value)
    else:
        weight.copy_(value)
    if has_zero_master_copy(weight):
        sys.modules["deepspeed"].utils.safe_set_full_fp32_param(weight, value.to(weight.device, torch.float32))


def unpartition(model: nn.Module, weights: Collection[Tensor]) -> None:
    """Undo `zero.Init` for these weights. `deepspeed.initialize` partitions them again."""
    unsharded = {
        x: nn.Parameter(gathered(x).to(x.device), x.requires_grad) for x in dict.fromkeys(weights) if is_partitioned(x)
    }
    for module in model.modules():
        parameters = own_parameters(module)
        parameters.update({name: unsharded[x] for name, x in parameters.items() if x in unsharded})


def _in_each_fsdp1_unit(root: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Each of the model's weights, by name, gathering one FSDP1 unit at a time."""
    prefixes = {module: without_wrappers(name) for name, module in model.named_modules()}
    for unit in filter(is_fsdp1_unit, root.modules()):
        nested = {x for inner in unit.module.modules() if is_fsdp1_unit(inner) for x in inner.modules()}
        with root.summon_full_params(unit, recurse=False, writeback=False):
            for module in unit.module.modules():
                if module not in nested and module in prefixes:
                    yield from module.named_parameters(prefixes[module], recurse=False)


def unsharded_shapes(model: nn.Module, fsdp1_root: nn.Module | None) -> dict[str, torch.Size]:
    """The unsharded shape of each sharded weight, by name."""
    if fsdp1_root is None:
        return {name: unsharded_shape(x) for name, x in weights_by_name(model).items() if is_shard(x)}
    return {name: weight.shape for name, weight in _in_each_fsdp1_unit(fsdp1_root, model)}


def gathered_by_name(model: nn.Module, fsdp1_root: nn.Module | None, names: Collection[str]) -> dict[str, Tensor]:
    weights = weights_by_name(model).items() if fsdp1_root is None else _in_each_fsdp1_unit(fsdp1_root, model)
    return {name: gathered(weight) for name, weight in weights if name in names}


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def shared_store(topic: str) -> "dist.Store":
    """The keys for one topic in the store of the user's process group."""
    assert dist.group.WORLD is not None
    return dist.PrefixStore(f"anytune/{topic}", dist.group.WORLD.get_group_store())


def try_all_gather(topic: str, text: str, seconds: float, note: str = "") -> list[str] | None:
    """Every rank's text, or None if some rank has not made this call in time. `note` is printed if the wait is long.

    The texts go through the store, since a collective cannot give up: its timeout leaves the user's group unusable.
    """
    if world_size() == 1:
        return [text]
    store, start = shared_store(topic), time.monotonic()
    attempt = store.add("attempt", 0)
    keys = [f"{attempt}/{other}" for other in range(world_size())]
    store.set(keys[rank()], text)
    # `store.wait` would print two socket warnings at each timeout, and so whenever one replica saves alone.
    while not (is_complete := store.check(keys)) and (waited := time.monotonic() - start) < seconds:
        if note and waited > _SECONDS_UNTIL_NOTE:
            notify(note)
            note = ""
        time.sleep(_POLL_SECONDS)
    # The first rank to finish decides for all, in case one arrives just as another gives up.
    outcome = store.compare_set(f"{attempt}/outcome", "", "complete" if is_complete else "given up")
    store.compare_set("attempt", str(attempt), str(attempt + 1))
    return [value.decode() for value in store.multi_get(keys)] if outcome == b"complete" else None


def require_all_ranks(call: str) -> None:
    """Raise `InputError` unless every rank reaches the function `call`, whose collectives would otherwise hang."""
    waiting = f"{call} is waiting for the other processes, each of which holds a part of the model."
    if try_all_gather(call, "", SECONDS_FOR_ALL, waiting) is None:
        raise InputError(
            f"The model is sharded, and not all {world_size()} processes called {call} within "
            f"{SECONDS_FOR_ALL:g} seconds. Call it in every process."
        )


@contextmanager
def one_rank_at_a_time(topic: str) -> Iterator[None]:
    """Run the block in one rank at a time, in order of arrival. Ranks that never enter it are not waited for.

    A file lock would not do, since many network file systems lock only within one machine.
    """
    if world_size() == 1:
        yield
        return
    store = shared_store(topic)
    ahead = store.add("entered", 1) - 1
    try:
        while store.add("left", 0) < ahead:
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        store.add("left", 1)
