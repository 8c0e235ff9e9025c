"""Adapters on the matrices that a module holds as bare parameters, as routers and experts do."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from anytune.nn.instances import must_be_called
from anytune.nn.linear import trainable_copy
from anytune.ops.adapters import Adapter


class LoraMatrices(nn.Module):
    """Holds an A, or a B, for each adapted parameter of its parent, under that one's name."""

    def forward(self, name: str) -> Tensor:
        """A copy, since a sharder that holds this module apart frees the matrix again after the call."""
        return getattr(self, name).clone()


class AdaptableParameters(nn.Module):
    """The module's own code runs on each parameter plus its adapter's product. That suits a small one: a router."""

    lora_A: LoraMatrices
    lora_B: LoraMatrices
    # By the parameter's name, its adapter's scale and alpha.
    lora_settings: dict[str, tuple[float, float]]
    lora_rslora: bool

    @property
    def is_adapted(self) -> bool:
        return "lora_A" in self._modules

    @property
    def adapted_parameters(self) -> list[str]:
        return list(self.lora_settings) if self.is_adapted else []

    def adapt(self, name: str, adapter: Adapter, alpha: float, device: torch.device) -> None:
        """Train fp32 copies of its matrices."""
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
        def read(holder: LoraMatrices, name: str) -> Tensor:
            return holder(name) if must_be_called(holder) else getattr(holder, name)

        return {
            name: Adapter(read(self.lora_A, name), read(self.lora_B, name), self.lora_settings[name][0])
            for name in self.adapted_parameters
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.own_forward({}, self.adapters_of_call(), *args, **kwargs)

    def own_forward(self, bases: dict[str, Tensor], adapters: dict[str, Adapter], /, *args: Any, **kwargs: Any) -> Any:
        """`bases` take the place of the parameters of their names."""
        values = dict(bases)
        for name, adapter in adapters.items():
            base = bases[name] if name in bases else getattr(self, name)
            change = adapter.scale * (adapter.b @ adapter.a)
            values[name] = (base + (change.mT if lies_turned(self, change.ndim) else change)).to(base.dtype)
        changed = copy.copy(self) if values else self
        vars(changed).update(values)
        return super(AdaptableParameters, changed).forward(*args, **kwargs)


def as_stacks(a: Tensor, b: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """From PEFT's flat matrices, in which A lies expert by expert, and B rank by rank."""
    return a.unflatten(0, (count, -1)), b.unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()


def lies_turned(module: nn.Module, ndim: int) -> bool:
    """Whether its parameters with so many dimensions are [..., in, out]."""
    return ndim == 3 and getattr(module, "is_transposed", False) is True
