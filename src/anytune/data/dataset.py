"""The examples that train, with an account of everything cut, dropped or left unused."""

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
from anytune.data.entries import DroppedRow, Entries, Settings
from anytune.data.examples import Uncut
from anytune.data.readers.rows import BadRow, Source
from anytune.data.store import Store, StoredExamples, StoreWriter, cached_store, digest_of_tokens, has_target, packed
from anytune.errors import InputError
from anytune.notices import count

# Cutting may take the answers of this share of the rows, or of this few, before the data is refused.
_MOST_CUT_OFF_SHARE, _FEW = 0.1, 4

# The reason for a row that cutting leaves without a target.
CUT_OFF = "cut off"
# Starts the reason for a bad row.
SKIPPED = "skipped, since "

# What stands around an Alpaca row's texts depends on the recipe and the template.
_WORDING = (*ALPACA_PREAMBLES, "### Instruction:", ALPACA_INPUT.strip(), "### Response:", "\n")


@dataclass(frozen=True)
class Listing:
    """Rows that share a fate."""

    verb: str
    rows: StoredExamples
    settings: Settings

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def heading(self) -> str:
        """What follows the count of rows."""
        if self.verb != "cut":
            return f"{self.verb}:"
        longest, context = self.rows.column("full_length").max(), self.settings.context
        if context and longest > context:
            return f"cut (the longest has {longest:,} tokens, and the model's context is {context:,}):"
        return f"cut (the longest needs --max-length {longest}):"

    def __iter__(self) -> Iterator[str]:
        """Each row's origin, and the reason."""
        store, limit, most = self.rows.store, _limit_of(self.settings), self.settings.cut_at
        for record in self.rows.records:
            reason, length = store.notes["reasons"][store.index["reason"][record]], store.index["full_length"][record]
            if reason == CUT_OFF:
                reason = f"{limit} {most:,} cuts off all its targets; it needs {length:,}"
            reason = reason.removeprefix(SKIPPED) or f"{length:,} tokens, and {limit.removesuffix(' of')} is {most:,}"
            yield f"{store.origin(record)}: {reason}"


def _limit_of(settings: Settings) -> str:
    return "max_length" if settings.max_length else "the model's context of"


class Dataset:
    def __init__(self, store: Store, settings: Settings, was_cached: bool) -> None:
        self.settings, self.was_cached, self._notes = settings, was_cached, store.notes
        every = StoredExamples(store, np.arange(len(store.index)))
        reasons, numbers = store.notes["reasons"], store.index["reason"]
        is_bad = np.array([reason.startswith(SKIPPED) for reason in reasons])[numbers]
        self.examples = every.where(numbers == 0)
        self._cut_off = every.where(np.array([reason == CUT_OFF for reason in reasons])[numbers])
        cut = self.examples.where(self.examples.column("full_length") > self.examples.column("length"))
        self.cut = Listing("cut", cut, settings)
        self.dropped = Listing("dropped", every.where((numbers > 0) & ~is_bad), settings)
        self.skipped = Listing("skipped", every.where(is_bad), settings)

    @property
    def shapes(self) -> dict[str, int]:
        return self._notes["shapes"]

    @property
    def added_ids(self) -> frozenset[int]:
        return frozenset(self._notes["added_ids"])

    @property
    def shared_system(self) -> str | None:
        """The system prompt with which all its chats open, if there is one."""
        return self._notes["shared_system"]

    def share_with(self, remark: str) -> float:
        """The share of the chats that got this remark."""
        chats = sum(rows for shape, rows in self.shapes.items() if shape != "text")
        return self._notes["about_rows"].get(remark, [0])[0] / max(chats, 1)

    def duplicates(self) -> int:
        digests = self.examples.row_digests()
        return len(digests) - len(np.unique(digests))

    def remarks(self) -> list[str]:
        remarks = list(dict.fromkeys(self._notes["about_files"]))
        if unused := self._notes["unused"]:
            remarks.append(f"columns not used: {', '.join(unused)}.")
        for remark, (rows, first) in self._notes["about_rows"].items():
            remarks.append(f"{remark} ({first}" + f", and {count(rows - 1, 'more row')}" * (rows > 1) + ").")
        return remarks

    def why_unusable(self) -> str:
        """Empty if the data can be trained on."""
        context = self.settings.context
        lost, kept, needed = len(self._cut_off), len(self.examples), self._cut_off.column("full_length")
        is_many = lost > kept or (lost > _FEW and lost > _MOST_CUT_OFF_SHARE * (lost + kept))
        if not kept and not lost:
            first = next(iter(self.skipped or self.dropped), "The data has no rows")
            return f"No row has a trainable token. {first.rstrip('.')}."
        if self.settings.max_length is None:
            return self._why_too_long()
        if kept and (not is_many or self.settings.skip_bad_rows):
            return ""
        advice = f"Pass --max-length {needed.max()} to keep them whole"
        if context and needed.max() > context:
            fitting = needed[needed <= context]
            advice = f"They need up to {needed.max():,} tokens, and the model's context is {context:,}. " + (
                f"Pass --max-length {fitting.max()} to keep {len(fitting):,} of them"
                if len(fitting)
                else "Shorten them"
            )
        return (
            f"{'' if kept else 'No row has a trainable token: '}max_length {self.settings.cut_at:,} cuts off the "
            f"whole answer of {lost:,} of {count(lost + kept, 'row')}, such as "
            f"{self._cut_off.store.origin(self._cut_off.records[0])}. {advice}"
            f"{', or pass --skip-bad-rows to leave them out' * bool(kept)}."
        )

    def _why_too_long(self) -> str:
        """Nobody asked for the cut that the model's context makes."""
        store, context = self.examples.store, self.settings.context
        records = np.sort(np.concatenate([self.cut.rows.records, self._cut_off.records]))
        cut, rows = store.count_rows(records), store.count_rows(np.concatenate([records, self.examples.records]))
        if cut <= _MOST_CUT_OFF_SHARE * rows:
            return ""
        cut_them = f"Pass --max-length {context} to cut them, or use" if self.examples else "Shorten them, or use"
        return (
            f"{'' if self.examples else 'No row has a trainable token: '}{cut:,} of {count(rows, 'row')}, such as "
            f"{store.origin(records[0])}, would be cut at the model's context of {context:,} tokens; the longest has "
            f"{store.index['full_length'][records].max():,}. {cut_them} --rope-scaling or a model with a "
            "longer context."
        )


def build_dataset(
    sources: Sequence[Source], encoder: Encoder, settings: Settings, on_row: Callable[[], None] = lambda: None
) -> Dataset:
    identity = encoder.identity()
    store, was_cached = cached_store(
        lambda: ascii(([source.digest() for source in sources], identity, settings)),
        lambda writer: Preparation(sources, encoder, settings).write(writer, on_row),
    )
    return Dataset(store, settings, was_cached)


def hold_out(examples: StoredExamples, share: float) -> tuple[StoredExamples, StoredExamples]:
    """Split by content, so that the seed and the order do not matter and copies of a row stay together."""
    digests = examples.column("row_digest")
    distinct = np.unique(digests)
    if len(distinct) < 2:
        raise InputError(f"eval_split {share} needs at least 2 different rows, and the data has 1. Leave it out.")
    is_held = digests < distinct[min(max(round(len(distinct) * share), 1), len(distinct) - 1)]
    return examples.where(~is_held), examples.where(is_held)


def count_shared(training: StoredExamples, held_out: StoredExamples) -> int:
    return int(np.isin(held_out.column("row_digest"), training.row_digests()).sum())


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


def content_digest(item: Content) -> int:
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
