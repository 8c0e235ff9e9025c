"""Puts the cases of a grid in different tiers."""

import pytest


def tiered(cases, quick=(), slow=()):
    """Parameters for a test. The cases at the indices `quick` have no mark, `slow` are slow, and the rest full."""
    marks = dict.fromkeys(slow, pytest.mark.slow) | dict.fromkeys(quick, ())
    return [
        pytest.param(*(case if isinstance(case, tuple) else (case,)), marks=marks.get(index, pytest.mark.full))
        for index, case in enumerate(cases)
    ]
