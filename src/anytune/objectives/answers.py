"""What the preference objectives share: answers' log-probabilities as tensors, and the metrics of pairs."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from anytune.data.examples import Unit
from anytune.hardware.device import send
from anytune.inference.passes import LossSums, Scores
from anytune.objectives.objective import Objective

# The reference's log-probability of the chosen answers, from which the report tells how far they have fallen.
BASELINE = "chosen_reference_logprob"


@dataclass(frozen=True)
class Answers:
    """The judged answers of some units. Each tensor is fp32 [units, rows in a unit]; a pair's chosen one is first."""

    units: Sequence[Unit]
    by_token: Sequence[Sequence[Tensor]]

    @cached_property
    def logprobs(self) -> Tensor:
        """Summed over each answer's tokens."""
        return torch.stack([row.sum() for unit in self.by_token for row in unit]).view(len(self.units), -1)

    @cached_property
    def lengths(self) -> Tensor:
        return self._tensor([list(map(len, unit)) for unit in self.by_token])

    @cached_property
    def mean_logprobs(self) -> Tensor:
        return self.logprobs / self.lengths

    @cached_property
    def reference(self) -> Tensor:
        return self.extra("reference")

    @cached_property
    def log_ratios(self) -> Tensor:
        """How much likelier each answer is than under the reference."""
        return self.logprobs - self.reference

    def extra(self, name: str) -> Tensor:
        return self._tensor([[row.extras[name] for row in unit] for unit in self.units])

    def _tensor(self, values: Sequence[Sequence[float]]) -> Tensor:
        return send(torch.tensor(values, dtype=torch.float32, device="cpu"), self.logprobs.device)


def gap(values: Tensor) -> Tensor:
    """For each pair, the chosen answer's value less the rejected one's."""
    return values[:, 0] - values[:, 1]


class PreferenceObjective(Objective):
    @property
    def beta(self) -> float:
        assert self.recipe.beta is not None, "the recipe has been through `with_objective`"
        return self.recipe.beta


class PairObjective(PreferenceObjective):
    """Each pair is a term of the loss."""

    metrics: tuple[str, ...] = ("margin", "accuracy", "chosen_logprob", "rejected_logprob")

    @abstractmethod
    def pair_losses(self, answers: Answers) -> Tensor: ...

    def answers(self, scores: Scores) -> Answers:
        return Answers(scores.units, scores.logprobs())

    def loss(self, scores: Scores) -> LossSums:
        answers = self.answers(scores)
        total = self.pair_losses(answers).sum()
        with torch.no_grad():
            # TRL's rewards.
            margins = self.beta * gap(answers.log_ratios if self.reference.is_used else answers.mean_logprobs)
            metrics = [margins, (margins > 0).float(), *answers.mean_logprobs.unbind(1)]
            if BASELINE in self.metrics:
                metrics.append((answers.reference / answers.lengths)[:, 0])
            return LossSums(total, len(margins), torch.stack(metrics).sum(1).unbind())
