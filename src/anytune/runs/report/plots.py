"""Lays out the report's plots for templates/plots.html: smoothing, axes, curves and the histogram of lengths.

Coordinates are percentages, so that a plot stretches to any width while its text does not. The page can then be inline
SVG with no script, which follows the reader's dark mode and shows values under the pointer.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from anytune.runs.report.inputs import History, Values

# A curve with at most this many points shows each as a dot.
_MOST_DOTS = 40
# A tooltip appears under the pointer, for this many steps of each plot.
_TOOLTIPS = 40
# More values would not fit on a line.
_MOST_RUNS_IN_TOOLTIP = 6
# A linear axis would flatten a curve whose highest value is this many times its median.
_SPIKE = 12
# A long curve is downsampled to this many buckets, about one for each pixel of a plot's width.
_BUCKETS = 400
# The most gaps between ticks.
_MOST_Y_INTERVALS, _MOST_X_INTERVALS = 5, 6.9

Point = tuple[float, float]


def format_number(value: float) -> str:
    """The value with about four significant digits."""
    size = abs(value)
    if size and not 1e-3 <= size < 1e9:
        return _scientific(value, 3)
    return f"{value:,.{4 if size < 10 else 2 if size < 100 else 0}f}" if size else "0"


def _scientific(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def smoothing_window(points: int) -> int:
    """The odd number of points to average: about a fifteenth of a short run, and less of a long one."""
    return 1 if points < 20 else 2 * max(min(points // 30, 20), points // 100, 2) + 1


def smoothed(values: Values) -> Values:
    """A centred moving average, which does not lag. Its window grows from the start, where a loss falls fastest."""
    places = np.arange(len(values))
    reach = np.minimum(smoothing_window(len(values)) // 2, (places + 1) // 2)
    starts, ends = places - reach, np.minimum(places + reach + 1, len(values))
    # One huge value would otherwise swamp the sums' digits for the rest of the run.
    is_huge = np.abs(values) > 1e6 * np.median(np.abs(values))
    sums = [np.concatenate([[0], np.cumsum(np.where(is_huge == kind, values, 0))]) for kind in (False, True)]
    return sum(running[ends] - running[starts] for running in sums) / (ends - starts)


def thinned(steps: Values, values: Values) -> tuple[Values, Values]:
    """Downsamples a curve to its ends and each bucket's minimum and maximum, so that no spike is lost."""
    if len(steps) <= 2 * _BUCKETS:
        return steps, values
    kept = {0, len(steps) - 1}
    for start, end in itertools.pairwise(np.linspace(0, len(steps), _BUCKETS + 1).astype(int).tolist()):
        kept |= {start + int(values[start:end].argmin()), start + int(values[start:end].argmax())}
    return steps[sorted(kept)], values[sorted(kept)]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # Each tick's value and label.
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def percent(self, values: Values | float) -> Values:
        """The position of each value, from 0 at the low end to 100 at the high end."""
        clipped = np.clip(values, self.low, self.high)
        if self.is_log:
            return 100 * ((np.log(clipped) - math.log(self.low)) / (math.log(self.high) - math.log(self.low)))
        return 100 * np.asarray((clipped - self.low) / (self.high - self.low))

    def x(self, values: Values | float) -> Values:
        return np.round(self.percent(values), 2)

    def y(self, values: Values | float) -> Values:
        """SVG measures from the top."""
        return np.round(100 - self.percent(values), 1)


