"""Rank 0's record of a run: the run folder, its metrics and checkpoints, and the result, however the run ends."""

import dataclasses
import errno
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anytune.distributed.signals import StopRequestedError
from anytune.distributed.watchdog import LostRankError
from anytune.errors import DivergedError, TrainingError, UserCodeError, first_line
from anytune.hardware.memory import peak_bytes
from anytune.inference.samples import generate_samples
from anytune.models.loading.stored import Blockwise
from anytune.notices import count, in_units, notify, notify_once
from anytune.planner.description import updated_plan
from anytune.planner.footprint import checkpoint_bytes
from anytune.planner.workspace import plan_to_json
from anytune.progress import StepProgress
from anytune.recipe.values import Interval
from anytune.runs import atomic
from anytune.runs.checkpoints import BEST_FILE, OPTIMIZER_FILE, REFERENCE_FILE, STATE_FILE, Checkpoint, checksums_in
from anytune.runs.folder import TRAINED_ROWS_FILE, RunFolder, digests_file
from anytune.runs.record import CLASSES_FILE, METRICS_FILE, MetricsLog, ignore_file, is_anytune_output, run_folder_of
from anytune.runs.result import OnStep
from anytune.runs.tensor_files import write_tensors
from anytune.runs.trained_recipe import class_files, prompt_files, prompt_keys
from anytune.training.divergence import check_learned
from anytune.training.job import Job
from anytune.training.loggers import logger_files, open_loggers
from anytune.training.prepare import Prepared
from anytune.training.reporting import LiveReport, for_verdict, warn_of_collapse, write_report
from anytune.training.state import Metrics, TrainState

# One failure to save may pass. After more, training on would only add to what is lost.
_MOST_FAILURES_IN_A_ROW = 2
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


class CannotSaveError(TrainingError):
    pass


