"""Keeps a few cases of a grid in the quick or the slow tests, and leaves the other cases to the full ones."""

import itertools

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def grid(quick=(), slow=(), **axes):
    """Parametrise a test over every combination of the axes. `quick` and `slow` list combinations."""
    cases = list(itertools.product(*axes.values()))
    quick, slow = ([case if len(axes) > 1 else (case,) for case in kept] for kept in (quick, slow))
    assert all(case in cases for case in (*quick, *slow))

    def marks(case):
        return () if case in quick else pytest.mark.slow if case in slow else pytest.mark.full

    return pytest.mark.parametrize(list(axes), [pytest.param(*case, marks=marks(case)) for case in cases])
