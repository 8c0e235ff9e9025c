import json

import pytest
import safetensors.torch
import torch

import anytune
from tests import oracle
from tests.library.common import batch, token_ids
from tests.parity.test_own_layers import FAMILIES
from tests.tiny import relative_error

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


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("base", ["none", "nf4", "transformers"])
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


def test_the_start_follows_torchs_seed_or_the_given_one(model_folder):
    def start(torch_seed, **keys):
        model = load(model_folder())
        torch.manual_seed(torch_seed)
        return next(iter(oracle.trainable(anytune.add_lora(model, **keys)).values())).tolist()

    assert start(0) == start(0) != start(1)
    assert start(0, seed=5) == start(1, seed=5) != start(1, seed=6)


def test_other_trained_weights_are_not_lost(model_folder, tmp_path, capsys):
    model = trained(load(model_folder()))
    model.model.norm.weight.requires_grad_()
    anytune.save_adapter(model, tmp_path)
    assert list(safetensors.torch.load_file(tmp_path / "other_trained_weights.safetensors")) == ["model.norm.weight"]
    assert "such as 'model.norm.weight'" in capsys.readouterr().err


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
        "Call speed_up": lambda: anytune.add_lora(oracle.adapted_model(folder, adapter)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(anytune.InputError, match=message):
            mistake()
    assert not (tmp_path / "out").exists()
