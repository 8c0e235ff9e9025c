"""Examples in one memory-mapped file: their tokens, an index, and notes in JSON."""

import hashlib
import json
import mmap
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from anytune.data.examples import IGNORED, CountedExamples, Counts, Example
from anytune.data.readers.rows import Origin

# A token's highest bit says whether it is trained.
_TRAINED = 1 << 31
_FIELDS = {
    "start": "Q",
    # As kept, and before cutting.
    "length": "I",
    "full_length": "I",
    "targets": "I",
    "first_target": "I",
    # The origin.
    "place": "I",
    "number": "Q",
    # Why the row was left out; 0 if it was not.
    "reason": "I",
    # Of the tokens and labels. Examples that come from one row share the second, which is of its uncut tokens.
    "digest": "Q",
    "row_digest": "Q",
    # Of what the row says, before it is rendered.
    "content_digest": "Q",
    "starts_row": "B",
}
_RECORD = struct.Struct("<" + "".join(_FIELDS.values()))
_INDEX = np.dtype([(name, "<" + code) for name, code in _FIELDS.items()])
# The bytes of tokens and of index, and a checksum of all before it.
_TRAILER = struct.Struct("<QQQ")
_CHUNK = 1 << 20
# Pages that were read count towards the process's memory until they are handed back.
_READS_BETWEEN_RELEASES = 128


class DamagedStoreError(Exception):
    pass


def packed(example: Example) -> NDArray[np.uint32]:
    """A long example's ids lie in an array, which this takes over, since a copy might not fit in memory."""
    ids = np.asarray(example.input_ids, "<i4").view("<u4")
    return np.bitwise_or(ids, _TRAINED, out=ids, where=np.asarray(example.labels, np.int32) != IGNORED)


def digest_of_tokens(tokens: NDArray[np.uint32]) -> int:
    digest = xxhash.xxh3_64()
    for start in range(0, len(tokens), _CHUNK):
        digest.update((tokens[start : start + _CHUNK] & (_TRAINED - 1)).data)
    return digest.intdigest()


def has_target(tokens: NDArray[np.uint32]) -> bool:
    """Nothing predicts the first token."""
    return bool(tokens[1:].max(initial=0) >= _TRAINED)


class StoreWriter:
    def __init__(self, file: IO[bytes], scratch: IO[bytes]) -> None:
        """The index waits in `scratch` until the tokens end."""
        self._file, self._index, self._checksum = file, scratch, xxhash.xxh3_64()
        self._tokens = 0
        self._places: dict[str, int] = {}
        self._reasons = {"": 0}

    def keep(
        self, origin: Origin, tokens: NDArray[np.uint32], full_length: int, row: tuple[int, int], starts_row: bool
    ) -> None:
        """`row` has the digests of the row's tokens and of its content."""
        targets, content = np.flatnonzero(tokens[1:] >= _TRAINED) + 1, tokens.tobytes()
        sizes = self._tokens, len(tokens), full_length, len(targets), targets[0]
        digests = xxhash.xxh3_64_intdigest(content), *row, starts_row
        self._index.write(_RECORD.pack(*sizes, self._place(origin), origin.number, 0, *digests))
        self._write(content)
        self._tokens += len(tokens)

    def leave_out(self, origin: Origin, reason: str, full_length: int = 0) -> None:
        number = self._reasons.setdefault(reason, len(self._reasons))
        self._index.write(_RECORD.pack(0, 0, full_length, 0, 0, self._place(origin), origin.number, number, 0, 0, 0, 0))

    def finish(self, notes: Mapping[str, Any]) -> None:
        index_bytes = self._index.tell()
        self._index.seek(0)
        while chunk := self._index.read(_CHUNK):
            self._write(chunk)
        self._write(json.dumps({**notes, "places": list(self._places), "reasons": list(self._reasons)}).encode())
        self._file.write(_TRAILER.pack(4 * self._tokens, index_bytes, self._checksum.intdigest()))
        self._file.flush()

    def _place(self, origin: Origin) -> int:
        return self._places.setdefault(origin.place, len(self._places))

    def _write(self, content: bytes) -> None:
        self._checksum.update(content)
        self._file.write(content)


class Store:
    def __init__(self, file: IO[bytes]) -> None:
        """The file may be closed, or removed, afterwards."""
        if (size := file.seek(0, 2) - _TRAILER.size) < 0:
            raise DamagedStoreError
        file.seek(0)
        checksum = xxhash.xxh3_64()
        while file.tell() < size:
            checksum.update(file.read(min(_CHUNK, size - file.tell())))
        token_bytes, index_bytes, expected = _TRAILER.unpack(file.read(_TRAILER.size))
        if checksum.intdigest() != expected or token_bytes + index_bytes > size:
            raise DamagedStoreError
        self._map, self._reads = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
        try:
            self.index = np.frombuffer(self._map, _INDEX, index_bytes // _INDEX.itemsize, token_bytes)
            self.notes: dict[str, Any] = json.loads(self._map[token_bytes + index_bytes : size])
        except ValueError as error:
            raise DamagedStoreError from error

    def origin(self, record: int) -> Origin:
        return Origin(self.notes["places"][self.index["place"][record]], int(self.index["number"][record]))

    def count_rows(self, records: NDArray[np.intp]) -> int:
        """The rows of the files that these records come from."""
        return len(np.unique(self.index[["place", "number"]][records]))

    def example(self, record: int) -> Example:
        start, length = (int(self.index[name][record]) for name in ("start", "length"))
        tokens = np.frombuffer(self._map, "<u4", length, 4 * start).astype(np.int64)
        ids = tokens & (_TRAINED - 1)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0 and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return Example(str(self.origin(record)), ids.tolist(), np.where(tokens >= _TRAINED, ids, IGNORED).tolist())


class StoredExamples(CountedExamples):
    """Some of a store's records."""

    def __init__(self, store: Store, records: NDArray[np.intp]) -> None:
        self.store, self.records = store, records

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | Sequence[Example]:
        if isinstance(index, slice):
            return list(map(self.store.example, self.records[index]))
        return self.store.example(self.records[index])

    def __iter__(self) -> Iterator[Example]:
        return map(self.store.example, self.records)

    def column(self, name: str) -> NDArray[Any]:
        return self.store.index[name][self.records]

    def where(self, chosen: NDArray[np.bool_]) -> "StoredExamples":
        return StoredExamples(self.store, self.records[chosen])

    def lengths(self) -> Counts:
        return self.column("length").astype(np.int64)

    def target_counts(self) -> Counts:
        return self.column("targets").astype(np.int64)

    def first_targets(self) -> Counts:
        return self.column("first_target").astype(np.int64)

    def row_digests(self) -> NDArray[np.uint64]:
        """One for each row that these examples come from."""
        return self.column("row_digest")[self.column("starts_row") > 0]

    def fingerprint(self) -> str:
        """Changes whenever a token, a label or the order does."""
        return hashlib.sha256(self.column("digest").tobytes()).hexdigest()
