"""Whether an adapter, and the base beside it, are still what its run made and trained on."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.models.loading.checkpoint import computation_fingerprint, fingerprint
from anytune.models.loading.folders import json_values
from anytune.models.loading.source import ModelSource
from anytune.notices import notify
from anytune.runs.checkpoints import CHECKSUMS_FILE, OPTIMIZER_FILE, STATE_FILE, checksums_in
from anytune.runs.record import RECORD_FILE, home_of, read_record, result_files_in


def check_weights(folder: Path) -> None:
    """A damaged file may still parse. The config is not checked, since users edit it when a base moves."""
    is_checkpoint, recorded = (folder / CHECKSUMS_FILE).is_file(), (read_record(folder) or {}).get("checksums")
    known = (folder / CHECKSUMS_FILE).read_text("ascii", "replace") if is_checkpoint else str(recorded or "")
    weights = result_files_in(folder)[1]
    if weights not in known or checksums_in(folder, [weights]).decode("ascii").strip() in known:
        return
    if is_checkpoint:
        raise InputError(f"Checkpoint '{folder}' is damaged: {weights} does not match its checksum. Use another.")
    raise InputError(
        f"'{folder / weights}' is not as the run wrote it. If it is damaged, 'anytune train --resume' mends it. "
        f'If you changed it on purpose, remove "checksums" from {RECORD_FILE}.'
    )


def is_stray_checkpoint(folder: Path) -> bool:
    """Its tokenizer, template and recipe are in the run that it was taken from."""
    return (folder / OPTIMIZER_FILE).is_file() and (folder / CHECKSUMS_FILE).is_file() and home_of(folder) == folder


def record_of(folder: Path) -> dict[str, Any]:
    """The run.json of a run or of a checkpoint's run, of which a stray checkpoint has a copy. Empty for all else."""
    if is_stray_checkpoint(folder):
        return json_values(folder / STATE_FILE).get("record") or {}
    return read_record(home_of(folder)) or {}


def stray_settings(folder: Path, given: Collection[str]) -> dict[str, Any]:
    """The recipe's values for a checkpoint that is not in its run; empty for any other folder.

    Refuses if only the run knows the template or the system prompt, unless that key is among those `given`.
    """
    if not is_stray_checkpoint(folder):
        return {}
    record = record_of(folder)
    identity = record.get("identity") or {}
    settings = identity.get("settings") or {}
    if (system := (record.get("template") or {}).get("system")) is not None:
        settings = settings | {"system": system}
    is_lost = {
        "chat_template": not settings or identity.get("init_adapter"),
        "system": not settings or (record.get("audit") or {}).get("has_one_system"),
    }
    if lost := [key for key in is_lost if is_lost[key] and settings.get(key) is None and key not in given]:
        what = " and the ".join("system prompt" if key == "system" else "chat template" for key in lost)
        raise InputError(
            f"Checkpoint '{folder}' is not in its run, which alone knows the {what} that it was "
            "trained with. Put it back in that run's checkpoints folder, or pass "
            f"{' and '.join('--' + key.replace('_', '-') for key in lost)}."
        )
    return settings


def check_base_is_same(adapter: Path, source: ModelSource, is_chosen: bool, way_on: str) -> bool | None:
    """Returns whether the base differs from the one that the adapter's run trained on; None if that is not known.

    Such a base is refused, with the `way_on`, unless it `is_chosen` by the user. A run of format 1 cannot tell an
    edit that changes nothing from another base, so it only gets a note.
    """
    try:
        record = record_of(adapter)
        known, commit = record["identity"]["fingerprints"], record["identity"]["commit"]
        key, of = ("computation", computation_fingerprint) if "computation" in known else ("model", fingerprint)
        is_other = (source.commit is None or source.commit != commit) and known[key] != of(source)
    except (KeyError, TypeError):
        return None
    if is_other and not is_chosen and key == "model" and record.get("format_version") == 1:
        notify(
            f"the config or the weights of '{source.name}' have changed since '{adapter}' was trained, and a run that "
            f"old cannot tell which. If it was more than a setting such as use_cache: {way_on}."
        )
        return None
    if is_other and not is_chosen:
        raise InputError(
            f"The base of '{adapter}' has changed since training: '{source.name}' has other weights, or another "
            f"config. {way_on}."
        )
    if is_other:
        notify(f"'{source.name}' has other weights, or another config, than '{adapter}' was trained on.")
    return is_other
