"""Whether an adapter, and the base beside it, are still what its run made and trained on."""

from pathlib import Path

from anytune.errors import InputError
from anytune.models.checkpoint import fingerprint
from anytune.models.source import ModelSource
from anytune.notices import notify
from anytune.runs.checkpoints import CHECKSUMS_FILE, OPTIMIZER_FILE, checksums_in
from anytune.runs.record import home_of, read_record, result_files_in


def check_weights(folder: Path) -> None:
    """A damaged file may still parse. The config is not checked, since users edit it when a base moves."""
    is_checkpoint, recorded = (folder / CHECKSUMS_FILE).is_file(), (read_record(folder) or {}).get("checksums")
    known = (folder / CHECKSUMS_FILE).read_text("ascii", "replace") if is_checkpoint else str(recorded or "")
    weights = result_files_in(folder)[1]
    if weights not in known or checksums_in(folder, [weights]).decode("ascii").strip() in known:
        return
    if is_checkpoint:
        raise InputError(f"Checkpoint '{folder}' is damaged: {weights} does not match its checksum. Use another.")
    notify(f"'{folder / weights}' is not as the run wrote it. If it is damaged, 'anytune train --resume' mends it.")


def is_stray_checkpoint(folder: Path) -> bool:
    """Its tokenizer, template and recipe are in the run that it was taken from."""
    return (folder / OPTIMIZER_FILE).is_file() and (folder / CHECKSUMS_FILE).is_file() and home_of(folder) == folder


def tell_if_base_is_other(adapter: Path, source: ModelSource) -> bool | None:
    """Returns whether it is; None if the adapter's folder does not say."""
    try:
        identity = (read_record(home_of(adapter)) or {})["identity"]
        is_same_commit = source.commit is not None and source.commit == identity["commit"]
        is_other = not is_same_commit and identity["fingerprints"]["model"] != fingerprint(source)
    except (KeyError, TypeError):
        return None
    if is_other:
        notify(f"'{source.name}' has other weights, or another config, than '{adapter}' was trained on.")
    return is_other
