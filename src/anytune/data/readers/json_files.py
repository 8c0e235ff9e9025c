"""Reads JSON Lines and JSON. The file's content, not its name, says which of the two it is.

Every value is decoded by the standard library. `_Cursor` only steps over the brackets and commas between rows, so that
a large array streams. Streaming parsers refuse NaN, raw tabs and trailing commas, and give no line numbers.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from anytune.data.readers.decoding import DAMAGED, is_damaged, lines_of, with_line_feeds
from anytune.data.readers.file_names import kind_of_split, words_of
from anytune.data.readers.rows import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Origin,
    ReadOptions,
    Row,
    UnreadableRowError,
    WrittenFloat,
    is_turn,
    normalised,
    quoted,
    word_set,
)
from anytune.errors import InputError

# White space, the byte-order marks that `cat` leaves, and the end-of-file mark that `copy` leaves.
BLANK = " \t\r\n\ufeff\x1a"
_FENCE = re.compile(r"```+[A-Za-z0-9]*")
_BEFORE_A_VALUE = re.compile(f"[{BLANK}]*(?:{_FENCE.pattern}[{BLANK}]*)?")
_BETWEEN_ROWS = re.compile(f"[{BLANK},]*")
_OBJECT_ON_A_LINE = re.compile(r"[\r\n]\ufeff?\{[^\r\n]*\}[ \t]*(?:[\r\n]|$)")
# Beside a list of rows, a key with one of these words may belong to every row, so it is no metadata.
_FOR_EVERY_ROW = word_set("system prompt instruction instructions prefix suffix definition template tools")

_CONTAINERS = frozenset({dict, list})
_KINDS = {list: "array", str: "string", bool: "boolean", type(None): "null"}

# A Markdown fence is blank too: answers copied from a chat have one around them.
_BLANKS = re.compile(f"[{BLANK}]+|{_FENCE.pattern}")
# More characters than a fence has, or than any word or escape that a block's end could cut in two.
_LOOKAHEAD = 32


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise UnreadableRowError(f"{quoted([repeated])} is given twice. Keep one")
    return fields


def _constant(written: str) -> WrittenFloat | None:
    # Python writes a data frame's missing value as NaN.
    return None if written == "NaN" else WrittenFloat(written)


# Not strict, since a tab or a form feed that is typed into a string can mean nothing else.
DECODER = json.JSONDecoder(
    object_pairs_hook=_without_repeats, parse_float=WrittenFloat, parse_constant=_constant, strict=False
)

# Finds a value's shape and its end, even if `DECODER` refuses its keys or numbers.
_SKIMMER = json.JSONDecoder(parse_int=str, strict=False)

DECODING_ERRORS = (ValueError, RecursionError, UnreadableRowError)


def _row_from(value: Any, written: str, origin: Origin) -> Row | BadRow:
    """Checks a decoded value, whose source text is `written`, and makes it a row."""
    if is_damaged(written):
        return BadRow(origin, DAMAGED)
    if type(value) is not dict:
        kind = _KINDS.get(type(value), "number")
        example = '{"messages": [...]}' if kind == "array" else '{"text": "..."}'
        return BadRow(origin, f"found a JSON {kind}. Each row must be one JSON object, such as {example}")
    if len(written) > 2 * MAX_DEPTH and _is_too_deep(value, MAX_DEPTH):
        return BadRow(origin, TOO_DEEP)
    return Row(origin, value)


def _is_too_deep(container: Any, levels_left: int) -> bool:
    if not levels_left:
        return True
    # This runs for every row, and any() is slower.
    for member in container.values() if type(container) is dict else container:
        if type(member) in _CONTAINERS and _is_too_deep(member, levels_left - 1):
            return True
    return False


def reason_for(error: Exception, column: int | None = None) -> str:
    """Explains one of `DECODING_ERRORS` to a user, with the fix."""
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')}, column {column or error.pos + 1}"
        if error.doc[error.pos : error.pos + 1] in ("'", "\u201c", "\u201d"):
            return f'not valid JSON ({cause}). Use straight double quotes, as in {{"text": "..."}}'
        if re.search(r",\s*[\]}]", error.doc[max(error.pos - 20, 0) : error.pos + 2]):
            return f"not valid JSON ({cause}). Remove the comma before the closing bracket"
        if error.doc.startswith(("//", "/*", "#"), error.pos):
            return f"not valid JSON ({cause}). JSON has no comments, so remove this one"
        return f"not valid JSON ({cause}). Each row must be one JSON object; check its quotes, commas and brackets"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, UnreadableRowError):
        return str(error)
    return "a number has thousands of digits. Put it in quotes"


class _Cursor:
    """Walks through a JSON document that may not fit in memory, and decodes one value at a time."""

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
        """Steps over the next character if it is this one, and returns whether it was."""
        is_next = self.peek() == character
        self._position += 1 if is_next else 0
        return is_next

    def value(self) -> tuple[Any, str]:
        """Returns the next value and its text. For a value that is valid JSON but refused, it returns the exception."""
        self.peek()
        decoder, refusal = DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self._text, self._position)
                # A number may go on in the next block.
                if end + _LOOKAHEAD <= len(self._text) or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                if not (_may_be_cut_off(error) and self._read_more()):
                    raise self._invalid(error) from error
            except DECODING_ERRORS as error:
                if decoder is _SKIMMER:
                    raise self.error(reason_for(error)) from error
                decoder, refusal = _SKIMMER, error
        if end - self._position > MAX_ROW_CHARACTERS:
            raise self.error(TOO_LONG)
        written = self._text[self._position : end]
        self._move_to(end)
        return refusal or value, written

    def members(self, closer: str) -> Iterator[None]:
        """Call after an opening bracket. Yields before each member, which the caller must then read."""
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
        """Doubles the buffer, so that a long value is decoded only a few times. Returns False at the file's end."""
        held = len(self._text) - self._position
        if held > MAX_ROW_CHARACTERS + _LOOKAHEAD:
            raise self.error(f"{TOO_LONG}. From pandas, save with orient='records'")
        pieces, size = [], 0
        for block in self._blocks:
            pieces.append(block)
            size += len(block)
            if size > min(held, MAX_ROW_CHARACTERS + _LOOKAHEAD - held):
                break
        if size:
            self._dropped_columns = self._column()
            self._text, self._position = "".join([self._text[self._position :], *pieces]), 0
        return size > 0


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    """Whether decoding may have failed only because the text ends too soon."""
    return error.pos + _LOOKAHEAD > len(error.doc) or error.msg.startswith("Unterminated string")


