"""The steps of `anytune train` on rows of tokens, with no recipe, tokenizer or run folder. Benchmarks time these."""

from collections.abc import Sequence
from typing import NamedTuple

from anytune.data.examples import Example
from anytune.hardware.child import dismiss_child
from anytune.hardware.device import Device
from anytune.hardware.memory import free_memory_on
from anytune.hardware.precision import Precision
from anytune.inference.scoring import NextTokenLoss
from anytune.models.adapters.lora import attach
from anytune.models.adapters.methods import Method
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import choose_storage
from anytune.models.loading.stored import checkpoint_reader
from anytune.models.network import prepare_network
from anytune.planner.search import Planner
from anytune.planner.sizing import Sizing
from anytune.planner.workspace import Workspace
from anytune.training.stepper import Stepper


class _Settings(NamedTuple):
    max_grad_norm: float
    seed: int = 0
    optimizer: str = "adamw"
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8


def bare_stepper(
    name: str,
    device: Device,
    precision: Precision,
    method: Method,
    steps: Sequence[Sequence[Example]],
    quantize: str = "none",
    dropout: float = 0.0,
    max_grad_norm: float = 1.0,
) -> Stepper:
    """Load the named model with a new adapter, and plan its memory for these steps' rows."""
    source, free_memory = find_model(name), free_memory_on(device, None)
    meta_model, rows = source.meta_model(), [row for step in steps for row in step]
    storage = choose_storage(source, meta_model, device.torch_device, precision.compute, quantize, precision.int16)
    shapes, longest = method.shapes(meta_model), max(map(len, rows))
    sizing = Sizing(meta_model, storage, device, free_memory, shapes, rows, len(steps[0]), longest, dropout)
    model = load_model(source, storage)
    attach(model, method.start(model, shapes, 0, checkpoint_reader(source), meta_model), dropout)
    planner = Planner.of(sizing, network := prepare_network(model.eval()))
    dismiss_child()
    return Stepper(Workspace(network, planner, planner.plan()), NextTokenLoss(), _Settings(max_grad_norm))
