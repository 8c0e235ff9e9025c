"""The guide to reinforcement learning, on the real model with the built-in recipe."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import anytune
from tests.resuming import record_of

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("online")]


def test_grpo_teaches_the_model_to_get_to_the_sum(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reinforcement.md").read_text(encoding="utf-8")
    subprocess.run([sys.executable, "-c", re.findall(r"(?s)```python\n(.*?)```", page)[0]], cwd=tmp_path, check=True)
    keys = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": tmp_path / "sums.jsonl", "reward": "number"}
    keys |= {"eval_split": 0.15, "max_new_tokens": 16, "max_steps": 12, "eval_every": 12, "device": "cpu"}
    run = anytune.train("grpo", out=tmp_path / "run", samples=0, **keys)
    assert record_of(run.path)["summary"]["first_eval_reward"] < 0.3 and run.eval_reward > 0.8
