"""The fused blocks against transformers + PEFT running each row alone."""

import itertools

import pytest
import torch

from tests import oracle
from tests.parity.compare import SIXTEEN_BITS, assert_learns_alike, prepare
from tests.tiers import tiered
from tests.tiny import WORDS, own_code_calls, relative_error, skip_unless_supported

pytestmark = pytest.mark.any_device

THETA = {"rope_theta": 500.0}
# Rows have 15 to 90 tokens, so they lie on both sides of each length below.
SHORT = {"original_max_position_embeddings": 32}
MODELS = {
    "grouped queries": {},
    "one key per query": {"num_key_value_heads": 4},
    "one key for all, and odd widths": {"num_key_value_heads": 1, "head_dim": 22, "intermediate_size": 67},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied head": {"tie_word_embeddings": True},
    "mistral": {"family": "mistral", "sliding_window": None},
    "sliding window": {"family": "mistral", "sliding_window": 7},
    "a window that llama ignores": {"sliding_window": 7},
    "linear rope": {"rope_parameters": THETA | {"rope_type": "linear", "factor": 3.0}},
    "dynamic rope": {"max_position_embeddings": 32, "rope_parameters": THETA | {"rope_type": "dynamic", "factor": 3.0}},
    "yarn rope": {"rope_parameters": THETA | SHORT | {"rope_type": "yarn", "factor": 8.0}},
    "llama3 rope": {
        "rope_parameters": THETA
        | SHORT
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "longrope": {
        "rope_parameters": THETA
        | SHORT
        | {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.1] * 6, "long_factor": [1, 2, 3, 4, 5, 6.0]}
    },
    "proportional rope": {"rope_parameters": THETA | {"rope_type": "proportional", "partial_rotary_factor": 0.5}},
    "bf16 checkpoint": {"dtype": torch.bfloat16},
}
ADAPTERS = {
    "q and v": {"target_modules": ["q_proj", "v_proj"]},
    "k and up": {"target_modules": ["k_proj", "up_proj"]},
    "outputs only": {"target_modules": ["o_proj", "down_proj"]},
    "one module of the last layer": {"target_modules": ["layers.1.mlp.gate_proj"]},
    "head only": {"target_modules": ["lm_head"]},
    "head and more": {"target_modules": ["lm_head", "q_proj"]},
    "rank 1": {"r": 1},
    "a rank above the width": {"r": 67, "lora_alpha": 20},
    "ranks that differ": {"rank_pattern": {"k_proj": 3, "up_proj": 17}, "alpha_pattern": {"v_proj": 1}},
    "rslora": {"use_rslora": True},
}


def check_fused(recipe, folder, adapter, **keys):
    ours = prepare(recipe, model=folder, init_adapter=adapter, max_length=256, **keys)
    with own_code_calls(ours.stepper.network.model, "self_attn", "mlp", "layernorm", "lm_head") as own_calls:
        assert_learns_alike(ours, oracle.adapted_model(folder, adapter, nf4=keys.get("quantize") == "nf4"))
    assert own_calls == []
    assert [ours.plan[topic].value for topic in ("layers", "head")] == ["fused", "fused"]
    return ours


def test_every_rope_kind_is_covered():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    assert {x["rope_parameters"]["rope_type"] for x in MODELS.values() if "rope_parameters" in x} == {
        *ROPE_INIT_FUNCTIONS
    }


_SLOW = ["one key for all, and odd widths", "dynamic rope", "proportional rope", "bf16 checkpoint"]


@pytest.mark.parametrize("name", tiered(MODELS, quick=["grouped queries"], slow=_SLOW))
def test_models(recipe, model_folder, tmp_path, name):
    folder = model_folder(**MODELS[name])
    check_fused(recipe, folder, oracle.save_adapter(folder, tmp_path / "start"))


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("name", tiered(ADAPTERS, quick=["head and more"], slow=["k and up", "ranks that differ"]))
def test_adapters(recipe, model_folder, tmp_path, name):
    folder = model_folder(**MODELS["biases"], **MODELS["tied head"])
    check_fused(recipe, folder, oracle.save_adapter(folder, tmp_path / "start", **ADAPTERS[name]))


