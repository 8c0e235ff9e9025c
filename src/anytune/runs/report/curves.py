"""Smooths a curve, and thins it to what a screen can show."""

import itertools

import numpy as np

from anytune.runs.report.history import Values

_BUCKETS = 400


def window_for(points: int) -> int:
    """An odd number of points: about a fifteenth of a short run, and less of a long one."""
    return 1 if points < 20 else 2 * max(min(points // 30, 10), points // 100, 2) + 1


def smoothed(values: Values) -> Values:
    """A centred mean, which does not lag. Its window grows from the start, where a loss falls fastest."""
    places = np.arange(len(values))
    reach = np.minimum(window_for(len(values)) // 2, (places + 1) // 2)
    starts, ends = places - reach, np.minimum(places + reach + 1, len(values))
    # One huge value would otherwise swamp the sums' digits for the rest of the run.
    is_huge = np.abs(values) > 1e6 * np.median(np.abs(values))
    sums = [np.concatenate([[0], np.cumsum(np.where(is_huge == kind, values, 0))]) for kind in (False, True)]
    return sum(running[ends] - running[starts] for running in sums) / (ends - starts)


def thinned(steps: Values, values: Values) -> tuple[Values, Values]:
    """The ends, and the least and greatest value of each stretch, so that no spike is lost."""
    if len(steps) <= 2 * _BUCKETS:
        return steps, values
    kept = {0, len(steps) - 1}
    for start, end in itertools.pairwise(np.linspace(0, len(steps), _BUCKETS + 1).astype(int).tolist()):
        kept |= {start + int(values[start:end].argmin()), start + int(values[start:end].argmax())}
    return steps[sorted(kept)], values[sorted(kept)]
