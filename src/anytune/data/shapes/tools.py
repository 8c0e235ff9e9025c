"""Tool definitions and calls, as OpenAI, its older API and ShareGPT write them."""

import reprlib
from collections.abc import Mapping
from typing import Any

from anytune.data.conversations import Call, RowError
from anytune.data.shapes.values import as_text, by_plain_name, checked_json, is_blank, parsed

_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")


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


def read_tools(name: str, value: Any) -> tuple[Mapping[str, Any], ...]:
    tools = []
    for tool in checked_json(name, _objects(name, value)):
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
    others = [key for key, x in function.items() if key not in ("name", "id", "type", "index") and not is_blank(x)]
    if others and function.keys().isdisjoint(_ARGUMENTS):
        raise RowError(f"a call in '{name}' has '{others[0]}', but no 'arguments'")
    if not isinstance(arguments := parsed("arguments", given), Mapping):
        raise RowError(f"'arguments' should be an object, but is {reprlib.repr(given)}")
    identifier = None if is_blank(entry.get("id")) else as_text("id", entry["id"])
    return Call(as_text("name", function["name"]), checked_json("arguments", arguments), identifier)
