"""Parsers for the recipe keys whose values have a syntax of their own. They need no pydantic.

Each takes what a flag, a YAML file or a Python keyword gave, and returns the value as the recipe stores it. A bad
value raises a `ValueError` whose text completes the sentence "KEY is VALUE, but ...".
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from anytune.errors import did_you_mean

# What `columns` may set besides the parts of a row: the keys of a turn, the columns with images, those to leave out,
# and the number that an answer gives the first choice.
NOT_PARTS = ("role", "content", "image", "ignore", "first_choice")
# The uses that judge an answer: the two answers of a preference pair, and a label of true or false.
JUDGEMENTS = ("chosen", "rejected", "label")
# A column's name in a template. Doubled braces stand for themselves.
COLUMN_IN_TEMPLATE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_COLUMN_USES = (
    *("prompt", "response", "system", "reasoning", "messages", "tools", "text"),
    *("instruction", "input", "context", "choices", "history", *JUDGEMENTS, *NOT_PARTS),
)
_COLUMN_SYNONYMS = {"question": "prompt", "conversations": "messages", "images": "image"}
_COLUMN_SYNONYMS |= dict.fromkeys(("completion", "answer", "output"), "response")
# Each group belongs to another shape of row, so `columns` may use only one.
_USES_BY_SHAPE = (("messages", "role", "content"), ("text",), ("prompt",), ("instruction", "input"))
# Template variables that anytune sets itself.
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")

# What each kind of RoPE scaling takes beside its factor.
_ROPE_OPTIONS = {
    "linear": (),
    "dynamic": (),
    "yarn": (
        *("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_ROPE_SYNTAX = f"should be a kind ({', '.join(_ROPE_OPTIONS)}) and a factor above 1, such as yarn:4"

_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600}
_TIME = re.compile(r"(\d{1,9}(?:\.\d*)?|\.\d+) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?)", re.ASCII)


def parse_columns(value: Any) -> dict[str, str]:
    """The `columns` key: for each use, such as "prompt", a column's name or a template of columns."""
    found: dict[str, str] = {}
    for given, text in _column_pairs(value):
        name = str(given).strip().lower()
        use = _COLUMN_SYNONYMS.get(name, name)
        if use not in _COLUMN_USES:
            hint = did_you_mean(use, _COLUMN_USES)
            raise ValueError(f"should name only {', '.join(_COLUMN_USES)}, not '{given}'.{hint}".removesuffix("."))
        if use in found or not isinstance(text, (str, int)) or not str(text).strip():
            raise ValueError(f"should give '{use}' one column or template")
        found[use] = str(text) if "{" in str(text) else str(text).strip()
    if not found:
        raise ValueError("should name at least one column")
    if found.get("first_choice", "0") not in ("0", "1"):
        raise ValueError("should give first_choice as 0 or 1")
    rivals = [next(use for use in uses if use in found) for uses in _USES_BY_SHAPE if found.keys() & uses]
    if "text" in found:
        rivals += [use for use in found if use not in ("text", "ignore")]
    if "history" in found and "messages" in rivals:
        rivals.append("history")
    for pair in (("chosen", "response"), ("chosen", "label"), ("rejected", "label")):
        rivals = list(pair) if found.keys() >= set(pair) else rivals
    if len(rivals) > 1:
        raise ValueError(f"should not have both '{rivals[0]}' and '{rivals[1]}', which belong to different shapes")
    return found


