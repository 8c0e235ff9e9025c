"""A tokenised data set, with an account of every row that was cut, dropped or skipped.

All remarks are in the store beside the tokens, so a start from the cache reports just what the first start did.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from anytune.data.encoder import Encoder
from anytune.data.entries import DataSettings, OtherFeedbackError
from anytune.data.examples import Counts
from anytune.data.preparation import CUT_OFF, SKIPPED, Preparation
from anytune.data.readers.rows import Source
from anytune.data.store import Store, StoredExamples, cached_store
from anytune.errors import InputError
from anytune.images.spans import ImageLoad
from anytune.notices import count
from anytune.recipe.objectives import USUAL_OBJECTIVE, Feedback, noun_for, rows_in_a_unit

# The data is refused if max_length cuts off the whole answer of more than this share and this number of rows.
_MAX_CUT_OFF_SHARE, _MAX_CUT_OFF_ROWS = 0.1, 4
# So many rows may always lack their feedback.
_FEW_BLANK = 10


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
            if reason == CUT_OFF:
                of = "" if is_given else " of"
                reason = f"{limit}{of} {cut_at:,} cuts off all its trained tokens; it needs {length:,}"
            reason = reason.removeprefix(SKIPPED) or f"{length:,} tokens, and {limit} is {cut_at:,}"
            yield f"{store.origin(record)}: {reason}"


class Dataset:
    """The examples that train, and an account of the rows that do not train as they stand."""

    def __init__(self, store: Store, settings: DataSettings, was_cached: bool) -> None:
        self.settings, self.was_cached, self._notes = settings, was_cached, store.notes
        every = StoredExamples(store, np.arange(len(store.index)))
        reasons, numbers = store.notes["reasons"], store.index["reason"]
        is_bad = np.array([reason.startswith(SKIPPED) for reason in reasons])[numbers]
        self.examples = every.where(numbers == 0)
        self._cut_off = every.where(np.array([reason == CUT_OFF for reason in reasons])[numbers])
        self.feedback: Feedback = settings.feedback[0]
        # The examples of a unit lie side by side, and its longest stands for it.
        self.unit_size = rows_in_a_unit(self.feedback)
        lengths = self.examples.column("full_length").reshape(-1, self.unit_size)
        longest = self.examples.where((np.arange(self.unit_size) == lengths.argmax(1)[:, None]).ravel())
        self.cut = Listing("cut", longest.where(longest.column("full_length") > longest.column("length")), settings)
        self.dropped = Listing("dropped", every.where((numbers > 0) & ~is_bad), settings)
        self.skipped = Listing("skipped", every.where(is_bad), settings)
        self.listings = self.cut, self.dropped, self.skipped

    @property
    def noun(self) -> str:
        """What the data counts."""
        return "prompt" if self.settings.prompts == "always" else noun_for(self.feedback)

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
    def has_images(self) -> bool:
        return bool(self.examples.column("images").any())

    @property
    def image_files(self) -> Collection[str]:
        return self._notes["image_files"].keys()

    @property
    def task_columns(self) -> frozenset[str]:
        return frozenset(self._notes["task_columns"])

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

    def refuse_sparse_feedback(self) -> None:
        """Raises InputError if so few rows have feedback that the file may as well be meant for SFT."""
        store, kept = self.examples.store, len(self.examples) // self.unit_size
        is_blank = np.array([" is blank" in reason for reason in store.notes["reasons"]])
        if self.feedback != "none" and (blank := int(is_blank[store.index["reason"]].sum())) > max(kept, _FEW_BLANK):
            what = "both answers" if self.feedback == "pairs" else "a label"
            raise InputError(
                f"Only {kept:,} of {count(kept + blank, 'row')} have {what}. Pass --objective "
                f"{USUAL_OBJECTIVE[self.feedback]} to train on those alone, or --objective sft to train on every "
                "answer that is not called bad."
            )

    def why_unusable(self) -> str:
        """Why the data cannot be trained on, or "" if it can."""
        context = self.settings.context
        lost, kept = len(self._cut_off), len(self.examples) // self.unit_size
        needed = self._cut_off.column("full_length")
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
            f"{count(lost + kept, self.noun)}, such as {self._cut_off.store.origin(self._cut_off.records[0])}"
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
    identity = encoder.identity(), encoder.why_no_images
    preparation = functools.partial(Preparation, sources, encoder, settings)
    try:
        store, was_cached = cached_store(
            lambda: ascii(([source.digest() for source in sources], identity, settings)),
            lambda writer: preparation().write(writer, on_row),
            preparation().is_current,
        )
    except OtherFeedbackError as found:
        return build_dataset(sources, encoder, replace(settings, feedback=(found.feedback,)), on_row)
    return Dataset(store, settings, was_cached)


def hold_out(
    examples: StoredExamples, share: float, of_each_part: bool = False
) -> tuple[StoredExamples, StoredExamples]:
    """Splits off held-out examples by their hash, so seed and order do not matter and duplicates stay together.

    So do the rows about one image, unless those alone are more than that share.
    """
    digests, images = examples.column("split_digest"), examples.column("images_digest")
    if len(firsts := _firsts(digests)) < 2:
        what = "rows" if examples.column("preferred")[0] < 0 else "prompts"
        raise InputError(f"eval_split {share} needs at least 2 different {what}, and the data has 1. Leave it out.")
    shown, rows = np.unique(images[firsts], return_counts=True)
    keys = np.where(np.isin(images, shown[(shown > 0) & (rows <= len(firsts) * share)]), images, digests)
    parts, held = examples.column("part") * of_each_part, []
    for inside in (parts == part for part in np.unique(parts)):
        groups, sizes = np.unique(keys[inside][_firsts(digests[inside])], return_counts=True)
        # As many groups as come nearest to the share, and never all.
        held.append(groups[:-1][(sizes.cumsum() - sizes / 2 < max(round(sizes.sum() * share), 1))[:-1]])
    is_held = np.isin(keys, np.concatenate(held))
    return examples.where(~is_held), examples.where(is_held)


def _firsts(digests: Counts) -> Counts:
    """The index at which each digest first occurs."""
    return np.unique(digests, return_index=True)[1]


def image_load(training: StoredExamples, held_out: StoredExamples | None = None) -> ImageLoad | None:
    every = [rows for rows in (training, held_out) if rows]
    if not (largest := max((int(rows.column("most_patches").max()) for rows in every), default=0)):
        return None
    patches, distinct = training.column("patches"), _firsts(training.column("images_digest"))
    return ImageLoad(
        largest, float((patches / training.lengths()).max()), float(patches.mean()), float(patches[distinct].sum())
    )


def count_shared(training: StoredExamples, held_out: StoredExamples) -> int:
    """The number of held-out examples whose row is in the training data too."""
    return int(np.isin(held_out.column("row_digest"), training.row_digests()).sum())
