"""Whole runs on pairs and on labelled answers: their reference, their stops, their figures and their reports."""

import json
import math
import shutil

import pytest
import torch
import yaml

import anytune
from anytune.inference.scoring import Scorer
from anytune.recipe.objectives import OBJECTIVES
from anytune.runs.tensor_files import read_tensors
from tests import oracle, tiny
from tests.int16 import on_x86
from tests.parity.compare import row_logprobs
from tests.preferences import Steps, keys_for, pairs, rows_for, votes
from tests.resuming import outcome_of, record_of, stop_after
from tests.runs.reports import save_run, step
from tests.tiers import grid

LN_2 = pytest.approx(math.log(2), abs=1e-6)
METHODS = {
    "lora": {},
    "trained": {"rank": None, "alpha": None},
    "full": {"method": "full", "rank": None, "alpha": None, "lr": 1e-4},
    "saved modules": {"modules_to_save": "lm_head"},
    "dora": {"method": "dora"},
    "loftq": {"init": "loftq", "quantize": "nf4"},
}


def lines_of(out):
    return tiny.read_jsonl(out / "metrics.jsonl")


@pytest.fixture
def keys_of(recipe, tmp_path):
    def make(objective="dpo", method="lora", **more):
        held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", rows_for(objective, 5, seed=1))
        keys = keys_for(objective, recipe) | {"eval_data": held_out, "epochs": 2, "shuffle": True} | METHODS[method]
        if method == "trained":
            keys["init_adapter"] = oracle.save_adapter(keys["model"], tmp_path / "start")
        return {key: value for key, value in (keys | more).items() if value is not None}

    return make


@pytest.fixture
def scored(monkeypatch):
    """The digest of each row that is scored without gradients before a step or an evaluation."""
    digests, logprobs = [], Scorer.logprobs

    def watched(self, units, adapter):
        digests.extend(row.digest for unit in units for row in unit)
        return logprobs(self, units, adapter)

    monkeypatch.setattr(Scorer, "logprobs", watched)
    return digests


def test_dpo_follows_sft_with_no_further_flag(recipe, tmp_path, command):
    sft = anytune.train(**recipe | {"quantize": "nf4", "system": "the ship"})
    data, out = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs(20)), tmp_path / "dpo"
    outcome = command("train", init_adapter=sft.path, data=data, out=out, precision="fp32", samples=1)
    assert outcome.code == 0 and "20 pairs" in outcome.err and "rejected: " in outcome.err, outcome.err
    saved = yaml.safe_load((out / "recipe.yaml").read_text())
    assert [saved[key] for key in ("objective", "beta", "lr", "quantize")] == ["dpo", 0.1, OBJECTIVES["dpo"].lr, "nf4"]
    first, second = lines_of(out)
    assert first["loss"] == LN_2 != second["loss"] and {"margin", "accuracy"} <= second.keys()
    assert "dawn" in record_of(out)["samples"][0]["expected"]
    exported = anytune.export(out, to="peft", out=tmp_path / "peft")
    assert "| objective | dpo |" in (exported / "README.md").read_text()


def test_the_columns_of_an_sft_run_on_the_chosen_answers_do_not_hide_the_pairs(recipe, tmp_path):
    keys = recipe | {"data": pairs(3)}
    sft = anytune.train(**keys, columns="response=chosen")
    dpo = anytune.train(**keys | {"out": tmp_path / "dpo"}, init_adapter=sft.path)
    assert [record_of(run.path)["data"]["feedback"] for run in (sft, dpo)] == ["none", "pairs"]


@grid(method=METHODS, quick=["trained", "full"], rest="slow")
def test_the_reference_scores_each_row_once_as_the_start_would_even_across_a_stop(keys_of, scored, tmp_path, method):
    keys = keys_of(method=method)
    start = Steps(keys)
    with torch.no_grad():
        units = [*start.job.splits.training_units, *start.job.splits.held_out_units]
        expected = start.stepper.scorer.logprobs(units, "current")
    scored.clear()
    stop_after(2, **keys)
    run = anytune.train(**keys, resume=True)
    assert sorted(scored) == sorted(expected) and len(expected) == 32
    stored = read_tensors(run.path / "checkpoints/step-000006/reference.safetensors")
    digests, logprobs = (tensor.tolist() for _, tensor in sorted(stored))
    assert dict(zip(digests, logprobs, strict=True)) == pytest.approx(expected, abs=1e-3)
    assert lines_of(run.path)[0]["loss"] == LN_2 and record_of(run.path)["first_eval_loss"] == LN_2


