"""Watches the columns that no shape has a place for, in case one of them is what the answers depend on."""

from collections import Counter
from typing import Any

from anytune.data.readers.rows import Row
from anytune.data.shapes.interpreter import Meaning
from anytune.data.shapes.masks import ROW_MARKS
from anytune.data.shapes.names import (
    PARAGRAPH,
    SENTENCE,
    has_words,
    is_copied,
    is_id,
    is_label,
    is_metadata,
    looks_like_id,
    texts_in,
)

# Enough rows to judge a column by.
_ENOUGH = 64
_MOST_COLUMNS = 200


class Leftovers:
    """Of one file. A column is suspect if it mostly holds prose that the chat lacks, or if it is all that tells
    apart rows with one prompt and different answers."""

    def __init__(self) -> None:
        self._rows: Counter[str] = Counter()
        self._telling: Counter[str] = Counter()
        # For each column and prompt, the first answer and value.
        self._seen: dict[tuple[str, int], tuple[int, int]] = {}
        # For each column, the first row in which it told.
        self._first: dict[str, Row] = {}

    def add(self, row: Row, meaning: Meaning) -> bool:
        """Whether enough rows have now shown a column to be suspect."""
        is_shown = False
        for name, value in meaning.leftovers.items():
            is_open = self._rows[name] < _ENOUGH and (name in self._rows or len(self._rows) < _MOST_COLUMNS)
            if is_open and not is_id(name) and name not in ROW_MARKS:
                self._rows[name] += 1
                if self._tells(name, value, *meaning.exchange):
                    self._telling[name] += 1
                    self._first.setdefault(name, row)
                is_shown |= self._rows[name] == _ENOUGH and self._is_suspect(name)
        return is_shown

    def suspects(self) -> dict[str, Row]:
        """Each with a row that shows why."""
        return {name: row for name, row in self._first.items() if self._is_suspect(name)}

    def _is_suspect(self, name: str) -> bool:
        return 2 * self._telling[name] >= self._rows[name]

    def _tells(self, name: str, value: Any, prompt: str, answer: str) -> bool:
        is_described = is_metadata(name) or is_label(name)
        prose = [text for text in texts_in(value) if has_words(text, SENTENCE) and not is_copied(text, prompt + answer)]
        if prose and (
            not is_described or (isinstance(value, str) and has_words(value, PARAGRAPH) and _may_be_read(name))
        ):
            return True
        now = hash(answer), hash(str(value))
        first = self._seen.setdefault((name, hash(prompt)), now)
        is_cause = bool(prose) or not (is_described or looks_like_id(value))
        return is_cause and first[0] != now[0] and first[1] != now[1]


def _may_be_read(name: str) -> bool:
    """A paragraph under these names may be the passage that a question is about."""
    return name.lower().endswith(("source", "sources", "notes", "note", "comment", "info", "section", "chunk", "page"))
