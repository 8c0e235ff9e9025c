"""Decides how the decoder's large weights are kept in memory: quantised, in 16 bits, or in the compute dtype.

Weights that the checkpoint has quantised already bypass transformers' loading, so that they are never decoded.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.model_types import CausalLM
from anytune.models.experts import expert_stacks
from anytune.models.families import why_not_fused
from anytune.models.linears import also_read_directly, decoder_linears, features, is_transposed
from anytune.models.loading.checkpoint import KeyGroup, group_keys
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
    # Under fp32 compute, the 16-bit dtype in which weights stay if that loses nothing.
    narrow: torch.dtype | None = None
    # Whether `narrow` covers the embedding and head too. Other trainers read those weights, so only ours sets this.
    narrow_vocabulary: bool = False
    # The checkpoint's own quantisation, whose kind is then `quantize`. Weights that it left unquantised stay so.
    packed_as: PackedFormat | None = None
    # Whether the `large_tables` stay in the host's memory.
    tables_in_host: bool = False
    # Whether matmuls with the frozen weights run in int16. The weights are stored just as for fp32.
    int16: bool = False

    @classmethod
    def of(
        cls, source: ModelSource, device: torch.device, compute: torch.dtype, quantize: str, int16: bool = False
    ) -> "Storage":
        """The storage for a model under the recipe's `quantize`, which a quantised checkpoint overrides."""
        quantize = source.quantize_for(quantize)
        return cls(device, compute, source.quantization or quantize, packed_as=source.packed_as, int16=int16)

    @property
    def is_quantized(self) -> bool:
        return self.quantize != "none"

    def quantizer(self, reference: bool = False) -> Quantizer:
        """The NF4 quantiser to pass to `store`. With `reference` it is the plain PyTorch one."""
        is_used = self.quantize == "nf4" and not self.packed_as
        return choose_quantizer(self.device, self.compute) if is_used and not reference else nf4_quantize

    def linear_bytes(self, meta_model: CausalLM) -> int:
        """The memory that the decoder's linear weights take in total."""
        return int(sum(self._bytes_of(name, features(linear)) for name, linear in decoder_linears(meta_model).items()))

    def expert_bytes(self, meta_model: CausalLM) -> dict[str, int]:
        """The memory that each stack of expert weights takes, by its name."""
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
        """Move and convert a weight to its stored form. `owner` is its linear layer or its block of experts."""
        weight = weight.to(self.device)
        if self.is_quantized and not self.packed_as:
            quantized = int8_quantize if self.quantize == "int8" else quantize
            if weight.ndim == 3:
                return Stack.of_packed(quantized(weight.flatten(0, 1)), len(weight), owner.is_transposed)
            return quantized(weight.T if is_transposed(owner) else weight)
        return self.unquantized(weight)

    def unquantized(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.device)
        return weight if weight.dtype == self.narrow else self.narrowed(weight.to(self.compute))

    def narrowed(self, weight: Tensor) -> Tensor:
        """The weight in the `narrow` dtype if that loses nothing, and otherwise unchanged."""
        if self.narrow is None:
            return weight
        narrow = weight.to(self.narrow)
        pairs = zip(narrow.flatten(0, -2).split(1024), weight.flatten(0, -2).split(1024), strict=True)
        return narrow if all(torch.equal(part.to(exact.dtype), exact) for part, exact in pairs) else weight


def choose_storage(
    source: ModelSource,
    meta_model: CausalLM,
    device: torch.device,
    compute: torch.dtype,
    quantize: str,
    int16: bool = False,
) -> Storage:
    """The storage for training, where upcasting a 16-bit weight for each matmul costs little per token."""
    # Only fused layers upcast as they go. Some of transformers' layers take their compute dtype from a weight.
    is_fused = not why_not_fused(meta_model.get_decoder())
    is_narrower = compute == torch.float32 and source.checkpoint_dtype != torch.float32
    narrow = source.checkpoint_dtype if is_fused and is_narrower else None
    return replace(Storage.of(source, device, compute, quantize, int16), narrow=narrow)


def weights_to_store(model: CausalLM) -> dict[str, nn.Module]:
    """By name, the weights that `Storage` decides on, each with the module that owns it."""
    # A tied weight must reach transformers unconverted, to be shared.
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    weights = {f"{name}.weight": module for name, module in decoder_linears(model).items()} | expert_stacks(model)
    read = also_read_directly(model.get_decoder())
    return {name: module for name, module in weights.items() if name not in tied and module not in read}


@dataclass(frozen=True)
class PrequantizedWeight:
    """A weight of the model that stays quantised as the checkpoint has it."""

    # Several keys are the matrices of single experts, to be concatenated along their rows.
    keys: list[str]
    # The number of experts, for a stack.
    count: int | None = None
    # Whether the stack's matrices are stored as [in, out].
    is_flipped: bool = False

    def read(self, tensors: Mapping[str, Any], device: torch.device) -> Quantized | Stack:
        weights = [tensors[key].packed(device) for key in self.keys]
        weight = _joined(weights) if len(weights) > 1 else weights[0]
        return weight if self.count is None else Stack.of_packed(weight, self.count, self.is_flipped)


