"""Another trainer's nested YAML, with the `key=value` and `~key` edits of its command line."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from anytune.errors import InputError, did_you_mean
from anytune.notices import abridged
from anytune.recipe.yaml_text import AliasError, compose

COMPONENT = "_component_"

Document = dict[str, Any]


def construct(root: yaml.Node) -> Any:
    """Keys become text, and aliases become copies. A key that is set twice keeps its last value."""
    loader = yaml.SafeLoader("")

    def built(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            # YAML would read the folder 2024-05-01 as a date, and the commit 0123456 as an octal number.
            is_text = node.tag.endswith(":timestamp") or re.fullmatch(r"0\d+", node.value)
            return node.value if is_text else loader.construct_object(node)
        if node.tag not in (loader.DEFAULT_MAPPING_TAG, loader.DEFAULT_SEQUENCE_TAG):
            loader.construct_undefined(node)
        if not isinstance(node, yaml.MappingNode):
            return [built(entry) for entry in node.value]
        merged = yaml.MappingNode(node.tag, list(node.value))
        loader.flatten_mapping(merged)
        return {str(key.value): built(value) for key, value in merged.value}

    return built(root)


def entry_of(holder: Any, step: str) -> Any:
    """The value at one step of a dotted key. Raises LookupError if there is none."""
    if isinstance(holder, list) and re.fullmatch(r"[0-9]{1,9}", step):
        return holder[int(step)]
    return (holder if isinstance(holder, dict) else {})[step]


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
        node = None if text == "None" else compose(text)
        return None if node is None else construct(node)
    except AliasError as error:
        raise InputError(f"The value in '{abridged(whole, 80)}' is too large: {error}. Write it out.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"The value in '{whole}' is not valid YAML. Put it in quotes, if it is text.") from None


def _merged(before: Any, value: Any) -> Any:
    if isinstance(before, dict) and isinstance(value, dict):
        return before | {key: _merged(before.get(key), entry) for key, entry in value.items()}
    # In torchtune, `dataset=X` is short for `dataset._component_=X`.
    if isinstance(before, dict) and COMPONENT in before and isinstance(value, str):
        return before | {COMPONENT: value}
    return value
