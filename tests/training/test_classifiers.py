"""Classifiers: which runs are one, their scores against transformers + PEFT, their confidence and their report."""

import json
import math
import random

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

import anytune
from anytune.data.classes import Classes
from anytune.errors import InputError
from anytune.inference import classifier
from anytune.inference.classifier import Classified, confidences
from tests import oracle, tiny
from tests.classes import LABELS, tickets, write_csv
from tests.resuming import checkpoints_in, record_of, stop_after
from tests.runs.reports import HOSTILE, SHOWN, Page
from tests.tiers import grid, slow


@pytest.fixture
def keys(recipe, tmp_path):
    data = write_csv(tmp_path / "tickets.csv", tickets(60))
    return recipe | {"data": data, "classify": True, "eval_split": 0.25, "batch_size": 16, "lr": 2e-2}


def classes_of(folder):
    file = folder / "classes.json"
    return json.loads(file.read_bytes()) if file.exists() else None


def expected_choices(run, base, rows):
    """Each row's label and confidence by transformers + PEFT, from every label's text after the prompt."""
    model, tokenizer = PeftModel.from_pretrained(oracle.base_model(base), run), AutoTokenizer.from_pretrained(run)
    for row in rows:
        chat = [{"role": "user", "content": row["text"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        whole = [
            tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": x}])["input_ids"] for x in LABELS
        ]
        scores = []
        for ids in whole:
            end = next(n for n in range(len(prompt) + 1, len(ids) + 1) if [x[:n] for x in whole].count(ids[:n]) == 1)
            logprobs = model(torch.tensor([ids])).logits[0].log_softmax(1)
            scores.append(sum(logprobs[place - 1, ids[place]].item() for place in range(len(prompt), end)))
        chances = (torch.tensor(scores) / classes_of(run)["temperature"]).softmax(0)
        yield LABELS[chances.argmax()], chances.max().item()


@grid(quick=[0], slow=[4, 8], family=["llama", "gpt2", "mistral"], template=[None, "llama2", "qwen3"])
def test_predictions_are_those_of_transformers(keys, model_folder, monkeypatch, family, template):
    base = model_folder(family)
    run = anytune.train(**keys | {"model": base, "epochs": 2, "chat_template": template})
    rows = tickets(9, seed=1)
    monkeypatch.setattr(classifier, "_TOKENS_AT_A_TIME", 900)
    answers = anytune.predict(run, data=[{"text": row["text"]} for row in rows], precision="fp32")
    labels, sure = zip(*expected_choices(run.path, base, rows), strict=True)
    assert [x["prediction"] for x in answers] == list(labels)
    assert [x["confidence"] for x in answers] == pytest.approx(sure, abs=2e-3)
    figures = anytune.evaluate(run, data=rows, generate=True, precision="fp32")
    assert figures["accuracy"] == figures["exact_match"] == np.mean([x["category"] for x in rows] == np.array(labels))


def test_a_classifier_learns_and_its_report_names_the_mislabelled_row(keys, command, tmp_path):
    held_out = [*tickets(20, seed=1), {"text": f"{HOSTILE} {tiny.WORDS[3]}", "category": HOSTILE}]
    keys |= {"eval_data": tiny.write_jsonl(tmp_path / "held_out.jsonl", held_out), "rank": 16, "alpha": 32, "lr": 1e-2}
    keys["data"] = write_csv(tmp_path / "more.csv", tickets(160))
    outcome = command("train", "classify", **{k: x for k, x in keys.items() if k not in ("classify", "eval_split")})
    assert outcome.code == 0 and "the answers are 5 labels" in outcome.err, outcome.err
    assert "has not been trained on the label of 1 row" in outcome.err
    record, lines = record_of(keys["out"]), tiny.read_jsonl(keys["out"] / "metrics.jsonl")
    result = record["summary"]["metrics"]
    assert (
        result["accuracy"]
        == max(x.get("eval_accuracy", 0) for x in lines)
        > 0.7
        > record["first_eval"]["eval_accuracy"]
    )
    assert f"On 21 held-out rows, the accuracy went from {record['first_eval']['eval_accuracy']:.0%} to" in outcome.err
    again = anytune.evaluate(keys["out"], data=keys["eval_data"], precision="fp32")
    assert {name: again[name] for name in result} == pytest.approx(result)
    found = record["classifier"]
    assert found["step"] == record["summary"]["result_step"] and sum(rows for *_, rows in found["confusion"]) == 21
    assert len(found["mistakes"]) == round(21 * (1 - result["accuracy"]))
    page = Page(keys["out"] / "report.html")
    assert " ".join(SHOWN.split()) in page.text.partition("Surest mistakes")[2] and "Confusion matrix" in page.text
    assert page.points("eval_accuracy") and not [x for x in page.elements if x["tag"] in ("script", "img")]


def test_exports_checkpoints_and_later_runs_keep_the_classes(keys, tmp_path):
    run, rows = anytune.train(**keys), [{"text": row["text"]} for row in tickets(4, seed=1)] + [{"text": ""}]

    def answers(name, **more):
        return anytune.predict(name, data=rows, precision="fp32", max_new_tokens=4, **more)

    own = answers(run)
    assert own[-1] == {"text": "", "prediction": None, "confidence": None}
    assert answers(anytune.export(run, to="peft", out=tmp_path / "peft")) == own
    uncalibrated = answers(run.path / "checkpoints" / checkpoints_in(run.path)[-1])
    assert [x["prediction"] for x in uncalibrated] == [x["prediction"] for x in own] and uncalibrated != own
    assert not {x["prediction"] for x in answers(run, classify=False)} & set(LABELS)
    fewer = [*tickets(3, labels=["refund"]), {"text": "at sea", "category": "new"}]
    later = anytune.train(**keys | {"init_adapter": run, "data": fewer, "eval_split": None, "out": tmp_path / "later"})
    assert set(classes_of(later.path)["labels"]) == {*LABELS, "new"}
    (run.path / "classes.json").write_text('{"labels": {"a": []}}')
    with pytest.raises(InputError, match=r"classes\.json' is damaged"):
        answers(run)


def test_a_resumed_classifier_has_the_same_temperature(keys, tmp_path):
    keys |= {"epochs": 2, "metrics": "f1", "keep_best": True}
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(4, **keys)
    resumed = anytune.train(**keys, resume=True)
    assert classes_of(resumed.path) == classes_of(whole.path) and resumed.metrics == whole.metrics
    assert classes_of(whole.path)["temperature"] not in (None, 1)


def answered(answers):
    return [{"prompt": f"question {index}", "completion": answer} for index, answer in enumerate(answers)]


@pytest.mark.parametrize(
    ("rows", "more", "labels"),
    [
        (answered(["yes", "no"] * 6), {}, 2),
        (answered(["yes", "yes ", "no"] * 4), {}, 2),
        (answered(list("12345") * 5), {}, 5),
        (answered([str(x) for x in range(20)] * 5), {}, 0),
        (answered([str(x) for x in range(20)] * 5), {"classify": True}, 20),
        (answered(["yes", "no"] * 6 + ["maybe"]), {}, 0),
        (answered(["yes", "no"]) * 6, {}, 0),
        (answered(["yes"] * 12), {}, 0),
        (answered(["yes", "no"] * 6), {"train_on": "all"}, 0),
        (answered(["<think>so</think>yes", "<think>so</think>no"] * 6), {"classify": True}, 0),
        (answered(list("abcdefgh")), {"classify": True}, 0),
        slow(tiny.chats(12), {"classify": True}, 0),
    ],
)
def test_which_answers_are_a_closed_set(command, recipe, tmp_path, rows, more, labels):
    flags = ["--classify"] if more.get("classify") else []
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    outcome = command("data", file, *flags, model=recipe["model"], train_on=more.get("train_on", "assistant"))
    assert outcome.code == 0 and (f"are {labels} labels" in outcome.err if labels else "among which" not in outcome.err)


def test_labels_that_differ_only_in_spelling_are_pointed_out(command, recipe, tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", answered(["Top up", "top_up", "caf\xe9", "cafe\u0301."] * 5))
    told = command("data", file, model=recipe["model"]).err
    assert "'Top up' and 'top_up' are two classes" in told and told.count("are two classes") == 2


def test_an_opening_ends_where_its_label_stands_alone():
    classes = Classes({"a": (1, 2, 3, 9), "b": (1, 2, 4, 9), "c": (1, 9), "d": (5, 6, 7, 9)})
    assert classes.openings == [(1, 2, 3), (1, 2, 4), (1, 9), (5,)]


def test_figures_are_those_worked_out_by_hand():
    """The F1 of a is 4/5 and of b 2/3. c is never predicted and d never expected, and both count as 0."""
    scores = np.log([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7], [0.5, 0.5]])
    found = Classified(scores, list("aaabc"), list("aabbd"))
    assert found.figures() == pytest.approx({"accuracy": 0.6, "f1": (0.8 + 2 / 3) / 4})
    assert found.calibration_error(None) == pytest.approx((0.2 + 0.4 + 0.5) / 5)


def test_the_temperature_undoes_overconfidence_and_a_few_right_rows_give_no_certainty():
    draw, classes = random.Random(0), Classes({label: (index,) for index, label in enumerate("abcd")})
    logits = np.array([[draw.gauss(0, 2) for _ in "abcd"] for _ in range(4000)])
    expected = [draw.choices("abcd", map(math.exp, row))[0] for row in logits]
    found = Classified.of(classes, 3 * logits, expected)
    assert found.temperature() == pytest.approx(3, rel=0.1)
    assert found.calibration_error(found.temperature()) < 0.03 < 0.15 < found.calibration_error(None)
    perfect = Classified.of(classes, 30 * np.eye(4), "abcd")
    assert confidences(perfect.scores, perfect.temperature()) == pytest.approx(24.5 / 25, abs=1e-3)
