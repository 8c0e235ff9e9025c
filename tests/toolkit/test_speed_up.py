"""A model after `speed_up` against an untouched copy."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)

import anytune
from anytune.hardware import precision
from tests import oracle, tiny
from tests.parity.test_own_layers import FAMILIES
from tests.tiers import full, grid
from tests.tiny import own_code_calls, relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, token_ids

TIED_WITH_BIASES = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
WINDOWED = {"family": "mistral", "sliding_window": 5}


def with_lora(base, **options):
    torch.manual_seed(0)
    config = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(base, LoraConfig(**config | options))


def pair(folder, lora=None, **options):
    """Two equal models in training mode, of which the first is sped up. Without `lora`, every weight trains."""
    models = [AutoModelForCausalLM.from_pretrained(folder, **options) for _ in range(2)]
    fast, untouched = (model.train() if lora is None else with_lora(model, **lora).train() for model in models)
    return anytune.speed_up(fast), untouched


def compare(fast, untouched, arguments=None, tolerance=1e-4):
    """Returns whether the fused blocks ran."""
    arguments = batch() if arguments is None else arguments
    with own_code_calls(fast, "self_attn", ".attn", ".attention") as own_calls:
        losses = [model(**arguments).loss for model in (fast, untouched)]
    for loss in losses:
        (loss * -3).backward()
    assert relative_error(*losses) < tolerance / 10
    assert_same_gradients(fast, untouched, tolerance)
    return not own_calls


@grid(
    side=["left", "right"],
    lora=[{}, None],
    config=[TIED_WITH_BIASES, WINDOWED],
    quick=[("left", {}, WINDOWED), ("right", None, TIED_WITH_BIASES)],
)
def test_a_padded_batch_with_its_loss_times_minus_three(model_folder, config, lora, side):
    assert compare(*pair(model_folder(**config), lora), batch(side=side))


@grid(family=["gpt2", "opt", "vaultgemma", "cohere"], quick=["gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_other_families_get_the_fused_loss(model_folder, family, capsys):
    fast, untouched = pair(model_folder(family, **FAMILIES[family]), {}, attn_implementation="eager")
    assert not compare(fast, untouched)
    assert fast(**batch()).logits is None
    told = capsys.readouterr().err
    assert "own layers run" in told and "grows with the square of a row's length" in told


def test_parameters_names_and_other_instances_stay_as_they_were(model_folder):
    model, other = (with_lora(oracle.base_model(model_folder(), torch.bfloat16)).train() for _ in range(2))

    def state():
        parameters = [
            (name, id(x), x.data_ptr(), x.dtype, x.requires_grad, x.grad) for name, x in model.named_parameters()
        ]
        classes = [(type(module), dict(vars(type(module)))) for module in other.modules()]
        return parameters, list(model.state_dict()), [x.training for x in model.modules()], classes

    before, random_state = state(), torch.get_rng_state()
    assert anytune.speed_up(anytune.speed_up(model), precision="fp32") is model
    assert state() == before and torch.equal(torch.get_rng_state(), random_state)
    assert other(**batch()).logits is not None


@pytest.mark.parametrize(
    "lora",
    [
        full({"use_dora": True}),
        {"lora_bias": True, "use_rslora": True},
        full({"bias": "all"}),
        full({"target_modules": ["lm_head", "embed_tokens", "v_proj"]}),
        {"modules_to_save": ["lm_head", "embed_tokens", "norm", "input_layernorm"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*embedding")
def test_peft_options(model_folder, lora):
    assert compare(*pair(model_folder(attention_bias=True, mlp_bias=True), lora))


def test_adapters_that_are_switched_off_merged_or_added_later(model_folder):
    def states(model):
        with model.disable_adapter():
            yield
        model.merge_adapter()
        yield
        model.unmerge_adapter()
        torch.manual_seed(1)
        model.add_adapter("second", LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
        for active in ("second", ["default", "second"]):
            model.base_model.set_adapter(active)
            yield

    models, ids = pair(model_folder(), {}), token_ids(2, 9)
    for _ in zip(*map(states, models), strict=True):
        assert relative_error(*(model(ids).logits for model in models)) < 1e-5


def test_peft_on_top_of_a_loaded_nf4_model(model_folder):
    model, _ = anytune.load(model_folder(), quantize="nf4", precision="fp32", device="cpu")
    assert compare(with_lora(model).train(), with_lora(oracle.base_model(model_folder(), nf4=True)).train())


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), full("fp4", False)])
def test_a_bitsandbytes_base(model_folder, kind, nested):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested)
    assert compare(*pair(model_folder(intermediate_size=128), {}, quantization_config=config, device_map={"": "cpu"}))


@pytest.mark.parametrize(
    "offloaded", [full([]), ["model.layers.0"], full(["model.embed_tokens", "model.norm", "lm_head"])], ids=str
)
def test_a_device_map(model_folder, tmp_path, offloaded):
    from accelerate import dispatch_model

    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    fast, untouched = (
        with_lora(
            oracle.base_model(model_folder()), layers_to_transform=[1], target_modules=["q_proj", "up_proj"]
        ).train()
        for _ in range(2)
    )
    places = {name: "disk" if name in offloaded else "cpu" for name in names}
    dispatch_model(fast.get_base_model(), places, offload_dir=tmp_path, force_hooks=True)
    assert compare(anytune.speed_up(fast), untouched)
    assert fast(**batch()).logits is None


@grid(
    stored=[torch.float32, torch.bfloat16],
    autocast=["bf16", "fp16"],
    family=["llama", "gpt2"],
    quick=[(torch.float32, "fp16", "llama"), (torch.bfloat16, "bf16", "gpt2")],
)
def test_without_a_precision_it_follows_autocast(model_folder, family, autocast, stored):
    folder, dtype = (
        model_folder(family, stored, **FAMILIES.get(family, {})),
        {"bf16": torch.bfloat16}.get(autocast, torch.float16),
    )
    fast, exact = (
        with_lora(oracle.base_model(folder, x), fan_in_fan_out=family == "gpt2").train()
        for x in (stored, torch.float32)
    )
    fast.load_state_dict(exact.state_dict())
    anytune.speed_up(fast)
    with torch.autocast("cpu", dtype):
        loss = fast(**batch()).loss
    loss.backward()
    exact(**batch()).loss.backward()
    assert TOLERANCES[autocast] / 100 < assert_same_gradients(fast, exact, TOLERANCES[autocast])


@pytest.mark.parametrize("family", ["llama", full("gpt2")])
@pytest.mark.parametrize(
    ("stored", "precision"), [(torch.float32, "fp16"), (torch.float32, "bf16"), (torch.bfloat16, "fp32")]
)
def test_a_full_fine_tune_in_another_precision(model_folder, family, stored, precision):
    folder = model_folder(family, stored, **FAMILIES.get(family, {}))
    fast, exact = anytune.speed_up(oracle.base_model(folder, stored), precision).train(), oracle.base_model(folder)
    for model in (fast, exact):
        (model(**batch()).loss * 1e-6).backward()
    assert {parameter.grad.dtype for parameter in fast.parameters()} == {stored}
    assert_same_gradients(fast, exact, TOLERANCES["fp16" if precision == "fp16" else "bf16"])


def test_packed_rows_do_not_see_each_other(model_folder):
    ids, positions = token_ids(1, 20), torch.cat([torch.arange(n) for n in (7, 1, 12)])[None]
    arguments = {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    assert compare(*pair(model_folder(), {}), arguments | {"use_cache": False})


def test_a_hole_in_the_mask_and_embedded_inputs(model_folder):
    fast, untouched = pair(model_folder(), {})
    arguments = batch()
    arguments["attention_mask"][0, 4:6], arguments["labels"][0, 4:7] = 0, -100
    inputs = [untouched.get_input_embeddings()(arguments["input_ids"]).requires_grad_() for _ in range(2)]
    for model, x in zip((fast, untouched), inputs, strict=True):
        model(**arguments | {"input_ids": None, "inputs_embeds": x}).loss.backward()
    assert_same_gradients(fast, untouched)
    assert relative_error(inputs[0].grad, inputs[1].grad) < 1e-4


@pytest.mark.parametrize("training", [True, False])
def test_a_target_that_padding_would_predict_is_dropped(model_folder, training):
    fast, untouched = pair(model_folder())
    rows = batch((9, 4), "left")
    rows["labels"] = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    alone = [ids[mask == 1][None] for ids, mask in zip(rows["input_ids"], rows["attention_mask"], strict=True)]
    expected = sum(untouched(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in alone) / 11
    assert relative_error(fast.train(training)(**rows).loss, expected) < 1e-6


def test_what_a_call_returns(model_folder):
    fast, untouched = pair(model_folder())
    rows, is_token = batch(), batch()["attention_mask"] == 1
    expected = untouched(**rows, num_items_in_batch=100, output_hidden_states=True)
    assert fast(**rows).logits is None and fast(rows["input_ids"]).past_key_values is None
    assert relative_error(fast(**rows, num_items_in_batch=100, return_dict=False)[0], expected.loss) < 1e-6
    assert relative_error(fast(**rows, output_hidden_states=True).hidden_states[1], expected.hidden_states[1]) < 1e-5
    logits = fast.eval()(**rows).logits
    assert logits.shape == expected.logits.shape and relative_error(logits[is_token], expected.logits[is_token]) < 1e-5
    assert fast(rows["input_ids"]).past_key_values is not None


def test_bad_labels(model_folder, capsys):
    fast, ids = pair(model_folder())[0], token_ids(2, 5)
    with pytest.raises(anytune.InputError, match="Label 999 is neither -100 nor one of the 331"):
        fast(ids, labels=torch.full_like(ids, 999))
    with pytest.raises(anytune.InputError, match="not the shape of the input"):
        fast(ids, labels=ids[:, 1:])
    assert fast(ids, labels=torch.full_like(ids, -100), num_items_in_batch=torch.tensor(0)).loss == 0
    loss = fast(ids, labels=torch.full_like(ids, -100)).loss
    loss.backward()
    assert loss == 0 and "no trained token" in capsys.readouterr().err


@grid(
    where=["layers.0", "0.self_attn", "0.self_attn.q_proj", "1.mlp.act_fn", "1.input_layernorm", "lm_head", ".norm"],
    lengths=[(6, 6), (6, 3)],
    quick=[("0.self_attn.q_proj", (6, 3)), ("lm_head", (6, 6)), ("layers.0", (6, 3))],
)
def test_a_hook_still_changes_the_result(model_folder, where, lengths, capsys):
    def doubled(module, args, output):
        return (output[0] * 2, *output[1:]) if isinstance(output, tuple) else output * 2

    models = pair(model_folder(), {})
    for model in models:
        next(x for name, x in model.named_modules() if name.endswith(where)).register_forward_hook(doubled)
    compare(*models, batch(lengths))


def test_a_loss_function_of_the_users_and_a_grown_vocabulary(model_folder):
    models = pair(model_folder())
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(tiny.VOCABULARY + 9, mean_resizing=False)
    assert compare(*models) and models[0](**batch()).logits is None
    for model in models:
        model.loss_function = lambda logits, **_: logits[:, 0].square().mean()
    compare(*models)


@pytest.mark.parametrize("use_cache", [True, full(False)])
def test_generate(model_folder, use_cache):
    prompts = {name: value for name, value in batch((6, 3), "left").items() if name != "labels"}
    options = {"max_new_tokens": 8, "do_sample": False, "use_cache": use_cache, "pad_token_id": 2}
    assert torch.equal(*(model.eval().generate(**prompts, **options) for model in pair(model_folder(), {})))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_reads_its_own_weights(model_folder, duplicate):
    fast, untouched = pair(model_folder())
    twin = duplicate(fast)
    fast.to(torch.bfloat16).model.layers[0].self_attn.k_proj.weight.data.zero_()
    assert compare(twin, untouched)


def test_a_full_fine_tune_saves_as_a_plain_model(model_folder, tmp_path):
    fast, untouched = pair(model_folder(tie_word_embeddings=True))
    fast.save_pretrained(tmp_path / "fast")
    untouched.save_pretrained(tmp_path / "untouched")
    assert tiny.files_in(tmp_path / "fast") == tiny.files_in(tmp_path / "untouched")


def test_a_classifier_gets_the_fused_layers(model_folder):
    untouched = AutoModelForSequenceClassification.from_pretrained(model_folder(), pad_token_id=2).train()
    arguments = {"input_ids": token_ids(3, 8), "labels": torch.tensor([0, 1, 1])}
    assert compare(anytune.speed_up(copy.deepcopy(untouched)), untouched, arguments)


def test_what_is_not_a_model_is_refused():
    with pytest.raises(anytune.InputError, match="A Linear is not a decoder-only transformers model"):
        anytune.speed_up(torch.nn.Linear(2, 2))


@pytest.mark.slow
def test_kernels_that_transformers_took_from_the_hub_do_not_turn_the_fused_blocks_off(model_folder):
    fast, untouched = pair(model_folder(), {})
    for name, module in fast.named_modules():
        if name.endswith(("norm", "act_fn")):
            vars(module).update(forward=lambda x: pytest.fail("a Hub kernel ran"), _kernel_repo=object())
    assert compare(fast, untouched)
    assert not getattr(anytune.load(model_folder())[0], "use_kernels", False)


def uniform_attention(module, q, k, v, *args, **kwargs):
    mixed = v.cumsum(2).repeat_interleave(q.shape[1] // v.shape[1], dim=1) + q + k[:, :1]
    return mixed.transpose(1, 2), None


CHANGES = {
    "no longer causal": lambda model: setattr(model.config, "is_causal", False),
    "another window": lambda model: setattr(model.config, "sliding_window", 3),
    "another activation": lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.ReLU()),
    "another attention": lambda model: model.set_attn_implementation("uniform"),
    "a hook on the angles": lambda model: model.model.rotary_emb.register_forward_hook(lambda _, __, x: x[::-1]),
}


@grid(name=CHANGES, quick=["another window", "another attention"])
def test_a_change_after_speed_up_takes_effect(model_folder, name):
    AttentionInterface.register("uniform", uniform_attention)
    models = pair(model_folder("mistral"))
    for model in models:
        CHANGES[name](model)
    compare(*models)


def test_a_call_that_is_not_causal(model_folder):
    assert not compare(*pair(model_folder()), batch() | {"is_causal": False})


def test_a_second_derivative_is_refused(model_folder):
    fast, _ = pair(model_folder())
    with pytest.raises(anytune.InputError, match="create_graph"):
        torch.autograd.grad(fast(**batch()).loss, list(fast.parameters()), create_graph=True)


@pytest.mark.slow
def test_own_layers_that_take_only_their_weights_dtype(model_folder, monkeypatch, capsys):
    folder = model_folder("olmoe")
    with pytest.raises(anytune.InputError, match="precision 'fp32' cannot be used with this model"):
        anytune.speed_up(oracle.base_model(folder, torch.bfloat16), "fp32")
    monkeypatch.setattr(precision, "_best_precision", lambda device: precision.Precision(torch.float32, ""))
    anytune.speed_up(oracle.base_model(folder, torch.bfloat16), "auto").train()(**batch()).loss.backward()
    assert "computes in its weights' dtype" in capsys.readouterr().err
    anytune.speed_up(oracle.base_model(folder, torch.float16)).train()(**batch()).loss.backward()
    assert "Use a GradScaler" in capsys.readouterr().err


def test_peft_merges_into_a_loaded_gpt2(model_folder):
    model, _ = anytune.load(model_folder("gpt2", **FAMILIES["gpt2"]), precision="fp32", device="cpu")
    adapted, ids = with_lora(model, fan_in_fan_out=True).eval(), token_ids(1, 9)
    expected = adapted(ids).logits
    assert relative_error(adapted.merge_and_unload()(ids).logits, expected) < 1e-5


def replica_of(module):
    """As DataParallel makes one, which it cannot do on a CPU: the weights are plain tensors on the graph."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter * 2)
    return replica


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_a_data_parallel_replica_reads_its_own_weights(model_folder, lora):
    fast, untouched = pair(model_folder(), lora)
    for model in (fast, untouched):
        replica_of(model)(**batch()).loss.backward()
    assert_same_gradients(fast, untouched, 1e-3)
