"""Walks through a JSON document that may not fit in memory, decoding one value at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from anytune.data.readers.json_values import BLANK, DECODER, DECODING_ERRORS, SKIMMER, reason_for
from anytune.data.readers.rows import MOST_CHARACTERS, TOO_LONG
from anytune.errors import InputError

# A Markdown fence is blank too: answers copied from a chat have one around them.
_BLANKS = re.compile(f"[{BLANK}]+|```+[A-Za-z0-9]*")
# Longer than a fence, and than any word or escape that a block's end could cut in two.
_LOOKAHEAD = 32


class Cursor:
    def __init__(self, name: str, blocks: Iterable[str]) -> None:
        self.name = name
        self.line = 1
        self._blocks = iter(blocks)
        self._text = ""
        self._position = 0
        self._dropped_columns = 0

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            if self._position + _LOOKAHEAD > len(self._text) and self._read_more():
                continue
            blank = _BLANKS.match(self._text, self._position)
            if blank is None:
                return self._text[self._position : self._position + 1]
            self._move_to(blank.end())

    def takes(self, character: str) -> bool:
        is_next = self.peek() == character
        self._position += is_next
        return is_next

    def value(self) -> tuple[Any, str]:
        """The next value and its text. In place of one that is well formed but refused stands the exception."""
        self.peek()
        decoder, refusal = DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._position)
                # A number may go on in the next block.
                if end + _LOOKAHEAD <= len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                if not (may_be_cut_off(error) and self._read_more()):
                    raise self._invalid(error) from error
            except DECODING_ERRORS as error:
                if decoder is SKIMMER:
                    raise self.error(reason_for(error)) from error
                decoder, refusal = SKIMMER, error
        if end - self._position > MOST_CHARACTERS:
            raise self.error(TOO_LONG)
        written = self._text[self._position : end]
        self._move_to(end)
        return refusal or value, written

    def members(self, closer: str) -> Iterator[None]:
        """After an opening bracket, stops before each member, which the caller then takes."""
        while not self.takes(closer):
            if not self.peek():
                raise self.error(f"the file ends before its closing '{closer}'. Copy or export it again")
            yield
            if not self.takes(",") and self.peek() not in (closer, ""):
                raise self.error(f"not valid JSON (expecting ',' or '{closer}'). Add what is missing")

    def key(self) -> str:
        key, _ = self.value()
        if not isinstance(key, str) or not self.takes(":"):
            raise self.error("not valid JSON (expecting a name in quotes and ':'). Add what is missing")
        return key

    def error(self, reason: str) -> InputError:
        return InputError(f"{self.name}, line {self.line}: {reason}.")

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        first_line = self.line
        self._move_to(error.pos)
        reason = reason_for(error, self._column() + 1)
        return self.error(reason + (f". The row starts on line {first_line}" if first_line < self.line else ""))

    def _column(self) -> int:
        line_start = self._text.rfind("\n", 0, self._position) + 1
        return self._position - line_start + (0 if line_start else self._dropped_columns)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is decoded only a few times. At the end, changes nothing."""
        held = len(self._text) - self._position
        if held > MOST_CHARACTERS + _LOOKAHEAD:
            raise self.error(f"{TOO_LONG}. From pandas, save with orient='records'")
        pieces, size = [], 0
        for block in self._blocks:
            pieces.append(block)
            size += len(block)
            if size > min(held, MOST_CHARACTERS + _LOOKAHEAD - held):
                break
        if size:
            self._dropped_columns = self._column()
            self._text, self._position = "".join([self._text[self._position :], *pieces]), 0
        return size > 0


def may_be_cut_off(error: json.JSONDecodeError) -> bool:
    return error.pos + _LOOKAHEAD > len(error.doc) or error.msg.startswith("Unterminated string")
