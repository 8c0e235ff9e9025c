"""Lays out a classifier's held-out results for the report: a table of its classes, and their confusion matrix."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

# A larger matrix would not fit on the page, so it keeps the classes that are confused most.
_MOST_IN_MATRIX, _SHADES = 20, 4


@dataclass(frozen=True)
class ClassFigures:
    label: str
    # The rows that have this label, that were given it, and both.
    rows: int
    predicted: int
    right: int

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.rows + self.predicted)


class ClassTables:
    def __init__(self, confusion: Sequence[tuple[str, str, int]]) -> None:
        """Each entry of `confusion` has the rows' own label, the label that they were given, and their number."""
        self._cells = Counter({(own, given): rows for own, given, rows in confusion if rows})
        own, given = Counter[str](), Counter[str]()
        for (first, second), rows in self._cells.items():
            own[first] += rows
            given[second] += rows
        found = [ClassFigures(x, own[x], given[x], self._cells[x, x]) for x in sorted(own | given)]
        self.worst_first = sorted(found, key=lambda x: x.f1)
        confused = sorted(found, key=lambda x: 2 * x.right - x.rows - x.predicted)[:_MOST_IN_MATRIX]
        self.in_matrix = [x for x in found if x in confused]

    def row_of(self, own: ClassFigures) -> list[tuple[int, int]]:
        """For each class in the matrix: how many of these rows were given it, and a shade from 0 to 4."""
        counts = [self._cells[own.label, given.label] for given in self.in_matrix]
        return [(rows, rows and math.ceil(_SHADES * rows / own.rows)) for rows in counts]
