"""The training loop: steps, evaluation, logging, saving and stopping. Every rank runs it.

The objective supplies each step's units and the loss, the `Stepper` makes the update, and the `Recorder` writes the run
folder. Only rank 0 has the data and a recorder.
"""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from anytune.data.examples import Unit, labels_in
from anytune.distributed.data_parallel import scatter_units
from anytune.distributed.signals import StopSignals
from anytune.distributed.watchdog import LostRankError
from anytune.distributed.world import ConnectedWorld
from anytune.hardware.device import wait_for
from anytune.hardware.memory import peak_bytes
from anytune.inference.scoring import Evaluator, NextTokenLoss
from anytune.notices import count, notify, say
from anytune.objectives.objective import Objective
from anytune.planner.schedule import Schedule
from anytune.progress import RowProgress, held_out_summary
from anytune.runs.checkpoints import BEST_FILE, OPTIMIZER_FILE, REFERENCE_FILE, Checkpoint
from anytune.runs.tensor_files import read_tensors
from anytune.training import divergence
from anytune.training.recorder import Recorder
from anytune.training.state import Best, Metrics, TrainState
from anytune.training.stepper import Stepper

T = TypeVar("T")

# Several ranks evaluate in rounds of so many steps' units, each about as long as a step. A stop waits for a round.
_STEPS_IN_A_ROUND = 3


