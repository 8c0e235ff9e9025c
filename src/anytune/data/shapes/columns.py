"""Fills the parts of a row from the columns, paths and templates that the recipe's `columns` names."""

import re
from collections.abc import Mapping
from typing import Any

from anytune.data.readers.rows import normalised
from anytune.data.shapes.values import as_json_text, is_blank, normalise_keys
from anytune.recipe.values import COLUMN_IN_TEMPLATE, NOT_PARTS

_ABSENT = object()
# `{|}` separates the alternatives of a template in `columns`.
_OR = re.compile(r"(?<!\{)\{\|\}")
_INDEX = re.compile(r"-?[0-9]{1,9}")


class Columns:
    """The recipe's `columns`: for each part, a column's name or a template such as "{title}: {body}".

    The methods take a row's fields under their normalised names.
    """

    def __init__(self, given: Mapping[str, str]) -> None:
        self.parts = {use: text for use, text in given.items() if use not in NOT_PARTS}
        ignored = given["ignore"].split(",") if "ignore" in given else []
        self.ignored = {normalised(name): name.strip() for name in ignored}
        self.images = [name.strip() for name in given["image"].split(",")] if "image" in given else []
        self._templates = {use: _OR.split(text) for use, text in self.parts.items() if _names_in(text)}
        by_part = {use: self._templates.get(use, [f"{{{text}}}"]) for use, text in self.parts.items()}
        self.names = list(dict.fromkeys(x for texts in by_part.values() for text in texts for x in _names_in(text)))
        self._needed = [name for texts in by_part.values() for name in _names_in(texts[-1])]

    def without_ignored(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: x for name, x in fields.items() if name not in self.ignored} if self.ignored else fields

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        """The named columns that the row lacks."""
        return [name for name in self._needed if _look_up(fields, name) is _ABSENT]

    def has_all(self, fields: Mapping[str, Any]) -> bool:
        """Whether the row has the named parts' columns, and also those of images and those to ignore."""
        return all(_look_up(fields, name) is not _ABSENT for name in (*self._needed, *self.images, *self.ignored))

    def named_images(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The values that `image` names, by their columns. A row without images may lack them."""
        found = ((name, _look_up(fields, name)) for name in self.images)
        return {normalised(name): value for name, value in found if value is not _ABSENT}

    def used(self, fields: Mapping[str, Any]) -> set[str]:
        """The row's columns that the named parts read."""
        return {normalised(x if normalised(x) in fields else x.partition(".")[0]) for x in self.names}

    def in_prompt(self, fields: Mapping[str, Any]) -> list[str]:
        """The columns that the row's named prompt reads, in the order of its text."""
        return list(map(normalised, _names_in(self._template("prompt", fields)))) if "prompt" in self.parts else []

    def fill(self, fields: Mapping[str, Any], for_prompt: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The value of each named part. The prompt alone takes some columns from `for_prompt`."""
        of_prompt = {**fields, **for_prompt} if for_prompt else fields
        return {use: self._value(use, of_prompt if use == "prompt" else fields) for use in self.parts}

    def _value(self, use: str, fields: Mapping[str, Any]) -> Any:
        def written(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            value = _look_up(fields, match[1])
            return "" if value is None else as_json_text(match[1], value)

        if use not in self._templates:
            return _look_up(fields, self.parts[use])
        template = self._template(use, fields)
        # The words around a blank answer do not make it an answer.
        is_blank_answer = use in ("response", "chosen", "rejected") and not any(_are_filled(template, fields) or [True])
        return "" if is_blank_answer else COLUMN_IN_TEMPLATE.sub(written, template)

    def _template(self, use: str, fields: Mapping[str, Any]) -> str:
        """The first of a part's alternatives that has no blank column, or else the last."""
        *earlier, last = self._templates.get(use, [f"{{{self.parts[use]}}}"])
        return next((x for x in earlier if all(_are_filled(x, fields))), last)


def _are_filled(template: str, fields: Mapping[str, Any]) -> list[bool]:
    return [(x := _look_up(fields, name)) is not _ABSENT and not is_blank(x) for name in _names_in(template)]


def _names_in(template: str) -> list[str]:
    return [name for name in COLUMN_IN_TEMPLATE.findall(template) if name]


def _look_up(fields: Mapping[str, Any], name: str) -> Any:
    """The value of a column, or of a path into one such as `answers.text.0`. `_ABSENT` if there is none."""
    if (whole := normalised(name)) in fields:
        return fields[whole]
    value: Any = fields
    for step in name.split("."):
        if isinstance(value, Mapping):
            value = normalise_keys(value).get(normalised(step), _ABSENT)
        elif isinstance(value, (list, tuple)) and _INDEX.fullmatch(step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
