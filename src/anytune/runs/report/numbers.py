"""Numbers as people write them, and axes whose ticks are round."""

import math
from dataclasses import dataclass

import numpy as np

from anytune.runs.report.history import Values

_MOST_INTERVALS = 5


def figure(value: float) -> str:
    """About four digits."""
    size = abs(value)
    if size and not 1e-3 <= size < 1e9:
        return _scientific(value, 3)
    return f"{value:,.{4 if size < 10 else 2 if size < 100 else 0}f}" if size else "0"


def _scientific(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60:,} h {minutes % 60} min"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # Each with its label.
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def share(self, values: Values | float) -> Values:
        """From 0 at the low end to 1 at the high."""
        clipped = np.clip(values, self.low, self.high)
        if self.is_log:
            return (np.log(clipped) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return np.asarray((clipped - self.low) / (self.high - self.low))


def _interval(span: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(span / _MOST_INTERVALS))
    return next(power * x for x in (1, 2, 5, 10) if span / (power * x) <= _MOST_INTERVALS + 1e-9)


def _labelled(first: int, last: int, interval: float) -> list[tuple[float, str]]:
    values = [index * interval for index in range(first, last + 1)]
    largest = max(map(abs, values))
    if not 5e-3 <= largest < 1e12:
        return [(x, _scientific(x, 6) if x else "0") for x in values]
    unit, suffix = next(((x, s) for x, s in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if interval >= x / 5), (1, ""))
    if largest < 1e4 or unit == 1:
        decimals = max(-math.floor(math.log10(interval) + 1e-9), 0)
        return [(x, f"{x:,.{decimals}f}" if x else "0") for x in values]
    return [(x, f"{x / unit:g}{suffix}" if x else "0") for x in values]


def linear_axis(low: float, high: float, whole: bool = False) -> Axis:
    """It starts and ends on a tick."""
    if high - low <= max(1e-4 * abs(high), 1e-30):
        margin = abs(high) / 10 if abs(high) > 1e-30 else 1.0
        low, high = low - margin * bool(low), high + margin
    interval = max(_interval(high - low), float(whole))
    ticks = _labelled(math.floor(low / interval + 1e-9), math.ceil(high / interval - 1e-9), interval)
    return Axis(ticks[0][0], ticks[-1][0], ticks)


def counting_axis(low: int, high: int) -> Axis:
    """For steps or tokens. It spans just the data."""
    high = max(high, low + 1)
    interval = max(_interval(high - low), 1.0)
    return Axis(low, high, _labelled(math.ceil(low / interval), math.floor(high / interval), interval))


def log_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    if last - first <= 3:
        values = [x * 10.0**power for power in range(first, last + 1) for x in (1, 3)]
        values = [
            x for x in values if max(y for y in values if y <= low * 1.001) <= x <= min(y for y in values if y >= high)
        ]
    else:
        stride = math.ceil((last - first) / _MOST_INTERVALS)
        values = [10.0**power for power in range(first, last + stride, stride)]
    ticks = [(x, f"{x:,g}" if 1e-3 <= x < 1e5 else _scientific(x, 1)) for x in values]
    return Axis(values[0], values[-1], ticks, is_log=True)
