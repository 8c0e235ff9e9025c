"""Takes the quantised weights of a checkpoint past transformers' loading, so that they are never decoded."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from anytune.errors import InputError
from anytune.models.folder_contents import leftover_quantization
from anytune.models.linears import features
from anytune.models.packed_tensors import PackedTensor, is_in_8_bit_floats
from anytune.models.source import ModelSource
from anytune.notices import count, notify
from anytune.ops.nf4 import NF4Weight
from anytune.ops.stacks import Quantized, Stack


@dataclass
class Origin:
    """The tensors of the files that one weight of the model is made from."""

    converter: Any
    # By the converter's pattern that they matched, in the experts' order.
    keys: dict[str | None, list[str]]

    @property
    def all_keys(self) -> list[str]:
        return list(itertools.chain(*self.keys.values()))


@dataclass(frozen=True)
class PackedWeight:
    """A weight of the model that stays as the checkpoint has it."""

    # Several are the experts' matrices, which lie one below the other.
    keys: list[str]
    # The number of experts, for a stack.
    count: int | None = None
    is_turned: bool = False

    def read(self, tensors: Mapping[str, Any], device: torch.device) -> Quantized | Stack:
        weights = [tensors[key].packed(device) for key in self.keys]
        weight = _joined(weights) if weights[1:] else weights[0]
        return weight if self.count is None else Stack.of_packed(weight, self.count, self.is_turned)


def _joined(weights: list[Any]) -> Quantized:
    first, packed = weights[0], torch.cat([weight.packed for weight in weights])
    shape = len(weights) * first.shape[0], first.shape[1]
    if not isinstance(first, NF4Weight):
        return replace(first, packed=packed, scales=torch.cat([weight.scales for weight in weights]), shape=shape)
    # Each has an offset of its own for its scales.
    scales = torch.cat([weight.float_scales(0, len(weight.scales)) for weight in weights])
    return replace(first, packed=packed, scales=scales, group_scales=None, shape=shape)


def origins(meta_model: Any, keys: Iterable[str]) -> dict[str, Origin]:
    """By the model's names. Keys that it has no use for are left out."""
    rules, own = get_model_conversion_mapping(meta_model), meta_model.state_dict()
    renamings, converters = ([x for x in rules if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, Origin] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, meta_model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own:
            found.setdefault(name, Origin(by_pattern.get(pattern), defaultdict(list))).keys[pattern].append(key)
    return found


def packed_weights(
    source: ModelSource, tensors: Mapping[str, Any], owners: Mapping[str, Any]
) -> dict[str, PackedWeight]:
    """Those of these linear weights and stacks, each given with its module, that can stay packed."""
    meta_model, found = source.meta_model(), {}
    for name, origin in origins(meta_model, (key for key, x in tensors.items() if isinstance(x, PackedTensor))).items():
        if name not in owners:
            continue
        if (shape := meta_model.get_parameter(name).shape)[2:]:
            if stack := _stack(origin, tensors, shape, owners[name].is_transposed):
                found[name] = stack
        elif origin.converter is None and tensors[origin.all_keys[0]].shape == features(owners[name]):
            found[name] = PackedWeight(origin.all_keys)
    return found


def _stack(origin: Origin, tensors: Mapping[str, Any], shape: torch.Size, is_turned: bool) -> PackedWeight | None:
    steps = origin.converter.operations if origin.converter else []
    names, keys = [type(step).__name__ for step in steps], origin.all_keys
    first = tensors[keys[0]]
    if len(keys) == 1 and names in ([], ["Transpose"]):
        flips = bool(steps) and not (steps[0].check_dims and first.shape == shape)
        fits = first.shape == ((shape[0], shape[2], shape[1]) if flips else shape)
        return PackedWeight(keys, shape[0], is_turned ^ flips ^ first.is_stored_turned) if fits else None
    if names not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) or is_turned:
        return None
    columns = [origin.keys[pattern] for pattern in origin.converter.source_patterns]
    wanted = (shape[1] // len(columns), shape[2])
    if first.form is None or any((tensors[key].shape, tensors[key].form) != (wanted, first.form) for key in keys):
        return None
    is_whole = all(len(column) == shape[0] for column in columns)
    return PackedWeight(list(itertools.chain(*zip(*columns, strict=True))), shape[0]) if is_whole else None


def take_packed(
    source: ModelSource, tensors: dict[str, Any], owners: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Quantized | Stack]]:
    """The `packed_weights`, by the model's names. `tensors` is left with stand-ins in `dtype` for them."""
    _check_is_as_configured(source, tensors)
    meta_model = source.meta_model()
    for name, weight in packed_weights(source, tensors, owners).items() if source.packed_as else ():
        yield name, weight.read(tensors, device)
        (key, *others), shape = weight.keys, meta_model.get_parameter(name).shape
        first, *_ = [tensors.pop(each) for each in weight.keys]
        # transformers may yet turn a stack that the checkpoint holds whole.
        stand_in = torch.zeros((), dtype=dtype).expand(first.shape if len(first.shape) == 3 else shape)
        tensors[name if others else key] = stand_in
    rest = [key for key, lazy in tensors.items() if isinstance(lazy, PackedTensor)]
    if rest and (decoded := [key for origin in origins(meta_model, rest).values() for key in origin.all_keys]):
        kind = tensors[decoded[0]].description
        notify(
            f"{count(len(decoded), f'{kind} weight')} of the checkpoint, such as '{decoded[0]}', will be decoded: "
            + (
                "only the decoder's linear layers and experts stay packed."
                if source.packed_as
                else "its config names no format."
            )
        )


def _check_is_as_configured(source: ModelSource, tensors: Mapping[str, Any]) -> None:
    if source.packed_as is None:
        return
    if not any(isinstance(lazy, PackedTensor) for lazy in tensors.values()):
        raise leftover_quantization(source.name)
    # transformers would widen it, and leave its scales out.
    if bare := next((key for key, lazy in tensors.items() if is_in_8_bit_floats(lazy)), None):
        raise InputError(
            f"Model '{source.name}' holds '{bare}' in FP8, but no scales for it under a name that anytune knows. "
            "Download it again, or use the unquantised model."
        )
