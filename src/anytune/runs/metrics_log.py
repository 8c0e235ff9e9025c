"""Appends to metrics.jsonl, so that it has each step once whatever happens between two of them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.notices import count, notify
from anytune.runs.record import parse_step


class MetricsLog:
    def __init__(self, path: Path, steps: int) -> None:
        """Keeps the lines of the first `steps` steps. Later ones are about to be trained again."""
        self._path, self._waiting, self._size = path, b"", 0
        found, read = 0, 0
        with path.open("a+b") as file:
            file.seek(0)
            for line in file:
                read += len(line)
                if line.endswith(b"\n") and (metrics := parse_step(line)):
                    if metrics["step"] > steps:
                        break
                    found, self._size = found + 1, read
            file.truncate(self._size)
        if found < steps:
            notify(f"{path.name} has lost the lines of {count(steps - found, 'step')}. Training does not need them.")

    def append(self, metrics: Mapping[str, Any]) -> None:
        """A line that cannot be written waits for the next call."""
        is_behind = bool(self._waiting)
        self._waiting += json.dumps(metrics, allow_nan=False).encode("ascii") + b"\n"
        try:
            self._write()
        except OSError as error:
            if not is_behind:
                notify(f"{self._path.name} cannot be written: {error.strerror}. Its lines wait until it can.")

    def sync(self) -> None:
        """Raises unless every line is on the disk."""
        self._write(syncs=True)

    def _write(self, syncs: bool = False) -> None:
        with self._path.open("ab") as file:
            # A write that failed may have left part of a line.
            if file.tell() > self._size:
                file.truncate(self._size)
            file.write(self._waiting)
            file.flush()
            if syncs:
                os.fsync(file.fileno())
            size = os.fstat(file.fileno()).st_size
        self._size, self._waiting = size, b""
