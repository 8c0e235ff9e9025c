"""What `anytune.train` returns."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    """A finished run. Its path is what `PeftModel.from_pretrained` and the commands take."""

    path: Path
    # Updates applied.
    steps: int
    # The mean loss over the last step's targets.
    loss: float
    # The held-out loss of the result, if there were held-out rows.
    eval_loss: float | None

    def __fspath__(self) -> str:
        return str(self.path)
