"""Sharing, recomputation and micro-batches change no gradient. The oracle is PEFT, running each row alone."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from anytune.data.batching import Limits, StepUnits, every_micro_batch
from anytune.data.examples import Units
from anytune.nn import blocks
from anytune.nn.recompute import Recompute
from anytune.ops.attend import choice
from tests import oracle, stand_ins
from tests.parity.compare import GRADIENT_TOLERANCE, LOSS_TOLERANCE, prepare
from tests.tiers import tiered
from tests.tiny import own_code_calls, random_tree, relative_error

pytestmark = pytest.mark.any_device

LEVELS = {
    "nothing": Recompute(cheap_ops=False),
    "cheap ops": Recompute(),
    "some MLPs": Recompute(mlps=1),
    "some layers": Recompute(mlps=2, layers=1, attention=1),
    "all layers": Recompute(mlps=2, layers=2),
    "tiles": Recompute(mlps=2, layers=2, tile=7, attention=2),
    "offload": Recompute(mlps=2, layers=2, tile=16, offload=True),
}
LIMITS = [
    Limits(1, max_cached_prefix=999),
    Limits(20, max_cached_prefix=9),
    Limits(45, max_cached_prefix=999, pass_cost=8),
    Limits(45),
    Limits(999),
]
WINDOW = {"family": "mistral", "sliding_window": 7}


def pair(recipe, folder, tmp_path, targets="all-linear", **keys):
    adapter = oracle.save_adapter(folder, tmp_path / "start", targets)
    ours = prepare(recipe, model=folder, init_adapter=adapter, max_grad_norm=0, max_length=256, **keys)
    return ours, oracle.adapted_model(folder, adapter, nf4="quantize" in keys)


def expected_of(theirs, rows):
    loss, parameters = oracle.mean_loss(theirs, rows), oracle.trainable(theirs)
    return loss.item(), dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def worst_error(ours, rows, expected, loss_tolerance=LOSS_TOLERANCE):
    loss, grads = expected
    assert abs(ours.step(1, rows, lr=0.0).loss - loss) <= loss_tolerance
    return max(relative_error(grad, grads[name]) for name, grad in ours.gradients().items())


def check_trees(ours, theirs, seeds, settings, turns=1):
    """Returns how often each hard case came up. So many trees take `turns` to get through the settings."""
    workspace, seen, worst = ours.stepper.workspace, Counter(), 0
    for seed in seeds:
        rows = random_tree(random.Random(seed))
        expected = expected_of(theirs, rows)
        for shares, level, limits in settings[seed % turns :: turns]:
            workspace.packing = replace(workspace.packing, shares=shares)
            ours.replan(limits=limits, recompute=LEVELS[level])
            error = worst_error(ours, rows, expected)
            assert error <= GRADIENT_TOLERANCE, (seed, shares, level, limits)
            worst = max(worst, error)
            for batch in every_micro_batch(StepUnits(Units(rows), workspace.packing).micro_batches(limits)):
                seen["cached"] += bool(batch.continuations)
                seen["cached in turn"] += bool(batch.continuations and batch.starts[0])
                seen["shared inside"] += max(batch.starts) > batch.starts[0] and not batch.continuations
            seen["shared labels"] += any(x.tensors.label_counts is not None for x in ours.batches(rows))
    print(f"worst gradient error {worst:.1e}; {dict(seen)}")
    return seen


@pytest.mark.parametrize(
    "config",
    [pytest.param({}, marks=pytest.mark.full), pytest.param(WINDOW, marks=pytest.mark.slow)],
    ids=["llama", "sliding window"],
)
def test_every_setting_on_random_trees(recipe, model_folder, tmp_path, monkeypatch, config):
    monkeypatch.setattr("anytune.hardware.memory.PIECE_BYTES", 1000)
    ours, theirs = pair(recipe, model_folder(**config), tmp_path)
    with own_code_calls(ours.stepper.network.model, "self_attn", "mlp", "layernorm", "lm_head") as own_calls:
        seen = check_trees(ours, theirs, range(8), list(itertools.product([True, False], LEVELS, LIMITS)), turns=4)
    assert own_calls == [] and len(+seen) == 4


SOME = [(True, level, limits) for level, limits in zip(LEVELS, itertools.cycle(LIMITS))]
VARIANTS = {
    "nf4": ({"attention_bias": True, "mlp_bias": True}, {"quantize": "nf4"}),
    "bf16 checkpoint": ({"dtype": torch.bfloat16}, {}),
    "fp16 checkpoint": ({"dtype": torch.float16}, {}),
    "its own MLP": ({"hidden_act": "gelu"}, {}),
    "keys that need no gradient": ({}, {"targets": ["down_proj"]}),
    "values alone": ({}, {"targets": ["v_proj"]}),
    "the head alone": ({}, {"targets": ["lm_head"]}),
}


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("name", tiered(VARIANTS, slow=["keys that need no gradient", "the head alone"]))
def test_other_models_and_adapters(recipe, model_folder, tmp_path, name):
    config, keys = VARIANTS[name]
    assert check_trees(*pair(recipe, model_folder(**config), tmp_path, **keys), range(10, 16), SOME, turns=2)["cached"]


@pytest.mark.parametrize(
    ("family", "backend"),
    tiered(itertools.product(["llama", "mistral"], ["SDPA", "tiled"]), slow=[("mistral", "tiled")]),
)
def test_back_ends_that_gather_keys(recipe, model_folder, tmp_path, use_kernels, monkeypatch, family, backend):
    config = WINDOW if family == "mistral" else {}
    use_kernels("none")
    if backend == "tiled":
        monkeypatch.setitem(choice._BACKENDS, "SDPA", (None, lambda device, need: "it is left out"))
    ours, theirs = pair(recipe, model_folder(**config), tmp_path, quantize="nf4")
    assert ours.plan["attention"].value == backend and check_trees(ours, theirs, range(20, 25), SOME, turns=2)["cached"]


@pytest.mark.slow
def test_varlen_attn_in_fp16(recipe, model_folder, tmp_path, use_kernels, monkeypatch):
    use_kernels("none")
    handed = stand_ins.flash_kernel(monkeypatch)
    monkeypatch.setitem(choice._BACKENDS, "C", (choice.varlen_attention, lambda device, need: ""))
    ours, theirs = pair(recipe, model_folder(dtype=torch.float16, **WINDOW), tmp_path, precision="fp16")
    rows = random_tree(random.Random(0))
    handed.clear()
    for _, level, limits in SOME:
        ours.replan(limits=limits, recompute=LEVELS[level])
        assert worst_error(ours, rows, expected_of(theirs, rows), loss_tolerance=5e-3) < 2e-2
    assert set(handed) == {torch.float16}


@pytest.mark.parametrize("level", tiered(LEVELS, quick=["tiles"], slow=["nothing", "some layers"]))
def test_with_dropout_the_gradient_is_the_slope_of_the_loss_that_forward_drew(recipe, tmp_path, level):
    """A recomputation that drew other masks would give the gradient of another function."""
    assert_gradient_is_slope(pair(recipe, recipe["model"], tmp_path, dropout=0.4)[0], level)


def assert_gradient_is_slope(ours, level):
    ours.replan(limits=LIMITS[0], recompute=LEVELS[level])
    rows, parameters = random_tree(random.Random(0)), list(ours.stepper.parameters.values())
    norm = ours.step(1, rows, lr=0.0).grad_norm
    direction, losses = [parameter.grad / norm for parameter in parameters], []
    for distance in (2e-3, -4e-3):
        with torch.no_grad():
            torch._foreach_add_(parameters, direction, alpha=distance)
        losses.append(ours.step(1, rows, lr=0.0).loss)
    assert (losses[0] - losses[1]) / 4e-3 == pytest.approx(norm, rel=2e-3)


@pytest.mark.parametrize(
    ("level", "attentions", "first_projections"),
    [("nothing", 2, 2), ("some MLPs", 2, 3), ("some layers", 3, 4), ("all layers", 4, 4)],
)
def test_a_level_recomputes_what_it_names_and_no_more(recipe, level, attentions, first_projections):
    ours = prepare(recipe)
    ours.replan(recompute=LEVELS[level])
    with (
        mock.patch.object(blocks, "attend", wraps=blocks.attend) as attend,
        mock.patch.object(blocks._Mlp, "activate", autospec=True, side_effect=blocks._Mlp.activate) as activate,
    ):
        ours.step(1, ours.steps[0][:1], 1e-3)
    assert (attend.call_count, activate.call_count) == (attentions, first_projections)


def test_rows_share_nothing_where_rope_depends_on_their_length(recipe, model_folder, tmp_path):
    rope = {"rope_theta": 500.0, "rope_type": "dynamic", "factor": 3.0}
    ours, theirs = pair(recipe, model_folder(max_position_embeddings=16, rope_parameters=rope), tmp_path)
    assert (ours.plan["sharing"].value, ours.plan["sharing"].reason) == ("off", "its RoPE depends on a row's length")
    for seed in range(4):
        rows = random_tree(random.Random(seed))
        assert worst_error(ours, rows, expected_of(theirs, rows)) <= GRADIENT_TOLERANCE
