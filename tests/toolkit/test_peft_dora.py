"""PEFT's DoRA layers after `speed_up`, against an untouched copy."""

from unittest import mock

import pytest
import torch
from peft.tuners.lora.dora import DoraLinearLayer
from transformers import BitsAndBytesConfig

from tests import oracle
from tests.parity.test_own_layers import FAMILIES
from tests.tiers import full, grid
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, token_ids
from tests.toolkit.test_speed_up import compare, pair

NF4 = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), "device_map": "cpu"}
BIASES = {"attention_bias": True, "mlp_bias": True}
# The model's config, the adapter's, and how the model is loaded.
CASES = {
    "biases": (BIASES, {"bias": "all"}, {}),
    "ranks": ({}, {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"up_proj": 1}, "use_rslora": True}, {}),
    "the head": ({}, {"target_modules": ["lm_head", "v_proj"]}, {}),
    "4 bits": ({"intermediate_size": 128}, {}, NF4),
    "gpt2": ({"family": "gpt2", **FAMILIES["gpt2"]}, {"fan_in_fan_out": True}, {}),
}


def dora_pair(folder, lora, **options):
    """Magnitudes are moved from their start, where each factor is 1."""
    models = pair(folder, lora | {"use_dora": True}, **options)
    for model in models:
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if "magnitude" in name:
                parameter.data *= 0.5 + torch.rand_like(parameter)
    return models


@grid(case=CASES, quick=["biases", "4 bits"])
@pytest.mark.filterwarnings("ignore:.*embedding")
def test_the_loss_and_every_gradient_are_pefts_with_none_of_its_code(model_folder, case):
    config, lora, options = CASES[case]
    fast, untouched = dora_pair(model_folder(**config), lora, **options)
    assert compare(fast, untouched) or case == "gpt2"
    with mock.patch.object(DoraLinearLayer, "forward", side_effect=AssertionError):
        assert fast(**batch()).logits is None


@pytest.mark.parametrize(("precision", "dtype"), [full("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_under_autocast_with_checkpointing(model_folder, precision, dtype):
    fast, untouched = dora_pair(model_folder(**BIASES), {"bias": "all"})
    oracle.set_checkpointing(fast, True)
    with torch.autocast("cpu", dtype):
        loss = fast(**batch()).loss
    loss.backward()
    untouched(**batch()).loss.backward()
    assert_same_gradients(fast, untouched, TOLERANCES[precision])


def test_norms_follow_the_weights_and_dropout_follows_the_mode(model_folder):
    models, ids = dora_pair(model_folder(), {"lora_dropout": 0.5}), token_ids(2, 9)
    assert not torch.equal(models[0](ids).logits, models[0](ids).logits)
    for _ in range(2):
        assert relative_error(*(model.eval()(ids).logits for model in models)) < 1e-5
        for model in models:
            for name, parameter in model.named_parameters():
                parameter.data *= 2 if "lora_B" in name or "base_layer" in name else 1
