"""The recipe keys that apply to a model after training, as flags and as keywords."""

from collections.abc import Mapping
from typing import Any

from anytune.errors import InputError, did_you_mean
from anytune.recipe.files import make_recipe, require

_FILE_KEYS = ("split", "subset", "encoding", "max_rows", "columns", "skip_bad_rows", "fetch_images")
_TEMPLATE_KEYS = ("system", "chat_template", "template_args", "processor_args")
READING_KEYS = (
    *(*_FILE_KEYS, *_TEMPLATE_KEYS, "eos_token", "train_on"),
    *("max_length", "long_rows", "long_text", "blank_answers", "alpaca_preamble", "classify"),
)
HARDWARE_KEYS = ("precision", "device", "kernels")
_LOADING_KEYS = ("model", "revision", "quantize", "trust_remote_code", *HARDWARE_KEYS)
_ASKING_KEYS = (*_TEMPLATE_KEYS, "alpaca_preamble", *_LOADING_KEYS)
_JUDGING_KEYS = ("metrics", "reward", "reward_weights", "tools", "teacher", "teacher_quantize")
KEYS_OF = {
    "evaluate": ("data", "objective", *_JUDGING_KEYS, *READING_KEYS, *_LOADING_KEYS, "feature_cache"),
    "predict": ("data", *_FILE_KEYS, "classify", *_ASKING_KEYS),
    "chat": _ASKING_KEYS,
}


def checked_keywords(function: str, keys: Mapping[str, Any], max_new_tokens: int | None) -> dict[str, Any]:
    """The recipe keys that `anytune.evaluate` or `anytune.predict` was given, once they are known to be valid."""
    if unknown := [key for key in keys if key not in KEYS_OF[function]]:
        raise InputError(f"{function} has no keyword '{unknown[0]}'.{did_you_mean(unknown[0], KEYS_OF[function])}")
    is_left_out = max_new_tokens is None and function == "evaluate"
    if not is_left_out and (type(max_new_tokens) is not int or (max_new_tokens or 0) < 1):
        raise InputError(f"max_new_tokens is {max_new_tokens!r}, but should be a whole number from 1.")
    recipe = make_recipe(None, keys)
    require(recipe, "data")
    # Data that is an iterator can be read only once.
    return {**keys, "data": recipe.data}
