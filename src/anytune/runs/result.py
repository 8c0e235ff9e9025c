"""What `anytune.train` returns. `import anytune` loads this module, so it imports little."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    """A finished run, as `anytune.train` returns it. `PeftModel.from_pretrained` and the commands take its path."""

    path: Path
    # Optimiser steps taken.
    steps: int
    # The mean loss over the last step's trained tokens.
    loss: float
    # The held-out loss of the result, if there were held-out rows.
    eval_loss: float | None
    # For GRPO: the last step's mean reward, and the result's on any held-out prompts.
    reward: float | None = None
    eval_reward: float | None = None

    def __fspath__(self) -> str:
        return str(self.path)
