"""Real checkpoints train: one through its own layers, and one through the fused halves."""

import json
from pathlib import Path

import pytest

import anytune
from anytune.cli.chat import DEMO_RECIPE
from anytune.data.examples import Example
from tests import oracle, tiny

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("online")]


@pytest.mark.parametrize(
    ("model", "layers", "reason"),
    [
        ("gpt2", "the model's own", "there are no fused blocks for gpt2"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "fused", ""),
    ],
)
def test_the_held_out_loss_falls(tmp_path, model, layers, reason):
    keys = {"model": model, "data": str(DEMO_RECIPE["data"]), "out": str(tmp_path / "run"), "eval_split": 0.1}
    keys |= {"max_steps": 5, "batch_size": 2, "lr": 1e-3, "warmup_steps": 0, "samples": 0}
    anytune.train(**keys)
    record = json.loads((tmp_path / "run/run.json").read_bytes())
    before, after = record["summary"]["first_eval_loss"], record["summary"]["eval_loss"]
    print(f"{model}: held-out loss {before:.3f} before, {after:.3f} after")
    assert record["plan"]["layers"] == {"value": layers, "reason": reason}
    assert after < 0.9 * before


def test_peft_measures_the_same_loss_on_a_real_qlora_run(output_of, tmp_path):
    model, data = DEMO_RECIPE["model"], DEMO_RECIPE["data"]
    data, run = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.read_jsonl(Path(data))[:12]), tmp_path / "run"
    anytune.train(model=model, data=data, out=run, quantize="nf4", max_steps=3, batch_size=4, lr=1e-3, samples=0)
    before, after = (
        json.loads(output_of("eval", name, "--data", data, "--quantize", "nf4", "--json"))["loss"]
        for name in (model, run)
    )
    examples = [Example("", **json.loads(x)) for x in output_of("data", data, "--model", model, "--json").splitlines()]
    by_peft = oracle.mean_loss(oracle.adapted_model(model, run, nf4=True).requires_grad_(False), examples).item()
    assert after < 0.9 * before
    assert after == pytest.approx(by_peft, rel=0.02)
