"""Measures a trained model by its objective: against the reference that its run began from, a reward or a teacher."""

import gc
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from anytune.data.dataset import Dataset
from anytune.data.splits import Splits
from anytune.data.tools import tool_definitions
from anytune.distributed.world import World
from anytune.errors import InputError, TrainingError
from anytune.inference.evaluation import Judge
from anytune.inference.rollouts.rewards import Rewards
from anytune.inference.scoring import Evaluator
from anytune.inference.teacher import Teacher
from anytune.inference.trained_model import TrainedModel
from anytune.models.adapters.switch import remember_start
from anytune.models.loading.checkpoint import computation_fingerprint
from anytune.notices import notify
from anytune.objectives.choice import make_objective
from anytune.objectives.objective import Objective
from anytune.recipe.files import checked_recipe
from anytune.recipe.inference_keys import HARDWARE_KEYS
from anytune.recipe.objectives import DEFAULT_BETA, OBJECTIVES, Feedback
from anytune.recipe.schema import Recipe
from anytune.runs.adapter_files import CONFIG_FILE, read_adapter
from anytune.runs.record import INIT_ADAPTER_FOLDER, RECIPE_FILE
from anytune.runs.saved_recipe import read_run_recipe


class _NoReferenceError(Exception):
    """Says why the model that a run began from cannot be had."""


def judge_of(trained: TrainedModel, max_new_tokens: int | None) -> Judge | None:
    """The judge for the objective that was asked for, or else for the run's own. None if that is SFT."""
    identity: dict[str, Any] = trained.record.get("identity", {})
    settings, asked = identity.get("settings", {}), trained.recipe.objective
    name = settings.get("objective", "sft") if asked == "auto" else asked
    if name not in OBJECTIVES or not (traits := OBJECTIVES[name]).keys:
        return None
    if not traits.is_preference:
        return _rollout_judge(trained, name, max_new_tokens)
    own = {key: settings[key] for key in traits.keys} if name == settings.get("objective") else {"beta": DEFAULT_BETA}
    # Rows without feedback get the next-token loss, unless the objective was asked for.
    feedback: tuple[Feedback, ...] = ("none", *traits.feedback) if asked == "auto" else traits.feedback
    return PreferenceJudge(trained, trained.recipe.model_copy(update={"objective": name, **own}), feedback)


def _rollout_judge(trained: TrainedModel, name: str, max_new_tokens: int | None) -> "RolloutJudge | None":
    """The run's recipe gives the keys that the command does not. If those cannot be used, there is only a note."""
    keys = set(OBJECTIVES[name].keys) - {"save_rollouts"}
    given = {key: getattr(trained.recipe, key) for key in keys if trained.recipe.is_changed(key)}
    given |= {key: getattr(trained.recipe, key) for key in ("trust_remote_code", "kernels", "skip_bad_rows")}
    given |= {"objective": name} | ({"max_new_tokens": max_new_tokens} if max_new_tokens else {})
    saved = read_run_recipe(trained.home) if trained.record and (trained.home / RECIPE_FILE).is_file() else {}
    try:
        recipe = checked_recipe({key: saved[key] for key in keys if saved.get("objective") == name}, given, {})
        # This loads the functions, so that one which is missing costs only a note.
        Rewards(recipe, ())
        if teacher := Teacher.of(recipe):
            teacher.check_vocabulary(trained.encoder.tokenizer)
        reading = {"prompts": OBJECTIVES[name].prompts, "tools": tool_definitions(recipe)}
    except InputError as error:
        if trained.recipe.objective != "auto" or trained.recipe.tools:
            raise
        notify(f"the figures are those of the rows' answers, as for sft, and not those of {name}. {error}")
        return None
    return RolloutJudge(trained, recipe, teacher, reading)


