"""The folder that an export goes to. Files reach it only once they are verified, and either all of them do or none."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from anytune.errors import InputError, TrainingError
from anytune.notices import in_units, notify
from anytune.runs import atomic
from anytune.runs.record import EXPORT_FILE

_FORMAT_VERSION = 1
# Only files up to this size get a digest, by which --overwrite notices a user's edits.
_MOST_DIGESTED_BYTES = 1 << 20
# This lies inside `out`, which may be a disk of its own, so that moving a file never copies it.
_WORK_FOLDER = ".anytune-partial"
# Loaders start from these files, so they are removed first and moved in last.
_ENTRY_FILES = ("config.json", "adapter_config.json", "Modelfile")


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


class Destination:
    """The `--out` folder. Constructing a Destination checks the folder, and changes nothing."""

    def __init__(self, out: str, overwrite: bool) -> None:
        self._name, self.overwrite = out, overwrite
        try:
            self.path = Path(out).expanduser().resolve()
            self._nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
            if not self._nearest.is_dir():
                raise self._refusal(f"cannot be a folder, since '{self._nearest}' is a file")
            if not os.access(self._nearest, os.W_OK):
                raise self._refusal(f"cannot be written: no permission for '{self._nearest}'")
            self._earlier = self._earlier_files()
        except (OSError, ValueError, RuntimeError) as error:
            raise self._refusal(f"cannot be used: {getattr(error, 'strerror', None) or error}") from error
        self._work = self.path / _WORK_FOLDER
        self.staging = self._work / "new"

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"--out '{self._name}' {cause}. Choose another.")

    def _earlier_files(self) -> list[str]:
        """The files of the export that the folder already holds. Refuses a folder that may not be replaced."""
        if not self.path.is_dir() or all(entry.name == _WORK_FOLDER for entry in self.path.iterdir()):
            return []
        try:
            manifest = json.loads((self.path / EXPORT_FILE).read_bytes())
            listed = [self.path / name for name in manifest["files"] if manifest["format_version"]]
        except (OSError, ValueError, KeyError, TypeError):
            raise self._refusal("is in use, and holds no export for --overwrite to replace") from None
        if not self.overwrite:
            raise InputError(f"--out '{self._name}' already holds an export. Choose a new folder, or pass --overwrite.")
        inside = [file for file in listed if file.is_file() and file.parent.resolve().is_relative_to(self.path)]
        return sorted({(file.parent.resolve() / file.name).relative_to(self.path).as_posix() for file in inside})

    def check_not_replaced(self, what: str, source: Path) -> None:
        """Refuses to replace `source`, which the export is made from. `what` names it in the message."""
        replaced = [self.path, *(self.path / name for name in self._earlier)]
        if source.exists() and any(x.exists() and x.samefile(source) for x in replaced):
            raise self._refusal(f"would replace {what}, '{source}'")

    def check_space(self, needed: int) -> None:
        # What a killed export left is removed before this one writes.
        free = shutil.disk_usage(self._nearest).free + sum(x.lstat().st_size for x in self._work.rglob("*"))
        if free < needed:
            raise InputError(
                f"--out '{self._name}' has {in_units(free)} free, and the export needs {in_units(needed)}. "
                "Make room, or choose another disk."
            )

    @contextmanager
    def staged(self) -> Iterator[None]:
        """Locks the folder and makes an empty `staging` folder. On leaving, all that was not committed is removed."""
        try:
            with atomic.locked(self._work / "lock", "an export"):
                try:
                    # Another export may have ended since the first look.
                    self._earlier = self._earlier_files()
                    self._clear_work()
                    self.staging.mkdir()
                    yield
                finally:
                    self._clear_work()
        except atomic.LockHeldError as error:
            raise self._refusal("is being written by another export") from error
        except OSError as error:
            cause = "its disk is full" if error.errno == errno.ENOSPC else error
            raise TrainingError(f"The export to '{self._name}' stopped: {cause}. Nothing was kept.") from error
        finally:
            # A killed export may have made this folder. It is not empty while another export holds the lock.
            atomic.remove_empty([self._work])

    def _clear_work(self) -> None:
        for name in ("new", "old"):
            shutil.rmtree(self._work / name, ignore_errors=True)

    def commit(self, details: Mapping[str, Any]) -> list[str]:
        """Replaces any earlier export with the staged files, and returns their names."""
        names = files_in(self.staging)
        for name in names:
            if name not in self._earlier and os.path.lexists(self.path / name):
                raise InputError(f"'{self.path / name}' is in the way, and no export wrote it. Move it away.")
            with (self.staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        manifest, moved = self.path / EXPORT_FILE, []
        before = manifest.read_bytes() if manifest.exists() else None
        leaving = [name for name in _entries_last(self._earlier)[::-1] if name != EXPORT_FILE]
        edited = self._edited(before)
        moves = [(self.path / name, edited.get(name) or self._work / "old" / name) for name in leaving]
        details = {**details, "digests": _digests(self.staging, names)}
        moves += [(self.staging / name, self.path / name) for name in _entries_last(names)]
        try:
            # If the process is killed now, --overwrite can still clear up.
            atomic.write_json(manifest, {"format_version": _FORMAT_VERSION, "files": sorted({*names, *leaving})})
            for source, target in moves:
                target.parent.mkdir(parents=True, exist_ok=True)
                moved.append((source, target))
                atomic.rename(source, target)
            atomic.write_json(manifest, {"format_version": _FORMAT_VERSION, **details, "files": names})
        except BaseException:
            for source, target in reversed(moved):
                if not source.exists():
                    target.replace(source)
            if before is None:
                manifest.unlink(missing_ok=True)
            else:
                atomic.write_bytes(manifest, before)
            raise
        for name, kept in edited.items():
            notify(f"{name} had been edited, so it is kept as {kept.name}. The export has a new {name}.")
        return [*names, EXPORT_FILE]

    def _edited(self, manifest: bytes | None) -> dict[str, Path]:
        """The earlier export's files that the user has changed, each with an unused path to keep it under."""
        written, edited = json.loads(manifest or "{}").get("digests"), {}
        for name, digest in _digests(self.path, self._earlier).items():
            if isinstance(written, dict) and written.get(name, digest) != digest:
                edited[name] = atomic.unused_path(self.path / f"{name}.edited", first_number=2)
        return edited


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    small = [name for name in names if (folder / name).stat().st_size <= _MOST_DIGESTED_BYTES]
    return {name: xxhash.xxh3_64_hexdigest((folder / name).read_bytes()) for name in small}


def _entries_last(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: name in _ENTRY_FILES)
