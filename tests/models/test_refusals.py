"""Models that cannot be used: other quantised formats, and those that the Hub does not give."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from anytune import InputError
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from tests import model_hub

FOUR_BIT = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def load(name, revision=None):
    source = find_model(str(name), revision)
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


@pytest.fixture
def files(model_folder, tmp_path, monkeypatch):
    """Those of 'owner/model'."""
    with model_hub.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories.setdefault("owner/model", model_hub.files_of(model_folder()))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, "GatedRepo"), r"is gated\. Accept its terms at https://huggingface.co/owner/model, .*hf auth login"),
        ((403, ""), "refused access.*a token that may read it"),
    ],
    ids=["gated", "narrow token"],
)
def test_a_refused_file_says_how_to_get_access(files, name, answer, message):
    files[name] = answer
    with pytest.raises(InputError, match=message):
        load("owner/model")


def test_a_missing_model_or_revision(files):
    with pytest.raises(InputError, match=r"no model of that name.*a private model needs 'hf auth login'"):
        load("owner/modle")
    with pytest.raises(InputError, match="has no revision 'v2'"):
        load("owner/model", "v2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.Q8_0.gguf", r"already quantised \(gguf\)"),
        ("params.json", "Meta's format. Run 'hf download owner/model --local-dir DIR'"),
        ("adapter_config.json", "--init-adapter"),
        ("README.md", "has no config.json. Give"),
    ],
)
def test_a_repository_without_a_config_is_told_by_its_files(files, name, message):
    files.clear()
    files[name] = b"-"
    with pytest.raises(InputError, match=message):
        load("owner/model")


def test_offline_mode_uses_the_cache_or_says_how_to_fill_it(files, monkeypatch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return load("owner/model")

    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE is set.*'hf download owner/model'"):
        offline()
    find_model("owner/model")
    with pytest.raises(InputError, match="go online and run 'hf download owner/model'"):
        offline()
    assert torch.equal(load("owner/model").lm_head.weight, offline().lm_head.weight)