@dataclass(frozen=True)
class RolloutJudge:
    trained: TrainedModel
    recipe: Recipe
    teacher: Teacher | None
    reading: Mapping[str, Any]

    def figures(self, dataset: Dataset) -> dict[str, float]:
        trained, cut_at = self.trained, dataset.settings.longest_allowed
        splits = Splits((), dataset.examples, cut_at=cut_at, task_columns=dataset.task_columns)
        objective = make_objective(self.recipe, splits, None, lambda: trained.encoder, self.teacher)
        if self.teacher:
            self.teacher.check_context(
                min(splits.longest_row + self.recipe.max_new_tokens * splits.has_prompts, cut_at)
            )
            self.teacher.load(trained.device, trained.precision)
        workspace = (evaluator := _evaluator(trained, splits)).workspace
        workspace.network = replace(workspace.network, temperature=self.recipe.temperature)
        return _finite(objective.evaluate(evaluator), objective, trained)


@dataclass(frozen=True)
class PreferenceJudge:
    trained: TrainedModel
    recipe: Recipe
    feedback: tuple[Feedback, ...]

    @property
    def reading(self) -> Mapping[str, Any]:
        return {"feedback": self.feedback}

    def figures(self, dataset: Dataset) -> dict[str, float]:
        if dataset.feedback == "none":
            return {}
        splits = Splits((), dataset.examples, feedback=dataset.feedback, cut_at=dataset.settings.longest_allowed)
        objective = make_objective(self.recipe, splits, None, lambda: self.trained.encoder, None)
        try:
            if objective.reference.is_used:
                (self._score_with_base if self.trained.is_full_run else self._load_with_start)(objective)
        except _NoReferenceError as cause:
            lack = f"{self.recipe.objective} needs the model that '{self.trained.name}' began from, but {cause}"
            if self.trained.recipe.objective != "auto":
                raise InputError(f"Objective {lack}. --objective sft measures the good answers alone.") from None
            notify(f"objective {lack}. So the figures are those of the good answers alone, as for sft.")
            return {}
        # A full run's base is gone before the trained model loads.
        gc.collect()
        return _finite(objective.evaluate(_evaluator(self.trained, splits)), objective, self.trained)

    def _score_with_base(self, objective: Objective) -> None:
        base, identity = self.trained.record["base"], self.trained.record["identity"]
        keys = {key: getattr(self.recipe, key) for key in (*HARDWARE_KEYS, "quantize", "trust_remote_code")}
        keys |= {"revision": base["revision"], "rope_scaling": identity["settings"]["rope_scaling"]}
        try:
            start = TrainedModel(base["model"], keys)
        except InputError as error:
            raise _NoReferenceError(f"its base does not open. {str(error).rstrip('.')}") from error
        if computation_fingerprint(start.source) != identity["fingerprints"]["computation"]:
            raise _NoReferenceError(f"its base '{base['model']}' has changed")
        evaluator, objective.reference.is_policy = _evaluator(start, objective.splits), True
        for chunk in evaluator.chunks(objective.held_out):
            objective.score_reference(chunk, evaluator)
        objective.reference.is_policy = False

    def _load_with_start(self, objective: Objective) -> None:
        """Load the model so that it can switch to the run's init_adapter, or else to no adapter."""
        trained, identity = self.trained, self.trained.record.get("identity", {})
        if trained.adapter is None:
            raise _NoReferenceError("it is neither a run nor an adapter")
        start, folder = trained.adapter.lora, trained.home / INIT_ADAPTER_FOLDER
        if identity.get("init_adapter"):
            if not (folder / CONFIG_FILE).is_file():
                raise _NoReferenceError(f"its copy of init_adapter, '{folder}', is missing")
            start = read_adapter(folder).fitted_to(trained.source.meta_model(), str(folder)).lora
        elif start.tokens.trained or identity.get("settings", {}).get("init") == "loftq":
            raise _NoReferenceError("it has not kept the values that its adapter started from")
        else:
            objective.reference.adapter = "none"
        remember_start(base := trained.load_base(), start)
        trained.network(base)


def _finite(figures: dict[str, float], objective: Objective, model: TrainedModel) -> dict[str, float]:
    if not all(map(math.isfinite, figures.values())):
        raise TrainingError(f"The {objective.recipe.objective} {objective.goal} of '{model.name}' is not finite.")
    return figures


def _evaluator(model: TrainedModel, splits: Splits) -> Evaluator:
    return Evaluator(model.workspace(splits.held_out, splits.unit_size), World())
