"""From a file name, a folder or a glob to files."""

import glob
import os
import re
import stat
from pathlib import Path

from anytune.data.readers.cards import CARD_FILE, read_card
from anytune.data.readers.layouts import Choice, choose_files, choose_matches, is_hidden
from anytune.data.readers.rows import listed
from anytune.data.readers.splits import Request, kind_of_split
from anytune.data.readers.streams import unreadable
from anytune.errors import InputError, did_you_mean


def expanded(entry: str) -> str:
    # Path.expanduser raises for a name such as "~$book.xlsx".
    return os.path.expanduser(entry)  # noqa: PTH111


def is_glob(path: str) -> bool:
    """A file that has such a name wins."""
    return bool(re.search(r"[*?\[]", path)) and not os.path.lexists(path)


def is_pipe(path: str) -> bool:
    # On macOS, even a file behind these names cannot be read from its start again.
    return path.startswith(("/dev/stdin", "/dev/fd/")) or Path(path).is_fifo()


def find_files(entry: str, request: Request) -> Choice:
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
    return Choice([path])


def _not_found(entry: str, path: Path) -> InputError:
    neighbours = [neighbour.name for neighbour in path.parent.glob("*")]
    where = "" if path.is_absolute() else f" from '{Path.cwd()}'"
    hint = did_you_mean(path.name, set(neighbours) - {path.name}) or " Check its name and folder."
    return InputError(f"Data file '{entry}' was not found{where}.{hint}")


def _holds_a_run(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists() or all((folder / x).exists() for x in ("run.json", "recipe.yaml"))


def _files_under(folder: str) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        # A link may lead back to a folder above it. Another name of a folder counts only if it names a split.
        place = Path(parent).resolve()
        key = place, kind_of_split(Path(parent).name)
        is_new = key not in seen and all(above.resolve() != place for above in _folders_above(parent, folder))
        seen.add(key)
        folders[:] = sorted(x for x in folders if is_new and not is_hidden(x) and not _holds_a_run(Path(parent, x)))
        files += [Path(parent, name) for name in names if is_new and not is_hidden(name)]
    return files


def _folders_above(path: str, top: str) -> list[Path]:
    return [Path(top, above) for above in Path(path).relative_to(top).parents]


def _in_folder(folder: str, request: Request) -> Choice:
    paths = [file.relative_to(folder).as_posix() for file in _files_under(folder)]
    choice = choose_files(folder, paths, read_card(Path(folder, CARD_FILE), folder), request)
    return _located(folder, Path(folder), choice)


def _in_glob(pattern: str, request: Request) -> Choice:
    # A folder that exists is meant as it is written, brackets and all.
    base = next(parent for parent in Path(pattern).parents if os.path.lexists(parent) or parent == parent.parent)
    matches = glob.glob(str(Path(pattern).relative_to(base)), root_dir=base, recursive=True)  # noqa: PTH207
    files = {
        file
        for path in (base / match for match in matches)
        for file in (_files_under(str(path)) if path.is_dir() else [path])
    }
    choice = choose_matches(pattern, [file.relative_to(base).as_posix() for file in files], request)
    return _located(pattern, base, choice)


def _located(name: str, base: Path, choice: Choice) -> Choice:
    choice.files = [str(base / path) for path in choice.files]
    choice.other_formats = [str(base / path) for path in choice.other_formats]
    empty = [file for file in choice.files if not (Path(file).is_file() and Path(file).stat().st_size)]
    if missing := [file for file in empty if not Path(file).exists()]:
        raise InputError(f"In '{name}', {listed(missing)} is a link to nothing. Mend or remove it.")
    if len(empty) == len(choice.files):
        raise InputError(f"Every data file of '{name}' is empty: {listed(empty)}. Export them again.")
    if empty:
        choice.remarks.append(f"In '{name}', empty files were passed over: {listed(empty)}.")
        choice.files = [file for file in choice.files if file not in empty]
    return choice
