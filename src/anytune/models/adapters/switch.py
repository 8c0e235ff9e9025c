"""Runs a model with the adapter that it started from, or with none: the reference policy of preference training and RL.

No second copy of the base is made. Adapters are switched off where they lie, and only a tensor that has to take another
value is swapped for a copy. Nothing is written in place, so a switch may come between a forward pass and its backward.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.internals import own_parameters
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.stand_ins import is_shard, weights_by_name
from anytune.nn.compute import AdapterSwitch
from anytune.nn.instances import evaluating
from anytune.nn.sharders import is_under_fsdp1, without_wrappers

WhichAdapter = Literal["current", "start", "none"]

_KEY = "adapter_start"


@dataclass(frozen=True)
class _Start:
    """What a model keeps of its adapter's start, in the host's memory. Tensors go by their parameters' names."""

    # The names of all parameters that the adapter trains.
    names: frozenset[str]
    # The modules whose adapter changed nothing at the start, as a new LoRA does. No values are kept for them.
    idle_modules: frozenset[str]
    values: Mapping[str, Tensor]
    # The base's own values of the weights that train in full, such as those of `modules_to_save`.
    base_values: Mapping[str, Tensor]

    def __deepcopy__(self, memo: Any) -> Self:
        return self


_NO_ADAPTER = _Start(frozenset(), frozenset(), {}, {})


def remember_start(model: CausalLM, lora: Lora) -> None:
    """Keep what `using_adapter` needs. Call this just before `lora` is put on the model."""
    earlier: _Start = vars(model).get(_KEY, _NO_ADAPTER)
    values, base_values = lora.trained_tensors(), dict(earlier.base_values)
    idle_modules, idle_tensors = _idle_parts(lora)
    kept = {}
    for name in lora.full.values.keys() - base_values.keys():
        # The parameter is about to get new storage, so on a CPU its old storage is simply kept.
        base_values[name] = _in_host(base := model.get_parameter(name), copy=False)
        if values[name].data_ptr() == base.data_ptr():
            kept[name] = base_values[name]
    kept |= {name: _in_host(values[name], copy=True) for name in values.keys() - kept.keys() - idle_tensors}
    vars(model)[_KEY] = _Start(frozenset(values), idle_modules, kept, base_values)


def _in_host(tensor: Tensor, copy: bool) -> Tensor:
    return tensor.detach() if tensor.is_meta else tensor.detach().to("cpu", copy=copy)


def _idle_parts(lora: Lora) -> tuple[frozenset[str], set[str]]:
    """The names of the modules whose adapters add exactly zero, and the names of those adapters' tensors."""
    owners = {name: name.rpartition(".")[0] if x.is_parameter else name for name, x in lora.modules.items()}
    # A module with several adapted parameters has one switch for all of them.
    active = {owners[name] for name, x in lora.modules.items() if x.magnitude is not None or (x.b.any() and x.a.any())}
    tensors = {tensor for name, x in lora.modules.items() if owners[name] not in active for tensor in x.named(name)}
    return frozenset(owners.values()) - active, tensors


@contextmanager
def using_adapter(model: CausalLM, which: WhichAdapter) -> Iterator[None]:
    """Run the model with its adapter as it is now, as it was at the start, or without it.

    The last two run without dropout and without gradients.
    """
    if which == "current":
        yield
        return
    start: _Start = vars(model).get(_KEY, _NO_ADAPTER)
    values = start.values if which == "start" else _base_values(start)
    _refuse_unknown_weights(model, start, which)
    with ExitStack() as undo, torch.no_grad(), evaluating(model):
        for name, module in model.named_modules():
            if isinstance(module, AdapterSwitch) and (which == "none" or without_wrappers(name) in start.idle_modules):
                undo.callback(setattr, module, "is_adapter_on", module.is_adapter_on)
                module.is_adapter_on = False
        if values:
            _swap_parameters(model, values, which, undo)
        yield


def _base_values(start: _Start) -> dict[str, Tensor]:
    """The fully trained weights as the base had them. Rows that the adapter added to a vocabulary keep their start."""
    values = {}
    for name, base in start.base_values.items():
        first = start.values[name]
        values[name] = base if base.shape == first.shape else torch.cat([base[: len(first)], first[len(base) :]])
    return values


def _refuse_unknown_weights(model: CausalLM, start: _Start, which: WhichAdapter) -> None:
    if getattr(model, "peft_config", None):
        raise InputError(
            f"adapter='{which}' cannot switch PEFT's adapter. Make the call inside PEFT's `model.disable_adapter()`."
        )
    if start.names and is_under_fsdp1(model):
        # FSDP1 has flattened the weights, and their names with them.
        return
    named = {without_wrappers(name): x for name, x in model.named_parameters(remove_duplicate=False)}
    known = {weight for name, weight in named.items() if name in start.names}
    if unknown := [name for name, weight in named.items() if weight.requires_grad and weight not in known]:
        raise InputError(
            f"adapter='{which}' needs the starting value of '{unknown[0]}', which trains but is no part of an adapter "
            "from add_lora or load_adapter. Freeze it, or load a second model as the reference."
        )


def _swap_parameters(model: CausalLM, values: Mapping[str, Tensor], which: WhichAdapter, undo: ExitStack) -> None:
    """Give each module that holds one of the named parameters a new parameter with this value. Tied ones stay tied."""
    weights = weights_by_name(model)
    if is_under_fsdp1(model) or any(is_shard(weights[name]) for name in values):
        raise InputError(
            f"adapter='{which}' needs other values for '{min(values)}', but the model's weights are sharded. Compute "
            "the reference's log-probabilities before training, or load a second model as the reference."
        )
    swaps = {
        weights[name]: nn.Parameter(value.to(weights[name]), weights[name].requires_grad)
        for name, value in values.items()
    }
    for module in model.modules():
        table = own_parameters(module)
        if own := {name: parameter for name, parameter in table.items() if parameter in swaps}:
            undo.callback(table.update, own)
            table.update({name: swaps[parameter] for name, parameter in own.items()})