def is_json(head: str) -> bool:
    """Whether a file's first megabyte holds JSON objects, with no prose around them."""
    text = _from_first_value(head)
    if not re.match(r'(\[\s*)?\{\s*"', text):
        return False
    try:
        _, end = _SKIMMER.raw_decode(text)
    except json.JSONDecodeError as error:
        return _may_be_cut_off(error)
    except RecursionError:
        return True
    return _from_first_value(text[end:])[:1] in ("", "{", "[", ",")


def read_json(name: str, head: str, rest: Iterable[str], options: ReadOptions) -> Iterator[Row | BadRow]:
    """Reads a file whose text is `head` and then `rest`. The head decides the layout."""
    blocks = itertools.chain([head], rest)
    text = _from_first_value(head)
    wrapper = _wrapping_key(name, text, options)
    if wrapper is None and _has_a_row_per_line(name, text):
        # A CR is blank to JSON, so it ends lines only in a file that has no line feeds.
        is_old_mac = "\r" in text and "\n" not in text.rstrip()
        return _read_lines(name, with_line_feeds(blocks) if is_old_mac else blocks)
    cursor = _Cursor(name, with_line_feeds(blocks))
    return _read_values(cursor, options) if wrapper is None else _read_wrapped(cursor, wrapper, options)


def _from_first_value(text: str) -> str:
    return _BEFORE_A_VALUE.sub("", text, count=1)


def _has_a_row_per_line(name: str, text: str) -> bool:
    """Whether a file that starts with this text is JSON Lines."""
    try:
        first, end = _SKIMMER.raw_decode(text)
    except RecursionError:
        return True
    except json.JSONDecodeError as error:
        if re.match(r"\[|\{\s*?[\r\n]", text):
            return False
        # The first row is broken, or longer than the text.
        is_one_long_line = "\n" not in text.rstrip() and ".jsonl" in name.lower()
        return is_one_long_line or not _may_be_cut_off(error) or bool(_OBJECT_ON_A_LINE.search(text))
    if isinstance(first, list) and _holds_rows(first[:1] or [{}]):
        return False
    is_one_line = "\n" not in text[:end] and ("\r" not in text[:end] or "\n" in text.rstrip())
    return is_one_line and bool(_from_first_value(text[end:]))


