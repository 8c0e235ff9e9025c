"""A run from its first step, or its checkpoint, to its end, whichever end that is."""

import dataclasses
import itertools
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from anytune.errors import TrainingError, first_line
from anytune.inference.samples import generate_samples
from anytune.notices import count, notify, say
from anytune.planner import summary as plans
from anytune.progress import StepProgress
from anytune.runs.checkpoints import checksums_in
from anytune.runs.folder import TRAINED_ROWS_FILE, RunFolder, digests_file
from anytune.runs.record import METRICS_FILE, MetricsLog, is_anytune_output, run_folder_of
from anytune.runs.trained_recipe import prompt_files, prompt_keys
from anytune.training.divergence import DivergedError, Divergence, check_learned
from anytune.training.job import Job, Prepared
from anytune.training.loggers import Loggers, logger_files, open_loggers
from anytune.training.loop import run_steps
from anytune.training.saver import CannotSaveError, Saver
from anytune.training.state import Metrics, State
from anytune.training.stopping import LostProcessError, Stop, StopRequestedError


def _files_about_rows(job: Job) -> dict[str, bytes]:
    recipe = job.recipe
    record = {**job.splits.record, "identity": {"settings": job.identity.settings}}
    # Any other model is a base, whose own training is never known.
    starts = [Path(recipe.init_adapter)] if recipe.init_adapter else []
    if is_anytune_output(run_folder_of(model := Path(job.source.name))):
        starts.append(model)
    if job.checkpoint is not None and (job.out / TRAINED_ROWS_FILE).is_file():
        starts = [job.out]
    digests = {TRAINED_ROWS_FILE: digests_file(job.splits.training, starts)}
    return prompt_files(job.splits.system, prompt_keys(dict(recipe), record)) | digests


