"""How many steps a run has, and the rows and learning rate of each."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from anytune.data.batching import step_rows, steps_per_epoch
from anytune.models.loading.source import ModelSource
from anytune.notices import notify
from anytune.recipe.objectives import usual_lr
from anytune.recipe.schema import Recipe

_EVALUATIONS_FOR_BEST = 10
# `min_steps` repeats a row at most so often.
_MOST_EPOCHS = 20
# Fully trained weights do worse above this rate, even in a small model. `modules_to_save` share the adapter's rate.
_MOST_FOR_WEIGHTS = 2e-4


def auto_lr(recipe: Recipe, source: ModelSource) -> float:
    alpha = recipe.alpha * (math.sqrt(recipe.rank) if recipe.rslora else 1)
    width = getattr(source.text_config, "hidden_size", None) or source.meta_model().get_input_embeddings().embedding_dim
    rate = usual_lr(recipe.objective, width, None if recipe.method == "full" else alpha)
    return min(rate, _MOST_FOR_WEIGHTS) if recipe.method == "full" or recipe.modules_to_save else rate


def advise_on_lr(recipe: Recipe, source: ModelSource) -> None:
    """Note a learning rate that is ten times off. A recipe for LoRA is often copied for full fine-tuning, or back."""
    lr, usual = recipe.peak_lr, auto_lr(recipe, source)
    name = "full fine-tuning" if recipe.method == "full" else "LoRA"
    name += "" if recipe.objective in ("auto", "sft") else f" with {recipe.objective}"
    if (ratio := round(max(lr / usual, usual / lr), 6)) >= 10:
        side, risk = ("above", "diverge") if lr > usual else ("below", "learn very little")
        notify(f"lr {lr:g} is {ratio:,.0f} times {side} the usual {usual:g} for {name}, so the run may {risk}.")


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    steps: int
    warmup: int
    per_epoch: int
    batch_size: int
    # The seed that shuffles the rows; None keeps their order.
    order_seed: int | None
    eval_every: int | None
    # So many steps in a row have the same rows.
    iterations: int = 1
    # The run ends so many steps after its last gain.
    patience: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, rows: int) -> "Schedule":
        most_batches = recipe.max_steps_per_epoch and math.ceil(recipe.max_steps_per_epoch / recipe.iterations)
        per_epoch = steps_per_epoch(rows, recipe.batch_size, most_batches) * recipe.iterations
        epochs = max(recipe.epochs, min(math.ceil((recipe.min_steps or 0) / per_epoch), _MOST_EPOCHS))
        steps = recipe.max_steps or epochs * per_epoch
        # Rounding first keeps 0.07 * 100 from becoming 8 steps.
        warmup = math.ceil(round(recipe.warmup_ratio * steps, 6))
        warmup = warmup if recipe.warmup_steps is None else recipe.warmup_steps
        seed = recipe.seed if recipe.shuffle else None
        eval_every = recipe.eval_every or (math.ceil(steps / _EVALUATIONS_FOR_BEST) if recipe.keep_best else None)
        sizes = steps, warmup, per_epoch, recipe.batch_size
        patience = recipe.patience and eval_every and recipe.patience * eval_every
        return cls(recipe.schedule, recipe.peak_lr, *sizes, seed, eval_every, recipe.iterations, patience)

    def rows(self, count: int, done: int) -> Iterator[list[int]]:
        """The indices of each step's rows, out of `count`, for the steps after step `done`."""
        epoch, within = divmod(done, self.per_epoch)
        batches = step_rows(count, self.batch_size, self.per_epoch // self.iterations, self.order_seed, epoch)
        order = (batch for batch in batches for _ in range(self.iterations))
        return itertools.islice(order, within, within + self.steps - done)

    def evaluates(self, step: int) -> bool:
        return step == self.steps or bool(self.eval_every and step % self.eval_every == 0)

    def lr(self, step: int) -> float:
        """The learning rate of a step, counted from 1. No step has a rate of zero, so each one learns."""
        if step <= self.warmup:
            return self.peak * step / self.warmup
        done = (step - 1 - self.warmup) / (self.steps - self.warmup)
        return self.peak * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[self.kind]
