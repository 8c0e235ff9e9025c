"""Hands a model that was loaded in parts to FSDP2, a layer at a time.

Only large weights are sharded: the layers', the embedding and the head. Adapters, norms and biases are replicated.
"""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from anytune.distributed.data_parallel import take_from_owner, take_from_rank_0
from anytune.distributed.world import ConnectedWorld
from anytune.hardware.memory import return_freed_memory
from anytune.models.network import Network
from anytune.models.parts import Parts
from anytune.models.vocabulary import embedding_and_head
from anytune.nn.linear import HoldsScales, StackScales
from anytune.planner.parallelism import can_shard
from anytune.planner.sizing import Sizing


class _Root(nn.Module):
    """FSDP's outermost module. Its forward includes the fused loss, which reads the head's weight."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


@dataclass(frozen=True)
class ShardedNetwork(Network):
    root: Any

    @property
    def is_sharded(self) -> bool:
        return True

    def run_pass(self, work: Callable[[], Tensor]) -> Tensor:
        with warnings.catch_warnings():
            # FSDP fears that a layer's output may be changed in place, which no decoder does.
            warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
            loss = self.root(work)
        if not loss.requires_grad:
            self.root.reshard()
        return loss


def shard(
    world: ConnectedWorld,
    network: Network,
    sizing: Sizing,
    parts: Parts,
    trained: Collection[str],
    read_weight: Callable[[str], Tensor] | None,
) -> ShardedNetwork:
    """Each layer is whole on all ranks only while it is sharded. On rank 0, `read_weight` reads the `trained` ones."""
    model, sharder = network.model, _Sharder(world, network, sizing)
    for name in trained:
        if name not in parts.owners:
            take_from_rank_0(world, model, name)
    for layer, names in parts.layers.items():
        for name in names:
            if name in trained:
                take_from_rank_0(world, model, name, read_weight)
            else:
                model.get_parameter(name).data = take_from_owner(world, model, parts, name)
            parts.owned.pop(name, None)
        sharder.shard_layer(layer, names)
        return_freed_memory()
    return sharder.finish()


class _Sharder:
    def __init__(self, world: ConnectedWorld, network: Network, sizing: Sizing) -> None:
        self._network, self._model = network, network.model
        self._can_shard = partial(can_shard, lora=sizing.lora, optimizer=sizing.optimizer, processes=world.size)
        self._mesh = DeviceMesh.from_group(world.device_group, world.device.type)
        self._offload = OffloadPolicy()
        if sizing.parallelism.in_host:
            self._offload = CPUOffloadPolicy(pin_memory=world.device.type != "cpu")

    def shard_layer(self, path: str, names: Iterable[str]) -> None:
        """The named weights must be whole on the layer."""
        layer, weights = self._model.get_submodule(path), self._weights(names)
        for module in list(layer.modules()):
            if isinstance(module, HoldsScales) and (isinstance(module, StackScales) or module.weight in weights):
                # FSDP leaves buffers whole.
                module.scales = nn.Parameter(module.scales, requires_grad=False)
                weights.add(module.scales)
        self._shard(layer, weights, is_kept=False)

    def finish(self) -> ShardedNetwork:
        names = [f"{name}.weight" for name in embedding_and_head(self._model)]
        # FSDP gives it further methods.
        embedding: Any = self._model.get_input_embeddings()
        head = self._model.get_output_embeddings()
        # A model's own code may read the embedding's weight anywhere.
        if embedding.weight is not head.weight and self._network.packing == "flat":
            self._shard(embedding, self._weights([names.pop(0)]), is_kept=False)
            embedding.set_unshard_in_backward(embedding.weight.requires_grad)
        elif embedding.weight is head.weight:
            names.pop()
        self._shard(root := _Root(self._model), self._weights(names), is_kept=True)
        return ShardedNetwork(**vars(self._network), root=root)

    def _weights(self, names: Iterable[str]) -> set[nn.Parameter]:
        return {x for name in names if self._can_shard(name, (x := self._model.get_parameter(name)).shape)}

    def _shard(self, module: Any, weights: Collection[nn.Parameter], is_kept: bool) -> None:
        others = {parameter for parameter in module.parameters() if parameter not in weights}
        fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=not is_kept,
            offload_policy=self._offload,
            ignored_params=others,
        )
        # Gradients are those of sums. Any other way to leave out the division needs an op that gloo lacks.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
