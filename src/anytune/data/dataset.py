"""Tokenises a data set into a store, and reports every row that was cut, dropped or skipped.

All remarks go into the store beside the tokens, so a start from the cache reports just what the first start did.
"""

import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from anytune.data.chat.named import ALPACA_INPUT, ALPACA_PREAMBLES
from anytune.data.conversations import Content, Conversation, PlainText, Tokenised
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import DataSettings, DroppedRow, EntryStream
from anytune.data.examples import Uncut
from anytune.data.readers.rows import BadRow, Source
from anytune.data.store import (
    RowDigests,
    Store,
    StoredExamples,
    StoreWriter,
    cached_store,
    digest_of_tokens,
    has_labels,
    packed,
)
from anytune.errors import InputError
from anytune.notices import count

# The data is refused if max_length cuts off the whole answer of more than this share and this number of rows.
_MAX_CUT_OFF_SHARE, _MAX_CUT_OFF_ROWS = 0.1, 4

# The stored reason for a row that has no trained token left after cutting.
_CUT_OFF = "cut off"
# The prefix of a bad row's stored reason.
_SKIPPED = "skipped, since "

# The wording around an Alpaca row's texts, which depends on the recipe and the template.
_WORDING = (*ALPACA_PREAMBLES, "### Instruction:", ALPACA_INPUT.strip(), "### Response:", "\n")


@dataclass(frozen=True)
class Listing:
    """The rows that were cut, dropped or skipped, as `verb` says."""

    verb: str
    rows: StoredExamples
    settings: DataSettings

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def heading(self) -> str:
        """The words that follow the number of rows in a report."""
        if self.verb != "cut":
            return f"{self.verb}:"
        longest, context = self.rows.column("full_length").max(), self.settings.context
        if context and longest > context:
            return f"cut (the longest has {longest:,} tokens, and the model's context is {context:,}):"
        return f"cut (the longest needs --max-length {longest}):"

    def __iter__(self) -> Iterator[str]:
        """Yields a line for each row, with its origin and the reason."""
        store, cut_at, is_given = self.rows.store, self.settings.cut_at, self.settings.max_length
        limit = "max_length" if is_given else "the model's context"
        for record in self.rows.records:
            reason, length = store.notes["reasons"][store.index["reason"][record]], store.index["full_length"][record]
            if reason == _CUT_OFF:
                of = "" if is_given else " of"
                reason = f"{limit}{of} {cut_at:,} cuts off all its trained tokens; it needs {length:,}"
            reason = reason.removeprefix(_SKIPPED) or f"{length:,} tokens, and {limit} is {cut_at:,}"
            yield f"{store.origin(record)}: {reason}"


