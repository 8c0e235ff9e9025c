"""Writes the rows' tokens into a store, and keeps account of all that is decided on the way."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.content_digest import content_digest
from anytune.data.conversations import Conversation, PlainText
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import DroppedRow, Entries
from anytune.data.examples import Uncut
from anytune.data.readers.rows import BadRow, Source
from anytune.data.settings import Settings
from anytune.data.store import StoreWriter, digest_of_tokens, has_target, packed

# The reason for a row that cutting leaves without a target.
CUT_OFF = "cut off"
# Starts the reason for a bad row.
SKIPPED = "skipped, since "


class Preparation:
    """One pass over the data."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: Settings) -> None:
        self._entries, self._encoder, self._settings = Entries(sources, encoder, settings), encoder, settings
        self._added_ids = frozenset(encoder.tokenizer.added_tokens_decoder)
        self._used_ids: set[int] = set()
        # For each remark about rows: how many it fits, and the first.
        self._about_rows: dict[str, list[Any]] = {}
        # Up to two of those with which chats open. None stands for no system prompt.
        self._systems: set[str | None] = set()

    def write(self, writer: StoreWriter, on_row: Callable[[], None]) -> None:
        entries, settings = self._entries, self._settings
        trains_blank = settings.blank_answers == "train"
        with closing(self._encoder.encode_all(entries, settings.train_on, settings.cut_at, trains_blank)) as rows:
            for row in rows:
                if isinstance(row, BadRow):
                    entries.refuse_unless_skipping(row)
                    writer.leave_out(row.origin, row.reason if isinstance(row, DroppedRow) else SKIPPED + row.reason)
                else:
                    self._write_entry(writer, row)
                on_row()
        notes = {
            "about_files": entries.remarks,
            "about_rows": self._about_rows,
            "shapes": entries.shapes,
            "shared_system": next(iter(self._systems)) if len(self._systems) == 1 else None,
            "unused": sorted(entries.unused),
            "added_ids": sorted(self._used_ids),
        }
        writer.finish(notes)

    def _write_entry(self, writer: StoreWriter, row: Entry) -> None:
        settings, item = self._settings, row.item
        goes_on = isinstance(item, PlainText) and (item.is_document or settings.long_text == "split")
        kept = None if goes_on else settings.cut_at
        for example in row.examples:
            self._used_ids |= self._added_ids.intersection(itertools.islice(example.input_ids, kept))
        pieces = list(map(packed, row.examples))
        if not isinstance(item, Conversation):
            if settings.system is not None or settings.train_on == "last":
                row.remarks.add("system and train_on apply to chats; plain text and token ids train as they are")
        elif pieces and len(self._systems) < 2:
            self._systems.add(item.turns[0].content if item.turns[0].role == "system" else None)
        content = content_digest(item)
        if not pieces:
            lack = "text" if isinstance(item, PlainText) else "assistant turn"
            writer.leave_out(row.origin, f"it has no {lack} to train on")
        elif goes_on and len(pieces[0]) > settings.text_length:
            row.remarks.add(f"a text of over {settings.text_length:,} tokens goes on in further rows")
            for window in self._windows(pieces[0]):
                self._write_pieces(writer, row, content, [window], [None])
        else:
            self._write_pieces(writer, row, content, pieces, [example.uncut for example in row.examples])
        for remark in sorted(row.remarks):
            self._about_rows.setdefault(remark, [0, str(row.origin)])[0] += 1

    def _windows(self, tokens: NDArray[np.uint32]) -> Iterator[NDArray[np.uint32]]:
        """Each token is a target once. What stands before a window's first target is BOS, or else the token before."""
        step = self._settings.text_length - 1
        for start in range(1, len(tokens), step):
            first = 0 if self._encoder.adds_bos else start - 1
            yield np.concatenate([tokens[first : first + 1], tokens[start : start + step]])

    def _write_pieces(
        self, writer: StoreWriter, row: Entry, content: int, pieces: list[NDArray[np.uint32]], known: list[Uncut | None]
    ) -> None:
        most, starts_row = self._settings.cut_at, True
        wholes = [y or Uncut(len(x), digest_of_tokens(x), has_target(x)) for x, y in zip(pieces, known, strict=True)]
        for tokens, whole in zip(pieces, wholes, strict=True):
            if not whole.has_target:
                writer.leave_out(row.origin, "it has no token to train on")
            elif whole.length > most and self._settings.long_rows == "drop":
                writer.leave_out(row.origin, f"it has over {most:,} tokens, and long_rows is 'drop'", whole.length)
            elif not has_target(tokens[:most]):
                writer.leave_out(row.origin, CUT_OFF, whole.length)
            else:
                writer.keep(row.origin, tokens[:most], whole.length, (wholes[-1].digest, content), starts_row)
                starts_row = False
