"""The process in which anytune runs the GPU race: the steps of `anytune train`, on torch and transformers alone."""

import math

from anytune.data.examples import Example, Units
from anytune.hardware.precision import DTYPES, Precision
from anytune.hardware.selection import choose_device
from anytune.models.adapters.methods import Method
from anytune.training.bare import bare_stepper
from benchmarks.gpu_heat import ALPHA, LR, RANK, Heat, Step, serve, set_start
from benchmarks.turns import Turns


def prepare(heat: Heat) -> tuple[Step, str]:
    """anytune's planner chooses the micro-batches and what is recomputed, so the heat's setting is not read."""
    method = Method(heat.method, RANK, ALPHA, heat.target_modules, False, "default", None, "none")
    steps = [[Example("", *row) for row in rows] for rows in heat.step_rows()]
    device, precision = choose_device(heat.device), Precision(DTYPES[heat.precision], "the race's")
    stepper = bare_stepper(heat.model, device, precision, method, steps, heat.quantize, heat.dropout)
    set_start(stepper.network.model)
    units = [*map(Units, steps), ()]

    def step(index: int) -> tuple[float, float]:
        result = stepper.step(index + 1, units[index], LR, upcoming=units[index + 1])
        return (math.nan, math.nan) if result.skipped else (result.loss, result.grad_norm)

    return step, f"{stepper.workspace.memory.summary}; {stepper.network.layers_reason or 'fused layers'}"


if __name__ == "__main__":
    serve(Turns(), [], prepare)
