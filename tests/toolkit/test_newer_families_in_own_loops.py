"""Hybrids, mixtures of experts and Gemma 4 after `speed_up`, against an untouched copy that runs each row alone."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForImageTextToText

import anytune
from benchmarks.tiny_models import save_tiny
from tests import oracle
from tests.families import NEWER, linear_targets
from tests.parity.test_newer_families import FUSED_CODE, some, steady
from tests.tiers import full, grid, slow
from tests.tiny import own_code_calls, relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, token_ids
from tests.toolkit.test_speed_up import pair, with_lora


def newer_pair(model_folder, name):
    return pair(
        model_folder(**NEWER[name]), {"target_modules": linear_targets(NEWER[name])}, attn_implementation="eager"
    )


def loss_of_rows_alone(model, rows):
    total = 0
    for ids, mask, labels in zip(rows["input_ids"], rows["attention_mask"].bool(), rows["labels"], strict=True):
        logits = model(input_ids=ids[mask][None], use_cache=False).logits[0]
        total = total + F.cross_entropy(logits[:-1], labels[mask][1:], reduction="sum")
    return total / (rows["labels"] != -100).sum()


def assert_alike(fast, untouched, rows, given=None, tolerance=1e-4, factor=1):
    losses = fast(**given or rows).loss, loss_of_rows_alone(untouched, rows)
    for loss in losses:
        (loss * factor).backward()
    assert relative_error(*losses) < tolerance / 10
    assert_same_gradients(fast, untouched, tolerance)


@grid(name=some("qwen4_moe", "lfm2", "gemma4"), slow=["gemma4", "lfm2"])
def test_left_padding_under_re_entrant_checkpointing(model_folder, name, capsys):
    fast, untouched = newer_pair(model_folder, name)
    oracle.set_checkpointing(fast, True, use_reentrant=True)
    with own_code_calls(fast, *FUSED_CODE[:-1]) as own_calls:
        assert_alike(fast, untouched, batch(side="left"))
    assert own_calls == [] and "slower" not in capsys.readouterr().err


def test_packed_rows_share_no_state_however_they_are_marked(model_folder):
    rows, (fast, untouched) = batch(), newer_pair(model_folder, "qwen3_5")
    mask = rows["attention_mask"].bool()
    numbers, places = mask.nonzero().T[:, None]
    packed = {name: rows[name][mask][None] for name in ("input_ids", "labels")}
    for marks in ({"position_ids": places + 5}, {"seq_idx": numbers.int()}):
        assert_alike(fast, untouched, rows, packed | marks)
    loss, full = fast(**packed, position_ids=places).loss, {"attention_mask": torch.ones_like(places)}
    bounds, axes = F.pad(mask.sum(1).cumsum(0), (1, 0)), places.expand(4, -1, -1)
    for marks in ({"position_ids": axes}, {"position_ids": axes[1:]}, full | {"cu_seq_lens_q": bounds}):
        assert relative_error(fast(**packed | marks).loss, loss) < 1e-5

    # Only flash attention drops a mask that hides nothing, and it starts no row where positions only jump.
    jumps = full | {"position_ids": places + 100 * numbers}
    joined = [fast(**packed | marks).loss for marks in (full | {"position_ids": places}, jumps)]
    fast.config._attn_implementation = "flash_attention_2"
    assert fast(**packed | full, position_ids=places).loss == loss != joined[0]
    assert fast(**packed | jumps).loss == joined[1]


@pytest.mark.slow
def test_a_convolutions_bias_trains_in_a_16_bit_model_that_runs_its_own_layers(model_folder):
    model = anytune.load(model_folder(**NEWER["lfm2"]), precision="bf16", device="cpu")[0]
    anytune.add_lora(model, bias="all")
    assert model(input_ids=torch.arange(9)[None], use_cache=True).logits.isfinite().all()


def test_a_convolution_that_trains_in_a_16_bit_model_stays_fused(model_folder):
    model, _ = anytune.load(model_folder(**NEWER["qwen3_5"]), precision="bf16", device="cpu")
    anytune.add_lora(model, modules_to_save="conv1d").train()
    with own_code_calls(model, "linear_attn") as own_calls:
        model(**batch()).loss.backward()
    assert own_calls == [] and model.get_decoder().layers[0].linear_attn.conv1d.weight.grad.any()


@pytest.mark.parametrize(
    ("name", "hooked", "block"),
    [
        slow("qwen3_5", "0.linear_attn.in_proj_z", "a recurrent block"),
        full("qwen3_5", "1.self_attn.q_norm", "an attention block"),
        slow("gemma4", "2.self_attn.q_proj", "an attention block"),
        full("gemma4 with experts", "1.self_attn.k_proj", "an attention block"),
        full("gpt_oss", "0.post_attention_layernorm", "an MLP block"),
    ],
)
def test_each_block_falls_back_alone_and_says_why(model_folder, name, hooked, block, capsys):
    fast, _ = models = newer_pair(model_folder, name)
    for model in models:
        model.get_decoder().layers.get_submodule(hooked).register_forward_hook(lambda _, __, output: output * 2 + 1)
    with own_code_calls(fast, "self_attn", "linear_attn") as own_calls:
        assert_alike(*models, batch((12, 12)))
    assert own_calls == []
    assert f"{block} calls its own modules, which is slower: {hooked.rpartition('.')[2]}" in capsys.readouterr().err


@pytest.mark.slow
def test_calls_that_a_convolution_cannot_take_flat(model_folder, capsys):
    fast, untouched = newer_pair(model_folder, "lfm2")
    rows = batch((12, 12))
    rows["attention_mask"][0, 5] = 0
    del rows["labels"]
    assert relative_error(fast(**rows).logits, untouched(**rows, use_cache=False).logits) < 1e-5
    fast.get_decoder().layers[1].conv.conv.register_forward_hook(lambda *_: None)
    fast(**batch())
    told = capsys.readouterr().err
    assert "a convolution would span padding" in told and "convolution or gated norm is offloaded, has a hook" in told


def with_small_weights_training(model):
    for name, weight in model.named_parameters():
        if name.endswith(("sinks", "A_log", "dt_bias", "conv1d.weight", "norm.weight", "per_expert_scale")):
            weight.data = weight.data.float()
            weight.requires_grad_()
    return model.train()


@grid(name=["gpt_oss", "qwen3_5_moe", "gemma4", "gemma4 with experts"], slow=["qwen3_5_moe"])
def test_fp16_without_a_scaler_loses_no_small_gradient(model_folder, name):
    config = steady(name)
    folder, targets = model_folder(dtype=torch.float16, **config), linear_targets(config)
    fast, exact = (oracle.base_model(folder, dtype) for dtype in (torch.float16, torch.float32))
    fast, exact = (with_small_weights_training(with_lora(x, target_modules=targets)) for x in (fast, exact))
    exact.load_state_dict(fast.state_dict())
    anytune.speed_up(fast)
    with own_code_calls(fast, *FUSED_CODE[:-1]) as own_calls:
        # Gemma 4 has twice the layers, each with three branches. Without a scale these gradients would all be zero.
        assert_alike(fast, exact, batch(), tolerance=TOLERANCES["fp16"] * (3 if name == "gemma4" else 1), factor=1e-6)
    assert own_calls == []


@grid(name=["qwen3_5", "gemma4"], slow=["qwen3_5"])
def test_training_logits_are_those_of_cached_generation(model_folder, name):
    model, _ = anytune.load(model_folder(**NEWER[name]), precision="fp32", device="cpu")
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 2}
    answer = model.generate(token_ids(1, 9), **options, output_logits=True, return_dict_in_generate=True)
    with own_code_calls(model, "self_attn") as own_calls:
        logits = model.train()(answer.sequences).logits[:, 8:-1]
    assert own_calls == [] and relative_error(logits, torch.stack(answer.logits, dim=1)) < 1e-5


@grid(kind=["gemma4", "qwen3_5"], slow=["qwen3_5"])
def test_text_goes_flat_through_a_multimodal_wrapper(tmp_path, kind, capsys):
    save_tiny(kind, tmp_path)
    lora = {"target_modules": r".*language_model.*\.(q_proj|down_proj|per_layer_projection|in_proj_qkv)"}
    fast, untouched = (
        with_lora(AutoModelForImageTextToText.from_pretrained(tmp_path), **lora).train() for _ in range(2)
    )
    rows = batch()
    # Higher ids stand for images and sounds.
    rows["input_ids"] = rows["input_ids"] % 200 + 5
    rows["labels"] = rows["input_ids"].masked_fill(rows["labels"] == -100, -100)
    with own_code_calls(anytune.speed_up(fast), "self_attn", "linear_attn") as own_calls:
        assert_alike(fast, untouched, rows)
    assert own_calls == [] and "slower" not in capsys.readouterr().err
