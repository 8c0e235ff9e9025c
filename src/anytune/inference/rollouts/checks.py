"""The built-in rewards. Each reads a value from a text, and a completion is right if it has its row's answer's."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A hyphen after a word or a bracket is no sign, as in "3-5".
_NUMBER = re.compile(rf"((?<![\w)])-)?[$€£]?({_DECIMAL})(?:/({_DECIMAL}))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([^{}]{1,40})\}\{([^{}]{1,40})\}")
# Where a text marks its final answer, the first number after the last mark counts.
_MARK = re.compile(r"\\boxed\{|(?<!#)####(?=\s*-?[$€£]?\.?\d\S*\s*\Z)|<answer>")
_LONGEST_NUMBER = 1000


def _exact(text: str) -> str | None:
    return text.strip() or None


def _number(text: str) -> Fraction | None:
    """The text's marked answer, or else its last number."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    *before, last = _MARK.split(text)
    if not (numbers := _NUMBER.findall(last)):
        return None
    sign, *parts = numbers[0 if before else -1]
    if max(map(len, parts)) > _LONGEST_NUMBER:
        return None
    above, below = (Fraction(part.replace(",", "") or 1) for part in parts)
    return (-above if sign else above) / below if below else None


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


# Each gives None for a text that has no such value.
READERS: dict[str, Callable[[str], object]] = {"exact": _exact, "number": _number, "json": _json}
