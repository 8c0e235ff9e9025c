"""Sends each step's figures to TensorBoard and Weights & Biases. Neither is given a row or a local path."""

import importlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

from anytune.errors import InputError, first_line
from anytune.notices import notify
from anytune.recipe.schema import Recipe

_TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "lr": "train/lr",
    "tokens": "train/tokens",
    "target_tokens": "train/target_tokens",
    "eval_loss": "eval/loss",
    "peak_bytes": "system/peak_bytes",
}
# These may hold rows, or text that goes into each row.
_PRIVATE_KEYS = {"data", "eval_data", "system", "columns", "template_args", "out"}
# These may hold a local path, of which only the last name is sent.
_PATH_KEYS = {"model", "init_adapter", "chat_template"}
# What is left then waits for 'wandb sync'.
_MOST_SECONDS_TO_UPLOAD = 120.0
_WANDB_LINKS = ("latest-run", "debug.log", "debug-internal.log")


class _Logger(Protocol):
    def log(self, step: int, figures: Mapping[str, float]) -> None: ...

    def close(self, failed: bool) -> None: ...


class _TensorBoard:
    """Writes events itself, with no thread, so that a logged step is in the file and a failure is seen."""

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        records = importlib.import_module("tensorboard.summary.writer.record_writer")
        (folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, and the clocks of two machines may disagree.
        name = f"events.out.tfevents.{len(_event_files(folder, run_id)) + 1:06}.{run_id}"
        self._writer = records.RecordWriter((folder / "tensorboard" / name).open("wb"))
        self._write(file_version="brain.Event:2")
        # Readers forget what earlier files say from this step on.
        self._write(step=done_steps + bool(done_steps), session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in figures.items()]})

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        wandb = importlib.import_module("wandb")
        is_offline = _wandb_mode(wandb) == "offline"
        # The console and the command line may quote the data. They, the code and the list of packages name paths.
        settings = wandb.Settings(
            console="off", save_code=False, disable_git=True, x_disable_meta=True, x_save_requirements=False, quiet=True
        )
        settings.finish_timeout = _MOST_SECONDS_TO_UPLOAD
        self._run = wandb.init(
            id=run_id,
            name=recipe.wandb_name or wandb.setup().settings.run_name or folder.name,
            project=recipe.wandb_project or wandb.setup().settings.project or "anytune",
            entity=recipe.wandb_entity,
            dir=str(folder),
            config=_public_settings(recipe),
            resume=None if is_offline else "allow",
            # A run of the caller's own stays as it is.
            reinit="create_new",
            settings=settings,
        )
        # wandb cannot forget steps, so those that are run again are not sent again. Offline, no server knows them.
        self._mark = _next_step_file(folder, run_id) if is_offline else None
        self._next_step = self._run.step
        if self._mark is not None:
            with suppress(FileNotFoundError, ValueError):
                self._next_step = int(self._mark.read_bytes())

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        if step >= self._next_step:
            self._run.log(dict(figures), step=step, commit=True)
            if self._mark is not None:
                self._mark.write_bytes(b"%d" % (step + 1))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


def _public_settings(recipe: Recipe) -> dict[str, Any]:
    settings = {key: getattr(recipe, key) for key in Recipe.model_fields if key not in _PRIVATE_KEYS}
    for key in _PATH_KEYS:
        name = settings[key] or ""
        is_hub_id = key == "model" and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.path.lexists(name)
        if name and not is_hub_id:
            # A template may also be given as its text, which may hold a system prompt.
            settings[key] = "a template of the recipe's own" if "{" in name else PureWindowsPath(name).name
    return settings


_LOGGERS: dict[str, Callable[[Recipe, Path, str, int], _Logger]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def _wandb_mode(wandb: Any) -> str:
    mode = wandb.setup().settings.mode
    return "offline" if mode == "dryrun" else mode


def check_loggers(recipe: Recipe) -> None:
    for name in recipe.log_to or ():
        try:
            package = importlib.import_module(name)
        except ImportError as error:
            raise InputError(
                f"log_to {name} needs a package that cannot be imported ({first_line(error)}). "
                f'Install it with: pip install "anytune[{name}]"'
            ) from error
        if name == "wandb":
            _check_login(package)


def _check_login(wandb: Any) -> None:
    try:
        mode = _wandb_mode(wandb)
        is_ready = mode in ("offline", "disabled") or wandb.run is not None or wandb.login(prompt=False, verify=False)
    except Exception as error:  # Its settings and its service raise errors of many packages.
        raise InputError(f"log_to wandb cannot start: {first_line(error)}. Check its settings.") from error
    if not is_ready:
        raise InputError("log_to wandb has no login. Run 'wandb login', or set WANDB_MODE=offline.")
    if mode == "disabled":
        notify("log_to has wandb, but wandb's mode is 'disabled', so it will record nothing.")


class Loggers:
    """One that fails is told of once, and left out from then on."""

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        self._open: dict[str, _Logger] = {}
        for name in recipe.log_to or ():
            with self._surviving(name, "could not start"):
                self._open[name] = _LOGGERS[name](recipe, folder, run_id, done_steps)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """A line of metrics.jsonl, or any part of one that has its step."""
        figures = {tag: metrics[key] for key, tag in _TAGS.items() if metrics.get(key) is not None}
        if metrics.get("seconds") and "tokens" in metrics:
            figures["system/tokens_per_second"] = metrics["tokens"] / metrics["seconds"]
        for name, logger in list(self._open.items()):
            with self._surviving(name, f"failed at step {metrics['step']}"):
                logger.log(metrics["step"], figures)

    def close(self, failed: bool) -> None:
        for name in list(self._open):
            with self._surviving(name, "could not finish"):
                self._open.pop(name).close(failed)

    @contextmanager
    def _surviving(self, name: str, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Nothing that a logger raises is worth the run.
            notify(f"{name} {what} ({first_line(error)}). The run goes on without it; metrics.jsonl has every step.")
            if name in self._open:
                with suppress(Exception):
                    self._open.pop(name).close(failed=True)


@contextmanager
def open_loggers(recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> Iterator[Loggers]:
    loggers, failed = Loggers(recipe, folder, run_id, done_steps), True
    try:
        yield loggers
        failed = False
    finally:
        loggers.close(failed)


def _event_files(folder: Path, run_id: str) -> list[Path]:
    return sorted(folder.glob(f"tensorboard/events.out.tfevents.*.{run_id}"))


def _next_step_file(folder: Path, run_id: str) -> Path:
    return folder / "wandb" / f"next-step-{run_id}"


def logger_files(folder: Path, run_id: str) -> list[Path]:
    """The files and links that the loggers wrote for this run, without their folders."""
    if not (run_id.isascii() and run_id.isalnum()):
        return []
    runs = [run for run in folder.glob(f"wandb/*run-*-{run_id}") if not run.is_symlink()]
    links = [folder / "wandb" / name for name in _WANDB_LINKS]
    own_links = [link for link in links if any(link.resolve().is_relative_to(run.resolve()) for run in runs)]
    found = [*own_links, *(file for run in runs for file in run.rglob("*")), _next_step_file(folder, run_id)]
    return [*_event_files(folder, run_id), *(file for file in found if file.is_symlink() or file.is_file())]
