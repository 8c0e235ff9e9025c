"""The two keys whose values are mappings. As flags they are written `name=value,name=value`."""

import json
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from anytune.errors import did_you_mean

# The keys of a turn, the columns to leave out, and the number that an answer gives the first choice.
NOT_PARTS = ("role", "content", "ignore", "first_choice")
COLUMN_USES = (
    *("prompt", "response", "system", "reasoning", "messages", "tools", "text"),
    *("instruction", "input", "context", "choices", "history", *NOT_PARTS),
)
_SYNONYMS = {"question": "prompt", "conversations": "messages"}
_SYNONYMS |= dict.fromkeys(("completion", "answer", "output"), "response")
# Each names what a row is built around, so only one can be given.
_EXCLUSIVE = (("messages", "role", "content"), ("text",), ("prompt",), ("instruction", "input"))
# anytune sets these itself.
_RESERVED = ("messages", "tools", "add_generation_prompt")

# Doubled braces stand for themselves.
COLUMN_IN_TEMPLATE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON object, or pairs such as name=value,name=value") from None


def _pairs(text: str, names: str, example: str) -> list[tuple[str, str]]:
    """A comma ends a value only where one of `names` and an equals sign follow it."""
    before, *parts = re.split(rf"(?:^|,)\s*({names})\s*=", text, flags=re.IGNORECASE)
    if before or not parts:
        raise ValueError(f"should be pairs such as {example}")
    return list(zip(parts[::2], parts[1::2], strict=True))


def _column_pairs(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json_object(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if not isinstance(value, str):
        raise ValueError("should be pairs such as prompt=text,response=category")
    # Inside a template, anything else before an equals sign is its text.
    misspelt = [
        word for word in re.findall(r",\s*(\w+)\s*=", value) if get_close_matches(word, COLUMN_USES, cutoff=0.8)
    ]
    names = "|".join([*COLUMN_USES, *_SYNONYMS, *misspelt, r"^\w+"]) if "{" in value else r"\w+"
    # A shell makes it hard to type these.
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    pairs = _pairs(value, names, "prompt=text,response=category")
    return [(use, re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], text)) for use, text in pairs]


def columns(value: Any) -> dict[str, str]:
    found: dict[str, str] = {}
    for given, text in _column_pairs(value):
        use = _SYNONYMS.get(name := str(given).strip().lower(), name)
        if use not in COLUMN_USES:
            hint = did_you_mean(use, COLUMN_USES)
            raise ValueError(f"should name only {', '.join(COLUMN_USES)}, not '{given}'.{hint}".removesuffix("."))
        if use in found or not isinstance(text, (str, int)) or not str(text).strip():
            raise ValueError(f"should give '{use}' one column or template")
        found[use] = str(text) if "{" in str(text) else str(text).strip()
    if not found:
        raise ValueError("should name at least one column")
    if found.get("first_choice", "0") not in ("0", "1"):
        raise ValueError("should give first_choice as 0 or 1")
    kinds = [next(use for use in uses if use in found) for uses in _EXCLUSIVE if found.keys() & uses]
    kinds += [use for use in found if "text" in found and use not in ("text", "ignore")]
    kinds += ["history"] * ("history" in found and kinds[:1] == ["messages"])
    if len(kinds) > 1:
        raise ValueError(f"should not have both '{kinds[0]}' and '{kinds[1]}', which belong to different shapes")
    return found


def _scalar(text: str) -> Any:
    text = text.strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


def template_args(value: Any) -> dict[str, Any]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json_object(value)
    elif isinstance(value, str):
        value = {name: _scalar(text) for name, text in _pairs(value, r"\w+", "enable_thinking=false")}
    if not isinstance(value, Mapping) or not all(re.fullmatch(r"[A-Za-z_]\w*", str(x), re.ASCII) for x in value):
        raise ValueError("should give variables their values, as enable_thinking=false does")
    if reserved := [name for name in _RESERVED if name in value]:
        raise ValueError(f"should not set '{reserved[0]}', which comes from each row")
    try:
        # YAML reads an unquoted date as one, and a template prints it.
        return json.loads(json.dumps(dict(value), default=str, allow_nan=False, ensure_ascii=False).encode("utf-8"))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("should hold only text, numbers, booleans, lists and mappings") from None
