"""Data parallelism: each rank computes a share of a step's units, and the gradients are summed.

There is no DDP wrapper, since a step with a shared prefix nests several backward passes.
"""

import base64
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from anytune.data.examples import Example, Unit
from anytune.distributed.world import ConnectedWorld, World
from anytune.hardware.device import send
from anytune.images.files import EncodedImage
from anytune.images.spans import by_digest
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import make_master
from anytune.models.loading.stored import Blockwise, split
from anytune.models.parts import Parts
from anytune.nn.sharders import is_dtensor
from anytune.notices import notify
from anytune.planner.parallelism import rows_by_process


def scatter_units(world: World, shares: Sequence[Sequence[Unit]]) -> Sequence[Unit]:
    """This rank's own among rank 0's shares. A worker passes none."""
    if world.is_rank_0:
        rows = ([[row.to_json() for row in unit] for unit in share] for share in shares[1:])
        images = (images_to_json(row for unit in share for row in unit) for share in shares[1:])
        world.scatter([None, *map(list, zip(rows, images, strict=True))])
        return shares[0]
    units, sent = world.scatter(())
    found = images_from_json(sent)
    return [tuple(Example.from_json(row, found) for row in unit) for unit in units]


def images_to_json(rows: Iterable[Any]) -> list[str]:
    """The files of the `images` of some rows or requests, each once. A worker may be on another machine."""
    images = by_digest(span for row in rows for span in row.images)
    return [base64.b64encode(image.read()).decode("ascii") for image in images.values()]


def images_from_json(files: Iterable[str]) -> dict[str, EncodedImage]:
    return {image.digest: image for image in (EncodedImage.of(base64.b64decode(file)) for file in files)}


def take_from_rank_0(
    world: ConnectedWorld, model: CausalLM, name: str, read: Callable[[str], Tensor] | None = None
) -> None:
    """Give a trained weight rank 0's values. On rank 0, `read` reads one that is not on the model yet."""
    if not (parameter := model.get_parameter(name)).requires_grad:
        make_master(model, name, parameter if read is None else read(name))
    world.broadcast_(parameter)


def take_from_owner(world: ConnectedWorld, model: CausalLM, parts: Parts, name: str) -> Tensor:
    """A frozen weight of a model that is loaded in parts, from the one rank that has it."""
    stand_in, own = model.get_parameter(name), parts.owned.get(name)
    weight = torch.empty(stand_in.shape, dtype=stand_in.dtype, device=world.device) if own is None else own
    return world.broadcast_(weight.to(world.device), parts.owners[name])


class TrainedWeights:
    """The weights that train, as this rank holds them: each is either replicated in all ranks, or sharded by rows."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world = world
        trained: dict[str, Any] = {name: x for name, x in model.named_parameters() if x.requires_grad}
        # FSDP's distributed tensors, by name.
        self.sharded = {name: x for name, x in trained.items() if is_dtensor(x)}
        self.replicated = {name: x for name, x in trained.items() if name not in self.sharded}
        # What the optimiser sees: this rank's shard of a weight is a plain parameter.
        self.local: dict[str, nn.Parameter] = trained | {
            name: nn.Parameter(x.to_local().detach()) for name, x in self.sharded.items()
        }

    def take_shard_gradients(self) -> None:
        """After backward, in which FSDP has summed them over the ranks already."""
        for name, weight in self.sharded.items():
            if weight.grad is not None:
                self.local[name].grad, weight.grad = weight.grad.to_local(), None

    def sum_gradients(self, totals: Sequence[Tensor]) -> Tensor:
        """Queue the sums over all ranks of the replicated gradients and of `totals`, in place.

        Returns the number of ranks in which a gradient reached each replicated weight, for `drop_unreached`.
        """
        weights = self.replicated.values()
        reached = send(torch.tensor([float(x.grad is not None) for x in weights], device="cpu"), totals[0].device)
        for weight in weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self._connected.sum_([*totals, reached, *(weight.grad for weight in weights)])
        return reached

    def drop_unreached(self, reached: Tensor) -> None:
        """As in one process, the optimiser passes over a weight that no row has reached."""
        for weight, ranks in zip(self.replicated.values(), reached.tolist(), strict=True):
            if not ranks:
                weight.grad = None

    def grad_norm(self, device: torch.device) -> Tensor:
        def norm(names: Mapping[str, Any]) -> Tensor:
            grads = [grad for name in names if (grad := self.local[name].grad) is not None]
            return torch.nn.utils.get_total_norm(grads).to(device)

        if not self.sharded:
            return norm(self.replicated)
        self._connected.sum_([shards := norm(self.sharded).square()])
        return (norm(self.replicated).square() + shards).sqrt()

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        """This rank's rows of a weight, or of one of the optimiser's moments for it."""
        if name not in self.sharded or not whole.ndim:
            return whole
        rows = len(self.sharded[name])
        lengths = [len(whole) * own // rows for own in rows_by_process(rows, self._world.size)]
        return whole.split(lengths)[self._world.rank]

    def whole(self, name: str, kind: str, own: Tensor) -> Tensor | Blockwise:
        """The tensor of which `own` is rank 0's part. Reading it requests `(name, kind)` from the other ranks."""
        if name not in self.sharded or not own.ndim:
            return own
        shape = torch.Size((len(own) * len(self.sharded[name]) // len(self.local[name]), *own.shape[1:]))
        return Blockwise(shape, own.dtype, lambda: split(self._connected.request(name, kind)))

    def match_rank_0(self, optimizer: torch.optim.Optimizer) -> None:
        """Give every rank the replicated weights and moments of rank 0, if any has drifted from them."""
        if self._world.size == 1:
            return
        digest = xxhash.xxh3_64()
        for weight in self.replicated.values():
            digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        digests = self._world.all_gather(digest.hexdigest())
        if not (drifted := [str(rank) for rank, other in enumerate(digests) if other != digests[0]]):
            return
        notify(
            f"the weights of rank {', '.join(drifted)} had drifted from those of rank 0, as rounding on devices of "
            "different kinds can make them. All ranks take the weights of rank 0, which are the ones that are saved."
        )
        with self._world.communicating():
            for weight in self.replicated.values():
                moments = optimizer.state.get(weight, {})
                for tensor in (weight, *(moments[kind] for kind in sorted(moments))):
                    self._connected.broadcast_(tensor)

    @property
    def _connected(self) -> ConnectedWorld:
        assert isinstance(self._world, ConnectedWorld)
        return self._world
