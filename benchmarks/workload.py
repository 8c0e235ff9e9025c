"""What every trainer in a race is asked to do."""

from dataclasses import dataclass

from anytune.recipe.files import make_recipe
from anytune.training import job


@dataclass(frozen=True)
class Workload:
    model: str
    data: str
    quantize: str
    batch_size: int
    max_length: int | None
    # Timed steps. One more comes first, to warm up.
    steps: int
    device: str

    def checked_job(self, out: str) -> job.Job:
        """anytune's default recipe, in the file's order at a constant rate. Peers take rows and settings from it."""
        keys = {"model": self.model, "data": self.data, "quantize": self.quantize, "device": self.device}
        keys |= {"batch_size": self.batch_size, "max_length": self.max_length, "max_steps": self.steps + 1}
        keys |= {"shuffle": False, "schedule": "constant", "warmup_steps": 0, "out": out}
        return job.check(make_recipe(None, keys))
