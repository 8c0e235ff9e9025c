"""Built-in recipes and other trainers' files, through the commands."""

import json

import pytest
import yaml
from peft import PeftModel

import anytune
from anytune.recipe.files import builtin_recipes
from anytune.recipe.schema import Recipe
from tests import oracle, tiny
from tests.original_llama import save_original_llama
from tests.preferences import pairs
from tests.recipe.theirs import AXOLOTL, EARLY_TORCHTUNE, TORCHTUNE
from tests.tiers import grid


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(text):
        (tmp_path / "theirs.yaml").write_text(text, encoding="utf-8")
        return "theirs.yaml"

    return save


@grid(dtype=["bf16", "fp32"], slow=["bf16"])
def test_an_early_torchtune_file_trains_a_model_in_metas_format(command, save, tmp_path, dtype):
    save_original_llama(tmp_path / "bases/early")
    rows = [{"instruction": f"the {x}", "input": "north" * (len(x) % 2), "output": f"at {x}"} for x in tiny.WORDS]
    data = tiny.write_jsonl(tmp_path / "alpaca.jsonl", rows)
    outcome = command("train", save(EARLY_TORCHTUNE), "device=cpu", f"dtype={dtype}", data=data, samples=0)
    assert outcome.code == 0 and f", in {dtype}" in outcome.err, outcome.err
    steps = tiny.read_jsonl(tmp_path / "runs/early/metrics.jsonl")
    assert [step["lr"] for step in steps] == pytest.approx([5e-4 * step for step in range(1, 9)])
    assert steps[-1]["loss"] < steps[0]["loss"]
    # Prompts are trained too, so only each row's first token is no target.
    assert all(step["target_tokens"] == step["tokens"] - 2 for step in steps)


def test_an_axolotl_file_trains_as_the_recipe_that_it_resolves_to(command, save, model_folder, tmp_path):
    turns = ([{"who": x["role"], "said": x["content"]} for x in row["messages"]] for row in tiny.chats(10))
    tiny.write_jsonl(tmp_path / "logs.jsonl", [{"log": log} for log in turns])
    file = save(AXOLOTL.replace("bases/harbour", str(model_folder())) + "bf16: false\ntf32: false")
    (tmp_path / "ours.yaml").write_text(command("recipe", file).out, encoding="utf-8")
    theirs, ours = anytune.train(file, samples=0), anytune.train("ours.yaml", out="again", samples=0)
    assert (theirs.steps, theirs.loss, theirs.eval_loss) == (4, ours.loss, ours.eval_loss)
    config = PeftModel.from_pretrained(oracle.base_model(model_folder()), theirs.path).peft_config["default"]
    assert (config.r, config.lora_alpha) == (6, 9)


def test_a_format_of_ones_own_is_written_as_it_stands(command, save, model_folder, tmp_path):
    entry = "{path: a.jsonl, type: {field_instruction: q, format: '[Q] {instruction} [A]', system_prompt: 'Hush. '}}"
    ours = json.loads(command("recipe", save(f"{AXOLOTL}datasets: [{entry}]"), "--json").out)
    flags = {"columns": json.dumps(ours["columns"]), "system": ours["system"], "chat_template": ours["chat_template"]}
    file = tiny.write_jsonl(tmp_path / "a.jsonl", [{"q": "gulls", "output": " follow"}])
    assert "Hush. [Q] gulls [A][[ follow<|end|>]]" in command("data", file, model=model_folder(), **flags).out


def test_plan_takes_their_file_with_edits_and_flags(command, save, recipe):
    flags = {key: recipe[key] for key in ("model", "data", "device")}
    outcome = command("plan", save(TORCHTUNE), "dtype=fp32", "--json", "~tokenizer", **flags)
    assert json.loads(outcome.out)["precision"] == "fp32" and "<- dtype: fp32" in outcome.err


def test_recipe_prints_every_key_and_touches_nothing(command, save, tmp_path):
    outcome = command("recipe", save(TORCHTUNE), "model.lora_rank=5", "epochs=7", "--json", epochs=3)
    resolved = json.loads(outcome.out)
    assert list(resolved) == list(Recipe.model_fields) and [file.name for file in tmp_path.iterdir()] == ["theirs.yaml"]
    assert (resolved["rank"], resolved["epochs"], resolved["targets"]) == (5, 3, ["v_proj", "o_proj"])
    assert json.loads(command("recipe", save("rank: 3"), "--json").out)["targets"] == "all-linear"


def test_a_refusal_is_all_that_is_printed(command, save):
    outcome = command("train", save(AXOLOTL + "neftune_noise_alpha: 5"))
    assert (outcome.code, outcome.out) == (2, "") and outcome.err.startswith("Error: This Axolotl recipe")


def test_built_in_recipes_are_listed_and_need_only_data(command):
    listed = json.loads(command("recipe", "--json").out)
    assert {"chat", "qlora"} <= listed.keys() and command("recipe").out.count("\n") == len(listed)
    for name in listed:
        resolved = yaml.safe_load(command("recipe", name).out)
        assert resolved["model"] and resolved["out"] == f"runs/{name}" and resolved["data"] is None
    assert "Did you mean 'qlora'?" in command("train", "qloar").err


def test_a_file_wins_over_a_built_in_recipe_and_a_folder_does_not(command, save, tmp_path):
    (tmp_path / "chat").write_text("rank: 3", encoding="utf-8")
    (tmp_path / "dora").mkdir()
    assert json.loads(command("recipe", "chat", "--json").out)["rank"] == 3
    assert json.loads(command("recipe", "dora", "--json").out)["method"] == "dora"


@grid(name=builtin_recipes(), quick=["qlora"], slow=["full", "classify"])
def test_a_built_in_recipe_trains(command, recipe, name):
    keys = {key: recipe[key] for key in ("model", "data", "out", "device", "precision", "samples")}
    if name == "dpo":
        tiny.write_jsonl(keys["data"], pairs(11))
    if name == "grpo":
        file = keys["data"].with_name("rewards.py")
        file.write_text("def total(completion_ids, **_):\n    return list(map(sum, completion_ids))", encoding="utf-8")
        keys |= {"reward": f"{file}:total", "max_new_tokens": 4}
    outcome = command("train", name, **keys, max_steps=1)
    assert outcome.code == 0 and outcome.out.startswith("Trained 1 step"), outcome.err
