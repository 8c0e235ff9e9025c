"""From what a user gave as data to sources, without reading any rows yet."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anytune.data.readers.files import FileSource, PipeSource, digest_of, format_by_name
from anytune.data.readers.hub import HubFile, find_on_hub, hub_id, pinned_entry
from anytune.data.readers.layouts import Choice
from anytune.data.readers.objects import PythonRows, has_splits, is_table, table_source
from anytune.data.readers.paths import expanded, find_files, is_pipe
from anytune.data.readers.rows import Item, Reading, Source, listed
from anytune.data.readers.splits import HELD_OUT, Request, choose_split, split_remark
from anytune.errors import InputError

__all__ = ["find_sources", "is_table", "pinned", "portable"]

_MOST_PEERS = 4


@dataclass
class _Found:
    sources: list[Source] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    uses_split: bool = False
    uses_subset: bool = False


@dataclass(frozen=True)
class _Remarked:
    source: Source
    remarks: tuple[str, ...]

    def digest(self) -> str:
        return digest_of(self.source.digest(), self.remarks)

    def read(self, reading: Reading) -> Iterator[Item]:
        for remark in self.remarks:
            reading.remark(remark)
        yield from self.source.read(reading)


def find_sources(
    data: Sequence[Any], split: str = "train", subset: str | None = None, held_out: bool = False
) -> list[Source]:
    """`data` holds names (files, folders, globs, Hub ids), or rows, or tables. `held_out` is for evaluation data."""
    request, found = Request(split, subset, held_out), _Found()
    if not data:
        raise InputError("The data is an empty list. Give at least one file or row.")
    if all(isinstance(entry, str) for entry in data):
        _add_names(data, request, found)
    elif isinstance(data[0], Mapping) and not has_splits(data[0]):
        found.sources.append(PythonRows("row", lambda: data))
    else:
        for number, table in enumerate(data, start=1):
            _add_table(table, f"table {number}, row" if len(data) > 1 else "row", request, found)
    if not held_out:
        _refuse_unused(data, request, found)
    # On the first source, since reading may stop before any other.
    first, remarks = found.sources[0], tuple(found.remarks)
    if remarks:
        found.sources[0] = (
            replace(first, remarks=remarks) if isinstance(first, FileSource) else _Remarked(first, remarks)
        )
    return found.sources


def portable(entry: str) -> str:
    """The entry as it means the same from any working folder."""
    if hub_id(entry) is not None:
        return entry
    # Links stay: a target may have a name with no ending. A glob's folders that exist are taken literally, so
    # brackets in the working folder's name need no escaping.
    return str(Path(expanded(entry)).absolute())


def pinned(data: Sequence[Any], commits: dict[str, str]) -> tuple[Any, ...]:
    """The data, with each Hub data set at a commit. `commits` has those resolved before, and gains the others."""
    return tuple(pinned_entry(x, commits) if isinstance(x, str) and hub_id(x) is not None else x for x in data)


def _add_names(entries: Sequence[str], request: Request, found: _Found) -> None:
    files: list[FileSource] = []
    unread: list[FileSource] = []
    # For each file, the names under which it is read, and all files of the first folder or glob that found it.
    readings: dict[object, list[str]] = {}
    searches: dict[object, frozenset[object]] = {}
    passed_over: list[str] = []
    for entry in entries:
        choice, sources = _files_of(entry, request, found)
        sources, others = sources[: len(choice.files)], sources[len(choice.files) :]
        unread += others
        identities = list(map(_identity, sources))
        own, seen = frozenset(identities), set()
        for identity, source in zip(identities, sources, strict=True):
            # Naming a file, or the very same files again, asks for more of those rows. An overlap does not.
            earlier = searches.setdefault(identity, own) if choice.is_search else own
            if identity in seen or (earlier is not own and earlier != own):
                passed_over.append(source.name)
                continue
            seen.add(identity)
            readings.setdefault(identity, []).append(source.name)
            files.append(source)
    if passed_over:
        found.remarks.append(f"Found more than once, and not read again: {listed(passed_over)}.")
    if repeated := [names[-1] for names in readings.values() if len(names) > 1]:
        if pipes := [name for name in repeated if is_pipe(name)]:
            raise InputError(f"Data {listed(pipes)} is a pipe, which can be read only once. Name it once.")
        found.remarks.append(f"Named more than once, and read each time: {listed(repeated)}.")
    # A file is compared only with these, and only if it has no known column. A pipe is not opened for that.
    peers = tuple(file for file in (*files, *unread) if type(file) is not PipeSource)[:_MOST_PEERS]
    found.sources += [replace(file, peers=peers) for file in files]


def _files_of(entry: str, request: Request, found: _Found) -> tuple[Choice, list[FileSource]]:
    """The choice among an entry's files, and a source for each of its `files`, then of its `other_formats`."""
    is_local = hub_id(entry) is None
    repository, commit, choice = ("", "", find_files(entry, request)) if is_local else find_on_hub(entry, request)
    found.remarks += choice.remarks
    found.uses_split |= choice.uses_split
    found.uses_subset |= choice.uses_subset
    sources: list[FileSource] = []
    for path in (*choice.files, *choice.other_formats[:_MOST_PEERS]):
        # A subset that no folder or card took is a sheet.
        sheet = request.subset if format_by_name(path) == "Excel" and not choice.uses_subset else None
        found.uses_subset |= sheet is not None and path in choice.files
        own = Request(HELD_OUT if request.split == HELD_OUT else "train", sheet, request.held_out)
        if is_local:
            sources.append((PipeSource if is_pipe(path) else FileSource)(path, own, classes=choice.classes))
        else:
            sources.append(HubFile(f"{repository}/{path}", own, repository, commit, path, classes=choice.classes))
    return choice, sources


def _identity(source: FileSource) -> object:
    """The same for all names of one file, links included."""
    if isinstance(source, HubFile):
        return source.name, source.commit
    status = Path(source.name).stat()
    # Some network drives give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else Path(source.name).resolve()


def _add_table(table: Any, place: str, request: Request, found: _Found) -> None:
    if has_splits(table):
        name, splits = type(table).__name__, {str(split): rows for split, rows in table.items()}
        chosen = choose_split(name, list(splits), request)
        found.remarks += split_remark(name, chosen, list(splits), request)
        found.uses_split, table = True, splits[chosen]
    found.sources.append(table_source(table, place))


def _refuse_unused(data: Sequence[Any], request: Request, found: _Found) -> None:
    what = listed(data) if isinstance(data[0], str) else "the data from Python"
    if request.split not in ("train", HELD_OUT) and not found.uses_split:
        raise InputError(
            f"split is '{request.split}', but there are no splits in {what}. Leave it out: it is for Hub data sets "
            "and folders of files named by split. A workbook's sheet is chosen with --subset."
        )
    if request.subset is not None and not found.uses_subset:
        raise InputError(
            f"subset is '{request.subset}', but there is no such subset in {what}. Leave it out, or name a Hub "
            "data set's configuration, a subfolder or a workbook's sheet."
        )
