"""The package as a user installs it, with a real model from the Hub."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.full

CHECKOUT = Path(__file__).parents[2]
# conftest.py sets these for the tests' own process.
USERS_VARIABLES = {key: value for key, value in os.environ.items() if key not in ("HF_HUB_OFFLINE", "TRITON_INTERPRET")}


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


def bare(folder):
    """The variables of a machine with git, no compiler and an empty cache."""
    home = Path(tempfile.mkdtemp(dir=folder))
    (home / "git").symlink_to(shutil.which("git"))
    return {"PATH": str(home), "XDG_CACHE_HOME": str(home), "ZIG_GLOBAL_CACHE_DIR": str(home)}


def install(programs, requirement):
    run(programs / "pip", "uninstall", "--quiet", "--yes", "anytune")
    run(programs / "pip", "install", "--quiet", requirement, **bare(programs.parent))
    report = run(programs / "anytune", "doctor", "--json", "--device", "cpu", **bare(programs.parent))
    assert json.loads(report)["kernels"] == "C"


def installed_files(programs):
    listing = run(programs / "pip", "show", "--files", "anytune").partition("Files:")[2].split()
    return {name for name in listing if "dist-info" not in name}


def test_the_wheels_demo_changes_its_answers_and_git_installs_the_same_files(programs, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    install(programs, next(tmp_path.glob("anytune-*.whl")))
    output = run(programs / "anytune", "demo", cwd=tmp_path, XDG_CACHE_HOME=str(tmp_path), HF_HOME=hub_home())
    print(output)
    before, after = output.split("steps of training")
    assert "Arr" not in before and after.count("A: Arr") == 3

    if not (CHECKOUT / ".git").exists():
        pytest.skip("the wheel passed, but this copy is not a git checkout")
    from_wheel = installed_files(programs)
    install(programs, f"git+{CHECKOUT.as_uri()}")
    assert installed_files(programs) == from_wheel and any(name.endswith("matmul.c") for name in from_wheel)


def hub_home():
    from huggingface_hub.constants import HF_HOME

    return HF_HOME
