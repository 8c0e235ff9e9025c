"""Reads the marks that keep a row, a turn or a part of its text from being trained, and builds answers with them.

A mark is a field such as `weight: 0`, `train: false` or `masked: true`, as other trainers and vendors write them.
"""

import itertools
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from anytune.data.conversations import Call, RowError, Span, Turn
from anytune.data.readers.rows import word_set
from anytune.data.shapes.values import is_blank, normalise_keys, parsed

# A stretch of a turn's text, and whether it is trained.
Piece = tuple[str, bool]

_SCALES = ("weight", "loss_scale", "loss_weight", "sample_weight")
_SWITCHES = (
    *("train", "training", "trainable", "use_for_training", "learn", "include"),
    *("loss", "loss_mask", "step_loss_mask"),
)
# These columns say whether the answer is good, unless they hold a class or a score.
VERDICTS = word_set("label labels kto_tag correct correct? is_correct is_good desirable thumbs_up approved accepted")
# Verdicts that are feedback on an answer. The others more often say that a row was filtered out.
FEEDBACK = word_set("label labels kto_tag desirable thumbs_up")
_EXCLUSIONS = word_set("masked rejected is_rejected deleted is_deleted skip exclude ignore do_not_train")
_DETAILS = ("train_detail", "training_detail", "train_details")
ROW_MARKS = frozenset({*_SCALES, *_SWITCHES, *VERDICTS, *_EXCLUSIONS})
TURN_MARKS = ROW_MARKS | set(_DETAILS)
_LIKE_A_MARK = re.compile(r"(^|_)(train|training|loss|(?<!attention_)mask)(_|$)")

_TRUTHS = {
    **dict.fromkeys(("true", "1", "1.0", "good", "correct", "chosen", "desirable", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "bad", "incorrect", "wrong", "rejected", "undesirable"), False),
    **dict.fromkeys(("falsch", "faux", "falso"), False),
}
NUMBERS = ("1", "1.0", "0", "0.0", "-1")


def _as_bool(name: str, value: Any) -> bool | None:
    """A mark's value as true or false, or None if it is neither. Spreadsheets write both in their own language."""
    text = str(value).strip().lower() if isinstance(value, (str, int, float)) else ""
    # A label of "no" is a class.
    return text[0] == "y" if text in ("yes", "no", "y", "n") and "label" not in name else _TRUTHS.get(text)


def as_truth(value: Any) -> bool | None:
    """Like `_as_bool`, where "yes" and "no" cannot be classes."""
    return _as_bool("", value)


def is_mark(name: str, value: Any) -> bool:
    """Whether a field has a mark's name, and is true or false."""
    return name in ROW_MARKS and _as_bool(name, value) is not None


def _forbids(name: str, value: Any, advice: str = "") -> bool:
    """Whether a field says not to train. A field that says something else about training is refused."""
    if name in ROW_MARKS and (truth := _as_bool(name, value)) is not None:
        return truth is (name in _EXCLUSIONS)
    if name in _SCALES and (name != "weight" or re.fullmatch(r"[\d.,e+-]+", str(value))):
        raise RowError(
            f"the {name} is {reprlib.repr(value)}, but anytune gives every trained token the same weight. Make it 1 "
            f"to train, or 0 not to{advice}"
        )
    is_switch = isinstance(value, (list, tuple)) or _as_bool(name, value) is not None or str(value).startswith("[")
    if is_switch and _LIKE_A_MARK.search(name):
        raise RowError(
            f"'{name}' seems to say what trains, in a form that anytune does not know. Give each turn a true or false "
            f"'train'{advice}"
        )
    return False


def is_trained(fields: Mapping[str, Any]) -> bool:
    """Whether the marks on a turn, a part or a call let it train."""
    marks = {name: value for name, value in fields.items() if name not in _DETAILS and not is_blank(value)}
    return not [name for name, value in marks.items() if _forbids(name, value)]


def asks_to_train(fields: Mapping[str, Any]) -> bool:
    """Whether Axolotl would train some of this turn, whatever its role. Other trainers' marks only mask."""
    details = (x for name in _DETAILS if not is_blank(fields.get(name)) for x in parsed(name, fields[name]))
    return any(_as_bool(name, marks.get(name)) for marks in (fields, *details) for name in ("train", "training"))


def split_by_detail(pieces: list[Piece], fields: Mapping[str, Any]) -> list[Piece]:
    """Splits a turn's text by Axolotl's `train_detail`, whose ranges include their end. The rest is masked."""
    if not (name := next((name for name in _DETAILS if not is_blank(fields.get(name))), "")):
        return pieces
    text, details = "".join(text for text, _ in pieces), parsed(name, fields[name])
    try:
        ranges = sorted((x["begin_offset"], x["end_offset"] + 1, is_trained(x)) for x in map(normalise_keys, details))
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


@lru_cache(maxsize=4096)
def may_be_mark(name: str) -> bool:
    return name in ROW_MARKS or _LIKE_A_MARK.search(name) is not None


