"""The digests of a run's training rows, by which `eval` knows those rows again."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anytune.data.examples import Example
from anytune.data.store import StoredExamples
from anytune.runs.record import home_of

TRAINED_ROWS_FILE = "trained_rows.bin"
_DIGEST = "<u8"
# Among the digests, it stands for the rows of an earlier run that left none.
UNKNOWN_ROWS = np.zeros(1, np.uint64)


def digests_file(training: Sequence[Example], earlier: Iterable[Path]) -> bytes:
    """The file's content, which takes in the rows of the `earlier` runs from which this one goes on."""
    assert isinstance(training, StoredExamples)
    inherited = [UNKNOWN_ROWS if (x := read_digests(home_of(folder))) is None else x for folder in earlier]
    return np.unique(np.concatenate([training.column("content_digest"), *inherited])).astype(_DIGEST).tobytes()


def read_digests(run: Path) -> NDArray[np.uint64] | None:
    """None if the folder has no such file that can be read."""
    try:
        return np.frombuffer((run / TRAINED_ROWS_FILE).read_bytes(), _DIGEST)
    except (OSError, ValueError):
        return None
