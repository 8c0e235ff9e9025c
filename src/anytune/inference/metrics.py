"""Task metrics: how good the model's answers to the held-out rows are, beside how likely it finds the rows' own."""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

import numpy as np

from anytune.data.classes import Classes, prompt_and_label
from anytune.data.conversations import Turn
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.errors import InputError
from anytune.inference.classifier import Classified, confidences, label_scores
from anytune.inference.rollouts.player import Player, Rollout
from anytune.inference.rollouts.rewards import Rewards
from anytune.inference.samples import ChatMarkup
from anytune.inference.sampling import GREEDY
from anytune.inference.scoring import Evaluator
from anytune.notices import count, notify
from anytune.recipe.functions import BUILT_IN_METRICS
from anytune.recipe.schema import Recipe
from anytune.runs.report.thumbnails import thumbnails_of

_MISTAKES_KEPT = 20


def word_f1(answer: str, expected: str) -> float:
    """The F1 of two texts' words, without their case and their order."""
    ours, theirs = (Counter(re.findall(r"\w+", text.casefold())) for text in (answer, expected))
    return 2 * (ours & theirs).total() / max(ours.total() + theirs.total(), 1) if theirs else float(answer == expected)


_COMPARISONS: dict[str, Callable[[str, str], float]] = {"accuracy": lambda a, b: float(a == b), "f1": word_f1}


class TaskMetrics:
    """A classifier's answers are chosen among its labels, and any other model's are generated greedily.

    Every rank has one. Only rank 0's has the rows and the functions, which it tries before any weights load.
    """

    def __init__(self, recipe: Recipe, splits: Splits, encoder: Callable[[], Encoder], steps: int = 0) -> None:
        self._splits, self._encoder, self._steps = splits, encoder, steps
        self._classes = splits.classes if splits.held_out else None
        entries = splits.judging_answers(recipe.metrics or ())
        self._compared = [] if self._classes else [x for x in entries if x in BUILT_IN_METRICS]
        rewarded = tuple(x for x in entries if x not in BUILT_IN_METRICS)
        # The names of the figures that matter most, in order.
        self.names = list(dict.fromkeys([*recipe.metric_names, *(BUILT_IN_METRICS if self._classes else ())]))
        self._prompts = splits.held_out_prompts() if self._compared or rewarded else []
        if (self._compared or rewarded) and not self._prompts:
            raise InputError("metrics measure answers, but no held-out row has a prompt that can be asked.")
        if self._compared and not any(x.extras["expected"] for x in self._prompts):
            raise InputError(f"Metric '{self._compared[0]}' needs answers, and no held-out row has one.")
        self._recipe = recipe.model_copy(update={"reward": rewarded, "reward_weights": None, "generations": 1})
        columns = {name for x in self._prompts if x.task for name in x.task["columns"]}
        self._rewards = Rewards(self._recipe, columns, noun="metric")
        if rewarded:
            self._rewards.check_answers(self._prompts)
            self._rewards.try_functions(self._prompts[0], encoder())
        # On rank 0, a classifier's latest choices, and the rows that they were made for.
        self.classified: Classified | None = None
        self._asked: list[Example] = []
        # By digest. Most mistakes are made again in the next evaluation.
        self._thumbnails: dict[str, str] = {}
        # Every evaluation would repeat a note.
        self._note = functools.cache(notify)

    @functools.cached_property
    def _player(self) -> Player:
        return Player(self._recipe, self._encoder(), self._splits.cut_at)

    def measure(self, evaluator: Evaluator, step: int = 0) -> dict[str, float]:
        """The figures by name, on every rank."""
        classifies, generates = evaluator.world.broadcast([self._classes is not None, bool(self._prompts)])
        if not (classifies or generates):
            return {}
        figures, rollouts = self._classify(evaluator) if classifies else ({}, self._generate(evaluator))
        answered = [(x.turns[-1].content, answer.strip()) for x in rollouts if (answer := x.prompt.extras["expected"])]
        figures |= {name: fmean(_COMPARISONS[name](*pair) for pair in answered) for name in self._compared}
        values = self._rewards.score([[x] for x in rollouts], step, self._steps).values.values()
        for name in self._rewards.weights:
            figures[name] = fmean([x for of_row in values if (x := of_row[name]) is not None] or [math.nan])
        return evaluator.world.broadcast(figures)

    def _generate(self, evaluator: Evaluator) -> list[Rollout]:
        rollouts: list[Rollout] = []
        for prompts in evaluator.rounds([(prompt,) for prompt in self._prompts]):
            self._player.play(some := [Rollout(prompt, GREEDY) for (prompt,) in prompts], evaluator)
            rollouts += some
        if any(rollout.is_cut_off for rollout in rollouts):
            self._note("some held-out answers did not end within max_new_tokens, and are measured as far as they got.")
        return rollouts

    def _classify(self, evaluator: Evaluator) -> tuple[dict[str, float], list[Rollout]]:
        if (classes := self._classes) is None:
            label_scores(evaluator, None, [])
            return {}, []
        room = (self._splits.context or math.inf) - classes.longest_opening
        rows = (prompt_and_label(x, self._encoder()) for x in self._splits.held_out)
        asked = [(prompt, label) for prompt, label in rows if len(prompt) <= room]
        if unknown := [f"{label!r} in {prompt.origin}" for prompt, label in asked if label not in classes.labels]:
            rows_of = f"{count(len(unknown), 'row')}, such as {unknown[0]}"
            self._note(f"the model has not been trained on the label of {rows_of}. Each counts as a mistake.")
        scores = label_scores(evaluator, classes, [prompt for prompt, _ in asked])
        if not (asked and np.isfinite(scores).all()):
            self.classified = None
            return dict.fromkeys(BUILT_IN_METRICS, math.nan), []
        self._asked = [prompt for prompt, _ in asked]
        self.classified = found = Classified.of(classes, scores, [label for _, label in asked])
        chosen = {prompt.origin: label for prompt, label in zip(self._asked, found.predicted, strict=True)}
        return found.figures(), [_as_rollout(x, chosen[x.origin], classes) for x in self._prompts if x.origin in chosen]

    def findings(self) -> dict[str, Any]:
        """What the report shows of a classifier's latest evaluation, with its temperature, as JSON."""
        if (found := self.classified) is None:
            return {}
        sure, markup = confidences(found.scores, temperature := found.temperature()), ChatMarkup(self._encoder())
        wrong = sorted(np.flatnonzero(~found.are_right).tolist(), key=lambda index: -sure[index])[:_MISTAKES_KEPT]
        mistakes = [
            {
                "origin": self._asked[index].origin,
                "prompt": markup.question(self._asked[index]),
                **thumbnails_of(self._asked[index].images, self._thumbnails),
                "expected": found.expected[index],
                "predicted": found.predicted[index],
                "confidence": round(float(sure[index]), 4),
            }
            for index in wrong
        ]
        confusion = [[*labels, rows] for labels, rows in sorted(found.confusion.items())]
        return {"temperature": temperature, "confusion": confusion, "mistakes": mistakes}


def _as_rollout(prompt: Example, label: str, classes: Classes) -> Rollout:
    return Rollout(prompt, GREEDY, list(classes.labels[label]), [], [Turn("assistant", label)], label)
