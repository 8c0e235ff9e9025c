"""What `plan` prints, what `train` prints of it, and the estimate of a run's time."""

import re
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from anytune.hardware.device import describe
from anytune.hardware.speed import matmul_flops
from anytune.ops.matmul import multiply
from anytune.planner import brief
from anytune.planner.decisions import Decision
from anytune.runs.saved_recipe import read_run_recipe
from tests import new_tokens, tiny
from tests.planner.test_planner import planner_for, rows_of
from tests.resuming import record_of
from tests.tiers import tiered


def topics_in(text):
    """The lines of the plan in a command's output, by topic."""
    lines = re.search(r"^Plan.*\n((?:  .*\n)+)", text, re.MULTILINE)[1]
    return dict(line.split(maxsplit=1) for line in re.sub(r"\n {13}", " ", lines).splitlines())


def test_plan_says_what_train_does_and_train_prints_what_a_user_decides_on(recipe, command):
    outcome = command("plan", **recipe, recompute="all")
    assert outcome.code == 0 and not recipe["out"].exists() and "a prediction" in outcome.out
    planned, said = topics_in(outcome.out), command("train", **recipe, recompute="all").err
    recorded = {topic: Decision(**x) for topic, x in record_of(recipe["out"])["plan"].items()}
    for topic in ("precision", "attention", "adapter", "data", "steps", "sharing", "saving", "exports"):
        assert planned[topic] == str(recorded[topic])
    assert "recomputing all layers" in recorded["memory"].value and recorded["memory"].value in planned["memory"]
    assert "time" in planned and "time" not in recorded
    released = record_of(Path(__file__).parents[1] / "runs/stored/format-2/run")["plan"]
    assert recorded.keys() >= released.keys()
    assert read_run_recipe(recipe["out"])["max_length"] is None

    short = topics_in(said)
    assert list(short) == ["model", "method", "data", "device", "steps", "memory", "time"]
    assert all(short[topic] == planned[topic] for topic in ("model", "data", "steps"))
    assert short["method"].startswith("LoRA of rank 4, 5,952 trainable values") and short["device"].endswith("fp32")
    assert "Note:" not in said.partition("\nPlan")[2]


@pytest.mark.parametrize(
    ("family", "config", "note"),
    tiered(
        [
            ("helium", {}, "the layers will be the model's own, which is slower: .*helium"),
            ("mixtral", {"num_local_experts": 3}, "not adapted: .*% of the model's weights; add 'experts' to targets"),
        ],
        quick=[0],
        slow=[1],
    ),
)
def test_what_the_short_plan_leaves_out_and_a_user_should_know_is_a_note(
    recipe, command, model_folder, family, config, note
):
    said = command("train", **recipe | {"model": model_folder(family, **config)}, max_steps=1).err
    assert re.search(f"Note: {note}", said)
    # Only a path cannot be wrapped.
    assert all(len(x) <= 100 or "/" in x for x in said.partition("\nPlan")[2].splitlines() if x.startswith("  "))


@pytest.mark.parametrize(
    ("keys", "method"),
    tiered(
        [
            ({"method": "dora", "quantize": "nf4"}, r"DoRA of rank 4, [\d,]+ trainable values; base in nf4, \d+ MiB"),
            ({"method": "full"}, r"full fine-tuning, [\d,]+ trainable values, kept in fp32"),
        ],
        quick=[],
        slow=[0, 1],
    ),
)
def test_the_short_plan_names_the_method(recipe, command, keys, method):
    assert re.fullmatch(method, topics_in(command("train", **recipe | keys, max_steps=1).err)["method"])


def test_a_run_goes_on_if_its_time_cannot_be_measured(recipe, command, monkeypatch):
    monkeypatch.setattr(brief, "matmul_flops", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    outcome = command("train", **recipe, max_steps=1)
    assert outcome.code == 0 and topics_in(outcome.err)["time"].startswith("unknown")


def test_new_tokens_are_a_note(recipe, command, tmp_path):
    said = command("train", **recipe | {"model": new_tokens.save_model(tmp_path / "model")}, max_steps=1).err
    assert "Note: special tokens (new): trainable rows for <|open|>" in said


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_steps_arithmetic_is_near_what_torch_counts_in_transformers(tmp_path, method):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "head_dim": 128, "num_attention_heads": 8}
    with torch.device("meta"):
        model = tiny.model(**sizes, num_hidden_layers=6, vocab_size=4096)
    model.config.save_pretrained(tmp_path)
    planner = planner_for(tmp_path, "cpu-avx2", rows_of(256, count=8), batch_size=8, method=method)
    plan, ids = planner.plan(), torch.zeros(8, 256, dtype=torch.long, device="meta")
    model.requires_grad_(method == "full").get_input_embeddings().requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(ids, attention_mask=torch.zeros(8, 1, 256, 256, device="meta")).logits.sum().backward()
    # The estimate also counts the overhead of each pass.
    assert 1 <= planner.flops_per_step(plan) / counter.get_total_flops() <= 1.2


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(20, "under a minute"), (70, "about 1 minute"), (1800, "about 30 minutes"), (9000, "about 2.5 hours")],
)
def test_the_time_follows_from_the_measured_rate(configs, monkeypatch, seconds, text):
    planner = planner_for(configs["tiny"], "cpu-avx2", rows_of(10))
    rate = 10 * planner.flops_per_step(planner.plan()) / seconds / brief._SHARE_OF_MATMUL_RATE
    monkeypatch.setattr(brief, "matmul_flops", lambda *_: rate)
    time = brief.describe_time(planner, planner.plan(), 10, torch.float32)
    assert time.value == f"{text} for 10 steps" and time.reason.startswith("rough")


def test_measuring_the_rate_draws_no_random_number_and_a_named_device_gets_no_time(recipe, command):
    state = torch.get_rng_state()
    assert matmul_flops(describe(torch.device("cpu")), torch.float32, multiply) > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert "time" not in topics_in(command("plan", "--as", "h100", model=recipe["model"], data=recipe["data"]).out)
