"""One update: summed losses over micro-batches, one division, one fused optimiser step.

All of it is queued on the device before the host reads anything back.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from anytune.data.batching import Limits, StepRows
from anytune.data.collating import CollatedBatch, collate
from anytune.data.examples import Example
from anytune.hardware.device import describe, seed_dropout
from anytune.hardware.memory import peak_bytes
from anytune.hardware.precision import dtype_name
from anytune.inference.passes import Passes
from anytune.inference.scoring import mean_loss
from anytune.models.loading.stored import Blockwise
from anytune.models.overflow import upcast
from anytune.notices import notify
from anytune.planner.workspace import Workspace
from anytune.training.optimizers import make_optimizer

# The scale multiplies a sum, whose gradient at a logit is at most 1, so it is smaller than a mean's usually is.
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**7, 2.0**-10, 2.0**14
_STEPS_BEFORE_GROWTH = 200

# Tensors for a file. Those that are sharded are gathered as they are written.
Stored = Mapping[str, Tensor | Blockwise]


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


@dataclass(frozen=True)
class StepResult:
    # Both are None if the step was skipped.
    loss: float | None
    grad_norm: float | None
    skipped: str = ""


class Stepper:
    """For one process. `training/processes` extends it to several."""

    def __init__(
        self, workspace: Workspace, settings: Settings, parameters: dict[str, nn.Parameter] | None = None
    ) -> None:
        self.workspace, self.network, self.settings = workspace, workspace.network, settings
        self.parameters = parameters or {
            name: x for name, x in self.network.model.named_parameters() if x.requires_grad
        }
        self.device = workspace.device
        self.optimizer = make_optimizer(settings.optimizer, self.parameters, settings.weight_decay)
        self.loss_scale = _FIRST_SCALE if self.scales_loss else 1.0
        self._steps_at_this_scale = 0
        # While this is a step that has not returned, the weights may be changed in part.
        self.last_update_begun = 0
        self.is_accumulating = False
        self._laid_out: tuple[list[Example], Limits, list[CollatedBatch]] | None = None

    @property
    def scales_loss(self) -> bool:
        return self.network.dtype == torch.float16

    @property
    def can_save(self) -> bool:
        return True

    def step(self, number: int, examples: Sequence[Example], lr: float, upcoming: Sequence[Example] = ()) -> StepResult:
        """Apply one update, unless its loss or gradient is not finite.

        `upcoming`, the rows of the next step, are laid out while the device works on this one.
        """
        scale_before = self.loss_scale
        while True:
            self.is_accumulating = self.last_update_begun != number
            try:
                total = self.workspace.run(
                    f"step {number}", lambda: self._accumulate(number, examples, self.loss_scale)
                )
            finally:
                self.is_accumulating = False
            total, targets = self._over_all_processes(total, examples)
            self.last_update_begun = number
            results = self._update(total, targets, lr)
            if upcoming:
                self._batches(upcoming)
            loss_sum, grad_norm = results.tolist()
            if math.isfinite(loss_sum):
                if math.isfinite(grad_norm) or not self._lower_scale(number):
                    break
            elif upcast(self.network.model):
                # The same activations now take twice the memory.
                self.workspace.shrink()
            else:
                break
        if not (math.isfinite(loss_sum) and math.isfinite(grad_norm)):
            # A smaller scale did not help, so later steps need not have it.
            self.loss_scale = scale_before
            return StepResult(None, None, f"its {'gradient' if math.isfinite(loss_sum) else 'loss'} is not finite")
        self._grow_scale()
        return StepResult(loss_sum / targets, grad_norm)

    def mean_loss(self, examples: Sequence[Example], before_each: Callable[[], None] = lambda: None) -> float:
        return mean_loss(self.workspace, examples, before_each)

    def peak_bytes(self) -> int:
        """The largest of any process."""
        return peak_bytes(self.workspace.planner.device)

    def processes(self) -> list[dict[str, Any]]:
        """Figures of each, if there are several."""
        return []

    def copy_of_weights(self, stored: Iterable[tuple[str, Tensor]] | None = None) -> Stored:
        """On the CPU: as they are now, or as `stored`. It takes the place of any earlier copy."""
        now = ((name, x.detach().to("cpu", copy=True)) for name, x in self.parameters.items())
        return dict(now if stored is None else stored)

    @torch.no_grad()
    def take_weights(self, copy: Stored) -> None:
        for name, value in copy.items():
            assert isinstance(value, Tensor)
            self.parameters[name].copy_(value)

    def sharded_weights(self) -> dict[str, Blockwise]:
        return {}

    def compare_replicas(self) -> None:
        """One process has none."""

    def fault_in(self, examples: Sequence[Example]) -> str:
        """Which of "loss" and "gradient" is the first not to be finite, or "". The gradients stay to be read."""
        scale = _LEAST_SCALE if self.scales_loss else 1.0
        total = self.workspace.run("a row", lambda: self._accumulate(0, examples, scale))
        norm = self._grad_norm()
        return "loss" if not total.isfinite() else "" if norm.isfinite() else "gradient"

    def moments(self) -> Stored:
        """The optimiser's state. A parameter that no gradient has reached has none."""
        states = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}
        return {f"{name}.{kind}": value for name, state in states.items() for kind, value in state.items()}

    @property
    def scaling(self) -> dict[str, Any]:
        precision = dtype_name(self.network.dtype)
        return {"precision": precision, "scale": self.loss_scale, "steps": self._steps_at_this_scale}

    def restore(self, moments: Iterable[tuple[str, Tensor]], scaling: Mapping[str, Any]) -> None:
        for key, value in moments:
            name, _, kind = key.rpartition(".")
            # Both optimisers keep their count of steps on the device too.
            self.optimizer.state[self.parameters[name]][kind] = value.to(self.parameters[name].device, copy=True)
        if scaling["precision"] == dtype_name(self.network.dtype):
            self.loss_scale, self._steps_at_this_scale = scaling["scale"], scaling["steps"]

    def finish(self) -> None:
        """Free all that only steps need."""
        self.optimizer.zero_grad()
        self.optimizer.state.clear()
        self.workspace.free()

    def _batches(self, examples: Sequence[Example]) -> list[CollatedBatch]:
        rows, limits = list(examples), self.workspace.memory.limits
        if self._laid_out is None or self._laid_out[:2] != (rows, limits):
            groups = StepRows(rows, self.workspace.packing).groups(limits)
            self._laid_out = rows, limits, [collate(group, self.device) for group in groups]
        return self._laid_out[2]

    def _accumulate(self, number: int, examples: Sequence[Example], loss_scale: float) -> Tensor:
        """Leave the scaled sum's gradient on the parameters. Returns the loss's sum."""
        if not self.network.model.training:
            self.network.model.train()
        self.optimizer.zero_grad()
        indices = itertools.count()

        def seed() -> None:
            # Dropout then depends on nothing that ran before.
            key = f"{self.settings.seed}:{number}:{self._dropout_key(next(indices))}"
            seed_dropout(self.device, random.Random(key).getrandbits(63))

        passes = Passes(self.network, loss_scale, self.workspace.memory.recompute, seed)
        return self._summed_loss(passes, self._batches(examples))

    def _dropout_key(self, index: int) -> int:
        return index

    def _summed_loss(self, passes: Passes, batches: Sequence[CollatedBatch]) -> Tensor:
        return passes.summed_loss(batches)

    def _over_all_processes(self, total: Tensor, examples: Sequence[Example]) -> tuple[Tensor, int]:
        """The step's loss and its targets. Counting reads every label, so it waits until the device has work."""
        return total, sum(example.label_count for example in examples)

    def _grad_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([x.grad for x in self.parameters.values() if x.grad is not None])

    def _update(self, total: Tensor, targets: int, lr: float) -> Tensor:
        """Returns the loss's sum and the mean's gradient norm. Unless both are finite, nothing is updated."""
        grads = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        if not grads:
            return torch.stack([total, torch.zeros_like(total)])
        divisor, most = targets * self.loss_scale, self.settings.max_grad_norm
        grad_norm = self._grad_norm() / divisor
        clip = (most / (grad_norm + 1e-6)).clamp(max=1.0) if most else torch.ones_like(grad_norm)
        torch._foreach_mul_(grads, clip / divisor)
        results = torch.stack([total, grad_norm])
        overflowed = results.isfinite().all().logical_not()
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
        """After an overflow the step is run again, so fp16 trains on the same rows as any other precision."""
        if not self.scales_loss or self.loss_scale <= _LEAST_SCALE:
            return False
        self.loss_scale, self._steps_at_this_scale = self.loss_scale / 4, 0
        notify(f"step {number} overflowed fp16 in backward, and runs again with a loss scale of {self.loss_scale:g}.")
        return True

    def _grow_scale(self) -> None:
        self._steps_at_this_scale += 1
        if self.scales_loss and self._steps_at_this_scale >= _STEPS_BEFORE_GROWTH:
            self.loss_scale, self._steps_at_this_scale = min(self.loss_scale * 2, _MOST_SCALE), 0
