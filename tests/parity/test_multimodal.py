"""Checkpoints with towers beside the text decoder, against the class that their config names and PEFT."""

import copy
import json
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

import anytune
from anytune.errors import TrainingError
from anytune.exports import merged
from anytune.models.loading import source
from anytune.notices import printable
from anytune.recipe.files import make_recipe
from anytune.training import job
from tests import multimodal, oracle, tiny
from tests.exports.cases import export, on_disk
from tests.multimodal import TOWER_SHARD, logits
from tests.tiers import tiered
from tests.tiny import relative_error

CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in (("Tide?", "High."), ("And at dawn?", "Low, turning at six."), ("Wind?", "North."))
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folders = {}

    def make(kind):
        if kind not in folders:
            folders[kind] = multimodal.save(kind, tmp_path_factory.mktemp(kind))
        return folders[kind]

    return make


@pytest.fixture
def keys(recipe, tmp_path):
    return recipe | {"data": tiny.write_jsonl(tmp_path / "short.jsonl", CHATS), "max_steps": 2, "warmup_steps": 0}


def ours(folder, device="cpu"):
    return anytune.load(folder, precision="fp32", device=str(device))[0]


@pytest.mark.any_device
@pytest.mark.parametrize("kind", tiered(multimodal.LAYOUTS, slow=["qwen3_5", "mistral3"]))
def test_a_run_works_on_the_checkpoints_own_class(kind, checkpoint, keys, device, output_of):
    base = checkpoint(kind)
    targets = "all-linear,experts" if kind == "qwen3_5_moe" else "all-linear"
    run = anytune.train(**keys | {"model": base, "targets": targets}).path
    theirs = PeftModel.from_pretrained(multimodal.loaded(base), run)
    # Had a target matched a tower's layer, PEFT would now hold more than the file does.
    assert get_peft_model_state_dict(theirs).keys() == on_disk(run).keys()
    # In fp32, the oracle's own rounding would take half of Gemma 4's tolerance.
    exact = copy.deepcopy(theirs).double()
    exact.set_experts_implementation("eager")
    expected = logits(exact).float()
    assert relative_error(logits(ours(run, device)), expected) < 1e-5
    assert relative_error(logits(multimodal.loaded(base)), expected) > 1e-2

    out = export(run)
    multimodal.assert_keeps_all_but_the_text(kind, base, out)
    assert relative_error(logits(multimodal.loaded(out)), expected) < 1e-5

    flags = "--device", device, "--precision", "fp32", "--max-new-tokens", 4
    rows = job.check(make_recipe(None, keys | {"model": base, "out": run.with_name("other")})).splits.training
    loss = json.loads(output_of("eval", run, "--data", keys["data"], "--json", "--generate", *flags))["loss"]
    assert loss == pytest.approx(oracle.mean_loss(theirs, rows).item(), abs=1e-5)

    tokenizer = AutoTokenizer.from_pretrained(run)
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    written = theirs.generate(input_ids=prompt["input_ids"], max_new_tokens=4, do_sample=False, eos_token_id=2)
    answer = tokenizer.decode([x for x in written[0, prompt["input_ids"].shape[1] :] if x != 2])
    assert output_of("chat", run, "--prompt", "Tide?", *flags).strip() == printable(answer).strip()


@pytest.mark.parametrize("kind", tiered(["qwen2_5_vl", "qwen3_5_moe"], slow=["qwen2_5_vl"]))
def test_a_full_fine_tune_is_a_complete_checkpoint(kind, checkpoint, keys):
    base = checkpoint(kind)
    run = anytune.train(**keys | {"model": base, "method": "full", "rank": 16, "alpha": 32}).path
    for result in (run, export(run)):
        multimodal.assert_keeps_all_but_the_text(kind, base, result)
        assert relative_error(logits(multimodal.loaded(result)), logits(ours(run))) < 1e-5


