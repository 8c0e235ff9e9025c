"""Supervised fine-tuning: the next-token loss on each row's trained tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anytune.data.examples import OneRowUnits, Unit
from anytune.inference.scoring import NextTokenLoss

if TYPE_CHECKING:
    # These need pydantic, and a training step runs without it.
    from anytune.data.splits import Splits
    from anytune.planner.schedule import Schedule


@dataclass(frozen=True)
class SFT(NextTokenLoss):
    """Each row is a unit of its own. Ranks other than 0 have neither rows nor a schedule."""

    splits: "Splits | None" = None
    schedule: "Schedule | None" = None

    @property
    def held_out(self) -> Sequence[Unit]:
        return OneRowUnits(self.splits.held_out if self.splits else ())

    def steps(self, done: int) -> Iterator[list[Unit]]:
        assert self.splits and self.schedule, "only rank 0 has the rows"
        rows = self.splits.training
        return ([(rows[index],) for index in indices] for indices in self.schedule.rows(len(rows), done))
