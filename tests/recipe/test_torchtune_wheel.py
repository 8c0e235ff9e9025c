"""Every recipe that torchtune's last release ships."""

import json
import subprocess
import sys
import zipfile

import pytest
import yaml

pytestmark = pytest.mark.slow

# By the words in a recipe's path.
OTHER_KINDS = {
    "evaluation": "evaluation",
    "generation": "generation",
    "quantization": "quantisation",
    "_KD_": "KD",
    "_qat_": "QAT",
    "_ppo_": "PPO",
    "vision": "vision",
    "11B_lora_multi": "vision",
}


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtune")
    download = "download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", folder, "torchtune==0.6.1"
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".yaml")])
    return {file.relative_to(folder).as_posix(): file for file in folder.rglob("*.yaml")}


def test_supervised_and_dpo_recipes_resolve_and_others_are_refused_by_name(recipes, command):
    methods = []
    for name, file in recipes.items():
        outcome = command("recipe", file, "--json")
        if kind := next((kind for word, kind in OTHER_KINDS.items() if word in name), None):
            assert outcome.code == 2 and kind in outcome.err.partition(" is ")[2].partition("._comp")[0], name
            continue
        assert outcome.code == 0, (name, outcome.err)
        ours, theirs = json.loads(outcome.out), yaml.safe_load(file.read_bytes())
        methods.append(ours["method"])
        assert ours["method"] == ("dora" if "dora" in name else "lora" if "lora" in name else "full"), name
        assert ours["model"] == theirs["checkpointer"]["checkpoint_dir"]
        if "_dpo" in name:
            assert (ours["objective"], ours["beta"]) == ("dpo", theirs["loss"].get("beta", 0.1))
            assert ours["data"] == "hf://datasets/lvwerra/stack-exchange-paired/data/rl"
        else:
            assert ours["objective"] == "sft" and ours["data"].count("alpaca") == 1
        assert ours["batch_size"] == theirs["batch_size"] * theirs["gradient_accumulation_steps"]
        assert ours["lr"] == float(theirs["optimizer"]["lr"])
        if ours["method"] != "full":
            assert (ours["quantize"] == "nf4") == ("qlora" in name or "qdora" in name), name
            assert (ours["rank"], ours["alpha"]) == (theirs["model"]["lora_rank"], theirs["model"]["lora_alpha"])
            assert ("down_proj" in ours["targets"]) == theirs["model"]["apply_lora_to_mlp"]
    assert [methods.count(method) for method in ("lora", "dora", "full")] == [72, 3, 43]
