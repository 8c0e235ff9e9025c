"""Task metrics, patience, `on_step`, going on from a run, and the rate that `auto` gives."""

import itertools
import json
import time

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoTokenizer

import anytune
from anytune.errors import InputError, TrainingError
from anytune.inference.metrics import word_f1
from anytune.planner.schedule import Schedule
from anytune.recipe.files import make_recipe
from anytune.recipe.objectives import usual_lr
from tests import oracle, preferences, tiny
from tests.resuming import outcome_of, record_of, stop_after
from tests.runs.reports import Page
from tests.tiers import slow

ROWS = [{"prompt": f"{word} {n}", "completion": f"{word} is {n}", "id": n} for n, word in enumerate(tiny.WORDS[:5])]


@pytest.fixture
def keys(recipe, tmp_path):
    return recipe | {"eval_data": tiny.write_jsonl(tmp_path / "held_out.jsonl", ROWS), "max_new_tokens": 3}


def scripted(*values):
    """A metric that gives each of these in turn to the held-out rows. Its first call is the trial."""
    calls = itertools.count(-1)

    def score(completions):
        return [values[max(next(calls), 0) // len(ROWS)]]

    return score


def test_a_function_gets_the_greedy_answers_of_transformers(keys, command):
    seen = []

    def length(prompts, completions, completion_ids, answer, id):
        seen.append((prompts[0], completion_ids[0], answer[0], id[0]))
        return [len(completions[0])]

    run = anytune.train(**keys, metrics=[length, "number", "accuracy,f1"])
    model, tokenizer = (
        PeftModel.from_pretrained(oracle.base_model(keys["model"]), run.path),
        AutoTokenizer.from_pretrained(run.path),
    )
    texts = []
    for row, (prompt, ids, answer, number) in zip(ROWS, seen[-5:], strict=True):
        asked = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        written = model.generate(torch.tensor([asked["input_ids"]]), max_new_tokens=3, do_sample=False)[0]
        assert (prompt, answer, number) == tuple(row.values()) and ids == written[len(asked["input_ids"]) :].tolist()
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    assert run.metrics["length"] == run.history[-1]["eval_length"] == sum(map(len, texts)) / 5
    assert run.metrics.keys() == {"loss", "length", "number", "accuracy", "f1"}
    assert Page(run.path / "report.html").points("eval_length") and "eval_length" in record_of(run.path)["first_eval"]
    outcome = command("eval", run.path, "--json", data=keys["eval_data"], precision="fp32")
    assert "metric 'length' is code" in outcome.err and {"number", "f1"} <= json.loads(outcome.out).keys()
    again = anytune.evaluate(run, data=ROWS, metrics=length, max_new_tokens=3, precision="fp32")
    assert again["length"] == run.metrics["length"]


WORKED = [{"problem": x["prompt"], "solution": x["completion"], "answer": x["id"]} for x in ROWS]


@pytest.mark.parametrize(("rows", "exact"), [(ROWS, 1), (WORKED, 0)])
def test_memorised_answers_score_one(keys, rows, exact):
    keys |= {"data": rows, "eval_data": rows, "epochs": 60, "batch_size": 5, "rank": 16, "alpha": 32, "lr": 1e-2}
    run = anytune.train(**keys | {"max_new_tokens": 512}, metrics="accuracy,f1,exact,number")
    # A reward compares with the final answer alone.
    assert [run.metrics[x] for x in ("accuracy", "f1", "number", "exact")] == [1, 1, 1, exact]
    assert record_of(run.path)["first_eval"]["eval_accuracy"] == 0


def test_only_the_metrics_that_eval_is_asked_for_must_fit_its_rows(keys, capsys):
    run, texts = anytune.train(**keys, metrics="f1", max_steps=1), [{"text": "the ship sails north"}]
    assert "perplexity" in anytune.evaluate(run, data=texts) and "metrics are left out" in capsys.readouterr().err
    with pytest.raises(InputError, match="'f1' needs answers"):
        anytune.evaluate(run, data=texts, metrics="f1")


def test_word_f1():
    assert word_f1("The cat, the hat", "a CAT the") == pytest.approx(4 / 7)
    assert (word_f1("", "a"), word_f1("?", "?"), word_f1("!", "?")) == (0, 1, 0)


def test_patience_follows_the_first_metric_and_keeps_the_best(keys, tmp_path):
    keys |= {"epochs": 4, "eval_every": 2, "patience": 2, "schedule": "constant", "warmup_steps": 0}
    run = anytune.train(**keys, metrics=[scripted(0.1, 0.3, 0.6, 0.5, 0.2, 0.9), "f1"])
    summary = record_of(run.path)["summary"]
    assert (run.steps, summary["status"], summary["result_step"], run.metrics["score"]) == (8, "finished", 4, 0.6)
    assert run.eval_loss == run.history[3]["eval_loss"]
    plain = {key: x for key, x in keys.items() if key not in ("patience", "max_new_tokens")}
    four = anytune.train(**plain | {"out": tmp_path / "four", "max_steps": 4})
    assert outcome_of(run.path)[1] == outcome_of(four.path)[1]


def test_a_tie_is_no_gain_also_across_a_resume(keys, tmp_path):
    def level(completions):
        return [0.5]

    keys |= {"epochs": 4, "eval_every": 1, "patience": 3, "metrics": level}
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys)
    assert anytune.train(**keys, resume=True).steps == whole.steps == 4
    assert outcome_of(keys["out"]) == outcome_of(whole.path)
    assert whole.eval_loss == min(line["eval_loss"] for line in whole.history)


def test_a_metric_that_fails_stops_the_run_after_a_checkpoint(keys):
    with pytest.raises(TrainingError, match=r"Metric 'score', on .*held_out.* returned nan"):
        anytune.train(**keys, metrics=scripted(0, float("nan")))
    assert anytune.train(**keys, metrics=scripted(1), resume=True).metrics["score"] == 1


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"metrics": "f1", "eval_data": None}, "metrics is set, but there is nothing to evaluate on"),
        ({"patience": 2, "eval_data": None, "max_new_tokens": 512}, "patience is set, but there is nothing"),
        ({"metrics": "bleu"}, "should be accuracy, f1, exact, number, json or FILE.py:FUNCTION"),
        ({"metrics": "f1,f1"}, "should have names that differ"),
        ({"metrics": "json"}, "No row has an answer that metric 'json' can read"),
        ({"metrics": lambda: 1}, "That was a trial before training"),
        ({"metrics": "f1", "eval_data": [{"text": "plain"}]}, "'f1' needs answers, and no held-out row"),
        ({"metrics": "f1", "on_step": 3}, "on_step should be a function"),
    ],
)
def test_mistakes_are_refused_before_the_weights_load(keys, monkeypatch, more, message):
    monkeypatch.setattr("anytune.training.prepare.load_model", None)
    with pytest.raises(InputError, match=message):
        anytune.train(**keys | more)


