"""Splits a grid of cases between the tiers of tests."""

import pytest

slow, full = pytest.mark.slow, pytest.mark.full


def grid(names, cases, *, keep=1, kept=(), rest=full, ids=None):
    """Like `parametrize`. The cases in `keep`, or that many from the start, get the mark `kept`, and others `rest`."""
    cases = list(cases)
    keep = cases[:keep] if isinstance(keep, int) else keep
    assert all(case in cases for case in keep)
    values = [pytest.param(*(x if isinstance(names, tuple) else [x]), marks=kept if x in keep else rest) for x in cases]
    return pytest.mark.parametrize(names, values, ids=ids)