class Dataset:
    """The examples that train, and an account of the rows that do not train as they stand."""

    def __init__(self, store: Store, settings: DataSettings, was_cached: bool) -> None:
        self.settings, self.was_cached, self._notes = settings, was_cached, store.notes
        every = StoredExamples(store, np.arange(len(store.index)))
        reasons, numbers = store.notes["reasons"], store.index["reason"]
        is_bad = np.array([reason.startswith(_SKIPPED) for reason in reasons])[numbers]
        self.examples = every.where(numbers == 0)
        self._cut_off = every.where(np.array([reason == _CUT_OFF for reason in reasons])[numbers])
        cut = self.examples.where(self.examples.column("full_length") > self.examples.column("length"))
        self.cut = Listing("cut", cut, settings)
        self.dropped = Listing("dropped", every.where((numbers > 0) & ~is_bad), settings)
        self.skipped = Listing("skipped", every.where(is_bad), settings)
        self.listings = self.cut, self.dropped, self.skipped

    @property
    def shapes(self) -> dict[str, int]:
        return self._notes["shapes"]

    @property
    def class_columns(self) -> dict[str, str] | None:
        """The columns that `classify` chose, if it had to."""
        return self._notes["class_columns"]

    @property
    def added_ids(self) -> frozenset[int]:
        """The ids of the special and added tokens that the rows use."""
        return frozenset(self._notes["added_ids"])

    @property
    def shared_system(self) -> str | None:
        """The system prompt with which every chat opens, or None if they have no single one."""
        return self._notes["shared_system"]

    def share_with(self, remark: str) -> float:
        """The share of the chats that got this remark."""
        chats = sum(rows for shape, rows in self.shapes.items() if shape != "text")
        return self._notes["about_rows"].get(remark, [0])[0] / max(chats, 1)

    def duplicates(self) -> int:
        """The number of rows that have the same tokens as an earlier row."""
        digests = self.examples.row_digests()
        return len(digests) - len(np.unique(digests))

    def remarks(self) -> list[str]:
        remarks = list(dict.fromkeys(self._notes["about_files"]))
        # These are metadata, copies or ignored. A file with an unused column that may carry the task is refused.
        if unused := self._notes["unused"]:
            remarks.append(f"columns not used: {', '.join(unused)}.")
        for remark, (rows, first) in self._notes["about_rows"].items():
            more = f", and {count(rows - 1, 'more row')}" if rows > 1 else ""
            remarks.append(f"{remark} ({first}{more}).")
        return remarks

    def require_usable(self, about: str = "") -> None:
        """Raises InputError, with `about` before the reason, if the data cannot be trained on."""
        if reason := self.why_unusable():
            raise InputError(about + reason)

    def why_unusable(self) -> str:
        """Why the data cannot be trained on, or "" if it can."""
        context = self.settings.context
        lost, kept, needed = len(self._cut_off), len(self.examples), self._cut_off.column("full_length")
        is_many = lost > kept or (lost > _MAX_CUT_OFF_ROWS and lost > _MAX_CUT_OFF_SHARE * (lost + kept))
        if not kept and not lost:
            first = next(iter(self.skipped or self.dropped), "The data has no rows")
            return f"No row has a trainable token. {first.rstrip('.')}."
        if self.settings.max_length is None:
            return self._why_too_long()
        if kept and (not is_many or self.settings.skip_bad_rows):
            return ""
        advice = f"Pass --max-length {needed.max()} to keep them whole"
        if context and needed.max() > context:
            fit = needed[needed <= context]
            fix = f"Pass --max-length {fit.max()} to keep {len(fit):,} of them" if len(fit) else "Shorten them"
            advice = f"They need up to {needed.max():,} tokens, and the model's context is {context:,}. {fix}"
        cause = (
            f"max_length {self.settings.cut_at:,} cuts off the whole answer of {lost:,} of "
            f"{count(lost + kept, 'row')}, such as {self._cut_off.store.origin(self._cut_off.records[0])}"
        )
        if kept:
            return f"{cause}. {advice}, or pass --skip-bad-rows to leave them out."
        return f"No row has a trainable token: {cause}. {advice}."

    def _why_too_long(self) -> str:
        """Why the data is refused without max_length, or "". The model's context may then cut only a few rows."""
        store, context = self.examples.store, self.settings.context
        records = np.sort(np.concatenate([self.cut.rows.records, self._cut_off.records]))
        cut, rows = store.count_rows(records), store.count_rows(np.concatenate([records, self.examples.records]))
        if cut <= _MAX_CUT_OFF_SHARE * rows:
            return ""
        cut_them = f"Pass --max-length {context} to cut them, or use" if self.examples else "Shorten them, or use"
        return (
            f"{'' if self.examples else 'No row has a trainable token: '}{cut:,} of {count(rows, 'row')}, such as "
            f"{store.origin(records[0])}, would be cut at the model's context of {context:,} tokens; the longest has "
            f"{store.index['full_length'][records].max():,}. {cut_them} --rope-scaling or a model with a "
            "longer context."
        )


def build_dataset(
    sources: Sequence[Source], encoder: Encoder, settings: DataSettings, on_row: Callable[[], None] = lambda: None
) -> Dataset:
    """Reads and tokenises the sources, or takes their tokens from the cache. `on_row` reports progress."""
    identity = encoder.identity()
    store, was_cached = cached_store(
        lambda: ascii(([source.digest() for source in sources], identity, settings)),
        lambda writer: _Preparation(sources, encoder, settings).write(writer, on_row),
    )
    return Dataset(store, settings, was_cached)


def hold_out(examples: StoredExamples, share: float) -> tuple[StoredExamples, StoredExamples]:
    """Splits off held-out examples by their hash, so seed and order do not matter and duplicates stay together."""
    digests = examples.column("row_digest")
    distinct = np.unique(digests)
    if len(distinct) < 2:
        raise InputError(f"eval_split {share} needs at least 2 different rows, and the data has 1. Leave it out.")
    is_held = digests < distinct[min(max(round(len(distinct) * share), 1), len(distinct) - 1)]
    return examples.where(~is_held), examples.where(is_held)


def count_shared(training: StoredExamples, held_out: StoredExamples) -> int:
    """The number of held-out examples whose row is in the training data too."""
    return int(np.isin(held_out.column("row_digest"), training.row_digests()).sum())


