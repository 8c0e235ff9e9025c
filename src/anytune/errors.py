"""The errors that anytune raises on purpose. Each message gives the value, the cause and the fix."""

import difflib
from collections.abc import Iterable


class AnytuneError(Exception):
    """Base class of every error that anytune raises on purpose."""


class InputError(AnytuneError):
    """A recipe, file, model or folder that cannot be used. The command exits 2."""


class TrainingError(AnytuneError):
    """Training started and could not finish. The command exits 1."""


class DivergedError(TrainingError):
    """The loss or the logits stopped being finite."""

    def __init__(self, message: str, weights_are_good: bool) -> None:
        super().__init__(message)
        self.weights_are_good = weights_are_good


class UserCodeError(TrainingError):
    """A reward function or a tool failed. The weights are good, so the run can go on once that is mended."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no known word is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote as a cause."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__
