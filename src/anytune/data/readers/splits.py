"""Which split a name speaks of, and which split to take."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from anytune.data.readers.rows import listed
from anytune.errors import InputError

# As a split's name: validation, or else test, or else what training would read. Data without splits is read whole.
HELD_OUT = "held-out"

_WORDS = {
    "test": {"test", "testing", "testset", "eval", "evaluation"},
    "validation": {"validation", "valid", "val", "dev", "holdout", "heldout"},
    "train": {"train", "training", "trainset"},
}


@dataclass(frozen=True)
class Request:
    split: str = "train"
    subset: str | None = None
    # The rows are for evaluation, and `split` and `subset` were given for the training data.
    held_out: bool = False


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def kind_of_split(name: str) -> str | None:
    """A name that speaks of two is held out: that mistake costs less."""
    words = words_of(name)
    return next((kind for kind, own in _WORDS.items() if own.intersection(words)), None)


def choose_split(name: str, splits: Sequence[str], request: Request, flag: str = "--split") -> str:
    evaluates = request.held_out or request.split == HELD_OUT
    order = ["validation", "test"] if evaluates else [request.split]
    for wanted in order if request.held_out or not evaluates else [*order, "train"]:
        if wanted in splits:
            return wanted
        kind = next((kind for kind, own in _WORDS.items() if wanted in own), None)
        alike = [split for split in splits if kind is not None and kind_of_split(split) == kind]
        if len(alike) == 1 or (alike and evaluates):
            return alike[0]
    if not evaluates:
        raise InputError(f"Data '{name}' has no split '{request.split}', only {listed(splits)}. Choose with {flag}.")
    if len(splits) != 1:
        fix = "Name a file" if request.held_out else f"Choose with {flag}"
        raise InputError(f"Data '{name}' has no validation or test split to hold out, only {listed(splits)}. {fix}.")
    return splits[0]


def split_remark(name: str, chosen: str, splits: Sequence[str], request: Request) -> list[str]:
    others = [split for split in splits if split != chosen]
    if not others and not request.held_out and request.split != HELD_OUT:
        return []
    use = "held out" if request.held_out else "read"
    return [f"Of '{name}', split '{chosen}' was {use}" + (f", and not {listed(others)}." if others else ".")]
