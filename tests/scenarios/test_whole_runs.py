import json
import os
import subprocess
import sys
import warnings

import pytest

import anytune
from anytune.data.examples import Example
from tests import oracle, tiny

CASES = {
    "lora": ({}, {}),
    "qlora": ({}, {"quantize": "nf4"}),
    "tied head": ({"tie_word_embeddings": True}, {"targets": "lm_head,layers.0.mlp.up_proj,v_proj"}),
    "gpt2": ({"family": "gpt2", "head_dim": ..., "num_key_value_heads": ...}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_peft_loads_the_run_and_measures_the_same_held_out_loss(command, recipe, model_folder, tmp_path, name):
    folder, keys = model_folder(**CASES[name][0]), CASES[name][1]
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.chats(5, seed=1))
    run = anytune.train(**recipe | keys | {"model": folder}, eval_data=held_out, epochs=3)
    with warnings.catch_warnings():
        # PEFT only warns of missing keys and unknown fields.
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|fan_in_fan_out)")
        model = oracle.adapted_model(folder, run, nf4="quantize" in keys)
    examples = [
        Example("", **json.loads(x)) for x in command("data", held_out, "--json", model=folder).out.splitlines()
    ]
    assert oracle.mean_loss(model, examples).item() == pytest.approx(run.eval_loss, abs=1e-5)
    assert run.eval_loss < json.loads((run.path / "run.json").read_bytes())["summary"]["first_eval_loss"]
    measured = json.loads(command("eval", run.path, "--json", data=held_out, precision="fp32").out)
    assert measured["loss"] == pytest.approx(run.eval_loss, abs=1e-5)


@pytest.mark.slow
def test_the_saved_recipe_repeats_the_run_in_a_fresh_process_and_another_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = anytune.train(**recipe | {"data": "chats.jsonl"}, seed=7, dropout=0.1)
    command = [sys.executable, "-m", "anytune", "train", "recipe.yaml", "--out", "../again"]
    subprocess.run(command, cwd=run.path, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    first, again = (out / "adapter_model.safetensors" for out in (run.path, tmp_path / "again"))
    assert first.read_bytes() == again.read_bytes()


def test_an_adapter_with_several_ranks_is_saved_as_it_came(recipe, tmp_path, capsys):
    options = {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 1}, "use_rslora": True}
    start = oracle.save_adapter(recipe["model"], tmp_path / "start", ["k_proj", "up_proj", "q_proj"], **options)
    run = anytune.train(**recipe | {"rank": 9}, init_adapter=start)

    def layers(folder):
        modules = oracle.adapted_model(recipe["model"], folder).named_modules()
        return {name: (module.r, module.scaling) for name, module in modules if hasattr(module, "lora_A")}

    assert layers(run.path) == layers(start)
    assert "init_adapter brings its own rank" in capsys.readouterr().err


def test_going_on_from_a_qlora_run_on_another_base_is_told(recipe, tmp_path, capsys):
    start = anytune.train(**recipe | {"out": tmp_path / "start"}, quantize="nf4")
    anytune.train(**recipe, init_adapter=start, quantize="none", max_steps=1, epochs=3)
    told = capsys.readouterr().err
    assert "trained with quantize 'nf4', and this base has 'none'" in told and "max_steps 1 wins over epochs 3" in told