class Recorder:
    def __init__(self, job: Job, prepared: Prepared, on_step: OnStep | None = None) -> None:
        """Nothing is written until `open`."""
        resumed = job.earlier.record if job.earlier and job.checkpoint else {}
        self._first_start = resumed.get("started") or datetime.now().replace(microsecond=0).isoformat()
        self._on_step, self._live_report = on_step, LiveReport(job.out)
        self._job, self._recipe, self._prepared, self._stepper = job, job.recipe, prepared, prepared.stepper
        self.folder = RunFolder(
            job.out,
            job.recipe,
            job.source,
            job.audit.encoder,
            job.splits.read_again,
            job.audit.has_chats,
            _files_about_rows(job),
        )
        self.worker_peaks = [0] * (self._stepper.world.size - 1)
        earlier_seconds = job.checkpoint.state()["seconds"] if job.checkpoint else 0.0
        self._started = time.perf_counter() - earlier_seconds
        self._failures, self._is_pruned = 0, False
        self._result_step: int | None = None
        self._rollouts: MetricsLog | None = None

    def open(self, state: TrainState) -> None:
        """Start the run folder, or take it up again at the checkpoint."""
        job = self._job
        if job.earlier is not None and job.checkpoint is not None:
            for checkpoint, damage in job.earlier.damaged.items():
                notify(f"checkpoint {checkpoint.path.name} is damaged: {damage}. The one before it is used.")
            notify(f"resuming after step {state.step} of {self._prepared.schedule.steps:,}.")
            self.folder.resume(self._details(state), job.earlier)
        else:
            if job.earlier is not None and job.recipe.resume:
                notify("the run had saved no checkpoint, so it starts again.")
                self.folder.set_result_aside()
            logs = logger_files(job.out, str(job.earlier.record.get("id"))) if job.earlier else []
            self.folder.start(self._details(state), job.earlier, logs, job.splits.files, job.start_folder)
        self._log = MetricsLog(job.out / METRICS_FILE, state.logged_steps)
        if (lost := state.logged_steps - self._log.lines_kept) > 0:
            notify(f"{METRICS_FILE} has lost the lines of {count(lost, 'step')}. Training does not need them.")
        if job.recipe.save_rollouts:
            ignore_file(job.out, file := Path(job.recipe.save_rollouts))
            self._rollouts = MetricsLog(file, state.step)
        self._saved_step, self._saved_at = state.step, time.monotonic()
        self._warn_if_disk_is_small()

    @contextmanager
    def logging(self, state: TrainState) -> Iterator[None]:
        """The loggers and the progress bar. On leaving, the report is written."""
        with ExitStack() as stack:
            stack.callback(write_report, self._job.out)
            # The loggers close after the last save, since closing may wait for a network.
            run_id = self.folder.record["id"]
            self._loggers = stack.enter_context(open_loggers(self._recipe, self._job.out, run_id, state.logged_steps))
            if not state.logged_steps and (state.first_eval_loss is not None or state.first_eval):
                self._loggers.log({"step": 0, "eval_loss": state.first_eval_loss, **state.first_eval})
            self._bar = stack.enter_context(ExitStack())
            progress = StepProgress(
                self._prepared.schedule.steps,
                self._job.device,
                state.logged_steps,
                self._prepared.objective.metric_names,
            )
            self._progress = self._bar.enter_context(progress)
            yield

    def append(self, metrics: Metrics) -> None:
        self._log.append(metrics)

    def save_rollouts(self) -> None:
        """Write the completions of the step that has just been made."""
        objective = self._prepared.objective
        if self._rollouts is not None:
            self._rollouts.append(*objective.rollout_lines)
        objective.rollout_lines = []

    def show(self, metrics: Metrics) -> bool:
        """Returns whether `on_step` asks to stop."""
        self._loggers.log(metrics)
        self._progress.update(metrics)
        self._live_report.refresh()
        answer: Any = self._on_step and self._on_step(dict(metrics))
        # A function such as a file's `write` returns a number, and does not mean to stop. numpy has a True of its own.
        return answer is True or answer is np.True_

    def is_checkpoint_due(self, state: TrainState) -> bool:
        if state.skipped:
            return False
        if not self._is_pruned:
            # A step has been applied, which shows the newest checkpoint to be good.
            self._prune(is_proven=True)
        interval, per_epoch = Interval.of(self._recipe.save_every), self._prepared.schedule.per_epoch
        return interval.has_passed(self._saved_step, state.step, per_epoch, time.monotonic() - self._saved_at)

    def save_or_give_up(self, state: TrainState) -> None:
        if (failure := self._save(state)) and self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise CannotSaveError(
                f"Training stopped after step {state.step}, since checkpoints cannot be saved in '{self.folder.path}': "
                f"{failure}. Once that is mended, pass --resume."
            )

    def check_learned(self, state: TrainState) -> None:
        self._bar.close()
        self._prepared.objective.conclude()
        check_learned(self._prepared.start, self._prepared.lora)
        if state.steps_skipped:
            steps = count(self._prepared.schedule.steps, "step")
            notify(f"{state.steps_skipped:,} of {steps} were skipped, and their rows not trained on.")

    def finish(self, state: TrainState, is_whole: bool) -> None:
        """A run that is not whole was stopped by `on_step`, and can be resumed."""
        self._bar.close()
        self._save(state)
        self._write_result(state)
        self._log.sync()
        self._close(state, *(("finished", None) if is_whole else ("interrupted", "on_step asked to stop.")))
        if self._job.splits.feedback != "none":
            warn_of_collapse(self._job.out)

    def close_early(self, state: TrainState, error: BaseException) -> None:
        """Save what can be trusted after a signal or a failure, and say how to go on."""
        self._bar.close()
        if isinstance(error, CannotSaveError):
            self._close_unfinished(state, "interrupted", error, writes_result=True)
        elif isinstance(error, TrainingError) and not isinstance(error, (LostRankError, UserCodeError)):
            self._close_failed(state, error)
        else:
            stepper = self._stepper
            is_between_updates = stepper.last_update_begun <= state.steps_run
            # Shards cannot be gathered from a rank that is lost, or that was left in the middle of a step.
            can_gather = not stepper.weights.sharded or stepper.world.can_request
            if can_save := bool(state.applied) and is_between_updates and state.weights_are_good and can_gather:
                self._save(state)
            self._close_unfinished(state, "interrupted", error, writes_result=can_save)

    def add_samples(self) -> None:
        """Put answers from before and after training in run.json and the report."""
        job, network = self._job, self._stepper.network
        if self._recipe.samples and network.is_sharded:
            notify("the report has no sample answers, since each token would gather the whole sharded model.")
            return
        usable = self._stepper.workspace.planner.free_memory.usable_bytes
        models = network, self._prepared.start, self._prepared.lora
        if samples := generate_samples(
            *models, job.splits, job.audit.encoder, job.recipe.samples, self._seconds(), usable
        ):
            try:
                self.folder.update(samples=samples)
            except OSError as error:
                notify(f"the sample answers could not be saved: {error.strerror}.")
            else:
                write_report(job.out)

    @property
    def _newest(self) -> Checkpoint | None:
        return next(iter(self.folder.checkpoints.newest_first()), None)

    def _warn_if_disk_is_small(self) -> None:
        # An old checkpoint goes only once the newest is whole.
        coming = max(self._recipe.keep_checkpoints + 1 - len(self.folder.checkpoints.newest_first()), 1)
        needed = coming * checkpoint_bytes(self._prepared.start, self._recipe.optimizer, self._recipe.keep_best)
        if needed > (free := shutil.disk_usage(self.folder.path).free):
            notify(
                f"the checkpoints may need {in_units(needed)}, and the disk has {in_units(free)} free. "
                "A run that cannot save stops, with its last checkpoint whole."
            )

    def _save(self, state: TrainState) -> str:
        """Give the last step that was applied a checkpoint. Returns why that failed, or ""."""
        newest, failure = self._newest, ""
        if not state.step or (newest and newest.step == state.step):
            return failure
        try:
            self._write_checkpoint(state)
        # After a fault, a device may refuse every copy, and a lost rank takes its shards with it.
        except (OSError, RuntimeError, LostRankError) as error:
            self._failures, failure = self._failures + 1, getattr(error, "strerror", None) or first_line(error)
            left = f"That of step {newest.step} is whole" if newest else "There is none before it"
            notify(f"the checkpoint of step {state.step} could not be saved: {failure}. {left}.")
        else:
            self._failures, self._is_pruned = 0, False
            with _telling_if_it_stays(f"the {self.folder.result} that an interruption saved"):
                self.folder.remove_result()
        self._saved_step, self._saved_at = state.step, time.monotonic()
        return failure

    def _write_checkpoint(self, state: TrainState) -> None:
        stepper, whole = self._stepper, self._stepper.weights.whole
        stored = state.to_json() | {"seconds": self._seconds(), "plan": plan_to_json(stepper.workspace)}
        stored |= {"loss_scale": stepper.scaling, "record": self.folder.record}
        try:
            for log in filter(None, (self._log, self._rollouts)):
                log.sync()
            with self.folder.checkpoints.writing(state.step) as path:
                self._write_weights(path, "weight")
                moments = {}
                for key, own in stepper.moments().items():
                    name, _, kind = key.rpartition(".")
                    moments[key] = whole(name, kind, own)
                write_tensors(path / OPTIMIZER_FILE, moments)
                if state.best is not None:
                    write_tensors(path / BEST_FILE, {x: whole(x, "best", own) for x, own in state.best.weights.items()})
                if (reference := self._prepared.objective.reference).is_used:
                    write_tensors(path / REFERENCE_FILE, reference.tensors())
                atomic.write_json(path / STATE_FILE, stored)
        except OSError as error:
            kept = self.folder.checkpoints.newest_first()
            if error.errno not in _DISK_IS_FULL or len(kept) < 2 or kept[0].damage():
                raise
            kept[-1].remove()
            notify_once("the disk is nearly full, so the oldest checkpoint goes before a new one is saved.")
            self._write_checkpoint(state)

    def _write_weights(self, folder: Path, kind: str) -> None:
        weights = self._stepper.weights
        shards: Mapping[str, Tensor | Blockwise] = {
            x: weights.whole(x, kind, weights.local[x]) for x in weights.sharded
        }
        self.folder.write_result(folder, self._stepper.network.model, self._prepared.lora, shards)  # type: ignore[arg-type]

    def _write_result(self, state: TrainState) -> None:
        self._stepper.free()
        if (best := state.best) is not None:
            # Nothing runs on a sharded model after this, so its shards need only be saved from their copies.
            with torch.no_grad():
                for name, weight in self._stepper.weights.replicated.items():
                    weight.copy_(best.weights[name])
        self._write_weights(self._job.out, "best" if best else "weight")
        self._result_step = (best or state).step
        if (classes := self._job.splits.classes) and state.findings.get("step") == self._result_step:
            calibrated = dataclasses.replace(classes, temperature=state.findings["temperature"])
            atomic.write_bytes(self._job.out / CLASSES_FILE, class_files(calibrated)[CLASSES_FILE])
        if best is not None:
            value = best.figures[key := f"eval_{(goal := self._prepared.objective.followed)}"]
            first = state.first_eval_loss if goal == "loss" else state.first_eval.get(key)
            is_no_better = first is not None and (first <= value if goal == "loss" else first >= value)
            worse = f", which is no better than {first:.4f} before training" if is_no_better else ""
            notify(f"keep_best chose step {best.step}, with a held-out {goal} of {value:.4f}{worse}.")

    def _prune(self, is_proven: bool) -> None:
        """Until a step has been made from the newest checkpoint, the one before it may be the last good state."""
        self._is_pruned, keep = True, self._recipe.keep_checkpoints
        with _telling_if_it_stays("an old checkpoint"):
            self.folder.checkpoints.prune(keep if is_proven else max(keep, 2))

    def _close_failed(self, state: TrainState, error: TrainingError) -> None:
        is_ruined = isinstance(error, DivergedError) and not error.weights_are_good
        # Weights that an earlier process saved may only be failing on this device, or in this precision.
        is_doubtful = is_ruined and self._job.checkpoint is not None and self._job.checkpoint.step == state.step
        if isinstance(error, DivergedError) and not is_ruined:
            self._save(state)
        elif is_ruined and not is_doubtful and (ruined := self._newest) and ruined.step == state.step:
            with _telling_if_it_stays(ruined.path.name):
                ruined.set_aside("diverged")
        self._close_unfinished(state, "failed", error, writes_result=state.best is not None)
        if is_doubtful:
            older = "".join(f" '{x.path}' is the one before." for x in self.folder.checkpoints.newest_first()[1:2])
            notify(f"nothing was learned from the checkpoint that it resumed from, which stays as it was.{older}")
        elif newest := self._newest:
            flag = "--model" if self._recipe.method == "full" else "--init-adapter"
            notify(f"the last good state is '{newest.path}'. {flag} starts another run from it.")

    def _close_unfinished(self, state: TrainState, status: str, error: BaseException, writes_result: bool) -> None:
        reason = str(error) if isinstance(error, (TrainingError, StopRequestedError)) else first_line(error)
        try:
            if writes_result:
                self._write_result(state)
                notify(f"the {self.folder.result} of step {self._result_step} was saved in '{self._job.out}'.")
            self._close(state, status, "Ctrl-C" if isinstance(error, KeyboardInterrupt) else reason)
        except (OSError, RuntimeError, LostRankError) as failure:
            notify(f"'{self._job.out}' could not be brought up to date: {first_line(failure)}.")
        if (newest := self._newest) is None:
            notify("the run has no checkpoint.")
        elif status == "interrupted":
            notify(f"with the same data and learning settings, --resume goes on after step {newest.step}.")

    def _close(self, state: TrainState, status: str, reason: str | None = None) -> None:
        latest, peaks = (state.last, *state.skipped)[-1], [peak_bytes(self._job.device), *self.worker_peaks]
        held_out = state.best.figures if state.best else latest
        summary = {
            "status": status,
            "reason": reason,
            "steps": state.applied,
            "steps_skipped": state.steps_skipped,
            "result_step": self._result_step,
            "loss": state.last.get("loss"),
            "first_eval_loss": state.first_eval_loss,
            "eval_loss": held_out.get("eval_loss"),
            "metrics": {key.removeprefix("eval_"): x for key, x in held_out.items() if key.startswith("eval_")},
            "tokens": state.tokens,
            "seconds": self._seconds(),
            "peak_bytes": max(peaks),
        }
        if self._prepared.objective.goal == "reward":
            summary |= {"reward": state.last.get("reward"), "eval_reward": held_out.get("eval_reward")}
            summary["first_eval_reward"] = state.first_eval.get("eval_reward")
        if self.worker_peaks:
            by_rank = zip(self._prepared.frozen_bytes, peaks, strict=True)
            summary["processes"] = [{"frozen_bytes": frozen, "peak_bytes": peak} for frozen, peak in by_rank]
        self._prune(is_proven=status == "finished")
        checksums = checksums_in(self._job.out).decode("ascii")
        self.folder.update(**self._details(state), checksums=checksums, summary=summary)

    def _seconds(self) -> float:
        """Of the whole run, with the time before any resume."""
        return time.perf_counter() - self._started

    def _details(self, state: TrainState) -> dict[str, Any]:
        job = self._job
        plan = updated_plan(self._prepared.plan, self._stepper.workspace, job.precision)
        return {
            "started": self._first_start,
            "base": {"model": job.source.name, "revision": job.source.commit, "quantize": job.recipe.quantize},
            "plan": {topic: dataclasses.asdict(decision) for topic, decision in plan.items()},
            **job.splits.record,
            "identity": dataclasses.asdict(job.identity),
            "first_eval_loss": state.first_eval_loss,
            "first_eval": state.first_eval,
            "metrics": self._prepared.objective.metric_names,
            "classifier": state.findings or None,
            "for_verdict": for_verdict(job.recipe, job.source),
            **self._prepared.objective.record(state.objective),
        }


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
    return (
        prompt_files(job.splits.system, prompt_keys(dict(recipe), record)) | digests | class_files(job.splits.classes)
    )


@contextmanager
def _telling_if_it_stays(what: str) -> Iterator[None]:
    """Windows removes no file that another program has open."""
    try:
        yield
    except OSError as error:
        notify_once(f"{what} could not be removed: {error.strerror}.")
