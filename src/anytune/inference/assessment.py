"""Does `anytune eval`: measures a trained model on its recipe's data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from anytune.data.audit import report
from anytune.data.dataset import Dataset
from anytune.data.examples import Example, labels_in
from anytune.data.splits import DataInput, Splits
from anytune.distributed.world import World
from anytune.errors import InputError, TrainingError
from anytune.inference.completion import Completion
from anytune.inference.engine.rows import Request
from anytune.inference.evaluation import (
    Judge,
    Question,
    check_predictions,
    count_trained_on,
    exact_match,
    questions_in,
    training_digests,
)
from anytune.inference.metrics import TaskMetrics
from anytune.inference.sampling import MAX_NEW_TOKENS
from anytune.inference.scoring import Evaluator, mean_loss
from anytune.inference.trained_model import ContextIsFullError, TrainedModel
from anytune.notices import count, notify
from anytune.recipe.functions import FROM_PYTHON, names_file, names_in, parse_metrics
from anytune.recipe.schema import Recipe
from anytune.runs.opening import is_detached_checkpoint
from anytune.runs.record import RECIPE_FILE
from anytune.runs.saved_recipe import read_run_recipe


class Assessment:
    def __init__(self, trained: TrainedModel) -> None:
        self._trained = trained

    @cached_property
    def metric_keys(self) -> dict[str, Any]:
        """The keys of the metrics that were asked for, or else of those of the run's that can be had."""
        trained = self._trained
        if trained.recipe.metrics:
            return {"metrics": trained.recipe.metrics}
        saved = read_run_recipe(trained.home) if trained.record and (trained.home / RECIPE_FILE).is_file() else {}
        entries = parse_metrics(saved["metrics"]) if saved.get("metrics") else ()
        is_trusted = trained.overrides.get("trust_remote_code")
        usable = tuple(x for x in entries if not str(x).startswith(FROM_PYTHON) and (is_trusted or not names_file(x)))
        for name in names_in([x for x in entries if x not in usable]):
            notify(f"the run's metric '{name}' is code, and is left out. To measure it, give it with --metrics.")
        return {"metrics": usable, "max_new_tokens": saved["max_new_tokens"]} if usable else {}

    def figures(
        self, generates: bool, max_new_tokens: int | None, predictions: Path | None = None, judge: Judge | None = None
    ) -> dict[str, float]:
        """The fields of `anytune eval`'s result, on the recipe's data. Of judged answers, the good ones count."""
        trained = self._trained
        if predictions is not None:
            check_predictions(predictions, trained.recipe)
        given = trained.data_input().with_settings(**judge.reading if judge else {})
        dataset = given.read(trained.source, trained.encoder)
        dataset.require_usable()
        trained.check_in_vocabulary(dataset.added_ids)
        if dataset.has_images:
            trained.use_tower(caches=True)
        if not (examples := dataset.examples.good()):
            raise InputError("No answer is labelled true, so there is none to measure.")
        given = given.with_settings(feedback=(dataset.feedback,))
        questions = questions_in(given, examples, trained.encoder) if generates else []
        asked = self._with_prompts(questions, max_new_tokens or MAX_NEW_TOKENS) if generates else []
        metrics = self._task_metrics(judge.recipe if judge else trained.recipe, given, dataset, max_new_tokens)
        report(dataset)
        overlap = self._overlap(dataset) if trained.record and not is_detached_checkpoint(trained.folder) else {}
        figures = judge.figures(dataset) if judge else {}
        answered = examples.where(examples.label_counts() > 0)
        result = (self._next_token_figures(answered) if answered else {}) | figures
        if metrics.names:
            found = metrics.measure(Evaluator(trained.workspace(examples), World()))
            result |= {name: x for name, x in found.items() if math.isfinite(x)}
            if trained.classes and metrics.classified:
                result["calibration_error"] = metrics.classified.calibration_error(trained.classes.temperature)
        if generates:
            questions, answers = [question for question, _ in asked], self._answers([request for _, request in asked])
            result["exact_match"] = exact_match(questions, answers, trained.encoder.replies, predictions)
        return result | overlap

    def _task_metrics(
        self, recipe: Recipe, given: DataInput, dataset: Dataset, max_new_tokens: int | None
    ) -> TaskMetrics:
        trained = self._trained
        examples, settings = dataset.examples.good(), dataset.settings
        has_labels = dataset.feedback == "none" and not dataset.task_columns and examples.first_labels().min() > 1
        splits = Splits(
            (),
            examples,
            feedback=dataset.feedback,
            cut_at=settings.longest_allowed,
            context=settings.context,
            task_columns=dataset.task_columns,
            classes=trained.classes if has_labels else None,
            held_out_prompts=lambda: given.as_prompts(dataset, examples, trained.encoder),
        )
        keys = self.metric_keys | ({"max_new_tokens": max_new_tokens} if max_new_tokens else {})
        try:
            return TaskMetrics(recipe.model_copy(update=keys), splits, lambda: trained.encoder)
        except InputError as error:
            if trained.recipe.metrics:
                raise
            notify(f"the run's metrics are left out. {error}")
            return TaskMetrics(recipe.model_copy(update={"metrics": None}), splits, lambda: trained.encoder)

    def _answers(self, requests: Sequence[Request]) -> Iterator[tuple[int, Completion]]:
        trained = self._trained
        if trained.classes:
            chosen = trained.choose_labels(requests)
            return enumerate(Completion(label, [], [], True, []) for label, _ in chosen)
        engine = trained.engine(max(len(x.prompt) + x.max_new_tokens for x in requests), len(requests))
        return engine.completions([replace(request, stops=trained.stops) for request in requests])

    def _next_token_figures(self, examples: Sequence[Example]) -> dict[str, float]:
        trained = self._trained
        loss = mean_loss(trained.workspace(examples), examples)
        # Beyond this, the perplexity is not a number that JSON can hold.
        if not loss < 700:
            advice = (
                "Try --precision fp32" if trained.network().dtype == torch.float16 else "Its weights may have diverged"
            )
            raise TrainingError(f"The loss of '{trained.name}' is {loss}. {advice}.")
        return {"loss": loss, "perplexity": math.exp(loss), "target_tokens": labels_in(examples)}

    def _overlap(self, dataset: Dataset) -> dict[str, int]:
        trained = self._trained
        digests = training_digests(trained.home, trained.record, trained.source, trained.own_tokenizer, trained.recipe)
        return count_trained_on(trained.name, dataset.examples, digests)

    def _with_prompts(self, questions: Sequence[Question], max_new_tokens: int) -> list[tuple[Question, Request]]:
        """Each question with its prompt. Those whose prompt fills the model's context are left out, with a note."""
        trained = self._trained
        asked, refusals = [], []
        for question in questions:
            try:
                asked.append(
                    (question, trained.request(question.origin, question.chat, max_new_tokens, set(), trained.classes))
                )
            except ContextIsFullError as error:
                refusals.append(error)
        if not asked:
            raise refusals[0]
        if refusals:
            notify(
                f"exact_match leaves out {count(len(refusals), 'row')} with too long a prompt, such as {refusals[0]}"
            )
        return asked