@pytest.mark.slow
def test_only_a_merged_export_needs_the_towers_shard(checkpoint, keys, tmp_path, capsys):
    whole, base = multimodal.loaded(checkpoint("gemma3")), shutil.copytree(checkpoint("gemma3"), tmp_path / "base")
    (base / TOWER_SHARD).unlink()
    text = {*whole.get_decoder().parameters(), whole.lm_head.weight}
    checked = job.check(make_recipe(None, keys | {"model": base}))
    assert checked.planner.footprint.resident.weight_bytes == sum(x.nbytes for x in text)
    assert sum(x.numel() for x in ours(base).parameters()) == sum(x.numel() for x in text)

    run = anytune.train(**keys | {"model": base}).path
    assert "no use for" not in capsys.readouterr().err
    assert on_disk(export(run, "peft")).keys() == on_disk(run).keys()
    with pytest.raises(anytune.InputError, match=f"lacks its shard '{TOWER_SHARD}'"):
        export(run, out=tmp_path / "merged")


@pytest.mark.slow
def test_an_adapter_of_the_text_only_class_gets_the_checkpoints_names(checkpoint, tmp_path, monkeypatch):
    base, folder = checkpoint("qwen3_5"), tmp_path / "adapter"
    config = LoraConfig(target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    (theirs := get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).save_pretrained(folder)
    assert not any("language_model" in key for key in on_disk(folder))
    out = export(folder, "peft")
    assert relative_error(logits(PeftModel.from_pretrained(multimodal.loaded(base), out)), logits(theirs)) < 1e-5
    text_only = anytune.load_adapter(AutoModelForCausalLM.from_pretrained(base), out)
    assert relative_error(logits(text_only), logits(theirs)) < 1e-5
    assert "AutoModelForMultimodalLM.from_pretrained" in (out / "README.md").read_text(encoding="utf-8")

    write = merged.write_shards
    monkeypatch.setattr(merged, "write_shards", lambda to, x: write(to, {k: x[k] for k in x if "merger" not in k}))
    with pytest.raises(TrainingError, match=r"lacks the base's 'model\.visual\.merger"):
        export(folder, out=tmp_path / "merged")


@pytest.mark.parametrize("kind", tiered(["gemma3", "qwen2_5_vl", "qwen3_5"], quick=["gemma3"]))
def test_a_loaded_model_refuses_images_and_still_saves_its_towers(kind, checkpoint, tmp_path):
    model = ours(base := checkpoint(kind))
    with pytest.raises(anytune.InputError, match="loads only the text model"):
        model(input_ids=multimodal.IDS, pixel_values=torch.zeros(1, 3, 28, 28))
    model.save_pretrained(tmp_path)
    before, after = multimodal.loaded(base).state_dict(), multimodal.loaded(tmp_path).state_dict()
    assert all(torch.equal(after[name], x) for name, x in before.items())


def test_an_adapter_from_transformers_4_loads(checkpoint, tmp_path):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    theirs = get_peft_model(multimodal.loaded(base := checkpoint("gemma3")), config)
    for name, parameter in oracle.trainable(theirs).items():
        parameter.data.mul_("vision_tower" not in name or "lora_A" in name)
    theirs.save_pretrained(tmp_path)
    tensors = {
        key.replace("model.language_model.", "language_model.model.").replace("model.vision_", "vision_"): x
        for key, x in on_disk(tmp_path).items()
    }
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert relative_error(logits(anytune.load_adapter(ours(base), tmp_path)), logits(theirs)) < 1e-5


@pytest.mark.full
def test_a_head_that_the_wrappers_default_would_tie_stays_apart(checkpoint, keys, tmp_path, capsys):
    """As in Mistral Small, whose config says nothing of a tie."""
    base, head = shutil.copytree(checkpoint("mistral3"), tmp_path / "base"), "language_model.lm_head.weight"
    safetensors.torch.save_file({head: 0.05 * torch.randn(320, 64)}, base / "head.safetensors")
    config, index = (json.loads((base / x).read_bytes()) for x in ("config.json", "model.safetensors.index.json"))
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    index["weight_map"][head] = "head.safetensors"
    for name, values in (("config.json", config), ("model.safetensors.index.json", index)):
        (base / name).write_text(json.dumps(values), encoding="utf-8")
    checked = job.check(make_recipe(None, keys | {"model": base}))
    assert checked.planner.footprint.resident.weight_bytes == sum(x.nbytes for x in ours(base).parameters())

    run = anytune.train(**keys | {"model": base, "chat_template": "chatml"}).path
    assert "tie_word_embeddings=False" in capsys.readouterr().err
    assert "tie_word_embeddings=False" in (export(run, "peft") / "README.md").read_text(encoding="utf-8")
    theirs = PeftModel.from_pretrained(multimodal.own_class(base).from_pretrained(base, tie_word_embeddings=False), run)
    assert relative_error(logits(theirs), logits(ours(run))) < 1e-5
    merged_config = json.loads((export(run, out=tmp_path / "merged") / "config.json").read_bytes())
    assert merged_config["tie_word_embeddings"] is False


def test_a_template_that_only_the_processor_has_is_used(checkpoint, keys, tmp_path):
    base = shutil.copytree(checkpoint("mistral3"), tmp_path / "base")
    template = (base / "chat_template.jinja").read_text(encoding="utf-8")
    (base / "chat_template.jinja").unlink()
    assert job.check(make_recipe(None, keys | {"model": base})).audit.encoder.own_template == template
    assert anytune.load(base, device="cpu")[1].chat_template == template


def test_mistrals_own_tokenizer_is_not_taken_where_its_package_is_installed(checkpoint, monkeypatch):
    read, asked = AutoTokenizer.from_pretrained, {}
    monkeypatch.setattr(source, "is_mistral_common_available", lambda: True)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda name, **x: asked.update(x) or read(name, **x))
    assert source.find_model(str(checkpoint("mistral3"))).tokenizer().is_fast and asked["mistral_format"] is False