def _tick_interval(span: float, most: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that cuts `span` into at most `most` parts."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(power * x for x in (1, 2, 5, 10) if span / (power * x) <= most + 1e-9)


def _labelled_ticks(first: int, last: int, interval: float) -> list[tuple[float, str]]:
    values = [index * interval for index in range(first, last + 1)]
    largest = max(map(abs, values))
    if not 5e-3 <= largest < 1e12:
        return [(x, _scientific(x, 6) if x else "0") for x in values]
    unit, suffix = next(((x, s) for x, s in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if interval >= x / 2), (1, ""))
    if largest < 1e4 or unit == 1:
        decimals = max(-math.floor(math.log10(interval) + 1e-9), 0)
        return [(x, f"{x:,.{decimals}f}" if x else "0") for x in values]
    return [(x, f"{x / unit:,g}{suffix}" if x else "0") for x in values]


def linear_axis(low: float, high: float, integers: bool = False) -> Axis:
    """An axis that starts and ends on a round tick. With `integers`, no tick is a fraction."""
    if high - low <= max(1e-4 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1.0
        low, high = low - margin if low else 0, high + margin
    interval = max(_tick_interval(high - low, _MOST_Y_INTERVALS), float(integers))
    ticks = _labelled_ticks(math.floor(low / interval + 1e-9), math.ceil(high / interval - 1e-9), interval)
    return Axis(ticks[0][0], ticks[-1][0], ticks)


def counting_axis(low: int, high: int) -> Axis:
    """An axis of steps or tokens, which spans exactly the data."""
    high = max(high, low + 1)
    interval = max(_tick_interval(high - low, _MOST_X_INTERVALS), 1.0)
    return Axis(low, high, _labelled_ticks(math.ceil(low / interval), math.floor(high / interval), interval))


def log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    if last - first <= 3:
        values = [x * 10.0**power for power in range(first, last + 1) for x in (1, 3)]
        values = values[bisect.bisect(values, low * 1.001) - 1 : bisect.bisect_left(values, high) + 1]
    else:
        stride = math.ceil((last - first) / _MOST_Y_INTERVALS)
        values = [10.0**power for power in range(first, last + stride, stride)]
    ticks = [(x, f"{x:,g}" if 1e-3 <= x < 1e5 else _scientific(x, 1)) for x in values]
    return Axis(values[0], values[-1], ticks, is_log=True)


@dataclass(frozen=True)
class _Metric:
    column: str
    title: str
    note: str = ""
    is_noisy: bool = False
    from_zero: bool = True
    may_be_log: bool = True


_OF_FEEDBACK = (
    _Metric("margin", "Margin", "chosen less rejected reward", is_noisy=True, may_be_log=False),
    _Metric("eval_margin", "Held-out margin", may_be_log=False),
    _Metric("accuracy", "Accuracy", is_noisy=True, may_be_log=False),
    _Metric("eval_accuracy", "Held-out accuracy", may_be_log=False),
    _Metric("chosen_logprob", "Chosen answers", "log-probability of a token", is_noisy=True, from_zero=False),
    _Metric("rejected_logprob", "Rejected answers", "log-probability of a token", is_noisy=True, from_zero=False),
)
_OF_REWARD = (
    _Metric("reward", "Reward", "mean of the samples", is_noisy=True, may_be_log=False),
    _Metric("eval_reward", "Held-out reward", "greedy", may_be_log=False),
)
_OF_LOSS = (
    _Metric("loss", "Loss", is_noisy=True, from_zero=False),
    _Metric("eval_loss", "Held-out loss", from_zero=False),
)
# Each of these is plotted only if a run that samples has recorded it.
_OF_ROLLOUTS = (
    _Metric("completion_tokens", "Completion length", "tokens", is_noisy=True, may_be_log=False),
    _Metric("cut_off", "Cut off", "share of completions", is_noisy=True, may_be_log=False),
    _Metric("reward_std", "Deviation of the reward", is_noisy=True, may_be_log=False),
    _Metric("flat_groups", "Groups with equal rewards", "share of prompts", is_noisy=True, may_be_log=False),
    _Metric("tool_calls", "Tool calls", "in a completion", is_noisy=True, may_be_log=False),
    _Metric("kl", "KL divergence", "from the reference", is_noisy=True),
)
_OF_EVERY_RUN = (
    _Metric("grad_norm", "Gradient norm", "before clipping", is_noisy=True),
    _Metric("lr", "Learning rate", may_be_log=False),
    _Metric("speed", "Speed", "tokens/s", is_noisy=True),
    _Metric("peak_bytes", "Memory", "peak so far", may_be_log=False),
)


@dataclass(frozen=True)
class Line:
    run: int
    path: str
    # The SVG path of the values before smoothing; "" if they were not smoothed.
    raw_path: str
    dots: list[Point]
    # The step whose weights are the run's result, if that is not the last step.
    result: Point | None


@dataclass(frozen=True)
class Tooltip:
    """The values of one step, shown while the pointer is between `left` and `right`."""

    left: float
    right: float
    at: float
    step: str
    values: list[tuple[int, str]]


@dataclass(frozen=True)
class Plot:
    metric: _Metric
    note: str = ""
    axis: Axis | None = None
    lines: Sequence[Line] = ()
    tooltips: Sequence[Tooltip] = ()


class Plots:
    """A plot of each metric, with a line for each run. All share one axis of steps."""

    def __init__(self, histories: Sequence[History]) -> None:
        self._histories, self.steps = histories, counting_axis(0, max(x.last_step for x in histories))
        self.skipped = self._marks([history.skipped for history in histories])
        self.resumes = self._marks([np.array(history.record.resumed_at, np.float64) for history in histories])
        goals, names = {x.goal for x in histories}, dict.fromkeys(name for x in histories for name in x.rewards)
        # GRPO's loss stays near zero however well it learns, so it is not plotted.
        leading = _OF_REWARD * ("reward" in goals) + _OF_LOSS * ("loss" in goals)
        leading += _OF_FEEDBACK * any(history.has_feedback for history in histories)
        metrics = dict.fromkeys(name for history in histories for name in history.record.metrics)
        sources = dict.fromkeys((x.goal, name) for x in histories for name in x.record.data.held_out_sources)
        more = [_Metric(f"eval_{name}", f"Held-out {name}", may_be_log=False) for name in metrics]
        more += [_Metric(f"eval_{goal}/{x}", f"Held-out {goal}", f"of {x}", from_zero=False) for goal, x in sources]
        leading += tuple(x for x in more if x.column not in {known.column for known in leading})
        each = [
            _Metric(f"rewards/{x}", f"Reward: {x}", is_noisy=True, may_be_log=False) for x in names if len(names) > 1
        ]
        sampled = [plot for plot in map(self._plot, (*each, *_OF_ROLLOUTS)) if plot.lines]
        self.leading = list(map(self._plot, leading))
        self.all = [*self.leading, *sampled, *map(self._plot, _OF_EVERY_RUN)]

    def _marks(self, steps_of_runs: Sequence[Values]) -> list[tuple[int, float]]:
        """The run and x position of a mark for each step. Marks that would overlap are drawn once."""
        marks = []
        for run, steps in enumerate(steps_of_runs):
            places = self.steps.x(steps)
            marks += [(run, x) for x in places[np.unique(np.round(2 * places), return_index=True)[1]].tolist()]
        return marks

    def _plot(self, metric: _Metric) -> Plot:
        curves = {run: x for run, history in enumerate(self._histories) if len((x := history.curve(metric.column))[0])}
        if not curves:
            return Plot(metric)
        notes = [metric.note] if metric.note else []
        if metric.column == "peak_bytes":
            unit, size = ("GiB", 2**30) if max(x.max() for _, x in curves.values()) >= 2**30 else ("MiB", 2**20)
            curves, notes = {run: (steps, x / size) for run, (steps, x) in curves.items()}, [unit, *notes]
        axis = _axis_for(metric, np.concatenate([values for _, values in curves.values()]))
        lines = [self._line(metric, axis, run, *curve) for run, curve in curves.items()]
        if any(line.raw_path for line in lines):
            notes.append("raw and smoothed")
        if axis.is_log:
            notes.append("log scale")
        return Plot(metric, ", ".join(notes), axis, lines, self._tooltips(curves))

    def _line(self, metric: _Metric, axis: Axis, run: int, steps: Values, values: Values) -> Line:
        def points(steps: Values, values: Values) -> list[Point]:
            return list(zip(self.steps.x(steps).tolist(), axis.y(values).tolist(), strict=True))

        def path(values: Values) -> str:
            return "M" + " ".join(f"{x:g},{y:g}" for x, y in dict.fromkeys(points(*thinned(steps, values))))

        history = self._histories[run]
        is_followed = metric.column.removeprefix("eval_") in (history.goal, *history.record.metrics)
        is_result = (np.arange(len(steps)) == history.result_evaluation) & (
            is_followed and metric.column.startswith("eval_")
        )
        result = next(iter(points(steps[is_result], values[is_result])), None)
        if metric.is_noisy and smoothing_window(len(steps)) > 1:
            # On a log scale, a plain mean would turn one spike into a plateau.
            mean = np.exp(smoothed(np.log(values.clip(axis.low)))) if axis.is_log else smoothed(values)
            return Line(run, path(mean), path(values), [], result)
        has_dots = len(steps) <= (_MOST_DOTS if metric.column.startswith("eval_") else _MOST_DOTS // 4)
        return Line(run, path(values), "", points(steps, values) if has_dots else [], result)

    def _tooltips(self, curves: dict[int, tuple[Values, Values]]) -> list[Tooltip]:
        known = np.unique(np.concatenate([steps for steps, _ in curves.values()]))
        chosen = known[np.unique(np.linspace(0, len(known) - 1, _TOOLTIPS).round().astype(int))]
        middles = (chosen[1:] + chosen[:-1]) / 2
        edges, bounds = [0.0, *self.steps.x(middles).tolist(), 100.0], [-np.inf, *middles, np.inf]
        tooltips = []
        for index, middle in enumerate(chosen):
            step = _spike_between(curves.values(), bounds[index], bounds[index + 1]) or middle
            values = [(run, format_number(value)) for run, (steps, x) in curves.items() for value in x[steps == step]]
            left, right, at = edges[index], edges[index + 1], float(self.steps.x(step))
            tooltips.append(Tooltip(left, right, at, f"{step:,.0f}", values[:_MOST_RUNS_IN_TOOLTIP]))
        return tooltips


def _spike_between(curves: Iterable[tuple[Values, Values]], low: float, high: float) -> float | None:
    """The step of a value over twice the median of its neighbours, which a reader is likely pointing at."""
    for steps, values in curves:
        within = slice(*np.searchsorted(steps, [low, high]))
        if len(near := values[within]) > 2 and near.max() > 2 * np.median(near):
            return float(steps[within][near.argmax()])
    return None


def _axis_for(metric: _Metric, values: Values) -> Axis:
    median, high = float(np.median(values)), float(values.max())
    if metric.may_be_log and high > _SPIKE * median > 1e-20:
        return log_axis(max(float(values[values > 0].min()), median / 1e4), high)
    return linear_axis(min(float(values.min()), 0.0 if metric.from_zero else np.inf), high)


def histogram_axes(bins: Sequence[tuple[int, int, int]]) -> tuple[Axis, Axis]:
    """The axes of lengths and of rows. Each bin is its shortest length, longest length and number of rows."""
    lengths = counting_axis(min(low for low, _, _ in bins) - 1, max(high for _, high, _ in bins) + 1)
    return lengths, linear_axis(0, max(rows for _, _, rows in bins), integers=True)
