"""Scores greedy answers against the last answer of each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anytune.data.conversations import Conversation
from anytune.data.dataset import Dataset
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import Entries
from anytune.data.splits import Input
from anytune.errors import InputError
from anytune.inference.answering import Answerer, Prompt
from anytune.inference.predictions import Predictions
from anytune.notices import count, notify
from anytune.progress import RowProgress


@dataclass(frozen=True)
class Question:
    origin: str
    # Up to its last answer.
    chat: Conversation
    # That answer, without its reasoning.
    expected: str


def questions_in(given: Input, dataset: Dataset, encoder: Encoder) -> list[Question]:
    """One for each kept row."""
    kept, questions = set(map(dataset.examples.store.origin, dataset.examples.records)), []
    for row in Entries(given.sources, encoder, given.settings):
        if isinstance(row, Entry) and row.origin in kept:
            turns = row.item.turns if isinstance(row.item, Conversation) else ()
            last = max((index for index, turn in enumerate(turns) if turn.is_answer), default=0)
            if not (last and isinstance(row.item, Conversation)):
                raise InputError(f"{row.origin}: --generate needs a prompt and an answer in every row.")
            expected = turns[last].content.strip()
            if turns[last].calls:
                written = encoder.last_answer(replace(row.item, turns=turns[: last + 1]))
                expected = encoder.replies.turn(written).content
            questions.append(Question(str(row.origin), replace(row.item, turns=turns[:last]), expected))
    return questions


def exact_match(answerer: Answerer, asked: Sequence[tuple[Question, Prompt]], file: Path | None) -> float:
    """The share of answers that match. Each is also written to `file`."""
    questions, prompts = zip(*asked, strict=True)
    if answerer.why_not_batched and len(questions) > 1:
        notify(f"rows are answered one at a time, which is slower: {answerer.why_not_batched}.")
    matches = unfinished = 0
    with (
        Predictions(file, len(questions)) as lines,
        RowProgress(len(questions), "answering", is_exact=True) as progress,
    ):
        for row, written in answerer.answers(prompts):
            question, prediction = questions[row], answerer.replies.turn(written.text).content
            is_match = prediction == question.expected
            line = {"origin": question.origin, "prompt": question.chat.turns[-1].content, "expected": question.expected}
            lines.add(row, line | {"prediction": prediction, "match": is_match, "finished": written.finished})
            matches, unfinished = matches + is_match, unfinished + (not written.finished)
            progress.advance()
    if unfinished:
        notify(f"{count(unfinished, 'answer')} did not end within --max-new-tokens or the model's context.")
    return matches / len(questions)
