"""Keeps Python's cycle collector from scanning, again and again, objects that were made to last."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For imports and loading, which make a million objects and almost no garbage."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This pair moves everything to the oldest generation unscanned. It would also undo a caller's own freeze.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
