"""Hybrids, mixtures of experts and Gemma 4 on flat batches, against transformers + PEFT running each row alone."""

import random

import pytest
import torch

from anytune.data.batching import Limits
from anytune.models import families
from anytune.models.fused import self_test
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.ops.layout import FlatBatch, Layout
from tests import oracle, tiny
from tests.families import NEWER, linear_targets
from tests.parity.compare import GRADIENT_TOLERANCE, LOSS_TOLERANCE, prepare
from tests.parity.test_same_gradients import SOME, assert_gradient_is_slope, check_trees, expected_of, pair
from tests.tiers import tiered
from tests.tiny import own_code_calls, random_tree, relative_error
from tests.toolkit.common import token_ids

pytestmark = pytest.mark.any_device

HYBRIDS = [name for name in NEWER if name.startswith(("qwen3_5", "qwen3_next", "qwen4", "lfm2"))]
# What the fused blocks stand in for in every one of these families.
MIXERS = ("self_attn", "linear_attn", ".conv", "attn.conv1d", "q_proj", "in_proj", "in_proj_z", "o_proj", "out_proj")
FUSED_CODE = (*MIXERS, "input_layernorm", "operator_norm", "q_norm", "mlp.down_proj", "feed_forward.w2", "lm_head")


def some(*names):
    return [name for name in names if name in NEWER]


def steady(name):
    """A config in which no single rounding decides a gradient, on our side or the oracle's.

    Every expert is chosen. A head of the delta rule that gives almost zero is not blown up by its norm.
    """
    changes = {key: 4 for key in ("num_experts_per_tok", "top_k_experts") if key in NEWER[name]}
    return NEWER[name] | changes | ({"rms_norm_eps": 1e-3} if "linear_key_head_dim" in NEWER[name] else {})


def newer_pair(recipe, model_folder, tmp_path, config, **keys):
    ours, theirs = pair(recipe, model_folder(**config), tmp_path, linear_targets(config), **keys)
    assert [ours.plan[x].value for x in ("layers", "head")] == ["fused"] * 2, ours.plan["layers"].reason
    return ours, theirs


def network_of(folder, device, dtype=torch.float32):
    return prepare_network(load_model(find_model(str(folder)), Storage(device, dtype)))


@pytest.mark.parametrize("name", tiered(NEWER, quick=["qwen3_5", "gemma4"], rest="slow"))
def test_loss_and_gradients_at_each_level_of_recomputation(recipe, model_folder, tmp_path, name, capsys):
    ours, theirs = newer_pair(recipe, model_folder, tmp_path, NEWER[name])
    shares = name not in HYBRIDS
    assert ours.plan["sharing"].value == ("on" if shares else "off")
    assert shares or "recurrent layers" in ours.plan["sharing"].reason
    with own_code_calls(ours.stepper.network.model, *FUSED_CODE) as own_calls:
        seen = check_trees(ours, theirs, [0], [(shares, *rest) for _, *rest in SOME[::2]])
    assert own_calls == [] and bool(seen["cached"]) == shares and "slower" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", tiered(some("qwen3_5", "qwen4_moe", "lfm2_moe", "gpt_oss", "gemma4"), quick=["qwen3_5"], slow=["lfm2_moe"])
)
def test_changing_one_row_never_changes_anothers_loss(model_folder, device, name):
    network, lengths = network_of(model_folder(**NEWER[name]), device), (70, 9, 33)
    assert network.packing == "flat"
    ids, layout = token_ids(sum(lengths)).to(device), Layout.of(lengths, device)
    changed = torch.cat([ids[:70], ids[:9], ids[79:]])

    def losses(ids):
        rows = torch.arange(len(ids), device=device).split(lengths)
        return [network.summed_loss(FlatBatch(ids, layout, row[:-1], ids[row[1:]])).item() for row in rows]

    before, after = losses(ids), losses(changed)
    # Experts get other tokens beside these, and a matmul's rounding depends on its size.
    assert after[::2] == pytest.approx(before[::2], rel=1e-6) and abs(after[1] - before[1]) > 0.01


