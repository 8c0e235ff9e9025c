"""A run's metrics as columns, read a block at a time so that a million steps take little memory."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.errors import InputError
from anytune.runs.record import METRICS_FILE, parse_step

Values = NDArray[np.float64]

_COLUMNS = ("step", "loss", "eval_loss", "grad_norm", "lr", "tokens", "seconds", "peak_bytes")
_BLOCK_BYTES = 1 << 20
# Beyond this, a figure is no measurement, and sums and axes would overflow.
_LARGEST = 1e100


class History:
    def __init__(self, folder: Path) -> None:
        self.unreadable_lines = 0
        self.skip_reasons: Counter[str] = Counter()
        blocks = [np.empty((len(_COLUMNS) + 1, 0))]
        try:
            with (folder / METRICS_FILE).open("rb") as file:
                while lines := file.readlines(_BLOCK_BYTES):
                    blocks.append(self._block(lines))
        except FileNotFoundError:
            # The first step has not ended.
            pass
        except OSError as error:
            raise InputError(f"'{folder / METRICS_FILE}' cannot be read: {error.strerror}.") from error
        table = np.concatenate(blocks, axis=1)
        table[~(np.abs(table) < _LARGEST)] = np.nan
        # Of a step that is there twice, the later line counts.
        steps, from_end = np.unique(table[0, ::-1], return_index=True)
        *columns, is_skipped = table[:, (table.shape[1] - 1 - from_end)[steps >= 0]]
        self._columns: dict[str, Values] = dict(zip(_COLUMNS, columns, strict=True))
        self.steps = self._columns["step"]
        self.skipped: Values = self.steps[is_skipped > 0]
        seconds = self._columns["seconds"]
        self._columns["speed"] = self._columns["tokens"] / np.where(seconds > 1e-9, seconds, np.nan)

    def _block(self, lines: list[bytes]) -> Values:
        parsed: list[Any]
        try:
            # Twice as fast as a line at a time.
            parsed = json.loads(b"[%b]" % b",".join(lines))
        except (ValueError, RecursionError):
            lines = b"".join(lines).splitlines(keepends=True)
            # A last line without its end is being written, or was when the run was killed.
            parsed = [x for line in lines if line.strip() and ((x := parse_step(line)) or line.endswith(b"\n"))]
        steps = [x for x in parsed if type(x) is dict and type(x.get("step")) is int]
        self.unreadable_lines += len(parsed) - len(steps)
        self.skip_reasons.update(str(x["skipped"]) for x in steps if "skipped" in x)
        columns = [_numbers([x.get(name) for x in steps]) for name in _COLUMNS]
        return np.array([*columns, ["skipped" in x for x in steps]], np.float64)

    def column(self, name: str) -> tuple[Values, Values]:
        """The steps that have this figure, and its values."""
        known = ~np.isnan(self._columns[name])
        return self.steps[known], self._columns[name][known]

    def total(self, name: str) -> float:
        return float(np.nansum(self._columns[name]))

    @property
    def last_step(self) -> int:
        return int(self.steps.max(initial=0))


def _numbers(values: list[Any]) -> Values:
    """NaN for anything else."""
    try:
        return np.array(values, np.float64).reshape(len(values))
    except (ValueError, TypeError, OverflowError):
        return np.array([x if type(x) in (int, float) and abs(x) < _LARGEST else np.nan for x in values], np.float64)