class Trainer:
    def __init__(self, stepper: Stepper, objective: Objective, schedule: Schedule, keep_best: bool = False) -> None:
        self.stepper, self.objective, self.schedule, self.keep_best = stepper, objective, schedule, keep_best
        self.world = stepper.world
        self.state = TrainState()
        self._stop = StopSignals(can_give_up=lambda: stepper.is_accumulating)
        self._recorder: Recorder | None = None
        self._has_held_out = False
        # The held-out figure that `keep_best` follows, and whether `on_step` has asked to stop.
        self._followed, self._is_dismissed = "eval_loss", False

    def run(self, recorder: Recorder | None = None, checkpoint: Checkpoint | None = None) -> None:
        """Train from the start or from a checkpoint, and save however the run ends. A worker passes neither."""
        self._recorder = recorder
        facts = [checkpoint is not None, len(self.objective.held_out) > 0, f"eval_{self.objective.followed}"]
        resumes, self._has_held_out, self._followed = self.world.broadcast(facts)
        if resumes:
            self._restore(checkpoint)
        else:
            self._measure_start()

        with ExitStack() as stack:
            if recorder is not None:
                # As late as can be: until the folder is opened, a failure has changed nothing.
                recorder.open(self.state)
                stack.enter_context(self._stop)
                stack.enter_context(recorder.logging(self.state))
            try:
                self._train()
            except BaseException as error:
                if recorder is not None:
                    recorder.close_early(self.state, error)
                raise
            is_whole = not self._is_dismissed or self.state.steps_run == self.schedule.steps
            try:
                self._on_rank_0(lambda recorder: recorder.finish(self.state, is_whole))
            except LostRankError:
                # A worker that dies once the result is whole has cost nothing.
                if not (recorder and recorder.folder.record["summary"]):
                    raise

    def _measure_start(self) -> None:
        """Score what only the weights from before step 1 can."""
        self.objective.reference.is_policy = True
        if self.objective.reference.is_ahead:
            steps = itertools.islice(self._units_after(0), self.schedule.steps)
            with RowProgress(self.schedule.steps, "the reference", is_exact=True, noun="steps") as progress:
                for units in steps:
                    self.objective.score_reference(units, self.stepper.scorer)
                    if self.world.is_rank_0:
                        progress.advance()
        if self._has_held_out and (
            summary := held_out_summary(figures := self._evaluate(), self.objective.metric_names)
        ):
            self.state = replace(self.state, first_eval_loss=figures.pop("eval_loss", None), first_eval=figures)
            say(f"step 0/{self.schedule.steps}  held-out {summary}")

    def _train(self) -> None:
        if not self.state.is_logged:
            # The run was stopped during this step's evaluation.
            self._end_step(self.state.last)
        steps = self.steps(self.state.step)
        while not self._ends_early() and (metrics := next(steps, None)):
            if self._recorder is not None:
                self._recorder.save_rollouts()
            self.state = self.state.after(metrics, self.objective.state)
            metrics["peak_bytes"] = self._largest_peak(metrics["peak_bytes"])
            self._end_step(metrics)
        # No later step shows what the last update did.
        self._check_weights()
        if not self.state.weights_are_good:
            self._raise_diverged()
        self.stepper.weights.match_rank_0(self.stepper.optimizer)
        if not self._is_dismissed:
            self._on_rank_0(lambda recorder: recorder.check_learned(self.state))

    def _ends_early(self) -> bool:
        state, patience = self.state, self.schedule.patience
        if patience and state.best and state.step - state.gained_at >= patience and state.step < self.schedule.steps:
            notify(f"the run ends here, since {self._followed} has made no gain after step {state.gained_at}.")
            return True
        return self._is_dismissed or self.objective.is_spent(self.world)

    def steps(self, done: int = 0) -> Iterator[Metrics]:
        """Make each step that follows step number `done`, and yield its metrics."""
        source, stepper, objective = self._units_after(done), self.stepper, self.objective
        # A step can be laid out during the one before, unless it must first be scored with that one's update.
        is_early = not objective.prepares_with_model
        # Sampling may outlast a scheduler's grace, so a stop gives it up. A sharded model could not then be saved.
        scorer = stepper.scorer
        scorer = scorer if stepper.network.is_sharded else replace(scorer, may_stop=self._stop.check_if_overdue)
        units: Sequence[Unit]
        upcoming = next(source, [])
        upcoming_share = stepper.scorer.share(upcoming) if is_early else ()
        for number in range(done + 1, self.schedule.steps + 1):
            started, lr = time.perf_counter(), self.schedule.lr(number)
            units, upcoming = upcoming, next(source, [])
            units = units if is_early else objective.prepare(units, scorer)
            share = upcoming_share if is_early else stepper.scorer.share(units)
            upcoming_share = stepper.scorer.share(upcoming) if is_early else ()
            objective.reference.is_policy = False
            with self.world.communicating():
                result = stepper.step(number, share, lr, upcoming_share)
                wait_for(stepper.device)
            rows = [row for unit in units for row in unit]
            metrics: Metrics = {
                "step": number,
                "loss": result.loss,
                "grad_norm": result.grad_norm,
                "lr": lr,
                "tokens": sum(map(len, rows)),
                "target_tokens": labels_in(rows),
                "seconds": time.perf_counter() - started,
                "peak_bytes": peak_bytes(stepper.workspace.planner.device),
                **(result.metrics and objective.figures(result.metrics)),
                **objective.step_figures,
            }
            if result.skipped:
                metrics["skipped"] = result.skipped
                if rows:
                    notify(f"step {number} was skipped: {result.skipped}. Its first row is {rows[0].origin}.")
            elif number == 1:
                self._tell_of_unreached_adapters()
            yield metrics

    def _end_step(self, metrics: Metrics) -> None:
        """Evaluate, log, save and stop, as far as each is due."""
        if len(self.state.skipped) == 1:
            # A skipped step may be the first sign of ruined weights, which a stop must not save.
            self._check_weights()
        if self._has_held_out and (self.schedule.evaluates(metrics["step"]) or self.objective.is_spent(self.world)):
            metrics |= self._evaluate()
            self._weigh(metrics)
        is_checkpoint_due, self._is_dismissed = self._on_rank_0(lambda recorder: self._log(recorder, metrics))
        if divergence.has_diverged(self.state, self.schedule.steps):
            self._raise_diverged()
        if is_checkpoint_due:
            self.stepper.weights.match_rank_0(self.stepper.optimizer)
            self._on_rank_0(lambda recorder: recorder.save_or_give_up(self.state))
        if metrics["step"] < self.schedule.steps:
            self._on_rank_0(lambda _: self._stop.check())

    def _log(self, recorder: Recorder, metrics: Metrics) -> list[bool]:
        """Returns what only rank 0 knows: whether a checkpoint is due, and whether `on_step` has asked to stop."""
        recorder.append(metrics)
        self.state = replace(self.state, is_logged=True)
        is_dismissed = recorder.show(metrics)
        return [recorder.is_checkpoint_due(self.state), is_dismissed]

    def _evaluate(self) -> Metrics:
        """The held-out figures. One that is not finite is None."""
        means = self.objective.evaluate(evaluator := self._evaluator(self._stop.check_if_overdue))
        if not math.isfinite(means[self.objective.goal]):
            notify(f"the held-out {self.objective.goal} is not finite.")
        elif self.objective.task_metrics:
            means |= self.objective.task_metrics.measure(evaluator, self.state.step)
        return {f"eval_{name}": mean if math.isfinite(mean) else None for name, mean in means.items()}

    def _evaluator(self, may_stop: Callable[[], None] = lambda: None) -> Evaluator:
        round_size = _STEPS_IN_A_ROUND * max(self.schedule.batch_size, self.world.size)
        on_rank_0 = functools.partial(self._on_rank_0, lambda _: may_stop())
        return Evaluator(self.stepper.workspace, self.world, round_size, may_stop=on_rank_0)

    def _weigh(self, metrics: Metrics) -> None:
        """Take in an evaluation. With `keep_best`, keep its weights if they are the best so far."""
        state, figures = self.state, {name: x for name, x in metrics.items() if name.startswith("eval_")}
        if self.keep_best:
            if figures.get(self._followed) is None or not state.applied:
                return
            merit, to_beat = self._merit(figures), self._merit(state.best.figures) if state.best else (-math.inf, 0.0)
            # Greedy rewards often tie, and the later weights have then learned more.
            if merit < to_beat or (merit == to_beat and "eval_loss" in figures):
                return
            own = {k: x.detach().to("cpu", copy=True) for k, x in self.stepper.parameters.items() if self._keeps(k)}
            gained_at = metrics["step"] if merit[0] > to_beat[0] else state.gained_at
            state = replace(state, best=Best(state.step, figures, own), gained_at=gained_at)
        findings = self.objective.task_metrics and self.objective.task_metrics.findings()
        self.state = replace(state, findings=findings | {"step": state.step} if findings else {})

    def _merit(self, figures: Mapping[str, Any]) -> tuple[float, float]:
        """More is better. The loss decides between weights whose metric is equal."""
        by_loss = -(figures.get("eval_loss") or 0.0)
        return by_loss if self._followed == "eval_loss" else figures[self._followed], by_loss

    def _keeps(self, name: str) -> bool:
        """Whether this rank keeps its copy of a best weight. Of a replicated one, rank 0's copy is enough."""
        return self.world.is_rank_0 or name in self.stepper.weights.sharded

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        """Take all from rank 0's checkpoint but the weights and the plan, with which the model was prepared."""

        def tensors_of(file: str) -> Iterator[tuple[str, Tensor]]:
            return self.world.broadcast_tensors(read_tensors(checkpoint.path / file) if checkpoint else ())

        stored = self.world.broadcast(checkpoint and checkpoint.state())
        self.stepper.restore(tensors_of(OPTIMIZER_FILE), stored["loss_scale"])
        best = tensors_of(BEST_FILE) if stored["best"] else ()
        own = {name: self.stepper.weights.own_part(name, x).clone() for name, x in best if self._keeps(name)}
        self.state = TrainState.from_json(stored, own)
        self.objective.state = self.state.objective
        if checkpoint and self.objective.reference.is_used:
            self.objective.reference.restore(dict(read_tensors(checkpoint.path / REFERENCE_FILE)))

    def _check_weights(self) -> None:
        """The weights are good if the shortest row that their last update was made on still has a finite loss."""
        if self.state.step:
            rows = sorted((row for unit in next(self._units_after(self.state.step - 1)) for row in unit), key=len)
            # A prompt has no labels of its own.
            units = [(x.continued([0], [0]) if x.task else x,) for x in rows[:1]]
            loss = self._evaluator().means(NextTokenLoss(), units)["loss"]
            self.state = replace(self.state, weights_are_good=math.isfinite(loss))

    def _raise_diverged(self) -> None:
        """End a run that has diverged, naming the rows and the layer at fault."""
        state = self.state
        steps = self._units_after(state.step if state.skipped else state.step - 1)
        prepared = [
            self.objective.prepare(x, self.stepper.scorer) for x in itertools.islice(steps, len(state.skipped) or 1)
        ]
        suspects = divergence.distinct(itertools.chain.from_iterable(prepared))
        # Every rank runs each of them, since a sharded model needs all ranks for a pass.
        cause = divergence.diagnose(self.stepper, scatter_units(self.world, [suspects] * self.world.size))

        def fail(_: Recorder) -> None:
            raise divergence.error(state, cause, is_fp16=self.stepper.scales_loss)

        self._on_rank_0(fail)

    def _units_after(self, done: int) -> Iterator[list[Unit]]:
        return self.objective.steps(done) if self.world.is_rank_0 else itertools.repeat([])

    def _on_rank_0(self, work: Callable[[Recorder], T]) -> T:
        """Run `work` on rank 0, and return its result on every rank. Meanwhile the workers send shards on request."""
        return self.world.on_rank_0(lambda: work(self._recorder), self._gather_shards)  # type: ignore[arg-type]

    def _gather_shards(self, name: str, kind: str) -> Tensor:
        """`kind` is "weight", "best", or one of the optimiser's moments."""
        assert isinstance(self.world, ConnectedWorld)
        parameter, best = self.stepper.parameters[name], self.state.best
        own = {
            "weight": parameter,
            "best": best and best.weights[name],
            **self.stepper.optimizer.state.get(parameter, {}),
        }
        return self.world.gather_rows(own[kind])

    def _largest_peak(self, own: int) -> int:
        peaks = self.world.all_gather(own)
        if self._recorder is not None:
            self._recorder.worker_peaks = peaks[1:]
        return max(peaks)

    def _tell_of_unreached_adapters(self) -> None:
        """An expert may get no token, and some models read a layer's weight without calling the layer."""
        if unreached := {name.partition(".lora_")[0] for name, x in self.stepper.parameters.items() if x.grad is None}:
            notify(
                f"no gradient reached {count(len(unreached), 'adapter')} in step 1, such as on '{min(unreached)}'. "
                "Each trains in the steps that reach it."
            )
