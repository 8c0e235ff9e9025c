"""What every process does when the leader calls for it, the leader's own included."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from anytune.errors import InputError
from anytune.hardware.child import dismiss_child
from anytune.hardware.collectives import device_of_process, sharing_cores
from anytune.hardware.device import Device, forked_random_state
from anytune.hardware.memory import (
    FreeMemory,
    free_memory_on,
    kept_within,
    map_large_blocks,
    peak_bytes,
    return_freed_memory,
)
from anytune.hardware.precision import Precision, choose_precision, planned_arithmetic
from anytune.models.adapters.full_weights import make_master
from anytune.models.adapters.lora import Lora, attach, attached_lora
from anytune.models.fused.decoder import use_fused_blocks
from anytune.models.loading.checkpoint import fingerprint
from anytune.models.loading.load import read_model
from anytune.models.loading.storage import Storage
from anytune.models.network import Network
from anytune.models.overflow import upcast
from anytune.models.parts import Parts
from anytune.planner.decisions import Plan
from anytune.planner.parallelism import Parallelism, can_shard
from anytune.planner.search import MemoryPlan, Planner
from anytune.planner.summary import describe_compute
from anytune.planner.workspace import Workspace
from anytune.recipe.schema import Recipe
from anytune.training.processes.group import Group
from anytune.training.processes.links import is_loopback
from anytune.training.processes.meeting import Seat
from anytune.training.processes.worker import Worker
from anytune.training.start import source_of


@dataclass(frozen=True)
class Offer:
    """What one process has to train with."""

    device: Device
    precision: Precision
    free_memory: FreeMemory


@dataclass(frozen=True)
class Setup:
    """What the leader has found out about the loaded model, and decided."""

    # It has no values but those of token rows, and the network no model.
    lora: Lora
    network: Network
    is_upcast: bool
    planner: Planner
    memory: MemoryPlan


class Member:
    recipe: Recipe
    device: Device
    group: Group
    parallelism: Parallelism
    model: Any
    worker: Worker

    def __init__(self, seat: Seat, stack: ExitStack, check: Callable[[], None], address: str = "127.0.0.1") -> None:
        """`stack` undoes what it changes in this process. `check` raises once another process has been lost.

        From `address`, a follower has reached the leader.
        """
        self.seat, self.check, self._stack, self._address = seat, check, stack, address
        self.parts: Parts | None = None
        self._best: dict[str, Tensor] = {}

    def offer(self, recipe: Recipe, on_machine: int, on_cores: int) -> Offer:
        """The counts are of the processes that share its machine and its cores."""
        self.recipe = recipe
        self._stack.enter_context(sharing_cores(on_cores))
        self.device = device_of_process(recipe.device, self.seat.local_rank, self.seat.launcher == "Slurm")
        self._precision = choose_precision(self.device, recipe.precision)
        self._free_memory = free_memory_on(self.device, recipe.memory_limit_bytes, on_machine)
        return Offer(self.device, self._precision, self._free_memory)

    def load(self, storage: Storage, may_upcast: bool, parallelism: Parallelism, expected: str | None) -> None:
        """`expected` is the fingerprint of the leader's model."""
        recipe, where, self.parallelism = self.recipe, self.device.torch_device, parallelism
        source = source_of(recipe)
        if self.seat.rank:
            if fingerprint(source) != expected:
                raise InputError(f"Its '{source.name}' has other weights or another config than that of process 0.")
            self._stack.enter_context(planned_arithmetic(self.device, recipe.tf32))
            self._stack.enter_context(forked_random_state(self.device))
            self._stack.enter_context(kept_within(self.device, self._free_memory))
        if parallelism.is_sharded:
            map_large_blocks(self.device)
            home = torch.device("cpu") if parallelism.in_host else where
            self.parts = Parts(source.meta_model(), self.seat.rank, self.seat.size, home)
        self.model = read_model(
            source, replace(storage, device=where), may_upcast, recipe.kernels == "reference", self.parts
        )

    def connect(self, leader_address: str) -> None:
        dismiss_child()
        address = leader_address if is_loopback(self._address) else self._address
        self.group = Group(self.seat, self.device, address)
        self._stack.callback(self.group.close)
        self.group.check()

    def lend(self, names: Sequence[str]) -> list[Tensor] | None:
        """Only the leader gets the weights."""
        weights = [self._from_keeper(name) for name in names]
        return None if self.seat.rank else weights

    def adapt(self, setup: Setup) -> Plan:
        """A follower makes its model like the leader's, but for the values of what trains, and tries its kernels."""
        if self.seat.rank:
            if setup.is_upcast:
                upcast(self.model)
            attach(self.model, setup.lora, self.recipe.dropout)
            if setup.network.packing == "flat":
                use_fused_blocks(self.model.get_decoder())
        self._setup = replace(setup, network=replace(setup.network, model=self.model))
        plan = describe_compute(self.recipe, self._setup.network, self.device, self._precision)
        dismiss_child()
        return plan

    def start(self, away: Callable[[str], Tensor] | None = None, kind: type[Worker] = Worker) -> int:
        """Take the leader's values, and shard. Returns the bytes of the frozen weights that this process then has.

        For the leader, `away` reads the weights that train and are not on its model.
        """
        setup, network = self._setup, self._setup.network
        waiting = dict.fromkeys(attached_lora(self.model).trained_tensors())
        if self.parts is None:
            self._take_from_leader(waiting, None)
        else:
            network = self._shard(network, self.parts, waiting, away)
        return_freed_memory()
        workspace = Workspace(network, replace(setup.planner, device=self.device), setup.memory)
        self.worker = kind(workspace, self.recipe, self.group, self.check)
        frozen: list[Any] = [x for x in (*self.model.parameters(), *self.model.buffers()) if not x.requires_grad]
        return sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in frozen)

    def on_worker(self, method: Callable[..., Any], *args: Any) -> tuple[Any, int]:
        """Also this process's peak."""
        return method(self.worker, *args), peak_bytes(self.device)

    def upcast(self) -> bool:
        if widened := upcast(self.model):
            self.worker.workspace.shrink()
        return widened

    def digest(self) -> int:
        digest = xxhash.xxh3_64()
        for parameter in self.worker.replicated.values():
            digest.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.intdigest()

    def match_leader(self) -> None:
        for parameter in self.worker.replicated.values():
            for tensor in (parameter, *(x for _, x in sorted(self.worker.optimizer.state.get(parameter, {}).items()))):
                self.group.copied_from(0, tensor)

    def keep_best(self, pieces: Mapping[str, Tensor] | None = None) -> None:
        """Its pieces of the sharded weights, as they are now or as given."""
        now = ((name, self.worker.parameters[name].detach().to("cpu", copy=True)) for name in self.worker.sharded)
        self._best.update(now if pieces is None else pieces)

    def piece(self, name: str, kind: str) -> Tensor:
        """Of a sharded weight: "weight", "best", or one of its moments."""
        parameter = self.worker.parameters[name]
        own = {"weight": parameter, "best": self._best.get(name), **self.worker.optimizer.state.get(parameter, {})}
        return own[kind].detach().to("cpu", copy=True)

    def _from_keeper(self, name: str) -> Tensor:
        assert self.parts is not None
        where, stand_in = self.device.torch_device, self.model.get_parameter(name)
        kept = self.parts.kept.get(name)
        weight = torch.empty(stand_in.shape, dtype=stand_in.dtype, device=where) if kept is None else kept.to(where)
        return self.group.copied_from(self.parts.keepers[name], weight)

    def _take_from_leader(self, names: Iterable[str], away: Callable[[str], Tensor] | None) -> None:
        for name in names:
            if not (parameter := self.model.get_parameter(name)).requires_grad:
                make_master(self.model, name, parameter if away is None else away(name))
            self.group.copied_from(0, parameter)

    def _shard(
        self, network: Network, parts: Parts, trained: Collection[str], away: Callable[[str], Tensor] | None
    ) -> Network:
        # FSDP takes a second to import.
        from anytune.distributed.sharding import Sharder

        rule = partial(can_shard, lora=self._setup.lora, optimizer=self.recipe.optimizer, processes=self.seat.size)
        sharder = Sharder(network, self.group, self.parallelism.in_host, rule)
        self._take_from_leader([name for name in trained if name not in parts.keepers], None)
        for layer, names in parts.layers.items():
            for name in names:
                if name in trained:
                    self._take_from_leader([name], away)
                else:
                    self.model.get_parameter(name).data = self._from_keeper(name)
                parts.kept.pop(name, None)
            sharder.shard_layer(layer, names)
            return_freed_memory()
        return sharder.finish()
