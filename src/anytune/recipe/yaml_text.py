"""Reads untrusted YAML, whose aliases can make a small text expand without bound."""

from collections.abc import Iterator
from typing import Any

import yaml

# The most that all the aliases of one text may add to it.
MOST_VALUES, MOST_CHARACTERS = 20_000, 2_000_000


class AliasError(yaml.YAMLError):
    """The text is valid YAML, but too large once its aliases are written out."""


def compose(text: str | bytes) -> yaml.Node | None:
    """Parse the text into a tree of nodes that is safe to walk. From bytes, YAML detects UTF-8 or UTF-16."""
    root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    seen: set[int] = set()
    waiting, values, characters = [root] if root else [], 0, 0
    while waiting:
        node = waiting.pop()
        is_repeat = id(node) in seen
        seen.add(id(node))
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value) if is_repeat else 0
        else:
            below = [x for pair in node.value for x in pair] if isinstance(node, yaml.MappingNode) else node.value
            values += len(below) if is_repeat else 0
            waiting += below
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            amount = f"{MOST_VALUES:,} values" if values > MOST_VALUES else f"{MOST_CHARACTERS:,} characters"
            raise AliasError(f"its aliases (*name) stand for more than {amount}")
    return root


def repeated_keys(node: yaml.Node) -> Iterator[yaml.Node]:
    """Each key that repeats an earlier key of its mapping. YAML readers differ on which value counts."""
    if isinstance(node, yaml.MappingNode):
        seen: set[str] = set()
        for key, value in node.value:
            if str(key.value) in seen:
                yield key
            seen.add(str(key.value))
            yield from repeated_keys(value)
    elif isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            yield from repeated_keys(entry)


def load(text: str | bytes) -> Any:
    """As `yaml.safe_load`, but it raises `AliasError`, which is a `YAMLError`, before memory can run out."""
    root = compose(text)
    return None if root is None else yaml.SafeLoader("").construct_document(root)
