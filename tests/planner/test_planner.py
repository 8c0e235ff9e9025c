"""The choice of budget and recomputation, what is refused, and what follows a lack of memory."""

import json
import random
import re
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch

import anytune
from anytune.data.batching import Limits, every_micro_batch
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.hardware import memory
from anytune.hardware.precision import choose_precision
from anytune.hardware.selection import named_device
from anytune.models.network import Network
from anytune.planner import fitting, workspace
from anytune.recipe.files import make_recipe
from anytune.runs.saved_recipe import read_run_recipe
from anytune.training.start import find_start
from benchmarks.shapes import SHAPES
from tests import tiny
from tests.parity.compare import prepare


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """Folders that hold a config and nothing else."""
    folders = {}
    for name, shape in SHAPES.items():
        config = shape.config(131_072, dtype="bfloat16")
        config.save_pretrained(folders.setdefault(name, tmp_path_factory.mktemp("config")))
    return folders


def rows_of(length, prefix=0, count=16):
    rows = [[1] * prefix + [2 + index] * length for index in range(count)]
    return [Example("", row, row) for row in rows]


def planner_for(folder, profile, rows, held_out=(), **keys):
    start, device = find_start(make_recipe(None, {"model": folder, **keys})), named_device(profile)
    splits = Splits(rows, list(held_out))
    return fitting.planner_for(start.recipe, start.source, device, choose_precision(device), start.lora, splits)


@pytest.mark.slow
def test_less_memory_climbs_every_level_in_turn_and_each_plan_stays_under_its_limit(configs):
    planner, levels = planner_for(configs["llama3-8b"], "b200", rows_of(16_384, count=2), quantize="nf4"), []
    for limit in range(170 << 30, 0, -(1 << 28)):
        if not (plan := replace(planner, free_memory=replace(planner.free_memory, limit_bytes=limit)).plan()).fits:
            break
        assert plan.peak_bytes < limit
        levels.append(re.sub(r"\d+ of 32", "some", plan.recompute.describe(32)))
    in_tiles = "MLPs in tiles of 4,096 tokens"
    wanted = ["nothing", "norms and activations", f"some {in_tiles}", f"some layers, all {in_tiles}"]
    assert [level for level in dict.fromkeys(levels) if level in wanted] == wanted
    assert levels[-1].startswith("all layers") and levels[-1].endswith("offloaded to the host")


@pytest.mark.parametrize(
    ("shape", "profile", "slack"), [("smollm2-135m", "cpu-avx2", 1.1), ("llama3-8b", "mi355x", 1.05)]
)
def test_with_memory_to_spare_it_takes_the_smallest_budget_near_full_speed(configs, shape, profile, slack):
    planner = planner_for(configs[shape], profile, rows_of(300, count=64), batch_size=64)
    plan, times = planner.plan(), dict(planner._budgets())
    near = [limits.tokens for limits, time in times.items() if time <= slack * min(times.values())]
    assert plan.limits.tokens == min(near) < max(near) and not plan.recompute.mlps


def test_a_cpu_gives_up_no_speed_to_hold_a_prefix_that_saves_little_memory(configs):
    planner = planner_for(configs["smollm2-135m"], "cpu-avx2", rows_of(25, prefix=570))
    assert len(planner._groups(planner.plan().limits)) == 1


def test_it_would_rather_recompute_than_give_up_a_long_shared_prefix(configs):
    planner = planner_for(configs["llama3-8b"], "rtx4090", rows_of(1500, prefix=12_000), quantize="nf4")
    plan = planner.plan()
    computed = sum(group.tokens for group in every_micro_batch(planner.workload.samples[0].groups(plan.limits)))
    assert plan.fits and computed == 12_000 + 16 * 1499 and plan.recompute.mlps


def test_it_plans_for_the_longest_row_held_out_or_not(configs):
    short, late, held_out = (
        planner_for(configs["smollm2-135m"], "cpu-avx2", rows_of(50, count=999) + extra, held, shuffle=False).plan()
        for extra, held in (([], []), (rows_of(6000, count=1), []), ([], rows_of(6000, count=1)))
    )
    assert late.activation_bytes == held_out.activation_bytes > 3 * short.activation_bytes


