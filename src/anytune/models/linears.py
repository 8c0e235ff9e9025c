"""Finds the linear layers of a transformers model, and switches them to anytune's ops."""

import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from anytune.model_types import CausalLM, TextDecoder
from anytune.models.experts import adopt_experts, routers
from anytune.models.towers import vision_towers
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

# Layers whose weights the model reads without calling them, by a pattern of the parent's class. They can be neither
# adapted nor quantised. State-space mixers hand these weights to their kernels.
_READ_NOT_CALLED = {
    r"Mamba.*Mixer|BambaMixer|FalconH1Mixer|MambaLayer$": ("x_proj", "dt_proj", "out_proj"),
    r"AltUp$": ("correction_coefs",),
}
# Layers that are called and also read: Gemma 3n clamps the weight, and the others cast their input to its dtype.
_ALSO_READ = {r"AltUp$": ("prediction_coefs",), r"Indexer$": ("weights_proj",), r"LoopMessageGate$": ("down_proj",)}
# Blocks without a gradient: an indexer or a patcher only chooses tokens, and cross-attention is idle on text.
_NO_GRADIENT_CLASSES = r"Indexer$|^BltPatcher$|^MllamaCrossAttentionDecoderLayer$"
_NO_GRADIENT_NAMES = ("encoder_attn", "crossattention", "pooler")


def find_linears(model: nn.Module) -> dict[str, nn.Module]:
    """By name, every module that computes just `x W' + b`. A shared module is listed under each of its names."""
    is_linear: dict[type, bool] = {nn.Linear: True, Conv1D: True}
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, AdaptableLinear) or is_bitsandbytes_4bit(module):
            found[name] = module
        # Other weights belong to a quantiser or a sharder, and PEFT's own matrices are read through their layer.
        elif isinstance(module, (nn.Linear, Conv1D)) and type(module.weight) is nn.Parameter and ".lora_" not in name:
            if type(module) not in is_linear:
                is_linear[type(module)] = _acts_as_linear(module)
            if is_linear[type(module)]:
                found[name] = module
    return found


def _acts_as_linear(module: Any) -> bool:
    """Test whether a subclass of nn.Linear computes just that. Some, such as routers, do more."""
    x, weight = torch.linspace(-2, 3, 6).view(2, 3), torch.linspace(-1, 2, 12).view(4, 3)
    bias = None if module.bias is None else torch.linspace(1, 2, 4)
    tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    try:
        result = torch.func.functional_call(module, tensors, (x,))
        return isinstance(result, torch.Tensor) and torch.allclose(result, F.linear(x, weight, bias))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False


def is_transposed(module: nn.Module) -> bool:
    """Whether the layer keeps its weight as [in, out], as GPT-2's do."""
    return isinstance(module, Conv1D)


def features(module: Any) -> tuple[int, int]:
    """A linear layer's (out, in) sizes."""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def decoder_linears(model: CausalLM) -> dict[str, nn.Module]:
    """The text decoder's linear layers by name, without the head, routers, or layers that are never called."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()} - routers(model)
    inside -= _listed_layers(model.get_decoder(), _READ_NOT_CALLED)
    return {name: module for name, module in find_linears(model).items() if module in inside}


def tower_linears(model: CausalLM) -> dict[str, nn.Module]:
    """The linear layers of the vision tower and its projector by name, without SigLIP's head, which nothing reads."""
    found = {
        f"{path}.{name}": x for path, tower in vision_towers(model).items() for name, x in find_linears(tower).items()
    }
    return {name: module for name, module in found.items() if ".head." not in name}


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


def adopt_model(model: CausalLM, compute: Compute) -> None:
    """Apply `adopt` to the text decoder, its experts and the head, and record `compute` for `compute_of`."""
    decoder, embedding = model.get_decoder(), model.get_input_embeddings()
    for root in (decoder, model.get_output_embeddings()):
        if root is not None:
            adopt(root, compute)
    adopt_experts(model, compute)
    extend(embedding, StreamEmbedding)
    decoder.compute = vars(embedding)["compute"] = compute


def compute_of(model: CausalLM) -> Compute:
    """The dtype settings that all the model's modules share."""
    return model.get_decoder().compute


def quantization_of(model: CausalLM) -> str:
    """The `quantize` value that reproduces this model's base. FP4, FP8 and MXFP4 come only from a checkpoint."""
    modules: list[Any] = list(model.modules())
    kinds = {module.weight.quant_type for module in modules if is_bitsandbytes_4bit(module)}
    kinds |= {module.kind for module in modules if isinstance(module, HoldsScales)}
    return next((kind for kind in ("nf4", "int8") if kind in kinds), "none")


def matmul_dtype(decoder: TextDecoder) -> torch.dtype:
    """The dtype of this call's matmuls. The layers' weights decide, since an embedding is often kept in fp32."""
    embedding, cast = decoder.get_input_embeddings(), None
    stored = weight_of(embedding).dtype
    for module in decoder.modules():
        cast = gathered_dtype(module) if is_fsdp_unit(module) else cast
        if isinstance(module, AdaptableLinear):
            stored = module.stored_dtype()
            break
    return decoder.compute.dtype(cast or stored, running_device(embedding))


def bare_weights(model: CausalLM) -> dict[str, torch.dtype]:
    """The dtype of each decoder module that multiplies by a matrix in its own code, as routers do, by name."""
    return {
        name: parameter.dtype
        for name, module in model.get_decoder().named_modules()
        if not isinstance(module, (AdaptableLinear, FastExperts, nn.Embedding, TokenAdapter)) and ".lora_" not in name
        for parameter in module.parameters(recurse=False)
        if parameter.ndim > 1
    }


def also_read_directly(decoder: nn.Module) -> set[nn.Module]:
    """The layers whose weights the model also reads directly, and which can be adapted but not quantised."""
    return _listed_layers(decoder, _ALSO_READ)


def _listed_layers(decoder: nn.Module, table: Mapping[str, tuple[str, ...]]) -> set[nn.Module]:
    return {
        child
        for owner in decoder.modules()
        for pattern, names in table.items()
        if re.search(pattern, type(owner).__name__)
        for name, child in owner.named_children()
        if name in names
    }


def without_gradient(decoder: nn.Module) -> set[nn.Module]:
    """The modules that get no gradient from a text's loss. `all-linear` leaves them out."""
    return {
        module
        for name, block in decoder.named_modules()
        if name.rpartition(".")[2] in _NO_GRADIENT_NAMES or re.search(_NO_GRADIENT_CLASSES, type(block).__name__)
        for module in block.modules()
    }