@pytest.mark.parametrize(
    "name",
    tiered(some("qwen3_next", "qwen4", "lfm2", "gpt_oss", "gemma4", "gemma4 with experts"), slow=["qwen3_next"]),
)
def test_full_fine_tuning(recipe, model_folder, name):
    folder, rows = model_folder(**NEWER[name]), random_tree(random.Random(0))
    ours, theirs = (
        prepare(recipe, model=folder, method="full", max_length=256, max_grad_norm=0),
        oracle.base_model(folder),
    )
    assert ours.plan["layers"].value == "fused"
    (loss := oracle.mean_loss(theirs.eval(), rows)).backward()
    assert abs(ours.step(1, rows, lr=0.0).loss - loss.item()) <= LOSS_TOLERANCE
    for path, weight in oracle.trainable(theirs).items():
        grad = ours.gradients()[path]
        if ".indexer." in path:
            assert weight.grad is None and (grad is None or not grad.any())
        else:
            assert relative_error(grad, weight.grad) <= GRADIENT_TOLERANCE, path


@pytest.mark.parametrize("name", some("qwen4") or some("qwen4_exp"))
@pytest.mark.slow
def test_long_rows_take_the_models_own_sparse_attention(recipe, model_folder, tmp_path, name, capsys):
    ours, theirs = newer_pair(recipe, model_folder, tmp_path, NEWER[name] | {"indexer_budget": 8})
    assert "more than 8 tokens" in ours.plan["layers"].reason
    with own_code_calls(ours.stepper.network.model, "self_attn") as own_calls:
        check_trees(ours, theirs, [0], [(False, "cheap ops", Limits(999)), (False, "all layers", Limits(45))])
    assert own_calls and "sparse attention runs row by row" in capsys.readouterr().err


@pytest.mark.parametrize("level", ["some MLPs"])
@pytest.mark.slow
def test_a_routers_jitter_is_drawn_again_as_forward_drew_it(recipe, model_folder, tmp_path, level):
    config = NEWER["mixtral"] | {"router_jitter_noise": 0.2, "num_experts_per_tok": 4}
    assert_gradient_is_slope(newer_pair(recipe, model_folder, tmp_path, config)[0], level)


def as_one_row(layout):
    return torch.arange(layout.tokens, device=layout.positions.device)


FAULTS = {
    "a convolution across rows": ("lfm2", "nn.recurrent.offsets_of", as_one_row),
    "the order of heads": ("qwen3_next", "nn.recurrent.DeltaNet.ungrouped", lambda _, x: x),
    "the gate of attention": ("qwen3_5", "nn.attention._SigmoidGated.apply", lambda x, _: x),
    "sinks": ("gpt_oss", "nn.attention.enter_scaled", lambda x, _: x - 9),
    "the per-layer input": ("gemma4", "models.fused.layer._with_layer_input", lambda _, __, x, *___: x),
    "shared keys": (
        "gemma4",
        "nn.attention.SharedKeys.instead_of",
        lambda shared, k, v, _: (shared.pair or (k, v))[::-1],
    ),
}


@pytest.mark.parametrize("fault", tiered(FAULTS, quick=["a convolution across rows"], slow=["shared keys"]))
def test_the_self_test_notices_a_wrong_option(model_folder, monkeypatch, fault):
    name, target, wrong = FAULTS[fault]
    monkeypatch.setattr(f"anytune.{target}", wrong)
    network = network_of(model_folder(**NEWER[name]), torch.device("cpu"))
    assert network.packing == "padded" and "its results differ" in network.layers_reason