@pytest.mark.parametrize("profile", ["h100", "t4", "cpu-avx2", "apple-m2"])
@pytest.mark.parametrize("recompute", ["none", "all"])
def test_ten_times_the_length_takes_at_most_ten_times_the_activations(configs, profile, recompute):
    planner = planner_for(configs["qwen3-0.6b"], profile, rows_of(10), recompute=recompute)
    short, long = (planner.smallest(length).activation_bytes for length in (3000, 30_000))
    assert short < long <= 10 * short


def test_plan_needs_only_a_config_and_finds_the_longest_row_that_fits(configs, command):
    def plan(**keys):
        return json.loads(command("plan", "--json", "--as", "rtx4090", model=configs["llama3-8b"], **keys).out)

    usual = plan(quantize="nf4")
    assert (usual["device"], usual["precision"], usual["attention"]) == ("cuda", "bf16", "varlen_attn")
    assert usual["fits"] and 6 << 30 < usual["peak_bytes"] < usual["limit_bytes"] == 24 << 30
    assert usual["longest_row"] > 100_000
    assert [plan(quantize="nf4", max_length=usual["longest_row"] + more)["fits"] for more in (0, 1)] == [True, False]


def test_plan_says_what_train_does_and_writes_nothing(recipe, command):
    planned = command("plan", **recipe, recompute="all")
    assert planned.code == 0 and not recipe["out"].exists() and "a prediction" in planned.out
    trained = command("train", **recipe, recompute="all")
    for topic in ("precision", "attention", "adapter", "data", "steps", "sharing"):
        assert re.search(rf"  {topic} .*\n", planned.out)[0] in trained.err
    assert "recomputing all layers" in re.search(r"  memory .*?\[", planned.out)[0] in trained.err


def test_what_cannot_fit_is_refused_before_loading_and_each_way_out_works(configs, command, tmp_path, monkeypatch):
    """The folder has no weights, so loading would fail in another way."""
    folder = configs["qwen3-0.6b"]
    tiny.tokenizer().save_pretrained(folder)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 40)
    # The margin grows with what this process holds, and that depends on the tests before.
    usage = psutil.Process().memory_info()._replace(rss=600 << 20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage)
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": "the ship " * 4000}])
    keys = {"model": folder, "data": data, "out": tmp_path / "run", "max_length": 9000, "device": "cpu"}
    keys["precision"] = "fp32"
    needed = json.loads(command("plan", "--json", **keys, recompute="all").out)["peak_bytes"]
    keys["memory_limit"] = needed - (300 << 20)
    refused = command("train", **keys)
    ways = re.findall(r"--([\w-]+) (\w+)", refused.err.partition("It would fit with")[2])
    assert refused.code == 2 and not keys["out"].exists()
    assert [flag for flag, _ in ways] == ["quantize", "max-length", "memory-limit"]
    assert not json.loads(command("plan", "--json", **keys).out)["fits"]
    for flag, value in ways:
        assert json.loads(command("plan", "--json", **keys | {flag.replace("-", "_"): value}).out)["fits"], flag


def test_recompute_none_is_kept_to_and_named_as_the_cause(configs, command):
    keys = {"model": configs["llama3-8b"], "quantize": "nf4", "max_length": 20_000}
    assert re.search("fits +no .*--recompute auto", command("plan", "--as", "rtx4090", **keys, recompute="none").out)


def test_no_way_out_is_named_that_would_fail(configs, command, tmp_path):
    def advice(profile, **keys):
        outcome = command("plan", "--json", "--as", profile, model=configs["llama3-8b"], **keys)
        return json.loads(outcome.out)["reasons"]["fits"].partition("It would fit with ")[2]

    assert advice("t4", memory_limit="12GB", max_length=512) == "--quantize nf4."
    assert advice("rtx4090", quantize="nf4", rank=1024) == "--rank 16."
    tiny.tokenizer().save_pretrained(configs["llama3-8b"])
    late, early = ({"prompt": "the ship " * count, "completion": "north"} for count in (1500, 3))
    keys = {"quantize": "nf4", "recompute": "none", "max_length": 9000, "memory_limit": "12GB"}
    assert "--max-length" not in advice("h100", data=tiny.write_jsonl(tmp_path / "late.jsonl", [late]), **keys)
    assert "leaves 1 row without" in advice(
        "h100", data=tiny.write_jsonl(tmp_path / "two.jsonl", [late, early]), **keys
    )