@pytest.mark.slow
def test_the_processors_old_template_does_not_hide_the_one_that_was_trained(checkpoint, keys, capsys):
    out = export(anytune.train(**keys | {"model": checkpoint("mistral3"), "chat_template": "vicuna"}).path)
    assert (out / "processor_config.json").exists() and not (out / "chat_template.json").exists()
    assert "may have no place for images" in capsys.readouterr().err


def test_a_text_with_an_images_placeholder_is_refused(checkpoint, keys, tmp_path):
    base = shutil.copytree(checkpoint("qwen3_5"), tmp_path / "base")
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens(
        ["<start_of_image>", "<|image_pad|>"], special_tokens=True
    )
    tokenizer.save_pretrained(base)
    config = json.loads((base / "config.json").read_bytes()) | {"image_token_id": len(tokenizer) - 1}
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    for token in ("<|image_pad|>", "<start_of_image>"):
        data = tiny.write_jsonl(tmp_path / f"{len(token)}.jsonl", [{"text": "A gull."}, {"text": f"{token} A ship."}])
        with pytest.raises(anytune.InputError, match=f"2: '{re.escape(token)}' holds the place of an image"):
            anytune.train(**keys | {"model": base, "data": data})


@pytest.mark.full
def test_a_merged_export_still_reads_images(checkpoint, keys, tmp_path):
    image = pytest.importorskip("PIL.Image").new("RGB", (40, 30), "teal")
    base = shutil.copytree(checkpoint("gemma3"), tmp_path / "base", ignore=lambda *_: multimodal.PROCESSOR_FILES)
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = AutoTokenizer.from_pretrained(base, extra_special_tokens=tokens)
    config = json.loads((base / "config.json").read_bytes())
    config |= {"image_token_index": tokenizer.image_token_id, "mm_tokens_per_image": 4}
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(), tokenizer, image_seq_length=4).save_pretrained(
        base
    )

    out = export(run := anytune.train(**keys | {"model": base}).path)
    inputs = transformers.AutoProcessor.from_pretrained(out)(image, "<start_of_image> Tide?", return_tensors="pt")
    expected = PeftModel.from_pretrained(multimodal.loaded(base), run)(**inputs).logits
    assert relative_error(multimodal.loaded(out)(**inputs).logits, expected) < 1e-5
