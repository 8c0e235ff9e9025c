"""One optimiser step: summed losses over micro-batches and ranks, one division, one fused update.

In one process, all of it is queued on the device before the host reads anything back.
"""

import itertools
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from anytune.data.batching import Limits
from anytune.data.examples import Unit
from anytune.distributed.data_parallel import TrainedWeights
from anytune.distributed.world import World
from anytune.hardware.device import describe, seed_dropout, wait_for
from anytune.hardware.precision import dtype_name
from anytune.inference.passes import Loss, Totals
from anytune.inference.scoring import LaidOut, Scorer
from anytune.internals import foreach_mul_
from anytune.notices import notify
from anytune.planner.workspace import Workspace
from anytune.training.optimizers import make_optimizer

# The scale multiplies a sum, whose gradient at a logit is at most 1, so it is smaller than a mean's usually is.
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**7, 2.0**-10, 2.0**14
_STEPS_BEFORE_GROWTH = 200


class Settings(Protocol):
    """The keys of a recipe that a step reads."""

    @property
    def seed(self) -> int: ...

    @property
    def optimizer(self) -> str: ...

    @property
    def weight_decay(self) -> float: ...

    @property
    def max_grad_norm(self) -> float: ...

    @property
    def adam_beta1(self) -> float: ...

    @property
    def adam_beta2(self) -> float: ...

    @property
    def adam_epsilon(self) -> float: ...


@dataclass(frozen=True)
class StepResult:
    # Both are None if the step was skipped, and `skipped` then says why.
    loss: float | None
    grad_norm: float | None
    skipped: str = ""
    # The means of the objective's own metrics.
    metrics: Mapping[str, float] = field(default_factory=dict)


