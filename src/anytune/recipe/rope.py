"""The `rope_scaling` key: transformers' mapping, or `kind:factor` for short."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from anytune.errors import did_you_mean

# What each kind takes beside its factor.
_KINDS = {
    "linear": (),
    "dynamic": (),
    "yarn": (
        *("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow"),
        *("mscale", "mscale_all_dim", "truncate"),
    ),
    "llama3": ("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_FORM = f"should be a kind ({', '.join(_KINDS)}) and a factor above 1, such as yarn:4"


def rope_scaling(value: Any) -> dict[str, Any]:
    """With transformers' names, so its kind is `rope_type`."""
    given = dict(_mapping(value))
    # Older configs call it `type`, and some have both.
    kinds = {str(given.pop(name)).strip().lower() for name in ("type", "rope_type") if name in given}
    if len(kinds) != 1 or (kind := kinds.pop()) not in _KINDS or not _is_number(given.get("factor"), above=1):
        raise ValueError(_FORM)
    for name, number in given.items():
        if name not in ("factor", *_KINDS[kind]):
            hint = did_you_mean(str(name), _KINDS[kind])
            raise ValueError(f"should not have '{name}', which {kind} does not take.{hint}".removesuffix("."))
        if not (isinstance(number, bool) if name == "truncate" else _is_number(number, above=0)):
            raise ValueError(f"should give '{name}' {'true or false' if name == 'truncate' else 'a number above 0'}")
    return {"rope_type": kind, **given, "factor": float(given["factor"])}


def or_none(value: Any) -> dict[str, Any]:
    """Also takes `none`, which is empty. Unlike an unset key, it keeps a run's scaling from being inherited."""
    return {} if value == {} or str(value).strip().lower() == "none" else rope_scaling(value)


def _mapping(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, str) and (short := re.fullmatch(r"\s*(\w+)\s*:\s*(\d+(?:\.\d*)?)\s*", value, re.ASCII)):
        return {"rope_type": short[1], "factor": float(short[2])}
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError(_FORM) from None
    if not isinstance(value, Mapping):
        raise ValueError(_FORM)
    # YAML reads `yarn: 4` as a mapping.
    if len(value) == 1 and (kind := next(iter(value))) in _KINDS:
        return {"rope_type": kind, "factor": value[kind]}
    return value


def _is_number(value: Any, above: float) -> bool:
    return type(value) in (int, float) and above < value < math.inf
