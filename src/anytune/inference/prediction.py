"""`predict`: answers every row of some data, and gives the rows back with their answers.

The data is read twice. The first reading checks every row before any weights load, and the second streams.
"""

import codecs
import fnmatch
import itertools
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import xxhash

from anytune.data.conversations import PlainText, RowError
from anytune.data.entries import sentence
from anytune.data.prompts import read_prompts
from anytune.data.readers.decoding import DataFile
from anytune.data.readers.files import FileSource
from anytune.data.readers.objects import with_columns
from anytune.data.readers.rows import BadRow, Origin, Row, quoted
from anytune.data.readers.sources import portable
from anytune.data.shapes.asking import Prompt
from anytune.data.writers import CellTooLongError, Table, check_writable, writing_rows
from anytune.errors import InputError, TrainingError
from anytune.images.spans import prefix_keys
from anytune.inference.completion import Completion
from anytune.inference.engine.rows import Request
from anytune.inference.evaluation import data_files
from anytune.inference.sampling import Sampling
from anytune.inference.schemas import grammar_for
from anytune.inference.scoring import ROWS_AT_A_TIME
from anytune.inference.trained_model import TrainedModel
from anytune.notices import count, notify, notify_once
from anytune.progress import RowProgress
from anytune.runs.atomic import LockHeldError, locked

# The columns that predict adds to a row, and whether its answer was cut off.
Answer = tuple[dict[str, Any], bool]
_LONGEST_HEADER = 1024


@dataclass(frozen=True)
class Asking:
    max_new_tokens: int
    sampling: Sampling
    schema: Mapping[str, Any] | None = None