def _joined(weights: list[Any]) -> Quantized:
    """Concatenate quantised matrices along their rows, without decoding them."""
    first, packed = weights[0], torch.cat([weight.packed for weight in weights])
    shape = len(weights) * first.shape[0], first.shape[1]
    if not isinstance(first, NF4Weight):
        return replace(first, packed=packed, scales=torch.cat([weight.scales for weight in weights]), shape=shape)
    # Each matrix's quantised scales have their own offset, so the scales are joined in fp32.
    scales = torch.cat([weight.float_scales(0, len(weight.scales)) for weight in weights])
    return replace(first, packed=packed, scales=scales, group_scales=None, shape=shape)


def packed_weights(
    source: ModelSource, tensors: Mapping[str, Any], owners: Mapping[str, Any]
) -> dict[str, PrequantizedWeight]:
    """By name, the weights among `owners`, from `weights_to_store`, that can stay quantised as they are stored."""
    meta_model, found = source.meta_model(), {}
    for name, group in group_keys(meta_model, _packed_keys(tensors)).items():
        if name not in owners:
            continue
        keys, shape = list(group.keys), meta_model.get_parameter(name).shape
        if len(shape) > 2:
            if stack := _stack(group, tensors, shape, owners[name].is_transposed):
                found[name] = stack
        elif group.converter is None and tensors[keys[0]].shape == features(owners[name]):
            found[name] = PrequantizedWeight(keys)
    return found


def _packed_keys(tensors: Mapping[str, Any]) -> list[str]:
    return [key for key, lazy in tensors.items() if isinstance(lazy, PackedTensor)]


def _stack(
    group: KeyGroup, tensors: Mapping[str, Any], shape: torch.Size, is_flipped: bool
) -> PrequantizedWeight | None:
    """How a stack of experts is made from the group's keys without decoding them; None if it cannot be."""
    steps = group.converter.operations if group.converter else []
    names, keys = [type(step).__name__ for step in steps], list(group.keys)
    first = tensors[keys[0]]
    if len(keys) == 1 and names in ([], ["Transpose"]):
        flips = bool(steps) and not (steps[0].check_dims and first.shape == shape)
        fits = first.shape == ((shape[0], shape[2], shape[1]) if flips else shape)
        return PrequantizedWeight(keys, shape[0], is_flipped ^ flips ^ first.is_stored_transposed) if fits else None
    if names not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]) or is_flipped:
        return None
    columns = [[key for key in keys if group.keys[key] == pattern] for pattern in group.converter.source_patterns]
    wanted = (shape[1] // len(columns), shape[2])
    matches = ((tensors[key].shape, tensors[key].join_key) == (wanted, first.join_key) for key in keys)
    if first.join_key is None or not all(matches) or any(len(column) != shape[0] for column in columns):
        return None
    return PrequantizedWeight(list(itertools.chain(*zip(*columns, strict=True))), shape[0])


def take_packed(
    source: ModelSource, tensors: dict[str, Any], owners: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, Quantized | Stack]]:
    """Yield the `packed_weights` by name, and leave placeholders of `dtype` for them in `tensors`."""
    meta_model = source.meta_model()
    if source.packed_as:
        _check_is_as_configured(source, tensors)
        for name, weight in packed_weights(source, tensors, owners).items():
            yield name, weight.read(tensors, device)
            first, *others = [tensors.pop(key) for key in weight.keys]
            # transformers may yet transpose a stack that the checkpoint holds as one tensor.
            shape = first.shape if len(first.shape) == 3 else meta_model.get_parameter(name).shape
            tensors[name if others else weight.keys[0]] = torch.zeros((), dtype=dtype).expand(shape)
    rest = _packed_keys(tensors)
    if rest and (decoded := [key for group in group_keys(meta_model, rest).values() for key in group.keys]):
        weights = count(len(decoded), f"{tensors[decoded[0]].description} weight")
        reason = "only the decoder's linear layers and experts stay packed"
        notify(
            f"{weights} of the checkpoint, such as '{decoded[0]}', will be decoded: "
            f"{reason if source.packed_as else 'its config names no format'}. The same values then take more memory."
        )


def _check_is_as_configured(source: ModelSource, tensors: Mapping[str, Any]) -> None:
    if not _packed_keys(tensors):
        raise leftover_quantization(source.name)
    # transformers would upcast an FP8 weight without applying any scales.
    if bare := next((key for key, lazy in tensors.items() if is_in_8_bit_floats(lazy)), None):
        raise InputError(
            f"Model '{source.name}' holds '{bare}' in FP8, but no scales for it under a name that anytune knows. "
            "Download it again, or use the unquantised model."
        )