def _column_pairs(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json_object(value)
    if isinstance(value, Mapping):
        return list(value.items())
    if not isinstance(value, str):
        raise ValueError("should be pairs such as prompt=text,response=category")
    # A template's text may hold ",word=" too. So beside a template, only a use or a misspelt one starts a pair.
    words = re.findall(r",\s*(\w+)\s*=", value)
    misspelt = [word for word in words if get_close_matches(word, _COLUMN_USES, cutoff=0.8)]
    names = "|".join([*_COLUMN_USES, *_COLUMN_SYNONYMS, *misspelt, r"^\w+"]) if "{" in value else r"\w+"
    # A shell makes it hard to type a line break or a tab.
    escapes = {"n": "\n", "t": "\t", "\\": "\\"}
    pairs = _split_pairs(value, names, "prompt=text,response=category")
    return [(use, re.sub(r"\\([nt\\])", lambda match: escapes[match[1]], text)) for use, text in pairs]


def parse_template_args(value: Any) -> dict[str, Any]:
    """The `template_args` key: the chat template's variables."""
    variables = _variables(value, "enable_thinking=false")
    if reserved := [name for name in _RESERVED_VARIABLES if name in variables]:
        raise ValueError(f"should not set '{reserved[0]}', which comes from each row")
    return variables


def parse_processor_args(value: Any) -> dict[str, Any]:
    return _variables(value, "do_image_splitting=false")


def _variables(value: Any, example: str) -> dict[str, Any]:
    """Names with JSON values, from a mapping, JSON or `name=value,name=value`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json_object(value)
    elif isinstance(value, str):
        value = {name: _json_or_text(text) for name, text in _split_pairs(value, r"\w+", example)}
    if not isinstance(value, Mapping) or not all(re.fullmatch(r"[A-Za-z_]\w*", str(x), re.ASCII) for x in value):
        raise ValueError(f"should give variables their values, as {example} does")
    try:
        # YAML reads an unquoted date as a date. It becomes text here, since a template only prints it.
        return json.loads(json.dumps(dict(value), default=str, allow_nan=False, ensure_ascii=False).encode("utf-8"))
    except (ValueError, TypeError, RecursionError):
        raise ValueError("should hold only text, numbers, booleans, lists and mappings") from None


def _split_pairs(text: str, names: str, example: str) -> list[tuple[str, str]]:
    """Split `name=value,name=value`. A comma ends a value only if a match of `names` and an equals sign follow."""
    before, *parts = re.split(rf"(?:^|,)\s*({names})\s*=", text, flags=re.IGNORECASE)
    if before or not parts:
        raise ValueError(f"should be pairs such as {example}")
    return list(zip(parts[::2], parts[1::2], strict=True))


def _json_object(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("should be a JSON object, or pairs such as name=value,name=value") from None


def _json_or_text(text: str) -> Any:
    text = text.strip()
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError):
        return text


def parse_rope_scaling_or_none(value: Any) -> dict[str, Any]:
    """The `rope_scaling` key. "none" gives {}, which unlike an unset key keeps a run's scaling from being inherited."""
    return {} if value == {} or str(value).strip().lower() == "none" else parse_rope_scaling(value)


def parse_rope_scaling(value: Any) -> dict[str, Any]:
    """RoPE scaling as transformers' mapping, from such a mapping, its JSON, or `kind:factor` for short."""
    given = dict(_rope_mapping(value))
    # Older configs say `type` for `rope_type`, and some have both.
    kinds = {str(given.pop(name)).strip().lower() for name in ("type", "rope_type") if name in given}
    if len(kinds) != 1 or (kind := kinds.pop()) not in _ROPE_OPTIONS or not _is_number(given.get("factor"), above=1):
        raise ValueError(_ROPE_SYNTAX)
    for name, option in given.items():
        if name not in ("factor", *_ROPE_OPTIONS[kind]):
            hint = did_you_mean(str(name), _ROPE_OPTIONS[kind])
            raise ValueError(f"should not have '{name}', which {kind} does not take.{hint}".removesuffix("."))
        if name == "truncate" and not isinstance(option, bool):
            raise ValueError("should give 'truncate' true or false")
        if name != "truncate" and not _is_number(option, above=0):
            raise ValueError(f"should give '{name}' a number above 0")
    return {"rope_type": kind, **given, "factor": float(given["factor"])}


def _rope_mapping(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, str) and (short := re.fullmatch(r"\s*(\w+)\s*:\s*(\d+(?:\.\d*)?)\s*", value, re.ASCII)):
        return {"rope_type": short[1], "factor": float(short[2])}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(_ROPE_SYNTAX) from None
    if not isinstance(value, Mapping):
        raise ValueError(_ROPE_SYNTAX)
    # YAML reads `yarn: 4` as a mapping.
    if len(value) == 1 and (kind := next(iter(value))) in _ROPE_OPTIONS:
        return {"rope_type": kind, "factor": value[kind]}
    return value


def _is_number(value: Any, above: float) -> bool:
    return type(value) in (int, float) and above < value < math.inf


def parse_interval(value: Any) -> int | str:
    """The `save_every` key: a number of steps, or the text of a time or "epoch"."""
    return Interval.of(value).steps or str(value).strip().lower()


@dataclass(frozen=True)
class Interval:
    """How often something happens: every so many steps or seconds, or if both are 0, every epoch."""

    steps: int = 0
    seconds: float = 0.0

    @classmethod
    def of(cls, value: int | str) -> "Interval":
        text = str(value).strip().lower()
        if text == "epoch":
            return cls()
        if re.fullmatch(r"\d{1,18}", text, re.ASCII) and int(text):
            return cls(steps=int(text))
        if (match := _TIME.fullmatch(text)) and float(match[1]):
            return cls(seconds=float(match[1]) * _SECONDS_BY_UNIT[match[2][0]])
        raise ValueError("should be a number of steps from 1, a time such as 30s, 10m or 2h, or 'epoch'")

    def has_passed(self, last_step: int, step: int, steps_per_epoch: int, seconds: float) -> bool:
        """Whether the event is due again, `seconds` after it last happened at `last_step`.

        Steps count from the run's start, so a resume or a skipped step does not shift them.
        """
        every = self.steps or steps_per_epoch
        return seconds >= self.seconds if self.seconds else step // every > last_step // every
