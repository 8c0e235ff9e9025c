"""Reads the parts of a message: its texts, images, reasoning, tool calls and results, and a row's tool definitions.

The formats are those of OpenAI, ShareGPT, Anthropic, Gemini, Bedrock and xLAM.
"""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.conversations import IMAGE_MARK, Call, RowError, Turn
from anytune.data.media import NO_AUDIO_OR_VIDEO, is_media_part, media_field
from anytune.data.shapes.images import is_image_part, names_in, without_lone_tags
from anytune.data.shapes.masks import TURN_MARKS, Piece, is_trained, split_by_detail
from anytune.data.shapes.values import as_json_text, as_text, checked_json, is_blank, normalise_keys, parsed

# The kind of each part's `type` or key. Names have no underscores, since Gemini and Bedrock write camelCase.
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

_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_WRAPPERS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema")
_IDS = ("id", "tooluseid")
_CALL_FIELDS = {"name", "type", "index", *_IDS, *TURN_MARKS}
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


@dataclass
class Parts:
    """The content of one message, sorted by kind."""

    texts: list[Piece] = field(default_factory=list)
    thoughts: list[Piece] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # Anthropic, Gemini and Bedrock put tools' results in the user's message.
    results: list[Turn] = field(default_factory=list)
    # The name of the image at each IMAGE_MARK in `texts`. It is "" where a column of the row is to give it.
    images: list[str] = field(default_factory=list)

    def add_images(self, names: list[str], at: int) -> None:
        """Puts images before or after all other pieces: `at` is 0, or the number of pieces."""
        self.texts.insert(at, (IMAGE_MARK * len(names), True))
        self.images = self.images + names if at else names + self.images

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.texts)


def read_parts(key: str, content: Any, is_question: bool = False) -> Parts:
    """Reads a message's content, which is a text or a list of parts. `key` is its field's name, for errors."""
    if not isinstance(content, (list, tuple)):
        return Parts([(as_text(key, content), True)])
    parts, indices = Parts(), []
    for part in content:
        given = normalise_keys(part) if isinstance(part, Mapping) else {"text": part}
        fields = {name.replace("_", ""): value for name, value in given.items() if value is not None}
        name = media_field(given) or as_text("type", given.get("type") or _named_by_key(fields)).lower()
        if is_image_part(name, given):
            if not is_question:
                raise RowError(f"a part of '{key}' is an image, which only a user's turn can have")
            parts.add_images((names_in(name, given) or names_in(name, given.get(name))) or [""], len(parts.texts))
            indices += [index] if isinstance(index := given.get("index"), int) else []
            # Gemini's and Qwen's parts have no type, and one may hold both an image and a text.
            if is_blank(given.get("text")):
                continue
            name = "text"
        if (kind := _KINDS.get(name.replace("_", ""))) is None:
            raise RowError(f"a part of '{key}' is of type {reprlib.repr(name)}, and {NO_AUDIO_OR_VIDEO}")
        body, trains = fields.get(name.replace("_", "")), is_trained(given)
        if kind == "call":
            parts.calls += [replace(x, is_trained=trains and x.is_trained) for x in read_calls(name, body or part)]
        elif kind == "result":
            parts.results.append(_result(normalise_keys(body) if isinstance(body, Mapping) else given))
        elif kind == "reasoning" or fields.get("thought") is True:
            parts.thoughts.append((_text_of(name, fields if body is None else body), trains))
        elif kind == "text":
            text = as_text("text", first_of(fields, ("text", "value", "content", "refusal")))
            parts.texts += [(piece, trains and flag) for piece, flag in split_by_detail([(text, True)], given)]
    if "" in parts.images and indices != sorted(indices):
        raise RowError(f"the image parts of '{key}' have the indices {indices}. List the images in the parts' order")
    if parts.images:
        parts.texts = [(without_lone_tags(text), flag) for text, flag in parts.texts]
    return parts


def _named_by_key(fields: Mapping[str, Any]) -> str:
    """The kind of a part that has no `type`, and names its kind with a key."""
    known = [name for name in fields if name in _KINDS and not is_blank(fields[name])]
    return next(iter(known), "text" if "text" in fields else next(iter(fields), "text"))


def _text_of(name: str, body: Any) -> str:
    """The text of a reasoning part, which Bedrock nests."""
    while isinstance(body, Mapping):
        body = first_of(normalise_keys(body), ("text", "reasoningtext", "reasoning_text"))
    return as_text(name, body)


def _result(fields: Mapping[str, Any]) -> Turn:
    content = first_of(fields, ("content", "response"))
    if isinstance(content, list) and all(isinstance(x, Mapping) for x in content) and "content" in fields:
        texts = (as_json_text("json", x["json"]) if "json" in x else read_parts("content", [x]).text for x in content)
        content = "".join(texts)
    name, call_id = (first_of(fields, keys) for keys in (("name",), ("tool_use_id", "tooluseid", "id")))
    return Turn("tool", result_text("content", content), name=optional_text(name), call_id=optional_text(call_id))


