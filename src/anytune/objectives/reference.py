"""The reference policy: the model as it was before step 1, kept as the log-probability that it gave each row.

There is no second model. An adapter is switched back to its start when a row first comes up. Fully trained weights
cannot go back without a copy, so such a run has all its rows scored before step 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from anytune.data.examples import Unit
from anytune.inference.scoring import Scorer
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.switch import WhichAdapter


def can_go_back(start: Lora) -> bool:
    return not start.full.values


@dataclass
class Reference:
    is_used: bool
    # Whether the model's weights are still the reference's.
    is_policy: bool = False
    # Whether all rows must be scored while they are.
    is_ahead: bool = False
    # The adapter that scores rows after that.
    adapter: WhichAdapter = "start"
    # By each row's `digest`. Only rank 0's are read.
    logprobs: dict[int, float] = field(default_factory=dict)

    def score(self, units: Sequence[Unit], scorer: Scorer) -> None:
        """Score the units that have a new row. A step's are laid out as that step will be, and so rounded alike."""
        if self.is_used:
            new = [unit for unit in units if any(row.digest not in self.logprobs for row in unit)]
            found = scorer.logprobs(new, "current" if self.is_policy else self.adapter)
            if scorer.world.is_rank_0:
                self.logprobs.update({key: x for key, x in found.items() if key not in self.logprobs})

    def attached_to(self, units: Sequence[Unit]) -> Sequence[Unit]:
        """The units, with each row's log-probability as its "reference"."""
        if not self.is_used:
            return units
        return [tuple(row.with_extras(reference=self.logprobs[row.digest]) for row in unit) for unit in units]

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint stores."""
        return {
            "digests": torch.tensor(list(self.logprobs), dtype=torch.int64, device="cpu"),
            "logprobs": torch.tensor(list(self.logprobs.values()), dtype=torch.float32, device="cpu"),
        }

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        self.logprobs = dict(zip(tensors["digests"].tolist(), tensors["logprobs"].tolist(), strict=True))
