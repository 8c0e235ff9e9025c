"""Tiny checkpoints in FP8 and MXFP4, laid out as published ones are, and twins that transformers has dequantised."""

import json
import re
import shutil

import safetensors.torch
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from tests import oracle

_LAYERS = re.compile(r"layers\.\d+\.(self_attn|mlp|block_sparse_moe)\..*(_proj|\.w\d)\.weight")


def rewrite(plain, folder, tensors, quantization, **changes):
    """Save the tensors in two shards, which separate each weight from its scales."""
    shutil.copytree(plain, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    places = {key: f"model-{int('scale' in key)}.safetensors" for key in tensors}
    for file in set(places.values()):
        safetensors.torch.save_file({k: x.contiguous() for k, x in tensors.items() if places[k] == file}, folder / file)
    config = json.loads((plain / "config.json").read_bytes()) | {"quantization_config": quantization} | changes
    for file, values in (
        ("config.json", config),
        ("model.safetensors.index.json", {"metadata": {}, "weight_map": places}),
    ):
        (folder / file).write_text(json.dumps(values), encoding="utf-8")
    return folder


def tensors_of(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in safetensors.torch.load_file(file).items()}


def in_fp8(weight, block):
    """The codes, a scale for each block, and the values that they stand for."""
    (rows, columns), (height, width) = weight.shape, block
    padded = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    scales = padded.abs().unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3)) / 448
    expanded = torch.kron(scales, torch.ones(block))[:rows, :columns]
    codes = (weight / expanded).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * expanded


def save_fp8(plain, folder, block=(4, 8)):
    """DeepSeek's and Qwen's layout. Without a block it is Mistral's, with a scale for each tensor."""
    tensors = tensors_of(plain)
    for key in list(filter(_LAYERS.search, tensors)):
        tensors[key], scales, _ = in_fp8(tensors[key], block or tensors[key].shape)
        tensors[f"{key}_scale_inv"] = scales if block else scales.squeeze()
        if not block:
            tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic" if block else "static", "weight_block_size": block}
    packed = rewrite(plain, folder / "packed", tensors, config)
    return packed, _twin(plain, packed, FineGrainedFP8Config(dequantize=True))


def _with_scales(plain, block=None):
    """The tensors, by default with a scale for each row, and the values that they stand for."""
    tensors, values = tensors_of(plain), tensors_of(plain)
    for key in list(filter(_LAYERS.search, tensors)):
        own = block or (1, tensors[key].shape[1])
        tensors[key], tensors[f"{key}_scale"], values[key] = in_fp8(tensors[key], own)
    return tensors, values


def save_fbgemm(plain, folder):
    """Meta's layout, in which some layers are left as they were. The twin is made here."""
    (tensors, values), own = _with_scales(plain), tensors_of(plain)
    skipped = [key.removesuffix(".weight") for key in own if ".self_attn." in key]
    for key in (f"{name}.weight" for name in skipped):
        tensors[key] = values[key] = own[key]
        del tensors[f"{key}_scale"]
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": skipped}
    return rewrite(plain, folder / "packed", tensors, config), _with_values(plain, folder / "twin", values)


def save_fp8_stacks(plain, folder, block=(16, 32), is_transposed=False):
    """Experts in whole stacks, with a grid of scales for each. The twin is made here."""
    tensors, values = tensors_of(plain), tensors_of(plain)
    for key in [key for key in tensors if key.endswith("_proj")]:
        parts = zip(
            *(in_fp8(matrix, block) for matrix in (tensors[key].mT if is_transposed else tensors[key])), strict=True
        )
        tensors[key], tensors[f"{key}_scale_inv"], values[key] = map(torch.stack, parts)
    config = {"quant_method": "fp8", "weight_block_size": block, "modules_to_not_convert": ["self_attn"]}
    return rewrite(plain, folder / "packed", tensors, config), _with_values(plain, folder / "twin", values)


def save_fp8_beside_tower(plain, folder):
    """Ministral 3's layout: the text model has a scale for each tensor. The twin is made here."""
    tensors, values = tensors_of(plain), tensors_of(plain)
    for key in [key for key in filter(_LAYERS.search, tensors) if key.startswith("language_model.")]:
        tensors[key], scale, values[key] = in_fp8(tensors[key], tensors[key].shape)
        tensors[f"{key}_scale_inv"] = scale.squeeze()
        tensors[key.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config = {"quant_method": "fp8", "activation_scheme": "static", "modules_to_not_convert": skipped}
    return rewrite(plain, folder / "packed", tensors, config), _with_values(plain, folder / "twin", values)


def save_compressed(plain, folder, block=None):
    """compressed-tensors' layout. The twin is made here."""
    tensors, values = _with_scales(plain, block)
    weights = {"type": "float", "num_bits": 8, "strategy": "block" if block else "channel", "block_structure": block}
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": {"weights": weights}},
        "ignore": ["re:.*head"],
    }
    return rewrite(plain, folder / "packed", tensors, config), _with_values(plain, folder / "twin", values)


def save_experts_in_nf4(plain, folder):
    """As bitsandbytes saved a mixture under transformers 4, in which each expert had linear layers."""
    tensors, values = tensors_of(plain), tensors_of(plain)
    for key in list(filter(_LAYERS.search, tensors)):
        tensors[key], state = oracle.bitsandbytes_nf4(values[key])
        tensors |= {f"{key}.{part}": x.clone() for part, x in state.as_dict(packed=True).items()}
        values[key] = oracle.through_nf4(values[key])
    config = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    packed = rewrite(plain, folder / "packed", tensors, config, transformers_version="4.57.1")
    return packed, _with_values(plain, folder / "twin", values)


def _with_values(plain, folder, values):
    values = {key: x.contiguous() for key, x in values.items()}
    safetensors.torch.save_file(values, shutil.copytree(plain, folder) / "model.safetensors")
    return folder


def save_mxfp4(plain, folder):
    """gpt-oss's layout, with random bytes."""
    tensors, generator = tensors_of(plain), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, inner, out = tensors.pop(key).shape
        for part, shape, limits in (("blocks", (16,), (0, 256)), ("scales", (), (120, 124))):
            size = (count, out, inner // 32, *shape)
            tensors[f"{key}_{part}"] = torch.randint(*limits, size, generator=generator, dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    # The published config names no dtype.
    packed = rewrite(plain, folder / "packed", tensors, config, dtype=None)
    return packed, _twin(plain, packed, Mxfp4Config(dequantize=True))


def _twin(plain, packed, config):
    decoded = AutoModelForCausalLM.from_pretrained(packed, dtype=torch.float32, quantization_config=config)
    twin = oracle.base_model(plain)
    twin.load_state_dict(decoded.state_dict())
    twin.save_pretrained(folder := shutil.copytree(plain, packed.with_name("twin")))
    return folder