class Predictor:
    def __init__(self, trained: TrainedModel, asking: Asking) -> None:
        self._trained, self._asking, self._given = trained, asking, trained.data_input(has_answers=False)
        self._grammar = None if asking.schema is None else grammar_for(asking.schema)
        # A schema or a temperature asks for generated answers.
        self._classes = trained.classes if asking.schema is None and not asking.sampling.temperature else None
        self.columns = {"prediction": str} | ({"confidence": float} if self._classes or trained.recipe.classify else {})
        self.table, self._longest, self.unreadable = Table(generated=["prediction"]), 0, 0
        # What the answers depend on. A run that goes on from an interrupted one must have the same.
        self._digest = xxhash.xxh3_128(
            ascii((asking, self.columns, self._classes, trained.digest(), trained.recipe.processor_args)).encode()
        )
        self._check_rows()

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def _check_rows(self) -> None:
        remarks, unasked = set[str](), list[Origin]()
        skipped = 0
        with RowProgress(None, "reading") as progress:
            for row, prompt in read_prompts(
                self._given, self._trained.encoder, self._trained.learned_shapes, notify_once
            ):
                progress.advance()
                request = self._request(row, prompt, remarks)
                if isinstance(row, BadRow):
                    self.unreadable += 1
                    continue
                self.table.add(row)
                self._digest.update(repr(request and prefix_keys(request.prompt, request.images)).encode())
                if request is None:
                    skipped, unasked = skipped + 1, unasked or [row.origin]
                else:
                    self._longest = max(self._longest, len(request.prompt) + request.max_new_tokens)
        if taken := self.columns.keys() & self.table.columns.keys():
            raise InputError(
                f"The data already has {quoted(sorted(taken))}, which predict adds. Rename or remove that."
            )
        if not self._longest:
            raise InputError("No row of the data has a prompt that can be asked. Name its column with --columns.")
        self.table.columns |= {name: {kind} for name, kind in self.columns.items()}
        for remark in sorted(remarks):
            notify(f"{remark}.")
        if skipped:
            notify(
                f"no prediction is made for {count(skipped, 'row')} with a blank or bad prompt, such as {unasked[0]}."
            )
        if self._classes:
            how = "" if self._classes.temperature else " No held-out rows have calibrated its confidence."
            notify(f"each prediction is one of {len(self._classes.labels):,} labels; --no-classify generates.{how}")
        if self.unreadable:
            notify(f"the output leaves out {count(self.unreadable, 'row')} that cannot be read.")
        if len(sources := self._given.sources) == 1 and isinstance(source := sources[0], FileSource):
            start = DataFile(source.locate(), source.name).start(4)
            self.table.has_bom = start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16))

    def _request(self, row: Row | BadRow, prompt: Prompt, remarks: set[str]) -> Request | None:
        """The row's request; None if its prompt is blank, or is bad and may be skipped."""
        trained = self._trained
        try:
            if isinstance(prompt, RowError):
                raise InputError(f"{row.origin}: {sentence(str(prompt))}")
            if prompt is None:
                return None
            asked = trained.encoder.text_ids(prompt.text) if isinstance(prompt, PlainText) else prompt
            return trained.request(str(row.origin), asked, self._asking.max_new_tokens, remarks, self._classes)
        except InputError as error:
            if self._given.settings.skip_bad_rows:
                return None
            raise InputError(f"{error} To go on without answering such rows, pass --skip-bad-rows.") from error

    def answered(self, earlier: Iterable[Answer] = ()) -> Iterator[tuple[Row, Answer]]:
        """Each row in order, with its answer. The first rows take the `earlier` answers."""
        trained, done, cut_off = self._trained, 0, 0
        rows = read_prompts(self._given, trained.encoder, trained.learned_shapes, lambda _: None)
        readable = ((row, prompt) for row, prompt in rows if isinstance(row, Row))
        for answer, (row, _) in zip(earlier, readable, strict=False):
            done, cut_off = done + 1, cut_off + answer[1]
            yield row, answer
        with RowProgress(self.table.rows - done, "predicting", is_exact=True) as progress:
            for row, answer in self._chosen(readable) if self._classes else self._generated(enumerate(readable, done)):
                cut_off += answer[1]
                progress.advance()
                yield row, answer
        if cut_off:
            notify(f"{count(cut_off, 'answer')} did not end within --max-new-tokens or the model's context.")

    def _chosen(self, rows: Iterator[tuple[Row, Prompt]]) -> Iterator[tuple[Row, Answer]]:
        while some := list(itertools.islice(rows, ROWS_AT_A_TIME)):
            requests = [self._request(row, prompt, set()) for row, prompt in some]
            chosen = iter(self._trained.choose_labels(list(filter(None, requests))) if any(requests) else ())
            for (row, _), request in zip(some, requests, strict=True):
                label, confidence = next(chosen) if request else (None, None)
                yield row, ({"prediction": label, "confidence": confidence and round(confidence, 6)}, False)

    def _generated(self, rows: Iterable[tuple[int, tuple[Row, Prompt]]]) -> Iterator[tuple[Row, Answer]]:
        trained = self._trained
        constrain = None if self._grammar is None else trained.schemas.constrain(self._grammar)
        # Rows end out of order. Each waits here with its request's index, or with None if it has no request.
        waiting: deque[tuple[Row, int | None, bool]] = deque()
        ended: dict[int | None, Completion] = {}

        def requests() -> Iterator[Request]:
            indices = itertools.count()
            for number, (row, prompt) in rows:
                request = self._request(row, prompt, set())
                is_raw = constrain is not None or isinstance(prompt, PlainText)
                waiting.append((row, next(indices) if request else None, is_raw))
                if request:
                    sampling = self._asking.sampling.for_sample(number)
                    yield replace(request, stops=trained.stops, sampling=sampling, constrain=constrain)

        def ready() -> Iterator[tuple[Row, Answer]]:
            while waiting and (waiting[0][1] is None or waiting[0][1] in ended):
                row, index, is_raw = waiting.popleft()
                yield row, self._answer(ended.pop(index, None), is_raw)

        for index, completion in trained.engine(self._longest, self.table.rows).completions(requests()):
            ended[index] = completion
            yield from ready()
        yield from ready()

    def _answer(self, completion: Completion | None, is_raw: bool) -> Answer:
        if completion is None:
            return dict.fromkeys(self.columns), False
        text, replies = completion.text, self._trained.encoder.replies
        if not is_raw:
            # An answer that is cut off may still be reasoning.
            text = (replies.turn(text) if completion.finished else replies.turn_so_far(text, True)).content
        values = {"prediction": text, "confidence": round(math.exp(sum(completion.logprobs)), 6)}
        return {name: values[name] for name in self.columns}, not completion.finished


def progress_file_of(out: Path) -> Path:
    """The file that has a line for each answer so far, until `out` is whole."""
    return out.with_name(f"{out.name}.progress")


