"""Writes a file so that a reader, or a crash, finds either the old one or the whole new one."""

import json
import os
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode("ascii"))
