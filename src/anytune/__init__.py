"""Fast LoRA and QLoRA fine-tuning of language models, on any hardware.

The names in `__all__` are the public library. Everything in a submodule is private.
"""

import os
from typing import Any

from anytune.errors import AnytuneError, InputError, TrainingError
from anytune.runs.result import Run
from anytune.version import __version__

__all__ = ["AnytuneError", "InputError", "Run", "TrainingError", "__version__", "train"]


def train(recipe: str | os.PathLike[str] | None = None, **keys: Any) -> Run:
    """Fine-tune a model, as `anytune train` does.

    `recipe` is a YAML file, and `keys` are recipe keys that override it. `data` and `eval_data` may also be
    lists of rows. Raises `InputError` for a mistake in the input, and `TrainingError` if training fails.
    """
    from anytune.recipe.files import make_recipe

    checked = make_recipe(recipe, keys)
    # Importing torch takes seconds, which `import anytune` and a mistyped key should not wait for.
    from anytune.training import job

    return job.train(checked)
