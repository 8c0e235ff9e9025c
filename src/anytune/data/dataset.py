"""From rows to the examples that train, with an account of everything cut, dropped or left unused."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anytune.data.conversations import Conversation, PlainText, interpret, unused_columns
from anytune.data.encoder import Encoder
from anytune.data.examples import Example
from anytune.data.rows import read_rows
from anytune.errors import InputError
from anytune.notices import count, notify

# How many rows a short audit names before it only counts.
_NAMED = 3


@dataclass
class Dataset:
    examples: list[Example] = field(default_factory=list)
    # The conversation or text behind each example.
    items: list[Conversation | PlainText] = field(default_factory=list)
    # Each entry names a row and gives the reason.
    cut: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def report(self, in_full: bool = False) -> None:
        for remark in self.remarks:
            notify(remark)
        for verb, entries in (("cut", self.cut), ("dropped", self.dropped)):
            shown = entries if in_full else entries[:_NAMED]
            more = [f"and {len(entries) - len(shown):,} more; 'anytune data' lists them"] * (shown != entries)
            if entries:
                notify("\n  ".join([f"{count(len(entries), 'row')} {verb}:", *shown, *more]))


def build_dataset(
    sources: Sequence[str | Mapping[str, Any]], encoder: Encoder, system: str | None, train_on: str, max_length: int
) -> Dataset:
    dataset, rows = Dataset(), read_rows(sources)
    # Every row's form is checked before any is tokenised, so that a mistake on the last line is told quickly.
    items = [interpret(row, system) for row in rows]
    for item, whole in zip(items, encoder.encode_all(items, train_on), strict=True):
        example = Example(whole.origin, whole.input_ids[:max_length], whole.labels[:max_length])
        if example.target_count:
            dataset.examples.append(example)
            dataset.items.append(item)
            if len(example) < len(whole):
                dataset.cut.append(f"{item.origin}: {len(whole):,} tokens, and max_length is {max_length:,}")
        elif whole.target_count:
            dataset.dropped.append(
                f"{item.origin}: max_length {max_length:,} cuts off all its targets; it needs {len(whole):,}"
            )
        else:
            lack = "no text" if isinstance(item, PlainText) else "no assistant turn"
            dataset.dropped.append(f"{item.origin}: it has {lack} to train on")
    if not dataset.examples:
        raise InputError(f"No row has a trainable token. {dataset.dropped[0]}.")
    if unused := sorted(set().union(*map(unused_columns, rows))):
        dataset.remarks.append(f"columns not used: {', '.join(unused)}.")
    if (system is not None or train_on == "last") and any(isinstance(item, PlainText) for item in items):
        dataset.remarks.append("rows of 'text' train whole and as they are; system and train_on apply to chats.")
    return dataset


def _packed(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _digest(example: Example) -> bytes:
    return hashlib.sha256(_packed(example.input_ids)).digest()


def fingerprint(examples: Sequence[Example]) -> str:
    """Changes whenever a token, a label or the order does."""
    total = hashlib.sha256()
    for example in examples:
        total.update(b"".join(map(_packed, ([len(example)], example.input_ids, example.labels))))
    return total.hexdigest()


def hold_out(examples: Sequence[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Split by content, so that the seed and the order do not matter and copies of a row stay together."""
    digests = [_digest(example) for example in examples]
    distinct = sorted(set(digests))
    if len(distinct) < 2:
        raise InputError(f"eval_split {share} needs at least 2 different rows, and the data has 1. Leave it out.")
    held = set(distinct[: min(max(round(len(distinct) * share), 1), len(distinct) - 1)])
    pairs = list(zip(examples, digests, strict=True))
    return [x for x, digest in pairs if digest not in held], [x for x, digest in pairs if digest in held]


def count_shared(training: Sequence[Example], held_out: Sequence[Example]) -> int:
    seen = set(map(_digest, training)) if held_out else set()
    return sum(_digest(example) in seen for example in held_out)
