import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from anytune.cli.chat import DEMO_RECIPE
from anytune.data.examples import Example
from tests import oracle, tiny

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("online")]


@pytest.mark.parametrize("method", ["--lr 2e-4", "--quantize nf4 --lr 2e-4", "--method full --lr 2e-5"])
def test_a_merged_run_keeps_its_held_out_loss_in_plain_transformers(output_of, tmp_path, method):
    rows, run, out = tiny.read_jsonl(Path(DEMO_RECIPE["data"])), tmp_path / "run", tmp_path / "merged"
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", rows[::5])
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [row for row in rows if row not in rows[::5]])
    reading = ("--model", DEMO_RECIPE["model"], "--system", DEMO_RECIPE["system"])
    # At these rates, most of the update is too small for the nearest value in bf16 to keep.
    training = (*method.split(), "--batch-size", 4, "--samples", 0, "--precision", "fp32")
    output_of("train", *reading, *training, "--data", data, "--eval-data", held_out, "--out", run)
    verified = output_of("export", run, "--to", "merged", "--quant", "bf16", "--out", out).splitlines()[1]

    summary = json.loads((run / "run.json").read_bytes())["summary"]
    examples = [Example("", **json.loads(x)) for x in output_of("data", held_out, *reading, "--json").splitlines()]
    with torch.no_grad():
        loss = oracle.mean_loss(AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32), examples).item()
    before, after = summary["first_eval_loss"], summary["eval_loss"]
    print(f"\n{method}: held-out loss {before:.4f} before, {after:.4f} trained, {loss:.4f} merged. {verified}")
    assert after < 0.8 * before
    assert loss == pytest.approx(after, rel=0.01)
