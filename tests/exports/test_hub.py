"""Uploads, and bases that come from the Hub, with its real client and a local server."""

import json
import shutil
from unittest import mock

import pytest
from huggingface_hub import ModelCard

import anytune
from anytune.exports import job, reference
from tests.exports import gguf_cases
from tests.exports import local_hub as stand_in
from tests.tiers import grid, tiered

local_hub, adapter, without_llama_cpp = stand_in.local_hub, gguf_cases.adapter, gguf_cases.without_llama_cpp
pytestmark = pytest.mark.usefixtures("without_llama_cpp")

CARD = b"---\nlicense: other\nlicense_name: own-terms\n---\n"
COMPANIONS = {"LICENSE": b"Terms.", "preprocessor_config.json": b"{}", "README.md": CARD}


@pytest.fixture
def hub_base(local_hub, model_folder):
    local_hub.repos["lab/base"] = {file.name: file.read_bytes() for file in model_folder().iterdir()} | COMPANIONS
    return "lab/base"


@pytest.fixture
def no_weights_load(monkeypatch):
    monkeypatch.setattr(reference, "load_model", lambda *_, **__: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize("to", ["merged", "peft", "gguf", "gguf-adapter"])
def test_a_repository_with_files_is_refused_before_any_work(command, adapter, local_hub, no_weights_load, tmp_path, to):
    local_hub.repos["ada/parrot"] = {"README.md": b"Mine."}
    result = command("export", adapter, to=to, out=tmp_path / "out", push="parrot")
    assert result.code == 2 and "already holds 1 file" in result.err and "--overwrite" in result.err
    assert local_hub.repos["ada/parrot"] == {"README.md": b"Mine."} and not (tmp_path / "out").exists()


def test_a_repository_that_cannot_be_listed_is_not_taken_for_empty(command, adapter, local_hub, tmp_path):
    local_hub.repos["ada/parrot"], local_hub.failing = {"README.md": b"Mine."}, "ada/parrot"
    result = command("export", adapter, to="merged", out=tmp_path / "out", push="parrot")
    assert result.code == 2 and "could not look at 'ada/parrot'" in result.err


def test_files_that_arrive_during_the_export_are_not_replaced(command, adapter, local_hub, tmp_path):
    files = local_hub.repos["ada/parrot"] = {".gitattributes": b""}
    with mock.patch.object(job, "_note_drift", lambda *_: files.update({"README.md": b"Mine."})):
        result = command("export", adapter, to="peft", out=tmp_path / "out", push="parrot")
    assert result.code == 1 and "has gained 'README.md'" in result.err and files["README.md"] == b"Mine."


def test_overwrite_replaces_the_model_and_leaves_nothing_of_it_to_be_loaded(adapter, local_hub, tmp_path):
    earlier = ("README.md", "system.txt", "model-00001-of-00002.safetensors", "adapter_config.json", "notes.txt")
    files = local_hub.repos["ada/parrot"] = dict.fromkeys((*earlier, "run.json", "asking.json"), b"Earlier.")
    out = anytune.export(adapter, to="merged", out=tmp_path / "out", push="parrot", overwrite=True)
    assert files == {file.name: file.read_bytes() for file in out.iterdir()} | {"notes.txt": b"Earlier."}


def test_a_pushed_gguf_has_its_type_in_its_name_and_ollamas_files(command, adapter, local_hub, tmp_path):
    system = 'Say """ \U0001f6a2'
    result = command("export", adapter, to="gguf", quant="q8_0", out=tmp_path / "a", push="parrot", system=system)
    files = local_hub.repos["ada/parrot"]
    assert [name for name in files if name.endswith(".gguf")] == ["model-Q8_0.gguf"]
    assert files["Modelfile"].startswith(b'FROM ./model-Q8_0.gguf\nTEMPLATE """' + files["template"] + b'"""')
    assert files["system"].decode() == system
    assert json.loads(files["params"]) == {"stop": ["<|end|>"], "num_ctx": 256, "repeat_penalty": 1}
    assert "ollama run hf.co/ada/parrot:Q8_0" in result.out and b"-m ./model-Q8_0.gguf" in files["README.md"]

    again = command("export", adapter, "--overwrite", to="gguf", out=tmp_path / "b", push="parrot")
    assert {"model-F16.gguf", "model-Q8_0.gguf"} <= files.keys() and "keeps model-Q8_0.gguf" in again.err
    assert not {"system", "system.txt"} & files.keys()


@pytest.fixture
def telltale_adapter(adapter, tmp_path):
    """Its base was saved by an older transformers, which wrote the paths of its files into their settings."""
    base = shutil.copytree(adapter.parent / "base", tmp_path / "base")
    paths = {
        "config.json": ["_name_or_path"],
        "tokenizer_config.json": ["name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file"],
    }
    for name, keys in paths.items():
        values = json.loads((base / name).read_bytes()) | {key: str(base / "file") for key in keys}
        (base / name).write_text(json.dumps(values), "utf-8")
    return gguf_cases.save_adapter(base, tmp_path / "adapter")


@grid(to=["merged", "peft", "gguf", "gguf-adapter", "gguf-adapter on a file"], quick=[0, 1, 2], rest="slow")
def test_a_pushed_export_holds_no_local_path(telltale_adapter, local_hub, tmp_path, to):
    base = None
    if to.endswith("file"):
        base = anytune.export(tmp_path / "base", to="gguf", out=tmp_path / "gguf") / "model.gguf"
    anytune.export(telltale_adapter, to=to.split()[0], out=tmp_path / "out", push="parrot", base=base, quantize="nf4")
    files = local_hub.repos["ada/parrot"]
    weights = {"merged": "model.safetensors", "peft": "adapter_model.safetensors", "gguf": "model-F16.gguf"}
    assert weights.get(to, "adapter-F32.gguf") in files
    assert not [name for name, content in files.items() if tmp_path.parent.name.encode() in content]


def test_an_adapter_that_is_not_pushed_keeps_its_bases_path_in_one_file_and_says_so(telltale_adapter, tmp_path, capsys):
    out = anytune.export(telltale_adapter, to="peft", out=tmp_path / "out")
    assert [x.name for x in out.iterdir() if tmp_path.parent.name.encode() in x.read_bytes()] == ["adapter_config.json"]
    assert "adapter_config.json has the path of the base's folder" in capsys.readouterr().err


@grid(missed=["LICENSE", "preprocessor_config.json"], quick=["LICENSE"])
def test_a_file_that_the_hub_fails_to_give_is_not_left_out(
    command, recipe, hub_base, local_hub, tmp_path, no_weights_load, missed
):
    local_hub.failing = missed
    run = anytune.train(**recipe | {"model": hub_base, "max_steps": 1}).path
    for is_offline in (False, True):
        local_hub.set_offline(is_offline)
        result = command("export", run, to="merged", out=tmp_path / "out")
        assert result.code == 2 and missed in result.err and "hf download lab/base" in result.err
        assert not (tmp_path / "out").exists()


def test_the_card_and_the_config_name_a_hub_base_and_its_licence(peft_adapter, hub_base, tmp_path):
    out = anytune.export(peft_adapter, to="peft", out=tmp_path / "out", base=hub_base)
    expected = {"base_model": hub_base, "base_model_relation": "adapter", "license": "other"}
    assert ModelCard.load(out / "README.md").data.to_dict().items() >= expected.items()
    config = json.loads((out / "adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["revision"]) == (hub_base, stand_in.COMMIT)


@pytest.mark.slow
def test_an_offline_export_has_what_training_fetched(recipe, hub_base, local_hub, tmp_path):
    run = anytune.train(**recipe | {"model": hub_base, "max_steps": 1}).path
    local_hub.set_offline(True)
    out = anytune.export(run, to="merged", out=tmp_path / "offline")
    assert (out / "LICENSE").read_bytes() == b"Terms." and (out / "preprocessor_config.json").exists()
    assert ModelCard.load(out / "README.md").data.license == "other"


@pytest.mark.parametrize(
    ("part", "to"), tiered([(".", "merged"), ("checkpoints/step-000002", "merged"), (".", "gguf")], quick=[0])
)
def test_a_full_fine_tunes_card_has_its_base_and_licence(recipe, hub_base, local_hub, tmp_path, part, to):
    run = anytune.train(**recipe | {"model": hub_base, "method": "full", "save_every": 2}).path
    local_hub.set_offline(True)
    card = ModelCard.load((out := anytune.export(run / part, to=to, out=tmp_path / "out")) / "README.md")
    expected = {"base_model": hub_base, "base_model_relation": "finetune", "license_name": "own-terms"}
    assert card.data.to_dict().items() >= expected.items() and stand_in.COMMIT in card.text
    assert (out / "LICENSE").read_bytes() == b"Terms."
    assert (out / "preprocessor_config.json").exists() == (to == "merged")


@pytest.mark.slow
def test_the_licence_follows_a_line_of_local_full_fine_tunes_or_is_said_to_be_unknown(recipe, tmp_path):
    base = shutil.copytree(recipe["model"], tmp_path / "ancestor")
    (base / "README.md").write_bytes(CARD)
    full = anytune.train(**recipe | {"model": base, "method": "full", "max_steps": 1}).path
    run = anytune.train(**recipe | {"model": full, "out": tmp_path / "second", "max_steps": 1}).path
    assert ModelCard.load(anytune.export(run, to="peft", out=tmp_path / "a") / "README.md").data.license == "other"
    shutil.rmtree(base)
    card = ModelCard.load(anytune.export(full, to="merged", out=tmp_path / "b") / "README.md")
    assert "A full fine-tune of ` ancestor `" in card.text and "licence holds, and is not known" in card.text
