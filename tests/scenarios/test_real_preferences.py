"""The guide to preferences, on the real model: from SFT to DPO with the built-in recipe."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import anytune
from tests import tiny

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("online")]


def test_dpo_makes_the_answers_short(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "preferences.md").read_text(encoding="utf-8")
    subprocess.run([sys.executable, "-c", re.findall(r"(?s)```python\n(.*?)```", page)[0]], cwd=tmp_path, check=True)
    model, keys = "HuggingFaceTB/SmolLM2-135M-Instruct", {"device": "cpu", "samples": 0}
    sft = anytune.train(model=model, data=tmp_path / "chats.jsonl", lr=1e-3, out=tmp_path / "sft", **keys)
    dpo = anytune.train("dpo", init_adapter=sft.path, data=tmp_path / "pairs.jsonl", out=tmp_path / "dpo", **keys)
    # No training row has a number above 15.
    questions = [{"prompt": f"What is {a} plus {b}?"} for a in range(16, 21) for b in range(1, 5)]
    before, after = (
        sum(row["prediction"].isdecimal() for row in anytune.predict(run, data=questions, max_new_tokens=8))
        for run in (sft, dpo)
    )
    accuracy = tiny.read_jsonl(dpo.path / "metrics.jsonl")[-1]["eval_accuracy"]
    print(f"held-out accuracy {accuracy:.0%}; bare numbers in {before} of 20 answers before DPO, and {after} after")
    assert accuracy > 0.9 and before <= 4 and after >= 16
