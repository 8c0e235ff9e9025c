"""How often something happens: every so many steps, every epoch, or after some time."""

import re
from dataclasses import dataclass
from typing import Any

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_TIME = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?)", re.ASCII)


@dataclass(frozen=True)
class Interval:
    # With neither, it is an epoch.
    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, value: int | str) -> "Interval":
        text = str(value).strip().lower()
        if text == "epoch":
            return cls()
        if re.fullmatch(r"\d{1,18}", text, re.ASCII) and int(text):
            return cls(steps=int(text))
        if (match := _TIME.fullmatch(text)) and float(match[1]):
            return cls(seconds=float(match[1]) * _SECONDS[match[2][0]])
        raise ValueError("should be a number of steps from 1, a time such as 30s, 10m or 2h, or 'epoch'")

    def has_passed(self, last_step: int, step: int, steps_per_epoch: int, seconds: float) -> bool:
        """Steps count from the run's start, so a resume or a skipped step does not shift them."""
        every = self.steps or steps_per_epoch
        return seconds >= self.seconds if self.seconds else step // every > last_step // every


def interval(value: Any) -> int | str:
    """As a recipe keeps it."""
    return Interval.of(value).steps or str(value).strip().lower()
