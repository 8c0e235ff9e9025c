"""The process in which anytune runs the GPU race: the steps of `anytune train`, on torch and transformers alone."""

import math
from types import SimpleNamespace

from anytune.data.examples import Example, OneRowUnits
from anytune.hardware.child import dismiss_child
from anytune.hardware.memory import free_memory_on
from anytune.hardware.precision import DTYPES
from anytune.hardware.selection import choose_device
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
from benchmarks.gpu_heat import ALPHA, LR, RANK, Heat, Step, serve, set_start
from benchmarks.turns import Turns


def prepare(heat: Heat) -> tuple[Step, str]:
    """anytune's planner chooses the micro-batches and what is recomputed, so the heat's setting is not read."""
    device, source = choose_device(heat.device), find_model(heat.model)
    meta_model, free_memory = source.meta_model(), free_memory_on(device, None)
    storage = choose_storage(source, meta_model, device.torch_device, DTYPES[heat.precision], heat.quantize)
    method = Method(heat.method, RANK, ALPHA, heat.target_modules, False, "default", None, "none")
    shapes = method.shapes(meta_model)
    steps = [[Example("", *row) for row in rows] for rows in heat.step_rows()]
    rows = [row for step in steps for row in step]
    sizing = Sizing(
        meta_model, storage, device, free_memory, shapes, rows, heat.rows, max(map(len, rows)), heat.dropout
    )

    model = load_model(source, storage)
    attach(model, method.start(model, shapes, 0, checkpoint_reader(source), meta_model), heat.dropout)
    set_start(model)
    planner = Planner.of(sizing, network := prepare_network(model.eval()))
    settings = SimpleNamespace(seed=0, optimizer="adamw", weight_decay=0.0, max_grad_norm=1.0)
    stepper = Stepper(Workspace(network, planner, planner.plan()), NextTokenLoss(), settings)
    dismiss_child()
    units = [*map(OneRowUnits, steps), ()]

    def step(index: int) -> tuple[float, float]:
        result = stepper.step(index + 1, units[index], LR, upcoming=units[index + 1])
        return (math.nan, math.nan) if result.skipped else (result.loss, result.grad_norm)

    return step, f"{stepper.workspace.memory.summary}; {network.layers_reason or 'fused layers'}"


if __name__ == "__main__":
    serve(Turns(), [], prepare)