def test_a_recipe_file_may_not_name_a_metrics_code(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("metrics: [f1, 'own.py:score']")
    with pytest.raises(InputError, match=r"metrics would run the code in 'own\.py:score'"):
        make_recipe(file, {})


def test_under_feedback_accuracy_is_the_objectives(keys):
    keys |= {"data": preferences.pairs(6), "eval_data": preferences.pairs(4, seed=1), "keep_best": True}
    run = anytune.train(**keys, metrics="accuracy,f1")
    assert run.metrics["accuracy"] == max(x["eval_accuracy"] for x in run.history) > 0 and "f1" in run.metrics


def test_on_step_gets_each_line_and_a_report_and_may_stop_the_run(recipe, tmp_path):
    lines, pages = [], []

    def watch(line):
        lines.append(line)
        pages.append((recipe["out"] / "report.html").read_text(encoding="utf-8"))
        return line["step"] == 2 or line["step"]

    run = anytune.train(**recipe, on_step=watch)
    assert run.history == lines and run.steps == 2 and not run.verdict and (run.path / "adapter_config.json").exists()
    assert 'http-equiv="refresh"' in pages[0] and "refresh" not in (run.path / "report.html").read_text(
        encoding="utf-8"
    )
    resumed, whole = anytune.train(**recipe, resume=True), anytune.train(**recipe | {"out": tmp_path / "whole"})
    assert outcome_of(resumed.path) == outcome_of(whole.path)
    assert "<svg" in (shown := whole._repr_html_()) and shown.count('"') == 10 and "No rows were held out" in shown


def test_a_resume_replaces_the_live_report_that_a_kill_left_in_a_finished_run(recipe):
    report, live = recipe["out"] / "report.html", []
    anytune.train(**recipe, on_step=lambda _: live.append(report.read_bytes()))
    last = report.read_bytes()
    report.write_bytes(live[-1])
    anytune.train(**recipe, resume=True)
    assert report.read_bytes() == last != live[-1]


def test_an_error_in_on_step_costs_no_step(recipe):
    with pytest.raises(ZeroDivisionError):
        anytune.train(**recipe, on_step=lambda line: 1 / (line["step"] - 2))
    assert record_of(recipe["out"])["summary"]["result_step"] == 2


@pytest.mark.parametrize("more", [{}, slow({"method": "full"}), slow({"quantize": "nf4", "init": "loftq"})])
def test_one_flag_takes_a_run_further(recipe, command, more):
    first = anytune.train(**recipe | more | {"data": tiny.chats(11), "eval_split": 0.3, "system": "Be brief."})
    before = tiny.files_in(first.path)
    outcome = command("train", continue_from=first.path)
    assert outcome.code == 0 and "are not used" not in outcome.err, outcome.err
    folders = first.path, first.path.with_name("run-continued")
    old, new = (yaml.safe_load((x / "recipe.yaml").read_bytes()) for x in folders)
    assert {key for key in old if old[key] != new[key]} <= {"out", "seed", "init_adapter", "targets", "model", "init"}
    assert record_of(folders[1])["first_eval_loss"] == pytest.approx(first.eval_loss)
    assert tiny.files_in(first.path) == before
    assert anytune.train(continue_from=first, resume=True).eval_loss == record_of(folders[1])["summary"]["eval_loss"]


def test_a_later_day_holds_out_the_same_rows_and_rows_that_were_trained_are_noted(recipe, command):
    template = "{{ strftime_now('%H:%M:%S') }}" + tiny.CHATML
    first = anytune.train(**recipe, eval_split=0.5, chat_template=template)
    time.sleep(1)
    later = anytune.train(continue_from=first)
    assert (
        record_of(later.path)["identity"]["fingerprints"]["eval_data"]
        == record_of(first.path)["identity"]["fingerprints"]["eval_data"]
    )
    assert "will look too good" in command("train", "--overwrite", continue_from=first.path, eval_split=0.8).err


def test_epochs_replace_the_max_steps_of_a_run_that_is_taken_further(recipe):
    assert anytune.train(continue_from=anytune.train(**recipe, max_steps=1), epochs=2).steps == 6


def test_only_a_finished_run_can_be_taken_further(recipe, tmp_path):
    stop_after(1, **recipe)
    for run, message in ((recipe["out"], "has not finished"), (tmp_path, "is not a run")):
        with pytest.raises(InputError, match=message):
            anytune.train(continue_from=run)


def test_the_usual_rate_falls_with_the_width_to_that_of_published_practice():
    assert usual_lr("sft", 4096, 32) == pytest.approx(2e-4) == 10 * usual_lr("sft", 4096, None)
    rates = [usual_lr("sft", width, 32) for width in (768, 960, 2048, 4095, 4097, 8192)]
    assert rates == [2.8e-3, 2e-3, 6e-4, 2e-4, 2e-4, 1e-4]
    assert usual_lr("sft", 64, 32) == usual_lr("sft", 576, 16) == 2 * usual_lr("sft", 576, 128)
    assert (usual_lr("dpo", 576, 32), usual_lr("grpo", 576, 32)) == (5e-5, 2e-4)


def test_a_run_keeps_the_rate_that_auto_gave_it(recipe, monkeypatch):
    stop_after(1, **recipe | {"lr": "auto"})
    monkeypatch.setattr("anytune.planner.schedule.usual_lr", lambda *_: 0.5)
    assert anytune.train(**recipe | {"lr": "auto"}, resume=True).history[1]["lr"] == usual_lr("sft", 64, 8)


@pytest.mark.parametrize(
    ("rows", "flags", "steps"), [(180, {}, 60), (9000, {}, 1689), (5, {}, 20), (180, {"epochs": 1}, 12)]
)
def test_a_task_recipe_gives_a_small_file_enough_steps(rows, flags, steps):
    assert Schedule.of(make_recipe("classify", {"lr": 1, **flags}), rows).steps == steps


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_adams_keys_reach_the_optimiser(recipe, monkeypatch, optimizer):
    from anytune.training import stepper

    made, make = [], stepper.make_optimizer
    monkeypatch.setattr(stepper, "make_optimizer", lambda *args: made.append(make(*args)) or made[-1])
    anytune.train(**recipe, max_steps=1, optimizer=optimizer, adam_beta1=0.5, adam_beta2=0.95, adam_epsilon=1e-5)
    assert {(group["betas"], group["eps"]) for group in made[0].param_groups} == {((0.5, 0.95), 1e-5)}