def _read_lines(name: str, blocks: Iterable[str]) -> Iterator[Row | BadRow]:
    place = f"{name}, line"
    for number, line in lines_of(blocks, BLANK + ","):
        origin = Origin(place, number)
        if line is None:
            yield BadRow(origin, TOO_LONG)
            continue
        line = line.rstrip(BLANK)
        rows, end = [], 0
        try:
            # Joining files that lack a last line end puts two rows on a line.
            while end < len(line):
                start = end if line[end] == "{" else _BETWEEN_ROWS.match(line, end).end()  # type: ignore[union-attr]
                if start == len(line):
                    break
                value, end = DECODER.raw_decode(line, start)
                rows.append(_row_from(value, line[start:end], origin))
                if type(rows[-1]) is BadRow:
                    rows = rows[-1:]
                    break
        except DECODING_ERRORS as error:
            if not _FENCE.fullmatch(line.strip()):
                yield BadRow(origin, DAMAGED if is_damaged(line) else reason_for(error))
            continue
        yield from rows


def _read_values(cursor: _Cursor, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Reads arrays of rows, and single rows, that follow one another."""
    is_first = True
    while cursor.peek():
        if cursor.takes("["):
            yield from _read_array(cursor)
        else:
            row = _next_row(cursor, Origin(f"{cursor.name}, line", cursor.line))
            if is_first and isinstance(row, Row) and not cursor.peek() and (records := _from_columns(row)):
                options.remark(f"'{cursor.name}' was read as a data frame saved column by column.")
                yield from records
            else:
                yield row
        cursor.takes(",")
        is_first = False


def _read_array(cursor: _Cursor) -> Iterator[Row | BadRow]:
    place, previous_line = f"{cursor.name}, line", cursor.line
    for index, _ in enumerate(cursor.members("]"), start=1):
        line = cursor.line
        # A line alone does not find a row in an array that is all one line.
        yield _next_row(cursor, Origin(place, line) if line > previous_line else Origin(f"{place} {line}, item", index))
        previous_line = line


def _next_row(cursor: _Cursor, origin: Origin) -> Row | BadRow:
    value, written = cursor.value()
    return BadRow(origin, reason_for(value)) if isinstance(value, Exception) else _row_from(value, written, origin)


def _from_columns(row: Row) -> list[Row]:
    """The rows of pandas' default layout, {"column": {"0": value, "1": value}}. Empty for any other object."""
    columns = list(row.fields.values())
    if not columns or not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return []
    if not all(label.isdecimal() for label in columns[0]):
        return []
    place = f"{row.origin}, item"
    return [
        Row(Origin(place, number), {name: column[label] for name, column in row.fields.items()})
        for number, label in enumerate(columns[0], start=1)
    ]


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and not is_turn(value[0])


def _wrapping_key(name: str, text: str, options: ReadOptions) -> str | None:
    """The key of the rows in a file such as {"data": [...]}, judged by the file's first megabyte."""
    cursor, lists = _Cursor(name, [text]), []
    if not cursor.takes("{"):
        return None
    try:
        for _ in cursor.members("}"):
            key = cursor.key()
            if normalised(key) in options.known_columns:
                return None
            if not cursor.takes("["):
                cursor.value()
                continue
            for index, _ in enumerate(cursor.members("]")):
                if _holds_rows([cursor.value()[0]]) and index == 0:
                    lists.append(key)
        if cursor.peek():
            return None
    except InputError:
        # The object goes on beyond the text, or is broken, which reading it will say.
        if _OBJECT_ON_A_LINE.search(text) and cursor.line <= 2:
            return None
    if len(lists) > 1 or (lists and kind_of_split(lists[0]) not in (None, "train")):
        raise _several_lists(name, lists)
    return lists[0] if lists else None


def _read_wrapped(cursor: _Cursor, wrapper: str, options: ReadOptions) -> Iterator[Row | BadRow]:
    """Reads the rows under `wrapper`. The object's other keys must be metadata."""
    options.remark(f"'{cursor.name}' is one object, so its rows were taken from {quoted([wrapper])} alone.")
    cursor.takes("{")
    is_read = False
    for _ in cursor.members("}"):
        key = cursor.key()
        if key == wrapper and not is_read and cursor.takes("["):
            yield from _read_array(cursor)
            is_read = True
        elif _holds_rows(value := cursor.value()[0]):
            raise _several_lists(cursor.name, [wrapper, key])
        elif value and (normalised(key) in options.known_columns or _FOR_EVERY_ROW.intersection(words_of(key))):
            raise InputError(
                f"Data file '{cursor.name}' has {quoted([key])} beside the rows under {quoted([wrapper])}, and it may "
                "belong to each of them. Put it into the rows, or save the list as a file of its own."
            )
    if cursor.peek():
        raise cursor.error(f"more follows the object that holds {quoted([wrapper])}. Save each as a file of its own")


def _several_lists(name: str, keys: list[str]) -> InputError:
    return InputError(
        f"Data file '{name}' keeps rows under {quoted(keys)}, so it is unclear which to use. "
        "Save the list that you want as a file of its own."
    )
