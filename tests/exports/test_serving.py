"""Printed commands and cards give the trained model, or say that they cannot."""

import contextlib
import functools
import json
import re
import shlex
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import anytune
from anytune.exports.gguf.files import GgufFile
from tests import oracle, tiny
from tests.exports import cases, gguf_cases
from tests.exports.llama_cpp import flags_of
from tests.tiers import grid, tiered

without_llama_cpp = gguf_cases.without_llama_cpp
MIXTURE = {"family": "mixtral", "num_local_experts": 3}


def vllm_flag(text, flag):
    words = next(shlex.split(line) for line in text.splitlines() if line.strip().startswith("vllm serve"))
    return words[words.index(flag) + 1]


def model_of_card(out, base):
    (code,) = re.findall("```python(.*?)```", (out / "README.md").read_text("utf-8"), re.DOTALL)
    with contextlib.chdir(out):
        exec(code.replace(f'"path/to/{base.name}"', repr(str(base))), made := {})
    return made["model"]


@grid(scaling=["yarn:4", "linear:2"], quick=["yarn:4"])
def test_vllms_command_scales_rope_as_the_run_did(recipe, command, tmp_path, scaling):
    run = anytune.train(**recipe, rope_scaling=scaling, max_steps=1).path
    printed = command("export", run, to="peft", out=tmp_path / "peft").out
    trained = AutoConfig.from_pretrained(cases.export(run))
    for text in (printed, (tmp_path / "peft/README.md").read_text("utf-8")):
        overrides = json.loads(vllm_flag(text, "--hf-overrides"))
        assert overrides["rope_parameters"] == trained.rope_parameters
        assert int(vllm_flag(text, "--max-model-len")) == trained.max_position_embeddings > 256


@grid(to=["merged", "peft"], quick=["merged"])
def test_vllm_is_kept_to_the_context_in_which_dynamic_rope_changes_nothing(recipe, command, tmp_path, to):
    run = anytune.train(**recipe, rope_scaling="dynamic:4", max_steps=1).path
    printed = command("export", run, to=to, out=tmp_path / "out").out
    unscaled = AutoConfig.from_pretrained(recipe["model"]).rope_parameters
    assert json.loads(vllm_flag(printed, "--hf-overrides"))["rope_parameters"] == unscaled
    assert vllm_flag(printed, "--max-model-len") == "256"
    assert "stretches short texts too" in (tmp_path / "out/README.md").read_text("utf-8")


def test_vllm_is_given_a_stop_token_that_the_base_lacks(peft_adapter, command, tmp_path):
    tiny.tokenizer(tiny.CHATML.replace("<|end|>", "<s>")).save_pretrained(peft_adapter)
    printed = command("export", peft_adapter, to="peft", out=tmp_path / "out").out
    assert vllm_flag(printed, "--generation-config") == str(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_bytes())["eos_token_id"] == [0, 2]


@pytest.mark.parametrize(
    ("config", "keys"),
    tiered(
        [
            (MIXTURE, {"quantize": "nf4"}),
            (MIXTURE, {"quantize": "nf4", "targets": "experts", "rope_scaling": "linear:2"}),
            ({}, {"quantize": "int8", "chat_template": "chatml"}),
        ],
        slow=[0],
    ),
    ids=["frozen experts", "adapted experts", "int8"],
)
def test_the_cards_code_gives_a_base_that_bitsandbytes_cannot(recipe, model_folder, config, keys):
    base = model_folder(**config)
    run = anytune.train(**recipe | keys | {"model": base, "max_steps": 1}).path
    card = ((out := cases.export(run, "peft")) / "README.md").read_text("utf-8")
    assert "BitsAndBytesConfig" not in card and "bitsandbytes cannot give" in card
    assert "vLLM would put it on the base's own" in card or "vLLM refuses" in card
    expected = cases.logits(cases.loaded(cases.export(run, out=out.with_name("merged"))))
    with mock.patch.object(anytune, "load", functools.partial(anytune.load, precision="fp32", device="cpu")):
        torch.testing.assert_close(cases.logits(model_of_card(out, base)), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("words", "context", "factors"), tiered([(3, 64, "short"), (90, 256, "long")], quick=[0], rest="slow")
)
def test_phis_gguf_has_both_sets_of_factors_and_starts_with_the_trained_one(
    recipe, tmp_path, without_llama_cpp, words, context, factors
):
    config = gguf_cases.FAMILIES["phi3 with longrope"]
    base, rows = gguf_cases.save_model(tmp_path / "base", **config), [{"prompt": "the", "completion": "ship " * words}]
    written = gguf_cases.export(anytune.train(**recipe | {"model": base, "data": rows}).path, tmp_path / "out")
    file, flags = GgufFile(tmp_path / "out/model.gguf"), flags_of(written)
    for kind in ("short", "long"):
        assert file.read(f"rope_factors_{kind}.weight").tolist() == config["rope_parameters"][f"{kind}_factor"]
    assert file.metadata["phi3.context_length"] == 256 and flags[flags.index("-c") + 1] == str(context)
    assert f"The commands choose the {factors} ones" in (tmp_path / "out/README.md").read_text("utf-8")


@pytest.mark.slow
def test_a_folder_with_weights_and_an_adapter_exports_as_transformers_loads_it(
    peft_adapter, model_folder, tmp_path, without_llama_cpp
):
    both = tiny.save_model(shutil.copytree(peft_adapter, tmp_path / "both"), initializer_range=0.1)
    expected = cases.logits(cases.loaded(both))
    assert not torch.allclose(expected, cases.logits(oracle.adapted_model(model_folder(), peft_adapter)), atol=0.01)
    torch.testing.assert_close(cases.logits(cases.loaded(cases.export(both))), expected, rtol=0, atol=2e-5)
    portable = cases.export(both, "peft", out=tmp_path / "peft")
    with pytest.warns(UserWarning, match="peft_config"):
        torch.testing.assert_close(cases.logits(model_of_card(portable, both)), expected)
    with pytest.raises(anytune.InputError, match="comes with an adapter, which a GGUF of it would include"):
        cases.export(both, "gguf-adapter", out=tmp_path / "apart")
