import errno
import os
import subprocess
import sys

import pytest

import anytune
from anytune.hardware import file_lock
from tests import oracle, tiny
from tests.resuming import before_step, checkpoints_in, stop_after

HOLD = """
import pathlib, sys
from anytune.hardware.file_lock import locked
with locked(pathlib.Path(sys.argv[1]), "the first"):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("flags", [(), ("--resume",), ("--overwrite",)])
def test_a_second_trainer_is_refused_and_changes_nothing(recipe, command, flags):
    outcomes = []

    def second(_):
        files = tiny.files_in(recipe["out"])
        outcomes.append(command("train", *flags, **recipe))
        assert tiny.files_in(recipe["out"]) == files

    with before_step(2, second):
        assert anytune.train(**recipe, save_every=1).steps == 3
    assert outcomes[0].code == 2 and f"in use by another trainer (process {os.getpid()} on" in outcomes[0].err
    assert not (recipe["out"] / ".anytune.lock").exists()


def test_a_killed_trainer_leaves_no_lock(recipe):
    recipe["out"].mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, recipe["out"] / ".anytune.lock"], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(anytune.InputError, match=r"another trainer \(the first\)"):
            anytune.train(**recipe)
        first.kill()
    assert (recipe["out"] / ".anytune.lock").exists() and anytune.train(**recipe).steps == 3


@pytest.mark.skipif(sys.platform == "win32", reason="Windows removes no open file")
def test_a_lock_on_a_file_that_its_last_holder_removed_is_taken_again(tmp_path, monkeypatch):
    lock, removals = file_lock._lock, [(tmp_path / "lock").unlink]
    monkeypatch.setattr(file_lock, "_lock", lambda descriptor: (removals and removals.pop()(), lock(descriptor)))
    with file_lock.locked(tmp_path / "lock", "a"), pytest.raises(file_lock.LockHeldError):
        file_lock.locked(tmp_path / "lock", "b").__enter__()


def test_a_file_system_without_locks_is_told(recipe, command, monkeypatch):
    def unsupported(_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(file_lock, "_lock", unsupported)
    outcome = command("train", **recipe)
    assert outcome.code == 0 and "has no locks (No locks available)" in outcome.err


def test_a_mistake_leaves_no_new_folder(recipe, tmp_path):
    with pytest.raises(anytune.InputError, match="matches no linear layer"):
        anytune.train(**recipe | {"out": tmp_path / "runs/today"}, targets="x")
    assert not (tmp_path / "runs").exists()


def test_a_used_folder_names_both_ways_on(recipe):
    stop_after(1, **recipe)
    with pytest.raises(anytune.InputError, match="pass --resume to go on with its run, or --overwrite"):
        anytune.train(**recipe)
    with pytest.raises(anytune.InputError, match="both set"):
        anytune.train(**recipe, resume=True, overwrite=True)


def test_overwrite_removes_the_checkpoints_and_none_of_the_users_files(recipe):
    out = anytune.train(**recipe, save_every=1).path
    mine = [out / "checkpoints" / name for name in ("notes.txt", "step-000002/notes.txt", "favourite/state.json")]
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(b"mine")
    anytune.train(**recipe, overwrite=True, max_steps=1)
    assert [file.read_bytes() for file in mine] == [b"mine"] * 3
    assert checkpoints_in(out) == ["favourite", "notes.txt", "step-000001", "step-000002"]
    assert list((out / "checkpoints/step-000002").iterdir()) == [mine[1]]


@pytest.mark.parametrize("way", ["overwrite", "resume"])
@pytest.mark.parametrize("name", ["recipe.yaml", "metrics.jsonl", "run.json", "tokenizer.json", "report.html", "peft"])
def test_a_file_that_no_run_wrote_is_never_replaced(recipe, name, way):
    recipe["out"].mkdir()
    if name == "peft":
        oracle.save_adapter(recipe["model"], recipe["out"])
    else:
        (recipe["out"] / name).write_bytes(b"mine")
    files = tiny.files_in(recipe["out"])
    with pytest.raises(anytune.InputError, match="not written by a run"):
        anytune.train(**recipe, **{way: True})
    assert tiny.files_in(recipe["out"]) == files


def test_a_run_of_a_newer_format_is_not_resumed(recipe):
    stop_after(1, **recipe)
    file = recipe["out"] / "run.json"
    file.write_bytes(file.read_bytes().replace(b'"format_version": 2', b'"format_version": 99'))
    with pytest.raises(anytune.InputError, match="from a newer anytune"):
        anytune.train(**recipe, resume=True)
