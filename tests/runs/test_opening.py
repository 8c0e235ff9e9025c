"""A folder or a repository that holds weights and an adapter is the model that transformers loads from it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import anytune
from anytune import InputError
from anytune.data.examples import Example
from anytune.inference.trained_model import TrainedModel
from tests import model_hub, oracle, tiny

IDS = torch.arange(3, 20)[None]
EXACT = {"precision": "fp32", "device": "cpu"}


@pytest.fixture
def both(model_folder, tmp_path):
    """Its adapter names another base, whose weights differ from those beside it."""
    model, folder = tiny.model(), tmp_path / "both"
    model.model.norm.weight.data.mul_(1.5)
    oracle.save_adapter(model_folder(), folder)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with model_hub.serving(monkeypatch, tmp_path / "hub") as repositories:
        yield repositories


@pytest.fixture
def loss_in_transformers(command, recipe):
    lines = command("data", recipe["data"], "--json", model=recipe["model"]).out.splitlines()
    examples = [Example("", **json.loads(line)) for line in lines]
    return lambda name: oracle.mean_loss(AutoModelForCausalLM.from_pretrained(name), examples).item()


@pytest.fixture
def loss_in_eval(command, recipe):
    def run(name, **keys):
        outcome = command("eval", name, "--json", data=recipe["data"], **EXACT, **keys)
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)["loss"]

    return run


def first_loss(recipe, model, **keys):
    run = anytune.train(**recipe | {"model": model, "batch_size": 11, "max_steps": 1}, **keys)
    return tiny.read_jsonl(run.path / "metrics.jsonl")[0]["loss"]


def test_eval_load_and_export_put_the_adapter_on_the_weights_beside_it(
    both, loss_in_eval, loss_in_transformers, tmp_path
):
    expected = AutoModelForCausalLM.from_pretrained(both)(IDS).logits
    assert loss_in_eval(both) == pytest.approx(loss_in_transformers(both), abs=1e-5)
    assert tiny.relative_error(anytune.load(both, **EXACT)[0](IDS).logits, expected) < 1e-5
    merged = anytune.export(both, to="merged", out=tmp_path / "merged", **EXACT)
    assert tiny.relative_error(AutoModelForCausalLM.from_pretrained(merged)(IDS).logits, expected) < 1e-5


def test_training_goes_on_from_the_adapter(both, recipe, command, loss_in_eval, loss_in_transformers):
    assert first_loss(recipe, both) == pytest.approx(loss_in_transformers(both), abs=1e-5)
    assert loss_in_eval(recipe["out"]) == pytest.approx(loss_in_transformers(recipe["out"]), abs=1e-5)
    assert "rank 4" in command("plan", model=both).out


@pytest.mark.slow
def test_such_a_run_resumes_and_its_recipe_repeats_it(both, recipe, tmp_path):
    run = anytune.train(**recipe | {"model": both}, save_every=1)
    (run.path / "adapter_model.safetensors").unlink()
    assert anytune.train(**recipe | {"model": both}, save_every=1, resume=True).loss == run.loss
    assert anytune.train(run.path / "recipe.yaml", out=tmp_path / "again").loss == run.loss


@pytest.mark.slow
def test_a_run_that_trained_on_the_bare_weights_keeps_them(both, recipe, tmp_path, loss_in_eval):
    base = shutil.copytree(both, tmp_path / "base", ignore=shutil.ignore_patterns("adapter_*"))
    run = anytune.train(**recipe | {"model": base}, save_every=1)
    before = loss_in_eval(run.path)
    shutil.copytree(both, base, dirs_exist_ok=True)
    assert loss_in_eval(run.path) == before
    (run.path / "adapter_model.safetensors").unlink()
    assert anytune.train(**recipe | {"model": base}, save_every=1, resume=True).loss == run.loss


@pytest.mark.slow
def test_weights_that_were_put_into_a_run_are_its_base(both, recipe, loss_in_eval, loss_in_transformers):
    run = anytune.train(**recipe).path
    for name in ("config.json", "model.safetensors"):
        shutil.copy(both / name, run)
    assert loss_in_eval(run) == pytest.approx(loss_in_transformers(run), abs=1e-5)


def test_what_cannot_start_from_the_adapter_is_refused(both, recipe, tmp_path):
    with pytest.raises(InputError, match=r"comes with an adapter.*--to merged"):
        anytune.train(**recipe | {"model": both}, method="full")
    oracle.save_adapter(recipe["model"], tmp_path / "other")
    with pytest.raises(InputError, match=r"comes with an adapter.*is another"):
        anytune.train(**recipe | {"model": both}, init_adapter=tmp_path / "other")


@pytest.mark.slow
def test_on_the_hub_the_adapter_goes_on_the_base_that_it_names(hub, both, recipe, loss_in_eval, loss_in_transformers):
    hub["owner/both"] = model_hub.files_of(both)
    expected = loss_in_transformers("owner/both")
    assert expected != pytest.approx(loss_in_transformers(both), abs=1e-3)
    assert loss_in_eval("owner/both", revision="main") == pytest.approx(expected, abs=1e-5)
    assert first_loss(recipe, "owner/both") == pytest.approx(expected, abs=1e-5)
    logits = AutoModelForCausalLM.from_pretrained("owner/both")(IDS).logits
    assert tiny.relative_error(anytune.load("owner/both", **EXACT)[0](IDS).logits, logits) < 1e-5


@pytest.mark.slow
def test_an_uploaded_run_brings_its_template_and_its_system_prompt(hub, recipe, loss_in_eval, monkeypatch, tmp_path):
    run = anytune.train(**recipe, system="Be brief.", chat_template="vicuna").path
    hub["owner/run"] = {
        name: x for name, x in model_hub.files_of(run).items() if name not in ("run.json", "recipe.yaml")
    }
    assert loss_in_eval("owner/run") == loss_in_eval(run)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert TrainedModel("owner/run", {}).recipe.system == "Be brief."
    out = anytune.export("owner/run", to="merged", out=tmp_path / "merged")
    assert (out / "system.txt").read_bytes() == b"Be brief.\n"


def test_an_adapters_file_in_place_of_its_folder_is_named_as_such(recipe, tmp_path):
    file = anytune.train(**recipe).path / "adapter_model.safetensors"
    (mlx := tmp_path / "adapters.safetensors").touch()
    for keys, cause in (
        ({"model": file}, "holds an adapter, not a model"),
        ({"init_adapter": file}, "is a file, and an adapter is a folder"),
        ({"model": mlx}, "mlx-lm"),
        ({"init_adapter": mlx}, "mlx-lm"),
    ):
        with pytest.raises(anytune.InputError, match=cause):
            anytune.train(**recipe | keys | {"out": tmp_path / "next"})