def test_a_large_step_still_shares_when_memory_is_tight(configs):
    planner = planner_for(configs["llama3-8b"], "rx6600", rows_of(25, 570, 128), quantize="nf4", rank=2, batch_size=128)
    assert sum(group.tokens for group in planner._groups(planner.plan().limits)) < 0.2 * 128 * 595


def test_own_layers_that_turn_out_too_large_for_a_requested_limit_are_refused(recipe, model_folder, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr(Network, "kept_bytes", lambda network, tokens: tokens << 30)
    with pytest.raises(anytune.InputError, match="needs at least"):
        anytune.train(**recipe | {"model": model_folder("helium")}, memory_limit="20GB")
    assert not recipe["out"].exists()


def test_a_limit_above_the_memory_is_reported(configs, command):
    outcome = command("plan", "--as", "t4", "--json", model=configs["tiny"], memory_limit="1TB")
    assert json.loads(outcome.out)["limit_bytes"] == 15 << 30 and "there is only 15.00 GiB" in outcome.err


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("2GB", 2 * 10**9),
        ("1.5 GiB", 3 << 29),
        ("900mb", 9 * 10**8),
        (" 24G", 24 * 10**9),
        (3 << 30, 3 << 30),
        (2e9, 2 * 10**9),
    ],
)
def test_sizes(text, size):
    assert make_recipe(None, {"memory_limit": text}).memory_limit_bytes == size


@pytest.mark.parametrize("text", ["24", 24, "0GB", "-1GB", "1,5GB", "GB", "2 gigs", "50%", True, "", ["2GB"]])
def test_a_size_that_could_mean_anything_is_refused(text):
    with pytest.raises(anytune.InputError, match=r"memory_limit is .* a size with its unit"):
        make_recipe(None, {"memory_limit": text})


@pytest.mark.parametrize("family", ["llama", "helium"])
@pytest.mark.slow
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


def test_a_models_own_layers_are_recomputed_when_the_plan_says_so(recipe, model_folder):
    ours = prepare(recipe, model=model_folder("helium"), recompute="all")
    with tiny.own_code_calls(ours.stepper.network.model, "self_attn") as calls:
        ours.stepper.step(1, ours.steps[0][:1], 1e-3)
    assert len(calls) == 4


@pytest.mark.parametrize("family", ["gpt2", "vaultgemma", "helium", "olmoe"])
@pytest.mark.slow
def test_the_estimate_for_a_models_own_layers_covers_what_they_keep(recipe, model_folder, family):
    ours = prepare(
        recipe, model=model_folder(family, num_hidden_layers=8), data=[{"text": "the ship " * 120}], dropout=0.1
    )
    planner, network = ours.stepper.workspace.planner, ours.stepper.network
    kept = network.kept_bytes(planner.workload.longest_row)
    assert kept < planner.plan().activation_bytes < 2 * kept


def short_of_memory(monkeypatch, fails):
    """`fails(batch, recompute)` is asked once the batch's forward has run, so the attempt leaves tensors behind."""
    summed_loss = Network.summed_loss

    def limited(network, batch, scale, recompute, held):
        loss = summed_loss(network, batch, scale, recompute, held)
        if fails(batch, recompute):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return loss

    monkeypatch.setattr(Network, "summed_loss", limited)


def test_a_step_that_runs_out_of_memory_runs_again_smaller_and_learns_the_same(recipe, monkeypatch, tmp_path, capsys):
    keys = recipe | {"system": " ".join(tiny.WORDS), "eval_split": 0.2, "batch_size": 8, "epochs": 2}
    expected = anytune.train(**keys | {"out": tmp_path / "roomy"})
    short_of_memory(monkeypatch, lambda batch, recompute: len(batch.layout.lengths) > 1)
    run = anytune.train(**keys)
    assert (run.steps, run.loss, run.eval_loss) == pytest.approx((expected.steps, expected.loss, expected.eval_loss))
    assert "ran out of memory, and runs again with" in capsys.readouterr().err
    plans = [json.loads((x.path / "run.json").read_bytes())["plan"]["memory"]["value"] for x in (run, expected)]
    assert plans[0] != plans[1]


