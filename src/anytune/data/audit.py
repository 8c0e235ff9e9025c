"""Shows what the data will train: a sample row, counts, lengths and remarks, for the terminal and run.json."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from anytune.data.chat.choice import FOR_BASE_MODELS, NO_TEMPLATE
from anytune.data.dataset import Dataset
from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Counts, Example, Units, labels_in
from anytune.data.mixing import by_part
from anytune.data.store import StoredExamples
from anytune.images.spans import ImageSpan
from anytune.notices import abridged, count, notify, printable, stderr

# The limits of a short audit: rows named in a listing, runs of tokens shown of one row, and characters in a run.
_NAMED, _RUNS_SHOWN, _CHARACTERS_SHOWN = 3, 4, 160
_BINS, _SHORT_BINS, _BAR_WIDTH = 10, 4, 40
# The limits for run.json: entries in a list, characters in a text, and bins.
_RECORDED, _CHARACTERS_RECORDED, _BINS_RECORDED = 10, 600, 30


def report(dataset: Dataset, in_full: bool = False, kind: str = "") -> None:
    """Prints a note for each remark, and for the rows that were cut, dropped or skipped."""
    for remark in dataset.remarks():
        notify(remark)
    for listing in filter(None, dataset.listings):
        lines = list(itertools.islice(listing, None if in_full else _NAMED))
        if more := len(listing) - len(lines):
            lines.append(f"and {more:,} more; 'anytune data' lists them")
        notify("\n  ".join([f"{count(len(listing), kind or dataset.noun)} {listing.heading}", *lines]))


@dataclass(frozen=True)
class Audit:
    """A job's data sets after reading, and the ways to show them."""

    encoder: Encoder
    # The recipe's `data`, and then its `eval_data` if it has any.
    datasets: Sequence[Dataset]
    training: StoredExamples
    held_out: int
    # The number of held-out rows that are in the training data too.
    shared: int
    held_out_by_source: Mapping[str, StoredExamples] = field(default_factory=dict)

    @property
    def has_chats(self) -> bool:
        return self.datasets[0].shapes.keys() != {"text"}

    @property
    def _units(self) -> Units:
        return Units(self.training, self.datasets[0].unit_size)

    @functools.cached_property
    def _images(self) -> dict[str, Any]:
        """The number and sizes of the training rows' distinct images; empty if there are none."""
        if not (spans := {span.image.digest: span for span in self.training.spans()}.values()):
            return {}
        lengths, rows = [span.length for span in spans], np.count_nonzero(self.training.column("images"))
        largest = _size(max(spans, key=lambda span: span.width * span.height))
        return {
            "count": len(spans),
            "rows": int(rows) // self._units.size,
            "tokens": [min(lengths), max(lengths)],
            "largest": largest,
        }

    def record(self) -> dict[str, Any]:
        """The fields of run.json that describe the data and its template."""
        data = self.datasets[0]
        counts = {f"rows_{listing.verb}": len(listing) for listing in data.listings}
        counts |= {"rows_duplicate": data.duplicates(), "rows_shared": self.shared}
        sizes = {"rows": len(self._units), "rows_held_out": self.held_out, "feedback": data.feedback}
        optional: dict[str, Any] = {
            "class_columns": data.class_columns,
            "sources": self._sources(),
            "images": self._images,
        }
        optional["held_out_sources"] = list(self.held_out_by_source) if len(self.held_out_by_source) > 1 else []
        reading = {"shapes": data.shapes} | {key: x for key, x in optional.items() if x}
        return {
            "data": {"fingerprint": self.training.fingerprint(), **sizes, **counts, **reading},
            "template": {"name": self.encoder.template_name, "stop": self.encoder.stops()},
            "audit": self._for_report() | {"has_one_system": data.shared_system is not None},
        }

    def _sources(self) -> list[dict[str, Any]]:
        """What each entry of `data` gives to an epoch."""
        size, parts = self.datasets[0].unit_size, self.datasets[0].settings.parts
        held_out = self.held_out_by_source if len(self.datasets) == 1 else {}
        return [
            {
                "name": part.name,
                "weight": part.weight,
                "columns": part.columns,
                "rows": len(np.unique(own.records)) // size,
                "rows_in_epoch": len(own) // size,
                "rows_held_out": len(held_out.get(part.name, ())) // size,
                "target_tokens": labels_in(own),
            }
            for part, own in zip(parts, by_part(self.training, parts).values(), strict=False)
        ]

    def _for_report(self) -> dict[str, Any]:
        """The figures and excerpts that the run's HTML report shows."""
        lengths, examples = self.training.lengths(), list(map(self._recorded, self._units[0]))
        remarks, listings = list(self._warnings()), []
        for dataset, kind in self._kinds():
            remarks += dataset.remarks()
            for listing in filter(None, dataset.listings):
                first = [abridged(row, _CHARACTERS_RECORDED) for row in itertools.islice(listing, _RECORDED)]
                heading = f"{count(len(listing), kind)} {listing.heading.removesuffix(':')}"
                listings.append({"heading": heading, "rows": len(listing), "first": first})
        return {
            "tokens": int(lengths.sum()),
            "target_tokens": labels_in(self.training),
            "lengths": dict(zip(("least", "median", "p95", "most"), _percentiles(lengths), strict=True)),
            "histogram": list(map(list, _bins(lengths, _BINS_RECORDED))),
            **dict(zip(("example", "rejected_example"), examples, strict=False)),
            "remarks": [abridged(remark, _CHARACTERS_RECORDED) for remark in remarks[:_RECORDED]],
            "remarks_left_out": len(remarks[_RECORDED:]),
            "listings": listings,
        }

    def _recorded(self, example: Example) -> dict[str, Any]:
        pieces = list(itertools.islice(self._pieces(example), _RECORDED + 1))
        return {
            "origin": example.origin,
            "verdict": self._verdict(example),
            "pieces": [{"trained": x, "text": abridged(text, _CHARACTERS_RECORDED)} for x, text in pieces[:_RECORDED]],
            "goes_on": len(pieces) > _RECORDED,
        }

    def _verdict(self, example: Example) -> str:
        """What the feedback says of an answer, or which answer a prompt's row has. "" for any other example."""
        if task := example.task:
            answer = task["answer"] and abridged(task["answer"], _CHARACTERS_SHOWN)
            return "a prompt with no answer" if answer is None else f"a prompt whose hidden answer is {answer!r}"
        words = {"pairs": ("rejected", "chosen"), "labels": ("labelled false", "labelled true")}
        return words[self.datasets[0].feedback][example.extras["preferred"]] if example.extras else ""

    def _kinds(self) -> Iterator[tuple[Dataset, str]]:
        """Each data set, with the noun for its rows."""
        noun = self.datasets[0].noun
        return zip(self.datasets, (noun, f"held-out {noun}"), strict=False)

    def _warnings(self) -> Iterator[str]:
        if self.encoder.template_name == FOR_BASE_MODELS and self.has_chats:
            yield NO_TEMPLATE
        if self.shared:
            rows = count(self.shared, f"held-out {self.datasets[0].noun}")
            yield f"the training data also has {rows}, so the held-out loss will look better than it is."

    def report(self, in_full: bool = False) -> None:
        """Prints the notes about all data sets. `in_full` names every affected row, not only the first few."""
        shapes = self.datasets[0].shapes
        read = ", ".join(f"{count(rows, 'row')} as {shape}" for shape, rows in shapes.items())
        notify(f"read {read}{' (from the token cache)' if self.datasets[0].was_cached else ''}.")
        for dataset, kind in self._kinds():
            report(dataset, in_full, kind)
        for warning in self._warnings():
            notify(warning)

    def print_in_short(self) -> None:
        """What `anytune train` shows before it starts, on stderr."""
        self.report()
        console = Console(file=stderr(), soft_wrap=True, force_jupyter=False)
        console.print(Text(printable(f"Data, such as {self.training[0].origin}"), style="bold"))
        for example in self._units[0]:
            verdict = self._verdict(example)
            console.print(Text(f"  {printable(verdict)}: " if verdict else "  ") + self._marked(example, in_short=True))
        for line in (*self._counts(), *_histogram(self.training.lengths(), _SHORT_BINS)):
            console.print(Text(f"  {line}"))

    def print_in_full(self, rows_shown: int) -> None:
        """What `anytune data` shows, on stdout."""
        console = Console(soft_wrap=True)
        for example in itertools.chain.from_iterable(self._units[:rows_shown]):
            title = ", ".join(filter(None, (example.origin, self._verdict(example))))
            console.print(Text(printable(f"--- {title}"), style="bold"))
            console.print(self._marked(example))
        lengths = self.training.lengths()
        least, median, high, most = _percentiles(lengths)
        summary = f"Tokens in a row: least {least:,}, median {median:,}, 95th percentile {high:,}, most {most:,}"
        legend = "--- Trained tokens are between [[ and ]]."
        for line in (legend, *self._counts(), summary, *_histogram(lengths, _BINS)):
            console.print(Text(line))

    def json_lines(self) -> Iterator[dict[str, Any]]:
        """What `anytune data --json` prints. Apart from prompts and images, it can be trained on as it is."""
        for unit in self._units:
            sides = [{"input_ids": example.input_ids, "labels": example.labels} for example in unit]
            line: dict[str, Any] = sides[0] | (
                {"label": unit[0].extras["preferred"]} if "preferred" in unit[0].extras else {}
            )
            if len(unit) > 1:
                line = {"chosen": sides[0], "rejected": sides[1]}
            elif task := unit[0].task:
                line = {"prompt_ids": unit[0].input_ids, "answer": task["answer"]}
            yield line | ({"images": list(map(_as_json, unit[0].images))} if unit[0].images else {})

    def _counts(self) -> Iterator[str]:
        data, tokens, trained = self.datasets[0], int(self.training.lengths().sum()), labels_in(self.training)
        skipped = f"; {len(data.skipped):,} skipped" if data.skipped else ""
        shared = f", {self.shared:,} of them also trained on" if self.held_out else ""
        yield (
            f"{count(len(self._units), data.noun)} kept, {len(data.cut):,} of them cut; {len(data.dropped):,} dropped"
            f"{skipped}; {count(data.duplicates(), 'duplicate')}; {self.held_out:,} held out{shared}"
        )
        for source in self._sources():
            weight = f" at weight {source['weight']:g} make {source['rows_in_epoch']:,}" * (source["weight"] != 1)
            share = f", with {source['target_tokens'] / trained:.0%} of the trained tokens" if trained else ""
            held_out = f"; {source['rows_held_out']:,} held out" * bool(source["rows_held_out"])
            yield printable(f"  {source['name']}: {count(source['rows'], data.noun)}{weight}{share}{held_out}")
        if data.feedback == "labels":
            yield f"{(good := len(self.training.good())):,} labelled true, {len(self.training) - good:,} labelled false"
        if prompts := self.training.prompts():
            yield f"the model completes {count(len(prompts), 'prompt')}, and is trained on what it writes"
        if images := self._images:
            least, most = images["tokens"]
            tokens_each = f"{least:,} tokens each" if least == most else f"{least:,} to {most:,} tokens"
            counts = f"{count(images['count'], 'image')} in {count(images['rows'], data.noun)}"
            yield f"{counts}, of {tokens_each}; the largest is {images['largest']}"
        yield f"{tokens:,} tokens" + (f", {trained:,} of them trained ({trained / tokens:.0%})" if trained else "")

    def _pieces(self, example: Example) -> Iterator[tuple[bool, str]]:
        """Yields an example's runs of trained and untrained tokens as text, each with whether it is trained."""
        start = 0
        for trained, run in itertools.groupby(example.labels, lambda label: label != IGNORED):
            yield trained, self._text(example, start, start := start + len(list(run)))
        if example.task:
            yield True, "the model's completion"

    def _text(self, example: Example, start: int, end: int) -> str:
        """Some tokens as text, with a few words in place of each image's."""
        decode, text = functools.partial(self.encoder.tokenizer.decode, clean_up_tokenization_spaces=False), ""
        for span in (x for x in example.images if start <= x.start < end):
            text += decode(example.input_ids[start : span.start]) + f"<image of {_size(span)}, {span.length:,} tokens>"
            start = span.end
        return text + decode(example.input_ids[start:end])

    def _marked(self, example: Example, in_short: bool = False) -> Text:
        """An example as text, with its trained tokens between [[ and ]]."""
        pieces, text = list(self._pieces(example)), Text()
        for trained, piece in pieces[: _RUNS_SHOWN if in_short else None]:
            piece = printable(abridged(piece, _CHARACTERS_SHOWN).replace("\n", "\\n") if in_short else piece)
            # Brackets as well as colour, so that a log or a pipe shows it too.
            text.append(f"[[{piece}]]" if trained else piece, style="green" if trained else "dim")
        return text.append(" ...") if in_short and len(pieces) > _RUNS_SHOWN else text


