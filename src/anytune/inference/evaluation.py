"""What `anytune eval` reports beside the loss: exact match, a file of predictions, and rows that were trained on."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from anytune.data.chat.generation import ReplyParser
from anytune.data.conversations import Conversation, Turn
from anytune.data.dataset import Dataset, build_dataset, hold_out
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import EntryStream
from anytune.data.readers.file_names import SplitRequest
from anytune.data.readers.hub import hub_id
from anytune.data.readers.rows import Origin
from anytune.data.readers.sources import find_files, is_pipe
from anytune.data.splits import DataInput, encoder_for
from anytune.data.store import StoredExamples
from anytune.data.writers import as_json_line
from anytune.errors import InputError, TrainingError
from anytune.inference.completion import Completion
from anytune.model_types import Tokenizer
from anytune.models.loading.source import ModelSource
from anytune.notices import count, notify
from anytune.progress import RowProgress
from anytune.recipe import TOKENIZER_KEYS
from anytune.recipe.mixing import keys_of, split_and_range
from anytune.recipe.schema import Recipe
from anytune.runs.folder import UNKNOWN_ROWS, read_digests
from anytune.runs.format_1 import candidate_recipes
from anytune.runs.record import RECIPE_FILE
from anytune.runs.saved_recipe import recipe_for

# The fields of a line in the file of predictions.
_FIELDS = {"origin", "prompt", "expected", "prediction", "match", "finished"}
_LONGEST_LINE = 1 << 26


@dataclass(frozen=True)
class Question:
    origin: str
    # The row's chat up to its last answer.
    chat: Conversation
    # That answer, without its reasoning.
    expected: str


class Judge(Protocol):
    """Measures a model by an objective other than SFT."""

    @property
    def recipe(self) -> Recipe: ...

    @property
    def reading(self) -> Mapping[str, Any]:
        """The `DataSettings` with which that objective reads rows."""
        ...

    def figures(self, dataset: Dataset) -> dict[str, float]:
        """The objective's loss and metrics. The model has not been loaded yet."""
        ...


def questions_in(given: DataInput, examples: StoredExamples, encoder: Encoder) -> list[Question]:
    """A question for each row that these examples come from."""
    kept, questions = _origins(examples), []
    for row in EntryStream(given.sources, encoder, given.settings):
        if isinstance(row, Entry) and row.origin in kept:
            turns = row.item.turns if isinstance(row.item, Conversation) else ()
            if row.task:
                turns = (*turns, Turn("assistant", answer)) if (answer := row.task["answer"]) else ()
            last = max((index for index, turn in enumerate(turns) if turn.is_answer), default=0)
            if not (last and isinstance(row.item, Conversation)):
                raise InputError(f"{row.origin}: --generate needs a prompt and an answer in every row.")
            expected = turns[last].content.strip()
            if turns[last].calls:
                rendered = encoder.last_answer(replace(row.item, turns=turns[: last + 1]))
                expected = encoder.replies.turn(rendered).content
            questions.append(Question(str(row.origin), replace(row.item, turns=turns[:last]), expected))
    return questions


def exact_match(
    questions: Sequence[Question], answers: Iterable[tuple[int, Completion]], replies: ReplyParser, file: Path | None
) -> float:
    """The share of answers, each with its question's index, that equal the expected one. Each is written to `file`."""
    matches = unfinished = 0
    with (
        _PredictionsFile(file, len(questions)) as lines,
        RowProgress(len(questions), "generating", is_exact=True) as progress,
    ):
        for row, completion in answers:
            question, prediction = questions[row], replies.turn(completion.text).content
            is_match = prediction == question.expected
            line = {"origin": question.origin, "prompt": question.chat.turns[-1].text, "expected": question.expected}
            lines.add(row, line | {"prediction": prediction, "match": is_match, "finished": completion.finished})
            matches, unfinished = matches + is_match, unfinished + (not completion.finished)
            progress.advance()
    if unfinished:
        notify(f"{count(unfinished, 'answer')} did not end within --max-new-tokens or the model's context.")
    return matches / len(questions)


def check_predictions(file: Path, recipe: Recipe) -> None:
    """Refuse a --predictions file that cannot be written, or that holds something else. Nothing on disk changes."""
    advice = "Name another file."
    try:
        if file.is_file():
            if any(file.samefile(data) for data in data_files(recipe)):
                raise InputError(f"--predictions '{file}' is also the data. {advice}")
            with file.open("r+b") as stream:
                if not _starts_predictions(stream.readline(_LONGEST_LINE)):
                    raise InputError(f"--predictions '{file}' exists, and does not hold predictions. {advice}")
        elif file.is_dir():
            raise InputError(f"--predictions '{file}' is a folder. Name a file.")
        # Anything else that exists is a pipe or a device, which may be opened only once.
        elif not file.exists():
            file.touch()
            file.resolve().unlink()
    except OSError as error:
        raise InputError(f"--predictions '{file}' cannot be written: {error.strerror}. {advice}") from error


