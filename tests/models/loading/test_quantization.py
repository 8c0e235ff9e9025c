"""Quantised formats that cannot be trained on are refused by name."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from anytune import InputError
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage

FOUR_BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def load(folder):
    source = find_model(str(folder))
    return load_model(source, Storage.of(source, torch.device("cpu"), torch.float32, "none"))


def with_config(folder, **values):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **values}), encoding="utf-8")
    return folder


@pytest.mark.parametrize(
    ("values", "name"),
    [
        *(({"quantization_config": {"quant_method": x}}, x) for x in ("gptq", "awq", "nvfp4", "exl2", "hqq")),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}}, "bitsandbytes 8-bit"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes 8-bit"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "mlx"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "awq"),
        # The format is the obstacle that counts, even if the family is unknown too.
        ({"model_type": "novel", "quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ],
)
def test_a_config_names_its_format(tmp_path, values, name):
    with pytest.raises(InputError, match=rf"already quantised \({name}\).*--quantize nf4"):
        find_model(str(with_config(tmp_path, **values)))


@pytest.mark.parametrize(
    "fault",
    [
        {"load_in_4bit": "true"},
        {"bnb_4bit_quant_type": "int4"},
        {"bnb_4bit_use_double_quant": "false"},
        {"llm_int8_skip_modules": "lm_head"},
        {"llm_int8_skip_modules": ["(", 1]},
    ],
    ids=str,
)
def test_a_wrong_4_bit_setting_is_named(tmp_path, fault):
    with pytest.raises(InputError, match=f"has {next(iter(fault))} .* should be"):
        find_model(str(with_config(tmp_path, quantization_config=FOUR_BIT | fault)))


@pytest.mark.parametrize(
    ("ending", "name"), [("qweight", "gptq"), ("weight_scale_inv", "scaled weights"), ("SCB", "bitsandbytes 8")]
)
def test_tensors_name_a_format_that_the_config_does_not(model_folder, tmp_path, ending, name):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    tensors = safetensors.torch.load_file(model_folder() / "model.safetensors")
    tensors[f"model.layers.0.mlp.up_proj.{ending}"] = torch.ones(1)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(InputError, match=rf"already quantised \({name}"):
        load(folder)


def test_a_gguf_file_or_a_folder_of_them(model_folder, tmp_path):
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (file, tmp_path):
        with pytest.raises(InputError, match=r"already quantised \(gguf\)"):
            find_model(str(name))
    shutil.copy(model_folder() / "config.json", tmp_path)
    with pytest.raises(InputError, match=r"already quantised \(gguf\)"):
        load(tmp_path)