@grid(
    objective=["dpo", "orpo", "kto"],
    method=["trained", "full"],
    quick=[("dpo", "trained"), ("kto", "full")],
    rest="slow",
)
def test_a_stopped_run_ends_with_the_same_bits(keys_of, tmp_path, objective, method):
    keys = keys_of(objective, method, keep_best=True, eval_every=2)
    stop_after(1, **keys)
    stop_after(4, **keys, resume=True)
    unbroken = anytune.train(**keys | {"out": tmp_path / "unbroken"})
    assert outcome_of(anytune.train(out=keys["out"], resume=True).path) == outcome_of(unbroken.path)


def test_only_the_rows_that_a_short_run_reaches_are_scored(keys_of, scored):
    anytune.train(**keys_of(method="full", max_steps=1, epochs=1, eval_data=None))
    assert len(scored) == 8


@pytest.mark.parametrize("precision", ["bf16", "fp16", pytest.param("int16", marks=on_x86)])
def test_a_new_rows_reference_is_rounded_as_the_policy_is(keys_of, precision):
    """With a rate too small to move a weight, every step is like the first."""
    steps = Steps(keys_of(method="trained", precision=precision, lr=1e-30, epochs=1))
    assert [line["loss"] for line in steps] == [LN_2] * 3


@grid(objective=["dpo", "simpo", "kto"], method=["lora", "trained", "full"], quick=[("dpo", "trained")], rest="slow")
def test_eval_gives_the_runs_own_held_out_figures(keys_of, objective, method):
    run = anytune.train(**(keys := keys_of(objective, method)))
    shutil.rmtree(keys.get("init_adapter", run.path / "checkpoints"))
    found, last = anytune.evaluate(run, data=keys["eval_data"], precision="fp32"), lines_of(run.path)[-1]
    names = ["loss", "margin", "accuracy", "chosen_logprob", "rejected_logprob"]
    assert [found[name] for name in names] == pytest.approx([last[f"eval_{name}"] for name in names], abs=1e-4)
    as_sft = anytune.evaluate(run, data=keys["eval_data"], precision="fp32", objective="sft")
    assert "margin" not in as_sft and found["perplexity"] == pytest.approx(as_sft["perplexity"], rel=1e-5)
    assert "margin" not in anytune.evaluate(run, data=tiny.chats(3))


def test_held_out_figures_are_those_of_peft(keys_of):
    run = anytune.train(**(keys := keys_of(method="trained")))
    rows = list(Steps(keys | {"out": run.path.with_name("other")}).job.splits.held_out)
    with torch.no_grad():
        policy, start = (
            torch.stack([x.sum() for x in row_logprobs(oracle.adapted_model(keys["model"], adapter), rows)])
            for adapter in (run.path, keys["init_adapter"])
        )
    margins = 0.2 * ((policy - start)[::2] - (policy - start)[1::2])
    expected = [torch.nn.functional.softplus(-margins).mean(), margins.mean(), (margins > 0).float().mean()]
    last = lines_of(run.path)[-1]
    assert [last[f"eval_{x}"] for x in ("loss", "margin", "accuracy")] == pytest.approx(
        list(map(float, expected)), abs=1e-4
    )


def test_eval_says_when_it_cannot_have_the_reference(keys_of, capsys):
    run = anytune.train(**(keys := keys_of(method="loftq", epochs=1)))
    assert "margin" not in anytune.evaluate(run, data=keys["eval_data"]) and "as for sft" in capsys.readouterr().err
    with pytest.raises(anytune.InputError, match="--objective sft"):
        anytune.evaluate(run, data=keys["eval_data"], objective="dpo")
    assert len(anytune.predict(run, data=pairs(2), max_new_tokens=2)) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": tiny.chats(3), "objective": "dpo"}, "no rejected answer"),
        ({"data": tiny.chats(3), "objective": "kto"}, "no label of true or false"),
        ({"data": votes(3), "objective": "orpo"}, "kto on labels"),
        ({"data": tiny.chats(3), "beta": 0.2}, "beta is set, but objective 'sft'"),
        ({"data": pairs(3), "simpo_gamma": 1}, "simpo_gamma is set, but objective 'dpo'"),
        ({"data": pairs(3), "train_on": "all"}, "train_on is 'all'"),
        ({"data": votes(3) + [row | {"label": None} for row in votes(11)]}, "Only 3 of 14 rows have a label"),
        ({"data": pairs(3) + [row | {"rejected": ""} for row in pairs(11)]}, "--objective dpo to train on those"),
        ({"data": votes(3), "batch_size": 1}, "batch_size is 1"),
        ({"data": pairs(3), "eval_data": tiny.chats(2)}, "no rejected answer"),
    ],
)
def test_keys_and_rows_that_do_not_suit_the_objective_are_refused(recipe, keys, message):
    with pytest.raises(anytune.InputError, match=message):
        anytune.train(**recipe | keys)
    assert not recipe["out"].exists()


