"""Changes to a model's config: RoPE scaling before the model is built, and the config.json of a trained model."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from anytune.errors import InputError, first_line
from anytune.model_types import ModelConfig
from anytune.models.loading.source import ModelSource

# transformers reads the context before scaling from this key, for the kinds that need it.
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_DEFAULTS: dict[str, dict[str, float]] = {"llama3": {"low_freq_factor": 1.0, "high_freq_factor": 4.0}}
# RoPE parameters that belong to no scaling. Older config files have the first two outside `rope_scaling`.
_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")
_UNSCALED = (*_TOP_LEVEL, "mrope_section", "mrope_interleaved")


def with_rope_scaling(source: ModelSource, scaling: Mapping[str, Any] | None) -> ModelSource:
    """The source with the recipe's `rope_scaling`, whose factor counts from the model's unscaled context."""
    if scaling is None:
        return source
    config = copy.deepcopy(source.config)
    text = config.get_text_config(decoder=True)
    own, kind = _parameters_to_scale(getattr(text, "rope_parameters", None)), scaling["rope_type"]
    if not own or source.context_length is None:
        raise InputError(f"rope_scaling cannot be used: model '{source.name}' has no RoPE that transformers scales.")
    if (before := own.get("rope_type", "default")) not in ("default", kind):
        advice = "Leave it out" if before == "longrope" else f"Leave it out, or give {before} another factor"
        raise InputError(
            f"rope_scaling '{kind}' would replace the {before} scaling that '{source.name}' was trained with, "
            f"for a context of {source.context_length:,}. {advice}."
        )
    context = _unscaled_context({**own, **scaling} if _ORIGINAL_CONTEXT in scaling else own, source.context_length)
    # A new factor for the model's own kind of scaling keeps that scaling's other parameters.
    kept = own if before == kind else {key: own[key] for key in _UNSCALED if key in own}
    scaled = _DEFAULTS.get(kind, {}) | kept | dict(scaling)
    if kind in ("yarn", "llama3"):
        scaled[_ORIGINAL_CONTEXT] = context
    own.clear()
    own.update(scaled)
    if kind != "dynamic":
        text.max_position_embeddings = int(context * scaling["factor"])
    try:
        text.validate()
    except Exception as error:  # Each model's config validates its fields in its own way.
        cause = first_line(error.__cause__ or error)
        raise InputError(f"rope_scaling '{kind}' cannot be used with model '{source.name}': {cause}.") from error
    return replace(source, config=config, rope_scaling=dict(scaling))


def _parameters_to_scale(parameters: dict[str, Any] | None) -> dict[str, Any] | None:
    """The RoPE parameters of the full-attention layers. Sliding-window layers need no scaling."""
    is_by_layer = parameters is not None and any(isinstance(value, dict) for value in parameters.values())
    return parameters.get("full_attention") if parameters and is_by_layer else parameters


def _unscaled_context(parameters: Mapping[str, Any], context: int) -> int:
    if parameters.get(_ORIGINAL_CONTEXT):
        return int(parameters[_ORIGINAL_CONTEXT])
    return int(context / parameters["factor"]) if parameters.get("rope_type") == "linear" else context


def _rope_keys(text_config: ModelConfig, file: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that state the scaling in config.json, in the form, older or newer, that `file` already has."""
    keys = {"max_position_embeddings": text_config.max_position_embeddings}
    if "rope_parameters" in file:
        return keys | {"rope_parameters": text_config.rope_parameters}
    scaled = _parameters_to_scale(text_config.rope_parameters) or {}
    return keys | {"rope_scaling": {key: value for key, value in scaled.items() if key not in _TOP_LEVEL}}


def config_file(source: ModelSource, config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    """The values of a trained model's config.json: the base's own file, with what differs in `config`.

    A config that transformers saves anew would have keys that older readers silently ignore.
    """
    values, text = source.read_json("config.json"), config.get_text_config(decoder=True)
    parts = [(getattr(config, key, None), x) for key, x in values.items() if isinstance(x, dict)]
    text_values = next((x for part, x in parts if part is text), values)
    if text.vocab_size != source.text_config.vocab_size:
        text_values[text.attribute_map.get("vocab_size", "vocab_size")] = text.vocab_size
    if source.says_tied and not config.tie_word_embeddings:
        values["tie_word_embeddings"] = text_values["tie_word_embeddings"] = False
    if source.rope_scaling is not None:
        text_values |= _rope_keys(text, text_values)
    name = str(dtype).removeprefix("torch.")
    for part in (values, *(x for _, x in parts)):
        for key in ("_name_or_path", "quantization_config"):
            part.pop(key, None)
        part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, name)
    return values if "torch_dtype" in values else values | {"dtype": name}
