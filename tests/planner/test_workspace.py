"""What follows when a step runs out of memory, or passes memory_limit."""

import json
import random

import pytest
import torch

import anytune
from anytune.data.batching import Limits
from anytune.hardware import memory
from anytune.models.network import Network
from anytune.planner import workspace
from tests import tiny
from tests.parity.compare import prepare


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
    keys = recipe | {"system": " ".join(tiny.WORDS), "eval_split": 0.2, "batch_size": 8}
    expected = anytune.train(**keys | {"out": tmp_path / "ample"})
    short_of_memory(monkeypatch, lambda batch, recompute: len(batch.layout.lengths) > 1)
    run = anytune.train(**keys)
    assert (run.steps, run.loss, run.eval_loss) == pytest.approx((expected.steps, expected.loss, expected.eval_loss))
    assert "ran out of memory, and runs again with" in capsys.readouterr().err
    plans = [json.loads((x.path / "run.json").read_bytes())["plan"]["memory"]["value"] for x in (run, expected)]
    assert plans[0] != plans[1]


@pytest.mark.slow
def test_a_failure_halfway_through_leaves_no_gradient_behind(recipe, monkeypatch):
    calm, failing = prepare(recipe), prepare(recipe)
    rows, calls = [row for seed in range(4) for row in tiny.random_tree(random.Random(seed))], iter(range(999))
    expected = calm.step(1, rows, 1e-3)
    failing.replan(limits=Limits(30, max_cached_prefix=99))
    short_of_memory(monkeypatch, lambda *_: next(calls) == 2)
    assert failing.step(1, rows, 1e-3).grad_norm == pytest.approx(expected.grad_norm, rel=1e-5)
    assert next(calls) > 4


@pytest.mark.slow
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


def test_a_models_own_layers_are_recomputed_when_the_plan_says_so(recipe, model_folder):
    ours = prepare(recipe, model=model_folder("helium"), recompute="all")
    with tiny.own_code_calls(ours.stepper.network.model, "self_attn") as calls:
        ours.step(1, ours.steps[0][:1], 1e-3)
    assert len(calls) == 4
