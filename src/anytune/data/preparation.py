"""Streams rows from their sources into a store, and keeps account of all that it decides on the way."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.chat.choice import writes_alpaca
from anytune.data.conversations import Conversation, PlainText, RowError
from anytune.data.encoder import Encoder, Entry
from anytune.data.readers.rows import BadRow, Item, Passage, Reading, Row, Source
from anytune.data.shapes.interpreter import MAPPED, Interpreter, Meaning, ShapeError
from anytune.data.store import StoreWriter, digest_of_tokens, packed, target_places
from anytune.errors import InputError

# The reason for a row that max_length leaves without a target.
CUT_OFF = "cut off"
# Starts the reason for a bad row.
SKIPPED = "skipped, since "
_NO_COLUMNS_IN_TEXT = "columns is set, but this file is plain text. If it is a table, name it .csv or .tsv."
_MOST_COLUMNS_NAMED = 50
# Without max_length, plain text goes on in a further row after so many tokens.
USUAL_LENGTH = 2048
# Stands for the context of a model that has no limit. The store counts tokens in 32 bits.
_UNLIMITED = 2**31


@dataclass(frozen=True)
class Settings:
    """The keys of a recipe that decide a row's tokens."""

    max_length: int | None
    system: str | None = None
    train_on: str = "assistant"
    columns: Mapping[str, str] | None = None
    # Off where the columns were named for other data, such as those of a run.
    needs_columns: bool = True
    max_rows: int | None = None
    skip_bad_rows: bool = False
    encoding: str | None = None
    long_text: str = "split"
    blank_answers: str = "drop"
    alpaca_preamble: bool = False
    # The model's, if it has a limit.
    context: int | None = None

    @property
    def cut_at(self) -> int:
        """The most tokens that a row keeps."""
        return self.max_length or self.context or _UNLIMITED

    @property
    def text_length(self) -> int:
        """The tokens in each row of a text that goes on in further rows."""
        return self.max_length or min(USUAL_LENGTH, self.cut_at)