@pytest.mark.parametrize(
    "name",
    tiered(["biases", "sliding window", "bf16 checkpoint", "one key for all, and odd widths"], quick=["biases"]),
)
def test_nf4(recipe, model_folder, tmp_path, name):
    folder = model_folder(**MODELS[name])
    ours = check_fused(recipe, folder, oracle.save_adapter(folder, tmp_path / "start"), quantize="nf4")
    assert ours.plan["weights"].value.startswith("nf4,")


@pytest.mark.parametrize(
    ("key", "value"),
    tiered([("max_grad_norm", 0), ("weight_decay", 5), ("train_on", "all")], slow=[("weight_decay", 5)]),
)
def test_settings(recipe, tmp_path, key, value):
    check_fused(recipe, recipe["model"], oracle.save_adapter(recipe["model"], tmp_path / "start"), **{key: value})


@pytest.mark.parametrize(
    ("kernels", "quantize"),
    tiered(itertools.product(["triton", "none"], ["none", "nf4"]), slow=[("none", "nf4")]),
)
def test_other_back_ends(recipe, model_folder, tmp_path, use_kernels, kernels, quantize):
    use_kernels(kernels)
    backend = "PyTorch and Triton" if kernels == "triton" else "PyTorch"
    folder = model_folder(**MODELS["sliding window"])
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    # The interpreter takes a tenth of a second for each token.
    rows = [{"text": " ".join(WORDS[:length])} for length in (12, 2, 9, 1, 4)]
    ours = check_fused(recipe, folder, adapter, quantize=quantize, data=rows, batch_size=2)
    assert (ours.plan["kernels"].value, ours.plan["attention"].value) == (backend, "SDPA")


@pytest.mark.slow
def test_another_activation_keeps_the_fused_attention_block(recipe, model_folder, tmp_path):
    folder = model_folder(hidden_act="gelu")
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    ours = prepare(recipe, model=folder, init_adapter=adapter)
    with own_code_calls(ours.stepper.network.model, "self_attn", "mlp") as own_calls:
        assert_learns_alike(ours, oracle.adapted_model(folder, adapter))
    assert {name.rpartition(".")[2] for name in own_calls} == {"mlp"}
    assert "gelu" in ours.plan["layers"].reason


@pytest.mark.parametrize(
    ("precision", "quantize"),
    tiered(itertools.product(SIXTEEN_BITS, ["none", "nf4"]), quick=[("bf16", "none")], slow=[("fp16", "nf4")]),
)
def test_16_bit_error_is_at_most_one_and_a_half_times_pefts(recipe, model_folder, tmp_path, precision, quantize):
    dtype = SIXTEEN_BITS[precision]
    skip_unless_supported(torch.device(recipe["device"]), dtype)
    folder, nf4 = model_folder(dtype=dtype), quantize == "nf4"
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    ours = prepare(recipe, model=folder, init_adapter=adapter, precision=precision, quantize=quantize, max_grad_norm=0)
    assert ours.plan["layers"].value == "fused"
    rows = ours.job.splits.training

    def by_peft(dtype):
        model = oracle.adapted_model(folder, adapter, dtype, nf4)
        losses = [oracle.mean_loss(model, [row]).item() for row in rows]
        (oracle.mean_loss(model, rows) * 1024).backward()
        return losses, {name: x.grad / 1024 for name, x in oracle.trainable(model).items()}

    def errors(losses, grads):
        worst = max(relative_error(grads[name], exact_grads[name]) for name in exact_grads)
        joined = (torch.cat([x[name].flatten().cpu() for name in exact_grads]) for x in (grads, exact_grads))
        return relative_error(torch.tensor(losses), torch.tensor(exact_losses)), relative_error(*joined), worst

    exact_losses, exact_grads = by_peft(torch.float32)
    our_losses = [ours.step(1, [row], lr=0.0).loss for row in rows]
    ours.step(1, rows, lr=0.0)
    pairs = zip(errors(our_losses, ours.gradients()), errors(*by_peft(dtype)), strict=True)
    ratios = [mine / theirs for mine, theirs in pairs]
    print("our error over PEFT's: losses {:.2f}, all gradients {:.2f}, worst gradient {:.2f}".format(*ratios))
    assert all(ratio <= 1.5 for ratio in ratios)
