"""Finds the linear layers of a transformers model, and puts them on our ops."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from anytune.models.experts import adopt_experts, routers
from anytune.nn.compute import AnyDtypeLayerNorm, Compute, StreamEmbedding
from anytune.nn.embedding import TokenAdapter
from anytune.nn.experts import FastExperts
from anytune.nn.foreign import (
    FourBitLinear,
    PeftExperts,
    PeftLinear,
    is_bitsandbytes_4bit,
    is_peft_lora,
    wraps_parameter,
)
from anytune.nn.instances import extend, running_device
from anytune.nn.linear import AdaptableLinear, HoldsScales
from anytune.nn.sharders import gathered_dtype, is_fsdp_unit, weight_of


def find_linears(model: nn.Module) -> dict[str, nn.Module]:
    """By name, every module that computes just `x W' + b`. A shared module is listed under each of its names."""
    verdicts: dict[type, bool] = {nn.Linear: True, Conv1D: True}
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, AdaptableLinear) or is_bitsandbytes_4bit(module):
            found[name] = module
        # Other weights belong to a quantiser or a sharder, and PEFT's own matrices are read through their layer.
        elif isinstance(module, (nn.Linear, Conv1D)) and type(module.weight) is nn.Parameter and ".lora_" not in name:
            if type(module) not in verdicts:
                verdicts[type(module)] = _acts_as_linear(module)
            if verdicts[type(module)]:
                found[name] = module
    return found


def _acts_as_linear(module: Any) -> bool:
    """Some subclasses only restate nn.Linear; others, such as routers, do more and must be left alone."""
    x, weight = torch.linspace(-2, 3, 6).view(2, 3), torch.linspace(-1, 2, 12).view(4, 3)
    bias = None if module.bias is None else torch.linspace(1, 2, 4)
    tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    try:
        result = torch.func.functional_call(module, tensors, (x,))
        return isinstance(result, torch.Tensor) and torch.allclose(result, F.linear(x, weight, bias))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False


def is_transposed(module: nn.Module) -> bool:
    return isinstance(module, Conv1D)


def features(module: Any) -> tuple[int, int]:
    """(out, in)."""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def decoder_linears(model: Any) -> dict[str, nn.Module]:
    """The linear layers of the text decoder, which leaves out the head, routers and any vision tower."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()} - routers(model)
    inside -= read_not_called(model.get_decoder())
    return {name: module for name, module in find_linears(model).items() if module in inside}


def adopt(root: nn.Module, compute: Compute) -> None:
    """Make the linear layers and layer norms under `root` follow `compute`. Their parameters stay as they are."""
    module: Any
    for module in find_linears(root).values():
        extend(module, FourBitLinear if is_bitsandbytes_4bit(module) else AdaptableLinear)
        module.transposed, module.compute = is_transposed(module), compute
    for module in root.modules():
        if is_peft_lora(module):
            extend(module, PeftLinear)
            module.compute = compute
        elif wraps_parameter(module):
            extend(module, PeftExperts)
        elif type(module) is nn.LayerNorm:
            extend(module, AnyDtypeLayerNorm)


def adopt_model(model: Any, compute: Compute) -> None:
    """Adopt the text decoder and the head. The decoder keeps `compute`, where `compute_of` finds it."""
    decoder, embedding = model.get_decoder(), model.get_input_embeddings()
    for root in (decoder, model.get_output_embeddings()):
        if root is not None:
            adopt(root, compute)
    adopt_experts(model, compute)
    extend(embedding, StreamEmbedding)
    decoder.compute = embedding.compute = compute


def compute_of(model: Any) -> Compute:
    return model.get_decoder().compute


def quantization_of(model: Any) -> str:
    """The `quantize` key that gives this model's base. No key gives the formats that only a checkpoint brings."""
    kinds = {module.weight.quant_type for module in model.modules() if is_bitsandbytes_4bit(module)}
    kinds |= {module.kind for module in model.modules() if isinstance(module, HoldsScales)}
    return next((kind for kind in ("nf4", "int8") if kind in kinds), "none")


def matmul_dtype(decoder: Any) -> torch.dtype:
    """The compute dtype of this call. The layers' weights count, since an embedding is often kept wider."""
    embedding, cast = decoder.get_input_embeddings(), None
    stored = weight_of(embedding).dtype
    for module in decoder.modules():
        cast = gathered_dtype(module) if is_fsdp_unit(module) else cast
        if isinstance(module, AdaptableLinear):
            stored = module.stored_dtype()
            break
    return decoder.compute.dtype(cast or stored, running_device(embedding))


def bare_weights(model: Any) -> dict[str, torch.dtype]:
    """The decoder's modules whose own code multiplies by their matrices, as routers do."""
    return {
        name: parameter.dtype
        for name, module in model.get_decoder().named_modules()
        if not isinstance(module, (AdaptableLinear, FastExperts, nn.Embedding, TokenAdapter)) and ".lora_" not in name
        for parameter in module.parameters(recurse=False)
        if parameter.ndim > 1
    }


# MERGED from anytune.models.linears: The linear layers of a decoder on which an adapter would learn nothing, or that cannot be quantised.
_STATE_SPACE = ("x_proj", "dt_proj", "out_proj")
# By the class of their owner. State-space mixers hand these weights to their kernels.
_NEVER_CALLED = {
    r"Mamba.*Mixer|BambaMixer|FalconH1Mixer|MambaLayer$": _STATE_SPACE,
    r"AltUp$": ("correction_coefs",),
}
# Gemma 3n clamps the weight in place. The others cast their input to its dtype, which packed would be bytes.
_ALSO_READ = {r"AltUp$": ("prediction_coefs",), r"Indexer$": ("weights_proj",), r"LoopMessageGate$": ("down_proj",)}
# An indexer or a patcher only chooses tokens, and cross-attention has nothing to read in a text.
_NO_GRADIENT_CLASSES = r"Indexer$|^BltPatcher$|^MllamaCrossAttentionDecoderLayer$"
_NO_GRADIENT_NAMES = ("encoder_attn", "crossattention", "pooler")


def read_not_called(decoder: nn.Module) -> set[nn.Module]:
    """The model reads their weights, so these can be neither adapted nor quantised."""
    return _children(decoder, _NEVER_CALLED)


def read_and_called(decoder: nn.Module) -> set[nn.Module]:
    """These can be adapted, but not quantised."""
    return _children(decoder, _ALSO_READ)


def _children(decoder: nn.Module, table: Mapping[str, tuple[str, ...]]) -> set[nn.Module]:
    return {
        child
        for owner in decoder.modules()
        for pattern, names in table.items()
        if re.search(pattern, type(owner).__name__)
        for name, child in owner.named_children()
        if name in names
    }


def without_gradient(decoder: nn.Module) -> set[nn.Module]:
    """The loss of a text does not depend on their weights, or not smoothly."""
    return {
        module
        for name, block in decoder.named_modules()
        if name.rpartition(".")[2] in _NO_GRADIENT_NAMES or re.search(_NO_GRADIENT_CLASSES, type(block).__name__)
        for module in block.modules()
    }