def test_a_failure_halfway_through_leaves_no_gradient_behind(recipe, monkeypatch):
    calm, failing = prepare(recipe), prepare(recipe)
    rows, calls = [row for seed in range(4) for row in tiny.random_tree(random.Random(seed))], iter(range(999))
    expected = calm.stepper.step(1, rows, 1e-3)
    failing.replan(limits=Limits(30, held=99))
    short_of_memory(monkeypatch, lambda *_: next(calls) == 2)
    assert failing.stepper.step(1, rows, 1e-3).grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
    assert next(calls) > 4


def test_when_no_plan_is_small_enough_the_run_stops_with_advice(recipe, monkeypatch, command):
    tried = []
    short_of_memory(monkeypatch, lambda batch, recompute: not tried.append(recompute))
    outcome = command("train", **recipe)
    assert outcome.code == 1 and "--max-length" in outcome.err.splitlines()[-1]
    assert tried[-1].layers == 2 and len(tried) < 20


def test_a_peak_over_the_limit_is_reported_and_the_plan_shrinks(recipe, monkeypatch, capsys):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr(workspace, "peak_bytes", lambda device: 100 << 30)
    anytune.train(**recipe, memory_limit="99GiB")
    assert (
        capsys.readouterr().err.count("step 1 the peak was 100.00 GiB, which is over memory_limit. The run goes") == 1
    )


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"job/memory.max": "3000", "job/memory.stat": "anon 1000\nfile 900", "job/step/memory.max": "max"}, "0::"),
        ({"memory/job/memory.limit_in_bytes": "3000", "memory/job/memory.stat": "total_rss 1000"}, "4:memory:"),
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, files, line):
    for name, text in {**files, "cgroup": f"{line}/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="ascii")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    assert memory._free_in_host() == 2000


def test_long_chats_are_planned_whole_or_refused_with_the_rows_that_would_be_cut(configs, command, tmp_path):
    tiny.tokenizer().save_pretrained(model := configs["llama3-8b"])
    rows = [{"prompt": "the ship", "completion": "north " * count} for count in (3, 5000, 3, 6000)]
    keys = {"model": model, "quantize": "nf4", "recompute": "none"}

    def plan(**more):
        return json.loads(command("plan", "--json", "--as", "h100", **keys | more).out)

    assert plan()["peak_bytes"] == plan(max_length=2048)["peak_bytes"]
    keys["data"] = data = tiny.write_jsonl(tmp_path / "long.jsonl", rows)
    roomy, short = plan(), plan(memory_limit="14GB")
    assert roomy["fits"] and not short["fits"]
    told = re.search(r"up to 6,0\d\d tokens.*--max-length (\d+) \((.*?)\)", short["reasons"]["fits"])
    assert told[2] == f"which cuts 2 of 4 rows: {data}, line 2; {data}, line 4"
    assert plan(memory_limit="14GB", max_length=told[1])["fits"]


def test_a_runs_recipe_has_a_max_length_only_if_it_was_given(recipe):
    assert read_run_recipe(anytune.train(**recipe, max_steps=1).path)["max_length"] is None


def test_a_peak_over_the_limit_while_the_data_was_read_is_told_with_the_longest_row(recipe, monkeypatch, capsys):
    rows = [{"prompt": "ship", "completion": "sails " * length} for length in (1, 30, 2)]
    for peak, is_told in ((3 << 30, False), (5 << 30, True)):
        monkeypatch.setattr("anytune.hardware.memory.peak_bytes", lambda device, peak=peak: peak)
        monkeypatch.setattr("anytune.hardware.memory.free_bytes", lambda device: 1 << 40)
        monkeypatch.setattr("psutil.Process.memory_info", lambda self: SimpleNamespace(rss=1 << 28, vms=1 << 28))
        anytune.train(**recipe | {"data": rows}, memory_limit="4GiB", overwrite=True)
        assert ("A row is read whole, and the longest is row 2" in capsys.readouterr().err) == is_told
