"""Marks that keep a row, a turn or a stretch of its text from being trained."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anytune.data.conversations import RowError
from anytune.data.shapes.values import by_plain_name, is_blank, parsed

# A stretch of a turn's text, and whether it is trained.
Piece = tuple[str, bool]

_SCALES = ("weight", "loss_scale", "loss_weight", "sample_weight")
_SWITCHES = ("train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask")
# These may also hold a class or a score, which is no mark.
VERDICTS = frozenset(
    {"label", "kto_tag", "correct", "is_correct", "is_good", "desirable", "thumbs_up", "approved", "accepted"}
)
_EXCLUSIONS = ("masked", "rejected", "is_rejected", "deleted", "skip", "exclude")
_DETAILS = ("train_detail", "training_detail", "train_details")
TURN_MARKS = frozenset({*_SCALES, *_SWITCHES, *_DETAILS, "label", "masked"})
ROW_MARKS = frozenset({*_SCALES, *_SWITCHES, *VERDICTS, *_EXCLUSIONS})
_LIKE_A_MARK = re.compile(r"(^|_)(train|training|loss|mask)(_|$)")

_TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "good", "correct", "chosen", "desirable", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "bad", "incorrect", "wrong", "rejected", "undesirable"), False),
    **dict.fromkeys(("falsch", "faux", "falso"), False),
}
NUMBERS = ("1", "1.0", "0", "0.0", "-1")


def _truth(name: str, value: Any) -> bool | None:
    """None for a value that is neither. Spreadsheets write true and false in their own language."""
    text = str(value).strip().lower() if isinstance(value, (str, int, float)) else ""
    # A label of "no" is a class.
    return text == "yes" if text in ("yes", "no") and name != "label" else _TRUTHS.get(text)


def is_verdict(label: Any) -> bool:
    return _truth("label", label) is not None


def _no_scale(name: str, value: Any) -> str:
    return (
        f"the {name} is {reprlib.repr(value)}, but anytune gives every trained token the same weight. Make it 1 to "
        "train, or 0 not to"
    )


def is_trained(fields: Mapping[str, Any]) -> bool:
    """Whether the marks on a turn, a part or a call let it train. A mark that cannot be honoured is refused."""
    trains = True
    for name, value in fields.items():
        if is_blank(value) or name in _DETAILS:
            continue
        if name in TURN_MARKS:
            if (truth := _truth(name, value)) is None and name != "label":
                raise RowError(_no_scale(name, value))
            trains &= truth is not (name == "masked")
        elif _LIKE_A_MARK.search(name):
            raise RowError(f"'{name}' seems to say what trains, in a form that anytune does not know. Use 'train'")
    return trains


def asks_to_train(fields: Mapping[str, Any]) -> bool:
    """Whether Axolotl would train some of this turn, whatever its role. Other trainers' marks only take away."""
    details = (x for name in _DETAILS if not is_blank(fields.get(name)) for x in parsed(name, fields[name]))
    return any(_truth(name, marks.get(name)) for marks in (fields, *details) for name in ("train", "training"))


def detailed(pieces: list[Piece], fields: Mapping[str, Any]) -> list[Piece]:
    """A turn's text, cut by Axolotl's `train_detail`. Its ranges include their end, and nothing outside them trains."""
    if not (name := next((name for name in _DETAILS if not is_blank(fields.get(name))), "")):
        return pieces
    text, details = "".join(text for text, _ in pieces), parsed(name, fields[name])
    try:
        ranges = sorted((x["begin_offset"], x["end_offset"] + 1, is_trained(x)) for x in map(by_plain_name, details))
        edges = [0, *(edge for start, end, _ in ranges for edge in (start, min(end, len(text)))), len(text)]
        cut = [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    except (AttributeError, KeyError, TypeError):
        raise RowError(
            f"'{name}' should be a list of objects with 'begin_offset', 'end_offset' and 'train', but is "
            f"{reprlib.repr(details)}"
        ) from None
    if edges != sorted(edges):
        raise RowError(f"the ranges of '{name}' overlap, or lie outside the turn's {len(text):,} characters")
    if not all(trains for _, trains in pieces):
        raise RowError(f"it has both '{name}' and marks on its parts. Keep one")
    trained = [False, *(flag for _, _, trains in ranges for flag in (trains, False))]
    return list(zip(cut, trained, strict=True))


def classes_among(rows: Iterable[tuple[Mapping[str, Any], str, str]]) -> frozenset[tuple[str, str]]:
    """The columns and values that look like marks but are classes or scores, by each row's marks, prompt and answer."""
    asked: defaultdict[tuple[str, bool | None], list[tuple[str, str]]] = defaultdict(list)
    for marks, prompt, answer in rows:
        for name in marks.keys() & VERDICTS:
            asked[name, _truth(name, marks[name])].append((prompt, answer))

    def names_one_word(pairs: Sequence[tuple[str, str]]) -> bool:
        prompts, answers = map(set, zip(*pairs, strict=True))
        return len(prompts) > 1 and len(answers) == 1 and len(answers.pop().split()) == 1

    # Among other values, 0 is just a number; but "false" is still a verdict.
    scores = {(name, number) for name, truth in asked if truth is None for number in NUMBERS}
    judged = {name for (name, _), pairs in asked.items() if not names_one_word(pairs)}
    return frozenset(scores | {(name, text) for name, _ in asked if name not in judged for text in _TRUTHS})


def why_not_trained(marks: Mapping[str, Any], classes: frozenset[tuple[str, str]]) -> str:
    """Why the marks among a row's columns drop it; "" if they do not."""
    for name, value in marks.items():
        truth, text = _truth(name, value), str(value).strip().lower()
        if truth is None and name in _SCALES and re.fullmatch(r"[\d.,e+-]+", text):
            raise RowError(f'{_no_scale(name, value)}; or if it means something else, pass --columns "ignore={name}"')
        if truth is (name in _EXCLUSIONS) and (name, text) not in classes:
            return f"its {name} is {text}"
    return ""
