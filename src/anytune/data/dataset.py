"""The examples that train, with an account of everything cut, dropped or left unused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from anytune.data.cache import cached_store
from anytune.data.encoder import Encoder
from anytune.data.preparation import CUT_OFF, SKIPPED, Preparation, Settings
from anytune.data.readers.rows import Source
from anytune.data.store import Store, StoredExamples
from anytune.errors import InputError
from anytune.notices import count

# Cutting may take the answers of this share of the rows, or of this few, before the data is refused.
_MOST_CUT_OFF_SHARE, _FEW = 0.1, 4


@dataclass(frozen=True)
class Listing:
    """Rows that share a fate."""

    verb: str
    rows: StoredExamples
    max_length: int

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def heading(self) -> str:
        """What follows the count of rows."""
        advice = f" (the longest needs --max-length {self.rows.column('full_length').max()})" * (self.verb == "cut")
        return f"{self.verb}{advice}:"

    def __iter__(self) -> Iterator[str]:
        """Each row's origin, and the reason."""
        store = self.rows.store
        for record in self.rows.records:
            reason, length = store.notes["reasons"][store.index["reason"][record]], store.index["full_length"][record]
            if reason == CUT_OFF:
                reason = f"max_length {self.max_length:,} cuts off all its targets; it needs {length:,}"
            reason = reason.removeprefix(SKIPPED) or f"{length:,} tokens, and max_length is {self.max_length:,}"
            yield f"{store.origin(record)}: {reason}"


class Dataset:
    def __init__(self, store: Store, settings: Settings, was_cached: bool) -> None:
        self.settings, self.was_cached, self._notes = settings, was_cached, store.notes
        every = StoredExamples(store, np.arange(len(store.index)))
        reasons, numbers = store.notes["reasons"], store.index["reason"]
        is_bad = np.array([reason.startswith(SKIPPED) for reason in reasons])[numbers]
        self.examples = every.where(numbers == 0)
        self._cut_off = every.where(np.array([reason == CUT_OFF for reason in reasons])[numbers])
        cut = self.examples.where(self.examples.column("full_length") > self.examples.column("length"))
        self.cut = Listing("cut", cut, settings.cut_at)
        self.dropped = Listing("dropped", every.where((numbers > 0) & ~is_bad), settings.cut_at)
        self.skipped = Listing("skipped", every.where(is_bad), settings.cut_at)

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

    def duplicates(self) -> int:
        digests = self.examples.row_digests()
        return len(digests) - len(np.unique(digests))

    def remarks(self) -> list[str]:
        remarks = list(dict.fromkeys(self._notes["about_files"]))
        if unused := self._notes["unused"]:
            advice = " To train on answers, pass --columns prompt=COLUMN,response=COLUMN." * (
                self.shapes.keys() == {"text"}
            )
            remarks.append(f"columns not used: {', '.join(unused)}.{advice}")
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
