"""Another trainer's nested YAML, with the `key=value` and `~key` edits of its command line."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from anytune.errors import InputError, did_you_mean

COMPONENT = "_component_"
# Aliases and ${...} can make a small file stand for an endless one.
MOST_VALUES = 20_000

Document = dict[str, Any]


def construct(root: yaml.Node, repeated: list[str]) -> Any:
    """Keys become text. One that is set twice keeps its last value, as Axolotl has it, and is added to `repeated`."""
    loader, values = yaml.SafeLoader(""), 0

    def built(node: yaml.Node) -> Any:
        nonlocal values
        if (values := values + 1) > MOST_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it stands for more than {MOST_VALUES:,} values")
        if isinstance(node, yaml.ScalarNode):
            # YAML would read the folder 2024-05-01 as a date, and the commit 0123456 as an octal number.
            is_text = node.tag.endswith(":timestamp") or re.fullmatch(r"0\d+", node.value)
            return node.value if is_text else loader.construct_object(node)
        if node.tag not in (loader.DEFAULT_MAPPING_TAG, loader.DEFAULT_SEQUENCE_TAG):
            loader.construct_undefined(node)
        if not isinstance(node, yaml.MappingNode):
            return [built(entry) for entry in node.value]
        own = [str(key.value) for key, _ in node.value]
        repeated.extend(key for key in dict.fromkeys(own) if own.count(key) > 1)
        merged = yaml.MappingNode(node.tag, list(node.value))
        loader.flatten_mapping(merged)
        return {str(key.value): built(value) for key, value in merged.value}

    return built(root)


def edit(document: Document, edits: Iterable[str]) -> None:
    for text in edits:
        key, equals, value = text.partition("=")
        path = re.sub(r"\[(\d+)\]", r".\1", key.removeprefix("~").strip()).split(".")
        if not (all(path) and (equals or key.startswith("~"))):
            raise InputError(f"'{text}' should be KEY=VALUE or ~KEY, as in model.lora_rank=16.")
        holder: Any = document
        for step in path[:-1]:
            place = _place(holder, step, text)
            if isinstance(holder, dict) and holder.get(place) is None:
                holder[place] = {}
            holder = holder[place]
        place = _place(holder, path[-1], text)
        if not key.startswith("~"):
            before = holder.get(place) if isinstance(holder, dict) else holder[place]
            holder[place] = _merged(before, _value(value, text))
        elif isinstance(holder, list) or place in holder:
            del holder[place]
        else:
            raise InputError(f"'{text}' removes a key that the recipe does not have.{did_you_mean(path[-1], holder)}")


def _place(holder: Any, step: str, text: str) -> Any:
    if isinstance(holder, dict):
        return step
    if not isinstance(holder, list):
        raise InputError(f"'{text}' cannot be applied: what stands before '{step}' is one value, and has no keys.")
    if step not in map(str, range(len(holder))):
        raise InputError(f"'{text}' cannot be applied: '{step}' is no place in a list of {len(holder)}. Count from 0.")
    return int(step)


def _value(text: str, whole: str) -> Any:
    try:
        node = None if text == "None" else yaml.compose(text, yaml.SafeLoader)
        return None if node is None else construct(node, [])
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"The value in '{whole}' is not valid YAML. Put it in quotes, if it is text.") from None


def _merged(before: Any, value: Any) -> Any:
    if isinstance(before, dict) and isinstance(value, dict):
        return before | {key: _merged(before.get(key), entry) for key, entry in value.items()}
    # In torchtune, `dataset=X` is short for `dataset._component_=X`.
    if isinstance(before, dict) and COMPONENT in before and isinstance(value, str):
        return before | {COMPONENT: value}
    return value
