"""Tool definitions and calls, as OpenAI, ShareGPT, Anthropic, Gemini, Bedrock and xLAM write them."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from anytune.data.conversations import Call, RowError
from anytune.data.shapes.masks import TURN_MARKS, is_trained
from anytune.data.shapes.values import as_text, by_plain_name, checked_json, is_blank, parsed

_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_WRAPPERS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")
_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema")
_IDS = ("id", "tooluseid")
_JSON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_JSON_TYPES |= dict.fromkeys(("list", "tuple", "set"), "array")


def _objects(name: str, value: Any) -> list[Mapping[str, Any]]:
    """One object or a list of them. The list, and each object, may be JSON in a string."""
    value = None if is_blank(value) else parsed(name, value)
    entries = value if isinstance(value, (list, tuple)) else [] if value is None else [value]
    objects = [parsed(name, entry) for entry in entries]
    if not all(isinstance(entry, Mapping) for entry in objects):
        raise RowError(f"'{name}' should be a list of objects, but is {reprlib.repr(value)}")
    return objects


def _function(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    return entry["function"] if isinstance(entry.get("function"), Mapping) else entry


def _declared(name: str, entries: list[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Gemini and Bedrock wrap their definitions, and Bedrock and Anthropic have another word for the parameters."""
    for entry in entries:
        if wrapper := next((key for key in _WRAPPERS if key in entry), "") * ("name" not in entry):
            yield from _declared(name, _objects(name, entry[wrapper]))
        elif key := next((key for key in _SCHEMAS if isinstance(entry.get(key), Mapping)), ""):
            yield {k: x for k, x in entry.items() if k != key} | {"parameters": entry[key].get("json", entry[key])}
        elif entry.keys() != {"functionCallingConfig"}:
            yield entry


def with_schema(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """xLAM lists a tool's parameters by name, with Python's types, where templates read a JSON schema."""
    given = tool["function"].get("parameters")
    if (
        not isinstance(given, Mapping)
        or not all(isinstance(x, Mapping) for x in given.values())
        or "properties" in given
    ):
        return tool
    kinds = {name: str(x.get("type", "str")).lower() for name, x in given.items()}
    properties = {name: {**x, "type": _json_type(kinds[name])} for name, x in given.items()}
    required = [name for name, x in given.items() if "optional" not in kinds[name] and "default" not in x]
    schema = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": {**tool["function"], "parameters": schema}}


def _json_type(annotation: str) -> str:
    words = re.findall("[a-z]+", annotation)
    return next(
        (_JSON_TYPES.get(word, word) for word in words if word in {*_JSON_TYPES, *_JSON_TYPES.values()}), "string"
    )


def read_tools(name: str, value: Any) -> tuple[Mapping[str, Any], ...]:
    tools = []
    for tool in _declared(name, checked_json(name, _objects(name, value))):
        if not isinstance(_function(tool).get("name"), str):
            raise RowError(f"a tool in '{name}' has no 'name': {reprlib.repr(tool)}")
        if _function(tool) is tool:
            tool = {"type": "function", "function": {key: x for key, x in tool.items() if key != "type"}}
        tools.append(tool)
    return tuple(tools)


def read_calls(name: str, value: Any) -> tuple[Call, ...]:
    return tuple(_call(name, by_plain_name(entry)) for entry in _objects(name, value))


def _call(name: str, entry: Mapping[str, Any]) -> Call:
    function = by_plain_name(_function(entry))
    if not isinstance(function.get("name"), str) or not function["name"].strip():
        raise RowError(f"a call in '{name}' has no 'name': {reprlib.repr(entry)}")
    given: Any = next(filter(None, map(function.get, _ARGUMENTS)), {})
    others = [
        key
        for key, x in function.items()
        if key not in ("name", "type", "index", *_IDS, *TURN_MARKS) and not is_blank(x)
    ]
    if others and function.keys().isdisjoint(_ARGUMENTS):
        raise RowError(f"a call in '{name}' has '{others[0]}', but no 'arguments'")
    if not isinstance(arguments := parsed("arguments", given), Mapping):
        raise RowError(f"'arguments' should be an object, but is {reprlib.repr(given)}")
    identifier = next((as_text(key, entry[key]) for key in _IDS if not is_blank(entry.get(key))), None)
    return Call(as_text("name", function["name"]), checked_json("arguments", arguments), identifier, is_trained(entry))
