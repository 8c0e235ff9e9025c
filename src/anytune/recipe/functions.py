"""The reward functions, metrics and tools that a recipe names: their names, and loading them from the user's files."""

import functools
import hashlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from anytune.errors import InputError, did_you_mean, first_line

Function = Callable[..., Any]
# A built-in reward's name, "FILE.py", "FILE.py:FUNCTION", or from Python a function.
FunctionEntry = str | Function

BUILT_IN_REWARDS = ("exact", "number", "json")
BUILT_IN_METRICS = ("accuracy", "f1")
# A saved recipe has this before the name of a function that was given from Python.
FROM_PYTHON = "python:"


def _file_and_name(entry: str) -> tuple[str, str]:
    """Either is "" if the entry has none."""
    file, _, name = (entry, "", "") if entry.endswith(".py") else entry.rpartition(":")
    return (file, name) if file.endswith(".py") else ("", name)


def _entries(value: Any, is_valid: Callable[[str], bool], forms: str) -> tuple[FunctionEntry, ...]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    entries = tuple(os.fspath(x) if isinstance(x, os.PathLike) else x for x in listed)
    texts = [x for x in entries if not callable(x)]
    if not entries or not all(isinstance(x, str) and (x.startswith(FROM_PYTHON) or is_valid(x)) for x in texts):
        raise ValueError(f"should be {forms}, or from Python a function")
    return entries


def parse_rewards(value: Any) -> tuple[FunctionEntry, ...]:
    return _entries(
        value, lambda x: x in BUILT_IN_REWARDS or all(_file_and_name(x)), "exact, number, json or FILE.py:FUNCTION"
    )


def parse_metrics(value: Any) -> tuple[FunctionEntry, ...]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    listed = [part for x in listed for part in (x.split(",") if isinstance(x, str) and not names_file(x) else [x])]
    built_in = *BUILT_IN_METRICS, *BUILT_IN_REWARDS
    entries = _entries(
        listed, lambda x: x in built_in or all(_file_and_name(x)), f"{', '.join(built_in)} or FILE.py:FUNCTION"
    )
    names = [name.removeprefix(FROM_PYTHON) for name in names_in(entries)]
    if len({*names, "loss", "reward"}) < len(names) + 2:
        raise ValueError("should have names that differ from each other, and from loss and reward")
    return entries


def parse_tools(value: Any) -> tuple[FunctionEntry, ...]:
    return _entries(value, names_file, "FILE.py or FILE.py:FUNCTION")


def names_file(entry: object) -> bool:
    return isinstance(entry, str) and bool(_file_and_name(entry)[0])


def name_of(entry: FunctionEntry) -> str:
    """The function's name, or for a whole file the file's."""
    if isinstance(entry, str):
        return _file_and_name(entry)[1] or Path(entry).name
    function = entry.func if isinstance(entry, functools.partial) else entry
    return getattr(function, "__name__", type(function).__name__)


def names_in(value: Any) -> list[str]:
    """The names in the value of `reward`, `metrics` or `tools`."""
    return list(map(name_of, value if isinstance(value, (list, tuple)) else [value]))


def as_saved(entry: FunctionEntry) -> str:
    """The entry as a run's recipe has it, so that it works from any folder."""
    if not isinstance(entry, str):
        return FROM_PYTHON + name_of(entry)
    file, _ = _file_and_name(entry)
    return str(Path(file).expanduser().absolute()) + entry.removeprefix(file) if file else entry


def load_functions(key: str, entry: FunctionEntry) -> list[Function]:
    """The function that an entry of this recipe key names. A whole file gives the public ones that it defines."""
    if not isinstance(entry, str):
        return [entry]
    file, name = _file_and_name(entry)
    if not file:
        raise InputError(f"{key} '{name}' was a function in a Python program, and no run stores code. Give it again.")
    path = Path(file).expanduser().resolve()
    try:
        module = _module(path, path.read_bytes())
    except (Exception, SystemExit) as error:  # The file is the user's program.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{key} '{file}' cannot be loaded: {cause}.") from error
    found = {key: x for key, x in vars(module).items() if callable(x)}
    own = [key for key, x in found.items() if inspect.isfunction(x) and x.__module__ == module.__name__]
    names = [name] if name else [key for key in getattr(module, "__all__", own) if not key.startswith("_")]
    if not names or not found.keys() >= set(names):
        lack = f"no function '{name}'" if name else "no public function"
        raise InputError(f"{key} '{file}' has {lack}.{did_you_mean(name, own)}")
    return [found[name] for name in names]


@functools.cache
def _module(path: Path, source: bytes) -> ModuleType:
    """Runs a file once, however many functions are taken from it, and again once it has been edited."""
    module = ModuleType(f"anytune_user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    # The file may import its neighbours. They come last, so that none hides an installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def load_tools(tools: Iterable[FunctionEntry], rewards: Iterable[FunctionEntry]) -> dict[str, Function]:
    """The tools by name. A reward function that lies in the same file is no tool."""
    judges = [x for entry in rewards if entry not in BUILT_IN_REWARDS for x in load_functions("reward", entry)]
    found: dict[str, Function] = {}
    for function in (x for entry in tools for x in load_functions("tools", entry) if x not in judges):
        if found.setdefault(name := name_of(function), function) != function:
            raise InputError(f"Two tools are named '{name}', and the model calls a tool by its name. Rename one.")
    return found
