"""Takes the 4-bit linear weights of a checkpoint past transformers' loading, so that they are never decoded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from anytune.errors import InputError
from anytune.models.linears import features
from anytune.models.packed_tensors import PackedTensor
from anytune.models.source import ModelSource
from anytune.notices import count, notify
from anytune.ops.nf4 import NF4Weight


def take_packed(
    source: ModelSource, tensors: dict[str, Any], linears: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, NF4Weight]]:
    """The weights of these `linears`, by the model's names. `tensors` is left with stand-ins in `dtype` for them."""
    stored = {key: lazy for key, lazy in tensors.items() if isinstance(lazy, PackedTensor)}
    if source.four_bit and not stored:
        raise InputError(
            f"The config of model '{source.name}' says that it is in 4 bits, but none of its weights is. "
            "Remove quantization_config from its config.json, and pass --quantize nf4."
        )
    decoded = []
    for key, name in _model_names(source.skeleton(), list(stored)).items():
        if source.four_bit and name in linears and stored[key].shape == features(linears[name]):
            yield name, stored[key].packed(device)
            tensors[key] = torch.zeros((), dtype=dtype).expand(linears[name].weight.shape)
        else:
            decoded.append(key)
    if decoded:
        notify(
            f"{count(len(decoded), '4-bit weight')} of the checkpoint, such as '{decoded[0]}', will be decoded: "
            + ("only the decoder's linear layers stay in 4 bits." if source.four_bit else "its config names no format.")
        )


def _model_names(skeleton: Any, keys: list[str]) -> dict[str, str]:
    """Empty for a key that transformers joins with others or splits, as it does experts. Unused keys are left out."""
    if not keys:
        return {}
    rules, own, names = get_model_conversion_mapping(skeleton), skeleton.state_dict(), {}
    renamings, converters = ([x for x in rules if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, own)
        if name in own:
            names[key] = "" if pattern else name
        elif key in own:
            names[key] = key
    return names
