"""Entries of `data` with keys of their own, and ranges of rows."""

import json
import re
from collections import Counter

import datasets
import pytest
import yaml

import anytune
from anytune.data.mixing import find_parts, read_parts
from anytune.data.readers.rows import ReadOptions
from anytune.errors import InputError
from anytune.recipe.files import make_recipe
from tests import preferences, tiny
from tests.resuming import outcome_of, record_of, stop_after
from tests.runs.reports import Page


@pytest.fixture
def mix(tmp_path):
    first = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"a {n}", "completion": f"A{n}"} for n in range(20)])
    second = tiny.write_jsonl(tmp_path / "b.jsonl", [{"ask": f"b {n}", "say": f"B{n}"} for n in range(30)])
    columns = {"prompt": "ask", "response": "say"}
    return [{"path": first, "weight": 0.5}, {"path": str(second), "weight": 2.5, "max_rows": 10, "columns": columns}]


@pytest.mark.parametrize("rows", ["[:10%]", "[25%:75%]", "[-30%:]", "[3:7]", "[-5:-2]", "[40:]", "[:]"])
def test_a_range_has_the_rows_that_datasets_gives(tmp_path, rows):
    file = str(tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"row {n}"} for n in range(45)]))
    (wanted,) = datasets.ReadInstruction.from_spec(f"train{rows}").to_absolute({"train": 45})
    sources, parts = find_parts([file], f"train{rows}", None, held_out=False)
    found = [item.fields["text"] for _, item in read_parts(sources, parts, lambda _: ReadOptions())]
    assert found == [f"row {n}" for n in range(wanted.from_, wanted.to)]


def test_weights_repeat_rows_and_held_out_rows_stay_apart(mix, recipe, command):
    entries = [json.dumps(entry, default=str) for entry in mix]
    flags = {"model": recipe["model"], "eval_split": 0.2}
    lines = map(json.loads, command("data", *entries, "--json", **flags).out.splitlines())
    answers = Counter(re.search(r"[AB]\d+", tiny.tokenizer().decode(line["input_ids"]))[0] for line in lines)
    assert Counter((answer[0], times) for answer, times in answers.items()) == {("A", 1): 8, ("B", 2): 4, ("B", 3): 4}
    shown = command("data", *entries, **flags).out
    assert "a.jsonl: 8 rows at weight 0.5 make 8" in shown and "b.jsonl: 8 rows at weight 2.5 make 20" in shown
    assert "; 4 held out" in shown and "; 2 held out" in shown and "6 held out, 0 of them also trained on" in shown


def test_each_source_has_its_held_out_loss_and_the_run_repeats(mix, recipe, tmp_path):
    held_out = [{"path": mix[0]["path"], "split": "train[-3:]"}, mix[1] | {"weight": 1, "split": "train[90%:]"}]
    keys = recipe | {"data": mix, "eval_data": held_out, "batch_size": 16}
    run = anytune.train(**keys | {"out": tmp_path / "whole"})
    for name, data in (("loss/a.jsonl", held_out[0]), ("loss/b.jsonl", held_out[1]), ("loss", held_out)):
        assert anytune.evaluate(run, data=data, precision="fp32")["loss"] == pytest.approx(run.metrics[name])
    assert Page(run.path / "report.html").points("eval_loss/b.jsonl")
    assert yaml.safe_load((run.path / "recipe.yaml").read_bytes())["data"][1] == mix[1]
    stop_after(1, **keys)
    assert outcome_of(anytune.train(out=keys["out"], resume=True).path) == outcome_of(run.path)
    with pytest.raises(InputError, match="data now gives other rows"):
        anytune.train(**keys | {"data": [mix[0], mix[1] | {"weight": 2}]}, resume=True)
    (answer,) = anytune.predict(run, data=[{"ask": "b 1", "note": "by its source's columns"}], max_new_tokens=1)
    assert "prediction" in answer


def test_pairs_stay_whole_under_a_weight(recipe, tmp_path):
    files = [tiny.write_jsonl(tmp_path / f"{seed}.jsonl", preferences.pairs(6, seed=seed)) for seed in (0, 1)]
    run = anytune.train(**recipe | {"data": [{"path": files[0], "weight": 1.5}, files[1]], "eval_split": 0.3})
    assert record_of(run.path)["data"]["rows"] == 10 and {"loss/0.jsonl", "loss/1.jsonl"} <= run.metrics.keys()


def test_rows_with_a_path_column_stay_rows_but_in_a_recipe_file(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("data: [{path: a.csv, prompt: body, response: reply}]")
    with pytest.raises(InputError, match="in data, an entry has no key 'prompt'"):
        make_recipe(file, {})
    rows = [{"path": "a.py", "text": "pass"}]
    assert make_recipe(None, {"data": rows}).data == tuple(rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": 0}, "an entry's weight should be greater than 0"),
        ({"wieght": 2}, "no key 'wieght', only path, weight"),
        ({"split": "train[:200%]"}, "an entry's split should be a split's name"),
        ({"split": "test"}, "there are no splits in"),
        ({"split": "train[50:]"}, "Source 'b.jsonl' gives no row"),
        ({"columns": {"prompt": "aks", "response": "say"}}, "aks"),
    ],
)
def test_mistakes_in_an_entry_are_named(mix, recipe, change, message):
    with pytest.raises(InputError, match=message):
        anytune.train(**recipe | {"data": [mix[0], mix[1] | change]})
