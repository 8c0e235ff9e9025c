"""The memory that a run may use, what is refused for lack of it, and the flags that the refusal names."""

import json
import re
from types import SimpleNamespace

import psutil
import pytest

import anytune
from anytune.hardware import memory
from anytune.models.network import Network
from anytune.recipe.files import make_recipe
from tests import tiny


def test_plan_needs_only_a_config_and_finds_the_longest_row_that_fits(configs, command):
    def plan(**keys):
        return json.loads(command("plan", "--json", "--as", "rtx4090", model=configs["llama3-8b"], **keys).out)

    usual = plan(quantize="nf4")
    assert (usual["device"], usual["precision"], usual["attention"]) == ("cuda", "bf16", "varlen_attn")
    assert usual["fits"] and 6 << 30 < usual["peak_bytes"] < usual["limit_bytes"] == 24 << 30
    assert usual["longest_row"] > 100_000
    assert [plan(quantize="nf4", max_length=usual["longest_row"] + more)["fits"] for more in (0, 1)] == [True, False]


@pytest.mark.slow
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
    # Where nothing fits, the plan is the smallest.
    needed = json.loads(command("plan", "--json", **keys, memory_limit="1GiB").out)["peak_bytes"]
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


@pytest.mark.full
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


@pytest.mark.full
def test_long_chats_are_planned_whole_or_refused_with_the_rows_that_would_be_cut(configs, command, tmp_path):
    tiny.tokenizer().save_pretrained(model := configs["llama3-8b"])
    rows = [{"prompt": "the ship", "completion": "north " * count} for count in (3, 5000, 3, 6000)]
    keys = {"model": model, "quantize": "nf4", "recompute": "none"}

    def plan(**more):
        return json.loads(command("plan", "--json", "--as", "h100", **keys | more).out)

    assert plan()["peak_bytes"] == plan(max_length=2048)["peak_bytes"]
    keys["data"] = data = tiny.write_jsonl(tmp_path / "long.jsonl", rows)
    ample, short = plan(), plan(memory_limit="14GB")
    assert ample["fits"] and not short["fits"]
    told = re.search(r"up to 6,0\d\d tokens.*--max-length (\d+) \((.*?)\)", short["reasons"]["fits"])
    assert told[2] == f"which cuts 2 of 4 rows: {data}, line 2; {data}, line 4"
    assert plan(memory_limit="14GB", max_length=told[1])["fits"]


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


@pytest.mark.parametrize(("peak", "is_noted"), [(3 << 30, False), (5 << 30, True)])
def test_a_peak_over_the_limit_while_the_data_was_read_is_noted_with_the_longest_row(
    recipe, monkeypatch, command, peak, is_noted
):
    data = tiny.write_jsonl(recipe["data"], [{"prompt": "ship", "completion": "sails " * x} for x in (1, 30, 2)])
    monkeypatch.setattr(memory, "peak_bytes", lambda device: peak)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr("psutil.Process.memory_info", lambda self: SimpleNamespace(rss=1 << 28, vms=1 << 28))
    outcome = command("plan", **recipe, memory_limit="4GiB")
    assert outcome.code == 0 and (f"A row is read whole, and the longest is {data}, line 2" in outcome.err) == is_noted