@pytest.mark.parametrize("name", tiered(["gpt_oss", "gemma4 with experts"], slow=["gpt_oss"]))
def test_the_self_test_outlasts_a_token_that_rounding_sends_to_another_expert(model_folder, device, monkeypatch, name):
    tiny.skip_unless_supported(device, torch.bfloat16)
    decoder = load_model(find_model(str(model_folder(**NEWER[name]))), Storage(device, torch.bfloat16)).get_decoder()
    # As if ours and theirs had routed differently, and attention were sharp too: only fp32 can then judge.
    monkeypatch.setattr(self_test, "agree", lambda *_: False)
    tests = [self_test._LayerTest(decoder, families.known_family(decoder), index) for index in (0, 1)]
    modules = list(decoder.modules())
    assert all(test.passes() for test in tests) and list(decoder.modules()) == modules
    monkeypatch.setattr("anytune.models.fused.layer.mixer_block", lambda _, __, x, *___: x)
    assert not any(test.passes() for test in tests)


@pytest.mark.parametrize("name", some("qwen3_5"))
@pytest.mark.full
def test_nf4(recipe, model_folder, tmp_path, name):
    ours, theirs = newer_pair(recipe, model_folder, tmp_path, NEWER[name], quantize="nf4")
    assert ours.plan["weights"].value.startswith("nf4,")
    check_trees(ours, theirs, [0], [(name not in HYBRIDS, *rest) for _, *rest in SOME[1::4]])


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("name", some("gpt_oss", "qwen3_5", "lfm2_moe", "gemma4"))
@pytest.mark.full
def test_16_bit_error_is_at_most_one_and_a_half_times_pefts(recipe, model_folder, tmp_path, name, precision, dtype):
    tiny.skip_unless_supported(torch.device(recipe["device"]), dtype)
    config = steady(name)
    ours, exact = newer_pair(recipe, model_folder, tmp_path, config | {"dtype": dtype}, precision=precision)
    rows = ours.job.splits.training
    narrow = oracle.adapted_model(ours.job.recipe.model, tmp_path / "start", dtype)
    (oracle.mean_loss(narrow, rows) * 1024).backward()
    ours.step(1, rows, lr=0.0)
    _, expected = expected_of(exact, rows)
    by_peft = {name: parameter.grad / 1024 for name, parameter in oracle.trainable(narrow).items()}
    joined = [torch.cat([x[name].flatten().cpu() for name in expected]) for x in (ours.gradients(), by_peft, expected)]
    ratio = relative_error(joined[0], joined[2]) / relative_error(joined[1], joined[2])
    print(f"our error over PEFT's: {ratio:.2f}")
    assert ratio <= 1.5 and ours.stepper.network.dtype == dtype


@pytest.mark.slow
def test_with_no_kernels(recipe, model_folder, tmp_path, use_kernels):
    use_kernels("none")
    ours, theirs = newer_pair(recipe, model_folder, tmp_path, NEWER["qwen3_5"])
    assert "chunked PyTorch" in ours.plan["layers"].reason
    check_trees(ours, theirs, [0], [(False, "cheap ops", Limits(999))])


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
@pytest.mark.full
def test_full_fine_tuning_of_a_16_bit_checkpoint_in_bf16(recipe, model_folder, name):
    tiny.skip_unless_supported(torch.device(recipe["device"]), torch.bfloat16)
    folder, rows = model_folder(dtype=torch.bfloat16, **steady(name)), random_tree(random.Random(0))
    ours = prepare(recipe, model=folder, method="full", precision="bf16", max_length=256, max_grad_norm=0)
    assert ours.plan["layers"].value == "fused", ours.plan["layers"].reason
    ours.step(1, rows, lr=0.0)
    narrow, exact = (expected_of(oracle.base_model(folder, x).eval(), rows)[1] for x in (torch.bfloat16, torch.float32))
    joined = [torch.cat([x[path].flatten().cpu() for path in exact]) for x in (ours.gradients(), narrow, exact)]
    ratio = relative_error(joined[0], joined[2]) / relative_error(joined[1], joined[2])
    print(f"our error over transformers': {ratio:.2f}")
    assert ratio <= 1.5
