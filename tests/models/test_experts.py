"""Which experts are recognised, what the plan says of them, and what is refused."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import MixtralConfig

import anytune
from anytune.errors import InputError
from anytune.models.adapters.targets import resolve_targets
from anytune.models.experts import adopt_experts, find_experts, unsupported_experts
from anytune.models.linears import decoder_linears
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.nn.compute import Compute
from anytune.nn.experts import FastExperts
from anytune.ops.activations import clamped_backward
from tests import mixtures, oracle, tiny
from tests.mixtures import MODELS, logits
from tests.tiny import relative_error

LLAMA4 = {"family": "llama4_text", "num_local_experts": 3, "intermediate_size_mlp": 32}


def load(folder, **keys):
    return anytune.load(folder, **{"precision": "fp32", "device": "cpu"} | keys)[0]


def test_experts_that_only_look_usual_keep_their_own_code():
    model = tiny.model(**MODELS["mixtral"])
    usual = type(model.model.layers[0].mlp.experts)

    class Doubled(usual):
        def forward(self, x, chosen, weights):
            return 2 * usual.forward.__wrapped__(self, x, chosen, weights)

    model.model.layers[1].mlp.experts.__class__ = Doubled
    adopt_experts(model, Compute())
    assert [isinstance(layer.mlp.experts, FastExperts) for layer in model.model.layers] == [True, False]
    assert "results differ" in unsupported_experts(model)["model.layers.1.mlp.experts"]


@pytest.mark.parametrize(("activation", "has_kernel"), [("gelu_pytorch_tanh", True), ("gelu", False), ("relu2", False)])
def test_any_activation_runs_and_only_the_very_same_one_takes_a_kernel(activation, has_kernel):
    model = tiny.model(**MODELS["mixtral"], hidden_act=activation)
    expected = logits(model)
    adopt_experts(model, Compute())
    assert [x.gated_kernel is not None for x in find_experts(model).values()] == [has_kernel] * 2
    assert relative_error(logits(model), expected) < 1e-5


def test_the_clamped_activation_has_the_models_own_gradient_even_at_its_limit():
    model = tiny.model(**MODELS["gpt_oss"])
    adopt_experts(model, Compute())
    experts, values = model.model.layers[0].mlp.experts, torch.tensor([-30, -7, -1, 0.5, 7, 7.5])
    pairs, grad = torch.cartesian_prod(values, values).view(6, 12).requires_grad_(), torch.randn(6, 6)
    # At the limit we take the slope from inside, as torch 2.13 does. torch 2.16 takes the one from outside.
    (expected,) = torch.autograd.grad(experts._apply_gate(pairs * (1 - 2**-23)), pairs, grad)
    torch.testing.assert_close(experts.gated_kernel.backward(pairs.detach(), grad), expected)
    torch.testing.assert_close(clamped_backward.plain(pairs.detach(), grad, experts.alpha, 7.0), expected)


def test_experts_without_a_gate():
    sizes = {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
    with torch.device("meta"):
        model = tiny.model("nemotron_h", layers_block_type=["moe"], num_hidden_layers=..., **sizes)
    (experts,) = find_experts(model).values()
    for weight in experts.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.normal_()
    x, (weights, chosen) = torch.randn(9, 48, requires_grad=True), torch.rand(9, 4).topk(2)
    expected = experts(x, chosen, weights)
    adopt_experts(model, Compute())
    found = experts(x, chosen, weights)
    assert type(found.grad_fn) is not type(expected.grad_fn) and relative_error(found, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(F.silu(y).sum(), x)[0] for y in (found, expected))) < 1e-5


def test_a_router_that_is_a_linear_layer_is_left_alone_unless_it_is_named():
    with torch.device("meta"):
        model = tiny.model(
            "gemma4_text", enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=16
        )
    router = "model.layers.1.router.proj"
    assert router not in resolve_targets(model, "all-linear") and router not in decoder_linears(model)
    assert resolve_targets(model, "1.router.proj") == [router]


@pytest.mark.parametrize("quantize", ["nf4", *(pytest.param(x, marks=pytest.mark.full) for x in ("none", "int8"))])
def test_the_planner_knows_their_bytes(model_folder, quantize):
    source = find_model(str(folder := model_folder(**MODELS["gpt_oss"])))
    state = load(folder, quantize=quantize).state_dict()
    stored = sum(x.nbytes for key, x in state.items() if ".experts." in key and not key.endswith("bias"))
    planned = Storage.of(source, torch.device("cpu"), torch.float32, quantize).expert_bytes(source.meta_model())
    assert sum(planned.values()) == pytest.approx(stored, rel=1e-3)


def test_the_plan_says_how_much_is_left_unadapted(model_folder, output_of):
    folder = model_folder(**MODELS["mixtral"])
    sizes = {name: x.numel() for name, x in oracle.base_model(folder).named_parameters()}
    share = sum(x for name, x in sizes.items() if ".mlp." in name or "lm_head" in name) / sum(sizes.values())
    said = " ".join(output_of("plan", "--model", folder, "--device", "cpu").split())
    assert f"experts.gate_up_proj, gate, lm_head, in all {share:.0%} of the model's weights; add 'experts'" in said


@pytest.mark.parametrize(
    ("card", "inner", "quantize", "way"),
    [
        ("rtx4090", 1408, "none", "a grouped matmul in Triton"),
        ("v100-32gb", 1408, "none", "torch's grouped matmul"),
        ("h100", 14_336, "nf4", "a matmul for each expert [a stack would decode to over 1.00 GiB]"),
        ("v100-32gb", 100, "none", "a matmul for each expert [their widths are not multiples of 16 bytes]"),
    ],
)
def test_the_plan_names_the_way_that_these_experts_take(tmp_path, output_of, card, inner, quantize, way):
    MixtralConfig(intermediate_size=inner, num_hidden_layers=1, dtype="bfloat16").save_pretrained(tmp_path)
    said = output_of("plan", "--model", tmp_path, "--as", card, "--quantize", quantize)
    _, found, after = " ".join(said.split()).partition(f"sorted by expert, with {way} ")
    assert found and not after.startswith("[")


def test_an_older_pefts_adapter_with_inputs_and_outputs_swapped_loads(model_folder, tmp_path):
    """Its A and B make the transpose of each expert's change. Here `gate_up_proj` is square, and cannot tell."""
    base, tensors = model_folder(**MODELS["mixtral"] | {"intermediate_size": 24}), {}
    theirs, experts = oracle.base_model(base), "model.layers.1.mlp.experts"
    for name, key in (("gate_up_proj", f"{experts}.base_layer"), ("down_proj", experts)):
        count, rows, columns = (stack := theirs.get_parameter(f"{experts}.{name}")).shape
        a, b = 0.2 * torch.randn(count, 2, rows), 0.2 * torch.randn(columns, 2, count)
        stack.data += 3 * torch.stack([(b[..., index] @ a[index]).T for index in range(count)])
        tensors[f"base_model.model.{key}.lora_A.weight"] = a.flatten(0, 1)
        tensors[f"base_model.model.{key}.lora_B.weight"] = b.flatten(1)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_parameters": mixtures.STACKS}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert relative_error(logits(anytune.load_adapter(load(base), tmp_path)), logits(theirs)) < 1e-5


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        (MODELS["mixtral"], {"targets": "q_proj,up_proj"}, "the target 'experts' adapts them"),
        (MODELS["mixtral"], {"targets": "experts", "method": "dora"}, "could not load DoRA on experts"),
        (MODELS["mixtral"], {"modules_to_save": "experts", "quantize": "nf4"}, "which is quantised"),
        ({}, {"targets": "experts"}, "Target 'experts' matches no"),
        (LLAMA4, {"targets": "experts"}, "do not have transformers' usual form"),
    ],
)
def test_what_cannot_be_adapted_is_refused_before_training(recipe, model_folder, config, keys, message):
    with pytest.raises(InputError, match=message):
        anytune.train(**recipe | keys | {"model": model_folder(**config)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_parameters": ["experts.down_proj"]}, "base_layer', which is no linear layer"),
        ({"target_parameters": "experts.down_proj"}, "not a list"),
        ({"alpha_pattern": {"(": 3}}, "damaged"),
    ],
)
def test_an_adapter_whose_config_does_not_match_is_refused(model_folder, tmp_path, change, message):
    adapter = mixtures.adapter("mixtral", model_folder(**MODELS["mixtral"]), tmp_path)
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change), encoding="utf-8")
    with pytest.raises(InputError, match=message):
        load(adapter)


