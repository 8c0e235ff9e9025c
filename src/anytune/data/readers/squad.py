"""SQuAD's original layout, which nests questions in paragraphs and those in articles, as a row for each question."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anytune.data.readers.rows import Item, Origin, Row

_LEVELS = ("data", "paragraphs", "qas")


def by_question(items: Iterable[Item]) -> Iterator[Item]:
    """Items of any other layout pass unchanged."""
    for item in items:
        if isinstance(item, Row) and _holds_questions(item.fields):
            place = f"{item.origin}, question"
            for number, fields in enumerate(_questions(item.fields), start=1):
                yield Row(Origin(place, number), fields)
        else:
            yield item


def _members(fields: Mapping[str, Any]) -> tuple[str, list[dict[str, Any]]]:
    """The name of the next level down and its objects. The name is empty if there is no such level."""
    for level in _LEVELS:
        members = fields.get(level)
        if isinstance(members, list) and all(isinstance(member, dict) for member in members):
            return level, members
    return "", []


def _holds_questions(fields: Mapping[str, Any]) -> bool:
    level, members = _members(fields)
    if level == "qas":
        return "context" in fields and all("question" in member for member in members)
    return any(map(_holds_questions, members)) or (level == "paragraphs" and not members and len(fields) <= 2)


def _questions(fields: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    level, members = _members(fields)
    own = {name: value for name, value in fields.items() if name not in (level, "version")}
    if not level:
        # These are the wrong answers that make an unanswerable question hard.
        own.pop("plausible_answers", None)
        yield own
    for member in members:
        for question in _questions(member):
            yield own | question
