"""Settles a recipe's objective once its data has been read, and builds it."""

from collections.abc import Callable

from anytune.data.encoder import Encoder
from anytune.data.splits import Splits
from anytune.data.store import StoredExamples
from anytune.errors import InputError
from anytune.inference.metrics import TaskMetrics
from anytune.inference.teacher import Teacher
from anytune.models.loading.source import ModelSource
from anytune.notices import notify
from anytune.objectives.distill import Distill
from anytune.objectives.dpo import DPO
from anytune.objectives.grpo import GRPO
from anytune.objectives.ipo import IPO
from anytune.objectives.kto import KTO
from anytune.objectives.objective import Objective
from anytune.objectives.orpo import ORPO
from anytune.objectives.sft import SFT
from anytune.objectives.simpo import SimPO
from anytune.planner.schedule import Schedule, auto_lr
from anytune.recipe.objectives import DEFAULT_BETA, OBJECTIVES, RATIO_KEYS, USUAL_OBJECTIVE
from anytune.recipe.schema import Recipe

_CLASSES: dict[str, type[Objective]] = {"sft": SFT, "dpo": DPO, "ipo": IPO, "orpo": ORPO, "simpo": SimPO, "kto": KTO}
# KTO's weights are worth a note once one label outweighs the other so many times.
_LOPSIDED = 2


def with_objective(recipe: Recipe, splits: Splits, source: ModelSource) -> Recipe:
    """The recipe with its objective, its beta and its rate as they will be used."""
    name = USUAL_OBJECTIVE[splits.feedback] if recipe.objective == "auto" else recipe.objective
    recipe = recipe.model_copy(update={"objective": name})
    if reason := recipe.why_objective_is_unfit():
        raise InputError(f"{reason}.")
    if recipe.metrics and not splits.held_out:
        raise InputError("metrics is set, but there is nothing to evaluate on. Add eval_data or eval_split.")
    recipe = recipe.model_copy(update={"lr": auto_lr(recipe, source)} if recipe.lr == "auto" else {})
    if name in ("sft", "distill"):
        return recipe
    if recipe.dropout:
        notify(f"objective '{name}' trains without dropout, so that two passes over a row agree.")
    if recipe.iterations == 1 and (idle := [key for key in RATIO_KEYS if recipe.is_changed(key)]):
        notify(f"{' and '.join(idle)} would matter only with --iterations above 1, since each ratio starts at 1.")
    if splits.feedback == "labels" and isinstance(rows := splits.training, StoredExamples):
        _note_lopsided_labels(recipe, true=len(rows.good()), false=len(rows) - len(rows.good()))
    usual_beta = DEFAULT_BETA if OBJECTIVES[name].is_preference else 0.0
    return recipe.model_copy(update={"beta": recipe.beta or usual_beta, "dropout": 0.0})


def _note_lopsided_labels(recipe: Recipe, true: int, false: int) -> None:
    weighted = true * recipe.desirable_weight, false * recipe.undesirable_weight
    if max(weighted) <= _LOPSIDED * min(weighted):
        return
    advice = "kto learns most from both kinds"
    if true and false:
        advice = f"--desirable-weight {max(false / true, 1):.3g} --undesirable-weight {max(true / false, 1):.3g}"
        advice += " would weigh both kinds alike"
    notify(f"of the training rows, {true:,} are labelled true and {false:,} false. {advice}.")


def make_objective(
    recipe: Recipe,
    splits: Splits | None,
    schedule: Schedule | None,
    encoder: Callable[[], Encoder],
    teacher: Teacher | None,
) -> Objective:
    """The objective of a recipe that has been through `with_objective`. It needs no weights. A worker has no data."""
    objective: Objective
    if recipe.objective == "grpo":
        objective = GRPO(recipe, splits, schedule, encoder())
    elif teacher is not None:
        objective = Distill(recipe, splits, schedule, encoder(), teacher)
    else:
        objective = _CLASSES[recipe.objective](recipe, splits, schedule)
    if schedule is not None or splits is None:
        objective.task_metrics = TaskMetrics(recipe, objective.splits, encoder, schedule.steps if schedule else 0)
    return objective
