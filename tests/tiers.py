"""Puts the cases of a test in different tiers: quick (no mark), slow or full."""

import itertools

import pytest


def tiered(cases, quick=(), slow=(), rest="full"):
    """Parameters for a test. `quick` and `slow` list cases, or their indices, and all others get the mark `rest`."""
    cases = list(cases)
    marks = [getattr(pytest.mark, rest)] * len(cases)
    for chosen, mark in ((slow, pytest.mark.slow), (quick, ())):
        for case in chosen:
            marks[case if type(case) is int else cases.index(case)] = mark
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark)
        for case, mark in zip(cases, marks, strict=True)
    ]


def grid(quick=(), slow=(), rest="full", **axes):
    """A decorator that runs a test on each combination of the axes, in the tiers that `tiered` gives them."""
    if len(axes) == 1:
        quick, slow = ([case if type(case) is int else (case,) for case in chosen] for chosen in (quick, slow))
    return pytest.mark.parametrize(list(axes), tiered(itertools.product(*axes.values()), quick, slow, rest))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)
