"""A prompt from the columns that carry its task: an instruction, a context, a question and an input."""

from typing import Any

from anytune.data.shapes.names import CHATS, CONTEXTS, is_copied
from anytune.data.shapes.values import as_json_text, as_text

# In the order in which they are written.
PASSAGES = ("instruction", *CONTEXTS, *CHATS, "text", "prompt", "problem", "question", "query", "input")
# Any other of them may hold ids, or the whole row once more.
_CERTAIN = ("instruction", "context", "passage", "question", "input")


def passage_text(name: str, value: Any) -> str:
    """Passages stand apart by a blank line, and anything else that is nested is written as JSON."""
    is_passages = name != "input" and isinstance(value, (list, tuple)) and all(isinstance(x, str) for x in value)
    return "\n\n".join(as_text(name, x) for x in value) if is_passages else as_json_text(name, value)


def take_passages(free: dict[str, Any], names: tuple[str, ...], said: str, known: frozenset[str]) -> dict[str, str]:
    """The texts in these columns that `said` does not have yet. The columns that are read leave `free`.

    `known` are the columns that the file's sample has shown to hold passages.
    """
    found: dict[str, str] = {}
    for name in (name for name in names if name in free and (name in _CERTAIN or name in known)):
        text = passage_text(name, free[name])
        if not any(is_copied(text, other) for other in (said, *found.values())):
            found[name] = text
            del free[name]
    return found


def prompt_pieces(column: str, text: str, free: dict[str, Any], known: frozenset[str]) -> list[str]:
    """`text`, which `column` holds, among the other columns that belong in the prompt. Those leave `free`."""
    # Beside a question, a query is as often its SQL.
    names = tuple(name for name in PASSAGES if name != "query" or column == "instruction")
    pieces = take_passages(free, names, text, known)
    pieces[column if column in PASSAGES else "question"] = text
    return [pieces[name] for name in PASSAGES if name in pieces]
