"""The search for the size of a micro-batch and the level of recomputation."""

import json
import re
from dataclasses import replace

import pytest

import anytune
from anytune.data.batching import every_micro_batch
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import named_device
from anytune.planner import fitting
from anytune.recipe.files import make_recipe
from anytune.training.start import find_start
from tests import tiny
from tests.parity.compare import prepare
from tests.tiers import tiered


def rows_of(length, prefix=0, count=16):
    rows = [[1] * prefix + [2 + index] * length for index in range(count)]
    return [Example("", row, row) for row in rows]


def planner_for(folder, profile, rows, held_out=(), **keys):
    start, device = find_start(make_recipe(None, {"model": folder, **keys})), named_device(profile)
    splits = Splits(rows, list(held_out))
    return fitting.planner_for(start.recipe, start.source, device, choose_precision(device), start.lora, splits)


@pytest.mark.full
def test_less_memory_climbs_every_level_in_turn_and_each_plan_stays_under_its_limit(configs):
    planner, levels = planner_for(configs["llama3-8b"], "b200", rows_of(16_384, count=2), quantize="nf4"), []
    for limit in range(170 << 30, 0, -(1 << 28)):
        sizing = replace(planner.sizing, free_memory=replace(planner.free_memory, limit_bytes=limit))
        if not (plan := replace(planner, sizing=sizing).plan()).fits:
            break
        assert plan.peak_bytes < limit
        levels.append(re.sub(r"\d+ of 32", "some", plan.recompute.describe(32)))
    in_tiles = "MLPs in tiles of 4,096 tokens"
    wanted = ["nothing", "norms and activations", f"some {in_tiles}", f"some layers but for attention, all {in_tiles}"]
    wanted += [f"all layers but for attention in 9, all {in_tiles}"]
    assert [level for level in dict.fromkeys(levels) if level in wanted] == wanted
    assert levels[-1].startswith("all layers") and levels[-1].endswith("offloaded to the host")


@pytest.mark.parametrize(
    ("shape", "profile", "slack"), [("smollm2-135m", "cpu-avx2", 1.1), ("llama3-8b", "mi355x", 1.05)]
)
def test_with_memory_to_spare_it_takes_the_smallest_micro_batch_near_full_speed(configs, shape, profile, slack):
    planner = planner_for(configs[shape], profile, rows_of(400, count=64), batch_size=64)
    plan, times = planner.plan(), {x: planner._time_in_tokens(x) for x in planner._candidates()}
    near = [limits.max_tokens for limits, time in times.items() if time <= slack * min(times.values())]
    assert plan.limits.max_tokens == min(near) < max(near) and not plan.recompute.mlps


def test_a_cpu_gives_up_no_speed_to_cache_a_prefix_that_saves_little_memory(configs):
    planner = planner_for(configs["smollm2-135m"], "cpu-avx2", rows_of(25, prefix=570))
    assert len(planner.micro_batches(planner.plan().limits)) == 1


def test_a_cpu_recomputes_a_little_where_long_rows_make_that_save_much_memory(configs):
    def plan(rows, **keys):
        return planner_for(configs["smollm2-135m"], "cpu-avx2", rows, batch_size=1, **keys).plan()

    leaner, limited = plan(rows_of(4096)), plan(rows_of(4096), memory_limit="8GB")
    assert leaner.recompute.mlps == 30 > leaner.recompute.layers and not limited.recompute.mlps
    assert 0.5 < leaner.peak_bytes / limited.peak_bytes < 0.7
    # Short rows save less by it, and each pays more.
    assert not plan(rows_of(512)).recompute.mlps
    mixed = plan(rows_of(200, count=99) + rows_of(4096, count=1), shuffle=False)
    assert mixed.recompute.mlps < leaner.recompute.mlps


def test_recomputed_layers_keep_attention_as_far_as_memory_allows(configs):
    planner = planner_for(configs["llama3-8b"], "h100", rows_of(16_384, count=1), recompute="all")
    roomy = planner.plan()
    limit = planner.free_memory.limit_for(roomy.peak_bytes - 10 * 16_384 * 4096 * 2)
    tight = replace(
        planner, sizing=replace(planner.sizing, free_memory=replace(planner.free_memory, limit_bytes=limit))
    )
    assert roomy.recompute.attention == 32 and 20 <= tight.plan().recompute.attention <= 22


def test_it_would_rather_recompute_than_give_up_a_long_shared_prefix(configs):
    planner = planner_for(configs["llama3-8b"], "rtx4090", rows_of(1500, prefix=12_000), quantize="nf4")
    plan = planner.plan()
    computed = sum(batch.tokens for batch in every_micro_batch(planner.workload.samples[0].micro_batches(plan.limits)))
    assert plan.fits and computed == 12_000 + 16 * 1499 and plan.recompute.mlps


def test_it_plans_for_the_longest_row_held_out_or_not(configs):
    short, late, held_out = (
        planner_for(configs["smollm2-135m"], "cpu-avx2", rows_of(50, count=999) + extra, held, shuffle=False).plan()
        for extra, held in (([], []), (rows_of(6000, count=1), []), ([], rows_of(6000, count=1)))
    )
    assert late.activation_bytes == held_out.activation_bytes > 3 * short.activation_bytes


@pytest.mark.parametrize("profile", tiered(["h100", "t4", "cpu-avx2", "apple-m2"], quick=[0], slow=[2]))
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_ten_times_the_length_takes_at_most_ten_times_the_activations(configs, profile, recompute):
    planner = planner_for(configs["qwen3-0.6b"], profile, rows_of(10), recompute=recompute)
    short, long = (planner.smallest(length).activation_bytes for length in (3000, 30_000))
    assert short < long <= 10 * short


@pytest.mark.full
def test_a_large_step_still_shares_when_memory_is_tight(configs):
    planner = planner_for(configs["llama3-8b"], "rx6600", rows_of(25, 570, 128), quantize="nf4", rank=2, batch_size=128)
    assert sum(batch.tokens for batch in planner.micro_batches(planner.plan().limits)) < 0.2 * 128 * 595


@pytest.mark.parametrize("family", tiered(["llama", "helium"], slow=[0]))
def test_the_memory_keys_change_nothing_that_is_learned(recipe, model_folder, family):
    keys = recipe | {"model": model_folder(family), "system": " ".join(tiny.WORDS), "overwrite": True}
    plans, losses = [], []
    for change in ({}, {"recompute": "all"}, {"recompute": "none"}, {"share_prefix": False}, {"memory_limit": "99GB"}):
        run = anytune.train(**keys | change, eval_split=0.2)
        plans.append(json.loads((run.path / "run.json").read_bytes())["plan"])
        losses.append((run.loss, run.eval_loss))
    assert all(pair == pytest.approx(losses[0], abs=1e-5) for pair in losses)
    assert "all layers" in plans[1]["memory"]["value"] and "nothing" in plans[2]["memory"]["value"]
    assert [plans[index]["sharing"]["value"] for index in (0, 3)] == ["on" if family == "llama" else "off", "off"]


@pytest.mark.parametrize("family", tiered(["gpt2", "vaultgemma", "helium", "olmoe"], slow=[2]))
def test_the_estimate_for_a_models_own_layers_covers_what_they_keep(recipe, model_folder, family):
    ours = prepare(
        recipe, model=model_folder(family, num_hidden_layers=8), data=[{"text": "the ship " * 120}], dropout=0.1
    )
    planner, network = ours.stepper.workspace.planner, ours.stepper.network
    kept = network.kept_bytes(planner.workload.longest_row)
    assert kept < planner.plan().activation_bytes < 2 * kept
