"""An assistant's turn, from its text, its reasoning and its calls, each with what of it is trained."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from anytune.data.conversations import Call, RowError, Span, Turn
from anytune.data.shapes.masks import Piece


def answer(content: str, reasoning: str = "") -> Turn:
    """An assistant's turn, whose reasoning may also stand in its text. A prompt may have opened the tag for it."""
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
    """Those within the characters from `start` to `end`, counted from `start`."""
    spans, position = [], 0
    for trains, run in itertools.groupby((piece for piece in pieces if piece[0]), key=lambda piece: piece[1]):
        first, position = max(position, start), position + sum(len(text) for text, _ in run)
        if not trains and first < (last := position if end is None else min(position, end)):
            spans.append((first - start, last - start))
    return tuple(spans)


def masked_answer(texts: Sequence[Piece], thoughts: Sequence[Piece], calls: Sequence[Call]) -> Turn:
    """The end token trains if what comes just before it does."""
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
