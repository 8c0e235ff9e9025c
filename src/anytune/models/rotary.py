"""Computes RoPE angles for a flat batch, in fp32."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from anytune.hardware.device import send
from anytune.internals import own_children
from anytune.model_types import CausalLM, ModelConfig, TextDecoder
from anytune.ops.layout import Layout
from anytune.ops.rotation import Angles


def _parameter_sets(config: ModelConfig) -> list[dict[str, Any]]:
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some families keep one set of parameters for each kind of layer.
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]


def rope_kinds(config: ModelConfig) -> set[str]:
    return {entry["rope_type"] for entry in _parameter_sets(config) if "rope_type" in entry}


def _length_independent_limit(config: ModelConfig, parameters: dict[str, Any]) -> float:
    """The row length up to which RoPE's frequencies do not depend on the length."""
    if (kind := parameters.get("rope_type")) == "dynamic":
        return config.max_position_embeddings
    return parameters["original_max_position_embeddings"] if kind == "longrope" else math.inf


def _lowest_limit(config: ModelConfig) -> float:
    return min(_length_independent_limit(config, parameters) for parameters in _parameter_sets(config))


def depends_on_length(config: ModelConfig, longest_row: int | None = None) -> bool:
    """Whether RoPE's frequencies differ between rows of at most `longest_row` tokens, or of any length."""
    return _lowest_limit(config) < (longest_row or math.inf)


def frequencies_key(config: ModelConfig) -> Callable[[int], int]:
    """A function from a prompt's length to a number that is the same for prompts with the same frequencies."""
    limit, is_dynamic = _lowest_limit(config), "dynamic" in rope_kinds(config)
    return lambda length: 0 if length <= limit else length if is_dynamic else 1


def switching_length(config: ModelConfig) -> float:
    """The length at which LongRoPE takes its other frequencies, and so cached keys have to be computed again."""
    return _lowest_limit(config) + 1 if "longrope" in rope_kinds(config) else math.inf


def forget_longer_rows(model: CausalLM, length: int) -> None:
    """Reset transformers' dynamic RoPE, which keeps the angles of its longest row until a short row runs."""
    config = model.config.get_text_config(decoder=True)
    if "dynamic" in rope_kinds(config) and length >= config.max_position_embeddings:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)


def rotary_of(decoder: TextDecoder) -> Any:
    """The decoder's rotary embedding, which LFM2-MoE calls `pos_emb` in transformers 5.18."""
    return decoder.rotary_emb if "rotary_emb" in own_children(decoder) else decoder.pos_emb


def rope_of_layer(decoder: TextDecoder, index: int) -> str | None:
    """Which RoPE a layer uses: its layer type if each type has its own, "" for the only one, or None."""
    if (mixer := getattr(decoder.layers[index], "self_attn", None)) is None or not vars(mixer).get("use_rope", True):
        return None
    return decoder.config.layer_types[index] if isinstance(rotary_of(decoder).rope_type, dict) else ""


def query_scales(config: ModelConfig, layout: Layout) -> Tensor | None:
    """Each token's factor on its queries, [tokens, 1, 1], if they grow with position. None while all are 1."""
    span, rate = (config.rope_parameters[x] for x in ("original_max_position_embeddings", "llama_4_scaling_beta"))
    if max(layout.reaches or layout.row_lengths) <= span:
        return None
    return (layout.positions[:, None, None] // span).float().log1p_().mul_(rate).add_(1)


def angles_of(rotary: Any, rope: str | None, layout: Layout) -> Angles | None:
    """The angles of each token. Where they depend on a row's length, each row gets those that it would have alone."""
    if rope is None:
        return None
    if layout.images is not None and (axes := layout.images.axes) is not None:
        # Each family shares a head's pairs out among the three axes in its own way.
        cos, sin = rotary(axes.new_empty(0, dtype=torch.float32), axes[:, None])
        return Angles(*(x[0, :, : x.shape[-1] // 2].contiguous() for x in (cos, sin)))
    config, prefix, device = rotary.config, f"{rope}_" if rope else "", layout.positions.device
    kind = rotary.rope_type[rope] if rope else rotary.rope_type
    if kind in ("dynamic", "longrope"):
        limit = int(_length_independent_limit(config, config.rope_parameters[rope] if rope else config.rope_parameters))
        # A row's reach is its last position plus one.
        reaches = [max(reach, limit) for reach in layout.reaches or layout.row_lengths]
        # LongRoPE has one more set of frequencies, for all longer rows.
        reaches = [min(reach, limit + 1) for reach in reaches] if kind == "longrope" else reaches
        compute = functools.partial(ROPE_INIT_FUNCTIONS[kind], config, layer_type=rope or None)
        by_reach = {reach: send(compute(seq_len=reach)[0], device) for reach in set(reaches)}
        rows = zip(reaches, layout.lengths, strict=True)
        frequencies: Tensor = torch.cat([by_reach[reach].expand(length, -1) for reach, length in rows])
    else:
        frequencies = getattr(rotary, f"{prefix}inv_freq")
    angles = layout.positions[:, None].float() * frequencies.to(device, torch.float32)
    scaling = getattr(rotary, f"{prefix}attention_scaling")
    return Angles(angles.cos() * scaling, angles.sin() * scaling)
