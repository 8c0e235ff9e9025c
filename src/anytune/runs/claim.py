"""Takes a run folder for one trainer, and finds what an earlier one left there."""

import json
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.notices import notify
from anytune.recipe.schema import Recipe
from anytune.runs import atomic
from anytune.runs.atomic import LockHeldError, locked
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
    read_record,
    result_files_of,
)

LOCK_FILE = ".anytune.lock"
FIXED_FILES = (REPORT_FILE, METRICS_FILE, RECIPE_FILE)
# All that a trainer leaves if it is killed before it has written run.json.
_TRACES = {LOCK_FILE, RECORD_FILE + atomic.PARTIAL_SUFFIX}


_NEEDED = {"id": str, "resumed_at": list, "files": list, "base": dict, "identity": dict}


@dataclass(frozen=True)
class EarlierRun:
    """The run in a folder."""

    record: dict[str, Any]
    # The newest whole checkpoint, and newer ones with what is wrong with them. Only for a run that is to go on.
    checkpoint: Checkpoint | None = None
    damaged: dict[Checkpoint, str] = field(default_factory=dict)
    is_finished: bool = False
    # It had finished, and its adapter is no longer the one that it wrote.
    has_damaged_result: bool = False

    @property
    def files(self) -> list[str]:
        listed = self.record.get("files")
        return [*result_files_of(self.record), *FIXED_FILES, *(map(str, listed) if isinstance(listed, list) else ())]


@contextmanager
def claim_folder(recipe: Recipe) -> Iterator[EarlierRun | None]:
    """Keeps other trainers out of `recipe.out`. A folder that was made for this, and is left empty, goes again."""
    path = writable_out(recipe)
    with ExitStack() as stack:
        try:
            for folder in reversed([x for x in (path, *path.parents) if not x.exists()]):
                folder.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            failure = stack.enter_context(locked(path / LOCK_FILE, f"process {os.getpid()} on {platform.node()}"))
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
    if path.is_dir() and not (recipe.overwrite or recipe.resume) and {x.name for x in path.iterdir()} - _TRACES:
        ways = "--resume to go on with its run, or --overwrite to replace it" if read_record(path) else "--overwrite"
        raise InputError(f"out '{recipe.out}' is already in use. Choose a new folder, or pass {ways}.")
    return path


def refuse_to_replace(path: Path, names: Iterable[str], earlier: EarlierRun | None) -> None:
    """Raises if writing these files would replace one that no run wrote."""
    own = {RECORD_FILE, *earlier.files} if earlier else set()
    if foreign := [name for name in names if name not in own and (path / name).exists()]:
        known = "is damaged, or was not written by a run" if foreign[0] == RECORD_FILE else "was not written by a run"
        raise InputError(
            f"'{path / foreign[0]}' {known}, and training would replace it. Move it, or choose another out."
        )


def writable_out(recipe: Recipe) -> Path:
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
    # A checkpoint has a copy of a run.json that is lost.
    is_run = result_files_of(read_record(path)) == MODEL_FILES or (recipe.resume and Checkpoints(path).newest_first())
    if (path / MODEL_FILES[0]).exists() and not is_run:
        raise InputError(f"out '{recipe.out}' holds a model, whose files a run would replace. Choose another.")
    if recipe.model and Path(os.path.realpath(Path(recipe.model).expanduser())) in (path, *_checkpoints_in(path)):
        raise InputError(f"out '{recipe.out}' also holds the model, which a run would replace. Choose another.")
    start = None if recipe.init_adapter is None else Path(recipe.init_adapter).expanduser().resolve()
    if start is not None and (
        start == path or start.parent == Checkpoints(path).folder or start == path / INIT_ADAPTER_FOLDER
    ):
        raise InputError(f"out '{recipe.out}' also holds init_adapter, which a failed run would lose. Choose another.")
    return path


def _checkpoints_in(path: Path) -> list[Path]:
    return [checkpoint.path for checkpoint in Checkpoints(path).newest_first()]


def _earlier_run(path: Path, recipe: Recipe) -> EarlierRun | None:
    record, checkpoints = read_record(path), Checkpoints(path).newest_first()
    if record is not None and not recipe.resume:
        return EarlierRun(record)
    if record is not None:
        check_format(path, record)
        record = record if _is_whole(record) else None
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
        is_spoiled = record is not None and _has_finished(record) and not _has_its_adapter(path, record)
        return EarlierRun(
            copy | {"files": (record or copy)["files"]}, checkpoint, damaged, has_damaged_result=is_spoiled
        )
    if record is None:
        names = RECORD_FILE, *ADAPTER_FILES, *MODEL_FILES, *FIXED_FILES
        refuse_to_replace(path, (*names, *(f"checkpoints/{x.path.name}" for x in damaged)), None)
        return None
    if damaged:
        problems = "; ".join(f"in {x.path.name}, {damage}" for x, damage in damaged.items())
        raise InputError(
            f"Run '{path}' has no whole checkpoint to resume from: {problems}. "
            "Restore one from a copy, or pass --overwrite instead of --resume to start again."
        )
    return EarlierRun(record)


def _is_whole(record: dict[str, Any]) -> bool:
    summary = record.get("summary", ...)
    has_summary = isinstance(summary, dict) and {"status", "steps", "loss", "eval_loss"} <= summary.keys()
    return (summary is None or has_summary) and all(isinstance(record.get(x), kind) for x, kind in _NEEDED.items())


def _has_finished(record: dict[str, Any]) -> bool:
    return record["summary"] is not None and record["summary"]["status"] == "finished"


def _has_its_adapter(path: Path, record: dict[str, Any]) -> bool:
    """The config need only parse, since users edit it when a base moves."""
    config, weights = result_files_of(record)
    try:
        json.loads((path / config).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return (path / weights).is_file() and checksums_in(path, [weights]).decode() in str(record.get("checksums"))


def _is_finished(path: Path, record: dict[str, Any], can_be_mended: bool) -> bool:
    """A run whose result is damaged has that still to write."""
    if not _has_finished(record):
        return False
    # The report is made again without a checkpoint, and the others cannot be made again.
    needed = [name for name in EarlierRun(record).files if name not in (REPORT_FILE, METRICS_FILE)]
    lost = [name for name in needed if not (name.startswith("saved_") or (path / name).exists())]
    has_adapter = _has_its_adapter(path, record)
    if has_adapter and not lost:
        return True
    what = lost[0] if lost else f"its {record.get('result', 'adapter')}"
    fact = f"run in '{path}' had finished, but {what} is damaged or missing"
    if not (has_adapter or can_be_mended):
        raise InputError(f"The {fact}, and it has no checkpoint. Put that back, or pass --overwrite to train again.")
    notify(f"the {fact}. {'It is written again' if can_be_mended else 'There is no checkpoint to mend it from'}.")
    return not can_be_mended


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
