"""A run's checkpoints: folders that get their name only once they are complete, and that carry their checksums."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from anytune.notices import notify
from anytune.runs import atomic
from anytune.runs.record import ADAPTER_FILES, CHECKPOINTS_FOLDER, result_files_in

STATE_FILE = "state.json"
OPTIMIZER_FILE = "optimizer.safetensors"
BEST_FILE = "best.safetensors"
REFERENCE_FILE = "reference.safetensors"
CHECKSUMS_FILE = "SHA256SUMS"

_TRAIN_STATE_FILES = (OPTIMIZER_FILE, BEST_FILE, REFERENCE_FILE, STATE_FILE)
_NAME = re.compile(r"step-([0-9]{6,})(\.partial|\.(?:damaged|diverged|old)(?:-[0-9]+)?)?")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    # The last step that the checkpoint's weights include.
    step: int

    def damage(self) -> str:
        """Describes the checkpoint's damage, or returns "". A read that fails raises OSError, and is no damage."""
        if not (self.path / CHECKSUMS_FILE).is_file():
            return f"it lacks {CHECKSUMS_FILE}"
        stored, actual = (self.path / CHECKSUMS_FILE).read_bytes().splitlines(), checksums_in(self.path).splitlines()
        if wrong := [line for line in actual if line not in stored]:
            return f"{wrong[0].split()[1].decode()} does not match its checksum"
        return "" if stored == actual and (self.path / STATE_FILE).is_file() else "a file is missing"

    def state(self) -> dict[str, Any]:
        return json.loads((self.path / STATE_FILE).read_bytes())

    def remove(self) -> None:
        if self.path.is_symlink():
            # The link's target is the user's copy.
            self.path.unlink()
            return
        for name in (CHECKSUMS_FILE, *_own_files(self.path)):
            (self.path / name).unlink(missing_ok=True)
        atomic.remove_empty([self.path])

    def set_aside(self, why: Literal["damaged", "diverged", "old"]) -> Path:
        """Renames the checkpoint so that the run ignores it and the user can still inspect it. Returns the new path."""
        aside = atomic.unused_path(self.path.with_name(f"{self.path.name}.{why}"), first_number=1)
        atomic.rename(self.path, aside)
        return aside


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / CHECKPOINTS_FOLDER

    def newest_first(self) -> list[Checkpoint]:
        # A folder with only the user's files is what a removed checkpoint leaves.
        named = [checkpoint for checkpoint, suffix in self._entries() if not suffix]
        found = [x for x in named if any((x.path / name).exists() for name in (*ADAPTER_FILES, *_TRAIN_STATE_FILES))]
        return sorted(found, key=lambda checkpoint: -checkpoint.step)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yields a folder to fill. One rename then makes it a checkpoint, and a failure leaves nothing."""
        final = Checkpoint(self.folder / f"step-{step:06}", step)
        partial = atomic.partial_of(final.path)
        partial.mkdir(parents=True)
        try:
            yield partial
            atomic.write_bytes(partial / CHECKSUMS_FILE, checksums_in(partial))
            atomic.sync_folder(partial)
            if final.path.exists():
                notify(f"'{final.path}' held files that are not this run's, and is now {final.set_aside('old').name}.")
            atomic.rename(partial, final.path)
            atomic.sync_folder(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, keep: int) -> None:
        for checkpoint in self.newest_first()[keep:]:
            checkpoint.remove()

    def remove_unfinished(self) -> None:
        for checkpoint, suffix in self._entries():
            if suffix == atomic.PARTIAL_SUFFIX:
                shutil.rmtree(checkpoint.path)
            elif not suffix:
                # A kill at the end of a removal leaves an empty folder.
                atomic.remove_empty([checkpoint.path])

    def remove_all(self) -> None:
        self.remove_unfinished()
        for checkpoint, _ in self._entries():
            checkpoint.remove()
        atomic.remove_empty([self.folder])

    def _entries(self) -> list[tuple[Checkpoint, str]]:
        """Each folder that is named like a checkpoint, with its suffix, such as ".partial" or ".damaged"."""
        paths = sorted(self.folder.iterdir()) if self.folder.is_dir() else []
        named = [(path, _NAME.fullmatch(path.name)) for path in paths if path.is_dir()]
        return [(Checkpoint(path, int(match[1])), match[2] or "") for path, match in named if match]


def _own_files(folder: Path) -> tuple[str, ...]:
    """The files that a checkpoint may have, in the order of SHA256SUMS. Any others in its folder are the user's."""
    return *result_files_in(folder), *_TRAIN_STATE_FILES


def checksums_in(folder: Path, names: Iterable[str] = ()) -> bytes:
    """What `sha256sum` prints for the files in `names`, or by default for those of a result or a checkpoint."""
    lines = []
    for name in names or _own_files(folder):
        with suppress(FileNotFoundError), (folder / name).open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n")
    return "".join(lines).encode("ascii")
