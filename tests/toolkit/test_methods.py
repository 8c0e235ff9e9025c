"""`add_lora`'s methods in a user's loop, and adapters that PEFT saved after a resize."""

import copy
import json
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

import anytune
from tests import families, methods, oracle, tiny
from tests.exports import cases
from tests.tiers import grid
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch


def load(name, **keys):
    return anytune.load(name, **{"precision": "fp32", "device": "cpu"} | keys)[0]


def assert_same_logits(model, expected):
    assert relative_error(cases.logits(model), cases.logits(expected)) < 1e-5


@grid(
    precision=["fp32", "fp16", "bf16"],
    name=["dora on a scaled, tied embedding", "whole tables", "whole norms and an mlp", "biases and whole layer norms"],
    quick=[("fp32", "dora on a scaled, tied embedding"), ("fp16", "whole norms and an mlp")],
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


@pytest.mark.slow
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


# What becomes of the resized embedding and head: the base's config, and the adapter's.
RESIZED = {
    "frozen": ({}, {}),
    "adapted": (methods.TIED, {"target_modules": ["lm_head", "q_proj"]}),
    "both trained": ({}, {"modules_to_save": methods.TABLES}),
    "one trained": (methods.TIED, {"modules_to_save": ["embed_tokens"]}),
}


@grid(case=RESIZED, added=[9, -9], slow=[("adapted", 9), ("both trained", -9)])
def test_an_adapter_of_a_resized_model_loads_on_the_plain_base(model_folder, tmp_path, case, added):
    (base, options), size = RESIZED[case], tiny.VOCABULARY + added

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


def test_an_untied_adapter_does_not_inherit_the_head_of_one_that_kept_the_tie(model_folder, tmp_path):
    base = model_folder(**methods.TIED)
    tied, untied = (
        methods.Case({}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": x}).adapter(
            base, tmp_path / str(x)
        )
        for x in (True, False)
    )
    with pytest.raises(anytune.InputError, match=r"'lm_head\.weight', which an earlier adapter has replaced"):
        anytune.load_adapter(load(tied), untied)


def test_a_linear_layer_that_trains_whole_computes_as_the_rest_of_the_model(model_folder):
    model = anytune.add_lora(oracle.base_model(model_folder(), torch.bfloat16), modules_to_save="q_proj,lm_head")
    for dtype in (torch.bfloat16, torch.float32):
        assert model.generate(torch.tensor([[5, 6]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 4)
        assert model.lm_head(torch.ones(1, 48, dtype=dtype)).dtype == dtype
        model.float()


@pytest.mark.slow
def test_adapters_on_a_vision_tower_are_left_out_only_if_untrained(model_folder, tmp_path, capsys):
    base = oracle.base_model(model_folder(**families.FUSED["gemma3 with vision"]))
    theirs = get_peft_model(base, LoraConfig(target_modules=["q_proj"]))
    for part, folder in (("language_model", "text"), ("vision_tower", "both")):
        for name, parameter in oracle.trainable(theirs).items():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05 * (part in name))
        theirs.save_pretrained(tmp_path / folder)
    assert_same_logits(load(tmp_path / "text"), theirs)
    assert "They are left out" in capsys.readouterr().err
    with pytest.raises(anytune.InputError, match="Merge it with PEFT"):
        load(tmp_path / "both")


def test_a_config_that_would_be_misread_is_refused(model_folder, tmp_path):
    file = oracle.save_adapter(model_folder(), tmp_path) / "adapter_config.json"
    config, model = json.loads(file.read_text()), oracle.base_model(model_folder())
    for key, value, message in (
        ("lora_dropout", 1.0, "lora_dropout is 1.0"),
        ("alpha_pattern", {"q_proj": float("nan")}, "an alpha of nan"),
        ("use_rslora", "false", "not a bool"),
        ("base_model_name_or_path", 5, "not a str"),
        ("modules_to_save", ["score", "lm_head"], "lacks 'lm_head.weight'"),
        ("kasa_config", {"beta": 0.1}, "uses kasa_config"),
    ):
        file.write_text(json.dumps(config | {key: value}))
        with pytest.raises(anytune.InputError, match=message):
            anytune.load_adapter(model, tmp_path)
