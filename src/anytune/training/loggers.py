"""Sends each step's metrics to TensorBoard, Weights & Biases and MLflow. None is given a row or a local path."""

import importlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from anytune.errors import InputError, first_line
from anytune.notices import notify
from anytune.recipe import CODE_KEYS
from anytune.recipe.functions import names_in
from anytune.recipe.schema import Recipe
from anytune.runs.claim import writable_out

# Recipe keys that may hold rows, or text that goes into each row.
_PRIVATE_KEYS = {"data", "eval_data", "system", "columns", "template_args", "out", "save_rollouts"}
# Recipe keys that may hold a local path, of which only the last name is sent.
_PATH_KEYS = {"model", "init_adapter", "chat_template", "teacher"}
# Whatever wandb has not uploaded by then waits for 'wandb sync'.
_MOST_SECONDS_TO_UPLOAD = 120.0
MLFLOW_FILE = "mlflow.db"
_WANDB_LINKS = ("latest-run", "debug.log", "debug-internal.log")


class _TensorBoard:
    """Writes an event file with TensorBoard's own record writer.

    TensorBoard's `EventFileWriter` names its file by the clock and the host, which can put a resumed run's file
    before the one that it corrects. It also writes in a thread, whose failure prints a traceback.
    """

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        records = importlib.import_module("tensorboard.summary.writer.record_writer")
        (folder / "tensorboard").mkdir(parents=True, exist_ok=True)
        # Files are read in the order of their names, and the clocks of two machines may disagree.
        name = f"events.out.tfevents.{len(_event_files(folder, run_id)) + 1:06}.{run_id}"
        self._writer = records.RecordWriter((folder / "tensorboard" / name).open("wb"))
        self._write(file_version="brain.Event:2")
        # This event makes readers forget what earlier files say from its step on. Step 0 is the first evaluation.
        self._write(step=done_steps + 1 if done_steps else 0, session_log={"status": "START"})

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]})

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        wandb = importlib.import_module("wandb")
        is_offline = _wandb_mode(wandb) == "offline"
        # Keep wandb from uploading the console, command line, code and package list, which may hold data or paths.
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
            # A wandb run that the caller has started stays as it is.
            reinit="create_new",
            settings=settings,
        )
        # wandb cannot forget steps, so steps that a resume repeats are not sent again. Offline, a file tracks them.
        self._step_file = _next_step_file(folder, run_id) if is_offline else None
        self._next_step = self._run.step
        if self._step_file is not None:
            with suppress(FileNotFoundError, ValueError):
                self._next_step = int(self._step_file.read_bytes())

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if step >= self._next_step:
            self._run.log(dict(scalars), step=step, commit=True)
            if self._step_file is not None:
                self._step_file.write_bytes(b"%d" % (step + 1))

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class _MLflow:
    """Logs to MLflow's tracking URI if one has been set, and else to a database in the run's folder."""

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        mlflow, self._entities = importlib.import_module("mlflow"), importlib.import_module("mlflow.entities")
        # A client of our own leaves a run that the caller has started as it is, and sends no user name or source.
        self._client = mlflow.MlflowClient(
            None if mlflow.is_tracking_uri_set() else f"sqlite:///{folder / MLFLOW_FILE}"
        )
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "anytune")
        found = self._client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self._client.create_experiment(name)
        runs = self._client.search_runs([experiment], f"tags.anytune_id = '{run_id}'")
        run = (
            runs[0] if runs else self._client.create_run(experiment, tags={"anytune_id": run_id}, run_name=folder.name)
        )
        self._id = run.info.run_id
        if runs:
            self._client.update_run(self._id, status="RUNNING")
        else:
            settings = [self._entities.Param(key, str(x)) for key, x in _public_settings(recipe).items()]
            self._client.log_batch(self._id, params=settings)
        # MLflow cannot forget steps, so steps that a resume repeats are not sent again.
        sent = self._client.get_metric_history(self._id, "train/lr")
        self._next_step = max((metric.step + 1 for metric in sent), default=0)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        if step >= self._next_step:
            now = int(1000 * time.time())
            metrics = [
                self._entities.Metric(re.sub(r"[^\w./ -]", "_", tag), x, now, step) for tag, x in scalars.items()
            ]
            self._client.log_batch(self._id, metrics=metrics)

    def close(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


def _public_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe's values, without rows, prompts or local paths."""
    settings = {key: getattr(recipe, key) for key in Recipe.model_fields if key not in _PRIVATE_KEYS}
    settings |= {key: names_in(entries) for key in CODE_KEYS if (entries := settings[key])}
    for key in _PATH_KEYS:
        name = settings[key] or ""
        is_hub_id = (
            key in ("model", "teacher") and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not os.path.lexists(name)
        )
        if name and not is_hub_id:
            # A template may also be given as its text, which may hold a system prompt.
            settings[key] = "a template of the recipe's own" if "{" in name else PureWindowsPath(name).name
    return settings


_Logger = _TensorBoard | _Wandb | _MLflow
_LOGGERS: dict[str, type[_Logger]] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "mlflow": _MLflow}


def _wandb_mode(wandb: Any) -> str:
    mode = wandb.setup().settings.mode
    return "offline" if mode == "dryrun" else mode


def check_loggers(recipe: Recipe) -> None:
    """Raise `InputError`, before any weights load, if a logger is not installed or has no login."""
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
        if name == "mlflow" and not package.is_tracking_uri_set() and re.search("[?%]", str(writable_out(recipe))):
            raise InputError("MLflow opens no database whose path has ? or %. Set MLFLOW_TRACKING_URI, or change out.")


def _check_login(wandb: Any) -> None:
    try:
        mode = _wandb_mode(wandb)
        is_ready = mode in ("offline", "disabled") or wandb.run is not None or wandb.login(prompt=False, verify=False)
    except Exception as error:  # wandb's settings and its service raise errors of many packages.
        raise InputError(f"log_to wandb cannot start: {first_line(error)}. Check its settings.") from error
    if not is_ready:
        raise InputError("log_to wandb has no login. Run 'wandb login', or set WANDB_MODE=offline.")
    if mode == "disabled":
        notify("log_to has wandb, but wandb's mode is 'disabled', so it will record nothing.")


def _by_tag(metrics: Mapping[str, Any]) -> dict[str, float]:
    """The numbers in a line of metrics, an objective's own included, under tags such as train/loss and eval/loss."""
    tagged = {}
    for key, value in metrics.items():
        if key not in ("step", "seconds") and isinstance(value, (int, float)):
            section = "eval" if key.startswith("eval_") else "system" if key == "peak_bytes" else "train"
            tagged[f"{section}/{key.removeprefix('eval_')}"] = value
    if metrics.get("seconds") and "tokens" in metrics:
        tagged["system/tokens_per_second"] = metrics["tokens"] / metrics["seconds"]
    return tagged


class Loggers:
    """The loggers of a run. A logger that fails gets one note, and is left out from then on."""

    def __init__(self, recipe: Recipe, folder: Path, run_id: str, done_steps: int) -> None:
        self._open: dict[str, _Logger] = {}
        for name in recipe.log_to or ():
            with self._surviving(name, "could not start"):
                self._open[name] = _LOGGERS[name](recipe, folder, run_id, done_steps)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Send a line of metrics.jsonl, or any part of one that has its step."""
        scalars = _by_tag(metrics)
        for name, logger in list(self._open.items()):
            with self._surviving(name, f"failed at step {metrics['step']}"):
                logger.log(metrics["step"], scalars)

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
    """The loggers that `log_to` names, for a run that continues after `done_steps`."""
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
