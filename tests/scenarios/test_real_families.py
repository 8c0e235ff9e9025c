"""Real checkpoints train: one through its own layers, and one through the fused halves."""

import json
import subprocess
import sys

import pytest

from anytune.cli.demo import _RECIPE
from tests.users_environment import USERS_VARIABLES

pytestmark = pytest.mark.slow

# In another process, since this one is kept off the network.
TRAIN = "import json, sys, anytune; anytune.train(**json.loads(sys.argv[1]))"


@pytest.mark.parametrize(
    ("model", "layers", "reason"),
    [
        ("gpt2", "the model's own", "there are no fused halves for gpt2"),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", "fused", ""),
    ],
)
def test_the_held_out_loss_falls(tmp_path, model, layers, reason):
    keys = {"model": model, "data": str(_RECIPE["data"]), "out": str(tmp_path / "run"), "eval_split": 0.1}
    keys |= {"max_steps": 5, "batch_size": 2, "lr": 1e-3, "warmup_steps": 0, "samples": 0}
    subprocess.run([sys.executable, "-c", TRAIN, json.dumps(keys)], env=USERS_VARIABLES, check=True)
    record = json.loads((tmp_path / "run/run.json").read_bytes())
    before, after = record["summary"]["first_eval_loss"], record["summary"]["eval_loss"]
    print(f"{model}: held-out loss {before:.3f} before, {after:.3f} after")
    assert record["plan"]["layers"] == {"value": layers, "reason": reason}
    assert after < 0.9 * before
