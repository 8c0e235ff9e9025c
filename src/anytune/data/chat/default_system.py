"""The line with which an export's chat template gives a system prompt to chats that bring none."""

from typing import Any

# The prompt goes between the two.
DEFAULT_SYSTEM = (
    "{% if not messages or messages[0].role not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{% endif %}\n",
)


def by_name(template: Any) -> dict[str, str]:
    """A tokenizer's `chat_template`, which is one source, several by name, or None."""
    return dict(template) if isinstance(template, dict) else {"default": template} if template else {}


def as_chat_template(sources: dict[str, str]) -> Any:
    """The inverse of `by_name`."""
    return sources if sources.keys() - {"default"} else sources.get("default")


def without_default_system(tokenizer: Any) -> Any:
    """Takes from the tokenizer's templates the system prompt that an earlier export gave them."""
    sources = by_name(tokenizer.chat_template)
    if given := {name: x.partition("\n")[2] for name, x in sources.items() if x.startswith(DEFAULT_SYSTEM[0])}:
        tokenizer.chat_template = as_chat_template(sources | given)
    return tokenizer
