"""Checks and locks a run folder for one trainer, and finds the earlier run in it that may be resumed or replaced."""

import json
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.notices import notify
from anytune.recipe.schema import Recipe
from anytune.runs.atomic import PARTIAL_SUFFIX, LockHeldError, locked
from anytune.runs.checkpoints import Checkpoint, Checkpoints, checksums_in
from anytune.runs.record import (
    ADAPTER_FILES,
    CHECKPOINTS_FOLDER,
    INIT_ADAPTER_FOLDER,
    METRICS_FILE,
    MODEL_FILES,
    RECIPE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    check_format,
    parse_step,
    read_record,
    result_files_of,
)

_LOCK_FILE = ".anytune.lock"
_LONGEST_ROLLOUT = 1 << 26
FIXED_FILES = (REPORT_FILE, METRICS_FILE, RECIPE_FILE)
# All that a trainer leaves if it is killed before it has written run.json.
_LEFT_BY_AN_EARLY_KILL = {_LOCK_FILE, RECORD_FILE + PARTIAL_SUFFIX}
# What a resume needs of run.json.
_RECORD_FIELDS = {"id": str, "resumed_at": list, "files": list, "base": dict, "identity": dict}


@dataclass(frozen=True)
class EarlierRun:
    """The run that was already in the folder."""

    record: dict[str, Any]
    # For a resume: the newest intact checkpoint, and each newer one with its damage.
    checkpoint: Checkpoint | None = None
    damaged: dict[Checkpoint, str] = field(default_factory=dict)
    is_finished: bool = False
    # The run had finished, but its adapter or model is no longer the one that it wrote.
    has_damaged_result: bool = False

    @property
    def files(self) -> list[str]:
        """The names of the files that the run wrote."""
        listed = self.record.get("files")
        return [*result_files_of(self.record), *FIXED_FILES, *(map(str, listed) if isinstance(listed, list) else ())]


@contextmanager
def claim_folder(recipe: Recipe) -> Iterator[EarlierRun | None]:
    """Locks `recipe.out` and yields the run that is in it, if any. A folder made here and left empty is removed."""
    path = writable_out(recipe)
    with ExitStack() as stack:
        try:
            failure = stack.enter_context(locked(path / _LOCK_FILE, f"process {os.getpid()} on {platform.node()}"))
            check_usable(recipe)
            earlier = _earlier_run(path, recipe)
        except LockHeldError as holder:
            raise InputError(
                f"out '{recipe.out}' is in use by another trainer ({str(holder) or 'it is still running'}). "
                "Wait until that has ended, or choose another folder."
            ) from None
        except OSError as error:
            raise InputError(f"out '{recipe.out}' cannot be used: {error}.") from error
        if failure:
            notify(f"the file system of '{path}' has no locks ({failure}), so a second trainer would not be kept out.")
        yield earlier


def check_usable(recipe: Recipe) -> Path:
    """The absolute path of `recipe.out`, if a run may be written there. Nothing on disk changes."""
    path = writable_out(recipe)
    if (
        path.is_dir()
        and not (recipe.overwrite or recipe.resume)
        and {x.name for x in path.iterdir()} - _LEFT_BY_AN_EARLY_KILL
    ):
        ways = "--resume to go on with its run, or --overwrite to replace it" if read_record(path) else "--overwrite"
        raise InputError(f"out '{recipe.out}' is already in use. Choose a new folder, or pass {ways}.")
    return path


def rollouts_file(recipe: Recipe, earlier: EarlierRun | None) -> Path | None:
    """The absolute path of `save_rollouts`, if writing there would lose nothing. Nothing on disk changes."""
    if recipe.save_rollouts is None:
        return None
    file, out = Path(recipe.save_rollouts).expanduser().resolve(), writable_out(recipe)
    what = f"save_rollouts '{recipe.save_rollouts}'"
    is_reserved = file.suffix != ".jsonl" or file.name == METRICS_FILE or file.name.startswith("saved_")
    if file.is_relative_to(out) and (is_reserved or file.parent != out):
        raise InputError(f"{what} may be one of the run's own files. In its folder, take a name like rollouts.jsonl.")
    try:
        if file.is_file():
            with file.open("r+b") as stream:
                first = stream.readline(_LONGEST_ROLLOUT)
            if first and "completion_ids" not in (parse_step(first) or {}):
                raise InputError(f"{what} exists, and does not hold rollouts. Name another file.")
            if first and not (recipe.overwrite or (recipe.resume and earlier)):
                raise InputError(f"{what} holds the rollouts of another run. Name another file, or pass --overwrite.")
        elif file.exists() or not (file.parent == out or (file.parent.is_dir() and os.access(file.parent, os.W_OK))):
            raise InputError(f"{what} should be a file in a folder that exists and can be written. Name another.")
    except OSError as error:
        raise InputError(f"{what} cannot be written: {error.strerror}. Name another file.") from error
    return file


def refuse_to_replace(path: Path, names: Iterable[str], earlier: EarlierRun | None) -> None:
    """Raises if writing these files would replace one that no run wrote."""
    own = {RECORD_FILE, *earlier.files} if earlier else set()
    if foreign := [name for name in names if name not in own and (path / name).exists()]:
        known = "is damaged, or was not written by a run" if foreign[0] == RECORD_FILE else "was not written by a run"
        raise InputError(
            f"'{path / foreign[0]}' {known}, and training would replace it. Move it, or choose another out."
        )


