"""`${key}`, `${.sibling}` and `${oc.env:NAME,default}`, as torchtune's files use them."""

import os
import re
from typing import Any

from anytune.errors import InputError, did_you_mean
from anytune.recipe.foreign.document import Document, entry_of
from anytune.recipe.yaml_text import MOST_CHARACTERS, MOST_VALUES

_INNERMOST = re.compile(r"(?<!\\)\$\{([^${}]*)\}")

Place = tuple[str, ...]


def interpolate(document: Document) -> tuple[Document, set[str]]:
    """The document without references, and the keys that they named."""
    resolver = _Resolver(document)
    try:
        return resolver.resolve(document, ()), resolver.named
    except RecursionError:
        raise InputError(f"{resolver.key} refers back to itself through ${{...}}. Give it a value.") from None


class _Resolver:
    def __init__(self, document: Document) -> None:
        self.named: set[str] = set()
        self.key = ""
        self._document, self._values, self._characters = document, 0, 0

    def resolve(self, value: Any, place: Place) -> Any:
        self._values += 1
        self._characters += len(place[-1] if place else "") + (len(value) if isinstance(value, str) else 0)
        if self._values > 2 * MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise InputError(f"{'.'.join(place)} grows without bound through ${{...}}. Give it a value.")
        if isinstance(value, dict):
            return {key: self.resolve(entry, (*place, key)) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.resolve(entry, (*place, str(index))) for index, entry in enumerate(value)]
        if not isinstance(value, str):
            return value
        # A reference that stands alone keeps its type.
        if whole := _INNERMOST.fullmatch(value):
            return self._look_up(whole[1].strip(), place)
        text, found = _INNERMOST.subn(lambda match: str(self._look_up(match[1].strip(), place)), value)
        if found:
            return self.resolve(text, place)
        if re.search(r"(?<!\\)\$\{", value):
            raise InputError(f"{'.'.join(place)} has a '${{' that is not closed. Close it, or write '\\${{' for text.")
        return value.replace("\\${", "${")

    def _look_up(self, name: str, place: Place) -> Any:
        self.key = key = ".".join(place)
        if name.startswith("oc.env:"):
            variable, comma, default = (part.strip() for part in name.removeprefix("oc.env:").partition(","))
            if not comma and variable not in os.environ:
                raise InputError(f"{key} needs the environment variable {variable}, which is not set.")
            return os.environ.get(variable, None if default == "null" else default.strip("'\""))
        if ":" in name:
            raise InputError(f"{key} has ${{{name}}}, but oc.env is the only resolver that is read. Give it a value.")
        ups = len(name) - len(name.lstrip("."))
        target = (*(place[:-ups] if ups else ()), *re.findall(r"[^.\[\]]+", name))
        value: Any = self._document
        for depth, step in enumerate(target):
            if isinstance(value, str):
                value = self.resolve(value, target[:depth])
            try:
                value = entry_of(value, step)
            except LookupError:
                hint = did_you_mean(step, value) if isinstance(value, dict) else ""
                raise InputError(f"{key} has ${{{name}}}, but the recipe has no such key.{hint}") from None
        self.named.add(".".join(target))
        return self.resolve(value, target)
