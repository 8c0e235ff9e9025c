"""Turns each row into a conversation or a plain text, and says how it read it."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from anytune.data.conversations import Conversation, PlainText, Role, RowError, Turn
from anytune.data.media import TEXT_ALONE, media_field, placeholder_in
from anytune.data.readers.rows import plain_name
from anytune.data.shapes.alpaca import task_of, with_preamble
from anytune.data.shapes.columns import Columns
from anytune.data.shapes.detection import KNOWN_COLUMNS, detect
from anytune.data.shapes.tools import read_tools
from anytune.data.shapes.turns import TurnReader, answer, refuse_media
from anytune.data.shapes.values import as_text, by_plain_name, is_blank, parsed
from anytune.errors import did_you_mean

MAPPED = "the named columns"
_MOST_NAMED = 20
_MESSAGES_IN_A_CELL = re.compile(
    r"""\[\s*\{\s*(?=["'](?:role|content)["'])(?=.*?["']role["']:\s*["'](?:system|user|assistant)["'])""", re.DOTALL
)


class ShapeError(RowError):
    """The row's columns make no shape, which as a rule is so of the whole file."""


@dataclass(frozen=True, slots=True)
class Meaning:
    item: Conversation | PlainText
    shape: str
    # The columns, and keys of turns, that hold something and are not used.
    unused: set[str]
    is_chat: bool = False


class Interpreter:
    def __init__(
        self,
        columns: Mapping[str, str] | None,
        system: str | None,
        preamble: bool = False,
        template_is_alpaca: bool = False,
    ) -> None:
        given = columns or {}
        self._columns, self._turns = Columns(given), TurnReader(given.get("role"), given.get("content"))
        self._system, self._preamble, self._template_is_alpaca = system, preamble, template_is_alpaca
        self.maps_columns = bool(self._columns.names)
        self.known_columns = KNOWN_COLUMNS | set(map(plain_name, self._columns.names))

    def interpret(self, row: Mapping[str, Any]) -> Meaning:
        fields = by_plain_name(row)
        missing = self._columns.missing(fields)
        mapped = {} if missing else self._columns.fill(fields)
        used = self._columns.used(fields) if mapped else set()
        filled = frozenset(name for name, value in fields.items() if not is_blank(value))
        blank = frozenset(fields) - filled
        shape = detect(filled - used, blank - used, frozenset(mapped))
        # Another file may have a shape of its own, but half of the named columns is a mistake.
        if missing and (shape is None or self._columns.used(fields) & set(shape.columns.values())):
            raise ShapeError(self.lack_of_column(row))
        # To name the column that trains is to choose what is left out.
        if mapped.keys().isdisjoint({"messages", "response", "text"}):
            refuse_media(fields, ". If the answers do not depend on it, name the text columns with --columns")
        if shape is None:
            raise ShapeError(_why_no_shape(row, mapped))
        parts = {part: (name, fields[name]) for part, name in shape.columns.items()}
        parts |= {part: (self._columns.parts[part], value) for part, value in mapped.items()}
        left = filled - used - set(shape.columns.values())
        unused = {str(name) for name in row if plain_name(str(name)) in left} if left else set()
        item = PlainText(as_text(*parts["text"])) if "text" in parts else self._conversation(parts, unused)
        prompts = [turn.content for turn in item.turns if turn.role == "user"] if isinstance(item, Conversation) else ()
        if tag := placeholder_in(prompts, has_media=bool(mapped and media_field(fields))):
            raise RowError(f"a prompt has the placeholder {tag}, and {TEXT_ALONE}")
        return Meaning(item, MAPPED if mapped else shape.name, unused, "messages" in parts)

    def lack_of_column(self, row: Mapping[str, Any]) -> str:
        name = self._columns.missing(by_plain_name(row))[0]
        hint = did_you_mean(name, map(str, row))
        return f"columns names '{name}', but the row has {_listed(row)}.{hint}".removesuffix(".")

    def _conversation(self, parts: Mapping[str, tuple[str, Any]], unused: set[str]) -> Conversation:
        def optional(part: str) -> str:
            return "" if part not in parts or parts[part][1] is None else as_text(*parts[part])

        if "messages" in parts:
            turns = self._turns.read(*parts["messages"], unused)
        else:
            if "instruction" in parts:
                prompt = [Turn("user", self._alpaca(as_text(*parts["instruction"]), optional("input")))]
            else:
                prompt = [replace(turn, use="context") for turn in self._said("user", *parts["prompt"], unused)]
            response = self._said("assistant", *parts["response"], unused, optional("reasoning"))
            turns = [*_history(*parts.get("history", ("", None))), *prompt, *response]
        if all(turn.role != "system" for turn in turns):
            if (system := optional("system") or self._system) is not None:
                turns.insert(0, Turn("system", system))
        elif optional("system") not in ("", turns[0].content):
            unused.add(parts["system"][0])
        tools = read_tools(*parts["tools"]) if "tools" in parts else ()
        # Hermes' data has the column, and has also written it into the system prompt.
        listed = turns[0].content.partition("<tools>")[2] if turns[0].role == "system" else ""
        if tools and all(tool["function"]["name"] in listed for tool in tools):
            tools = ()
            unused.add(parts["tools"][0])
        return Conversation(tuple(turns), tools)

    def _said(self, role: Role, name: str, value: Any, unused: set[str], reasoning: str = "") -> list[Turn]:
        is_list = isinstance(value, (list, tuple)) and value and all(isinstance(x, Mapping) for x in value)
        if is_list or (isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value)):
            unused.update(["reasoning"] * bool(reasoning))
            return self._turns.read(name, value, unused)
        if isinstance(value, (Mapping, list, tuple)):
            part = "prompt" if role == "user" else "response"
            raise RowError(
                f"'{name}' should be text, but is {reprlib.repr(value)}. Pass --columns '{part}={{{name}}}' to write "
                f"it as JSON, or name a part of it, as in '{part}={name}.KEY'"
            )
        text = as_text(name, value)
        return [Turn(role, text) if role == "user" else answer(text, reasoning)]

    def _alpaca(self, instruction: str, given: str) -> str:
        if self._template_is_alpaca:
            return task_of(instruction, given)
        return (
            with_preamble(instruction, given) if self._preamble else instruction + f"\n\n{given}" * bool(given.strip())
        )


def _history(name: str, value: Any) -> list[Turn]:
    pairs = [] if is_blank(value) else parsed(name, value)
    if not isinstance(pairs, (list, tuple)) or not all(isinstance(x, (list, tuple)) and len(x) == 2 for x in pairs):
        raise RowError(f"'{name}' should be a list of [prompt, response] pairs, but is {reprlib.repr(value)}")
    return [turn for ask, reply in pairs for turn in (Turn("user", as_text(name, ask)), answer(as_text(name, reply)))]


def _listed(row: Mapping[str, Any]) -> str:
    names = [reprlib.repr(str(name)) + " (null)" * (value is None) for name, value in list(row.items())[:_MOST_NAMED]]
    return ", ".join(names) + " and more" * (len(row) > _MOST_NAMED) or "no columns"


def _why_no_shape(row: Mapping[str, Any], mapped: Mapping[str, Any]) -> str:
    if mapped:
        lack = "prompt" if mapped.keys().isdisjoint({"prompt", "instruction"}) else "response"
        return f"columns gives no {lack}, and the row has {_listed(row)}. Add {lack}=COLUMN to it"
    lists = [name for name, x in row.items() if isinstance(x, list) and x and isinstance(x[0], Mapping)]
    texts = [name for name, x in row.items() if isinstance(x, str) and not plain_name(str(name)).endswith("id")]
    if lists:
        flag = f"messages={lists[0]}"
    elif len(row) == 1:
        flag = f"text={next(iter(row))}"
    else:
        flag = "prompt={},response={}".format(*[*texts, *(x for x in row if x not in texts), "COLUMN", "COLUMN"])
    return (
        f'its columns are {_listed(row)}, which make no shape that anytune knows. Name them, as in --columns "{flag}"'
    )
