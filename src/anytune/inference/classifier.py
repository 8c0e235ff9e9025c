"""Chooses among a classifier's labels by scoring each, and says how well that went on rows whose label is known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from anytune.data.classes import Classes
from anytune.data.examples import Example, Unit
from anytune.inference.scoring import Scorer

# [rows, classes]
LabelScores = NDArray[np.float64]

# The rows that are laid out together have at most so many tokens, if each label is counted with its prompt.
_TOKENS_AT_A_TIME = 1 << 21
_TEMPERATURES, _SEARCH_ROUNDS = (0.1, 100.0), 40
_PRIOR_ROWS = 20
# As in Guo et al., 2017.
_BINS = 15


def label_scores(scorer: Scorer, classes: Classes | None, prompts: Sequence[Example]) -> LabelScores:
    """The log-probability of each label's opening after each prompt. Every rank calls this, the workers with none.

    A prompt's labels are one unit, so the prefix tree computes the prompt once.
    """
    openings = classes.openings if classes else []

    def unit_of(prompt: Example) -> Unit:
        return tuple(prompt.continued(x, x) for x in openings)

    size = max(_TOKENS_AT_A_TIME // max(len(openings) * max(map(len, prompts), default=0), 1), 1)
    scores = np.empty((len(prompts), len(openings)))
    for start in range(*scorer.world.broadcast([0, len(prompts), size])):
        found = scorer.logprobs(units := list(map(unit_of, prompts[start : start + size])), "current")
        for index, unit in enumerate(units, start):
            scores[index] = [found[row.digest] for row in unit]
    return scores


def confidences(scores: LabelScores, temperature: float | None) -> NDArray[np.float64]:
    """For each row, the probability of its likeliest label among all labels."""
    return 1 / np.exp((scores - scores.max(1, keepdims=True)) / (temperature or 1)).sum(1)


@dataclass(frozen=True)
class Classified:
    """A classifier's choices, beside the labels that the rows have."""

    scores: LabelScores
    expected: Sequence[str]
    predicted: Sequence[str]

    @classmethod
    def of(cls, classes: Classes, scores: LabelScores, expected: Sequence[str]) -> "Classified":
        labels = list(classes.labels)
        return cls(scores, expected, [labels[index] for index in scores.argmax(1)])

    @property
    def are_right(self) -> NDArray[np.bool_]:
        return np.array([a == b for a, b in zip(self.expected, self.predicted, strict=True)])

    @property
    def confusion(self) -> Counter[tuple[str, str]]:
        return Counter(zip(self.expected, self.predicted, strict=True))

    def figures(self) -> dict[str, float]:
        """F1 is the mean over the classes that are expected or predicted, as scikit-learn's macro average is."""
        times, confusion = Counter([*self.expected, *self.predicted]), self.confusion
        f1 = fmean(2 * confusion[label, label] / both for label, both in times.items())
        return {"accuracy": float(self.are_right.mean()), "f1": f1}

    def temperature(self) -> float:
        """The temperature at which the mean confidence equals the accuracy (Clarté et al., 2023).

        Unlike a fit by likelihood, one mislabelled row moves it little. A few rows say little of the accuracy, so the
        model's own confidence counts as some more rows, and one that is half right keeps it from being certain.
        """
        right = self.are_right.sum() + _PRIOR_ROWS * confidences(self.scores, None).mean() + 0.5
        (low, high), accuracy = _TEMPERATURES, right / (len(self.expected) + _PRIOR_ROWS + 1)
        for _ in range(_SEARCH_ROUNDS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if confidences(self.scores, middle).mean() > accuracy else (low, middle)
        return round(low, 4)

    def calibration_error(self, temperature: float | None) -> float:
        """The mean gap between confidence and accuracy, over bins of confidence."""
        sure = confidences(self.scores, temperature)
        gaps = np.bincount(np.ceil(sure * _BINS).astype(int), sure - self.are_right)
        return float(np.abs(gaps).sum() / len(sure))
