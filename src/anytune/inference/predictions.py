"""The file of `eval --predictions`: a line for each row, written as its answer ends."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from anytune.data.readers.file_names import Request
from anytune.data.readers.hub import hub_id
from anytune.data.readers.sources import find_files
from anytune.errors import InputError, TrainingError
from anytune.notices import count, notify, printable
from anytune.recipe.schema import Recipe

_FIELDS = {"origin", "prompt", "expected", "prediction", "match", "finished"}
_LONGEST_LINE = 1 << 26


def check_predictions(file: Path, recipe: Recipe) -> None:
    """Refuse a file that cannot be written, or whose content would be a loss. Nothing on disk changes."""
    advice = "Name another file."
    try:
        if file.is_file():
            if any(file.samefile(data) for data in _data_files(recipe)):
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


def _data_files(recipe: Recipe) -> Iterable[str]:
    for entry in recipe.data or ():
        if isinstance(entry, str) and hub_id(entry) is None:
            yield from find_files(entry, Request(recipe.split, recipe.subset)).files


class Predictions:
    """Lines keep the order of the rows. One that waits for an earlier row is still written if the work stops."""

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
            # Only now, so that earlier predictions outlast a failure before the first answer. Opened anew, a file that
            # is also stdout would be written over by the result.
            self._stream = self._stream or (
                os.fdopen(os.dup(1), "wb") if _is_stdout(self._file) else self._file.open("wb")
            )
            self._stream.write(_as_line(self._waiting.pop(row)))
            self._written += 1
            self._stream.flush()
        except OSError as error:
            raise TrainingError(f"--predictions '{self._file}' cannot be written: {error.strerror}.") from error


def _as_line(values: dict[str, Any]) -> bytes:
    """Text in any script stays readable, unless it has characters that a terminal or a line reader would act on."""
    text = json.dumps(values, ensure_ascii=False)
    is_safe = printable(text) == text and len(text.splitlines()) == 1
    return (text if is_safe else json.dumps(values)).encode("utf-8") + b"\n"
