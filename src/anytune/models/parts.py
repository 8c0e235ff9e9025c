"""A model that no rank holds whole, from its loading until it is sharded.

Each large weight of its layers has one owner rank. On the model there is only a stand-in, which takes no memory, and a
rank that must run a layer meanwhile borrows the weights.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anytune.model_types import CausalLM
from anytune.models.experts import is_expert_stack
from anytune.models.linears import decoder_linears
from anytune.ops.grouped import Quantized, Stack

_Stored = TypeVar("_Stored", bound=Tensor | Quantized | Stack)


def layer_weights(meta_model: CausalLM) -> dict[str, list[str]]:
    """For each decoder layer, the names of its large weights that no other module shares."""
    uses = Counter(parameter for _, parameter in meta_model.named_parameters(remove_duplicate=False))
    linears, inside = {x.weight for x in decoder_linears(meta_model).values()}, set(meta_model.get_decoder().modules())
    found: dict[str, list[str]] = {}
    for path, stack in meta_model.named_modules():
        if isinstance(stack, nn.ModuleList) and stack in inside and not any(path.startswith(f"{x}.") for x in found):
            for index, layer in stack.named_children():
                own = layer.named_parameters(f"{path}.{index}")
                found[f"{path}.{index}"] = [
                    name for name, x in own if (x in linears or is_expert_stack(x)) and uses[x] == 1
                ]
    return {layer: names for layer, names in found.items() if names}


def stand_in(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor of the same shape that takes no memory. Code that forgets to borrow the real one gets NaN."""
    value = math.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device=device).expand(tensor.shape)


class Parts:
    def __init__(self, meta_model: CausalLM, rank: int, size: int, home: torch.device) -> None:
        """Assigns each large weight an owner rank. The weights that this rank owns wait on `home`."""
        self.layers, self._rank, self._home = layer_weights(meta_model), rank, home
        self.owners: dict[str, int] = {}
        self.owned: dict[str, Tensor] = {}
        loads = [0] * size
        for name in (name for names in self.layers.values() for name in names):
            self.owners[name] = owner = loads.index(min(loads))
            loads[owner] += meta_model.get_parameter(name).numel()

    def set_aside(self, name: str, stored: _Stored) -> _Stored:
        """Keep a weight if this rank owns it, and return what goes on the model in its place."""
        if name not in self.owners:
            return stored
        weight: Any = stored
        if isinstance(weight, Stack):
            return replace(weight, stored=self.set_aside(name, weight.stored))  # type: ignore[return-value]
        if not isinstance(weight, Tensor):
            return replace(weight, packed=self.set_aside(name, weight.packed))
        if self.owners[name] == self._rank:
            self.owned[name] = weight.to(self._home).contiguous()
        return stand_in(weight, weight.device)  # type: ignore[return-value]


def weights_present(module: nn.Module) -> AbstractContextManager[None]:
    """For code that reads a module's weights outside the forward pass of its layer."""
    return vars(module).get("borrowing", nullcontext)()


def _by_module(names: Collection[str]) -> dict[str, Collection[str]]:
    owners = {name: name.rpartition(".")[0] for name in names}
    return {owner: [name for name in names if owners[name] == owner] for owner in owners.values()}


@contextmanager
def borrowing(
    model: CausalLM, layers: Mapping[str, Collection[str]], fetch: Callable[[Sequence[str]], Sequence[Tensor]]
) -> Iterator[None]:
    """Lets the model run forward inside the block, by fetching one layer's weights at a time."""
    present: set[str] = set()

    @contextmanager
    def borrowed(names: Collection[str]) -> Iterator[None]:
        absent = {name: model.get_parameter(name) for name in names if name not in present}
        for parameter, weight in zip(absent.values(), fetch(list(absent)) if absent else (), strict=True):
            parameter.data = weight
        present.update(absent)
        try:
            yield
        finally:
            present.difference_update(absent)
            for parameter in absent.values():
                parameter.data = stand_in(parameter, parameter.device)

    with ExitStack() as stack, ExitStack() as running:
        for path, names in layers.items():
            for owner, own in (_by_module(names) | {path: names}).items():
                vars(module := model.get_submodule(owner))["borrowing"] = functools.partial(borrowed, own)
                stack.callback(vars(module).pop, "borrowing")
            layer = model.get_submodule(path)
            stack.enter_context(layer.register_forward_pre_hook(lambda x, _: running.enter_context(weights_present(x))))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close(), always_call=True))
        yield
