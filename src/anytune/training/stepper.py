"""One update: summed losses over micro-batches, one division, one fused optimiser step."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anytune.data.batching import collate, micro_batches
from anytune.data.encoder import Example
from anytune.hardware.device import seed_dropout
from anytune.models.network import Network
from anytune.models.overflow import widen
from anytune.notices import notify
from anytune.recipe.schema import Recipe

# The scale multiplies a sum, whose gradient at a logit is at most 1, so it is smaller than a mean's usually is.
_FIRST_SCALE, _LEAST_SCALE, _MOST_SCALE = 2.0**7, 2.0**-10, 2.0**14
_STEPS_BEFORE_GROWTH = 200


@dataclass(frozen=True)
class StepResult:
    # Both are None if the step was skipped.
    loss: float | None
    grad_norm: float | None
    skipped: str = ""


class Stepper:
    def __init__(self, network: Network, recipe: Recipe, token_budget: int) -> None:
        self.network, self.recipe, self.token_budget = network, recipe, token_budget
        self.parameters = {name: x for name, x in network.model.named_parameters() if x.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        self.optimizer = torch.optim.AdamW(self.parameters.values(), weight_decay=recipe.weight_decay, fused=True)
        self.loss_scale = _FIRST_SCALE if self.scales_loss else 1.0
        self._steps_at_this_scale = 0

    @property
    def scales_loss(self) -> bool:
        return self.network.dtype == torch.float16

    def step(self, number: int, examples: Sequence[Example], lr: float) -> StepResult:
        """Apply one update, unless its loss or gradient is not finite."""
        targets = sum(example.target_count for example in examples)
        scale_before = self.loss_scale
        while True:
            loss_sum, norm = self._accumulate(number, examples)
            if math.isfinite(loss_sum):
                if math.isfinite(norm) or not self._lower_scale(number):
                    break
            elif widen(self.network.model):
                # The same activations now take twice the memory.
                self.token_budget = max(self.token_budget // 2, 1)
            else:
                break
        if not (math.isfinite(loss_sum) and math.isfinite(norm)):
            # A smaller scale did not help, so later steps need not have it.
            self.loss_scale = scale_before
            return StepResult(None, None, f"its {'gradient' if math.isfinite(loss_sum) else 'loss'} is not finite")

        divisor = targets * self.loss_scale
        grad_norm = norm / divisor
        clip = min(self.recipe.max_grad_norm / (grad_norm + 1e-6), 1.0) if self.recipe.max_grad_norm else 1.0
        if grads := self._grads():
            torch._foreach_mul_(grads, clip / divisor)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self._grow_scale()
        return StepResult(loss_sum / targets, grad_norm)

    def _grads(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]

    def _accumulate(self, number: int, examples: Sequence[Example]) -> tuple[float, float]:
        """Leave the scaled sum's gradient on the parameters. Returns the loss's sum and that gradient's norm."""
        self.network.model.train()
        self.optimizer.zero_grad()
        total = torch.zeros((), dtype=torch.float32, device=self.device)
        for index, group in enumerate(micro_batches(examples, self.token_budget, self.network.packing)):
            # Dropout then depends on nothing that ran before.
            seed_dropout(self.device, random.Random(f"{self.recipe.seed}:{number}:{index}").getrandbits(63))
            loss = self.network.summed_loss(collate(group, self.device), self.loss_scale)
            if loss.requires_grad:
                (loss * self.loss_scale).backward()
            total += loss.detach()
        norm = torch.nn.utils.get_total_norm(self._grads()).to(self.device)
        loss_sum, grad_norm = torch.stack([total, norm]).tolist()
        return loss_sum, grad_norm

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
