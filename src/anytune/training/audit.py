"""What the data will teach, for the terminal and for run.json."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from anytune.data.chat.choice import FOR_BASE_MODELS, NO_TEMPLATE
from anytune.data.dataset import Dataset
from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Counts, Example, targets_in
from anytune.data.store import StoredExamples
from anytune.notices import count, notify, printable

# How many rows a short audit names before it only counts, and how much of a row it shows.
_NAMED, _RUNS_SHOWN, _CHARACTERS_SHOWN = 3, 4, 160
_BINS, _SHORT_BINS, _BAR_WIDTH = 10, 4, 40


def report(dataset: Dataset, in_full: bool = False, kind: str = "row") -> None:
    """Tell of every decision and every row that is not trained as it stands."""
    for remark in dataset.remarks():
        notify(remark)
    for listing in (dataset.cut, dataset.dropped, dataset.skipped):
        if listing:
            shown = list(itertools.islice(listing, None if in_full else _NAMED))
            more = [f"and {len(listing) - len(shown):,} more; 'anytune data' lists them"] * (len(shown) < len(listing))
            notify("\n  ".join([f"{count(len(listing), kind)} {listing.heading}", *shown, *more]))


@dataclass(frozen=True)
class Audit:
    encoder: Encoder
    # The recipe's data, and its eval_data if it has any.
    datasets: Sequence[Dataset]
    training: StoredExamples
    held_out: int
    # Held-out rows that are trained on too.
    shared: int

    def record(self) -> dict[str, Any]:
        data = self.datasets[0]
        counts = {f"rows_{listing.verb}": len(listing) for listing in (data.cut, data.dropped, data.skipped)}
        counts |= {"rows_duplicate": data.duplicates(), "rows_shared": self.shared}
        sizes = {"rows": len(self.training), "rows_held_out": self.held_out}
        return {
            "data": {"fingerprint": self.training.fingerprint(), **sizes, **counts, "shapes": data.shapes},
            "template": {"name": self.encoder.template_name, "stop": self.encoder.stops()},
        }

    def report(self, in_full: bool = False) -> None:
        shapes = self.datasets[0].shapes
        read = ", ".join(f"{count(rows, 'row')} as {shape}" for shape, rows in shapes.items())
        notify(f"read {read}{' (from the token cache)' * self.datasets[0].was_cached}.")
        if self.encoder.template_name == FOR_BASE_MODELS and shapes.keys() != {"text"}:
            notify(NO_TEMPLATE)
        for dataset, kind in zip(self.datasets, ("row", "held-out row"), strict=False):
            report(dataset, in_full, kind)
        if self.shared:
            notify(
                f"the training data also has {count(self.shared, 'held-out row')}, so the held-out loss will flatter."
            )

    def print_in_short(self) -> None:
        self.report()
        console = Console(stderr=True, soft_wrap=True)
        console.print(Text(printable(f"Data, such as {self.training[0].origin}"), style="bold"))
        console.print(Text("  ") + self._marked(self.training[0], abridged=True))
        for line in (*self._counts(), *histogram(self.training.lengths(), _SHORT_BINS)):
            console.print(Text(f"  {line}"))

    def print_in_full(self, rows_shown: int) -> None:
        console = Console(soft_wrap=True)
        for example in self.training[:rows_shown]:
            console.print(Text(printable(f"--- {example.origin}"), style="bold"))
            console.print(self._marked(example))
        lengths = self.training.lengths()
        least, median, high, most = np.percentile(lengths, [0, 50, 95, 100], method="lower")
        spread = f"Tokens in a row: least {least:,}, median {median:,}, 95th percentile {high:,}, most {most:,}"
        for line in ("--- Trained tokens are between [[ and ]].", *self._counts(), spread, *histogram(lengths, _BINS)):
            console.print(Text(line))

    def _counts(self) -> Iterator[str]:
        data, tokens, targets = self.datasets[0], int(self.training.lengths().sum()), targets_in(self.training)
        skipped = f"; {len(data.skipped):,} skipped" * bool(data.skipped)
        shared = f", {self.shared:,} of them also trained on" * bool(self.held_out)
        yield (
            f"{count(len(self.training), 'row')} kept, {len(data.cut):,} of them cut; {len(data.dropped):,} dropped"
            f"{skipped}; {count(data.duplicates(), 'duplicate')}; {self.held_out:,} held out{shared}"
        )
        yield f"{tokens:,} tokens, {targets:,} of them trained ({targets / tokens:.0%})"

    def _marked(self, example: Example, abridged: bool = False) -> Text:
        pairs = zip(example.input_ids, example.labels, strict=True)
        runs = [(trained, [x for x, _ in run]) for trained, run in itertools.groupby(pairs, lambda x: x[1] != IGNORED)]
        text = Text()
        for trained, ids in runs[: _RUNS_SHOWN if abridged else None]:
            piece = self.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            piece = printable(_in_one_line(piece) if abridged else piece)
            # Brackets as well as colour, so that a log or a pipe shows it too.
            text.append(f"[[{piece}]]" if trained else piece, style="green" if trained else "dim")
        return text.append(" ..." * (abridged and len(runs) > _RUNS_SHOWN))


def _in_one_line(text: str) -> str:
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[: _CHARACTERS_SHOWN // 2]} ... {text[-_CHARACTERS_SHOWN // 2 :]}"
    return text.replace("\n", "\\n")


def histogram(lengths: Counts, most_bins: int) -> Iterator[str]:
    least, most = int(lengths.min()), int(lengths.max())
    width = (most - least) // most_bins + 1
    counts = np.bincount((lengths - least) // width).tolist()
    digits = len(f"{most:,}")
    for index, rows in enumerate(counts):
        low, bar = least + index * width, "#" * -(-rows * _BAR_WIDTH // max(counts))
        yield f"{low:>{digits},} to {min(low + width - 1, most):>{digits},} tokens |{bar} {rows:,}"
