"""Merging adapters that are more than plain LoRA, against PEFT, and stochastic rounding."""

import json
import re

import pytest
import torch

import anytune
from anytune.errors import InputError, TrainingError
from anytune.exports import merging
from anytune.exports.merging import rounding_noise, stochastic_round
from tests import methods, tiny
from tests.exports import cases
from tests.tiers import grid, tiered

pytestmark = pytest.mark.usefixtures("several_blocks")

CASES = methods.CASES | methods.FOREIGN


def assert_same(model, expected):
    torch.testing.assert_close(cases.logits(model), cases.logits(expected), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("rslora", "some biases", "dora")])
@pytest.mark.slow
def test_the_merged_model_and_the_portable_adapter_predict_as_peft_does(model_folder, tmp_path, capsys, name):
    case, base = CASES[name], model_folder(**CASES[name].base)
    adapter = case.adapter(base, tmp_path / "adapter")
    expected = case.oracle(base, adapter)
    assert_same(cases.loaded(cases.export(adapter, quantize=case.quantize)), expected)
    assert_same(
        case.oracle(base, cases.export(adapter, "peft", out=tmp_path / "peft", quantize=case.quantize)), expected
    )
    assert ("vLLM refuses adapters with" in capsys.readouterr().err) == (name != "embedding and head")


@grid(name=["dora", "dora on conv1d"], quick=["dora"])
def test_a_merge_that_leaves_out_doras_magnitudes_is_caught(model_folder, tmp_path, monkeypatch, name):
    adapter = CASES[name].adapter(model_folder(**CASES[name].base), tmp_path / "adapter")
    cases.export(adapter, quant="bf16", out=tmp_path / "rounded")
    monkeypatch.setattr(merging.Merge, "_merged", merging.Merge._summed)
    with pytest.raises(TrainingError, match="differs by more than rounding"):
        cases.export(adapter, quant="bf16")


@pytest.mark.parametrize(
    ("name", "cause"), [("dora with ranks that differ", "DoRA"), ("whole tables", "modules_to_save")]
)
def test_a_gguf_adapter_refuses_what_it_cannot_hold(model_folder, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        cases.export(CASES[name].adapter(model_folder(), tmp_path / "adapter"), "gguf-adapter")


@pytest.mark.parametrize(
    "keys", tiered([{"method": "full"}, {"modules_to_save": "embed_tokens"}], slow=[0]), ids=["full", "one module"]
)
def test_bf16_keeps_an_update_of_whole_weights_that_is_below_half_its_step(recipe, model_folder, keys):
    base, name = model_folder(**methods.TIED, dtype=torch.bfloat16), "model.embed_tokens.weight"
    run = anytune.train(**recipe | keys | {"model": base, "lr": 1e-4, "max_steps": 1}).path
    before, after = (cases.on_disk(x)[name].float() for x in (base, cases.export(run, quant="bf16")))
    update = anytune.load(run, precision="fp32", device="cpu")[0].get_parameter(name) - before
    # The nearest values would keep a seventh.
    assert ((after - before) * update).sum() / update.square().sum() > 0.7


@pytest.mark.parametrize(
    "keys", tiered([{"method": "full"}, {"chat_template": "chatml"}], slow=[0]), ids=["full", "new tokens"]
)
def test_a_head_that_only_the_config_ties_trains_and_merges_on_its_own(recipe, tmp_path, keys):
    config = (base := tiny.save_model(tmp_path / "base")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | methods.TIED))
    run = anytune.train(**recipe | keys | {"model": base, "max_steps": 1}).path
    merged = cases.loaded(cases.export(run))
    assert not torch.equal(merged.lm_head.weight, cases.on_disk(base)["lm_head.weight"])
    assert_same(merged, anytune.load(run, precision="fp32", device="cpu")[0])


@pytest.mark.slow
def test_the_cards_code_scales_rope_as_the_run_did(recipe, model_folder, monkeypatch):
    run = anytune.train(**recipe, rope_scaling="yarn:4", max_steps=1).path
    monkeypatch.chdir(out := cases.export(run, "peft"))
    (code,) = re.findall("```python(.*?)```", (out / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code.replace(f'"path/to/{model_folder().name}"', repr(str(model_folder()))), made := {})
    assert_same(made["model"], anytune.load(run, precision="fp32", device="cpu")[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_of_the_dtype_stay_and_others_go_to_a_neighbour_without_bias(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    every = every[every.isfinite() & ((every.abs() > 1e-30) | (every == 0))].unique()
    draws = rounding_noise("weight", 0, every.shape)
    assert torch.equal(stochastic_round(every, dtype, draws), every)
    below, above = every[:-1], every[1:]
    usable = (below != 0) & (above != 0)
    rounded = stochastic_round(below.lerp(above, 0.25), dtype, draws[1:])
    assert ((rounded == below) | (rounded == above))[usable].all()
    assert (rounded == above)[usable].float().mean().item() == pytest.approx(0.25, abs=0.01)
