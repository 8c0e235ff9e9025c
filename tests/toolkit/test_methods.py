"""`add_lora`'s methods in a user's loop, and adapters that PEFT saved after a resize."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import anytune
from tests import methods, oracle, tiny
from tests.exports import cases
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch


def load(name, **keys):
    return anytune.load(name, **{"precision": "fp32", "device": "cpu"} | keys)[0]


def assert_same_logits(model, expected):
    assert relative_error(cases.logits(model), cases.logits(expected)) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    "name",
    ["dora on a scaled, tied embedding", "whole tables", "whole norms and an mlp", "biases and whole layer norms"],
)
def test_gradients_are_pefts_with_no_scaler_and_no_autocast(model_folder, tmp_path, name, precision):
    case, base = methods.CASES[name], model_folder(**methods.CASES[name].base)
    model = anytune.add_lora(load(base, quantize=case.quantize, precision=precision), rank=3, **case.keys)
    torch.manual_seed(0)
    for parameter in oracle.trainable(model).values():
        assert parameter.dtype == torch.float32
        parameter.data.add_(torch.randn_like(parameter), alpha=0.005)
    anytune.save_adapter(model := copy.deepcopy(model).train(), tmp_path)
    theirs = case.oracle(base, tmp_path)
    for each in (model, theirs):
        each(**batch()).loss.backward()
    assert_same_gradients(model, theirs, TOLERANCES[precision])
    assert model.eval().generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)


def test_loftq_reads_the_original_weights_of_a_loaded_model(model_folder):
    exact, plain = (cases.logits(load(model_folder(), quantize=kind)) for kind in ("none", "nf4"))
    model = anytune.add_lora(load(model_folder(), quantize="nf4"), rank=48, init="loftq", method="dora")
    assert relative_error(cases.logits(model), exact) < 1e-4 < relative_error(plain, exact) / 100


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"method": "full"}, "call speed_up"),
        ({"bias": True}, "should be 'none' or 'all' or 'lora_only'"),
        ({"init": "loftq"}, "not quantised"),
    ],
)
def test_a_mistake_is_named(model_folder, keys, message):
    with pytest.raises(anytune.InputError, match=message):
        anytune.add_lora(load(model_folder()), **keys)


def test_an_adapter_does_not_take_the_place_of_one_that_changed_the_base(model_folder, tmp_path):
    model = anytune.add_lora(load(model_folder()), modules_to_save="norm")
    with pytest.raises(anytune.InputError, match="which an earlier adapter has replaced"):
        anytune.load_adapter(model, oracle.save_adapter(model_folder(), tmp_path))


@pytest.mark.parametrize("size", [tiny.VOCABULARY + 9, tiny.VOCABULARY - 9])
@pytest.mark.parametrize(
    ("base", "options"),
    [
        ({}, {}),
        (methods.TIED, {"target_modules": ["lm_head", "q_proj"]}),
        ({}, {"modules_to_save": methods.TABLES}),
        (methods.TIED, {"modules_to_save": ["embed_tokens"]}),
    ],
    ids=["frozen", "adapted", "whole", "one whole"],
)
def test_an_adapter_of_a_resized_model_loads_on_the_plain_base(model_folder, tmp_path, base, options, size):
    def resized():
        (model := oracle.base_model(model_folder(**base))).resize_token_embeddings(size, mean_resizing=False)
        return model

    with warnings.catch_warnings(action="ignore"):
        theirs = get_peft_model(resized(), LoraConfig(**{"target_modules": ["q_proj"]} | options))
        for parameter in oracle.trainable(theirs).values():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        theirs.save_pretrained(tmp_path / "pefts")
        anytune.save_adapter(ours := load(tmp_path / "pefts"), tmp_path / "again")
        again = PeftModel.from_pretrained(resized(), tmp_path / "again")
    for model in (ours, again, cases.loaded(cases.export(tmp_path / "pefts"))):
        assert_same_logits(model, theirs)
