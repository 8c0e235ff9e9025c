"""RoPE angles for a flat batch, in fp32."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from anytune.hardware.device import send
from anytune.nn.halves import FlatContext
from anytune.ops.layout import Layout


def rope_kinds(config: Any) -> set[str]:
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some families keep one set of parameters for each kind of layer.
    sets = [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
    return {entry["rope_type"] for entry in sets if "rope_type" in entry}


def depends_on_length(config: Any) -> bool:
    return bool(rope_kinds(config) & {"dynamic", "longrope"})


def forget_longer_rows(model: Any, length: int) -> None:
    """transformers' dynamic RoPE keeps the angles of the longest row so far, until a short row resets them."""
    config = model.config.get_text_config(decoder=True)
    if "dynamic" in rope_kinds(config) and length >= config.max_position_embeddings:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)


def flat_context(rotary: Any, layout: Layout, dtype: torch.dtype) -> FlatContext:
    """Angles for each row as if it ran alone, which matters where they depend on the row's length."""
    device = layout.positions.device
    if depends_on_length(rotary.config):
        compute = ROPE_INIT_FUNCTIONS[rotary.rope_type]
        reaches = layout.reaches or layout.lengths
        by_reach = {reach: send(compute(rotary.config, seq_len=reach)[0], device) for reach in set(reaches)}
        rows = zip(reaches, layout.lengths, strict=True)
        frequencies: Tensor = torch.cat([by_reach[reach].expand(length, -1) for reach, length in rows])
    else:
        frequencies = rotary.inv_freq
    angles = layout.positions[:, None].float() * frequencies.to(device, torch.float32)
    return FlatContext(layout, angles.cos() * rotary.attention_scaling, angles.sin() * rotary.attention_scaling, dtype)
