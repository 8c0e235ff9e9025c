"""Takes the quantised weights of a checkpoint past transformers' loading, so that they are never decoded."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from anytune.errors import InputError
from anytune.models.experts import expert_stacks
from anytune.models.families import why_not_fused
from anytune.models.linears import decoder_linears, features, is_transposed, read_and_called
from anytune.models.loading.folders import leftover_quantization
from anytune.models.loading.packed_tensors import PackedTensor, is_in_8_bit_floats
from anytune.models.loading.quantization import PackedFormat
from anytune.models.loading.source import ModelSource
from anytune.notices import count, notify
from anytune.ops.grouped import Quantized, Stack
from anytune.ops.quantized import NF4Weight, Quantizer, bytes_per_value, choose_quantizer, int8_quantize, nf4_quantize

StoredWeight = Tensor | Quantized | Stack


@dataclass(frozen=True)
class Storage:
    """Where and how the decoder's linear weights and experts are kept. Everything else is in the compute dtype."""

    device: torch.device
    compute: torch.dtype
    quantize: str = "none"
    # A 16-bit dtype for the weights that it holds exactly, when compute is fp32.
    narrow: torch.dtype | None = None
    # The embedding and the head are offered it too. Only for our own loop, since other trainers read their weights.
    narrow_vocabulary: bool = False
    # The checkpoint's own, whose kind `quantize` then is. A weight that it left unquantised stays so.
    packed_as: PackedFormat | None = None
    # Whether the `large_tables` stay in the host's memory.
    tables_in_host: bool = False

    @classmethod
    def of(cls, source: ModelSource, device: torch.device, compute: torch.dtype, quantize: str) -> "Storage":
        """`quantize` is the recipe's."""
        quantize = source.quantize_for(quantize)
        return cls(device, compute, source.quantization or quantize, packed_as=source.packed_as)

    @property
    def is_quantized(self) -> bool:
        return self.quantize != "none"

    def quantizer(self, reference: bool = False) -> Quantizer:
        """For `store`."""
        is_used = self.quantize == "nf4" and not self.packed_as
        return choose_quantizer(self.device, self.compute) if is_used and not reference else nf4_quantize

    def linear_bytes(self, meta_model: Any) -> int:
        """Of all the decoder's linear weights."""
        return int(sum(self._bytes_of(name, features(linear)) for name, linear in decoder_linears(meta_model).items()))

    def expert_bytes(self, meta_model: Any) -> dict[str, int]:
        """By the name of each of the `expert_stacks`."""
        shapes = {name: meta_model.get_parameter(name).shape for name in expert_stacks(meta_model)}
        return {name: int(self._bytes_of(name.rpartition(".")[0], shape)) for name, shape in shapes.items()}

    def _bytes_of(self, module: str, shape: Sequence[int]) -> float:
        if self.packed_as and self.packed_as.keeps_packed(module, is_stack=len(shape) == 3):
            return self.packed_as.bytes_of(shape)
        if self.packed_as or not self.is_quantized:
            return math.prod(shape) * (self.narrow or self.compute).itemsize
        if self.quantize == "int8":
            return math.prod(shape[:-1]) * (shape[-1] + 4)
        return math.prod(shape) * bytes_per_value()

    def store(self, owner: Any, weight: Tensor, quantize: Quantizer = nf4_quantize) -> StoredWeight:
        """For a weight of this linear layer, or of these experts. `quantize` is the one for NF4."""
        weight = weight.to(self.device)
        if self.is_quantized and not self.packed_as:
            quantized = int8_quantize if self.quantize == "int8" else quantize
            if weight.ndim == 3:
                return Stack.of_packed(quantized(weight.flatten(0, 1)), len(weight), owner.is_transposed)
            return quantized(weight.T if is_transposed(owner) else weight)
        if weight.dtype == self.narrow:
            return weight
        return self.narrowed(weight.to(self.compute))

    def narrowed(self, weight: Tensor) -> Tensor:
        narrow = weight.to(self.narrow)
        pairs = zip(narrow.flatten(0, -2).split(1024), weight.flatten(0, -2).split(1024), strict=True)
        return (
            narrow if self.narrow and all(torch.equal(part.to(exact.dtype), exact) for part, exact in pairs) else weight
        )


def choose_storage(
    source: ModelSource, meta_model: Any, device: torch.device, compute: torch.dtype, quantize: str
) -> Storage:
    """For training: widening a weight for each matmul costs little over a whole batch."""
    # A model's own layers are not offered it, since some take their compute dtype from a weight.
    widens = not why_not_fused(meta_model.get_decoder())
    is_narrower = compute == torch.float32 and source.checkpoint_dtype != torch.float32
    narrow = source.checkpoint_dtype if widens and is_narrower else None
    return replace(Storage.of(source, device, compute, quantize), narrow=narrow)


def weights_to_store(model: Any) -> dict[str, nn.Module]:
    """The weights that `Storage` decides on, each with its module."""
    # A tied weight must reach transformers whole, to be shared.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    weights = {f"{name}.weight": module for name, module in decoder_linears(model).items()} | expert_stacks(model)
    read = read_and_called(model.get_decoder())
    return {name: module for name, module in weights.items() if name not in tied and module not in read}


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
class PrequantizedWeight:
    """A weight of the model that stays as the checkpoint has it."""

    # Several are the experts' matrices, which lie one below the other.
    keys: list[str]
    # The number of experts, for a stack.
    count: int | None = None
    is_transposed: bool = False

    def read(self, tensors: Mapping[str, Any], device: torch.device) -> Quantized | Stack:
        weights = [tensors[key].packed(device) for key in self.keys]
        weight = _joined(weights) if weights[1:] else weights[0]
        return weight if self.count is None else Stack.of_packed(weight, self.count, self.is_transposed)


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
) -> dict[str, PrequantizedWeight]:
    """Those of these linear weights and stacks, each given with its module, that can stay packed."""
    meta_model, found = source.meta_model(), {}
    for name, origin in origins(meta_model, (key for key, x in tensors.items() if isinstance(x, PackedTensor))).items():
        if name not in owners:
            continue
        if (shape := meta_model.get_parameter(name).shape)[2:]:
            if stack := _stack(origin, tensors, shape, owners[name].is_transposed):
                found[name] = stack
        elif origin.converter is None and tensors[origin.all_keys[0]].shape == features(owners[name]):
            found[name] = PrequantizedWeight(origin.all_keys)
    return found


def _stack(
    origin: Origin, tensors: Mapping[str, Any], shape: torch.Size, is_transposed: bool
) -> PrequantizedWeight | None:
    steps = origin.converter.operations if origin.converter else []
    names, keys = [type(step).__name__ for step in steps], origin.all_keys
    first = tensors[keys[0]]
    if len(keys) == 1 and names in ([], ["Transpose"]):
        flips = bool(steps) and not (steps[0].check_dims and first.shape == shape)
        fits = first.shape == ((shape[0], shape[2], shape[1]) if flips else shape)
        return PrequantizedWeight(keys, shape[0], is_transposed ^ flips ^ first.is_stored_turned) if fits else None
    if names not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) or is_transposed:
        return None
    columns = [origin.keys[pattern] for pattern in origin.converter.source_patterns]
    wanted = (shape[1] // len(columns), shape[2])
    if first.form is None or any((tensors[key].shape, tensors[key].form) != (wanted, first.form) for key in keys):
        return None
    is_whole = all(len(column) == shape[0] for column in columns)
    return PrequantizedWeight(list(itertools.chain(*zip(*columns, strict=True))), shape[0]) if is_whole else None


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
