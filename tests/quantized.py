"""Tiny checkpoints that transformers and bitsandbytes save in 4 bits, and plain twins of quantised models."""

import shutil

import torch
from bitsandbytes import functional, nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from tests import oracle, tiny


def save_four_bit(plain, folder, kind="nf4", nested=True, block=64, skipped=None, storage="uint8", shard="1GB"):
    """Returns the checkpoint, and an fp32 one of the values that bitsandbytes decodes it to."""
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_quant_storage=storage,
        llm_int8_skip_modules=skipped,
    )
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=config, device_map={"": "cpu"})
    twin = oracle.base_model(plain)
    layers = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear4bit)}
    if block != 64:
        # transformers has no setting for it.
        for name, layer in layers.items():
            options = {"blocksize": block, "compress_statistics": nested, "quant_type": kind}
            layer.weight = nn.Params4bit(_matrix(twin.get_submodule(name)), False, module=layer, **options).to("cpu")
    model.save_pretrained(folder / "packed", max_shard_size=shard)
    for name, layer in layers.items():
        state = layer.weight.quant_state
        # Training sees the decoder's values before any rounding to 16 bits.
        state.dtype = state.dtype if name == "lm_head" else torch.float32
        _matrix(twin.get_submodule(name)).copy_(functional.dequantize_4bit(layer.weight.data, state))
    twin.save_pretrained(folder / "twin")
    for name in ("packed", "twin"):
        tiny.tokenizer().save_pretrained(folder / name)
    return folder / "packed", folder / "twin"


def save_int8_twin(plain, folder):
    """The decoder's linear weights and experts, rounded by torch's own quantiser to 255 levels a row."""
    twin = oracle.base_model(plain)
    for weight in oracle.decoder_weights(twin):
        scales, zeros = weight.abs().amax(1) / 127, torch.zeros(len(weight), dtype=torch.int32)
        weight.copy_(torch.fake_quantize_per_channel_affine(weight, scales, zeros, 0, -127, 127))
    twin.save_pretrained(shutil.copytree(plain, folder))
    return folder


def _matrix(module):
    return module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