class _Preparation:
    """One pass over the data, which writes its tokens and remarks into a store."""

    def __init__(self, sources: Sequence[Source], encoder: Encoder, settings: DataSettings) -> None:
        self._entries, self._encoder, self._settings = EntryStream(sources, encoder, settings), encoder, settings
        self._added_ids = frozenset(encoder.tokenizer.added_tokens_decoder)
        self._used_ids: set[int] = set()
        # For each remark about rows: the number of rows that got it, and the first one's origin.
        self._about_rows: dict[str, list[Any]] = {}
        # Up to two of the system prompts with which chats open. None stands for a chat without one.
        self._systems: set[str | None] = set()

    def write(self, writer: StoreWriter, on_row: Callable[[], None]) -> None:
        entries, settings = self._entries, self._settings
        trains_blank = settings.blank_answers == "train"
        with closing(self._encoder.encode_all(entries, settings.train_on, settings.cut_at, trains_blank)) as rows:
            for row in rows:
                if isinstance(row, BadRow):
                    entries.refuse_unless_skipping(row)
                    writer.leave_out(row.origin, row.reason if isinstance(row, DroppedRow) else _SKIPPED + row.reason)
                else:
                    self._write_entry(writer, row)
                on_row()
        notes = {
            "about_files": entries.remarks,
            "about_rows": self._about_rows,
            "shapes": entries.shapes,
            "class_columns": entries.class_columns,
            "shared_system": next(iter(self._systems)) if len(self._systems) == 1 else None,
            "unused": sorted(entries.unused),
            "added_ids": sorted(self._used_ids),
        }
        writer.finish(notes)

    def _write_entry(self, writer: StoreWriter, row: Entry) -> None:
        settings, item = self._settings, row.item
        is_split = isinstance(item, PlainText) and (item.is_document or settings.long_text == "split")
        kept = None if is_split else settings.cut_at
        for example in row.examples:
            self._used_ids |= self._added_ids.intersection(itertools.islice(example.input_ids, kept))
        pieces = list(map(packed, row.examples))
        if not isinstance(item, Conversation):
            if settings.system is not None or settings.train_on == "last":
                row.remarks.add("system and train_on apply to chats; plain text and token ids train as they are")
        elif pieces and len(self._systems) < 2:
            self._systems.add(item.turns[0].content if item.turns[0].role == "system" else None)
        content = _content_digest(item)
        if not pieces:
            lack = "text" if isinstance(item, PlainText) else "assistant turn"
            writer.leave_out(row.origin, f"it has no {lack} to train on")
        elif is_split and len(pieces[0]) > settings.text_length:
            row.remarks.add(f"a text of over {settings.text_length:,} tokens is split into several rows")
            for window in self._windows(pieces[0]):
                self._write_pieces(writer, row, content, [window], [None])
        else:
            self._write_pieces(writer, row, content, pieces, [example.uncut for example in row.examples])
        for remark in sorted(row.remarks):
            self._about_rows.setdefault(remark, [0, str(row.origin)])[0] += 1

    def _windows(self, tokens: NDArray[np.uint32]) -> Iterator[NDArray[np.uint32]]:
        """Splits a long text so that each token is trained once. A window opens with BOS, or the token before."""
        step = self._settings.text_length - 1
        for start in range(1, len(tokens), step):
            first = 0 if self._encoder.adds_bos else start - 1
            yield np.concatenate([tokens[first : first + 1], tokens[start : start + step]])

    def _write_pieces(
        self, writer: StoreWriter, row: Entry, content: int, pieces: list[NDArray[np.uint32]], known: list[Uncut | None]
    ) -> None:
        """Cuts and writes a row's packed examples. `known` has an `Uncut` for each that the encoder has cut."""
        cut_at, starts_row = self._settings.cut_at, True
        uncuts = [y or Uncut(len(x), digest_of_tokens(x), has_labels(x)) for x, y in zip(pieces, known, strict=True)]
        digests = RowDigests(uncuts[-1].digest, content)
        for tokens, uncut in zip(pieces, uncuts, strict=True):
            is_cut = uncut.length > cut_at
            if not uncut.has_labels:
                writer.leave_out(row.origin, "it has no token to train on")
            elif is_cut and self._settings.long_rows == "drop":
                writer.leave_out(row.origin, f"it has over {cut_at:,} tokens, and long_rows is 'drop'", uncut.length)
            elif is_cut and not has_labels(tokens[:cut_at]):
                writer.leave_out(row.origin, _CUT_OFF, uncut.length)
            else:
                writer.keep(row.origin, tokens[:cut_at], uncut.length, digests, starts_row)
                starts_row = False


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
