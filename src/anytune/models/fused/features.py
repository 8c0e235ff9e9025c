"""Puts images' features into a flat batch's residual stream.

A placeholder's features are its embedding. Qwen3-VL's go on with a vector to add after each of the first layers.
"""

from typing import NamedTuple

from torch import Tensor

from anytune.model_types import TextDecoder
from anytune.models.families import known_family
from anytune.models.fused.layer import side_input_of
from anytune.nn.blocks import FlatContext


class Features(NamedTuple):
    # The placeholders' places in the flat batch, and their features: [placeholders, some multiple of the width].
    places: Tensor
    values: Tensor


def embed(decoder: TextDecoder, ids: Tensor, features: Features | None) -> tuple[Tensor, Tensor | None]:
    """The embedded tokens, and the family's side input."""
    if features is not None:
        # The embedding may have no row for a placeholder, and Gemma 4's layers read that of padding there.
        ids = ids.index_fill(0, features.places, getattr(decoder.config, "pad_token_id", None) or 0)
    x = decoder.embed_tokens(ids)
    if features is not None:
        x = x.index_copy(0, features.places, features.values[:, : x.shape[1]].to(x))
    return x, side_input_of(decoder, known_family(decoder), ids)


def after_layer(x: Tensor, features: Features | None, flat: FlatContext) -> Tensor:
    """A layer's output, with any features that belong after that layer added."""
    if features is None or (start := (flat.layer + 1) * x.shape[1]) >= features.values.shape[1]:
        return x
    values = features.values[:, start : start + x.shape[1]].to(x)
    return x + flat.kept(x.new_zeros(flat.layout.tokens, x.shape[1]).index_copy(0, features.places, values))
