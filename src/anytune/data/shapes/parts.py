"""A message's content as a list of parts, as OpenAI, Anthropic, Gemini and Bedrock write it."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.conversations import Call, RowError, Turn
from anytune.data.media import TEXT_ALONE, is_media_part, media_field
from anytune.data.shapes.masks import Piece, detailed, is_trained
from anytune.data.shapes.tools import read_calls
from anytune.data.shapes.values import as_json_text, as_text, by_plain_name, is_blank, parsed

# Without underscores, since Gemini and Bedrock write camelCase. A part has its kind as its `type`, or as a key.
_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "refusal"), "text"),
    **dict.fromkeys(("reasoningcontent", "thinking", "reasoning"), "reasoning"),
    **dict.fromkeys(("functioncall", "tooluse", "toolcall"), "call"),
    **dict.fromkeys(("functionresponse", "toolresult"), "result"),
    "cachepoint": "nothing",
}
_PARTS_IN_A_CELL = re.compile(
    r"""\[\s*\{\s*["'](text|type)["']\s*:|\{\s*["'](role|parts)["']\s*:.*parts|\{\s*["']parts"""
)


@dataclass
class Parts:
    texts: list[Piece] = field(default_factory=list)
    thoughts: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # Anthropic, Gemini and Bedrock put tools' results in the user's message.
    results: list[Turn] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.texts)


def read_parts(key: str, content: Any) -> Parts:
    if not isinstance(content, (list, tuple)):
        return Parts([(as_text(key, content), True)])
    parts = Parts()
    for part in content:
        given = by_plain_name(part) if isinstance(part, Mapping) else {"text": part}
        fields = {name.replace("_", ""): value for name, value in given.items() if value is not None}
        name = media_field(given) or as_text("type", given.get("type") or _named_by_key(fields)).lower()
        if (kind := _KINDS.get(name.replace("_", ""))) is None:
            raise RowError(f"a part of '{key}' is of type {reprlib.repr(name)}, and {TEXT_ALONE}")
        body, trains = fields.get(name.replace("_", "")), is_trained(given)
        if kind == "call":
            parts.calls += [replace(x, is_trained=trains and x.is_trained) for x in read_calls(name, body or part)]
        elif kind == "result":
            parts.results.append(_result(by_plain_name(body) if isinstance(body, Mapping) else given))
        elif kind == "reasoning" or fields.get("thought") is True:
            parts.thoughts.append((_text_of(name, fields if body is None else body), trains))
        elif kind == "text":
            text = as_text("text", first_of(fields, ("text", "value", "content", "refusal")))
            parts.texts += [(piece, trains and flag) for piece, flag in detailed([(text, True)], given)]
    return parts


def _named_by_key(fields: Mapping[str, Any]) -> str:
    known = [name for name in fields if name in _KINDS and not is_blank(fields[name])]
    return next(iter(known), "text" if "text" in fields else next(iter(fields), "text"))


def _text_of(name: str, body: Any) -> str:
    """Bedrock nests a reasoning's text."""
    while isinstance(body, Mapping):
        body = first_of(by_plain_name(body), ("text", "reasoningtext", "reasoning_text"))
    return as_text(name, body)


def _result(fields: Mapping[str, Any]) -> Turn:
    content = first_of(fields, ("content", "response"))
    if isinstance(content, list) and all(isinstance(x, Mapping) for x in content) and "content" in fields:
        texts = (as_json_text("json", x["json"]) if "json" in x else read_parts("content", [x]).text for x in content)
        content = "".join(texts)
    name, call_id = (first_of(fields, keys) for keys in (("name",), ("tool_use_id", "tooluseid", "id")))
    return Turn("tool", result_text("content", content), name=optional_text(name), call_id=optional_text(call_id))


def result_text(key: str, content: Any) -> str:
    """A tool's result is data, unless it is a list of text parts or has a picture among them."""
    entries = content if isinstance(content, list) else []
    is_text = entries and all(isinstance(x, dict) and x.keys() == {"type", "text"} for x in entries)
    if is_text or any(map(is_media_part, entries)):
        return read_parts(key, content).text
    return "" if content is None else as_json_text(key, content)


def system_text(name: str, value: Any) -> str:
    """A system prompt as text, as Bedrock's list of parts, or as Gemini's message."""
    if isinstance(value, str) and _PARTS_IN_A_CELL.match(value):
        value = parsed(name, value)
    if isinstance(value, Mapping):
        value = first_of(by_plain_name(value), ("parts", "content", "text")) or value
    parts = read_parts(name, value)
    return "\n".join(text for text, _ in parts.texts)


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def optional_text(value: Any) -> str | None:
    return None if is_blank(value) else as_text("name", value)
