"""The recipe keys with which a run, an adapter or a model is opened again."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.encoder import Encoder
from anytune.models.folder_contents import json_values
from anytune.notices import notify
from anytune.runs.migration import implied_keys
from anytune.runs.opening import Opened
from anytune.runs.provenance import is_stray_checkpoint, stray_settings
from anytune.runs.record import EXPORT_FILE, RECIPE_FILE, home_of
from anytune.runs.saved_recipe import read_run_recipe

# What a run's recipe says about its base and its encoding. How it ran, such as the device, is chosen anew.
_OF_ENCODING = (
    *("columns", "classify", "system", "share_system", "train_on", "max_length", "long_rows"),
    *("long_text", "blank_answers", "alpaca_preamble"),
)
_OF_WEIGHTS, _OF_PLACE = ("quantize", "rope_scaling"), ("model", "revision")
# A run has these in its tokenizer.
OF_TOKENIZER = ("chat_template", "template_args", "eos_token")
_MARK = "QZ7"
# A format-1 audit has so many characters of a text whole, and of a longer one half as many from each end.
_WHOLE = 600


def trained_values(name: str, opened: Opened, record: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """`record` is the run.json, if `name` is a run's. The caller overrides the keys that are `given`."""
    values: dict[str, Any] = {"model": name}
    inherited: tuple[str, ...] = _OF_ENCODING
    # A full fine-tune is its own base.
    if (adapter := opened.adapter) is not None:
        values = {"model": adapter.base_model, "revision": adapter.revision}
        values |= {"quantize": adapter.quantize or "none", "rope_scaling": adapter.rope_scaling}
        inherited += _OF_WEIGHTS + _OF_PLACE * (not opened.has_own_base and not opened.is_on_hub)
    home, saved = home_of(opened.folder), {}
    if is_stray_checkpoint(home):
        saved, inherited = implied_keys(home, record) | stray_settings(home, given), inherited + OF_TOKENIZER
    elif record and (home / RECIPE_FILE).is_file():
        saved = read_run_recipe(home)
    elif record:
        saved = implied_keys(home, record) | record.get("identity", {}).get("settings", {})
    elif json_values(home / EXPORT_FILE).get("alpaca_preamble"):
        saved = {"alpaca_preamble": True}
    values |= {key: value for key, value in saved.items() if key in inherited}
    return values | {"revision": None} if "model" in given else values


def recorded_system(record: dict[str, Any], encoder: Encoder) -> str | None:
    """The system prompt that a format-1 run's chats shared, from the start of the one row that its audit shows."""
    audit = record.get("audit")
    if record.get("format_version") != 1 or not (isinstance(audit, dict) and audit.get("has_one_system")):
        return None
    with suppress(RowError, KeyError, IndexError, TypeError, ValueError):
        ids = encoder.prompt_ids(Conversation((Turn("system", _MARK), Turn("user", _MARK))), set())
        before, between, _ = encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False).split(_MARK)
        text = audit["example"]["pieces"][0]["text"]
        kept = text if len(text) <= _WHOLE else text[: _WHOLE // 2]
        # What comes earlier in a template may hold the date.
        system, end, _ = kept[kept.index(before[-8:], max(len(before) - 16, 0)) + len(before[-8:]) :].partition(between)
        if end.strip():
            return system
    notify("the run's chats shared a system prompt, which it did not save and its data no longer gives. Pass --system.")
    return None
