"""A prompt from the columns that carry its task: an instruction, a context, a question and an input."""

from collections.abc import Mapping
from typing import Any

from anytune.data.shapes.names import CHATS, CONTEXTS, has_words, is_copied, is_rendering
from anytune.data.shapes.values import as_json_text, as_text

# In the order in which they are written.
_ORDER = ("instruction", *CONTEXTS, *CHATS, "text", "prompt", "problem", "question", "query", "input")
# Any other column that only ever holds a single word has ids or files' names.
_NEVER_IDS = ("instruction", "context", "passage", "question", "input")
_MAY_BE_RENDERED = ("text", "prompt")


def passage_text(name: str, value: Any) -> str:
    """Passages stand apart by a blank line, and anything else that is nested is written as JSON."""
    is_passages = name != "input" and isinstance(value, (list, tuple)) and all(isinstance(x, str) for x in value)
    return "\n\n".join(as_text(name, x) for x in value) if is_passages else as_json_text(name, value)


def take_passages(free: dict[str, Any], names: tuple[str, ...], said: str, worded: frozenset[str]) -> dict[str, str]:
    """The texts in these columns that `said` does not have yet. The columns that are read leave `free`.

    `worded` are those that hold several words in some row of the file.
    """
    found: dict[str, str] = {}
    for name in (name for name in names if name in free):
        value = free[name]
        if name in _NEVER_IDS or name in worded or isinstance(value, (Mapping, list, tuple)) or has_words(value, 2):
            text = passage_text(name, value)
            is_rendered = name in _MAY_BE_RENDERED and is_rendering(text, said)
            if not (is_rendered or any(is_copied(text, other) for other in (said, *found.values()))):
                found[name] = text
                del free[name]
    return found


def prompt_pieces(column: str, text: str, free: dict[str, Any], worded: frozenset[str]) -> list[str]:
    """`text`, which `column` holds, among the other columns that belong in the prompt. Those leave `free`."""
    # Beside a question, a query is as often its SQL.
    names = tuple(name for name in _ORDER if name != "query" or column == "instruction")
    pieces = take_passages(free, names, text, worded) | {column if column in _ORDER else "question": text}
    return [pieces[name] for name in _ORDER if name in pieces]