def check_out(out: Path, overwrite: bool) -> None:
    """Refuse an output that cannot be written, or that would replace something. Nothing on disk changes."""
    check_writable(out, Table())
    if not out.parent.is_dir():
        raise InputError(f"--out '{out}' is in a folder that does not exist. Make it, or name another.")
    if out.is_dir():
        raise InputError(f"--out '{out}' is a folder. Name a file.")
    if out.exists() and not (overwrite or progress_file_of(out).exists()):
        raise InputError(f"--out '{out}' exists. Name another file, or pass --overwrite.")


def predict_to_file(trained: TrainedModel, asking: Asking, out: Path, overwrite: bool) -> int:
    """Write the rows with their answers, going on from an interrupted run if there was one. Returns their number."""
    if out.exists() and any(map(out.samefile, data_files(trained.recipe))):
        raise InputError(f"--out '{out}' is also the data. Name another file.")
    for entry in map(portable, trained.recipe.data or ()):
        if out.absolute().is_relative_to(entry) or fnmatch.fnmatch(str(out.absolute()), entry):
            raise InputError(f"--out '{out}' would become part of the data '{entry}'. Name a file elsewhere.")
    predictor = Predictor(trained, asking)
    check_writable(out, predictor.table)
    header, written = f"anytune predict {predictor.digest}\n".encode("ascii"), 0
    with _holding(out):
        progress = progress_file_of(out)
        if continues := progress.exists():
            with progress.open("rb") as file:
                continues = file.readline(_LONGEST_HEADER) == header
            if not (continues or overwrite):
                raise InputError(
                    f"--out '{out}' was interrupted, and had other prompts, another model or other settings. "
                    "Run that command again to finish it, or pass --overwrite to start anew."
                )
        # The weights load first, so that a failure there replaces nothing.
        trained.network()
        with progress.open("r+b" if continues else "w+b") as file:
            file.write(header)
            file.flush()
            earlier = _Earlier(file)
            try:
                with writing_rows(out, predictor.table) as write:
                    for row, answer in predictor.answered(earlier):
                        if written >= earlier.count:
                            file.write(json.dumps(answer).encode("ascii") + b"\n")
                            file.flush()
                        write(replace(row, fields={**row.fields, **answer[0]}))
                        written += 1
            except CellTooLongError as error:
                others = (out.with_name(f"{out.stem}-{number}.jsonl") for number in itertools.count(1))
                other = next(x for x in others if not (x.exists() or progress_file_of(x).exists()))
                raise InputError(
                    f"In row {written + 1:,} of '{out}', {error} To go on with the answers so far, rename "
                    f"'{progress}' to '{progress_file_of(other).name}' and pass --out '{other}'."
                ) from error
            except BaseException:
                notify(f"'{out}' has {written:,} of {count(predictor.table.rows, 'row')}. The same command goes on.")
                raise
        progress.unlink()
    return written


class _Earlier:
    """The answers in a progress file. Afterwards the file stands at the end of the last whole one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count = file, 0

    def __iter__(self) -> Iterator[Answer]:
        while True:
            start, line = self._file.tell(), self._file.readline()
            try:
                columns, is_cut_off = json.loads(line if line.endswith(b"\n") else b"")
            except (ValueError, TypeError):
                self._file.truncate(self._file.seek(start))
                break
            self.count += 1
            yield columns, is_cut_off
        if self.count:
            notify(f"going on after the {count(self.count, 'row')} that an earlier run answered.")


@contextmanager
def _holding(out: Path) -> Iterator[None]:
    """Keep other processes from writing this output meanwhile, and explain a failure to write it."""
    try:
        with locked(out.with_name(f"{out.name}.lock"), "anytune predict"):
            yield
    except LockHeldError as error:
        raise InputError(
            f"--out '{out}' is being written by another process. Wait for it, or name another file."
        ) from error
    except OSError as error:
        raise TrainingError(f"--out '{out}' cannot be written: {error.strerror}.") from error


def predict_rows(trained: TrainedModel, asking: Asking, data: Any) -> Any:
    """The data with its answers: a table of the kind that was given, or else a list of rows."""
    predictor = Predictor(trained, asking)
    rows = [{**row.fields, **columns} for row, (columns, _) in predictor.answered()]
    if hasattr(data, "shape") and data.shape[0] == len(rows):
        table = with_columns(data, {name: [row[name] for row in rows] for name in predictor.columns})
        return rows if table is None else table
    if isinstance(data, list) and len(data) == len(rows) and all(isinstance(x, Mapping) for x in data):
        # The readers turn a value such as a date into text.
        return [row | dict(given) for given, row in zip(data, rows, strict=True)]
    return rows
