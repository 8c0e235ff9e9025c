"""Finds the experts and routers of a model or meta model, and switches the experts to anytune's op.

transformers gives most families' experts one form, which a few flags describe. The op replaces the `forward` of such a
module once the two have agreed on a small copy of the module.
"""

import copy
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

from anytune.hardware.self_tests import Samples, agree, attempt
from anytune.internals import is_expert_parallel, own_children
from anytune.model_types import CausalLM
from anytune.nn.compute import Compute, autocast_to
from anytune.nn.experts import FastExperts, experts_of, gated_kernel_for, own_activation, stack_names
from anytune.nn.instances import extend, parameter_names
from anytune.nn.sharders import own_class
from anytune.ops.experts import mix_reference
from anytune.ops.grouped import Stack

_FLAGS = ("has_gate", "has_bias", "is_transposed", "num_experts")
_ROUTERS = ("gate", "router")
# By a module's class and its numeric settings; "" if the self-test passed.
_self_test_failures: dict[tuple[Any, ...], str] = {}


def is_expert_stack(weight: Tensor) -> bool:
    """Whether a weight is a stack of experts' matrices. A convolution's weight is 3-D too, with one short side."""
    return weight.ndim == 3 and min(weight.shape[1:]) > 8


def holds_experts(module: nn.Module) -> bool:
    """Whether the module holds experts' weights, whether or not anytune's op can run them."""
    if isinstance(module, FastExperts) or all(flag in vars(module) for flag in _FLAGS):
        return True
    return "Expert" in type(module).__name__ and any(map(is_expert_stack, module.parameters(recurse=False)))


def _expert_blocks(model: CausalLM) -> dict[str, nn.Module]:
    inside = set(model.get_decoder().modules())
    return {name: module for name, module in model.named_modules() if module in inside and holds_experts(module)}


def find_experts(model: CausalLM) -> dict[str, Any]:
    """By name, the text decoder's blocks of experts that anytune's op can run."""
    return {name: module for name, module in _expert_blocks(model).items() if not _why_unsupported(module)}


def unsupported_experts(model: CausalLM) -> dict[str, str]:
    """By name, the blocks of experts that run their own code, unquantised, each with the reason."""
    return {name: reason for name, module in _expert_blocks(model).items() if (reason := _why_unsupported(module))}


def expert_stacks(model: CausalLM) -> dict[str, Any]:
    """By name, each stacked weight of `find_experts`, with the module that owns it."""
    return {f"{path}.{name}": module for path, module in find_experts(model).items() for name in stack_names(module)}


def routers(root: nn.Module) -> set[nn.Module]:
    """The routers under `root`, and all their submodules."""
    blocks = [block for block in root.modules() if "experts" in own_children(block)]
    found = [child for block in blocks for name, child in block.named_children() if name in _ROUTERS]
    return {module for router in found for module in router.modules()}


def adopt_experts(model: CausalLM, compute: Compute) -> None:
    for module in find_experts(model).values():
        extend(module, FastExperts)
        module.compute, module.gated_kernel = compute, gated_kernel_for(module)


def _why_unsupported(module: Any) -> str:
    if isinstance(module, FastExperts):
        return ""
    if not all(flag in vars(module) for flag in _FLAGS) or len(parameter_names(module)) != 3:
        return "they do not have transformers' usual form"
    if is_expert_parallel(module):
        return "they are split between processes"
    stacks = stack_names(module)
    known = {*stacks, *(f"{name}_bias" for name in stacks if module.has_bias)}
    weights = dict(module.named_parameters())
    if weights.keys() != known or getattr(module, "has_post_expert_norm", False):
        return "they are more than two projections and an activation"
    if any(weights[name].ndim != 3 or len(weights[name]) != module.num_experts for name in stacks):
        return "their weights are not stacks of matrices"
    if any(not x.is_floating_point() or x.element_size() < 2 for x in weights.values()):
        return "another package has quantised them"
    settings = [(name, x) for name, x in vars(module).items() if isinstance(x, (int, float)) and name != "training"]
    key = (own_class(module), *map(type, module.children()), *settings)
    if key not in _self_test_failures:
        _self_test_failures[key] = attempt(_matches_own_forward, module).failure
    failure = _self_test_failures[key]
    return f"anytune's op is off for them: {failure}" if failure else ""


@torch.no_grad()
def _matches_own_forward(module: Any) -> bool:
    """Compare the op with the module's `forward` on a small copy with random weights.

    The inputs are large enough to meet any clamp, and the routing weights of a token do not sum to one.
    """
    cpu, small = torch.device("cpu"), copy.copy(module)
    make, hidden, inner, count = Samples(cpu, torch.float32), 12, 10, module.num_experts
    state = vars(small)
    state.update({name: hidden for name in state if re.fullmatch("hidden_(size|dim)", name)})
    state.update({name: inner for name in state if re.fullmatch("(moe_)?intermediate_(size|dim)", name)})
    shapes = (2 * inner if module.has_gate else inner, hidden), (hidden, inner)
    for name, shape in zip(stack_names(module), shapes, strict=True):
        state[name] = make.normal(count, *(shape[::-1] if module.is_transposed else shape))
        state[f"{name}_bias"] = make.normal(count, shape[0]) if module.has_bias else None
    chosen = make.normal(7, count).topk(min(2, count)).indices
    call = 3 * make.normal(7, hidden), chosen, make.normal(*chosen.shape)
    stacks = [Stack(state[name], count, module.is_transposed) for name in stack_names(module)]
    with cpu, autocast_to(cpu, None):
        expected = inspect.unwrap(own_class(module).forward)(small, *call)
        found = mix_reference(*call, experts_of(small, stacks, {}, own_activation(small)))
    return agree([found], [expected], torch.float32)
