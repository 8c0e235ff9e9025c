"""Lays out the plots. Places are percentages, so that a plot stretches to any width while its text does not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from anytune.runs.report.curves import smoothed, thinned, window_for
from anytune.runs.report.history import Values
from anytune.runs.report.numbers import Axis, counting_axis, figure, linear_axis, log_axis
from anytune.runs.report.subject import Subject

# A curve with so few points shows each as a dot. A pointer can read this many steps.
_MOST_DOTS, _READINGS = 40, 40
# More values would not fit on a line.
_MOST_RUNS_READ = 6
# A linear axis would flatten a curve whose highest value is this many times its median.
_SPIKE = 12


@dataclass(frozen=True)
class _Kind:
    column: str
    title: str
    note: str = ""
    is_noisy: bool = False
    from_zero: bool = True


_KINDS = (
    _Kind("loss", "Loss", is_noisy=True, from_zero=False),
    _Kind("eval_loss", "Held-out loss", from_zero=False),
    _Kind("grad_norm", "Gradient norm", "before clipping", is_noisy=True),
    _Kind("lr", "Learning rate"),
    _Kind("speed", "Speed", "tokens/s", is_noisy=True),
    _Kind("peak_bytes", "Memory", "peak so far"),
)

Place = tuple[float, float]
Tick = tuple[float, str]


@dataclass(frozen=True)
class Line:
    run: int
    path: str
    # The values before smoothing, if there was any.
    raw_path: str
    dots: list[Place]
    # Of the step whose weights are the result, where that is not the last.
    result: Place | None


@dataclass(frozen=True)
class Reading:
    """What a pointer shows between `left` and `right`."""

    left: float
    right: float
    at: float
    step: str
    values: list[tuple[int, str]]


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    note: str
    x_ticks: Sequence[Tick] = ()
    y_ticks: Sequence[Tick] = ()
    lines: list[Line] = field(default_factory=list)
    readings: Sequence[Reading] = ()


def _across(axis: Axis, values: Values | float) -> Values:
    return np.round(100 * axis.share(values), 2)


def _down(axis: Axis, values: Values | float) -> Values:
    return np.round(100 - 100 * axis.share(values), 1)


class Plots:
    """They share one axis of steps."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._subjects, self._steps = subjects, counting_axis(0, max(x.history.last_step for x in subjects))
        self.skipped = self._marks([subject.history.skipped for subject in subjects])
        self.resumes = self._marks([np.array(subject.record.resumed_at, np.float64) for subject in subjects])
        self.all = [self._plot(kind) for kind in _KINDS]

    def _marks(self, steps_of_runs: Sequence[Values]) -> list[tuple[int, float]]:
        """Each mark's run and place. Those that would cover each other are drawn once."""
        marks = []
        for run, steps in enumerate(steps_of_runs):
            places = _across(self._steps, steps)
            marks += [(run, x) for x in places[np.unique(np.round(2 * places), return_index=True)[1]].tolist()]
        return marks

    def _plot(self, kind: _Kind) -> Plot:
        curves = {run: x for run, subject in enumerate(self._subjects) if len((x := subject.curve(kind.column))[0])}
        if not curves:
            return Plot(kind.column, kind.title, "")
        notes = [kind.note]
        if kind.column == "peak_bytes":
            unit, size = ("GiB", 2**30) if max(x.max() for _, x in curves.values()) >= 2**30 else ("MiB", 2**20)
            curves, notes = {run: (steps, x / size) for run, (steps, x) in curves.items()}, [unit, *notes]
        axis = _axis_for(kind, np.concatenate([values for _, values in curves.values()]))
        if kind.is_noisy and any(window_for(len(steps)) > 1 for steps, _ in curves.values()):
            notes.append("raw and smoothed")
        return Plot(
            kind.column,
            kind.title,
            ", ".join(filter(None, [*notes, "log scale" * axis.is_log])),
            [(float(_across(self._steps, value)), label) for value, label in self._steps.ticks],
            [(float(_down(axis, value)), label) for value, label in axis.ticks],
            [self._line(kind, axis, run, *curve) for run, curve in curves.items()],
            self._readings(curves),
        )

    def _line(self, kind: _Kind, axis: Axis, run: int, steps: Values, values: Values) -> Line:
        def places(steps: Values, values: Values) -> list[Place]:
            return list(zip(_across(self._steps, steps).tolist(), _down(axis, values).tolist(), strict=True))

        def path(values: Values) -> str:
            return "M" + " ".join(f"{x:g},{y:g}" for x, y in dict.fromkeys(places(*thinned(steps, values))))

        is_result = (np.arange(len(steps)) == self._subjects[run].result_evaluation) & (kind.column == "eval_loss")
        result = next(iter(places(steps[is_result], values[is_result])), None)
        if kind.is_noisy and window_for(len(steps)) > 1:
            # On a log scale, a plain mean would turn one spike into a plateau.
            mean = np.exp(smoothed(np.log(values.clip(axis.low)))) if axis.is_log else smoothed(values)
            return Line(run, path(mean), path(values), [], result)
        has_dots = len(steps) <= (_MOST_DOTS if kind.column == "eval_loss" else _MOST_DOTS // 4)
        return Line(run, path(values), "", places(steps, values) if has_dots else [], result)

    def _readings(self, curves: dict[int, tuple[Values, Values]]) -> list[Reading]:
        known = np.unique(np.concatenate([steps for steps, _ in curves.values()]))
        chosen = known[np.unique(np.linspace(0, len(known) - 1, _READINGS).round().astype(int))]
        middles = (chosen[1:] + chosen[:-1]) / 2
        edges, bounds = [0.0, *_across(self._steps, middles).tolist(), 100.0], [-np.inf, *middles, np.inf]
        readings = []
        for index, middle in enumerate(chosen):
            step = _spike_between(curves.values(), bounds[index], bounds[index + 1]) or middle
            values = [(run, figure(value)) for run, (steps, x) in curves.items() for value in x[steps == step]]
            place = float(_across(self._steps, step))
            readings.append(Reading(edges[index], edges[index + 1], place, f"{step:,.0f}", values[:_MOST_RUNS_READ]))
        return readings


def _spike_between(curves: Iterable[tuple[Values, Values]], low: float, high: float) -> float | None:
    """The step of a value that is over twice those around it, which is what a reader points at."""
    for steps, values in curves:
        within = slice(*np.searchsorted(steps, [low, high]))
        if len(near := values[within]) > 2 and near.max() > 2 * np.median(near):
            return float(steps[within][near.argmax()])
    return None


def _axis_for(kind: _Kind, values: Values) -> Axis:
    median, high = float(np.median(values)), float(values.max())
    if kind.column not in ("lr", "peak_bytes") and high > _SPIKE * median > 1e-20:
        return log_axis(max(float(values[values > 0].min()), median / 1e4), high)
    return linear_axis(min(float(values.min()), 0.0 if kind.from_zero else np.inf), high)


@dataclass(frozen=True)
class Bar:
    left: float
    width: float
    top: float
    title: str


@dataclass(frozen=True)
class Histogram:
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    bars: list[Bar]


def histogram(bins: Sequence[tuple[int, int, int]]) -> Histogram:
    """Of lengths. Each bin is its least and greatest length, and its rows."""
    lengths = counting_axis(min(low for low, _, _ in bins) - 1, max(high for _, high, _ in bins) + 1)
    counts, bars = linear_axis(0, max(rows for _, _, rows in bins), whole=True), []
    for low, high, rows in bins:
        left, right = float(_across(lengths, low - 0.5)), float(_across(lengths, high + 0.5))
        span = f"{low:,} to {high:,}" if high > low else f"{low:,}"
        # One long row among a million must still show.
        top = min(float(_down(counts, rows)), 98.5)
        bars += [Bar(left, round(right - left, 2), top, f"{span} tokens: {rows:,}")] * bool(rows)
    x_ticks = [(float(_across(lengths, value)), label) for value, label in lengths.ticks]
    return Histogram(x_ticks, [(float(_down(counts, value)), label) for value, label in counts.ticks], bars)
