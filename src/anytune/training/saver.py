"""Decides when to save a checkpoint, which to keep, and what a failure to save means."""

import errno
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anytune.errors import TrainingError, first_line
from anytune.models.adapters.lora import Lora
from anytune.notices import in_units, notify, notify_once
from anytune.planner.footprint import checkpoint_bytes
from anytune.planner.workspace import plan_to_store
from anytune.recipe.schema import Recipe
from anytune.recipe.values import Interval
from anytune.runs.checkpoints import Checkpoint
from anytune.runs.folder import RunFolder
from anytune.runs.record import MetricsLog
from anytune.training.state import State
from anytune.training.stopping import LostProcessError

# One failure may pass. After more, training on would only add to what is lost.
_MOST_FAILURES_IN_A_ROW = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class CannotSaveError(TrainingError):
    pass


class Saver:
    def __init__(
        self, recipe: Recipe, state: State, folder: RunFolder, log: MetricsLog, seconds: Callable[[], float]
    ) -> None:
        self._recipe, self._state, self._folder, self._log, self._seconds = recipe, state, folder, log, seconds
        self._interval, self._keep = Interval.of(recipe.save_every), recipe.keep_checkpoints
        self._saved_step, self._saved_at, self._failures = state.tally.step, time.monotonic(), 0
        self._is_pruned = False

    @property
    def newest(self) -> Checkpoint | None:
        return next(iter(self._folder.checkpoints.newest_first()), None)

    def warn_if_disk_is_small(self, lora: Lora) -> None:
        each = checkpoint_bytes(lora, self._recipe.optimizer, self._recipe.keep_best)
        # Older ones go only once the newest is whole.
        coming = max(self._keep + 1 - len(self._folder.checkpoints.newest_first()), 1)
        if (needed := coming * each) > (free := shutil.disk_usage(self._folder.path).free):
            notify(f"the checkpoints may need {in_units(needed)}, and the disk has {in_units(free)} free.")

    def after_step(self, steps_per_epoch: int) -> None:
        """For a step that was applied, and has thereby shown the weights before it to be good."""
        if not self._is_pruned:
            self.prune()
        step = self._state.tally.step
        if not self._interval.has_passed(self._saved_step, step, steps_per_epoch, time.monotonic() - self._saved_at):
            return
        if (failure := self.save()) and self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise CannotSaveError(
                f"Training stopped after step {step}, since checkpoints cannot be saved in '{self._folder.path}': "
                f"{failure}. Once that is mended, pass --resume."
            )

    def save(self) -> str:
        """Give the last step that was applied a checkpoint. Returns why that failed, or ""."""
        step, newest, failure = self._state.tally.step, self.newest, ""
        if not step or (newest and newest.step == step):
            return failure
        try:
            self._write()
        # After a fault, a device may refuse every copy, and a lost process takes its shards with it.
        except (OSError, RuntimeError, LostProcessError) as error:
            self._failures, failure = self._failures + 1, getattr(error, "strerror", None) or first_line(error)
            left = f"That of step {newest.step} is whole" if newest else "There is none before it"
            notify(f"the checkpoint of step {step} could not be saved: {failure}. {left}.")
        else:
            self._failures, self._is_pruned = 0, False
            with _telling_if_it_stays(f"the {self._folder.result} that an interruption saved"):
                self._folder.remove_result()
        self._saved_step, self._saved_at = step, time.monotonic()
        return failure

    def _write(self) -> None:
        try:
            self._log.sync()
            self._state.save(self._folder, plan_to_store(self._recipe, self._state.stepper.workspace), self._seconds())
        except OSError as error:
            kept = self._folder.checkpoints.newest_first()
            if error.errno not in _NO_ROOM or len(kept) < 2 or kept[0].damage():
                raise
            kept[-1].remove()
            notify_once("the disk is nearly full, so the oldest checkpoint goes before a new one is saved.")
            self._write()

    def disown_last_step(self) -> None:
        """Its weights have turned out to be bad."""
        if (newest := self.newest) and newest.step == self._state.tally.step:
            with _telling_if_it_stays(newest.path.name):
                newest.set_aside("diverged")

    def prune(self, is_proven: bool = True) -> None:
        """Until a step has been made from the newest checkpoint, the one before it may be the last good state."""
        self._is_pruned = True
        with _telling_if_it_stays("an old checkpoint"):
            self._folder.checkpoints.prune(self._keep if is_proven else max(self._keep, 2))


@contextmanager
def _telling_if_it_stays(what: str) -> Iterator[None]:
    """Windows removes no file that another program has open."""
    try:
        yield
    except OSError as error:
        notify_once(f"{what} could not be removed: {error.strerror}.")
