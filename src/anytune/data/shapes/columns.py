"""Fills a row's parts from the columns that the recipe names."""

import re
from collections.abc import Mapping
from typing import Any

from anytune.data.readers.rows import plain_name
from anytune.data.shapes.values import as_json_text, by_plain_name
from anytune.recipe.pairs import COLUMN_IN_TEMPLATE

_ABSENT = object()


class Columns:
    def __init__(self, given: Mapping[str, str]) -> None:
        # The other two are keys of a turn.
        self.parts = {use: text for use, text in given.items() if use not in ("role", "content")}
        self.names = list(dict.fromkeys(name for text in self.parts.values() for name in _names_in(text) or [text]))

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        """`fields` are by plain name, here and below."""
        return [name for name in self.names if _look_up(fields, name) is _ABSENT]

    def used(self, fields: Mapping[str, Any]) -> set[str]:
        return {plain_name(x if plain_name(x) in fields else x.partition(".")[0]) for x in self.names}

    def fill(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        def written(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = _look_up(fields, match[1])
            return "" if value is None else as_json_text(match[1], value)

        return {
            use: COLUMN_IN_TEMPLATE.sub(written, text) if _names_in(text) else _look_up(fields, text)
            for use, text in self.parts.items()
        }


def _names_in(template: str) -> list[str]:
    return [name for name in COLUMN_IN_TEMPLATE.findall(template) if name]


def _look_up(fields: Mapping[str, Any], name: str) -> Any:
    """A column, or a path into one such as `answers.text.0` or `messages.-1.content`."""
    if (whole := plain_name(name)) in fields:
        return fields[whole]
    value: Any = fields
    for step in name.split("."):
        if isinstance(value, Mapping):
            value = by_plain_name(value).get(plain_name(step), _ABSENT)
        elif (
            isinstance(value, (list, tuple))
            and re.fullmatch(r"-?[0-9]{1,9}", step)
            and -len(value) <= int(step) < len(value)
        ):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
