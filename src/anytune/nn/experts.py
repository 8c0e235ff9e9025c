"""Our experts: transformers' stacked weights, dense or quantised, each with an optional adapter.

Experts and routers hold their matrices as bare parameters, not as linear layers, so adapters go on those parameters.
"""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from anytune.internals import expert_gate, has_default_expert_gate, own_children
from anytune.nn.compute import AdapterSwitch, Compute, trainable_copy
from anytune.nn.instances import by_name, has_hooks, must_be_called, parameter_names
from anytune.nn.linear import StackScales
from anytune.notices import notify_once
from anytune.ops.activations import ActivationKernel, ClampedKernel, GatedKernel, clamped_forward, gated_forward
from anytune.ops.adapters import Adapter
from anytune.ops.experts import ExpertProjection, Experts, mix
from anytune.ops.grouped import Stack


class LoraMatrices(nn.Module):
    """Holds an A, or a B, for each adapted parameter of its parent, under the parameter's name."""

    def forward(self, name: str) -> Tensor:
        """A copy, since a sharder that holds this module apart frees the matrix again after the call."""
        return getattr(self, name).clone()


class AdaptableParameters(AdapterSwitch, nn.Module):
    """Runs a module's own code on each parameter plus its adapter's product, which suits small ones such as routers."""

    lora_A: LoraMatrices
    lora_B: LoraMatrices
    # By the parameter's name, its adapter's scale and alpha.
    lora_settings: dict[str, tuple[float, float]]
    lora_rslora: bool

    @property
    def is_adapted(self) -> bool:
        return "lora_A" in own_children(self)

    @property
    def adapted_parameters(self) -> list[str]:
        return list(self.lora_settings) if self.is_adapted else []

    def adapt(self, name: str, adapter: Adapter, alpha: float, device: torch.device) -> None:
        """Train fp32 copies of the adapter's matrices on the parameter `name`."""
        if not self.is_adapted:
            self.lora_A, self.lora_B, self.lora_settings = LoraMatrices(), LoraMatrices(), {}
        for holder, value in ((self.lora_A, adapter.a), (self.lora_B, adapter.b)):
            setattr(holder, name, trainable_copy(value, device, getattr(holder, name, None)))
        self.lora_settings[name] = adapter.scale, alpha

    def remove_adapter(self, name: str) -> None:
        for holder in (self.lora_A, self.lora_B):
            delattr(holder, name)
        del self.lora_settings[name]
        if not self.lora_settings:
            del self.lora_A, self.lora_B

    def adapter(self, name: str) -> Adapter:
        return Adapter(getattr(self.lora_A, name), getattr(self.lora_B, name), self.lora_settings[name][0])

    def adapters_of_call(self) -> dict[str, Adapter]:
        """By parameter name, the adapters that a forward pass should apply."""

        def read(holder: LoraMatrices, name: str) -> Tensor:
            return holder(name) if must_be_called(holder) else getattr(holder, name)

        return {
            name: Adapter(read(self.lora_A, name), read(self.lora_B, name), self.lora_settings[name][0])
            for name in self.adapted_parameters
            if self.is_adapter_on
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.own_forward({}, self.adapters_of_call(), *args, **kwargs)

    def own_forward(self, bases: dict[str, Tensor], adapters: dict[str, Adapter], /, *args: Any, **kwargs: Any) -> Any:
        """The module's original forward, with `bases` in place of the parameters so named, and `adapters` added."""
        values = dict(bases)
        for name, adapter in adapters.items():
            base = bases[name] if name in bases else getattr(self, name)
            change = adapter.scale * (adapter.b @ adapter.a)
            values[name] = (base + (change.mT if is_stored_transposed(self, change.ndim) else change)).to(base.dtype)
        changed = copy.copy(self) if values else self
        vars(changed).update(values)
        return super(AdaptableParameters, changed).forward(*args, **kwargs)


def as_stacks(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """A and B for `count` experts, from PEFT's flat matrices, in which A lies expert by expert and B rank by rank."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()


def is_stored_transposed(module: nn.Module, ndim: int) -> bool:
    """Whether the module's parameters with `ndim` dimensions are stored as [..., in, out]."""
    return ndim == 3 and getattr(module, "is_transposed", False) is True


def stack_names(module: nn.Module) -> tuple[str, str]:
    """The parameter names of the experts' up and down projections."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def own_activation(module: nn.Module) -> Callable[[Tensor], Tensor]:
    return expert_gate(module) if module.has_gate else cast(nn.Module, module.act_fn)


def experts_of(
    module: nn.Module, stacks: list[Stack], adapters: dict[str, Adapter], activation: Callable[[Tensor], Tensor]
) -> Experts:
    up, down = (
        ExpertProjection(stack, getattr(module, f"{name}_bias") if module.has_bias else None, adapters.get(name))
        for name, stack in zip(stack_names(module), stacks, strict=True)
    )
    return Experts(up, down, activation)


def gated_kernel_for(module: nn.Module) -> ActivationKernel | None:
    """The kernel that computes these experts' activation, if there is one."""
    if not module.has_gate or any(map(has_hooks, module.children())):
        return None
    # The test values reach far enough to meet any clamp, in every order of signs.
    values = torch.linspace(-9, 9, 25, dtype=torch.float32, device="cpu").sinh()
    pairs = torch.cartesian_prod(values, values).view(25, 50)
    alpha, limit = getattr(module, "alpha", None), getattr(module, "limit", None)
    candidates: dict[ActivationKernel, Tensor] = {}
    if has_default_expert_gate(module):
        candidates = {GatedKernel(gelu): gated_forward.plain(pairs, gelu) for gelu in (False, True)}
    elif isinstance(alpha, int | float) and isinstance(limit, int | float):
        settings = float(alpha), float(limit)
        candidates = {ClampedKernel(*settings): clamped_forward.plain(pairs, *settings)}
    for kernel, expected in candidates.items():
        if torch.allclose(expert_gate(module)(pairs.clone()), expected, atol=1e-5):
            return kernel
    return None


class FastExperts(AdaptableParameters):
    """A mixin that runs a block of experts on our ops, once `models/experts.py` has recognised the block."""

    compute = Compute()
    gated_kernel: ActivationKernel | None = None
    num_experts: int
    is_transposed: bool

    def hold(self, name: str, stack: Stack) -> None:
        """Put a quantised stack in a parameter's place. The packed bytes keep the parameter's name."""
        assert not isinstance(stack.stored, Tensor)
        setattr(self, name, nn.Parameter(stack.stored.packed, requires_grad=False))
        self.add_module(f"{name}_packing", StackScales(stack.stored, stack.is_transposed))

    def stack(self, name: str) -> Stack:
        if (scales := own_children(self).get(f"{name}_packing")) is None:
            return Stack(getattr(self, name), self.num_experts, self.is_transposed, self.compute.int16)
        return Stack(scales.around(getattr(self, name)), self.num_experts, scales.is_transposed, self.compute.int16)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.forward_with(self.adapters_of_call(), *args, **kwargs)

    def forward_with(self, adapters: dict[str, Adapter], /, *args: Any, **kwargs: Any) -> Tensor:
        given = by_name(self, args, kwargs)
        x, chosen, weights = (given[name] for name in parameter_names(self))
        stacks = [self.stack(name) for name in stack_names(self)]
        experts = experts_of(self, stacks, adapters, self.gated_kernel or own_activation(self))
        if self.compute.reference or self._base_needs_gradients(experts):
            return self.own_forward(self._decoded(x.dtype), adapters, *args, **kwargs)
        stored = stacks[0].stored.dtype if isinstance(stacks[0].stored, Tensor) else torch.float32
        dtype, k = self.compute.dtype(stored, x.device), chosen.shape[-1]
        return mix(x.flatten(0, -2), chosen.reshape(-1, k), weights.reshape(-1, k), experts, dtype).view(x.shape)

    def _base_needs_gradients(self, experts: Experts) -> bool:
        tensors = [x for projection in (experts.up, experts.down) for x in (projection.weight.stored, projection.bias)]
        trains = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
        if trains and self.training:
            notify_once("the experts run their own code, since their own weights or biases need gradients.")
        return trains

    def _decoded(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Dense copies in `dtype` of the frozen stacks that the module's own code cannot read as they are stored."""
        found = {}
        for name in stack_names(self):
            stack = self.stack(name)
            if stack.bytes_to_decode(dtype) and not getattr(self, name).requires_grad:
                whole = stack.whole(dtype, self.compute.reference)
                found[name] = whole if self.is_transposed else whole.mT
        return found
