"""Each method against transformers + PEFT, with adapters going both ways."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

import anytune
from tests import methods, oracle, tiny
from tests.parity.compare import SIXTEEN_BITS, assert_learns_alike, prepare
from tests.tiers import tiered
from tests.tiny import own_code_calls, relative_error

pytestmark = pytest.mark.any_device

IDS = torch.tensor([[1, 5, 80, 2, 270, 2, 1, 40]])


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(model.device)).logits.cpu()


def assert_on_its_path(ours, theirs, is_fused):
    with own_code_calls(ours.stepper.network.model, "self_attn", "mlp", "layernorm") as own_calls:
        assert_learns_alike(ours, theirs)
    # A mixture's block is always called, to route.
    has_experts = "experts" in ours.plan
    assert all(has_experts and name.endswith("mlp") for name in own_calls) == is_fused
    assert [ours.plan[topic].value for topic in ("layers", "head")] == [
        "fused" if is_fused else "the model's own",
        "fused",
    ]


@pytest.mark.parametrize(
    "name", tiered(methods.CASES | methods.FOREIGN, quick=["dora", "whole tables that were tied"], rest="slow")
)
def test_pefts_adapter_learns_here_as_there(recipe, model_folder, tmp_path, name):
    case = (methods.CASES | methods.FOREIGN)[name]
    base = model_folder(**case.base)
    adapter = case.adapter(base, tmp_path / "adapter")
    ours = prepare(recipe, model=base, init_adapter=adapter, quantize=case.quantize, max_length=256)
    assert_on_its_path(ours, case.oracle(base, adapter), is_fused=case.base is not methods.GPT2)


@pytest.mark.parametrize("name", tiered(methods.CASES, slow=["dora on nf4", "whole tables"]))
def test_a_run_starts_at_its_base_and_peft_loads_its_result(recipe, model_folder, tmp_path, name):
    case, base = methods.CASES[name], model_folder(**methods.CASES[name].base)
    keys = recipe | case.keys | {"model": base, "quantize": case.quantize}
    start = prepare(keys).stepper.network.model
    untrained = logits(oracle.base_model(base, nf4=case.quantize == "nf4"))
    assert relative_error(logits(start), untrained) < 1e-5

    run = anytune.train(**keys, max_steps=2).path
    theirs, (ours, _) = case.oracle(base, run), anytune.load(run, precision="fp32", device=recipe["device"])
    assert relative_error(logits(ours), logits(theirs)) < 1e-5 < relative_error(logits(theirs), untrained) / 100
    made_by_peft = oracle.trainable(case.oracle(base, case.adapter(base, tmp_path / "adapter")))
    loaded, own = oracle.trainable(theirs), oracle.trainable(ours)
    assert own.keys() == loaded.keys() == made_by_peft.keys() == oracle.trainable(start).keys()
    assert all(torch.equal(value.cpu(), loaded[name]) for name, value in own.items())


@pytest.mark.parametrize(
    ("base", "is_fused"),
    [
        pytest.param(methods.BIASES, True, id="llama"),
        pytest.param({"family": "gemma3_text", "dtype": torch.bfloat16}, True, id="gemma3", marks=pytest.mark.full),
        pytest.param(methods.GPT2, False, id="gpt2", marks=pytest.mark.slow),
        pytest.param({"family": "mixtral", "num_local_experts": 3}, True, id="mixtral", marks=pytest.mark.slow),
    ],
)
def test_full_fine_tuning_learns_as_transformers_does(recipe, model_folder, base, is_fused):
    folder = model_folder(**base)
    theirs = oracle.base_model(folder).eval()
    assert_on_its_path(prepare(recipe, model=folder, method="full", max_length=256), theirs, is_fused)


@pytest.mark.parametrize(
    ("family", "precision"),
    tiered(itertools.product(["qwen3", "gpt2", "phi"], SIXTEEN_BITS), slow=[("qwen3", "bf16"), ("gpt2", "fp16")]),
)
def test_masters_are_the_checkpoints_own_values_in_fp32_whatever_computes(
    recipe, model_folder, device, family, precision
):
    tiny.skip_unless_supported(device, SIXTEEN_BITS[precision])
    folder = model_folder(**methods.GPT2) if family == "gpt2" else model_folder(family)
    ours, theirs = (
        prepare(recipe, model=folder, method="full", precision=precision, max_grad_norm=0),
        oracle.base_model(folder),
    )
    expected = oracle.trainable(theirs.eval())
    assert all(torch.equal(x.cpu(), expected[name]) for name, x in ours.stepper.parameters.items())
    assert ours.step(1, ours.steps[0], 1e-7).loss is not None
    oracle.mean_loss(theirs, ours.steps[0]).backward()
    grads = [
        torch.cat([of[name].flatten().cpu() for name in expected])
        for of in (ours.gradients(), {k: x.grad for k, x in expected.items()})
    ]
    assert relative_error(*grads) < {"bf16": 8e-2, "fp16": 1e-2}[precision]
    # An update that 16 bits could not hold is kept.
    assert all(not torch.equal(x.cpu(), expected[name]) for name, x in ours.stepper.parameters.items() if x.ndim == 2)


# Each key's RoPE parameters in transformers, and its context.
SCALINGS = {
    "linear:3": ({"rope_type": "linear", "factor": 3.0}, 96),
    "dynamic:3": ({"rope_type": "dynamic", "factor": 3.0}, 32),
    "yarn:4": ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
}


@pytest.mark.parametrize("scaling", tiered(SCALINGS, slow=["yarn:4"]))
def test_rope_scaling_is_transformers_own(recipe, model_folder, tmp_path, scaling):
    expected, context = SCALINGS[scaling]
    short = model_folder(max_position_embeddings=32)
    twin = model_folder(max_position_embeddings=context, rope_parameters={"rope_theta": 10000.0, **expected})
    adapter = oracle.save_adapter(short, tmp_path / "adapter")
    ours = prepare(recipe, model=short, init_adapter=adapter, rope_scaling=scaling, max_length=96)
    assert_on_its_path(ours, oracle.adapted_model(twin, adapter), is_fused=True)


def test_loftq_takes_as_much_of_the_error_as_an_exact_svd(recipe, model_folder):
    for base in (model_folder(), model_folder(**methods.GPT2)):
        model = prepare(recipe, model=base, quantize="nf4", init="loftq", alpha=24).stepper.network.model
        exact, rounded = AutoModelForCausalLM.from_pretrained(base), oracle.base_model(base, nf4=True)
        adapted = {name: x for name, x in model.named_modules() if getattr(x, "is_adapted", False)}
        for name, layer in adapted.items():
            error = (exact.get_submodule(name).weight - rounded.get_submodule(name).weight).detach()
            error = error.T if "transformer" in name else error
            taken = (
                error.square().sum() - (error - 6 * (layer.lora_B.weight @ layer.lora_A.weight).cpu()).square().sum()
            )
            assert taken > 0.99 * torch.linalg.svdvals(error)[:4].square().sum()
        assert relative_error(logits(model), logits(exact)) < relative_error(logits(rounded), logits(exact))
