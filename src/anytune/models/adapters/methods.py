"""Turns the recipe's method (LoRA, DoRA or full) into the tensors that train, and gives them their initial values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError
from anytune.model_types import CausalLM
from anytune.models.adapters.full_weights import FullWeights, biases_of, text_parameters, tower_parameters
from anytune.models.adapters.lora import Lora, LoraWeights, generator_for, lora_shapes, new_lora
from anytune.models.adapters.targets import last_names, resolve_modules_to_save, resolve_targets, tower_targets
from anytune.models.linears import is_transposed
from anytune.models.loading.source import ModelSource
from anytune.models.parts import weights_present
from anytune.notices import notify
from anytune.ops.adapters import Adapter
from anytune.ops.dora import row_norms
from anytune.ops.matmul import PackedWeight, multiply

# Reads a parameter of the base, by its name, as the checkpoint has it.
_ReadOriginal = Callable[[str], Tensor]
# For LoftQ's randomised SVD. Quantisation error is close to noise, whose similar singular values separate slowly.
_ITERATIONS, _SPARE_DIRECTIONS = 8, 16


@dataclass(frozen=True)
class Method:
    """The recipe's keys that decide what trains, under the same names."""

    method: str
    rank: int
    alpha: float
    targets: str | Sequence[str]
    rslora: bool
    init: str
    modules_to_save: Sequence[str] | None
    bias: str
    train_vision: bool = False

    def shapes(self, model: CausalLM, stored: torch.dtype = torch.float32) -> Lora:
        """What trains on a model or meta model, as meta tensors. Fully trained weights have the dtype `stored`."""
        own = text_parameters(model) | tower_parameters(model)
        if self.method == "full":
            lora, full = Lora(), FullWeights(is_model=True)
            names = self._every_weight(model)
        else:
            full = FullWeights(modules=resolve_modules_to_save(model, self.modules_to_save or ()), bias=self.bias)
            adapted = self._adapted(model, full)
            lora = lora_shapes(model, adapted, self.rank, self.alpha, dora=self.method == "dora")
            self._check_parameters(lora)
            biases = biases_of(model, self.bias, adapted)
            if self.bias != "none" and not biases:
                notify(f"bias '{self.bias}' trains nothing, since those layers have no biases. PEFT would do the same.")
            names = [name for name in own if full.holds(name) or name in biases]
            _refuse_buffers(model, full)
        values = {name: torch.empty(own[name].shape, dtype=stored, device="meta") for name in names}
        return replace(lora, rslora=self.rslora and bool(lora.modules), full=replace(full, values=values))

    def _every_weight(self, model: CausalLM) -> list[str]:
        """What a full fine-tune trains. A tied weight comes once."""
        own = text_parameters(model) | (tower_parameters(model) if self.train_vision else {})
        return [name for name, _ in model.named_parameters() if name in own]

    def _adapted(self, model: CausalLM, full: FullWeights) -> list[str]:
        # PEFT has no DoRA for bare parameters.
        in_tower = tower_targets(model, with_parameters=self.method != "dora") if self.train_vision else []
        names = resolve_targets(model, self.targets) + in_tower
        if not (adapted := [name for name in names if not full.holds(name)]):
            raise InputError("Every target is among modules_to_save, so nothing is adapted. Use --method full instead.")
        if both := [name for name in names if full.holds(name)]:
            notify(f"{', '.join(last_names(both))} in modules_to_save will be fully trained, and get no adapter.")
        return adapted

    def _check_parameters(self, lora: Lora) -> None:
        names = " and ".join(last_names([name for name, x in lora.modules.items() if x.is_parameter]))
        if names and self.method == "dora":
            raise InputError(f"PEFT could not load DoRA on {names}. Use method 'lora', or leave them out of targets.")
        if names and self.init == "loftq":
            notify(f"init 'loftq' is for linear layers, so the adapters on {names} start as usual, and still train.")

    def start(self, model: CausalLM, shapes: Lora, seed: int, originals: _ReadOriginal, meta_model: CausalLM) -> Lora:
        """Initial values for `shapes`, on the CPU. `model` is the loaded base."""
        lora = replace(shapes, modules=new_lora(model, list(shapes.modules), self.rank, self.alpha, seed).modules)
        reads_base = self.method == "dora" or self.init == "loftq"
        for name in [name for name, weights in lora.modules.items() if reads_base and not weights.is_parameter]:
            with weights_present(model.get_submodule(name)):
                lora.modules[name] = self._initialised_from_base(model, lora, name, seed, originals, meta_model)
        # Whatever the config says, transformers leaves a head untied if the checkpoint gives it other values.
        names = self._every_weight(model) if shapes.full.is_model else list(shapes.full.values)
        return replace(lora, full=replace(shapes.full, values={name: originals(name) for name in names}))

    def _initialised_from_base(
        self, model: CausalLM, lora: Lora, name: str, seed: int, originals: _ReadOriginal, meta_model: CausalLM
    ) -> LoraWeights:
        module: Any = model.get_submodule(name)
        weights = lora.modules[name]
        scale = lora.scale(weights)
        weight = module.weight.T if weights.is_embedding else module.base_weight()
        is_corrected = self.init == "loftq" and not isinstance(weight, Tensor)
        if is_corrected:
            original = originals(f"{name}.weight")
            # A quantised layer does not record whether its weight was transposed.
            original = original.T if is_transposed(meta_model.get_submodule(name)) else original
            a, b = _loftq_init(original, weight, weights.a, generator_for(seed, f"{name}:loftq"))
            weights = replace(weights, a=a, b=b / scale)
        if self.method == "dora":
            adapter = Adapter(weights.a, weights.b, scale) if is_corrected else None
            weights = replace(weights, magnitude=row_norms(weight, adapter).cpu())
        return weights


