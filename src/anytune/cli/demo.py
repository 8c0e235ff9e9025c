"""The demo command."""

import itertools
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import anytune
from anytune.cli.chat import stream_answer
from anytune.data.conversations import Turn
from anytune.inference.trained_model import Trained
from anytune.models.loading.source import quiet_transformers
from anytune.notices import printable
from anytune.recipe.files import make_recipe
from anytune.runs.claim import check_usable
from anytune.runs.record import REPORT_FILE

# The sample is model-written, and has none of the questions below.
_RECIPE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": str(files("anytune.cli") / "demo_sample.jsonl"),
    # The model's own default would take up half of each row.
    "system": "You are a helpful assistant.",
    "batch_size": 4,
    "epochs": 3,
    "lr": 1e-3,
}
_QUESTIONS = ("What is the capital of Italy?", "How can I learn to swim?", "Why do cats purr?")
_MAX_NEW_TOKENS = 40


def run_demo(overrides: Mapping[str, Any]) -> None:
    names = (f"anytune-demo{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    recipe = {**_RECIPE, "out": next(name for name in names if not Path(name).exists()), **overrides}
    check_usable(make_recipe(None, recipe))
    settings = {key: value for key, value in recipe.items() if key in ("system", "precision", "device", "kernels")}
    _show_answers("Before training", recipe["model"], settings)
    run = anytune.train(**recipe)
    _show_answers(f"After {run.steps} steps of training", str(run.path), settings)
    print(printable(f'\nTalk to it: anytune chat "{run.path}"\nSee how it trained: {run.path / REPORT_FILE}'))


def _show_answers(title: str, name: str, settings: Mapping[str, Any]) -> None:
    with quiet_transformers():
        trained = Trained(name, settings)
        trained.network()
        print(f"\n{title}")
        for question in _QUESTIONS:
            print(f"\nQ: {question}\nA: ", end="", flush=True)
            stream_answer(trained, [*trained.opening(), Turn("user", question)], _MAX_NEW_TOKENS)
