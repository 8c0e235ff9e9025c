"""The package as a user installs it, with a real model from the Hub."""

import json
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

from anytune.cli.demo import _RECIPE
from anytune.data.examples import Example
from tests import oracle
from tests.users_environment import USERS_VARIABLES

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


def run(*command, cwd=None, **variables):
    env = USERS_VARIABLES | variables
    return subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The programs of a new environment that has the user's own torch."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    programs = folder / ("Scripts" if sys.platform == "win32" else "bin")
    run(programs / "pip", "install", "--quiet", f"torch=={version('torch').partition('+')[0]}")
    return programs


def requirement(kind, folder):
    if kind == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, CHECKOUT)
        return next(folder.glob("anytune-*.whl"))
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_demo_runs_and_its_answers_change(programs, tmp_path, kind):
    run(programs / "pip", "uninstall", "--quiet", "--yes", "anytune")
    run(programs / "pip", "install", "--quiet", requirement(kind, tmp_path))
    output = run(programs / "anytune", "demo", cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path), HF_HOME=hub_home())
    print(output)
    before, after = output.split("steps of training")
    assert "Arr" not in before and after.count("A: Arr") == 3


def hub_home():
    from huggingface_hub.constants import HF_HOME

    return HF_HOME


def test_peft_measures_the_same_loss_on_a_real_qlora_run(tmp_path):
    anytune, model, data = (sys.executable, "-m", "anytune"), _RECIPE["model"], _RECIPE["data"]
    flags = ("--quantize", "nf4", "--max-steps", "3", "--batch-size", "4", "--lr", "1e-3")
    run(*anytune, "train", "--model", model, "--data", data, "--out", tmp_path, *flags)
    before, after = (
        json.loads(run(*anytune, "eval", name, "--data", data, "--quantize", "nf4", "--json"))["loss"]
        for name in (model, tmp_path)
    )
    examples = [
        Example("", **json.loads(x)) for x in run(*anytune, "data", data, "--model", model, "--json").splitlines()
    ]
    by_peft = oracle.mean_loss(oracle.adapted_model(model, tmp_path, nf4=True).requires_grad_(False), examples).item()
    assert after < 0.9 * before
    assert after == pytest.approx(by_peft, rel=0.02)
