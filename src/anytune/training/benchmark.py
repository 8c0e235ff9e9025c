"""`doctor --benchmark`: checks a whole step on a random model against plain transformers, and races the two."""

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from anytune.data.examples import Example, Units
from anytune.hardware.allocator import tuned_allocator
from anytune.hardware.device import Device, forked_random_state, wait_for
from anytune.hardware.memory import free_memory_on
from anytune.hardware.precision import Precision, dtype_name, planned_arithmetic
from anytune.hardware.self_tests import Samples
from anytune.models.adapters.methods import Method
from anytune.models.loading.source import quiet_transformers
from anytune.training.bare import bare_stepper

# A Llama of 78M parameters, which any device holds and a slow CPU trains in seconds.
_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 16_384,
}
# The rows of a step, and the tokens of a row.
_CPU_STEP, _GPU_STEP = (4, 192), (8, 512)
_RANK, _LR, _MOST_STEPS, _MOST_SECONDS = 16, 1e-4, 20, 20
# The relative error of the whole gradient that rounding explains.
_TOLERANCE = {"fp32": 1e-4, "int16": 1e-2, "fp16": 2e-2, "bf16": 1e-1}


@dataclass(frozen=True)
class Benchmark:
    """The fields of `benchmark` in `doctor --json`."""

    layers: str
    memory: str
    loss_error: float
    gradient_error: float
    tolerance: float
    passed: bool
    steps: int
    tokens_per_second: float
    plain_precision: str
    plain_tokens_per_second: float


class _PlainLora:
    """transformers' own model, with LoRA added by hooks as PEFT computes it. It shares no code with anytune's step."""

    def __init__(self, folder: str, dtype: torch.dtype, adapter: Mapping[str, Tensor]) -> None:
        device = next(iter(adapter.values())).device
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).requires_grad_(False).train()
        self.adapter = {name: x.detach().clone().requires_grad_() for name, x in adapter.items()}
        for name in {key.rpartition(".lora_")[0] for key in adapter}:
            a, b = (self.adapter[f"{name}.lora_{matrix}.weight"] for matrix in "AB")
            self.model.get_submodule(name).register_forward_hook(
                lambda _, inputs, y, a=a, b=b: y + F.linear(F.linear(inputs[0], a.to(y.dtype)), b.to(y.dtype))
            )
        self._optimizer = torch.optim.AdamW(self.adapter.values(), _LR)

    def step(self, ids: Tensor) -> float:
        self._optimizer.zero_grad()
        loss = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        return loss.item()


def run_benchmark(device: Device, precision: Precision) -> Benchmark:
    where, make = device.torch_device, Samples(device.torch_device, torch.float32)
    ids = make.integers(_SIZES["vocab_size"], *(_CPU_STEP if device.is_cpu else _GPU_STEP))
    units = Units(rows := [Example("", row, row) for row in ids.tolist()])
    with (
        # Windows cannot delete a file that is still mapped.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        quiet_transformers(),
        planned_arithmetic(device),
        forked_random_state(device),
        tuned_allocator(device, free_memory_on(device, None)),
    ):
        torch.default_generator.manual_seed(0)
        # A model's own `save_pretrained` would import DeepSpeed, which prints on stdout.
        (config := LlamaConfig(**_SIZES, dtype=torch.bfloat16)).save_pretrained(folder)
        save_file(AutoModelForCausalLM.from_config(config).state_dict(), Path(folder, "model.safetensors"))
        method = Method("lora", _RANK, _RANK, "all-linear", False, "default", None, "none")
        stepper = bare_stepper(folder, device, precision, method, [rows], max_grad_norm=0.0)
        # A new adapter's Bs are zero, and so would the gradients of its As be.
        for matrix in (adapter := stepper.parameters).values():
            matrix.detach().copy_(make.normal(*matrix.shape) / 50)

        plain = _PlainLora(folder, torch.float32, adapter)
        loss, exact_loss = stepper.step(1, units, 0.0).loss or torch.nan, plain.step(ids)
        grad, exact = (
            torch.cat([torch.zeros(x.numel()) if x.grad is None else x.grad.flatten().cpu() for x in each.values()])
            for each in (adapter, plain.adapter)
        )
        errors = abs(loss / exact_loss - 1), ((grad - exact).norm() / exact.norm()).item()

        if precision.compute != torch.float32:
            del plain
            plain = _PlainLora(folder, precision.compute, adapter)
            plain.step(ids)
        ours, theirs = _taking_turns(where, lambda: stepper.step(2, units, _LR), lambda: plain.step(ids))
    network, tolerance = stepper.network, _TOLERANCE[precision.name]
    return Benchmark(
        network.layers_reason or "fused",
        stepper.workspace.memory.summary,
        *errors,
        tolerance,
        all(error <= tolerance for error in errors),
        len(ours),
        ids.numel() / statistics.median(ours),
        dtype_name(precision.compute),
        ids.numel() / statistics.median(theirs),
    )


def _taking_turns(device: torch.device, *steps: Callable[[], object]) -> list[list[float]]:
    """The seconds of each one's steps. They take turns, so that a busy machine slows all alike."""
    seconds: list[list[float]] = [[] for _ in steps]
    while len(seconds[0]) < _MOST_STEPS and sum(map(sum, seconds)) < _MOST_SECONDS:
        for step, own in zip(steps, seconds, strict=True):
            wait_for(device)
            start = time.perf_counter()
            step()
            wait_for(device)
            own.append(time.perf_counter() - start)
    return seconds