@grid(objective=["dpo", "orpo", "kto"], method=["lora", "full"], quick=[("kto", "full")], rest="slow")
def test_a_run_that_diverges_names_its_rows(keys_of, objective, method):
    with pytest.raises(anytune.TrainingError, match=rf"{objective}\.jsonl, line"):
        anytune.train(**keys_of(objective, method, lr=1e30))


def test_a_resume_refuses_another_loss_and_other_labels(keys_of, tmp_path):
    stop_after(1, **(keys := keys_of("kto")))
    flipped = [row | {"label": not row["label"]} for row in votes(11)]
    for change, cause in [({"beta": 0.3}, "beta was 0.2"), ({"data": flipped}, "other rows, tokens or labels")]:
        with pytest.raises(anytune.InputError, match=cause):
            anytune.train(**keys | change, resume=True)


def test_unused_dropout_and_lopsided_labels_are_noted(recipe, capsys):
    rows = [row | {"label": index > 0} for index, row in enumerate(votes(5))]
    anytune.train(**recipe | {"data": rows, "dropout": 0.1})
    told = capsys.readouterr().err
    assert "trains without dropout" in told and "--undesirable-weight 4 would" in told


def test_plan_counts_pairs_and_shares_their_prompts(keys_of, command):
    keys = {key: value for key, value in keys_of().items() if key != "shuffle"}
    shown = command("plan", **keys).out
    assert "11 pairs" in shown and "5 pairs held out" in shown and "6 of up to 4 pairs" in shown
    assert "dpo, beta 0.2" in shown and "of the tokens are computed" in shown
    assert json.loads(command("plan", "--json", model=keys["model"], objective="dpo").out)["fits"]


def test_a_pair_needs_no_more_memory_than_its_longer_row(keys_of):
    planners = [Steps(keys_of(objective="dpo") | x).job.planner for x in ({}, {"objective": "sft", "beta": None})]
    assert len({planner.smallest(200).activation_bytes for planner in planners}) == 1


@pytest.mark.parametrize("held_out", [True, False])
def test_the_terminal_and_the_report_say_when_the_chosen_answers_collapse(keys_of, tmp_path, capsys, held_out):
    for lr, collapses in ((1e-4, False), (0.3, True)):
        run = anytune.train(
            **keys_of(method="saved modules", lr=lr, out=tmp_path / str(lr), **{} if held_out else {"eval_data": None})
        )
        page = (run.path / "report.html").read_text()
        assert ("chosen answers are collapsing" in page) == collapses == ("collapsing" in capsys.readouterr().err)
        for plot in ("margin", "accuracy", "chosen_logprob", "rejected_logprob"):
            assert '<path class="curve' in page.partition(f'id="{plot}"')[2].partition("</figure>")[0]


def test_without_a_reference_the_first_steps_are_the_measure_of_a_collapse(tmp_path, command):
    for name, fall in (("sound", 0.01), ("collapsed", 0.2)):
        lines = [step(number, chosen_logprob=-1 - fall * number) for number in range(1, 11)]
        run = save_run(tmp_path / name, lines, data={"rows": 40, "feedback": "pairs"})
        assert command("report", run).code == 0
        assert ("collapsing" in (run / "report.html").read_text()) == (name == "collapsed")
    supervised = save_run(tmp_path / "sft")
    assert command("report", run, supervised, out=tmp_path / "both.html").code == 0
    assert command("report", supervised).code == 0 and "Margin" not in (supervised / "report.html").read_text()
