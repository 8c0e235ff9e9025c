"""The account of one reading: every key of the file is honoured, noted or refused."""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NoReturn

from anytune.errors import InputError, did_you_mean
from anytune.notices import abridged, notify, say
from anytune.recipe.foreign.document import Document, entry_of
from anytune.recipe.schema import Recipe, flag

SPEED = "these change only speed or memory, which anytune plans itself"
REPORTING = "these change only what is logged or saved, and are not used"

_COLUMN = 28
_LONGEST_SHOWN = 120
_MOST_REFUSALS = 40


def shown(value: Any) -> str:
    if isinstance(value, list) and value:
        value = ",".join(map(shown, value))
    is_plain = isinstance(value, str) and value.isprintable() and value
    return abridged(value if is_plain else json.dumps(value, ensure_ascii=False, default=str), _LONGEST_SHOWN)


def if_misspelt(word: str, known: Collection[str], likeness: float) -> str:
    """Dotted names share most of their letters, so a hint needs them to be more alike than usual."""
    return did_you_mean(word, get_close_matches(word, list(known), cutoff=likeness))


class Translation:
    """Keys are dotted paths. Reading one does not account for it: only saying what became of it does."""

    def __init__(self, trainer: str, document: Document, flags: Mapping[str, Any]) -> None:
        self.trainer, self.document, self.flags = trainer, document, flags
        # Our keys, and the key of theirs that each came from.
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self._asked: set[str] = set()
        # The keys inside which any other has been asked for.
        self._sections: set[str] = set()
        self._accounted: set[tuple[str, ...]] = set()
        self._reasons: dict[str, list[str]] = {}
        self._unused: dict[str, list[str]] = {}
        self._differences: list[str] = []
        self._refusals: list[str] = []

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        self._sections.update(key[:end] for end, character in enumerate(key) if character == ".")
        try:
            value = functools.reduce(entry_of, key.split("."), self.document)
        except LookupError:
            value = None
        return default if value is None else value

    def has(self, key: str) -> bool:
        """Whether the file has the key, even as null."""
        holder, _, name = key.rpartition(".")
        return name in dict(_entries(self.get(holder) if holder else self.document))

    def text(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "text", lambda x: str(x) if type(x) in (str, int, float) else None)

    def number(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a number", _number)

    def whole(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a whole number", lambda x: n if type(n := _number(x)) is int else None)

    def count(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a whole number from 1", lambda _: n if (n := self.whole(key)) > 0 else None)

    def boolean(self, key: str, default: Any = False) -> Any:
        return self._typed(key, default, "true or false", lambda x: {"true": True, "false": False}.get(str(x).lower()))

    def names(self, key: str, default: Any = None) -> Any:
        return self._typed(key, default, "a list of names", _names)

    def mapping(self, key: str) -> dict[str, Any]:
        return self._typed(key, {}, "a mapping", lambda x: x if isinstance(x, dict) else None)

    def _typed(self, key: str, default: Any, kind: str, convert: Callable[[Any], Any]) -> Any:
        if (value := self.get(key)) is None:
            return default
        if (converted := convert(value)) is None:
            raise InputError(f"{key} is {shown(value)}, but should be {kind}.")
        return converted

    def set(self, *keys: str, **ours: Any) -> None:
        """Their keys, or the defaults of those that are absent, mean these keys of ours."""
        ours = {name: value for name, value in ours.items() if value is not None}
        given = [key for key in keys if self.get(key) is not None]
        if not ours:
            self.unused("these leave anytune's default as it is", *given)
            return
        self.values |= ours
        self.origins |= dict.fromkeys(ours, " and ".join(given or keys[:1]))
        self._account(*given)
        for name in ours:
            self._reasons.setdefault(name, []).extend(given or keys[:1])

    def copy(self, key: str, ours: str, read: Callable[[str, Any], Any], default: Any = None) -> None:
        self.set(key, **{ours: read(key, default)})

    def unused(self, reason: str, *patterns: str) -> None:
        """A pattern's last part may have a `*`."""
        for pattern in patterns:
            holder, dot, last = pattern.rpartition(".")
            for name, value in _entries(self.get(holder) if holder else self.document):
                key = holder + dot + name
                if fnmatchcase(name, last) and value is not None and not self._is_accounted(tuple(key.split("."))):
                    self._account(key)
                    self._unused.setdefault(reason, []).append(key)
            self.get(pattern)

    def differs(self, how: str) -> None:
        if how not in self._differences:
            self._differences.append(how)

    def refuse(self, key: str, why: str, unless: Collection[str] = ()) -> None:
        """`unless` lists keys of ours whose flags say what to do instead."""
        if given := [name for name in unless if name in self.flags]:
            self.unused(f"{flag(given[0])} replaces these", key)
            return
        self._account(key)
        fix = f" Pass {' or '.join(map(flag, unless))} instead." if unless else ""
        self._refusals.append(f"{key} is {shown(self.get(key, 'not set'))}, but {why}{'.' * (why[-1] != '?')}{fix}")

    def only(self, key: str, usual: Collection[Any], why: str, unless: Collection[str] = ()) -> None:
        """The key is refused, unless it asks for what anytune does anyway."""
        value = self.get(key)
        numbers = list(map(_number, value)) if isinstance(value, list) else _number(value)
        if value is None or value in usual or (numbers is not None and numbers in usual):
            self.unused("these ask for what anytune does anyway", key)
        else:
            self.refuse(key, why, unless)

    def refuse_kind(self, key: str, kind: str) -> NoReturn:
        raise InputError(
            f"This is {kind} ({key} is {shown(self.get(key))}). anytune does supervised fine-tuning on text only."
        )

    def finish(self) -> None:
        """Refuses what nothing has accounted for, and raises every refusal at once."""
        for path, value in self._left(self.document, ()):
            if len(self._refusals) >= _MOST_REFUSALS:
                break
            key = ".".join(path)
            if value is None or value in ([], {}):
                self._unused.setdefault("these are empty", []).append(key)
            elif key in Recipe.model_fields and key not in self._asked:
                self._refusals.append(f"{key} is a key of anytune, and not of {self.trainer}. Pass {flag(key)}.")
            else:
                hint = if_misspelt(key, {name for name in self._asked if "*" not in name} - {key}, 0.85)
                self._refusals.append(f"{key} is not a key that anytune knows, and may change what is learned.{hint}")
        if self._refusals:
            listed = "".join(f"\n  {refusal}" for refusal in self._refusals[:_MOST_REFUSALS])
            raise InputError(
                f"This {self.trainer} recipe cannot be trained as it is:{listed}\n"
                "To do without a key, delete it, or put '~KEY' after the file's name."
            )

    def tell(self, file: str, kept: Collection[str]) -> None:
        """`kept` are the keys that the recipe has, once flags have replaced those that they contradict."""
        say(f"'{file}' is read as a recipe of {self.trainer}:")
        for name, keys in self._reasons.items():
            ours = f"{name}: {shown(self.values[name])}"
            theirs = ", ".join(
                f"{key} is not set" if self.get(key) is None else f"{key}: {shown(self.get(key))}"
                for key in dict.fromkeys(keys)
            )
            replaced = " (a flag replaces it)" * (name in self.flags or name not in kept)
            say(f"  {ours + replaced:<{_COLUMN}}  <- {theirs}")
        for reason, keys in self._unused.items():
            notify(f"{reason}: {', '.join(keys)}.")
        for difference in self._differences:
            notify(f"unlike in {self.trainer}, {difference}.")

    def _account(self, *keys: str) -> None:
        self._accounted.update(tuple(key.split(".")) for key in keys)

    def _is_accounted(self, path: tuple[str, ...]) -> bool:
        return any(path[:length] in self._accounted for length in range(1, len(path) + 1))

    def _left(self, holder: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
        """The outermost keys of which nothing has been said."""
        for name, value in _entries(holder):
            if (path := (*place, name)) in self._accounted:
                continue
            if ".".join(path) in self._sections and value and isinstance(value, (dict, list)) and "." not in name:
                yield from self._left(value, path)
            else:
                yield path, value


def _entries(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list):
        return [(str(index), entry) for index, entry in enumerate(value)]
    return list(value.items()) if isinstance(value, dict) else []


def _number(value: Any) -> float | None:
    """YAML reads 3e-4 as text."""
    if type(value) is int or (isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value)):
        return int(value)
    try:
        number = float(value) if type(value) in (str, float) else math.nan
    except ValueError:
        return None
    return None if math.isnan(number) else int(number) if number.is_integer() else number


def _names(value: Any) -> list[str] | None:
    entries = value if isinstance(value, list) else [value]
    return entries if all(isinstance(entry, str) for entry in entries) else None
