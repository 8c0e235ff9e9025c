import json
import shutil
import weakref

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import anytune
from anytune.exports import merged, reference
from tests import new_tokens, oracle, tiny
from tests.exports import cases
from tests.exports.cases import on_disk
from tests.tiers import grid, tiered

pytestmark = pytest.mark.usefixtures("several_blocks")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "quantize"),
    tiered(
        [*((name, "none") for name in cases.CASES), ("qwen2", "nf4"), ("mixtral", "nf4")],
        quick=[("tied head", "none"), ("mixtral", "nf4")],
        rest="slow",
    ),
)
def test_transformers_loads_it_and_predicts_as_peft_does(model_folder, tmp_path, monkeypatch, name, quantize):
    monkeypatch.setattr(merged, "_SHARD_BYTES", 90_000)
    base = model_folder(**cases.CASES[name][0])
    adapter = cases.adapter(base, tmp_path / "adapter", **cases.CASES[name][1])
    out = cases.export(adapter, quantize=quantize)
    expected = oracle.adapted_model(base, adapter, nf4=quantize == "nf4")
    assert_same(cases.logits(cases.loaded(out)), cases.logits(expected))
    untied = {"lm_head.weight"} if name == "tied head" else set()
    assert on_disk(out).keys() == on_disk(base).keys() | untied
    assert len(set(json.loads((out / merged.INDEX_FILE).read_bytes())["weight_map"].values())) > 1
    if untied:
        assert not AutoConfig.from_pretrained(out).tie_word_embeddings


@grid(name=cases.ROW_CASES, quick=[0], rest="slow")
def test_token_rows_and_a_grown_vocabulary_are_carried(tmp_path, name):
    base, adapter = cases.with_rows(tmp_path, name)
    model = cases.loaded(cases.export(adapter))
    assert_same(new_tokens.logits(model), new_tokens.logits(new_tokens.adapted_model(base, adapter)))
    assert model.config.tie_word_embeddings == (name in ("tied", "scaled embedding"))


def test_a_run_brings_its_template_new_tokens_and_stops(recipe, model_folder, tmp_path):
    base = shutil.copytree(
        model_folder("phi", partial_rotary_factor=0.5, vocab_size=new_tokens.BASE), tmp_path / "base"
    )
    GenerationConfig(eos_token_id=2, do_sample=True, temperature=0.6).save_pretrained(base)
    run = anytune.train(**recipe | {"model": base}, chat_template="chatml", quantize="nf4")
    out = cases.export(run.path)
    model, tokenizer = cases.loaded(out), AutoTokenizer.from_pretrained(out)
    assert_same(cases.logits(model), cases.logits(anytune.load(run, precision="fp32", device="cpu")[0]))
    assert tokenizer.apply_chat_template(tiny.chats(1)[0]["messages"], tokenize=False).startswith("<|im_start|>user")
    assert model.generation_config.eos_token_id == [tokenizer.convert_tokens_to_ids("<|im_end|>"), 2]
    assert model.generation_config.temperature == 0.6 and model.config.vocab_size == len(tokenizer)


@pytest.mark.slow
def test_a_qlora_run_goes_into_its_decoded_weights_unless_a_base_is_named(recipe, tmp_path, monkeypatch, capsys):
    base = shutil.copytree(recipe["model"], tmp_path / "base")
    run = anytune.train(**recipe | {"model": base}, quantize="nf4").path
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(anytune.InputError, match="has moved, name it with --base"):
        cases.export(run)
    for keys, nf4 in (({}, False), ({"quantize": "nf4"}, True)):
        capsys.readouterr()
        out = cases.export(run, base=moved, overwrite=True, **keys)
        assert ("goes on the base's own. That moves" in capsys.readouterr().err) != nf4
        expected = oracle.adapted_model(moved, run, nf4=nf4).merge_and_unload()
        assert_same(cases.loaded(out).state_dict(), expected.state_dict())


def test_the_trained_model_is_let_go_before_weights_are_written(peft_adapter, monkeypatch):
    storages, alive = [], []

    def load(*args, load=reference.load_model, **keys):
        model = load(*args, **keys)
        storages.extend(weakref.ref(x.untyped_storage()) for x in model.parameters())
        alive.append(sum(x() is not None for x in storages))
        return model

    def write(*args, write=merged.write_shards):
        alive.append(sum(x() is not None for x in storages))
        return write(*args)

    monkeypatch.setattr(reference, "load_model", load)
    monkeypatch.setattr(merged, "write_shards", write)
    cases.export(peft_adapter, quantize="nf4")
    assert alive == [len(storages), 0]


@pytest.mark.slow
def test_an_old_checkpoint_keeps_its_keys_extras_config_and_licence(model_folder, tmp_path):
    base = shutil.copytree(model_folder(**cases.GPT2), tmp_path / "base")
    tensors = {key.removeprefix("transformer."): x for key, x in on_disk(base).items()} | {"tower": torch.arange(5)}
    (base / "model.safetensors").unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    (base / "LICENSE").write_bytes(b"Terms.")
    out = cases.export(adapter := cases.adapter(base, tmp_path / "adapter"))
    assert on_disk(out).keys() == tensors.keys() and on_disk(out)["tower"].tolist() == [0, 1, 2, 3, 4]
    assert json.loads((out / "config.json").read_bytes()) == json.loads((base / "config.json").read_bytes())
    assert (out / "LICENSE").read_bytes() == b"Terms."
    assert_same(cases.logits(oracle.base_model(out)), cases.logits(oracle.adapted_model(base, adapter)))


