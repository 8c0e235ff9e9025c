"""One pass over a data set, which cuts its tokenised rows and writes them into a store with all remarks."""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from anytune.data.chat.named import ALPACA_INPUT, ALPACA_PREAMBLES
from anytune.data.conversations import Content, Conversation, PlainText, Tokenised
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import DataSettings, DroppedRow, EntryStream
from anytune.data.examples import Uncut
from anytune.data.readers.images import are_unchanged, folder_of
from anytune.data.readers.rows import BadRow, Source
from anytune.data.store import RowDigests, Store, StoreWriter, digest_of_tokens, has_labels, packed, prompt_of
from anytune.images.spans import Spans, images_digest
from anytune.recipe.objectives import rows_in_a_unit

# The stored reason for a row that has no trained token left after cutting.
CUT_OFF = "cut off"
# The prefix of a bad row's stored reason.
SKIPPED = "skipped, since "

# The wording around an Alpaca row's texts, which depends on the recipe and the template.
_WORDING = (*ALPACA_PREAMBLES, "### Instruction:", ALPACA_INPUT.strip(), "### Response:", "\n")


class _Piece:
    """An example's packed tokens. `known` is its `Uncut`, if the encoder has cut it."""

    def __init__(self, tokens: NDArray[np.uint32], known: Uncut | None = None, images: Spans = ()) -> None:
        self.tokens, self.images = tokens, images
        uncut = known or Uncut(len(tokens), digest_of_tokens(tokens), has_labels(tokens))
        self.uncut = replace(uncut, digest=uncut.digest ^ images_digest(images)) if images else uncut