def result_text(key: str, content: Any) -> str:
    """A tool's result as text. It is written as JSON, unless it is a list of text parts or has media."""
    entries = content if isinstance(content, list) else []
    is_text = entries and all(isinstance(x, dict) and x.keys() == {"type", "text"} for x in entries)
    if is_text or any(map(is_media_part, entries)):
        return read_parts(key, content).text
    return "" if content is None else as_json_text(key, content)


def system_text(name: str, value: Any) -> str:
    """A system prompt's text, from a string, Bedrock's list of parts or Gemini's message."""
    if isinstance(value, str) and _PARTS_IN_A_CELL.match(value):
        value = parsed(name, value)
    if isinstance(value, Mapping):
        value = first_of(normalise_keys(value), ("parts", "content", "text")) or value
    parts = read_parts(name, value)
    return "\n".join(text for text, _ in parts.texts)


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """The value of the first of these keys that is not null, or None."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def optional_text(value: Any) -> str | None:
    return None if is_blank(value) else as_text("name", value)


def _objects(name: str, value: Any) -> list[Mapping[str, Any]]:
    """Reads one object or a list of objects. The list, and each object, may be JSON in a string."""
    value = None if is_blank(value) else parsed(name, value)
    entries = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    objects = [parsed(name, entry) for entry in entries]
    if not all(isinstance(entry, Mapping) for entry in objects):
        raise RowError(f"'{name}' should be a list of objects, but is {reprlib.repr(value)}")
    return objects


def _function(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    return entry["function"] if isinstance(entry.get("function"), Mapping) else entry


def _declared(name: str, entries: list[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Yields tool definitions without Gemini's and Bedrock's wrappers, and with their schema under "parameters"."""
    for entry in entries:
        if "name" not in entry and (wrapper := next((key for key in _WRAPPERS if key in entry), "")):
            yield from _declared(name, _objects(name, entry[wrapper]))
        elif key := next((key for key in _SCHEMAS if isinstance(entry.get(key), Mapping)), ""):
            yield {k: x for k, x in entry.items() if k != key} | {"parameters": entry[key].get("json", entry[key])}
        elif entry.keys() != {"functionCallingConfig"}:
            yield entry


def with_schema(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Converts xLAM's parameters, which are listed by name with Python's types, to a JSON schema."""
    given = tool["function"].get("parameters")
    is_by_name = isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values())
    if not is_by_name or "properties" in given:
        return tool
    kinds = {name: str(x.get("type", "str")).lower() for name, x in given.items()}
    properties = {name: {**x, "type": _json_type(kinds[name])} for name, x in given.items()}
    required = [name for name, x in given.items() if "optional" not in kinds[name] and "default" not in x]
    schema = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": {**tool["function"], "parameters": schema}}


def _json_type(annotation: str) -> str:
    kinds = (_JSON_TYPES.get(word, word) for word in re.findall("[a-z]+", annotation))
    return next((kind for kind in kinds if kind in _JSON_TYPES.values()), "string")


def read_tools(name: str, value: Any) -> tuple[Mapping[str, Any], ...]:
    """A row's tool definitions, in OpenAI's format."""
    tools = []
    for tool in _declared(name, checked_json(name, _objects(name, value))):
        if not isinstance(_function(tool).get("name"), str):
            raise RowError(f"a tool in '{name}' has no 'name': {reprlib.repr(tool)}")
        if _function(tool) is tool:
            tool = {"type": "function", "function": {key: x for key, x in tool.items() if key != "type"}}
        tools.append(tool)
    return tuple(tools)


def read_calls(name: str, value: Any) -> tuple[Call, ...]:
    return tuple(_call(name, normalise_keys(entry)) for entry in _objects(name, value))


def _call(name: str, entry: Mapping[str, Any]) -> Call:
    function = normalise_keys(_function(entry))
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RowError(f"a call in '{name}' has no 'name': {reprlib.repr(entry)}")
    given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    others = [key for key, x in function.items() if key not in _CALL_FIELDS and not is_blank(x)]
    if others and function.keys().isdisjoint(_ARGUMENTS):
        raise RowError(f"a call in '{name}' has '{others[0]}', but no 'arguments'")
    if not isinstance(arguments := parsed("arguments", given), Mapping):
        raise RowError(f"'arguments' should be an object, but is {reprlib.repr(given)}")
    identifier = next((as_text(key, entry[key]) for key in _IDS if not is_blank(entry.get(key))), None)
    return Call(as_text("name", function["name"]), checked_json("arguments", arguments), identifier, is_trained(entry))
