"""Format 1 pooled more of a folder's or a glob's files than are chosen now, and did not record which."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from anytune.data.readers.file_names import format_by_name, is_about_the_data, kind_of_split
from anytune.data.readers.hub import hub_id
from anytune.data.readers.layouts import is_hidden
from anytune.data.readers.sources import expanded, is_glob
from anytune.recipe.schema import Recipe

# The kinds of split that may have been read. None stands for the files that are named after no split.
_FOR_TRAINING = ({None, "train"}, {"train"}, {None}, {None, "train", "validation", "test"})
_HELD_OUT = ({"validation"}, {"test"}, {None, "train", "validation", "test"})


def with_files_named(recipe: Recipe) -> Iterator[Recipe]:
    """The recipe, with each list of files that its folders and globs may have stood for. Fingerprints tell which."""
    wanted = _FOR_TRAINING if recipe.split == "train" else ({kind_of_split(recipe.split)},)
    lists = _lists(recipe.data, recipe.subset, wanted), _lists(recipe.eval_data, recipe.subset, _HELD_OUT)
    for data, eval_data in itertools.islice(itertools.product(*lists), 1, None):
        # Files have no splits, and no subsets but a workbook's sheets.
        is_chosen, has_sheets = data != recipe.data, any(format_by_name(str(x)) == "Excel" for x in data or ())
        narrowed = {"split": "train", "subset": recipe.subset if has_sheets else None} if is_chosen else {}
        yield recipe.model_copy(update={"data": data, "eval_data": eval_data, **narrowed})


def _lists(entries: Any, subset: str | None, choices: Sequence[set[Any]]) -> list[Any]:
    """The entries as they are come first."""
    if not entries or not all(isinstance(entry, str) for entry in entries):
        return [entries]
    found = [_files_by_split(entry, subset) for entry in entries]
    lists = (tuple(file for files in found for file in _of_kinds(files, kinds)) for kinds in choices)
    return list(dict.fromkeys([entries, *lists]))


def _of_kinds(files: dict[str, str | None], kinds: set[Any]) -> list[str]:
    return [file for file, kind in files.items() if kind in kinds] or list(files)


def _subset_in(folder: Path, subset: str | None) -> Path:
    return folder / subset if subset and (folder / subset).is_dir() else folder


def _files_by_split(entry: str, subset: str | None) -> dict[str, str | None]:
    """Each data file of a folder or a glob, in order, with the kind of split that its name speaks of."""
    path = Path(expanded(entry))
    if hub_id(entry) is not None or not (is_glob(str(path)) or path.is_dir()):
        return {entry: None}
    base = next(folder for folder in (path, *path.parents) if folder.is_dir())
    tops = base.glob(str(path.relative_to(base))) if base != path else [_subset_in(base, subset)]
    found = {file.relative_to(base) for top in tops for file in (top, *top.rglob("*")) if file.is_file()}
    names = [x.as_posix() for x in found if not any(map(is_hidden, x.parts)) and (base / x).stat().st_size]
    names = [name for name in names if not is_about_the_data(name)]
    if base == path:
        readable = [name for name in names if format_by_name(name)]
        names = [name for name in readable if format_by_name(name) != "text"] or readable
    names.sort(key=lambda name: (re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name))
    return {str(base / name): kind_of_split(name) for name in names} or {entry: None}