def test_an_adapter_for_other_experts_is_refused(model_folder, tmp_path):
    adapter = mixtures.adapter("mixtral", model_folder(**MODELS["mixtral"]), tmp_path)
    with pytest.raises(InputError, match=r"expects '.*experts\.\w+' to be"):
        anytune.load_adapter(load(model_folder(**MODELS["mixtral"] | {"intermediate_size": 40})), adapter)


def test_peft_refuses_the_bytes_of_a_stack(model_folder):
    model = load(model_folder(**MODELS["mixtral"]), quantize="nf4")
    with pytest.raises(ValueError, match="1 dimensional"):
        get_peft_model(model, LoraConfig(target_modules=[], target_parameters=mixtures.STACKS))


def test_a_quantised_and_adapted_model_is_copied_cast_and_generates(model_folder, tmp_path):
    adapter = mixtures.adapter("mixtral", base := model_folder(**MODELS["mixtral"]), tmp_path)
    model, theirs = load(adapter, quantize="nf4"), mixtures.loaded_by_peft(base, adapter, nf4=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)).to(torch.float64).float()):
        assert torch.equal(logits(twin), logits(model))
    answers = [x.generate(input_ids=mixtures.IDS, max_new_tokens=4, do_sample=False) for x in (model, theirs)]
    assert torch.equal(*answers)

    # Another adapter takes the first one's place on the experts and the router too.
    anytune.load_adapter(model, other := oracle.save_adapter(base, tmp_path / "other", ["q_proj"]))
    assert relative_error(logits(model), logits(mixtures.loaded_by_peft(base, other, nf4=True))) < 1e-5
