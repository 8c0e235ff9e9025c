"""Model-written pairs and labelled answers for tiny models, and a run that a test takes step by step."""

import random
from dataclasses import replace

from anytune.data.batching import Limits
from anytune.recipe.files import make_recipe
from anytune.training import job
from anytune.training.prepare import prepare
from anytune.training.trainer import Trainer
from tests import tiny

OBJECTIVES = ("dpo", "ipo", "orpo", "simpo", "kto")
# Each away from its default, so that a key which does nothing shows.
LOSS_KEYS = {
    "simpo": {"beta": 2.0, "simpo_gamma": 0.3},
    "kto": {"beta": 0.2, "desirable_weight": 2.0, "undesirable_weight": 0.5},
}


def pairs(count, seed=0):
    """Uneven pairs. Some answers start alike, and some prompts have several turns."""
    draw = random.Random(seed)

    def words(*sizes):
        return " ".join(draw.choices(tiny.WORDS, k=draw.choice(sizes)))

    def pair():
        turns = [{"role": x, "content": words(2, 5, 19)} for x in ("user", "assistant", "user")[: draw.choice([1, 3])]]
        start = words(0, 0, 3)
        return {"prompt": turns, "chosen": f"{start} dawn {words(1, 4, 23)}", "rejected": f"{start} {words(2, 9, 30)}"}

    return [pair() for _ in range(count)]


def votes(count, seed=0):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if index % 3 else "rejected"], "label": index % 3 > 0}
        for index, row in enumerate(pairs(count, seed))
    ]


def rows_for(objective, count, seed=0):
    return (votes if objective == "kto" else pairs)(count, seed)


def keys_for(objective, recipe, count=11):
    """The keys of a run of this objective, in the rows' order at a constant rate."""
    data = tiny.write_jsonl(recipe["out"].with_name(f"{objective}.jsonl"), rows_for(objective, count))
    steady = {"shuffle": False, "schedule": "constant", "warmup_steps": 0, "lr": 1e-3}
    return recipe | steady | {"objective": objective, "data": data} | LOSS_KEYS.get(objective, {"beta": 0.2})


class Steps:
    """Yields each step's metrics, and leaves its gradients to be read."""

    def __init__(self, keys, limits: Limits | None = None):
        self.job = job.check(make_recipe(None, keys))
        self.ready = prepare(self.job)
        self.stepper, self.units = self.ready.stepper, list(self.ready.objective.steps(0))
        if limits is not None:
            self.stepper.workspace.memory = replace(self.stepper.workspace.memory, limits=limits)

    def __iter__(self):
        return Trainer(self.stepper, self.ready.objective, self.ready.schedule).steps()

    def gradients(self):
        return {name: parameter.grad.clone() for name, parameter in self.stepper.parameters.items()}
