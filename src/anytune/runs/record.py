"""Reads what a run or an adapter folder says about itself."""

import json
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.runs.adapter_files import CONFIG_FILE, StoredAdapter, read_adapter

FORMAT_VERSION = 1
RECORD_FILE = "run.json"
GENERATION_FILE = "generation_config.json"


def read_record(path: Path) -> dict[str, Any] | None:
    """The run.json of a folder; None if it has no readable one."""
    try:
        record = json.loads((path / RECORD_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("format_version"), int) else None


def find_adapter(folder: Path) -> StoredAdapter | None:
    """The adapter of a run or an adapter folder; None for anything else, such as a model."""
    record = read_record(folder)
    if record and record["format_version"] > FORMAT_VERSION:
        raise InputError(f"Run '{folder}' has format {record['format_version']}, from a newer anytune. Upgrade.")
    return read_adapter(folder) if record or (folder / CONFIG_FILE).is_file() else None
