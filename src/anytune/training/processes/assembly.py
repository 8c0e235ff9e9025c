"""Takes a team from its devices to a model that is ready in every process."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.hardware.precision import Precision, dtype_name
from anytune.models.adapters.lora import ROWS_PARAMETER, Lora
from anytune.models.experts import expert_stacks, is_experts
from anytune.models.linears import compute_of
from anytune.models.loading.load import probe_model
from anytune.models.loading.source import ModelSource
from anytune.models.loading.storage import Storage
from anytune.models.network import Network
from anytune.models.parts import borrowing
from anytune.notices import notify
from anytune.planner.parallelism import Parallelism
from anytune.planner.search import MemoryPlan, Planner
from anytune.recipe.schema import Recipe
from anytune.training.processes.leader import Leader
from anytune.training.processes.links import is_loopback
from anytune.training.processes.member import Member, Offer, Setup
from anytune.training.processes.team import Team


def common_offer(team: Team, recipe: Recipe) -> Offer:
    """The leader's device, a precision that all have, and the least room."""
    team.meet()
    machines = [team.meeting.machines[rank] for rank in range(team.size)]
    names, cores = Counter(name for name, _ in machines), Counter(machines)
    # Rows may be large, and are sent a step at a time.
    recipe = recipe.model_copy(update={"data": None, "eval_data": None})
    offers: list[Offer] = team.each_with(Member.offer, [(recipe, names[x[0]], cores[x]) for x in machines])
    own = offers[0]
    if others := [rank for rank, offer in enumerate(offers) if offer.device.vendor != own.device.vendor]:
        raise InputError(
            f"Process 0 has {own.device}, and process {others[0]} has {offers[others[0]].device}. They cannot train "
            "together. Give every process a device of one make, or pass --device cpu."
        )
    free_memory = min(
        (offer.free_memory for offer in offers),
        key=lambda free_memory: free_memory.usable_bytes - free_memory.taken_bytes,
    )
    free_memory = replace(free_memory, host_bytes=min(offer.free_memory.host_bytes for offer in offers))
    precision = own.precision
    if len(dtypes := {offer.precision.compute for offer in offers}) > 1:
        dtype = torch.float32 if torch.float32 in dtypes else torch.float16
        precision = Precision(dtype, f"all the devices have {dtype_name(dtype)}", may_upcast=dtype == torch.float16)
    return Offer(own.device, precision, free_memory)


@contextmanager
def loaded(
    team: Team,
    source: ModelSource,
    storage: Storage,
    may_upcast: bool,
    parallelism: Parallelism,
    fingerprint: str | None,
) -> Iterator[Any]:
    """The leader's model, which it can try out as if it were alone."""
    # Sharded experts that run their own code could not change their dtype.
    stacks = {name for name, weight in source.meta_model().named_parameters() if is_experts(weight)}
    may_upcast = may_upcast and not (parallelism.is_sharded and stacks - expert_stacks(source.meta_model()).keys())
    team.each(Member.load, storage, may_upcast, parallelism, fingerprint)
    addresses = [link.own_address for link in team.meeting.links.values()]
    team.each(Member.connect, next((x for x in addresses if not is_loopback(x)), addresses[0]))
    model, parts = team.member.model, team.member.parts
    with borrowing(model, parts.layers, lambda names: team.each(Member.lend, names)[0]) if parts else nullcontext():
        probe_model(source, model, storage)
        yield model
    # A trial takes any error for its own failure.
    team.check()


def assemble(
    team: Team, network: Network, start: Lora, planner: Planner, memory: MemoryPlan, away: Callable[[str], Tensor]
) -> Leader:
    """`away` reads the weights that train and are not on the leader's model."""
    compute = compute_of(network.model)
    is_upcast = compute.may_upcast and compute.precision == torch.float32
    setup = Setup(_without_values(start), replace(network, model=None), is_upcast, planner, memory)
    own, *others = team.each(Member.adapt, setup)
    for rank, plan in enumerate(others, start=1):
        for topic in ("attention", "kernels"):
            if (theirs := plan[topic]) != own[topic]:
                notify(
                    f"process {rank} has other {topic}: {theirs.value}{f' [{theirs.reason}]' * bool(theirs.reason)}."
                )
    weight_bytes = team.each_with(Member.start, [(away, Leader), *[()] * (team.size - 1)])
    leader = team.member.worker
    assert isinstance(leader, Leader)
    leader.lead(team, weight_bytes)
    return leader


def _without_values(lora: Lora) -> Lora:
    def blank(name: str, tensor: Tensor) -> Tensor:
        if name in lora.whole.values:
            return torch.empty(tensor.shape, device="meta")
        # The frozen rows of added tokens are filled from these.
        return tensor if name.endswith(ROWS_PARAMETER) else torch.zeros(()).expand(tensor.shape)

    return lora.holding({name: blank(name, tensor) for name, tensor in lora.trained_tensors().items()})
