import errno
import hashlib
import json
import os
import shutil
import sys

import pytest
import safetensors.torch
import torch

import anytune
from anytune.recipe.values import Interval
from anytune.runs.tensor_files import write_tensors
from tests import tiny
from tests.resuming import before_step, checkpoints_in, outcome_of, record_of, stop_after
from tests.tiers import grid, tiered

FILES = ["SHA256SUMS", "adapter_config.json", "adapter_model.safetensors", "optimizer.safetensors", "state.json"]


@pytest.fixture
def keys(recipe):
    return recipe | {"epochs": 2, "dropout": 0.2, "save_every": 2}


@pytest.fixture(scope="module")
def _outcomes():
    return []


@pytest.fixture
def unbroken(keys, tmp_path, _outcomes):
    """The outcome of a run that nothing interrupts. `keys` trains alike in every test, so it is trained once."""
    if not _outcomes:
        _outcomes.append(outcome_of(anytune.train(**keys | {"out": tmp_path / "unbroken"}).path))
    return _outcomes[0]


def test_tensor_files_are_what_the_library_writes(tmp_path):
    tensors = {"b": torch.randn(3, 5).T, "step": torch.tensor(2.0), "a": torch.randn(3).bfloat16(), "e": torch.ones(0)}
    write_tensors(tmp_path / "ours", tensors)
    expected = safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()}, {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == expected


def test_a_checkpoint_has_no_pickle_and_a_checksum_for_each_file(keys):
    folder = anytune.train(**keys).path / "checkpoints/step-000006"
    assert sorted(file.name for file in folder.iterdir()) == FILES
    sums = {f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}" for name in FILES[1:]}
    assert set((folder / "SHA256SUMS").read_text("ascii").splitlines()) == sums


@pytest.mark.parametrize(
    ("settings", "steps"),
    tiered(
        [
            ({"save_every": "10m"}, [6]),
            ({"save_every": 1}, [5, 6]),
            ({"save_every": 1, "keep_checkpoints": 1}, [6]),
            ({"save_every": "4", "keep_checkpoints": 9}, [4, 6]),
            ({"save_every": "epoch", "keep_checkpoints": 9}, [3, 6]),
            ({"save_every": "0.000001s", "keep_checkpoints": 9}, [1, 2, 3, 4, 5, 6]),
        ],
        quick=[0, 1],
    ),
    ids=str,
)
def test_which_checkpoints_are_kept(keys, settings, steps):
    assert checkpoints_in(anytune.train(**keys | settings).path) == [f"step-{step:06}" for step in steps]


def test_intervals():
    seconds = [Interval.of(text).seconds for text in ("30s", "10m", " 1.5H ", "5 min", "2 hours")]
    assert seconds == [30, 600, 5400, 300, 7200] and Interval.of("200") == Interval.of(200) == Interval(steps=200)
    for wrong in (0, -1, "0m", "", "10x", "10ms", 2.5, True, None, "²"):
        with pytest.raises(anytune.InputError, match=r"save_every is .*, but should be a number of steps"):
            anytune.train(save_every=wrong)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {"flipped": flip_a_bit, "cut": lambda file: os.truncate(file, 70), "lost": os.unlink}


@grid(damage=DAMAGE, quick=[0])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(keys, unbroken, tmp_path, command, damage):
    stop_after(5, **keys)
    for name in FILES:
        out = shutil.copytree(keys["out"], tmp_path / name)
        DAMAGE[damage](out / "checkpoints/step-000005" / name)
        outcome = command("train", "--resume", **keys | {"out": out})
        assert "checkpoint step-000005 is damaged" in outcome.err and "resuming after step 4" in outcome.err
        assert outcome_of(out) == unbroken and "step-000005.damaged" in checkpoints_in(out)


def test_with_every_checkpoint_damaged_nothing_is_changed(keys, command):
    stop_after(5, **keys)
    for file in keys["out"].rglob("optimizer.safetensors"):
        flip_a_bit(file)
    files, outcome = tiny.files_in(keys["out"]), command("train", "--resume", **keys)
    assert outcome.code == 2 and "in step-000004, optimizer.safetensors does not match its checksum" in outcome.err
    assert tiny.files_in(keys["out"]) == files


@pytest.mark.slow
def test_an_adapter_without_checkpoints_is_kept_when_the_run_starts_again(keys, unbroken, command):
    stop_after(3, **keys)
    shutil.rmtree(keys["out"] / "checkpoints")
    adapter = (keys["out"] / "adapter_model.safetensors").read_bytes()
    assert "starts again" in command("train", "--resume", **keys).err and outcome_of(keys["out"]) == unbroken
    assert (keys["out"] / "earlier-adapter-1/adapter_model.safetensors").read_bytes() == adapter


@pytest.mark.parametrize("name", ["run.json", "adapter_model.safetensors", "adapter_config.json"])
@grid(damage=["cut", "lost"], slow=["cut"])
def test_resume_mends_a_finished_run(keys, unbroken, command, name, damage):
    DAMAGE[damage](anytune.train(**keys).path / name)
    assert "damaged or missing" in command("train", "--resume", **keys).err and outcome_of(keys["out"]) == unbroken


def test_resume_notices_a_finished_run_that_still_opens(keys, unbroken, command):
    out = anytune.train(**keys).path
    flip_a_bit(out / "adapter_model.safetensors")
    assert "its adapter is damaged" in command("train", "--resume", **keys).err and outcome_of(out) == unbroken
    (out / "tokenizer.json").unlink()
    assert command("train", "--resume", **keys).code == 0 and (out / "tokenizer.json").exists()
    assert [folder.name for folder in out.glob("earlier-*")] == ["earlier-adapter-1"]
    for key in ("id", "identity", "summary"):
        (out / "run.json").write_text(json.dumps(record_of(out) | {key: 7}), encoding="ascii")
        assert "so the copy in step-000006 is used" in command("train", "--resume", **keys).err
    assert outcome_of(out) == unbroken


def test_a_finished_run_is_never_trained_again_unasked(keys, command):
    out = anytune.train(**keys).path
    shutil.rmtree(out / "checkpoints")
    (out / "adapter_config.json").write_bytes((out / "adapter_config.json").read_bytes().replace(b"llama", b"moved"))
    assert "already finished" in command("train", "--resume", **keys).err
    (out / "adapter_model.safetensors").unlink()
    files, outcome = tiny.files_in(out), command("train", "--resume", **keys)
    assert outcome.code == 2 and "pass --overwrite to train again" in outcome.err and tiny.files_in(out) == files


@pytest.mark.slow
def test_a_report_on_a_run_under_way_outlasts_its_checkpoints(keys, command):
    page, seen = keys["out"] / "report.html", []
    with before_step(2, lambda _: command("report", keys["out"])), before_step(6, lambda _: seen.append(page.exists())):
        anytune.train(**keys)
    assert seen == [True]


@pytest.mark.slow
def test_a_result_that_cannot_be_removed_does_not_stop_the_run(keys, unbroken, command, monkeypatch):
    def is_open(_):
        raise PermissionError(errno.EACCES, "It is being used by another process")

    stop_after(1, **keys)
    monkeypatch.setattr("anytune.runs.folder.RunFolder.remove_result", is_open)
    assert "could not be removed" in command("train", "--resume", **keys).err and outcome_of(keys["out"]) == unbroken


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_pruning_does_not_follow_a_link_into_an_archive(keys, tmp_path):
    stop_after(2, **keys)
    link = keys["out"] / "checkpoints/step-000002"
    link.symlink_to(archive := link.rename(tmp_path / "archive"))
    anytune.train(**keys, resume=True)
    assert sorted(file.name for file in archive.iterdir()) == FILES and not link.exists()


@pytest.mark.slow
def test_a_torn_line_of_metrics_goes_and_lost_lines_are_told(keys, unbroken, command):
    stop_after(2, **keys)
    with (keys["out"] / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 3, "loss": 9.0}\n{"step": 4, "lo')
    stop_after(3, **keys, resume=True)
    assert tiny.read_jsonl(keys["out"] / "metrics.jsonl")[2]["loss"] == unbroken[0][3]["loss"]
    (keys["out"] / "metrics.jsonl").unlink()
    assert "lost the lines of 3 steps" in command("train", "--resume", **keys).err
    assert record_of(keys["out"])["summary"]["tokens"] == unbroken[0][0]["tokens"]


def test_a_checkpoint_of_another_run_is_refused(keys, tmp_path):
    other = anytune.train(**keys | {"out": tmp_path / "other"}, seed=1).path
    stop_after(2, **keys)
    shutil.copytree(other / "checkpoints/step-000004", keys["out"] / "checkpoints/step-000004")
    with pytest.raises(anytune.InputError, match="belongs to another run"):
        anytune.train(**keys, resume=True)


@pytest.fixture
def limit_files():
    """The system itself then fails a write that makes a file longer, as on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, before if size is None else (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@grid(size=[0, 450, 20_000, 40_000], quick=[2])
def test_a_full_disk_leaves_the_last_checkpoint_whole(keys, unbroken, command, limit_files, size):
    last, held = keys["out"] / "checkpoints/step-000002", {}
    with before_step(3, lambda _: (held.update(tiny.files_in(last)), limit_files(size))):
        outcome = command("train", **keys, keep_checkpoints=1)
    limit_files(None)
    assert outcome.code == 1 and "That of step 2 is whole" in outcome.err and "pass --resume" in outcome.err
    assert tiny.files_in(last) == held and checkpoints_in(keys["out"]) == [last.name]
    assert not list(keys["out"].rglob("*.partial"))
    assert command("train", "--resume", **keys).code == 0 and outcome_of(keys["out"]) == unbroken


@pytest.mark.slow
def test_a_disk_that_is_full_for_a_while_loses_nothing(keys, unbroken, command, limit_files):
    with before_step(3, lambda _: limit_files(450)), before_step(5, lambda _: limit_files(None)):
        outcome = command("train", **keys)
    assert outcome.code == 0 and "metrics.jsonl cannot be written" in outcome.err
    assert "checkpoint of step 4 could not be saved" in outcome.err and outcome_of(keys["out"]) == unbroken


@pytest.mark.parametrize(("room", "code", "steps"), [(2, 0, [4, 6]), (1, 1, [2])])
def test_the_oldest_makes_room_but_never_the_last(keys, command, monkeypatch, room, code, steps):
    def write(path, tensors):
        if len(checkpoints_in(keys["out"])) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_tensors(path, tensors)

    monkeypatch.setattr("anytune.training.recorder.write_tensors", write)
    assert command("train", **keys).code == code
    assert checkpoints_in(keys["out"]) == [f"step-{step:06}" for step in steps]


def test_a_disk_too_small_for_the_checkpoints_is_told_at_the_start(keys, command, monkeypatch):
    usage = shutil.disk_usage(keys["data"].parent)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    assert "the checkpoints may need" in command("train", **keys).err


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_given_up(keys, monkeypatch):
    def stale(*_):
        raise OSError(errno.EIO, "Input/output error")

    stop_after(5, **keys)
    monkeypatch.setattr(hashlib, "file_digest", stale)
    with pytest.raises(anytune.InputError, match="Input/output error"):
        anytune.train(**keys, resume=True)
    assert checkpoints_in(keys["out"]) == ["step-000004", "step-000005"]
