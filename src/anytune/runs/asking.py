"""The files that say how a run is asked. They hold no rows and no paths, so an upload sends them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from anytune.data.chat.named import ALPACA_PREAMBLES
from anytune.data.shapes.interpreter import MAPPED
from anytune.models.loading.folders import json_values
from anytune.recipe.kinds import PUBLIC
from anytune.runs.record import ASKING_FILE, EXPORT_FILE, SYSTEM_FILE, is_our_result


def alpaca_share(record: Mapping[str, Any]) -> float:
    """The share of a run's rows that had an instruction, and so would get Alpaca's preamble."""
    shapes = record.get("data", {}).get("shapes", {})
    named = record.get("identity", {}).get("settings", {}).get("columns") or {}
    # Named columns may also leave the instruction to be detected.
    example = str(record.get("audit", {}).get("example"))
    has_instruction = {"instruction", "input"} & {*named} or any(text in example for text in ALPACA_PREAMBLES)
    return (shapes.get("Alpaca", 0) + shapes.get(MAPPED, 0) * bool(has_instruction)) / max(sum(shapes.values()), 1)


def public_keys(values: Mapping[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a recipe's `values` that asking needs. A question gets the preamble if most of the run's rows did."""
    is_worded = values.get("alpaca_preamble") and (not record or alpaca_share(record) > 0.5)
    return {key: x for key, x in {**values, "alpaca_preamble": is_worded}.items() if key in PUBLIC and x}


def asking_files(system: str | None, keys: Mapping[str, Any]) -> dict[str, bytes]:
    files = {} if system is None else {SYSTEM_FILE: system.encode("utf-8") + b"\n"}
    return files | ({ASKING_FILE: json.dumps(keys).encode("ascii") + b"\n"} if keys else {})


def read_public_keys(folder: Path) -> dict[str, Any]:
    """Those of an export or an uploaded run; empty for any other folder."""
    found = json_values(folder / ASKING_FILE) | json_values(folder / EXPORT_FILE) if is_our_result(folder) else {}
    return public_keys(found, {})
