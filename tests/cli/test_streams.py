"""A closed pipe, a full disk or a closed descriptor, as stdout or stderr."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import anytune
from tests.tiers import full, grid

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")

# A command whose result is a file, and which prints in every way before it writes that.
TRAINS = """
import atexit, os, sys, anytune, anytune.cli, pathlib, rich.console

def train(*_, out, continue_from):
    with open(out, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            print("x" * 100_000, file=stream, flush=True)
            stream.buffer.write(b"x" * 100_000)
            rich.console.Console(file=stream).print("x")
        atexit.register(print, "late")
        file.write(f"saved as {file.fileno() > 2}")
    return anytune.Run(pathlib.Path(), steps=1, loss=1.0, eval_loss=None)

anytune.train = train
anytune.cli.main()
"""


@contextmanager
def pipe_without_reader():
    read, write = os.pipe()
    os.close(read)
    yield write
    os.close(write)


def run(kind, streams, *arguments, **variables):
    """Runs Python with those of its streams broken, and the other captured."""
    with Path("/dev/full").open("wb") if kind == "full" else pipe_without_reader() as broken:
        given = {name: broken if name in streams else subprocess.PIPE for name in ("stdout", "stderr")}
        closing = "".join(f" {number}>&-" for number, name in enumerate(given, 1) if name in streams)
        shell = ["sh", "-c", f'exec "$@"{closing * (kind == "closed")}', "sh"]
        command = [*shell, sys.executable, *map(str, arguments)]
        return subprocess.run(command, **given, text=True, env=os.environ | variables, check=False)


@grid(kind=["pipe", "full", "closed"], quick=["pipe"], slow=["full", "closed"])
def test_a_run_goes_on_and_succeeds_without_its_streams(kind, tmp_path):
    ended = run(kind, "stdout stderr", "-c", TRAINS, "train", "--out", tmp_path / "result")
    assert (ended.returncode, (tmp_path / "result").read_text()) == (0, "saved as True")


@pytest.mark.parametrize(
    ("kind", "arguments"), [("pipe", ["recipe"]), full("pipe", ["--help"]), full("closed", ["recipe"])]
)
def test_a_reader_that_has_left_is_no_error(kind, arguments):
    ended = run(kind, "stdout", "-m", "anytune", *arguments)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("unbuffered", ["", full("1")])
def test_a_result_that_is_lost_to_a_full_disk_is_an_error_of_one_line(unbuffered):
    ended = run("full", "stdout", "-m", "anytune", "recipe", "chat", PYTHONUNBUFFERED=unbuffered)
    assert ended.returncode == 1
    assert ended.stderr == "Error: the result could not be written to stdout: No space left on device.\n"


def test_a_mistake_keeps_its_exit_code_when_it_cannot_be_told():
    ended = run("full", "stderr", "-m", "anytune", "recipe", "--nonsense")
    assert (ended.returncode, ended.stdout) == (2, "")


@grid(kind=["pipe", "full"], slow=["pipe"])
def test_a_real_run_ends_with_its_adapter(kind, recipe):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in recipe.items()]
    assert run(kind, "stdout stderr", "-m", "anytune", "train", *flags).returncode == 0
    assert (recipe["out"] / "adapter_model.safetensors").exists()


def test_the_library_trains_with_a_stderr_that_fails(recipe, monkeypatch):
    class Broken:
        def write(self, text=""):
            raise BrokenPipeError

        flush = write

        def isatty(self):
            return False

    monkeypatch.setattr(sys, "stderr", Broken())
    assert anytune.train(**recipe, max_steps=1).steps == 1
