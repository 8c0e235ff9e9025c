"""Another trainer's YAML file as nested dicts and lists, with command-line edits and `${...}` references applied."""

import os
import re
from collections.abc import Iterable
from typing import Any

import yaml

from anytune.errors import InputError, did_you_mean
from anytune.notices import abridged
from anytune.recipe.yaml_text import MOST_CHARACTERS, MOST_VALUES, AliasError, compose

# In torchtune, the key that names the class or function which a section configures.
COMPONENT = "_component_"
# The start of a reference with any backslashes before it, or the end of one.
_REFERENCE_MARK = re.compile(r"((?<!\\)\\*\$\{|\})")

Document = dict[str, Any]
# The steps of a dotted key.
_KeyPath = tuple[str, ...]


def construct(root: yaml.Node) -> Any:
    """The value of a YAML tree. Keys become text, aliases become copies, and a repeated key keeps its last value."""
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


def entry_of(container: Any, step: str) -> Any:
    """The value at one step of a dotted key. Raises LookupError if there is none."""
    if isinstance(container, list) and re.fullmatch(r"[0-9]{1,9}", step):
        return container[int(step)]
    return (container if isinstance(container, dict) else {})[step]


def edit(document: Document, edits: Iterable[str]) -> None:
    """Apply edits from the command line in place: `KEY=VALUE` sets a dotted key, and `~KEY` removes one."""
    for text in edits:
        key, equals, value = text.partition("=")
        path = re.sub(r"\[(\d+)\]", r".\1", key.removeprefix("~").strip()).split(".")
        if not (all(path) and (equals or key.startswith("~"))):
            raise InputError(f"'{text}' should be KEY=VALUE or ~KEY, as in model.lora_rank=16.")
        container: Any = document
        for step in path[:-1]:
            place = _index_in(container, step, text)
            if isinstance(container, dict) and container.get(place) is None:
                container[place] = {}
            container = container[place]
        place = _index_in(container, path[-1], text)
        if not key.startswith("~"):
            before = container.get(place) if isinstance(container, dict) else container[place]
            container[place] = _merged(before, _parse_value(value, text))
        elif isinstance(container, list) or place in container:
            del container[place]
        else:
            raise InputError(
                f"'{text}' removes a key that the recipe does not have.{did_you_mean(path[-1], container)}"
            )


def _index_in(container: Any, step: str, text: str) -> Any:
    """One step of the edit `text`, as a key of the dict or an index of the list `container`."""
    if isinstance(container, dict):
        return step
    if not isinstance(container, list):
        raise InputError(f"'{text}' cannot be applied: what stands before '{step}' is one value, and has no keys.")
    if step not in map(str, range(len(container))):
        raise InputError(
            f"'{text}' cannot be applied: '{step}' is no place in a list of {len(container)}. Count from 0."
        )
    return int(step)


def _parse_value(text: str, edit_text: str) -> Any:
    try:
        node = None if text == "None" else compose(text)
        return None if node is None else construct(node)
    except AliasError as error:
        raise InputError(f"The value in '{abridged(edit_text, 80)}' is too large: {error}. Write it out.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"The value in '{edit_text}' is not valid YAML. Put it in quotes, if it is text.") from None


def _merged(before: Any, value: Any) -> Any:
    if isinstance(before, dict) and isinstance(value, dict):
        return before | {key: _merged(before.get(key), entry) for key, entry in value.items()}
    # In torchtune, `dataset=X` is short for `dataset._component_=X`.
    if isinstance(before, dict) and COMPONENT in before and isinstance(value, str):
        return before | {COMPONENT: value}
    return value


def interpolate(document: Document) -> tuple[Document, set[str]]:
    """Fill in `${key}`, `${.sibling}` and `${oc.env:NAME,default}`. Also returns the keys that were referred to.

    This is the part of OmegaConf's syntax that torchtune's files use. OmegaConf itself puts no limit on how far
    references expand, and would run any resolver that the user's program has registered.
    """
    resolver = _Resolver(document)
    try:
        return resolver.resolve(document, ()), resolver.referenced
    except RecursionError:
        raise InputError(f"{resolver.key} refers back to itself through ${{...}}. Give it a value.") from None


class _Resolver:
    def __init__(self, document: Document) -> None:
        self.referenced: set[str] = set()
        # The key whose reference was looked up last, for messages.
        self.key = ""
        self._document, self._values, self._characters = document, 0, 0

    def resolve(self, value: Any, place: _KeyPath) -> Any:
        self._count(place, len(place[-1] if place else "") + (len(value) if isinstance(value, str) else 0), values=1)
        if isinstance(value, dict):
            return {key: self.resolve(entry, (*place, key)) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.resolve(entry, (*place, str(index))) for index, entry in enumerate(value)]
        return self._fill_in(value, place) if isinstance(value, str) else value

    def _count(self, place: _KeyPath, characters: int, values: int = 0) -> None:
        self._values += values
        self._characters += characters
        if self._values > 2 * MOST_VALUES or self._characters > MOST_CHARACTERS:
            raise InputError(f"{'.'.join(place)} grows without bound through ${{...}}. Give it a value.")

    def _fill_in(self, text: str, place: _KeyPath) -> Any:
        """Replace the references in one pass, so that what a reference gives is never taken for another."""
        # The pieces of the text, and then those of each reference that is open.
        stack: list[list[Any]] = [[]]
        for token in filter(None, _REFERENCE_MARK.split(text)):
            if token == "}" and len(stack) > 1:
                name = "".join(map(str, stack.pop()))
                stack[-1].append(found := self._look_up(name.strip(), place))
                self._count(place, len(str(found)))
                continue
            # Before '${', two backslashes stand for one, and one that is left over makes the '${' text.
            pairs, is_escaped = divmod(token.count("\\"), 2)
            if token.endswith("${") and not is_escaped:
                stack[-1].extend("\\" * pairs)
                stack.append([])
            elif "{" in token and len(stack) > 1:
                break
            else:
                stack[-1].append("\\" * pairs + "${" if token.endswith("${") else token)
        if len(stack) > 1:
            raise InputError(f"{'.'.join(place)} has a '${{' that is not closed. Close it, or write '\\${{' for text.")
        # A reference that stands alone keeps its type.
        return stack[0][0] if len(stack[0]) == 1 else "".join(map(str, stack[0]))

    def _look_up(self, name: str, place: _KeyPath) -> Any:
        self.key = key = ".".join(place)
        if name.startswith("oc.env:"):
            variable, comma, default = (part.strip() for part in name.removeprefix("oc.env:").partition(","))
            if not comma and variable not in os.environ:
                raise InputError(f"{key} needs the environment variable {variable}, which is not set.")
            return os.environ.get(variable, None if default == "null" else default.strip("'\""))
        if ":" in name:
            raise InputError(f"{key} has ${{{name}}}, but oc.env is the only resolver that is read. Give it a value.")
        levels_up = len(name) - len(name.lstrip("."))
        target = (*(place[:-levels_up] if levels_up else ()), *re.findall(r"[^.\[\]]+", name))
        value: Any = self._document
        is_resolved = False
        for depth, step in enumerate(target):
            if isinstance(value, str) and not is_resolved:
                value, is_resolved = self.resolve(value, target[:depth]), True
            try:
                value = entry_of(value, step)
            except LookupError:
                hint = did_you_mean(step, value) if isinstance(value, dict) else ""
                raise InputError(f"{key} has ${{{name}}}, but the recipe has no such key.{hint}") from None
        self.referenced.add(".".join(target))
        return value if is_resolved else self.resolve(value, target)
