"""`merged` and `peft` exports of runs on images, against transformers and PEFT."""

import json
import re

import pytest
import torch
from transformers import AutoProcessor

import anytune
from anytune.errors import TrainingError
from anytune.exports import merging, processor
from tests import seeing
from tests.exports import image_cases as cases
from tests.exports.gguf_cases import export
from tests.tiers import grid

UNSPLIT = {"do_image_splitting": False}
QUESTION = (seeing.picture(3), "What is it?")


@pytest.fixture
def run(image_recipe):
    return anytune.train(**image_recipe, processor_args=UNSPLIT, system="Be brief.", max_steps=2).path


@grid(name=seeing.KINDS, to=["merged", "peft"], quick=[("idefics3", "merged"), ("gemma3", "peft")], rest="slow")
def test_a_towers_adapter_is_exported_and_verified_with_an_image(seeing_folder, tmp_path, name, to):
    adapter = cases.save_adapter(base := seeing_folder(name), tmp_path / "adapter")
    agreement = export(adapter, out := tmp_path / "out", to).agreement
    assert agreement.has_image and agreement.divergence < 1e-6
    exported = seeing.loaded(out) if to == "merged" else seeing.adapted(base, out)
    found = cases.next_token(exported, cases.inputs_for(seeing.processor_of(out), QUESTION))
    expected = cases.next_token(seeing.adapted(base, adapter), cases.inputs_for(seeing.processor_of(base), QUESTION))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@grid(name=["idefics3", "gemma3", "qwen2_5_vl"], quick=["idefics3"], rest="slow")
def test_a_model_in_16_bits_is_verified_with_an_image(seeing_folder, tmp_path, name):
    adapter = cases.save_adapter(seeing_folder(name, torch.bfloat16), tmp_path / "adapter")
    agreement = export(adapter, tmp_path / "out", "merged", precision="bf16").agreement
    assert agreement.has_image and agreement.update_kept == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("to", ["merged", "peft"])
def test_the_processor_makes_the_trained_tokens_and_the_cards_code_runs(run, tmp_path, monkeypatch, to):
    written = export(run, out := tmp_path / "out", to)
    own = AutoProcessor.from_pretrained(out)
    assert (cases.inputs_for(own, QUESTION)["input_ids"] == own.image_token_id).sum() == 4
    assert written.agreement.has_image and any("--image" in command for _, command in written.commands)

    card, base = (out / "README.md").read_text("utf-8"), json.loads((run / "adapter_config.json").read_bytes())
    code = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    code = re.sub(r'"path/to/[^"]*"', lambda _: json.dumps(base["base_model_name_or_path"]), code)
    monkeypatch.chdir(out)
    seeing.picture(0).save("image.png")
    exec(code, names := {})
    assert "image-text-to-text" in card and (names["inputs"]["input_ids"] == own.image_token_id).sum() == 4


def test_a_lost_processor_setting_fails_verification(run, tmp_path, monkeypatch):
    monkeypatch.setattr("anytune.exports.companions.save_args", lambda *_: None)
    with pytest.raises(TrainingError, match="its processor does not treat an image as training did"):
        export(run, tmp_path / "out", "merged")


def test_a_towers_adapter_that_is_not_merged_fails_verification(seeing_folder, tmp_path, monkeypatch):
    adapter, merged = cases.save_adapter(seeing_folder(), tmp_path / "adapter"), merging.Merge._merged

    def without_tower(self, owner, weight):
        return weight.blocks() if "vision_model" in owner else merged(self, owner, weight)

    monkeypatch.setattr(merging.Merge, "_merged", without_tower)
    with pytest.raises(TrainingError, match=r"vision_model.*differs by more than rounding"):
        export(adapter, tmp_path / "out", "merged")


def test_other_pixels_show_in_the_predictions(run, tmp_path, monkeypatch):
    def darker(subject, folder, read_back=processor.read_back):
        inputs, limits = read_back(subject, folder)
        return inputs | {"pixel_values": inputs["pixel_values"] - 1}, limits

    monkeypatch.setattr(processor, "read_back", darker)
    with pytest.raises(TrainingError, match="its predictions are"):
        export(run, tmp_path / "out", "merged")


def test_settings_that_a_processor_ignores_are_a_limit(image_recipe, seeing_folder, tmp_path):
    keys = {"model": seeing_folder("gemma3"), "processor_args": {"do_pan_and_scan": True}, "max_steps": 1}
    written = export(anytune.train(**image_recipe | keys).path, tmp_path / "out", "merged")
    assert any('must pass {"do_pan_and_scan": true}' in limit for limit in written.limits)


@pytest.mark.parametrize("args", [{"max_pixels": 256}, {"size": {"shortest_edge": 64, "longest_edge": 256}}])
def test_qwens_sizes_win_over_those_of_its_files(image_recipe, tmp_path, args):
    base = seeing.save("qwen2_vl", tmp_path / "base")
    cases.update(base / "preprocessor_config.json", min_pixels=64, max_pixels=2048)
    run = anytune.train(**image_recipe | {"model": base, "processor_args": args, "max_steps": 1}).path
    assert export(run, tmp_path / "out", "merged").limits == []
    assert len(cases.inputs_for(seeing.processor_of(tmp_path / "out"), QUESTION)["pixel_values"]) <= 256 // 4**2


@pytest.mark.parametrize("keys", [{"method": "full", "train_vision": True}, {"quantize": "nf4", "train_vision": True}])
def test_other_methods_are_verified_with_an_image(image_recipe, tmp_path, keys):
    keys = {key: x for key, x in image_recipe.items() if key != "rank"} | keys
    agreement = export(anytune.train(**keys, max_steps=2).path, tmp_path / "out", "merged").agreement
    assert agreement.has_image and agreement.divergence < 1e-6


@pytest.mark.parametrize("to", ["merged", "peft"])
def test_an_adapter_that_saw_no_image_needs_no_processor(tmp_path, to):
    base = seeing.save("idefics3", tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}", encoding="utf-8")
    written = export(cases.save_adapter(base, tmp_path / "adapter", with_tower=False), tmp_path / "out", to)
    assert not written.agreement.has_image
    assert (tmp_path / "out/preprocessor_config.json").exists() == (to == "merged")
