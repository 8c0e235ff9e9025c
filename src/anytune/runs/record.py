"""Reads what a run says about itself. It needs no torch."""

import json
import os
from pathlib import Path
from typing import Any

from anytune.errors import InputError, first_line
from anytune.runs.gitignore import has_runs_gitignore

FORMAT_VERSION = 2
RECORD_FILE = "run.json"
RECIPE_FILE = "recipe.yaml"
METRICS_FILE = "metrics.jsonl"
REPORT_FILE = "report.html"
GENERATION_FILE = "generation_config.json"
EXPORT_FILE = "export.json"
# The system prompt of a run or an export.
SYSTEM_FILE = "system.txt"
# The other keys with which a run is asked.
ASKING_FILE = "asking.json"
CHECKPOINTS_FOLDER = "checkpoints"
START_FOLDER = "saved_init_adapter"
# The config is written last and removed first, so that a folder which has it has a whole adapter.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# A full fine-tune has these in their place.
MODEL_FILES = ("config.json", "model.safetensors")


def read_record(folder: Path) -> dict[str, Any] | None:
    """The run.json of a folder; None if it has no readable one."""
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("format_version"), int) else None


def result_files_of(record: dict[str, Any] | None) -> tuple[str, str]:
    return MODEL_FILES if record and record.get("result") == "model" else ADAPTER_FILES


def result_files_in(folder: Path) -> tuple[str, str]:
    """Of a run or a checkpoint. A model that lies beside an adapter is the user's."""
    has_adapter, has_model = (any((folder / x).exists() for x in files) for files in (ADAPTER_FILES, MODEL_FILES))
    return MODEL_FILES if has_model and not has_adapter else ADAPTER_FILES


def home_of(adapter: Path) -> Path:
    """The folder with an adapter's tokenizer and recipe. A checkpoint has its run's."""
    above = adapter.resolve().parent
    return above.parent if above.name == CHECKPOINTS_FOLDER and read_record(above.parent) else adapter


def is_our_result(folder: Path) -> bool:
    """Whether the folder is a run, an uploaded run or an export, whose tokenizer and system prompt are as trained."""
    is_export = os.path.isfile(folder / EXPORT_FILE)  # noqa: PTH113 (it never raises)
    return is_export or read_record(folder) is not None or has_runs_gitignore(folder)


def read_system(folder: Path) -> str | None:
    """The system prompt of a run, a checkpoint, an export or an adapter; None if it has none, and for other folders."""
    file, record = (home := home_of(folder)) / SYSTEM_FILE, read_record(home)
    is_users = record is not None and SYSTEM_FILE not in str(record.get("files"))
    if record is not None and record["format_version"] == 1 and is_users:
        # That module reads recipes and data, and imports this one.
        from anytune.runs.earlier_system import system_of_format_1

        return system_of_format_1(home, record)
    if is_users or not (os.path.isfile(file) and (is_our_result(home) or (home / ADAPTER_FILES[0]).is_file())):  # noqa: PTH113
        return None
    try:
        text = file.read_bytes().decode("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"'{file}' cannot be read as UTF-8 text: {first_line(error)}.") from error
    # It was written with a bare line feed at its end, so an editor or git has changed them all.
    return (text.replace("\r\n", "\n") if text.endswith("\r\n") else text).removesuffix("\n")


def has_lost_its_system(folder: Path) -> bool:
    """For a folder of which `read_system` gives none: whether it is a format-1 run whose chats did share one."""
    record = read_record(home_of(folder)) or {}
    return record.get("format_version") == 1 and bool((record.get("audit") or {}).get("has_one_system"))


def check_format(folder: Path, record: dict[str, Any]) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"Run '{folder}' has format {record['format_version']}, from a newer anytune. Upgrade.")


def parse_step(line: bytes) -> dict[str, Any] | None:
    """None for a line that is no step's, such as one that a crash has torn."""
    try:
        metrics = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return metrics if isinstance(metrics, dict) and type(metrics.get("step")) is int else None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    try:
        with (folder / METRICS_FILE).open("rb") as file:
            return [metrics for line in file if (metrics := parse_step(line))]
    except FileNotFoundError:
        return []
