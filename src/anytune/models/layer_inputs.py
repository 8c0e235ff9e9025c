"""What a decoder hands its layers: the start of the stream, and each layer's side input."""

from typing import Any

import torch
from torch import Tensor

from anytune.models.families import Family


def start_stream(decoder: Any, family: Family, embedded: Tensor, dtype: torch.dtype) -> Tensor:
    """What the first layer reads."""
    x = embedded.to(decoder.compute.stream(embedded.dtype, dtype, fused=True))
    if family.connections is not None:
        return x.tile(decoder.config.hc_count)
    return x * decoder.embedding_multiplier if family.has_multipliers else x


def needs_side_input(decoder: Any, family: Family) -> bool:
    if family.side_input == "per_layer_inputs":
        return bool(decoder.hidden_size_per_layer_input)
    return family.side_input is not None and bool(decoder.config.ple_layer_ids)


def side_input_of(decoder: Any, family: Family, ids: Tensor) -> Tensor | None:
    """What a caller could have given as the family's `side_input`, for tokens of any shape."""
    if not needs_side_input(decoder, family):
        return None
    return decoder.get_per_layer_inputs(ids, None) if family.side_input == "per_layer_inputs" else ids


def side_inputs_by_layer(decoder: Any, family: Family, x: Tensor, side: Tensor | None) -> list[Tensor | None]:
    """`x` is the start of the stream, and `side` has its tokens along one dimension."""
    if side is None:
        return [None] * len(decoder.layers)
    if family.side_input == "per_layer_inputs":
        return list(decoder.project_per_layer_inputs(x.flatten(0, -2), side).unbind(1))
    return [None if layer.ple is None else side for layer in decoder.layers]
