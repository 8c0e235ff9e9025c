"""Says when a run has gone wrong, and finds the rows and the first layer in which it stops being finite."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from anytune.data.batching import Limits, Packing
from anytune.data.collating import lay_out
from anytune.data.examples import Unit
from anytune.errors import DivergedError, TrainingError, first_line
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.own_layers import label_hidden_states, single_rows
from anytune.models.vocabulary import embedding_and_head
from anytune.notices import count
from anytune.training.state import TrainState
from anytune.training.stepper import Stepper

_MOST_SKIPS_IN_A_ROW = 3
# Skips that are not in a row end a run once they are this many, and more than this share of its steps so far.
_FEW_SKIPS, _MOST_SKIPPED_SHARE = 5, 0.1
_ROWS_NAMED, _MOST_ROWS_TRIED = 5, 256


class _FoundError(Exception):
    pass


def has_diverged(state: TrainState, total_steps: int) -> bool:
    """Whether so many steps have been skipped that the run should end."""
    is_often = state.steps_skipped >= _FEW_SKIPS and state.steps_skipped > _MOST_SKIPPED_SHARE * state.steps_run
    return bool(state.skipped) and (is_often or len(state.skipped) >= min(_MOST_SKIPS_IN_A_ROW, total_steps))


def error(state: TrainState, cause: str, is_fp16: bool) -> DivergedError:
    what = f"Training diverged: the update of step {state.step} left the loss not finite."
    if state.skipped:
        in_a_row = " in a row" if state.steps_skipped == len(state.skipped) else ""
        last = f"step {state.skipped[-1]['step']}: {state.skipped[-1]['skipped']}"
        what = f"Training stopped after {count(state.steps_skipped, 'step')}{in_a_row} could not be applied; "
        what += f"the last was {last}."
    if is_fp16:
        advice = "--precision fp32"
    elif not state.weights_are_good:
        advice = "a lower --lr"
    else:
        advice = "leaving those rows out, or a lower --lr" if state.step else "other rows, or another copy of the model"
    return DivergedError(f"{what} {cause} Try {advice}.", state.weights_are_good)


def check_learned(start: Lora, result: Lora) -> None:
    """Raise unless training has changed some weight, and left all of them finite."""
    first, trained = start.trained_tensors(), result.trained_tensors()
    what = "model" if result.full.is_model else "adapter"
    if not all(after.isfinite().all() for after in trained.values()):
        raise DivergedError(f"The {what}'s weights are not finite, so it was not saved. Try a lower --lr.", False)
    # Rank 0 has the first rows of a sharded weight.
    pairs = [(first[name][: len(x)] if x.ndim else first[name], x) for name, x in trained.items()]
    if all(torch.equal(before.float(), after.detach().cpu()) for before, after in pairs if not before.is_meta):
        raise TrainingError(f"Training changed no weight, so no {what} was saved. Check --lr and --targets.")


def distinct(units: Iterable[Unit]) -> list[Unit]:
    """As many different units as `diagnose` should try."""
    return list({unit[0].origin: unit for unit in units}.values())[:_MOST_ROWS_TRIED]


def diagnose(stepper: Stepper, units: Sequence[Unit]) -> str:
    """A sentence or two about units that, together, were not finite. Each runs again, and no weight changes."""
    is_sharded = stepper.network.is_sharded
    try:
        with stepper.world.communicating() if is_sharded else nullcontext():
            bad = [unit for unit in units if stepper.fault_in(unit)]
        layer = _first_bad_layer(stepper, bad[0]) if bad and not is_sharded else ""
    except (RuntimeError, MemoryError) as failure:
        return f"The rows are {_named(units)}. The first bad layer could not be found: {first_line(failure)}."
    if not bad:
        return f"The rows are {_named(units)}. Each is finite when it runs alone."
    share = f"{len(bad):,} of {count(len(units), 'row')}" if units[1:] else "this row"
    where = f"The first bad layer is {layer}" if layer else "In a sharded model the first bad layer is not looked for"
    return f"{where}. It happens in {share}: {_named(bad)}."


def _named(units: Sequence[Unit]) -> str:
    more = [f"and {len(units) - _ROWS_NAMED:,} more"] if len(units) > _ROWS_NAMED else []
    return "; ".join([*(unit[0].origin for unit in units[:_ROWS_NAMED]), *more])


def _first_bad_layer(stepper: Stepper, unit: Unit) -> str:
    model = stepper.network.model
    if stepper.fault_in(unit) == "gradient":
        # Backward meets the layers in reverse.
        bad = [name for name, x in stepper.parameters.items() if x.grad is not None and not x.grad.isfinite().all()]
        if not bad:
            bad = [max(stepper.parameters, key=lambda name: _largest(stepper.parameters[name].grad))]
        return f"'{bad[-1].partition('.lora_')[0].partition('.token_adapter')[0]}', in backward"
    workspace = stepper.workspace
    batch = lay_out([unit], Packing(workspace.network.packing), Limits(1), workspace.device)[0].tensors
    # The model's own code calls every module, and the fused blocks only each layer.
    for run in (
        lambda: [label_hidden_states(model, x) for x in single_rows(batch)],
        lambda: workspace.network.summed_loss(batch),
    ):
        if name := _first_bad_output(model, run):
            return f"'{name}'"
    return f"'{list(embedding_and_head(model))[-1]}', or the loss after it"


def _largest(grad: Tensor | None) -> float:
    return 0.0 if grad is None else grad.abs().max().item()


@torch.no_grad()
def _first_bad_output(model: CausalLM, run: Callable[[], object]) -> str:
    names = {module: name for name, module in model.eval().named_modules()}

    def check(module: torch.nn.Module, _inputs: Any, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) and output else output
        if module in names and isinstance(first, Tensor) and not first.isfinite().all():
            raise _FoundError(names[module])

    try:
        # A hook on a module itself would change the path that it takes.
        with torch.nn.modules.module.register_module_forward_hook(check):
            run()
    except _FoundError as found:
        return str(found)
    return ""
