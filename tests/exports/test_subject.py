"""What is exported is what was trained: on that base, with that template and that system prompt."""

import json
import shutil

import pytest

import anytune
from anytune.hardware.host import powershell_line
from anytune.inference.trained_model import TrainedModel
from tests import tiny
from tests.tiers import grid


def spoil(file):
    content = bytearray(file.read_bytes())
    content[-400:] = bytes(400)
    file.write_bytes(content)


def test_a_base_that_has_changed_is_refused_unless_it_is_named(recipe, command, tmp_path):
    base = shutil.copytree(recipe["model"], tmp_path / "base")
    run = anytune.train(**recipe | {"model": base}).path
    spoil(base / "model.safetensors")
    refused = command("export", run, to="merged", out=tmp_path / "out")
    assert refused.code == 2 and "has changed since training" in refused.err
    assert "has other weights" in command("eval", run, data=recipe["data"]).err
    moved = command("export", run, to="merged", out=tmp_path / "moved", base=recipe["model"])
    assert moved.code == 0 and "other" not in moved.err
    assert command("export", run, to="merged", out=tmp_path / "out", base=base).code == 0
    assert "trained on another base" in (tmp_path / "out/README.md").read_text("utf-8")


def test_a_checkpoint_needs_its_run_and_its_checksum(recipe, command, tmp_path):
    run = anytune.train(**recipe, chat_template="vicuna", save_every=2).path
    checkpoint = run / "checkpoints/step-000002"
    out = anytune.export(checkpoint, to="merged", out=tmp_path / "out")
    assert (out / "chat_template.jinja").read_bytes() == (run / "chat_template.jinja").read_bytes()
    assert "checkpoint step-000002" in (out / "README.md").read_text("utf-8")
    with pytest.raises(anytune.InputError, match="needs its run's tokenizer"):
        anytune.export(shutil.copytree(checkpoint, tmp_path / "copy"), to="merged", out=tmp_path / "a")
    for folder in (run, checkpoint):
        spoil(folder / "adapter_model.safetensors")
    with pytest.raises(anytune.InputError, match="does not match its checksum"):
        anytune.export(checkpoint, to="merged", out=tmp_path / "b")
    assert "is not as the run wrote it" in command("export", run, to="merged", out=tmp_path / "c").err


@pytest.mark.slow
def test_the_system_prompt_goes_with_every_export(recipe, command, tmp_path):
    system = "Be brief.\r\n'$5' & \"more\"\n"
    run = anytune.train(**recipe, system=system)
    portable = anytune.export(run, to="peft", out=tmp_path / "peft")
    for to in ("merged", "gguf"):
        out = anytune.export(portable, to=to, out=tmp_path / to)
        assert (out / "system.txt").read_bytes() == system.encode() + b"\n"
    outcomes = [
        command("eval", x, "--json", data=recipe["data"], precision="fp32")
        for x in (run.path, portable, tmp_path / "merged")
    ]
    losses = [json.loads(outcome.out)["loss"] for outcome in outcomes]
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-4)


@pytest.mark.slow
def test_a_system_prompt_that_windows_has_saved_again_is_the_same(recipe, tmp_path):
    out = anytune.export(anytune.train(**recipe, system="Be\nbrief."), to="peft", out=tmp_path / "peft")
    (out / "system.txt").write_bytes(b"\xef\xbb\xbfBe\r\nbrief.\r\n")
    assert TrainedModel(str(out), {}).recipe.system == "Be\nbrief."


@grid(has_chats=[False, True], quick=[False], rest="slow")
def test_the_default_template_is_exported_only_if_it_was_trained(recipe, tmp_path, has_chats):
    base = shutil.copytree(recipe["model"], tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    run = anytune.train(**recipe | {"model": base, "data": tiny.chats(2) if has_chats else [{"text": "the ship"}]})
    assert (anytune.export(run, to="merged", out=tmp_path / "out") / "chat_template.jinja").exists() == has_chats


@pytest.mark.slow
def test_overwrite_keeps_an_edited_file_and_doubts_an_earlier_base(recipe, command, tmp_path):
    run, out = anytune.train(**recipe).path, tmp_path / "out"
    anytune.export(run, to="gguf-adapter", out=out)
    anytune.export(recipe["model"], to="gguf", out=out / "base", quant="Q8_0")
    assert json.loads((out / "base/export.json").read_bytes())["quant"] == "q8_0"
    (out / "Modelfile").write_bytes(b"mine")
    again = command("export", run, "--overwrite", to="gguf-adapter", out=out)
    assert [file.read_bytes() for file in out.glob("*.edited*")] == [b"mine"]
    assert "may be another base" in again.err and "--to gguf --overwrite" in again.out


def test_words_stay_words_in_powershell():
    words = ["anytune", "C:\\R&D\\model", "it's $5", "\u2019;x", "a,b", ""]
    assert powershell_line(words) == "anytune 'C:\\R&D\\model' 'it''s $5' '\u2019\u2019;x' 'a,b' ''"


def test_a_config_may_change_in_keys_that_change_no_prediction(recipe, tmp_path):
    base = shutil.copytree(recipe["model"], tmp_path / "base")
    run, config = anytune.train(**recipe | {"model": base}).path, json.loads((base / "config.json").read_bytes())
    (base / "config.json").write_text(json.dumps(config | {"use_cache": False, "unsloth_fixed": True}))
    assert TrainedModel(str(run), {}).base_is_other is False
    (base / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(anytune.InputError, match="has changed since training"):
        TrainedModel(str(run), {})


@pytest.mark.slow
def test_a_run_of_format_1_cannot_tell_and_goes_on(recipe, command, tmp_path):
    base = shutil.copytree(recipe["model"], tmp_path / "base")
    run, config = anytune.train(**recipe | {"model": base}).path, json.loads((base / "config.json").read_bytes())
    record = json.loads((run / "run.json").read_bytes()) | {"format_version": 1}
    record["identity"]["fingerprints"].pop("computation", None)
    (run / "run.json").write_text(json.dumps(record))
    (base / "config.json").write_text(json.dumps(config | {"use_cache": False}))
    outcome = command("eval", run, data=recipe["data"])
    assert outcome.code == 0 and "cannot tell which" in outcome.err
