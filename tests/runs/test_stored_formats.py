"""A run of each format that has been released, kept as it was written. None of these files may ever change."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import anytune
from anytune.runs.record import FORMAT_VERSION
from tests import oracle, tiny
from tests.tiers import grid

STORED = Path(__file__).parent / "stored"
# Each was stopped after step 2 of 6. These are the held-out loss then, and an unbroken run's losses at its end.
EXPECTED = {
    "1": {"stopped": 5.9238506, "loss": 5.8416331, "eval_loss": 5.9133960},
    "1-experts": {"stopped": 6.0450080, "loss": 5.9533900, "eval_loss": 6.0106601},
    "2": {"stopped": 5.9454983, "loss": 5.8238950, "eval_loss": 5.9447627},
}


def test_the_current_format_has_a_stored_run():
    assert {int(name.partition("-")[0]) for name in EXPECTED} == set(range(1, FORMAT_VERSION + 1))


@pytest.fixture(params=EXPECTED)
def stored(request, tmp_path, monkeypatch):
    # A folder that has only a run has format 1's model and rows.
    shutil.copytree(STORED / "format-1", tmp_path / "stored", ignore=shutil.ignore_patterns("run"))
    monkeypatch.chdir(shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored", dirs_exist_ok=True))
    return EXPECTED[request.param]


@grid(adapter=["run", "run/checkpoints/step-000002"], quick=["run"], rest="slow")
def test_its_adapters_open(stored, command, adapter):
    outcome = command("eval", adapter, "--json", model="model", data="held_out.jsonl", precision="fp32", device="cpu")
    assert json.loads(outcome.out)["loss"] == pytest.approx(stored["stopped"], abs=1e-5)
    merged = anytune.export(adapter, to="merged", base="model", out="merged", precision="fp32")
    ids = torch.arange(9)[None]
    expected = oracle.adapted_model("model", Path(adapter))(ids).logits
    assert tiny.relative_error(anytune.load(merged, precision="fp32", device="cpu")[0](ids).logits, expected) < 1e-5


def test_it_resumes_and_its_recipe_repeats_it(stored, command):
    assert command("report", "run").code == 0
    moved = {"model": "model", "data": "rows.jsonl", "eval_data": "held_out.jsonl"}
    again = anytune.train("run/recipe.yaml", **moved, out="again")
    resumed = anytune.train("run/recipe.yaml", **moved, resume=True)
    assert json.loads((resumed.path / "run.json").read_bytes())["resumed_at"] == [2]
    for run in (again, resumed):
        assert (run.loss, run.eval_loss) == pytest.approx((stored["loss"], stored["eval_loss"]), abs=1e-4)
