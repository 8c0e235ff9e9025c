"""Reads JSON Lines row by row, keeping where each row came from."""

import codecs
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anytune.errors import InputError


@dataclass(frozen=True)
class Row:
    # Such as "chats.jsonl, line 7", for messages.
    origin: str
    fields: Mapping[str, Any]


def read_rows(sources: Sequence[str | Mapping[str, Any]]) -> list[Row]:
    """`sources` are paths, or rows handed over from Python."""
    rows: list[Row] = []
    for index, source in enumerate(sources):
        rows += _read_file(Path(source).expanduser()) if isinstance(source, str) else [Row(f"row {index + 1}", source)]
    return rows


def _read_text(path: Path) -> str:
    if path.is_dir():
        raise InputError(f"Data file '{path}' is a folder. Name a JSON Lines file; repeat --data for several.")
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Data file '{path}' cannot be read: {error.strerror}.") from error
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding} text. Save the file as UTF-8.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"'{key}' is given twice")
        fields[key] = value
    return fields


def _read_file(path: Path) -> Iterator[Row]:
    text = _read_text(path)
    if not text.strip():
        raise InputError(f"Data file '{path}' is empty.")
    advice = "Each line must be one JSON object"
    # Not splitlines(): a JSON string may hold other line separators as they are.
    for number, line in enumerate(text.split("\n"), start=1):
        # Files joined with `cat` keep their byte-order marks.
        line = line.removeprefix("\ufeff")
        if not line.strip():
            continue
        origin = f"{path}, line {number}"
        try:
            fields = json.loads(line, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise InputError(f"{origin}: not valid JSON ({error.msg}, column {error.colno}). {advice}.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin}: {error}. {advice}.") from error
        if not isinstance(fields, dict):
            raise InputError(f"{origin}: found a JSON {'array' if isinstance(fields, list) else 'value'}. {advice}.")
        yield Row(origin, fields)