def check_loftq(source: ModelSource, is_quantized: bool) -> None:
    if source.quantization:
        raise InputError(
            f"init 'loftq' needs unquantised weights, and '{source.name}' has only {source.quantization.upper()} ones. "
            "Give the unquantised model, with quantize 'nf4'."
        )
    if not is_quantized:
        raise InputError("init 'loftq' undoes the error of quantising, but the base is not quantised. Set quantize.")


def _refuse_buffers(model: CausalLM, full: FullWeights) -> None:
    """Refuse a module in `modules_to_save` that has buffers, which PEFT would expect in the adapter's file."""
    saved = model.state_dict().keys() if full.modules else ()
    if buffers := [name for name, _ in model.named_buffers() if name in saved and full.holds(name)]:
        raise InputError(f"modules_to_save takes in '{buffers[0]}', which is not a weight. Name the modules beside it.")


@torch.no_grad()
def _loftq_init(
    original: Tensor, stored: PackedWeight, usual_a: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """LoftQ's A and B, on the CPU: the best low-rank match to what quantising a weight has lost.

    There is one round, in which the quantised weight stays as it is, so the adapter loads on any copy of that base. A's
    rows keep the lengths of `usual_a`'s, to suit the usual learning rate.
    """
    error = stored.decode_into(torch.empty(stored.shape, dtype=torch.float32, device=stored.device))
    error.neg_().add_(original.to(error.device))

    def times(matrix: Tensor, thin: Tensor) -> Tensor:
        """Multiply on the device. The rest runs on the CPU, since not every device has QR or SVD."""
        return multiply(matrix.new_empty(len(matrix), thin.shape[1]), matrix, thin.contiguous().to(matrix)).cpu()

    count = min(len(usual_a) + _SPARE_DIRECTIONS, *error.shape)
    basis = torch.randn(error.shape[1], count, dtype=torch.float32, generator=generator)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(times(error.T, times(error, basis))).Q
    left, values, right = torch.linalg.svd(times(error, basis), full_matrices=False)

    # If the rank exceeds the weight's own, the extra rows keep their usual initial values.
    rank, a, b = min(len(usual_a), count), usual_a.clone(), usual_a.new_zeros(len(error), len(usual_a))
    lengths = usual_a[:rank].norm(dim=1)
    a[:rank] = (right @ basis.T)[:rank] * lengths[:, None]
    b[:, :rank] = (left * values)[:, :rank] / lengths
    return a, b