class Preparation:
    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: DataSettings) -> None:
        self._entries, self._encoder, self._settings = EntryStream(sources, encoder, settings), encoder, settings
        self._sources, self._added_ids = sources, frozenset(encoder.tokenizer.added_tokens_decoder)
        self._used_ids: set[int] = set()
        self._task_columns: set[str] = set()
        # For each remark about rows: the number of rows that got it, and the first one's origin.
        self._about_rows: dict[str, list[Any]] = {}
        # Up to two of the system prompts with which chats open. None stands for a chat without one.
        self._systems: set[str | None] = set()

    def write(self, writer: StoreWriter, on_row: Callable[[], None]) -> None:
        entries, settings = self._entries, self._settings
        trains_blank = settings.blank_answers == "train"
        size = rows_in_a_unit(settings.feedback[0])
        # A bad row stands in for both sides of its pair.
        sides = (side for row in entries for side in (row, getattr(row, "rejected", row))[:size])
        with closing(self._encoder.encode_all(sides, settings.train_on, settings.cut_at, trains_blank)) as rows:
            for unit in zip(*[map(_in_one_example, rows)] * size, strict=True):
                if bad := next((row for row in unit if isinstance(row, BadRow)), None):
                    entries.refuse_unless_skipping(bad)
                    writer.leave_out(bad.origin, bad.reason if isinstance(bad, DroppedRow) else SKIPPED + bad.reason)
                else:
                    self._write_row(writer, [row for row in unit if isinstance(row, Entry)])
                on_row()
        notes = {
            "about_files": entries.remarks,
            "about_rows": self._about_rows,
            "shapes": entries.shapes,
            "class_columns": entries.class_columns,
            "shared_system": next(iter(self._systems)) if len(self._systems) == 1 else None,
            "unused": sorted(entries.unused),
            "added_ids": sorted(self._used_ids),
            "task_columns": sorted(self._task_columns),
        }
        writer.finish(
            notes | {"image_files": entries.image_files, "image_setting": self._image_setting(entries.has_images)}
        )

    def is_current(self, store: Store) -> bool:
        """Whether a store's rows would still get the same images, and the same tokens for those."""
        setting = store.notes["image_setting"]
        return setting == self._image_setting(bool(setting)) and are_unchanged(store.notes["image_files"])

    def _image_setting(self, has_images: bool) -> list[Any]:
        """Where the rows' paths start, and how images become tokens. Rows without images depend on neither."""
        if not (has_images and (model := self._encoder.model)):
            return []
        return [sorted({str(folder_of(source)) for source in self._sources}), model.processor_settings()]

    def _write_row(self, writer: StoreWriter, sides: Sequence[Entry]) -> None:
        """Writes a row's examples. Only a pair has a second side."""
        settings, row, item = self._settings, sides[0], sides[0].item
        writer.part = row.part
        is_split = isinstance(item, PlainText) and (item.is_document or settings.long_text == "split")
        kept, examples = None if is_split else settings.cut_at, [x for side in sides for x in side.examples]
        for example in examples:
            self._used_ids |= self._added_ids.intersection(itertools.islice(example.text_ids(), kept))
        pieces = [_Piece(packed(example), example.uncut, example.images) for example in examples]
        if not isinstance(item, Conversation):
            if settings.system is not None or settings.train_on == "last":
                row.remarks.add("system and train_on apply to chats; plain text and token ids train as they are")
        elif pieces and len(self._systems) < 2:
            self._systems.add(item.turns[0].content if item.turns[0].role == "system" else None)
        content = _content_digest(item) ^ _images_digest(row)
        if not all(side.examples for side in sides):
            lack = "text" if isinstance(item, PlainText) else "assistant turn"
            writer.leave_out(row.origin, f"it has no {lack} to train on")
        elif row.task is not None:
            self._task_columns.update(row.task["columns"])
            self._write_prompt(writer, row, content, pieces[0])
        elif row.is_preferred is not None:
            self._write_judged(writer, sides, content, pieces)
        elif is_split and len(pieces[0].tokens) > settings.text_length:
            row.remarks.add(f"a text of over {settings.text_length:,} tokens is split into several rows")
            for window in self._windows(pieces[0].tokens):
                self._write_pieces(writer, row, content, [_Piece(window)])
        else:
            self._write_pieces(writer, row, content, pieces)
        for remark in sorted(set().union(*(side.remarks for side in sides))):
            self._about_rows.setdefault(remark, [0, str(row.origin)])[0] += 1

    def _windows(self, tokens: NDArray[np.uint32]) -> Iterator[NDArray[np.uint32]]:
        """Splits a long text so that each token is trained once. A window opens with BOS, or the token before."""
        step = self._settings.text_length - 1
        for start in range(1, len(tokens), step):
            first = 0 if self._encoder.adds_bos else start - 1
            yield np.concatenate([tokens[first : first + 1], tokens[start : start + step]])

    def _write_pieces(self, writer: StoreWriter, row: Entry, content: int, pieces: list[_Piece]) -> None:
        """Cuts and writes a row's examples."""
        whole, starts_row = pieces[-1].uncut.digest, True
        digests = RowDigests(whole, content, whole, _images_digest(row))
        for piece in pieces:
            tokens, uncut = piece.tokens, piece.uncut
            if reason := self._why_left_out(tokens, uncut):
                writer.leave_out(row.origin, reason, uncut.length * uncut.has_labels)
            else:
                writer.keep(
                    row.origin, tokens[: self._settings.cut_at], uncut.length, digests, starts_row, images=piece.images
                )
                starts_row = False

    def _write_prompt(self, writer: StoreWriter, row: Entry, content: int, piece: _Piece) -> None:
        """A prompt is never cut. It needs room for at least one token after it."""
        tokens, uncut = piece.tokens, piece.uncut
        if uncut.length < self._settings.longest_allowed:
            digests = RowDigests(uncut.digest, content, uncut.digest, _images_digest(row))
            writer.keep(row.origin, tokens, uncut.length, digests, starts_row=True, task=row.task, images=piece.images)
        else:
            reason = self._why_left_out(tokens, Uncut(uncut.length + 1, uncut.digest, has_labels=True))
            writer.leave_out(row.origin, reason or CUT_OFF, uncut.length + 1)

    def _write_judged(self, writer: StoreWriter, sides: Sequence[Entry], content: int, pieces: list[_Piece]) -> None:
        """Cuts and writes both answers of a pair or neither, or else one labelled answer."""
        origin, cut_at, uncuts = sides[0].origin, self._settings.cut_at, [piece.uncut for piece in pieces]
        reason = next(filter(None, (self._why_left_out(piece.tokens, piece.uncut) for piece in pieces)), "")
        if len(pieces) > 1 and uncuts[0].digest == uncuts[1].digest:
            reason = "its two answers are equal"
        elif len(pieces) > 1 and not reason and len({digest_of_tokens(x.tokens[:cut_at]) for x in pieces}) == 1:
            reason = f"its two answers are equal once it is cut to {cut_at:,} tokens"
        if reason:
            writer.leave_out(origin, reason, max(uncut.length for uncut in uncuts))
            return
        whole = xxhash.xxh3_64_intdigest(repr([x.digest for x in uncuts]).encode(), seed=not sides[0].is_preferred)
        prompt = digest_of_tokens(prompt_of(pieces[0].tokens)) ^ images_digest(pieces[0].images)
        digests = RowDigests(whole, content, prompt, _images_digest(sides[0]))
        for side, piece in zip(sides, pieces, strict=True):
            tokens, length = piece.tokens[:cut_at], piece.uncut.length
            writer.keep(origin, tokens, length, digests, side is sides[0], side.is_preferred, images=piece.images)

    def _why_left_out(self, tokens: NDArray[np.uint32], uncut: Uncut) -> str:
        cut_at = self._settings.cut_at
        if not uncut.has_labels:
            return "it has no token to train on"
        if uncut.length > cut_at and self._settings.long_rows == "drop":
            return f"it has over {cut_at:,} tokens, and long_rows is 'drop'"
        return CUT_OFF if uncut.length > cut_at and not has_labels(tokens[:cut_at]) else ""


def _images_digest(row: Entry) -> int:
    return images_digest([span for _, span in row.expansions])


def _in_one_example(row: Entry | BadRow) -> Entry | BadRow:
    """Feedback judges an answer as a whole, so the answer cannot be spread over several examples."""
    if isinstance(row, Entry) and row.is_preferred is not None and len(row.examples) > 1:
        cause = "the chat template drops a part of earlier answers, so its several judged turns make no one row"
        return BadRow(row.origin, f"{cause}. Pass --train-on last")
    return row


def _content_digest(item: Content) -> int:
    """A hash of what a row says, under any chat template, system prompt, Alpaca wording or cut.

    Runs store these hashes to recognise the rows that they were trained on, so the definition is fixed.
    """
    if isinstance(item, Tokenised):
        return xxhash.xxh3_64_intdigest(array("q", item.input_ids).tobytes())
    if isinstance(item, PlainText):
        return xxhash.xxh3_64_intdigest(item.text.encode("utf-8", "surrogatepass"))
    digest = xxhash.xxh3_64()
    for turn in (turn for turn in item.turns if turn.role != "system"):
        text = turn.content
        for wording in _WORDING if turn.role == "user" else ():
            text = text.replace(wording, "")
        calls = [(call.name, call.arguments) for call in turn.calls]
        digest.update(f"\0{turn.role}\0{text}\0{calls}".encode("utf-8", "surrogatepass"))
    return digest.intdigest()
