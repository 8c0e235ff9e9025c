"""Decides when to save a checkpoint, which to keep, and what a failure to save means."""

import errno
import shutil
import time
from collections.abc import Callable

from anytune.errors import TrainingError
from anytune.notices import in_units, notify, notify_once
from anytune.recipe.interval import Interval
from anytune.recipe.schema import Recipe
from anytune.runs.checkpoints import Checkpoint
from anytune.runs.folder import RunFolder
from anytune.runs.metrics_log import MetricsLog
from anytune.training.state import State, checkpoint_bytes
from anytune.training.stored_plan import plan_to_store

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

    def warn_if_disk_is_small(self) -> None:
        each = checkpoint_bytes(self._state.lora, self._recipe.keep_best)
        # Older ones go only once the newest is whole.
        coming = max(self._keep + 1 - len(self._folder.checkpoints.newest_first()), 1)
        if (needed := coming * each) > (free := shutil.disk_usage(self._folder.path).free):
            notify(f"the checkpoints may need {in_units(needed)}, and the disk has {in_units(free)} free.")

    def after_step(self, steps_per_epoch: int) -> None:
        """For a step that was applied, and has thereby shown the weights before it to be good."""
        self.prune()
        step = self._state.tally.step
        if not self._interval.has_passed(self._saved_step, step, steps_per_epoch, time.monotonic() - self._saved_at):
            return
        if not self.save() and self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise CannotSaveError(
                f"Training stopped after step {step}, since checkpoints cannot be saved in '{self._folder.path}'. "
                "Make room there, and pass --resume."
            )

    def save(self) -> bool:
        """Returns whether the last step that was applied now has a checkpoint."""
        step = self._state.tally.step
        if not step or ((newest := self.newest) and newest.step == step):
            return bool(step)
        try:
            self._write()
        except OSError as error:
            self._failures += 1
            left = f"That of step {newest.step} is whole" if newest else "There is none before it"
            notify(f"the checkpoint of step {step} could not be saved: {error.strerror or error}. {left}.")
        else:
            self._failures, self._is_pruned = 0, False
            # What an interruption saved is now out of date.
            self._folder.remove_result()
        self._saved_step, self._saved_at = step, time.monotonic()
        return not self._failures

    def _write(self) -> None:
        try:
            self._log.sync()
            self._state.save(self._folder, plan_to_store(self._recipe, self._state.stepper.workspace), self._seconds())
        except OSError as error:
            kept = self._folder.checkpoints.newest_first()
            if error.errno not in _NO_ROOM or len(kept) < max(self._keep, 2) or kept[0].damage():
                raise
            # It would have gone once this one was saved.
            kept[-1].remove()
            notify_once("the disk is nearly full, so the oldest checkpoint goes before a new one is saved.")
            self._write()

    def forget_last_step(self) -> None:
        """Its weights have turned out to be bad."""
        if (newest := self.newest) and newest.step == self._state.tally.step:
            newest.remove()

    def prune(self) -> None:
        if not self._is_pruned:
            self._is_pruned = True
            try:
                self._folder.checkpoints.prune(self._keep)
            except OSError as error:
                notify(f"an old checkpoint could not be removed: {error}.")
