"""Fills a row's parts from the columns that the recipe names."""

import re
from collections.abc import Mapping
from typing import Any

from anytune.data.readers.rows import plain_name
from anytune.data.shapes.values import as_json_text, by_plain_name, is_blank
from anytune.recipe.pairs import COLUMN_IN_TEMPLATE, NOT_PARTS

_ABSENT = object()
# Between the alternatives of a template.
_OR = re.compile(r"(?<!\{)\{\|\}")


class Columns:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.parts = {use: text for use, text in given.items() if use not in NOT_PARTS}
        self.ignored = (
            {plain_name(name): name.strip() for name in given["ignore"].split(",")} if "ignore" in given else {}
        )
        self._templates = {use: _OR.split(text) for use, text in self.parts.items() if _names_in(text)}
        listed = {use: self._templates.get(use, [f"{{{text}}}"]) for use, text in self.parts.items()}
        self.names = list(dict.fromkeys(x for texts in listed.values() for text in texts for x in _names_in(text)))
        self._needed = [name for texts in listed.values() for name in _names_in(texts[-1])]

    def without_ignored(self, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` are by plain name, here and below."""
        return {name: x for name, x in fields.items() if name not in self.ignored} if self.ignored else fields

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        return [name for name in self._needed if _look_up(fields, name) is _ABSENT]

    def used(self, fields: Mapping[str, Any]) -> set[str]:
        return {plain_name(x if plain_name(x) in fields else x.partition(".")[0]) for x in self.names}

    def fill(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        def written(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = _look_up(fields, match[1])
            return "" if value is None else as_json_text(match[1], value)

        def are_filled(template: str) -> list[bool]:
            return [(x := _look_up(fields, name)) is not _ABSENT and not is_blank(x) for name in _names_in(template)]

        def filled(use: str, templates: list[str]) -> str:
            template = next((x for x in templates[:-1] if all(are_filled(x))), templates[-1])
            # The words around a blank answer do not make it an answer.
            is_blank_answer = use == "response" and not any(are_filled(template) or [True])
            return "" if is_blank_answer else COLUMN_IN_TEMPLATE.sub(written, template)

        return {
            use: filled(use, self._templates[use]) if use in self._templates else _look_up(fields, text)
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
