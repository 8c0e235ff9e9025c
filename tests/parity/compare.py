"""Runs one job through anytune and through the oracle, side by side."""

from dataclasses import dataclass, replace

import torch

from anytune.data.batching import Limits
from anytune.recipe.files import make_recipe
from anytune.training import job
from anytune.training.prepare import prepare as prepare_job
from tests import oracle
from tests.tiny import relative_error

LOSS_TOLERANCE = 1e-5
GRADIENT_TOLERANCE = 1e-4
SIXTEEN_BITS = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Prepared:
    job: job.Job
    stepper: object
    plan: dict

    @property
    def steps(self):
        rows, size = self.job.splits.training, self.job.recipe.batch_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def step(self, number, rows, lr):
        return self.stepper.step(number, [(row,) for row in rows], lr)

    def batches(self, rows):
        return self.stepper._batches([(row,) for row in rows]).batches

    def replan(self, **changes):
        self.stepper.workspace.memory = replace(self.stepper.workspace.memory, **changes)

    def gradients(self):
        return {name: parameter.grad for name, parameter in self.stepper.parameters.items()}


def prepare(recipe, **keys):
    checked = job.check(make_recipe(None, recipe | keys))
    ready = prepare_job(checked)
    # Small, so that most steps are cut into several micro-batches.
    prepared = Prepared(checked, ready.stepper, ready.plan)
    prepared.replan(limits=Limits(120, max_cached_prefix=120))
    return prepared


def assert_learns_alike(ours, theirs):
    """Each has its own optimiser through every step, and the losses and every gradient must agree."""
    recipe, expected = ours.job.recipe, oracle.trainable(theirs)
    optimizer = torch.optim.AdamW(expected.values(), lr=recipe.lr, weight_decay=recipe.weight_decay)
    assert len(ours.steps) > 2 and len(ours.steps[-1]) < len(ours.steps[0])
    for number, rows in enumerate(ours.steps, start=1):
        result = ours.step(number, rows, recipe.lr)
        optimizer.zero_grad()
        loss = oracle.mean_loss(theirs, rows)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(expected.values(), recipe.max_grad_norm or float("inf"))
        loss_error = abs(result.loss - loss.item())
        assert loss_error <= LOSS_TOLERANCE
        assert abs(result.grad_norm / norm.item() - 1) <= GRADIENT_TOLERANCE
        assert ours.gradients().keys() == expected.keys()
        found = {name: oracle.laid_out_as(expected[name], grad) for name, grad in ours.gradients().items()}
        errors = {name: relative_error(grad, expected[name].grad) for name, grad in found.items()}
        assert all(error <= GRADIENT_TOLERANCE for error in errors.values()), errors
        print(f"step {number}: loss off by {loss_error:.1e}, gradients by {max(errors.values()):.1e}")
        # AdamW turns a gradient near its eps into a whole step, so rounding there would part the two models.
        for name, grad in found.items():
            expected[name].grad.copy_(grad)
        optimizer.step()


def row_logprobs(model, rows):
    """From the logits of each row alone, the log-probabilities of its labels."""
    found = []
    for row in rows:
        # Dynamic RoPE remembers the longest row that it has seen; a short row makes it forget.
        if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
            model(input_ids=torch.tensor([[0]]))
        logits = model(input_ids=torch.tensor([row.input_ids])).logits[0, :-1].float()
        labels = torch.tensor(row.labels[1:], dtype=torch.int64)
        found.append(logits.log_softmax(dim=1)[labels != -100].gather(1, labels[labels != -100, None])[:, 0])
    return found


def assert_same_logprobs(found, expected):
    torch.testing.assert_close([row.cpu() for row in found], [row.cpu() for row in expected], atol=1e-4, rtol=0)


def weighted_sum(rows):
    """Each value has its own weight, of either sign, so a gradient that reaches the wrong token shows."""
    values = torch.cat(rows)
    return values @ torch.randn(len(values), generator=torch.Generator().manual_seed(0)).to(values.device)
