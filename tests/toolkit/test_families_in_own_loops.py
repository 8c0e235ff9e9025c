"""Each fused family after `speed_up`, against an untouched copy."""

import pytest
import torch

import anytune
from tests import oracle
from tests.families import FUSED, OWN_CODE, TARGETS
from tests.tiers import full, grid
from tests.tiny import own_code_calls, relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, token_ids
from tests.toolkit.test_speed_up import compare, pair

WITH_MORE_NORMS = ["qwen3", "gemma3", "olmo2"]


def families_pair(model_folder, name, lora=None):
    models = pair(model_folder(**FUSED[name]), lora, attn_implementation="eager")
    for model in models:
        for path, parameter in model.named_parameters():
            # Text gives them no gradient.
            if "vision" in path or "multi_modal" in path:
                parameter.requires_grad_(False)
    return models


@grid(
    lora=[{"target_modules": TARGETS}, None],
    name=FUSED,
    quick=[({"target_modules": TARGETS}, "qwen3"), (None, "gemma3 with vision"), ({"target_modules": TARGETS}, "phi4")],
)
def test_a_padded_batch(model_folder, name, lora, capsys):
    fast, untouched = families_pair(model_folder, name, lora)
    with own_code_calls(fast, *OWN_CODE[:-1]) as own_calls:
        compare(fast, untouched)
    assert own_calls == [] and "slower" not in capsys.readouterr().err
    assert fast(**batch()).logits is None


@pytest.mark.parametrize(
    ("name", "hooked", "block"),
    [
        ("qwen3", "self_attn.k_norm", "attention"),
        full("olmo2", "self_attn.q_norm", "attention"),
        full("gemma2", "post_attention_layernorm", "attention"),
        ("gemma3", "post_feedforward_layernorm", "MLP"),
        full("olmo2", "mlp.up_proj", "MLP"),
        full("phi4", "self_attn.qkv_proj", "attention"),
        full("phi3", "resid_mlp_dropout", "MLP"),
        full("granite", "self_attn.o_proj", "attention"),
        full("smollm3", "self_attn.q_proj", "attention"),
    ],
)
def test_each_block_falls_back_alone_and_says_why(model_folder, name, hooked, block, capsys):
    fast, _ = models = families_pair(model_folder, name)
    for model in models:
        model.model.layers[1].get_submodule(hooked).register_forward_hook(lambda _, __, output: output * 2 + 1)
    with own_code_calls(fast, "o_proj", "down_proj") as own_calls:
        assert compare(*models, batch((12, 12)))
    assert own_calls == ["model.layers.1." + ("self_attn.o_proj" if block == "attention" else "mlp.down_proj")]
    told = f"{block} block calls its own modules, which is slower: {hooked.rpartition('.')[2]}"
    assert told in capsys.readouterr().err


@grid(precision=["bf16", "fp16"], name=WITH_MORE_NORMS, quick=[("fp16", "qwen3")])
def test_fp32_norms_train_beside_16_bit_activations(model_folder, name, precision):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    folder = model_folder(dtype=dtype, **FUSED[name])
    fast, exact = (oracle.base_model(folder, x).requires_grad_(False).train() for x in (dtype, torch.float32))
    for model in (anytune.speed_up(with_trained_norms(fast)), with_trained_norms(exact)):
        with own_code_calls(fast, *OWN_CODE[:-1]) as own_calls:
            (model(**batch()).loss * 1e-4).backward()
        assert own_calls == []
    assert_same_gradients(fast, exact, TOLERANCES[precision])


def with_trained_norms(model):
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float().requires_grad_()
    return model


def test_residual_dropout_drops_what_torch_would(model_folder):
    """With one seed, torch's dropout and ours draw the same masks on a CPU."""
    models, rows = pair(model_folder("phi3", resid_pdrop=0.3)), batch((12, 12))
    for model in models:
        torch.manual_seed(0)
        model(**rows).loss.backward()
    assert_same_gradients(*models)
    assert compare(*(model.eval() for model in models), rows | {"use_cache": False})


def test_images_and_generation_still_go_through_gemma_3s_own_code(model_folder):
    models, ids = families_pair(model_folder, "gemma3 with vision"), token_ids(1, 12)
    ids[0, 2:6] = 1
    pixels = torch.randn(1, 3, 28, 28, generator=torch.Generator().manual_seed(0))
    text = batch() | {"token_type_ids": torch.zeros_like(batch()["input_ids"])}
    assert compare(*models, text)
    image = {"input_ids": ids, "labels": ids, "pixel_values": pixels, "token_type_ids": (ids == 1).long()}
    assert not compare(*models, image)
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 2}
    assert torch.equal(*(model.eval().generate(token_ids(1, 12), **options) for model in models))


@grid(name=FUSED, quick=["gemma3"])
def test_training_logits_are_those_of_cached_generation(model_folder, name):
    model, _ = anytune.load(model_folder(**FUSED[name]), precision="fp32", device="cpu")
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 2}
    answer = model.generate(token_ids(1, 9), **options, output_logits=True, return_dict_in_generate=True)
    with own_code_calls(model, "self_attn") as own_calls:
        logits = model.train()(answer.sequences).logits[:, 8:-1]
    assert own_calls == [] and relative_error(logits, torch.stack(answer.logits, dim=1)) < 1e-5
