"""Keeps a frozen tower's features on disk, within a bound on their size.

Each file is one image's features as safetensors, and then a checksum. Its name is a hash of all that they depend on.
"""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import xxhash
from torch import Tensor

from anytune.hardware.host import cache_folder
from anytune.notices import in_units, notify_once

_CHECKSUM_BYTES = 8
# Other processes may be writing too, so the folder is measured again each time that this share of the bound is written.
_SHARE_UNMEASURED = 1 / 32


class FeatureCache:
    """When it is full, it gives up files that this run has not used, oldest first, and then takes no more.

    Each epoch reads every image once, so giving up the run's own oldest file would lose each just before its next use.
    """

    def __init__(self, max_bytes: int) -> None:
        self._folder, self._max_bytes, self._started = cache_folder() / "features", max_bytes, time.time()
        # What may be written before the folder is measured again. None once nothing more will be.
        self._allowance: float | None = 0

    def get(self, key: str) -> Tensor | None:
        try:
            content = (path := self._folder / key).read_bytes()
        except OSError:
            return None
        self._mark_as_used(path)
        tensors, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        return safetensors.torch.load(tensors)["features"] if xxhash.xxh3_64_digest(tensors) == checksum else None

    def put(self, key: str, features: Tensor) -> None:
        # Features that have overflowed will be computed again in fp32.
        if self._allowance is None or not (features := features.cpu().contiguous()).isfinite().all():
            return
        tensors = safetensors.torch.save({"features": features})
        size = len(tensors) + _CHECKSUM_BYTES
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._allowance < size:
                self._allowance = self._make_room(max(size, self._max_bytes * _SHARE_UNMEASURED))
            if self._allowance < size:
                self._give_up(f"it holds the {in_units(self._max_bytes)} that --feature-cache allows")
                return
            self._allowance -= size
            self._write(self._folder / key, tensors + xxhash.xxh3_64_digest(tensors))
        except OSError as error:
            self._give_up(f"'{self._folder}' cannot be written ({error.strerror})")

    def _give_up(self, reason: str) -> None:
        self._allowance = None
        notify_once(f"the cache of image features takes no more, since {reason}. Only the speed changes.")

    def _write(self, path: Path, content: bytes) -> None:
        # mkstemp makes the file readable by its owner alone, which matters since features tell what an image shows.
        descriptor, unfinished = tempfile.mkstemp(dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            self._mark_as_used(Path(unfinished).replace(path))
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def _mark_as_used(self, path: Path) -> None:
        # A file system's own clock may lag the one that `_started` was read from.
        with suppress(OSError):
            os.utime(path, (now := time.time(), now))

    def _make_room(self, wanted: float) -> float:
        """Removes files until `wanted` bytes are free. Returns how many of those are."""
        found = []
        for path in self._folder.iterdir():
            with suppress(OSError):
                found.append(((status := path.stat()).st_mtime, status.st_size, path))
        free = self._max_bytes - sum(size for _, size, _ in found)
        for used, size, path in sorted(found):
            if free >= wanted or used >= self._started:
                break
            path.unlink(missing_ok=True)
            free += size
        return min(free, wanted)