class Preparation:
    """One pass over the data."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: Settings) -> None:
        self._sources, self._encoder, self._settings = sources, encoder, settings
        self._interpreter = Interpreter(
            settings.columns, settings.system, settings.alpaca_preamble, writes_alpaca(encoder.tokenizer)
        )
        self._added_ids = frozenset(encoder.tokenizer.added_tokens_decoder)
        self._shapes: Counter[str] = Counter()
        self._unused: set[str] = set()
        self._used_ids: set[int] = set()
        self._about_files: list[str] = []
        # For each remark about rows: how many it fits, and the first.
        self._about_rows: dict[str, list[Any]] = {}
        self._lack_of_columns = ""
        # Up to two of those with which chats open. None stands for no system prompt.
        self._systems: set[str | None] = set()
        self._mapped_files: set[str] = set()
        # Each with what its first row lacks.
        self._unmapped_files: dict[str, str] = {}

    def entries(self) -> Iterator[Entry | BadRow]:
        for item in self.items():
            row = self._entry(item)
            if isinstance(row, BadRow):
                self._refuse_unless_skipping(row)
            yield row

    def items(self) -> Iterator[Item]:
        reading = Reading(self._about_files.append, frozenset(self._interpreter.known_columns), self._settings.encoding)
        items = itertools.chain.from_iterable(source.read(reading) for source in self._sources)
        return itertools.islice(items, self._settings.max_rows)

    def _entry(self, item: Item) -> Entry | BadRow:
        if isinstance(item, BadRow):
            return item
        if isinstance(item, Passage):
            self._shapes["text"] += 1
            if self._interpreter.maps_columns and not self._lack_of_columns:
                self._lack_of_columns = f"{item.origin}: {_NO_COLUMNS_IN_TEXT}"
            return Entry(item.origin, PlainText(item.text, is_document=True, ends=item.is_last))
        try:
            meaning = self._interpreter.interpret(item.fields)
        except RowError as error:
            if isinstance(error, ShapeError) and not (self._shapes or self._settings.skip_bad_rows):
                raise InputError(f"{item.origin}: {_sentence(str(error))}") from error
            return BadRow(item.origin, str(error))
        if self._interpreter.maps_columns and (lack := self._lack_in_a_mapped_file(item, meaning)):
            return BadRow(item.origin, lack)
        self._shapes[meaning.shape] += 1
        if len(self._unused) < _MOST_COLUMNS_NAMED:
            self._unused |= meaning.unused
        return Entry(item.origin, meaning.item)

    def _lack_in_a_mapped_file(self, row: Row, meaning: Meaning) -> str:
        """A file may do without the named columns, and so may a chat. Any other row would train another column."""
        place = row.origin.place
        if meaning.shape == MAPPED:
            self._mapped_files.add(place)
            if place in self._unmapped_files:
                raise InputError(self._unmapped_files[place])
            return ""
        if self._lack_of_columns and (meaning.is_chat or place in self._unmapped_files):
            return ""
        lack = self._interpreter.lack_of_column(row.fields)
        self._lack_of_columns = self._lack_of_columns or f"{row.origin}: {_sentence(lack)}"
        if not meaning.is_chat:
            if place in self._mapped_files:
                return lack
            self._unmapped_files.setdefault(place, f"{row.origin}: {_sentence(lack)}")
        return ""

    def _refuse_unless_skipping(self, row: BadRow) -> None:
        if not self._settings.skip_bad_rows:
            raise InputError(f"{row.origin}: {_sentence(row.reason)} To leave out such rows, pass --skip-bad-rows.")

    def write(self, writer: StoreWriter, on_row: Callable[[], None]) -> None:
        settings = self._settings
        with closing(self._encoder.encode_all(self.entries(), settings.train_on, settings.cut_at)) as rows:
            for row in rows:
                if isinstance(row, BadRow):
                    self._refuse_unless_skipping(row)
                    writer.leave_out(row.origin, SKIPPED + row.reason)
                else:
                    self._write_entry(writer, row)
                on_row()
        if settings.needs_columns and self._lack_of_columns and MAPPED not in self._shapes:
            raise InputError(self._lack_of_columns)
        about = {"about_files": self._about_files, "about_rows": self._about_rows, "shapes": self._shapes}
        shared_system = next(iter(self._systems)) if len(self._systems) == 1 else None
        writer.finish(
            about
            | {"shared_system": shared_system, "unused": sorted(self._unused), "added_ids": sorted(self._used_ids)}
        )

    def _write_entry(self, writer: StoreWriter, row: Entry) -> None:
        settings, pieces = self._settings, list(map(packed, row.examples))
        is_text = isinstance(row.item, PlainText)
        goes_on = isinstance(row.item, PlainText) and (row.item.is_document or settings.long_text == "split")
        if is_text and (settings.system is not None or settings.train_on == "last"):
            row.remarks.add("plain text trains whole and as it is; system and train_on apply to chats")
        if isinstance(row.item, Conversation) and len(self._systems) < 2:
            self._systems.update(turn.content if turn.role == "system" else None for turn in row.item.turns[:1])
        if not pieces:
            writer.leave_out(row.origin, f"it has no {'text' if is_text else 'assistant turn'} to train on")
        elif goes_on and len(pieces[0]) > settings.text_length:
            row.remarks.add(f"a text of over {settings.text_length:,} tokens goes on in further rows")
            for window in self._windows(pieces[0]):
                self._write_pieces(writer, row, [window])
        else:
            self._write_pieces(writer, row, pieces)
        kept = None if goes_on else settings.cut_at
        for example in row.examples:
            self._used_ids |= self._added_ids.intersection(example.input_ids[:kept])
        for remark in sorted(row.remarks):
            self._about_rows.setdefault(remark, [0, str(row.origin)])[0] += 1

    def _windows(self, tokens: NDArray[np.uint32]) -> Iterator[NDArray[np.uint32]]:
        """Each token is a target once. What stands before a window's first target is BOS, or else the token before."""
        step = self._settings.text_length - 1
        for start in range(1, len(tokens), step):
            first = 0 if self._encoder.adds_bos else start - 1
            yield np.concatenate([tokens[first : first + 1], tokens[start : start + step]])

    def _write_pieces(self, writer: StoreWriter, row: Entry, pieces: list[NDArray[np.uint32]]) -> None:
        most, starts_row = self._settings.cut_at, True
        digest = digest_of_tokens(pieces[-1])
        for tokens in pieces:
            if not len(targets := target_places(tokens)):
                writer.leave_out(row.origin, "it has no token to train on")
            elif targets[0] >= most:
                writer.leave_out(row.origin, CUT_OFF, len(tokens))
            else:
                writer.keep(row.origin, tokens[:most], len(tokens), digest, starts_row)
                starts_row = False


def _sentence(reason: str) -> str:
    return reason if reason.endswith("?") else f"{reason}."