def _size(span: ImageSpan) -> str:
    return f"{span.width} x {span.height} pixels"


def _as_json(span: ImageSpan) -> dict[str, Any]:
    return {
        "path": span.image.path or None,
        "width": span.width,
        "height": span.height,
        "start": span.start,
        "tokens": span.length,
    }


def _percentiles(lengths: Counts) -> list[int]:
    """The minimum, the median, the 95th percentile and the maximum."""
    return np.percentile(lengths, [0, 50, 95, 100], method="lower").tolist()


def _bins(lengths: Counts, max_bins: int) -> Iterator[tuple[int, int, int]]:
    """Yields each bin of a histogram: its lowest and highest length, and its number of rows."""
    least, most = int(lengths.min()), int(lengths.max())
    width = (most - least) // max_bins + 1
    for index, rows in enumerate(np.bincount((lengths - least) // width).tolist()):
        yield (low := least + index * width), min(low + width - 1, most), rows


def _histogram(lengths: Counts, max_bins: int) -> Iterator[str]:
    bins = list(_bins(lengths, max_bins))
    digits, fullest = len(f"{bins[-1][1]:,}"), max(rows for _, _, rows in bins)
    for low, high, rows in bins:
        span = f"{low:>{digits},} to {high:>{digits},}" if low < high else f"{low:>{2 * digits + len(' to ')},}"
        yield f"{span} tokens |{'#' * math.ceil(rows * _BAR_WIDTH / fullest)} {rows:,}"