class Running:
    def __init__(self, job: Job, prepared: Prepared) -> None:
        """Opens the run folder, as late as can be: until then, a failure has changed nothing."""
        self.job, self.recipe, self.prepared = job, job.recipe, prepared
        self.stepper, self.schedule = prepared.stepper, prepared.schedule
        self.state = state = State(prepared.stepper, prepared.lora)
        # The steps since the last that was applied.
        self.skipped: list[Metrics] = []
        self._result_step: int | None = None
        self.stop, self._started = Stop(lambda: self.stepper.is_accumulating), time.perf_counter()
        self._divergence = Divergence(self.stepper, job.splits, self.schedule)
        rows = job.audit.encoder, job.splits.read_again, job.audit.has_chats
        self.folder = RunFolder(job.out, job.recipe, job.source, *rows, _files_about_rows(job))
        if job.earlier is not None and job.checkpoint is not None:
            state.restore(job.checkpoint)
            for checkpoint, damage in job.earlier.damaged.items():
                notify(f"checkpoint {checkpoint.path.name} is damaged: {damage}. The one before it is used.")
            notify(f"resuming after step {state.tally.step} of {self.schedule.steps:,}.")
            self.folder.resume(self._details(), job.earlier)
        else:
            if job.splits.held_out and (loss := self._held_out_loss()) is not None:
                state.tally = dataclasses.replace(state.tally, first_eval_loss=loss)
                say(f"step 0/{self.schedule.steps}  held-out loss {loss:.4f}")
            if job.earlier is not None and job.recipe.resume:
                notify("the run had saved no checkpoint, so it starts again.")
                self.folder.set_result_aside()
            logs = logger_files(job.out, str(job.earlier.record.get("id"))) if job.earlier else []
            self.folder.start(self._details(), job.earlier, logs, job.splits.files, job.start_folder)
        self.log = MetricsLog(job.out / METRICS_FILE, state.tally.logged_steps)
        self.saver = Saver(job.recipe, state, self.folder, self.log, self._seconds)
        self.saver.warn_if_disk_is_small(prepared.start)

    def run(self) -> None:
        """Call it inside `stop`."""
        tally = self.state.tally
        # They close last, since that may wait for a network.
        with open_loggers(self.recipe, self.job.out, self.folder.record["id"], tally.logged_steps) as loggers:
            if not tally.logged_steps and tally.first_eval_loss is not None:
                loggers.log({"step": 0, "eval_loss": tally.first_eval_loss})
            self._run_to_an_end(loggers)

    def _run_to_an_end(self, loggers: Loggers) -> None:
        try:
            self._train(loggers)
            self._check_result()
        except CannotSaveError as error:
            self._close_early("interrupted", error, writes_result=True)
            raise
        except LostProcessError as error:
            self._interrupt(error)
            raise
        except TrainingError as error:
            self._fail(error)
            raise
        except BaseException as error:
            self._interrupt(error)
            raise
        self.saver.save()
        self._write_result()
        self.log.sync()
        self._close("finished")

    def add_samples(self) -> bool:
        """Returns whether there are any."""
        if self.recipe.samples and self.stepper.network.is_sharded:
            notify("the report has no sample answers, since each token would gather the whole sharded model.")
            return False
        job, models = self.job, (self.stepper.network, self.prepared.start, self.state.lora)
        if samples := generate_samples(
            *models,
            job.splits,
            job.audit.encoder,
            self.recipe.samples,
            self._seconds(),
            job.sizing.free_memory.usable_bytes,
        ):
            try:
                self.folder.update(samples=samples)
            except OSError as error:
                notify(f"the sample answers could not be saved: {error.strerror}.")
                return False
        return bool(samples)

    def _train(self, loggers: Loggers) -> None:
        state, splits, schedule, done = self.state, self.job.splits, self.schedule, self.state.tally.logged_steps
        with StepProgress(schedule.steps, self.job.device, done) as progress:
            unlogged = [] if state.tally.is_logged else [state.tally.last]
            for metrics in itertools.chain(unlogged, run_steps(self.stepper, splits, schedule, state.tally.step)):
                if "skipped" in metrics:
                    self.skipped.append(metrics)
                elif metrics is not state.tally.last:
                    state.tally, self.skipped = state.tally.after(metrics), []
                if splits.held_out and schedule.evaluates(metrics["step"]):
                    metrics["eval_loss"] = loss = self._held_out_loss()
                    if self.recipe.keep_best and loss is not None and state.tally.applied:
                        state.note_if_best(state.tally.step, loss)
                self.log.append(metrics)
                state.tally = dataclasses.replace(state.tally, is_logged=True)
                loggers.log(metrics)
                progress.update(metrics)
                if not self.skipped:
                    self.saver.after_step(schedule.per_epoch)
                elif self._divergence.has_come(state.tally, self.skipped):
                    raise self._divergence.error(state.tally, self.skipped)
                if metrics["step"] < schedule.steps:
                    self.stop.check()

    def _held_out_loss(self) -> float | None:
        loss = self.stepper.mean_loss(self.job.splits.held_out, self.stop.check_if_overdue)
        if math.isfinite(loss):
            return loss
        notify("the held-out loss is not finite.")
        return None

    def _check_result(self) -> None:
        # No later step shows what the last update did.
        if not self._divergence.weights_are_good(self.state.tally.step):
            raise self._divergence.error(self.state.tally, self.skipped)
        check_learned(self.prepared.start, self.state.lora)
        if skips := self.state.tally.step - self.state.tally.applied + len(self.skipped):
            notify(f"{skips:,} of {count(self.schedule.steps, 'step')} were skipped, and their rows not trained on.")

    def _fail(self, error: TrainingError) -> None:
        is_ruined = isinstance(error, DivergedError) and not error.weights_are_good
        # Weights that were saved by an earlier process may only be failing on this device, or in this precision.
        is_doubtful = (
            is_ruined and self.job.checkpoint is not None and self.job.checkpoint.step == self.state.tally.step
        )
        if isinstance(error, DivergedError) and not is_ruined:
            self.saver.save()
        elif is_ruined and not is_doubtful:
            self.saver.disown_last_step()
        self._close_early("failed", error, writes_result=self.state.best is not None)
        if is_doubtful:
            older = "".join(f" '{x.path}' is the one before." for x in self.folder.checkpoints.newest_first()[1:2])
            notify(f"nothing was learned from the checkpoint that it resumed from, which stays as it was.{older}")
        elif newest := self.saver.newest:
            flag = "--model" if self.recipe.method == "full" else "--init-adapter"
            notify(f"the last good state is '{newest.path}'. {flag} starts another run from it.")

    def _interrupt(self, error: BaseException) -> None:
        """After a signal, or a failure that is not the weights', they may have cost hours."""
        steps_counted = self.state.tally.step + len(self.skipped)
        is_whole = self.state.tally.applied > 0 and self.stepper.last_update_begun <= steps_counted
        if is_whole and self.skipped:
            # The skips may be the first sign of ruined weights.
            with suppress(RuntimeError, MemoryError, LostProcessError):
                is_whole = self._divergence.weights_are_good(self.state.tally.step)
        # Sharded weights that train cannot be gathered from a process that is lost, or left in a step.
        if is_whole := is_whole and self.stepper.can_save:
            self.saver.save()
        self._close_early("interrupted", error, writes_result=is_whole)

    def _close_early(self, status: str, error: BaseException, writes_result: bool) -> None:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        reason = str(error) if isinstance(error, (TrainingError, StopRequestedError)) else first_line(error)
        try:
            if writes_result:
                self._write_result()
                notify(f"the {self.folder.result} of step {self._result_step} was saved in '{self.job.out}'.")
            self._close(status, "Ctrl-C" if is_interrupt else reason)
        except (OSError, RuntimeError, LostProcessError) as failure:
            notify(f"'{self.job.out}' could not be brought up to date: {first_line(failure)}.")
        if (newest := self.saver.newest) is None:
            notify("the run has no checkpoint.")
        elif status == "interrupted":
            notify(f"with the same data and learning settings, --resume goes on after step {newest.step}.")

    def _write_result(self) -> None:
        best, first = self.state.best, self.state.tally.first_eval_loss
        self.stepper.finish()
        if best is not None:
            self.stepper.take_weights(best.weights)
        self.state.write_result(self.folder, self.job.out)
        self._result_step = (best or self.state.tally).step
        if best is not None:
            worse = (
                f", which is no better than {first:.4f} before training" if first and first <= best.eval_loss else ""
            )
            notify(f"keep_best chose step {best.step}, with a held-out loss of {best.eval_loss:.4f}{worse}.")

    def _close(self, status: str, reason: str | None = None) -> None:
        tally, best = self.state.tally, self.state.best
        latest = self.skipped[-1] if self.skipped else tally.last
        summary = {
            "status": status,
            "reason": reason,
            "steps": tally.applied,
            "steps_skipped": tally.step - tally.applied + len(self.skipped),
            "result_step": self._result_step,
            "loss": tally.last.get("loss"),
            "first_eval_loss": tally.first_eval_loss,
            "eval_loss": best.eval_loss if best else latest.get("eval_loss"),
            "tokens": tally.tokens,
            "seconds": self._seconds(),
            "peak_bytes": self.stepper.peak_bytes(),
        }
        if processes := self.stepper.processes():
            summary["processes"] = processes
        self.saver.prune(is_proven=status == "finished")
        self.folder.update(**self._details(), checksums=checksums_in(self.job.out).decode("ascii"), summary=summary)

    def _seconds(self) -> float:
        return self.state.earlier_seconds + time.perf_counter() - self._started

    def _details(self) -> dict[str, Any]:
        job, workspace = self.job, self.stepper.workspace
        # An overflow may have changed the precision on the way, and a lack of memory the budget.
        plan = self.prepared.plan | {
            "precision": plans.describe_precision(job.recipe, workspace.network, job.precision)
        }
        plan |= plans.describe_memory(job.sizing, workspace.planner, workspace.memory)
        return {
            "started": job.started.isoformat(),
            "base": {"model": job.source.name, "revision": job.source.commit, "quantize": job.recipe.quantize},
            "plan": {topic: dataclasses.asdict(decision) for topic, decision in plan.items()},
            **job.splits.record,
            "identity": dataclasses.asdict(job.identity),
            "first_eval_loss": self.state.tally.first_eval_loss,
        }
