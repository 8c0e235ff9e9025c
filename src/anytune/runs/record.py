"""The names of a run folder's files, and those that describe the run: run.json, metrics.jsonl and .gitignore."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.notices import notify
from anytune.runs import atomic

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
GENERATION_FILE = "generation_config.json"
EXPORT_FILE = "export.json"
# The system prompt of a run or an export.
SYSTEM_FILE = "system.txt"
# The other recipe keys that shape a prompt, such as `alpaca_preamble`.
PROMPT_KEYS_FILE = "asking.json"
# A classifier's labels, and the temperature of its confidence.
CLASSES_FILE = "classes.json"
CHECKPOINTS_FOLDER = "checkpoints"
INIT_ADAPTER_FOLDER = "saved_init_adapter"
# The config is written last and removed first, so a folder with the config has a complete adapter.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# A full fine-tune's result, in place of an adapter.
MODEL_FILES = ("config.json", "model.safetensors")

GITIGNORE_FILE = ".gitignore"
_GITIGNORE_HEADING = b"# anytune: these hold training rows, or paths of the machine that trained."
_PRIVATE_FILES = b"""
recipe.yaml
run.json
report.html
trained_rows.bin
saved_data.jsonl
saved_eval_data.jsonl
saved_init_adapter/
checkpoints/
earlier-adapter-*/
earlier-model-*/
tensorboard/
wandb/
mlflow.db
.anytune.lock
*.partial
"""


def read_record(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None if it has no readable one."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("format_version"), int) else None


def result_files_of(record: dict[str, Any] | None) -> tuple[str, str]:
    """The names of the config and the weights that a run with this record writes."""
    return MODEL_FILES if record and record.get("result") == "model" else ADAPTER_FILES


def result_files_in(folder: Path) -> tuple[str, str]:
    """The names of the config and the weights in a run or a checkpoint. A model beside an adapter is the user's."""
    has_adapter, has_model = (any((folder / x).exists() for x in files) for files in (ADAPTER_FILES, MODEL_FILES))
    return MODEL_FILES if has_model and not has_adapter else ADAPTER_FILES


def run_folder_of(adapter: Path) -> Path:
    """The folder with an adapter's tokenizer and recipe: the run's for a checkpoint, and otherwise its own."""
    above = adapter.resolve().parent
    return above.parent if above.name == CHECKPOINTS_FOLDER and read_record(above.parent) else adapter


def is_anytune_output(folder: Path) -> bool:
    """Whether the folder is a run, an uploaded run or an export, whose tokenizer and system prompt are as trained."""
    is_export = os.path.isfile(folder / EXPORT_FILE)  # noqa: PTH113 (Path.is_file can raise)
    return is_export or read_record(folder) is not None or _has_runs_gitignore(folder)


def check_format(folder: Path, record: dict[str, Any]) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"Run '{folder}' has format {record['format_version']}, from a newer anytune. Upgrade.")


def parse_step(line: bytes) -> dict[str, Any] | None:
    """The metrics in a line of metrics.jsonl. None for any other line, such as one that a crash cut short."""
    try:
        metrics = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return metrics if isinstance(metrics, dict) and type(metrics.get("step")) is int else None


def ignore_private_files(folder: Path) -> None:
    """Writes the .gitignore that keeps training rows and local paths out of what git and `hf upload` send.

    A .gitignore that the user wrote or edited keeps its lines.
    """
    if not _has_runs_gitignore(folder):
        own = file.read_bytes() + b"\n" if (file := folder / GITIGNORE_FILE).exists() else b""
        atomic.write_bytes(file, own + _GITIGNORE_HEADING + _PRIVATE_FILES)


def ignore_file(folder: Path, file: Path) -> None:
    """Adds a file of the user's choice to the run's .gitignore, if it lies in the run's folder."""
    if file.is_relative_to(folder):
        line = os.fsencode("/" + re.sub(r"[][*?\\]", r"\\\g<0>", file.relative_to(folder).as_posix()))
        if line not in (own := (folder / GITIGNORE_FILE).read_bytes()).splitlines():
            atomic.write_bytes(folder / GITIGNORE_FILE, own + line + b"\n")


def _has_runs_gitignore(folder: Path) -> bool:
    """Whether `ignore_private_files` wrote here. That identifies an uploaded run, which has no run.json."""
    try:
        return _GITIGNORE_HEADING in (folder / GITIGNORE_FILE).read_bytes()
    except (OSError, ValueError):
        return False


class MetricsLog:
    """Appends lines of steps to a file, such as metrics.jsonl, each once through kills, resumes and a full disk."""

    def __init__(self, path: Path, steps: int) -> None:
        """Keeps the lines of the first `steps` steps, and drops later ones, which are about to be trained again."""
        self._path, self._waiting, self._size = path, b"", 0
        self.lines_kept = read = 0
        with path.open("a+b") as file:
            file.seek(0)
            for line in file:
                read += len(line)
                if line.endswith(b"\n") and (metrics := parse_step(line)):
                    if metrics["step"] > steps:
                        break
                    self.lines_kept, self._size = self.lines_kept + 1, read
            file.truncate(self._size)

    def append(self, *lines: Mapping[str, Any]) -> None:
        """Writes a step's lines. If the write fails, they are kept and tried again by the next call."""
        is_behind = bool(self._waiting)
        self._waiting += "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode("ascii")
        try:
            self._write()
        except OSError as error:
            if not is_behind:
                notify(f"{self._path.name} cannot be written: {error.strerror}. Its lines are kept until it can be.")

    def sync(self) -> None:
        """Flushes every line to the disk, or raises OSError."""
        self._write(to_disk=True)

    def _write(self, to_disk: bool = False) -> None:
        with self._path.open("ab") as file:
            # A write that failed may have left part of a line.
            if file.tell() > self._size:
                file.truncate(self._size)
            file.write(self._waiting)
            file.flush()
            if to_disk:
                os.fsync(file.fileno())
            size = os.fstat(file.fileno()).st_size
        self._size, self._waiting = size, b""