def writable_out(recipe: Recipe) -> Path:
    """The absolute path of `recipe.out`, if it is writable and holds neither the model nor `init_adapter`."""
    assert recipe.out is not None
    path = Path(recipe.out).expanduser().resolve()
    try:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
    except OSError as error:
        raise InputError(f"out '{recipe.out}' cannot be used: {error.strerror}.") from error
    if not nearest.is_dir():
        raise InputError(f"out '{recipe.out}' cannot be a folder, since '{nearest}' is a file. Choose another.")
    if not os.access(nearest, os.R_OK | os.W_OK if nearest == path else os.W_OK):
        raise InputError(f"out '{recipe.out}' cannot be written: no permission for '{nearest}'. Choose another.")
    if (path / CHECKPOINTS_FOLDER).is_file():
        raise InputError(
            f"out '{recipe.out}' has a file named '{CHECKPOINTS_FOLDER}', where a folder must go. Move it."
        )
    # If run.json is lost, a resume takes the copy in a checkpoint.
    checkpoints = [checkpoint.path for checkpoint in Checkpoints(path).newest_first()]
    is_run = result_files_of(read_record(path)) == MODEL_FILES or (recipe.resume and checkpoints)
    if (path / MODEL_FILES[0]).exists() and not is_run:
        raise InputError(f"out '{recipe.out}' holds a model, whose files a run would replace. Choose another.")
    if recipe.model and Path(os.path.realpath(Path(recipe.model).expanduser())) in (path, *checkpoints):
        raise InputError(f"out '{recipe.out}' also holds the model, which a run would replace. Choose another.")
    if recipe.teacher and Path(os.path.realpath(Path(recipe.teacher).expanduser())) in (path, *checkpoints):
        raise InputError(f"out '{recipe.out}' also holds the teacher, which a run would replace. Choose another.")
    start = None if recipe.init_adapter is None else Path(recipe.init_adapter).expanduser().resolve()
    if start and (start in (path, path / INIT_ADAPTER_FOLDER) or start.parent == path / CHECKPOINTS_FOLDER):
        raise InputError(f"out '{recipe.out}' also holds init_adapter, which a failed run would lose. Choose another.")
    return path


def _earlier_run(path: Path, recipe: Recipe) -> EarlierRun | None:
    record, checkpoints = read_record(path), Checkpoints(path).newest_first()
    if record is not None and not recipe.resume:
        return EarlierRun(record)
    if record is not None:
        check_format(path, record)
        record = record if _is_complete(record) else None
    if record is not None and _is_finished(path, record, bool(checkpoints)):
        return EarlierRun(record, is_finished=True)
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in checkpoints:
        if damage := checkpoint.damage():
            damaged[checkpoint] = damage
            continue
        copy = checkpoint.state()["record"]
        check_format(path, copy)
        if record is None:
            notify(f"'{path / RECORD_FILE}' is damaged or missing, so the copy in {checkpoint.path.name} is used.")
        elif copy["id"] != record["id"]:
            raise InputError(f"'{checkpoint.path}' belongs to another run. Move it, or pass --overwrite.")
        is_result_damaged = record is not None and _has_finished(record) and not _has_intact_result(path, record)
        restored = copy | {"files": (record or copy)["files"]}
        return EarlierRun(restored, checkpoint, damaged, has_damaged_result=is_result_damaged)
    if record is None:
        names = RECORD_FILE, *ADAPTER_FILES, *MODEL_FILES, *FIXED_FILES
        refuse_to_replace(path, (*names, *(f"checkpoints/{x.path.name}" for x in damaged)), None)
        return None
    if damaged:
        problems = "; ".join(f"in {x.path.name}, {damage}" for x, damage in damaged.items())
        raise InputError(
            f"Run '{path}' has no intact checkpoint to resume from: {problems}. "
            "Restore one from a copy, or pass --overwrite instead of --resume to start again."
        )
    return EarlierRun(record)


def _is_complete(record: dict[str, Any]) -> bool:
    summary = record.get("summary", ...)
    has_summary = isinstance(summary, dict) and {"status", "steps", "loss", "eval_loss"} <= summary.keys()
    return (summary is None or has_summary) and all(
        isinstance(record.get(x), kind) for x, kind in _RECORD_FIELDS.items()
    )


def _has_finished(record: dict[str, Any]) -> bool:
    return record["summary"] is not None and record["summary"]["status"] == "finished"


def _has_intact_result(path: Path, record: dict[str, Any]) -> bool:
    """Whether the weights match their checksum. The config need only parse: users edit it when a base moves."""
    config, weights = result_files_of(record)
    try:
        json.loads((path / config).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return (path / weights).is_file() and checksums_in(path, [weights]).decode() in str(record.get("checksums"))


def _is_finished(path: Path, record: dict[str, Any], has_checkpoint: bool) -> bool:
    """Whether a resume has nothing to do. A finished run with damaged files writes them again from a checkpoint."""
    if not _has_finished(record):
        return False
    # The report is made again without a checkpoint, and the metrics and saved inputs cannot be.
    needed = [name for name in EarlierRun(record).files if name not in (REPORT_FILE, METRICS_FILE)]
    lost = [name for name in needed if not (name.startswith("saved_") or (path / name).exists())]
    is_intact = _has_intact_result(path, record)
    if is_intact and not lost:
        return True
    what = lost[0] if lost else f"its {record.get('result', 'adapter')}"
    fact = f"run in '{path}' had finished, but {what} is damaged or missing"
    if not (is_intact or has_checkpoint):
        raise InputError(f"The {fact}, and it has no checkpoint. Put that back, or pass --overwrite to train again.")
    notify(f"the {fact}. {'It is written again' if has_checkpoint else 'There is no checkpoint to restore it from'}.")
    return not has_checkpoint