@pytest.mark.slow
def test_layers_that_read_their_childrens_weights_are_verified_in_bf16(recipe, model_folder):
    base = model_folder("mamba", torch.bfloat16, head_dim=..., num_key_value_heads=...)
    run = anytune.train(**recipe | {"model": base}, max_steps=2)
    actual = cases.logits(cases.loaded(cases.export(run.path, precision="bf16", quant="f32")))
    assert_same(actual, cases.logits(anytune.load(run, precision="fp32", device="cpu")[0]))


@pytest.mark.skipif("hrm_text" not in CONFIG_MAPPING, reason="this transformers lacks the family")
@pytest.mark.slow
def test_adapted_weights_that_are_joined_on_disk_are_joined_again(recipe, model_folder):
    base = model_folder("hrm_text")
    run = anytune.train(**recipe | {"model": base}, max_steps=2)
    model = cases.loaded(out := cases.export(run.path))
    assert on_disk(out).keys() == on_disk(base).keys() and len(on_disk(out)) < len(model.state_dict())
    assert_same(cases.logits(model), cases.logits(anytune.load(run, precision="fp32", device="cpu")[0]))


@pytest.mark.slow
def test_a_vision_tower_is_carried(tmp_path):
    text = tiny.model("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    adapter = cases.adapter(base, tmp_path / "adapter", target_modules=["up_proj", "lm_head"])
    out = cases.export(adapter)
    assert_same(cases.logits(cases.loaded(out)), cases.logits(oracle.adapted_model(base, adapter)))
    before, after = on_disk(base), on_disk(out)
    tower = [key for key in before if "vision_tower" in key]
    assert tower and all(torch.equal(before[key], after[key]) for key in tower)


def test_a_models_own_code_is_copied(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    base = shutil.copytree(model_folder(), tmp_path / "base")
    adapter = cases.adapter(base, tmp_path / "adapter")
    expected = cases.logits(oracle.adapted_model(base, adapter))
    code = {
        "settings": "import transformers\nclass Config(transformers.LlamaConfig):\n    model_type = 'own'\n",
        "parts": "from transformers import LlamaForCausalLM as Parent\n",
        "network": "from .parts import Parent\nfrom .settings import Config\n"
        "class Model(Parent):\n    config_class = Config\n",
    }
    for name, text in code.items():
        (base / f"{name}.py").write_bytes(text.encode())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "settings.Config", "AutoModelForCausalLM": "network.Model"}}
    (base / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_bytes()) | own), "utf-8")
    out = cases.export(adapter, trust_remote_code=True)
    assert {file.stem for file in out.glob("*.py")} == code.keys()
    assert_same(cases.logits(cases.loaded(out, trust_remote_code=True)), expected)


def test_trust_does_no_harm_where_there_is_no_code(peft_adapter):
    assert not list(cases.export(peft_adapter, trust_remote_code=True).glob("*.py"))


def test_an_update_below_bf16s_step_survives_in_each_dtype(model_folder, tmp_path, capsys):
    base = model_folder(dtype=torch.bfloat16)
    adapter = cases.adapter(base, tmp_path / "adapter", lora_alpha=0.05)
    before, expected = on_disk(base), oracle.adapted_model(base, adapter).merge_and_unload().state_dict()

    def share_kept(tensors):
        ours, exact = (torch.cat([(x[k].float() - before[k]).flatten() for k in before]) for x in (tensors, expected))
        return (ours @ exact / (exact @ exact)).item()

    assert share_kept({name: x.bfloat16() for name, x in expected.items()}) < 0.6
    for quant, dtype in ((None, torch.bfloat16), ("f16", torch.float16), ("f32", torch.float32)):
        out = cases.export(adapter, quant=quant, overwrite=True)
        assert ("update is so small" in capsys.readouterr().err) == (quant != "f32")
        written = on_disk(out)
        assert {AutoConfig.from_pretrained(out).dtype, *(x.dtype for x in written.values())} == {dtype}
        assert share_kept(written) == pytest.approx(1, abs=0.03)
        widened = {name: x.float() for name, x in written.items()}
        torch.testing.assert_close(widened, expected, rtol=torch.finfo(dtype).eps, atol=1e-7)


def test_a_weight_that_overflows_fp16_is_named(model_folder, tmp_path):
    adapter = cases.adapter(model_folder(), tmp_path / "adapter", target_modules=["down_proj"], lora_alpha=1e8)
    with pytest.raises(anytune.TrainingError, match=r"down_proj.weight' holds .* overflows float16"):
        cases.export(adapter, quant="f16")
    assert not (tmp_path / "out").exists()