class Stepper:
    """Owns the optimiser and the loss scale. Every rank ends a step with the same sums, and so decides alike."""

    def __init__(self, workspace: Workspace, loss: Loss, settings: Settings, world: World | None = None) -> None:
        self.workspace, self.loss, self.settings, self.world = workspace, loss, settings, world or World()
        self.network, self.device = workspace.network, workspace.device
        self.scorer = Scorer(workspace, self.world)
        self.weights = TrainedWeights(self.network.model, self.world)
        self.parameters = self.weights.local
        adam = (settings.adam_beta1, settings.adam_beta2), settings.adam_epsilon
        self.optimizer = make_optimizer(settings.optimizer, self.parameters, settings.weight_decay, *adam)
        self.loss_scale = _FIRST_SCALE if self.scales_loss else 1.0
        self._steps_at_this_scale = 0
        # If this step has not returned, the weights may be changed in part.
        self.last_update_begun = 0
        # True while an exception would leave the weights as they were.
        self.is_accumulating = False
        self._laid_out: tuple[list[Unit], Limits, LaidOut] | None = None

    @property
    def scales_loss(self) -> bool:
        return self.network.dtype == torch.float16

    def step(self, number: int, units: Sequence[Unit], lr: float, upcoming: Sequence[Unit] = ()) -> StepResult:
        """Apply one update from all ranks' `units`, unless its loss or gradient is not finite.

        `upcoming`, this rank's units of the next step, are laid out while the device works on this one.
        """
        scale_before = self.loss_scale
        while True:
            self.is_accumulating = self.last_update_begun != number
            try:
                totals = self.workspace.run(f"step {number}", lambda: self._accumulate(number, units, self.loss_scale))
            finally:
                self.is_accumulating = False
            if self.world.size > 1:
                totals = self._sum_over_ranks(totals, upcoming)
            if not totals.terms:
                # The objective knew that no row had a gradient. AdamW's moments still move, as after a pass.
                for parameter in self.parameters.values():
                    parameter.grad = torch.zeros_like(parameter)
                totals = totals._replace(terms=1)
            self.last_update_begun = number
            results = self._update(totals, lr)
            if upcoming:
                self._batches(upcoming)
            grad_norm, loss_sum, *metric_sums = results.tolist()
            if math.isfinite(loss_sum) and math.isfinite(grad_norm):
                self._grow_scale()
                means = {name: x / totals.terms for name, x in zip(self.loss.metrics, metric_sums, strict=True)}
                return StepResult(loss_sum / totals.terms, grad_norm, metrics=means)
            if not (self._lower_scale(number) if math.isfinite(loss_sum) else self.workspace.upcast()):
                # A smaller scale did not help, so later steps need not have it.
                self.loss_scale = scale_before
                return StepResult(None, None, f"its {'gradient' if math.isfinite(loss_sum) else 'loss'} is not finite")

    def fault_in(self, unit: Unit) -> str:
        """Which of "loss" and "gradient" is the first not to be finite, or "". The gradients stay to be read."""
        scale = _LEAST_SCALE if self.scales_loss else 1.0
        totals = self.workspace.run("a row", lambda: self._accumulate(0, [unit], scale))
        norm = self.weights.grad_norm(self.device)
        return "loss" if not totals.sums[0].isfinite() else "" if norm.isfinite() else "gradient"

    def moments(self) -> dict[str, Tensor]:
        """This rank's optimiser state, by `NAME.KIND`. A parameter that no gradient has reached has none."""
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}
        return {f"{name}.{kind}": value for name, state in states.items() for kind, value in state.items()}

    @property
    def scaling(self) -> dict[str, Any]:
        """The loss scale's state, as a checkpoint stores it."""
        precision = dtype_name(self.network.dtype)
        return {"precision": precision, "scale": self.loss_scale, "steps": self._steps_at_this_scale}

    def restore(self, moments: Iterable[tuple[str, Tensor]], scaling: Mapping[str, Any]) -> None:
        """Take a checkpoint's optimiser state, whose tensors are whole however the ranks had sharded them."""
        for key, whole in moments:
            name, _, kind = key.rpartition(".")
            parameter = self.parameters[name]
            # Both optimisers keep their count of steps on the device too.
            self.optimizer.state[parameter][kind] = self.weights.own_part(name, whole).to(parameter.device, copy=True)
        if scaling["precision"] == dtype_name(self.network.dtype):
            self.loss_scale, self._steps_at_this_scale = scaling["scale"], scaling["steps"]

    def free(self) -> None:
        """Release all that only steps need."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self.workspace.free()

    def _batches(self, units: Sequence[Unit]) -> LaidOut:
        units, limits = list(units), self.scorer.limits
        if self._laid_out is None or self._laid_out[:2] != (units, limits):
            self._laid_out = units, limits, self.scorer.lay_out(units)
        return self._laid_out[2]

    def _accumulate(self, number: int, units: Sequence[Unit], loss_scale: float) -> Totals:
        """Leave the gradient of this rank's summed loss, times `loss_scale`, on the parameters."""
        if self.network.model.training != (has_dropout := not self.loss.reads_logprobs):
            self.network.model.train(has_dropout)
        self.optimizer.zero_grad()
        indices = itertools.count(self.world.rank, self.world.size)

        def before_each() -> None:
            self.world.check()
            # Dropout then depends on nothing that ran before.
            seed_dropout(self.device, random.Random(f"{self.settings.seed}:{number}:{next(indices)}").getrandbits(63))

        totals = self.scorer.run(self.loss, self._batches(units), before_each, loss_scale)
        self.weights.take_shard_gradients()
        return totals

    def _sum_over_ranks(self, totals: Totals, upcoming: Sequence[Unit]) -> Totals:
        terms = totals.sums.new_full((), totals.terms)
        reached = self.weights.sum_gradients([totals.sums, terms])
        if upcoming:
            self._batches(upcoming)
        # A GPU's collective is only queued, and raises nothing if it is aborted. Its sums must then change no weight.
        wait_for(self.device)
        self.world.check()
        self.weights.drop_unreached(reached)
        return Totals(totals.sums, round(terms.item()))

    def _update(self, totals: Totals, lr: float) -> Tensor:
        """Returns the mean's gradient norm and then the sums. Unless the first two are finite, nothing is updated."""
        grads = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        if not grads:
            return torch.cat([totals.sums.new_zeros(1), totals.sums])
        divisor, most = totals.terms * self.loss_scale, self.settings.max_grad_norm
        grad_norm = self.weights.grad_norm(self.device) / divisor
        clip = (most / (grad_norm + 1e-6)).clamp(max=1.0) if most else torch.ones_like(grad_norm)
        foreach_mul_(grads, clip / divisor)
        results = torch.cat([grad_norm[None], totals.sums])
        overflowed = results[:2].isfinite().all().logical_not()
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if describe(self.device).optimizer_skips:
            # The attribute by which a GradScaler tells a fused optimiser.
            self.optimizer.found_inf = overflowed.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not overflowed:
            self.optimizer.step()
        return results

    def _lower_scale(self, number: int) -> bool:
        """After an overflow in backward the step runs again, so fp16 trains on the same rows as any other precision."""
        if not self.scales_loss or self.loss_scale <= _LEAST_SCALE:
            return False
        self.loss_scale, self._steps_at_this_scale = self.loss_scale / 4, 0
        notify(f"step {number} overflowed fp16 in backward, and runs again with a loss scale of {self.loss_scale:g}.")
        return True

    def _grow_scale(self) -> None:
        self._steps_at_this_scale += 1
        if self.scales_loss and self._steps_at_this_scale >= _STEPS_BEFORE_GROWTH:
            self.loss_scale, self._steps_at_this_scale = min(self.loss_scale * 2, _MOST_SCALE), 0
