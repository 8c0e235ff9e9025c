"""Turns what a user gave as data into sources, without reading any rows: files, folders, globs, Hub ids or tables."""

import glob
import itertools
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anytune.data.readers.decoding import unreadable
from anytune.data.readers.file_names import (
    HELD_OUT,
    SplitRequest,
    choose_split,
    format_by_name,
    kind_of_split,
    split_remark,
)
from anytune.data.readers.files import FileSource, PipeSource, digest_of
from anytune.data.readers.hub import HubFile, find_on_hub, hub_id, pinned_entry
from anytune.data.readers.layouts import CARD_FILE, FileSelection, choose_files, choose_matches, is_hidden, read_card
from anytune.data.readers.objects import PythonRows, has_splits, table_source
from anytune.data.readers.rows import Item, ReadOptions, Source, quoted
from anytune.errors import InputError, did_you_mean
from anytune.recipe.mixing import renamed

# How many files are opened to tell whether another one is a manifest.
_MAX_PEERS = 4


@dataclass
class _Found:
    """The sources found so far, and whether any of them made use of `split` and `subset`."""

    # Those of each entry.
    sources: list[list[Source]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    uses_split: bool = False
    uses_subset: bool = False


@dataclass(frozen=True)
class _Remarked:
    """A source from Python, with remarks that are passed on before it is read."""

    source: Source
    remarks: tuple[str, ...]

    def digest(self) -> str:
        return digest_of(self.source.digest(), self.remarks)

    def read(self, options: ReadOptions) -> Iterator[Item]:
        for remark in self.remarks:
            options.remark(remark)
        yield from self.source.read(options)


def find_sources(
    data: Sequence[Any], split: str = "train", subset: str | None = None, held_out: bool = False
) -> list[Source]:
    return [source for sources in sources_by_entry(data, split, subset, held_out) for source in sources]


def sources_by_entry(
    data: Sequence[Any], split: str, subset: str | None, held_out: bool, must_use: Collection[str] = ("split", "subset")
) -> list[list[Source]]:
    """The sources of each name or table in `data`, or of its rows. `held_out` is true for evaluation data."""
    request, found = SplitRequest(split, subset, held_out), _Found()
    if not data:
        raise InputError("The data is an empty list. Give at least one file or row.")
    if all(isinstance(entry, str) for entry in data):
        _add_names(data, request, found)
    elif isinstance(data[0], Mapping) and not has_splits(data[0]):
        found.sources.append([PythonRows("row", lambda: data)])
    else:
        for number, table in enumerate(data, start=1):
            _add_table(table, f"table {number}, row" if len(data) > 1 else "row", request, found)
    if not held_out:
        found.uses_split |= "split" not in must_use
        found.uses_subset |= "subset" not in must_use
        _refuse_unused(data, request, found)
    # The remarks go with the first source, since reading may stop before any other.
    first, remarks = found.sources[0][0], tuple(found.remarks)
    if remarks:
        found.sources[0][0] = (
            replace(first, remarks=remarks) if isinstance(first, FileSource) else _Remarked(first, remarks)
        )
    return found.sources


def portable(entry: str) -> str:
    """An entry of `data` with its path made absolute, so that it works from any folder."""
    if hub_id(entry) is not None:
        return entry
    # Links stay: a target may have a name with no ending. A glob's folders that exist are taken literally, so
    # brackets in the working folder's name need no escaping.
    return renamed(entry, str(Path(expanded(entry)).absolute()))


def pinned(data: Sequence[Any], commits: dict[str, str]) -> tuple[Any, ...]:
    """The data with each Hub data set fixed at a commit. `commits` holds those resolved before, and gains the rest."""
    return tuple(
        renamed(x, pinned_entry(x, commits)) if isinstance(x, str) and hub_id(x) is not None else x for x in data
    )


def _add_names(entries: Sequence[str], request: SplitRequest, found: _Found) -> None:
    """Adds a source for each file that the entries stand for. A file that two searches find is read once."""
    files: list[list[FileSource]] = []
    unread: list[FileSource] = []
    # For each file, the names under which it is read, and all files of the first folder or glob that found it.
    readings: dict[object, list[str]] = {}
    searches: dict[object, frozenset[object]] = {}
    passed_over: list[str] = []
    for entry in entries:
        selection, sources = _files_of(entry, request, found)
        sources, others = sources[: len(selection.files)], sources[len(selection.files) :]
        unread += others
        files.append([])
        identities = list(map(_identity, sources))
        own, seen = frozenset(identities), set()
        for identity, source in zip(identities, sources, strict=True):
            # A user who repeats a file or a whole search wants its rows twice. Searches that only overlap do not.
            earlier = searches.setdefault(identity, own) if selection.is_search else own
            if identity in seen or (earlier is not own and earlier != own):
                passed_over.append(source.name)
                continue
            seen.add(identity)
            readings.setdefault(identity, []).append(source.name)
            files[-1].append(source)
    if passed_over:
        found.remarks.append(f"Found more than once, and not read again: {quoted(passed_over)}.")
    if repeated := [names[-1] for names in readings.values() if len(names) > 1]:
        if pipes := [name for name in repeated if is_pipe(name)]:
            raise InputError(f"Data {quoted(pipes)} is a pipe, which can be read only once. Name it once.")
        found.remarks.append(f"Named more than once, and read each time: {quoted(repeated)}.")
    # A file with no known column is compared with these. A pipe is not opened for that.
    peers = tuple(file for file in itertools.chain(*files, unread) if type(file) is not PipeSource)[:_MAX_PEERS]
    found.sources += [[replace(file, peers=peers) for file in own] for own in files]


def _files_of(entry: str, request: SplitRequest, found: _Found) -> tuple[FileSelection, list[FileSource]]:
    """Chooses an entry's files. Returns a source for each of the selection's `files`, and then its `other_formats`."""
    is_local = hub_id(entry) is None
    repository, commit, selection = ("", "", find_files(entry, request)) if is_local else find_on_hub(entry, request)
    found.remarks += selection.remarks
    found.uses_split |= selection.uses_split
    found.uses_subset |= selection.uses_subset
    sources: list[FileSource] = []
    for path in (*selection.files, *selection.other_formats[:_MAX_PEERS]):
        # A subset that no folder or card took is a sheet.
        sheet = request.subset if format_by_name(path) == "Excel" and not selection.uses_subset else None
        found.uses_subset |= sheet is not None and path in selection.files
        own = SplitRequest(HELD_OUT if request.split == HELD_OUT else "train", sheet, request.held_out)
        if is_local:
            sources.append((PipeSource if is_pipe(path) else FileSource)(path, own, classes=selection.classes))
        else:
            sources.append(HubFile(f"{repository}/{path}", own, repository, commit, path, classes=selection.classes))
    return selection, sources


def _identity(source: FileSource) -> object:
    """A value that is the same for all names of one file, links included."""
    if isinstance(source, HubFile):
        return source.name, source.commit
    status = Path(source.name).stat()
    # Some network drives give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else Path(source.name).resolve()


def _add_table(table: Any, place: str, request: SplitRequest, found: _Found) -> None:
    if has_splits(table):
        name, splits = type(table).__name__, {str(split): rows for split, rows in table.items()}
        chosen = choose_split(name, list(splits), request)
        found.remarks += split_remark(name, chosen, list(splits), request)
        found.uses_split, table = True, splits[chosen]
    found.sources.append([table_source(table, place)])


def _refuse_unused(data: Sequence[Any], request: SplitRequest, found: _Found) -> None:
    """Refuses a `split` or a `subset` that none of the data could use."""
    what = quoted(data) if isinstance(data[0], str) else "the data from Python"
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


def expanded(entry: str) -> str:
    # Path.expanduser raises for a name such as "~$book.xlsx".
    return os.path.expanduser(entry)  # noqa: PTH111


def is_glob(path: str) -> bool:
    """Whether a path is a pattern. An existing file of that very name wins."""
    return bool(re.search(r"[*?\[]", path)) and not os.path.lexists(path)


def is_pipe(path: str) -> bool:
    # On macOS, not even a file behind these names can be read from its start again.
    return path.startswith(("/dev/stdin", "/dev/fd/")) or Path(path).is_fifo()


def find_files(entry: str, request: SplitRequest) -> FileSelection:
    """Chooses the local files that a file's name, a folder or a glob stands for."""
    if not entry.strip() or "\0" in entry:
        raise InputError(f"Data {entry!r} is not a file name. Give a file, a folder or a Hub data set.")
    if "://" in entry:
        raise InputError(f"Data '{entry}' is a web address. Download it, or give a Hub data set as 'owner/name'.")
    path = expanded(entry)
    try:
        if is_glob(path):
            return _in_glob(path, request)
        mode = Path(path).stat().st_mode
        if stat.S_ISDIR(mode):
            return _in_folder(path, request)
    except FileNotFoundError as error:
        raise _not_found(entry, Path(path)) from error
    except OSError as error:
        raise unreadable(str(error.filename or entry), error) from error
    except UnicodeError as error:
        raise InputError(f"Data {entry!a} is not a name that this system's files can have. Check it.") from error
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        raise InputError(f"Data '{entry}' is a terminal or a device. Give a file, or pipe one in.")
    return FileSelection([path])


def _not_found(entry: str, path: Path) -> InputError:
    neighbours = [neighbour.name for neighbour in path.parent.glob("*")]
    where = "" if path.is_absolute() else f" from '{Path.cwd()}'"
    hint = did_you_mean(path.name, set(neighbours) - {path.name}) or " Check its name and folder."
    return InputError(f"Data file '{entry}' was not found{where}.{hint}")


def _holds_a_run(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() or all((folder / x).exists() for x in ("run.json", "recipe.yaml"))


def _files_under(folder: str) -> list[Path]:
    """Every visible file under a folder, following links and skipping run folders."""

    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # A link may lead back to a folder above it. Another name of a folder counts only if it names a split.
        place, above = Path(parent).resolve(), Path(parent).relative_to(folder).parents
        key = place, kind_of_split(Path(parent).name)
        is_new = key not in seen and all(Path(folder, x).resolve() != place for x in above)
        seen.add(key)
        folders[:] = sorted(x for x in folders if is_new and not is_hidden(x) and not _holds_a_run(Path(parent, x)))
        files += [Path(parent, name) for name in names if is_new and not is_hidden(name)]
    return files


def _in_folder(folder: str, request: SplitRequest) -> FileSelection:
    paths = [file.relative_to(folder).as_posix() for file in _files_under(folder)]
    selection = choose_files(folder, paths, read_card(Path(folder, CARD_FILE), folder), request)
    return _located(folder, Path(folder), selection)


def _in_glob(pattern: str, request: SplitRequest) -> FileSelection:
    # A folder that exists is meant as it is written, brackets and all.
    base = next(parent for parent in Path(pattern).parents if os.path.lexists(parent) or parent == parent.parent)
    matches = glob.glob(str(Path(pattern).relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    files = {
        file
        for path in (base / match for match in matches)
        for file in (_files_under(str(path)) if path.is_dir() else [path])
    }
    selection = choose_matches(pattern, [file.relative_to(base).as_posix() for file in files], request)
    return _located(pattern, base, selection)


def _located(name: str, base: Path, selection: FileSelection) -> FileSelection:
    """Joins the chosen paths to `base`, and drops empty files."""
    selection.files = [str(base / path) for path in selection.files]
    selection.other_formats = [str(base / path) for path in selection.other_formats]
    empty = [file for file in selection.files if not (Path(file).is_file() and Path(file).stat().st_size)]
    if missing := [file for file in empty if not Path(file).exists()]:
        raise InputError(f"In '{name}', {quoted(missing)} is a link to nothing. Fix or remove it.")
    if len(empty) == len(selection.files):
        raise InputError(f"Every data file of '{name}' is empty: {quoted(empty)}. Export them again.")
    if empty:
        selection.remarks.append(f"In '{name}', empty files were passed over: {quoted(empty)}.")
        selection.files = [file for file in selection.files if file not in empty]
    return selection
