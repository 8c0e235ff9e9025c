"""A folder that is not what it is given as is refused with the cause, by every command and by the library."""

import dataclasses
import json
import shutil

import pytest
from peft import LoraConfig

import anytune
from anytune import InputError
from anytune.models.loading.source import find_model
from anytune.runs.adapter_files import read_adapter
from tests import oracle, tiny


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values), encoding="ascii")


@pytest.fixture
def adapter(model_folder, tmp_path):
    oracle.save_adapter(model_folder(), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def errors_as_model(command, recipe):
    """A function that returns the error of each command that takes a folder as --model."""

    def run(folder):
        given = {"model": folder, "data": recipe["data"]}
        outcomes = [command("train", **given, out=recipe["out"]), command("plan", **given)]
        outcomes.append(command("data", recipe["data"], model=folder))
        assert [outcome.code for outcome in outcomes] == [2] * 3
        return [outcome.err for outcome in outcomes]

    return run


@pytest.fixture
def errors_as_subject(command, recipe):
    """A function that returns the error of each command that opens a folder, and of `anytune.load`."""

    def run(folder):
        outcomes = [command("eval", folder, data=recipe["data"]), command("chat", folder, prompt="a")]
        outcomes.append(command("export", folder, to="gguf", out=recipe["out"]))
        assert [outcome.code for outcome in outcomes] == [2] * 3
        with pytest.raises(InputError) as raised:
            anytune.load(folder, device="cpu")
        return [*(outcome.err for outcome in outcomes), str(raised.value)]

    return run


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "gpt2", "mistral"])
@pytest.mark.parametrize("lost", ["tokenizer*", "tokenizer.json"])
def test_a_lost_tokenizer_is_noticed_in_each_family(model_folder, tmp_path, family, lost):
    folder = shutil.copytree(model_folder(family), tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(InputError, match="has no tokenizer files"):
        find_model(str(folder)).tokenizer()


@pytest.mark.full
def test_every_command_reports_a_lost_tokenizer(model_folder, tmp_path, errors_as_model, errors_as_subject):
    folder = shutil.copytree(model_folder(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    for error in errors_as_model(folder) + errors_as_subject(folder):
        assert "has no tokenizer files" in error


def test_an_adapter_of_mlx_lm(recipe, tmp_path, errors_as_model, errors_as_subject):
    (folder := tmp_path / "adapters").mkdir()
    config = {"model": "owner/model", "num_layers": 2, "lora_parameters": {"rank": 8, "scale": 20.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config), encoding="ascii")
    (folder / "adapters.safetensors").touch()
    for error in errors_as_model(folder) + errors_as_subject(folder):
        assert "an adapter of mlx-lm" in error and "mlx_lm.fuse" in error
    with pytest.raises(InputError, match="an adapter of mlx-lm"):
        anytune.train(**recipe, init_adapter=folder)
    with pytest.raises(InputError, match="an adapter of mlx-lm"):
        anytune.load_adapter(tiny.model(), folder)


@pytest.mark.parametrize(
    "leftover",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        pytest.param({"quant_method": "bitsandbytes", "load_in_8bit": True}, marks=pytest.mark.full),
        pytest.param({"quant_method": "gptq"}, marks=pytest.mark.full),
        pytest.param({"quant_method": "fp8"}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_a_leftover_quantization_config(model_folder, tmp_path, errors_as_model, errors_as_subject, leftover):
    folder = shutil.copytree(model_folder(), tmp_path / "model")
    edit(folder / "config.json", quantization_config=leftover)
    for error in errors_as_model(folder) + errors_as_subject(folder):
        assert "a leftover quantization_config" in error and "Remove quantization_config" in error


@pytest.mark.parametrize("has_config", [pytest.param(False, marks=pytest.mark.full), True])
def test_an_adapter_given_as_the_model(adapter, recipe, command, errors_as_model, has_config):
    if has_config:
        shutil.copy(recipe["model"] / "config.json", adapter)
    for error in errors_as_model(adapter):
        assert "holds an adapter, not a model" in error and "--init-adapter" in error and str(recipe["model"]) in error
    outcome = command("eval", recipe["model"], model=adapter, data=recipe["data"])
    assert outcome.code == 2 and "holds an adapter" in outcome.err and "--init-adapter" not in outcome.err
    assert command("eval", adapter, data=recipe["data"]).code == 0


@pytest.mark.parametrize("value", [True, 3, "yes", ["q_proj"], {"rank": 2}])
def test_an_unknown_field_of_pefts_config_is_refused_unless_it_is_empty(adapter, value):
    edit(adapter / "adapter_config.json", use_novel_lora=value)
    with pytest.raises(InputError, match="uses use_novel_lora, which anytune does not load"):
        read_adapter(adapter)
    for empty in (None, type(value)()):
        edit(adapter / "adapter_config.json", use_novel_lora=empty)
        assert read_adapter(adapter).lora.modules


def test_every_default_of_peft_loads_and_so_do_its_early_fields(adapter):
    saved = json.loads((adapter / "adapter_config.json").read_bytes())
    assert {field.name for field in dataclasses.fields(LoraConfig)} - saved.keys() <= {"runtime_config"}
    early = {"enable_lora": None, "merge_weights": True, "runtime_config": {"ephemeral_gpu_offload": False}}
    edit(adapter / "adapter_config.json", **early, auto_mapping={"parent_library": "a"}, eva_config={"rho": 2.0})
    assert read_adapter(adapter).lora.modules


@pytest.mark.parametrize(
    ("values", "cause"), [({"r": 8}, "rank 4, not 8"), ({"target_modules": ["q_proj"]}, "leave out")]
)
def test_a_config_of_other_weights_is_refused(adapter, values, cause):
    edit(adapter / "adapter_config.json", **values)
    with pytest.raises(InputError, match=f"does not match its weights: .*{cause}"):
        read_adapter(adapter)


def test_the_config_need_not_list_a_head_that_peft_ties_to_the_embedding(model_folder, tmp_path):
    oracle.save_adapter(model_folder(tie_word_embeddings=True), tmp_path, ["embed_tokens"], ensure_weight_tying=True)
    assert read_adapter(tmp_path).lora.modules.keys() == {"model.embed_tokens", "lm_head"}
