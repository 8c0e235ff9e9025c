import errno
import os
import subprocess
import sys

import pytest

import anytune
from anytune.runs import atomic
from tests import oracle, tiny
from tests.resuming import before_step, checkpoints_in, stop_after
from tests.tiers import grid

needs_flock = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no flock")

HOLD = """
import pathlib, sys
from anytune.runs.atomic import locked
with locked(pathlib.Path(sys.argv[1]), "the first"):
    print(flush=True)
    sys.stdin.read()
"""
FORK = """
import os, pathlib, sys
from anytune.runs.atomic import LockHeldError, locked
with locked(path := pathlib.Path(sys.argv[1]), "the parent"):
    if not os.fork():
        sys.exit()
    os.wait()
    try:
        with locked(path, "a second"):
            sys.exit("the lock was lost")
    except LockHeldError:
        pass
"""


@grid(flags=[(), ("--resume",), ("--overwrite",)], quick=[("--overwrite",)])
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


@needs_flock
def test_a_lock_on_a_file_that_its_last_holder_removed_is_taken_again(tmp_path, monkeypatch):
    import fcntl

    flock, removals = fcntl.flock, [(tmp_path / "lock").unlink]
    monkeypatch.setattr(fcntl, "flock", lambda *args: (removals and removals.pop()(), flock(*args)))
    with atomic.locked(tmp_path / "lock", "a"), pytest.raises(atomic.LockHeldError):
        atomic.locked(tmp_path / "lock", "b").__enter__()


@needs_flock
def test_a_plain_flock_as_earlier_releases_take_excludes_and_is_excluded(tmp_path):
    import fcntl

    with (path := tmp_path / "lock").open("wb", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.write(b"the first\n")
        with pytest.raises(atomic.LockHeldError, match=r"^the first$"):
            atomic.locked(path, "the second").__enter__()
    with atomic.locked(path, "b"), path.open("rb") as file:
        assert file.readline() == b"b\n"
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@needs_flock
def test_a_lock_file_that_cannot_be_opened_is_not_taken_for_a_file_system_without_locks(recipe, tmp_path):
    recipe["out"].mkdir()
    (mine := tmp_path / "mine").write_bytes(b"mine")
    (recipe["out"] / ".anytune.lock").symlink_to(mine)
    with pytest.raises(anytune.InputError, match="cannot be used"):
        anytune.train(**recipe)
    assert mine.read_bytes() == b"mine"


@needs_flock
@grid(code=[errno.ENOLCK, errno.ENOSYS], quick=[0])
def test_a_file_system_without_locks_is_told(recipe, command, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "No locks available")

    monkeypatch.setattr("fcntl.flock", unsupported)
    outcome = command("train", **recipe, max_steps=1)
    assert outcome.code == 0 and "has no locks (No locks available)" in outcome.err
    assert not (recipe["out"] / ".anytune.lock").exists()


@needs_flock
def test_a_failure_to_unlock_is_no_error(tmp_path, monkeypatch):
    def lost(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with atomic.locked(tmp_path / "new" / "lock", "a"):
        monkeypatch.setattr("fcntl.flock", lost)
    assert not (tmp_path / "new").exists()


@needs_flock
def test_a_forked_child_leaves_the_lock_to_its_parent(tmp_path):
    subprocess.run([sys.executable, "-c", FORK, tmp_path / "lock"], check=True)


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


@grid(way=["overwrite", "resume"], quick=["overwrite"])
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
