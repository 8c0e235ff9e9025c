import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import anytune
from tests import oracle
from tests.parity.test_own_layers import FAMILIES
from tests.tiers import grid
from tests.tiny import relative_error
from tests.toolkit.common import batch, token_ids

IDS = token_ids(2, 9)


def load(name, **keys):
    return anytune.load(name, precision="fp32", device="cpu", **keys)[0]


def trained(model, **keys):
    anytune.add_lora(model, rank=3, alpha=5, **keys).train()
    model(**batch()).loss.backward()
    torch.optim.AdamW(oracle.trainable(model).values(), lr=0.05).step()
    return model.eval()


def assert_same_logits(model, expected):
    assert relative_error(model(IDS).logits, expected(IDS).logits) < 1e-5


@grid(
    family=["llama", "gpt2"], base=["none", "nf4", "transformers"], quick=[("llama", "nf4"), ("gpt2", "transformers")]
)
def test_a_saved_adapter_gives_the_same_model_everywhere(model_folder, tmp_path, family, base):
    folder = model_folder(family, **FAMILIES.get(family, {}))
    model = trained(oracle.base_model(folder) if base == "transformers" else load(folder, quantize=base), dropout=0.1)
    assert relative_error(model(IDS).logits, oracle.base_model(folder, nf4=base == "nf4")(IDS).logits) > 0.01
    model.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
    assert json.loads((tmp_path / "adapter_config.json").read_bytes())["lora_dropout"] == 0.1
    assert_same_logits(model, oracle.adapted_model(folder, tmp_path, nf4=base == "nf4"))
    assert_same_logits(model, load(tmp_path))
    assert_same_logits(model, anytune.load_adapter(oracle.base_model(folder, nf4=base == "nf4"), tmp_path))


def test_a_run_loads_with_its_base_as_it_was_trained(recipe):
    run = anytune.train(**recipe, quantize="nf4")
    model, tokenizer = anytune.load(run, precision="fp32", device="cpu")
    expected = oracle.adapted_model(recipe["model"], run, nf4=True)
    assert torch.equal(model.generate(IDS, max_new_tokens=6), expected.generate(IDS, max_new_tokens=6))
    assert tokenizer.chat_template and not model.training


def test_load_adapter_replaces_the_adapter_and_keeps_the_parameters_that_fit(model_folder, tmp_path):
    model = anytune.add_lora(load(model_folder()), rank=4)
    before = oracle.trainable(model)
    anytune.load_adapter(model, oracle.save_adapter(model_folder(), tmp_path, ["q_proj"]))
    assert len(oracle.trainable(model)) == 4 and all(x is before[name] for name, x in oracle.trainable(model).items())
    assert_same_logits(model, oracle.adapted_model(model_folder(), tmp_path))


@pytest.mark.slow
def test_the_start_follows_torchs_seed_or_the_given_one(model_folder):
    def start(torch_seed, **keys):
        model = load(model_folder())
        torch.manual_seed(torch_seed)
        return next(iter(oracle.trainable(anytune.add_lora(model, **keys)).values())).tolist()

    assert start(0) == start(0) != start(1)
    assert start(0, seed=5) == start(1, seed=5) != start(1, seed=6)


@pytest.mark.slow
def test_an_unfrozen_weight_and_a_grown_vocabulary_are_not_lost(model_folder, tmp_path, command):
    model = load(model_folder())
    model.resize_token_embeddings(340, mean_resizing=False)
    trained(model, targets="lm_head,q_proj").model.norm.weight.requires_grad_().data.mul_(2)
    anytune.save_adapter(model, tmp_path / "first")
    anytune.save_adapter(load(tmp_path / "first"), tmp_path / "again")
    assert_same_logits(load(tmp_path / "again"), model)
    (base := oracle.base_model(model_folder())).resize_token_embeddings(340, mean_resizing=False)
    assert_same_logits(PeftModel.from_pretrained(base, tmp_path / "again"), model)
    assert command("chat", tmp_path / "again", prompt="the ship", max_new_tokens=1).code == 0
    with pytest.raises(anytune.InputError, match="would drop the adapter"):
        model.resize_token_embeddings(350)


def test_mamba_in_nf4(model_folder, tmp_path):
    model = trained(load(model_folder("mamba"), quantize="nf4"))
    assert all(x.grad is not None for x in oracle.trainable(model).values())
    anytune.save_adapter(model, tmp_path)
    assert (
        oracle.trainable(oracle.adapted_model(model_folder("mamba"), tmp_path)).keys() == oracle.trainable(model).keys()
    )


def test_pefts_own_adapters_and_compiled_models_are_saved(model_folder, tmp_path):
    model = load(model_folder(), quantize="nf4")
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    ours = trained(load(model_folder()))
    for name, saved, expected in (("peft", model, model), ("compiled", torch.compile(ours), ours)):
        anytune.save_adapter(saved, tmp_path / name)
        assert_same_logits(oracle.adapted_model(model_folder(), tmp_path / name, nf4=name == "peft"), expected)


def test_reference_kernels(model_folder, tmp_path):
    model = load(oracle.save_adapter(model_folder(), tmp_path), kernels="reference").train()
    assert model(**batch()).logits is not None
    assert_same_logits(model, oracle.adapted_model(model_folder(), tmp_path))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rank": 0}, "rank is 0"),
        ({"rank": 2.5}, "rank is 2.5"),
        ({"alpha": "32"}, "alpha is '32'"),
        ({"dropout": 1}, "dropout is 1"),
        ({"targets": []}, "at least one layer"),
        ({"targets": "q_proj, v_prj"}, "Did you mean 'v_proj'"),
        ({"init_adapter": "nowhere"}, "has no adapter_config.json"),
    ],
    ids=str,
)
def test_a_mistake_leaves_the_model_as_it_was(model_folder, keys, message):
    model = oracle.base_model(model_folder())
    with pytest.raises(anytune.InputError, match=message):
        anytune.add_lora(model, **keys)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_other_mistakes(model_folder, tmp_path):
    folder, adapter = model_folder(), oracle.save_adapter(model_folder(), tmp_path / "adapter")
    mistakes = {
        "quantize is 'int4'": lambda: load(folder, quantize="int4"),
        "precision is 'half'": lambda: anytune.load(folder, precision="half"),
        "no adapter to save": lambda: anytune.save_adapter(load(folder), tmp_path / "out"),
        "quantised base cannot be saved": lambda: load(folder, quantize="nf4").save_pretrained(tmp_path / "out"),
        "holds a model": lambda: anytune.save_adapter(load(adapter), folder),
        "already has an adapter": lambda: anytune.add_lora(load(adapter)),
        "not a causal language model": lambda: anytune.add_lora(oracle.base_model(folder).model),
        "cannot hold both": lambda: anytune.save_adapter(get_peft_model(load(adapter), LoraConfig()), tmp_path / "out"),
        "Call speed_up": lambda: anytune.add_lora(oracle.adapted_model(folder, adapter)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(anytune.InputError, match=message):
            mistake()
    assert not (tmp_path / "out").exists()