def classes_among(rows: Iterable[tuple[Mapping[str, Any], str, str]]) -> frozenset[str]:
    """The columns in which 0 is a class or a score, and not a mark, from each row's marks, prompt and answer.

    Such a column has other numbers than 0 and 1 too, or it just numbers a few answers of one word.
    """
    asked: defaultdict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for marks, prompt, answer in rows:
        for name in marks.keys() - _SCALES:
            if re.fullmatch(r"-?[\d.]+", number := str(marks[name])[:40].strip()):
                asked[name, number].append((prompt, answer))

    def names_one_word(pairs: Sequence[tuple[str, str]]) -> bool:
        prompts, answers = map(set, zip(*pairs, strict=True))
        return len(prompts) > 1 and len(answers) == 1 and len(answers.pop().split()) == 1

    judged = {name for (name, _), pairs in asked.items() if name not in VERDICTS or not names_one_word(pairs)}
    return frozenset(name for name, number in asked if number not in NUMBERS or name not in judged)


def verdict_among(marks: Mapping[str, Any], classes: frozenset[str], is_expected: bool) -> tuple[str, bool] | None:
    """The column that says whether a row's answer is good, and what it says. If one `is_expected`, "no" is no class."""
    for name in sorted(marks.keys() & VERDICTS, key=lambda name: (name not in FEEDBACK, name)):
        truth = as_truth(marks[name]) if is_expected else _as_bool(name, marks[name])
        if truth is not None and not (name in classes and str(marks[name]).strip() in NUMBERS):
            return name, truth
    return None


def as_label(name: str, value: Any) -> bool:
    """The value of the column that `columns` names as the label."""
    if (truth := as_truth(value)) is None:
        raise RowError(f"'{name}' should be true or false, but is {reprlib.repr(value)}")
    return truth


def why_not_trained(marks: Mapping[str, Any], classes: frozenset[str]) -> str:
    """Why the marks among a row's columns drop the row, or "" if they do not."""
    for name, value in marks.items():
        text = str(value)[:40].strip().lower()
        advice = f'; or if it means something else, pass --columns "ignore={name}"' if name.isidentifier() else ""
        if not (name in classes and text in NUMBERS) and _forbids(name, value, advice):
            return f"its {name} is {text}"
    return ""


def answer(content: str, reasoning: str = "") -> Turn:
    """An assistant's turn, with any reasoning before `</think>` taken out of `content`. `<think>` may be absent."""
    before, closing, after = content.partition("</think>")
    thought = before.lstrip().removeprefix("<think>").strip()
    if not closing and before.lstrip().startswith("<think>"):
        raise RowError("an answer opens <think> and never closes it, so it seems to have been cut short")
    if not closing or "<think>" in thought:
        if "</think>" in reasoning or "<think>" in reasoning:
            reasoning = reasoning.strip().removeprefix("<think>").removesuffix("</think>").strip()
        return Turn("assistant", content, reasoning)
    if reasoning.strip():
        raise RowError("an answer has reasoning both in a field and between think tags. Keep one")
    end = len(before.rstrip())
    opening, text = before[: end - len(thought)], after.lstrip()
    return Turn("assistant", text, thought, (opening, content[end : len(content) - len(text)]))


def untrained_spans(pieces: Sequence[Piece], start: int = 0, end: int | None = None) -> tuple[Span, ...]:
    """The masked spans of the joined pieces between `start` and `end`, counted from `start`."""
    spans, position = [], 0
    for trains, run in itertools.groupby((piece for piece in pieces if piece[0]), key=lambda piece: piece[1]):
        first, position = max(position, start), position + sum(len(text) for text, _ in run)
        if not trains and first < (last := position if end is None else min(position, end)):
            spans.append((first - start, last - start))
    return tuple(spans)


def masked_answer(texts: Sequence[Piece], thoughts: Sequence[Piece], calls: Sequence[Call]) -> Turn:
    """An assistant's turn from pieces that may be masked. The end token trains if the piece before it does."""
    if len(texts) == 1 and texts[0][1] and not (thoughts or calls):
        return answer(texts[0][0])
    content = "".join(text for text, _ in texts)
    turn = answer(content, "".join(text for text, _ in thoughts))
    if calls:
        turn = replace(turn, calls=tuple(calls))
    flags = [trains for text, trains in (*thoughts, *texts) if text.strip()] + [call.is_trained for call in calls]
    if all(flags) and (flags or all(trains for _, trains in texts)):
        return turn
    if not any(flags):
        return replace(turn, use="masked")
    if turn.think_tags:
        start = len(turn.think_tags[0])
        masks = untrained_spans(texts, start, start + len(turn.reasoning))
        reasoning_flags = {True} if not masks else {False} if masks == ((0, len(turn.reasoning)),) else {True, False}
    else:
        reasoning_flags = {trains for text, trains in thoughts if text.strip()}
    if len(reasoning_flags) > 1:
        raise RowError("only a part of its reasoning is marked as not trained. Mark all of it, or none")
    untrained = untrained_spans(texts, len(content) - len(turn.content))
    return replace(turn, untrained=untrained, trains_reasoning=False not in reasoning_flags, trains_ending=flags[-1])