def _starts_predictions(line: bytes) -> bool:
    try:
        return not line or json.loads(line).keys() == _FIELDS
    except (ValueError, AttributeError, RecursionError):
        return False


def _is_stdout(file: Path) -> bool:
    try:
        return os.path.samestat(file.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def data_files(recipe: Recipe) -> Iterable[str]:
    for entry in recipe.data or ():
        if isinstance(entry, str) and hub_id(entry) is None:
            keys = {"split": recipe.split, "subset": recipe.subset, **keys_of(entry)}
            yield from find_files(entry, SplitRequest(split_and_range(keys["split"])[0], keys["subset"])).files


class _PredictionsFile:
    """Writes a line for each row, in the rows' order. Lines that wait for an earlier row are written on exit."""

    def __init__(self, file: Path | None, rows: int) -> None:
        self._file, self._rows = file, rows
        self._stream: IO[bytes] | None = None
        self._waiting: dict[int, dict[str, Any]] = {}
        self._written = 0

    def __enter__(self) -> Self:
        return self

    def add(self, row: int, line: dict[str, Any]) -> None:
        if self._file is not None:
            self._waiting[row] = line
            while self._written in self._waiting:
                self._write(self._written)

    def __exit__(self, *_: object) -> None:
        try:
            for row in sorted(self._waiting):
                self._write(row)
        finally:
            if self._stream is not None:
                # Every line was flushed, or its failure has been raised.
                with suppress(OSError):
                    self._stream.close()
        if 0 < self._written < self._rows:
            notify(f"'{self._file}' has the answers to {self._written:,} of {count(self._rows, 'row')}.")

    def _write(self, row: int) -> None:
        assert self._file is not None
        try:
            # The file opens late, so that its earlier content outlasts a failure before the first completion. A file
            # that is also stdout must share its descriptor, or eval's result would overwrite the lines.
            self._stream = self._stream or (
                os.fdopen(os.dup(1), "wb") if _is_stdout(self._file) else self._file.open("wb")
            )
            self._stream.write(as_json_line(self._waiting.pop(row)))
            self._written += 1
            self._stream.flush()
        except OSError as error:
            raise TrainingError(f"--predictions '{self._file}' cannot be written: {error.strerror}.") from error


def training_digests(
    run: Path, record: Mapping[str, Any], source: ModelSource, tokenizer: Callable[[], Tokenizer], evaluated: Recipe
) -> NDArray[np.uint64] | None:
    """The digests of a run's training rows; None if they cannot be had. `tokenizer` loads the run's.

    If the run saved no digests, its data is read again: from the recipe's paths, or else from the `evaluated` data's.
    """
    if (digests := read_digests(run)) is not None or not (run / RECIPE_FILE).is_file():
        return digests
    recipe = recipe_for(run / RECIPE_FILE, {})
    text = record.get("identity", {}).get("started")
    started = datetime.fromisoformat(text) if text else None
    # The run's tokenizer already has the template that was trained.
    encoder = encoder_for(recipe.model_copy(update=dict.fromkeys(TOKENIZER_KEYS)), tokenizer(), started, model=source)
    recipe = recipe.model_copy(update={"eval_data": None})
    for candidate in (recipe, *candidate_recipes(recipe), recipe.model_copy(update={"data": evaluated.data})):
        data = candidate.data
        # A pipe gives its rows once, and a Hub data set's training split may take long to download.
        if not all(isinstance(entry, str) and hub_id(entry) is None and not is_pipe(entry) for entry in data or [None]):
            continue
        try:
            given = DataInput.of(candidate, source)
            rows = build_dataset(given.sources, encoder, given.settings).examples
            rows = rows if recipe.eval_split is None else hold_out(rows, recipe.eval_split)[0]
        except InputError:
            continue
        if rows.fingerprint() == record.get("data", {}).get("fingerprint"):
            own = rows.column("content_digest")
            return np.concatenate([own, UNKNOWN_ROWS]) if recipe.init_adapter else own
    return None


def count_trained_on(name: str, evaluated: StoredExamples, digests: NDArray[np.uint64] | None) -> dict[str, int]:
    """eval's `rows` and `rows_trained_on`; neither if a count of 0 would only mean that nothing is known."""
    digests = UNKNOWN_ROWS if digests is None else digests
    rows, seen = _origins(evaluated), _origins(evaluated.where(np.isin(evaluated.column("content_digest"), digests)))
    if seen:
        notify(
            f"'{name}' was trained on {len(seen):,} of these {count(len(rows), 'row')}, so its figures are "
            "not those of held-out rows."
        )
    if len(seen) < len(rows) and np.isin(UNKNOWN_ROWS, digests).any():
        notify(f"training rows of '{name}', or of its start, are not at hand, so any among these are not counted.")
        if not seen:
            return {}
    return {"rows": len(rows), "rows_trained_on": len(seen)}


def _origins(examples: StoredExamples) -> set[Origin]:
    return set(map(examples.store.origin, examples.records))
