"""The built-in rewards. Each reads a value from a text, and a completion is right if it has its row's answer's."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3})?"
# A number, with any brackets, emphasis, currency, unit and punctuation around it.
_NUMBER = re.compile(
    rf"""(?:[A-Za-z]+:)?[\\(\[$*"'`~]*(-)?[\\$]*({_DECIMAL})(?:/({_DECIMAL}))?(?:[A-Za-z]{{2,}})?[\\)\]$*"'`%.,;:!?]*"""
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]{1,40})\}\{([^{}]{1,40})\}")
# The gap in a mixed number, whose whole part would otherwise join the numerator.
_BEFORE_FRACTION = re.compile(r"(?<=\d) ?(?=\\[dt]?frac)")
_LATEX_LAYOUT = re.compile(r"\\text(?:bf)?\{|\^\{?\\circ")
_MARKED = re.compile(r"\\boxed\{([^}]*)|<answer>(?![^<]*\\boxed\{)([^<]*)")
_MINUS = re.compile("[\N{MINUS SIGN}\N{EN DASH}]")
_OPERATOR = re.compile(r"\\[A-Za-z]|[√π\N{MULTIPLICATION SIGN}÷]|[-+/]\s|\s\*\s")
# Some scripts put no space between a word and a number.
_BETWEEN_WORDS = re.compile(r"[\s=<>]|[^\x00-\x7f√π²³]")
_PROSE = re.compile(r"(?<![\\A-Za-z])[^\W\d_]{2}")
_LONGEST_NUMBER = 1000


def _exact(text: str) -> str | None:
    return text.strip() or None


def _number(text: str) -> Fraction | None:
    """The last number of the text, or of its last marked answer. A part of a formula, as in 3\\sqrt{2}, is none."""
    text = _BEFORE_FRACTION.sub("+", _MINUS.sub("-", text).replace("{,}", ","))
    text = _LATEX_LAYOUT.sub(" ", _LATEX_FRACTION.sub(r"\1/\2", text))
    text = "".join(marked[-1]) if (marked := _MARKED.findall(text)) else text
    if is_formula := not _PROSE.search(text):
        text = text.rpartition("=")[2].rpartition("####")[2]
    numbers = [word for word in _BETWEEN_WORDS.split(text) if any(map(str.isdigit, word))]
    if not numbers or (is_formula and (numbers[1:] or _OPERATOR.search(text))) or len(numbers[-1]) > _LONGEST_NUMBER:
        return None
    if not (found := _NUMBER.fullmatch(numbers[-1])):
        return None
    above, below = (Fraction((part or "1").replace(",", "")) for part in found.groups()[1:])
    return (-above if found[1] else above) / below if below else None


def _json(text: str) -> tuple[object] | None:
    """The value of a text that is JSON, with or without a code fence. Keys' order and white space do not count."""

    def number(written: str) -> tuple[Decimal]:
        """In Python a bare 1 would equal true."""
        return (Decimal(written),)

    if (text := text.strip()).startswith("```") and text.endswith("```"):
        text = text[3:-3].removeprefix("json")
    try:
        return (json.loads(text, parse_int=number, parse_float=number),)
    except (ValueError, ArithmeticError, RecursionError):
        return None


def lists_texts(answer: str) -> bool:
    """Whether an answer is a JSON list of texts, which may be one answer or several right ones."""
    (value,) = _json(answer) or (None,)
    return isinstance(value, list) and any(isinstance(x, str) for x in value)


# Each gives None for a text that has no such value.
READERS: dict[str, Callable[[str], object]] = {"exact": _exact, "number": _number, "json": _json}
