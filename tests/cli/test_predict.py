"""`anytune predict`, and the same from Python."""

import csv
import datetime
import json
import math

import datasets
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest

import anytune
from anytune.data import writers
from anytune.data.readers.rows import Origin, Row
from anytune.inference.engine.scheduler import Engine
from anytune.inference.prediction import Predictor
from tests import seeing, tiny
from tests.tiers import tiered

CELLS = ["007", "=1+1", ' two "words", \n and 🚢 ', "#N/A", "\x1b_x0041_"]
ROWS = [{"id": cell, "prompt": f"the {word}"} for cell, word in zip(CELLS, tiny.WORDS, strict=False)]


@pytest.fixture
def predict(command, model_folder, tmp_path):
    def run(data, out="out.jsonl", *flags, name=None, code=0, **keys):
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", data) if isinstance(data, list) else data
        keys = {"data": data, "out": tmp_path / out, "max_new_tokens": 4, "precision": "fp32"} | keys
        outcome = command("predict", name or model_folder(), *flags, **keys)
        assert outcome.code == code, outcome.err
        return outcome.err if code else read(tmp_path / out)

    return run


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that reaches an engine."""
    add, prompts = Engine.add, []
    monkeypatch.setattr(Engine, "add", lambda self, x: prompts.append(self.decode(x.prompt)) or add(self, x))
    return prompts


def read(file):
    if file.suffix == ".jsonl":
        return tiny.read_jsonl(file)
    if file.suffix == ".parquet":
        return pyarrow.parquet.read_table(file).to_pylist()
    if file.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(file).active.iter_rows()
        assert not any(cell.data_type in "fe" for row in rows for cell in row)
        plain = lambda x: openpyxl.utils.escape.unescape(x) if isinstance(x, str) else x  # noqa: E731
        return [{name.value: plain(cell.value) for name, cell in zip(names, row, strict=True)} for row in rows]
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("ending", ["jsonl", "csv", "xlsx", "parquet"])
def test_rows_come_back_in_order_with_chats_answers(predict, command, model_folder, tmp_path, ending):
    found = predict(ROWS, f"out.{ending}")
    assert [list(row) for row in found] == [["id", "prompt", "prediction"]] * 5
    assert [{"id": x["id"], "prompt": x["prompt"]} for x in found] == ROWS
    said = command("chat", model_folder(), prompt=ROWS[1]["prompt"], max_new_tokens=4, precision="fp32").out
    assert anytune.notices.printable(found[1]["prediction"]) == said.strip()
    assert {file.name for file in tmp_path.iterdir()} == {"rows.jsonl", f"out.{ending}"}


@pytest.mark.parametrize("text", ["=SUM(A1)", "@x", "+cmd", "-1+2", "\t=1"])
def test_a_models_text_is_never_a_formula(tmp_path, text):
    table = writers.Table({"prediction": {str}}, generated=["prediction"])
    for ending, expected in ((".csv", f"'{text}"), (".xlsx", text)):
        with writers.writing_rows(file := tmp_path / f"out{ending}", table) as write:
            for number, cell in enumerate([text, "-1.5"]):
                write(Row(Origin("row", number), {"prediction": cell}))
        assert [row["prediction"] for row in read(file)] == [expected, "-1.5"]


def test_an_answer_that_excel_cannot_hold_is_refused_and_not_lost(predict, asked, tmp_path, monkeypatch):
    texts = iter(["short", "x" * 40_000, "last"])
    monkeypatch.setattr(Predictor, "_answer", lambda *_: ({"prediction": next(texts)}, False))
    (tmp_path / "out-1.jsonl").touch()
    message = predict(ROWS[:2], "out.xlsx", code=2)
    assert "row 2" in message and "32,767" in message and "to 'out-2.jsonl.progress'" in message
    assert [row["prediction"] for row in read(tmp_path / "out.xlsx")] == ["short"]
    (tmp_path / "out.xlsx.progress").rename(tmp_path / "out-2.jsonl.progress")
    assert [row["prediction"] for row in predict(ROWS[:2], "out-2.jsonl")] == ["short", "x" * 40_000]
    assert len(asked) == 2


def test_typed_cells_keep_their_types(predict, tmp_path):
    frame = pd.DataFrame({"prompt": ["a", "b"], "day": [datetime.datetime(2020, 1, 2)] * 2, "size": [3.14159, None]})
    for ending in ("xlsx", "parquet"):
        getattr(frame, {"xlsx": "to_excel", "parquet": "to_parquet"}[ending])(
            file := tmp_path / f"in.{ending}", index=False
        )
        assert [x | {"prediction": 0} for x in predict(file, f"out.{ending}")] == [
            x | {"prediction": 0} for x in read(file)
        ]
    frame.to_csv(tmp_path / "in.csv")
    assert [row[""] for row in predict(tmp_path / "in.csv", "out.csv")] == ["0", "1"]
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "x": [1.50, {"y": null}]}\n{"prompt": "b", "z": 1}', "ascii")
    assert [json.loads(x["x"] or "0") for x in predict(tmp_path / "in.jsonl", "mixed.parquet")] == [
        [1.5, {"y": None}],
        0,
    ]
    predict(tmp_path / "in.jsonl")
    assert '"x": [1.50, {"y": null}]' in (tmp_path / "out.jsonl").read_text("utf-8")


def typed_table(ids):
    return pyarrow.table(
        {
            "id": pyarrow.array(ids, pyarrow.int8()),
            "prompt": [f"the {tiny.WORDS[x]}" for x in ids],
            "day": [datetime.date(2020, 1, 1 + x) for x in ids],
            "kind": pyarrow.array([f"kind {x}" for x in ids]).dictionary_encode(),
            "note": [b"\xff" if x == 4 else b"text" for x in ids],
        }
    )


@pytest.mark.parametrize("shards", [[range(6)], [range(3), range(3, 6)]])
@pytest.mark.parametrize(("split", "ids"), [("train", [0, 1, 2, 3, 5]), ("train[2:4]", [2, 3])])
def test_a_parquet_row_stays_with_its_own_prediction(predict, tmp_path, monkeypatch, shards, split, ids):
    monkeypatch.setattr(writers, "_PARQUET_ROWS", 2)
    (folder := tmp_path / "data").mkdir()
    for number, shard in enumerate(shards):
        pyarrow.parquet.write_table(typed_table(shard), folder / f"train-{number}.parquet")
    found, rows = predict(folder, "out.parquet", "--skip-bad-rows", split=split), typed_table(ids).to_pylist()
    answers = predict([{"prompt": row["prompt"]} for row in rows])
    assert found == [row | answer for row, answer in zip(rows, answers, strict=True)]
    assert pyarrow.parquet.read_schema(tmp_path / "out.parquet").field("id").type == pyarrow.int8()


def test_files_with_other_types_or_class_names_give_plain_columns(predict, tmp_path):
    for number, names in enumerate([["good", "bad"], ["bad", "good"]]):
        rows = datasets.Dataset.from_dict({"prompt": ["the ship"], "label": [0]})
        rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(tmp_path / f"in-{number}.parquet")
    assert [row["label"] for row in predict(tmp_path / "in-*.parquet", "a.parquet")] == ["good", "bad"]
    for number, ids in enumerate([pyarrow.array([1], pyarrow.int8()), [1000]]):
        pyarrow.parquet.write_table(pyarrow.table({"id": ids, "prompt": ["a"]}), tmp_path / f"in-{number}.parquet")
    assert [row["id"] for row in predict(tmp_path / "in-*.parquet", "b.parquet")] == [1, 1000]


@pytest.mark.parametrize("fields", [[], [("name", pyarrow.string_view())]])
def test_arrow_types_that_parquet_lacks_or_cannot_slice_lose_no_value(predict, tmp_path, fields):
    values = [[{name: word for name, _ in fields}] for word in tiny.WORDS[:3]]
    table = pyarrow.table({"prompt": ["a"] * 3, "x": pyarrow.array(values, pyarrow.list_(pyarrow.struct(fields)))})
    with pyarrow.ipc.new_file(file := tmp_path / "in.arrow", table.schema) as writer:
        writer.write(table)
    assert [row["x"] if fields else json.loads(row["x"]) for row in predict(file, "out.parquet")] == values


def test_questions_nested_in_parquet_get_a_row_each(predict, tmp_path):
    paragraph = {"context": "cold grey water", "qas": [{"question": "What?"}, {"question": "Where?"}]}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([paragraph]), file := tmp_path / "in.parquet")
    assert predict(file, "out.parquet") == predict([paragraph])


def test_embedded_images_stay_images_and_end_a_row_group_early(predict, seeing_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "_PARQUET_CHARACTERS", 1000)
    images = [seeing.picture(seed, 32, 32) for seed in range(3)]
    datasets.Dataset.from_dict({"image": images, "prompt": ["What?"] * 3}).save_to_disk(tmp_path / "d", num_shards=2)
    predict(tmp_path / "d", "out.parquet", name=seeing_folder("idefics3"))
    found = datasets.Dataset(pyarrow.parquet.read_table(file := tmp_path / "out.parquet"))
    assert [row["image"].tobytes() for row in found] == [image.tobytes() for image in images]
    assert pyarrow.parquet.read_metadata(file).num_row_groups == 3


USER, ANSWER = {"role": "user", "content": "the ship"}, {"role": "assistant", "content": "sails"}
CHOICES = {"question": "Which?", "A": "north", "B": "dawn"}
SHAPES = [
    ({"messages": [USER, ANSWER, USER, ANSWER]}, {"messages": [USER, ANSWER, USER]}, {}),
    (
        {"instruction": "Say", "input": "north", "output": "x"},
        {"instruction": "Say", "input": "north"},
        {"alpaca_preamble": True},
    ),
    (
        {"context": "cold grey water", "question": "What?", "answer": "x"},
        {"context": "cold grey water", "question": "What?"},
        {},
    ),
    (
        {"question": "Which?", "choices": ["north", "dawn"], "answer": "B"},
        {"question": "Which?", "choices": ["north", "dawn"]},
        {},
    ),
    ({"a": "the", "b": "ship", "c": "x"}, {"a": "the", "b": "ship"}, {"columns": "prompt={a}: {b},response=c"}),
    (
        {"id": "r1", "review": "the ship sails", "label": "good"},
        {"id": "r1", "review": "the ship sails"},
        {"classify": True},
    ),
    ({"text": "the ship sails", "label": "good"}, {"text": "the ship sails"}, {"classify": True, "system": "Judge."}),
    ({"instruction": "Write", "query": "north"}, {"instruction": "Write"}, {"columns": "response=query"}),
    (CHOICES | {"answer": "B"}, CHOICES | {"answer": None}, {}),
    ({"title": "the ship", "body": "sails", "label": "x"}, {"body": "sails", "title": "the ship"}, {"classify": True}),
    ({"text": "the ship", "team": "north"}, {"text": "the ship", "customer": "at dawn"}, {"classify": True}),
]


@pytest.mark.parametrize(("trained", "new", "keys"), tiered(SHAPES, quick=[6, 7], rest="slow"))
def test_a_row_without_its_answer_is_asked_as_it_was_trained(predict, recipe, asked, trained, new, keys):
    run = anytune.train(**recipe | {"data": [trained] * 3}, **keys)
    anytune.evaluate(run, data=[trained], generate=True, max_new_tokens=1)
    first, second = predict([new], name=run.path), predict([trained], "labelled.jsonl", name=run.path)
    assert asked == asked[:1] * 3 and first[0]["prediction"] == second[0]["prediction"]
    assert ("confidence" in first[0]) == ("classify" in keys)


def test_confidence_is_the_answers_probability(model_folder):
    (row,) = anytune.predict(model_folder(), data=ROWS[:1], classify=True, max_new_tokens=1, precision="fp32")
    loaded = anytune.load(model_folder(), precision="fp32")
    (completion,) = anytune.generate(*loaded, [{"role": "user", "content": ROWS[0]["prompt"]}], max_new_tokens=1)
    assert row["confidence"] == pytest.approx(math.exp(completion.logprobs[0]), abs=1e-5)


@pytest.mark.parametrize("ending", tiered(["csv", "xlsx", "parquet", "jsonl"], quick=["csv"], slow=["xlsx"]))
def test_an_interrupted_file_keeps_its_rows_and_goes_on(predict, asked, tmp_path, monkeypatch, ending):
    sampled, answered, out = {"temperature": 1, "seed": 3}, Predictor.answered, f"out.{ending}"
    expected = predict(ROWS, f"whole.{ending}", **sampled)

    def interrupted(*args):
        yield from (pair for pair, _ in zip(answered(*args), range(2), strict=False))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Predictor, "answered", interrupted)
        assert "has 2 of 5 rows" in predict(ROWS, out, code=130, **sampled)
    assert read(tmp_path / out) == expected[:2]
    with (tmp_path / f"{out}.progress").open("ab") as file:
        file.write(b'[{"prediction": "half a li')
    before = tiny.files_in(tmp_path)
    assert "other settings" in predict(ROWS, out, code=2) and tiny.files_in(tmp_path) == before
    asked.clear()
    assert (
        predict(ROWS, out, "--overwrite", **sampled) == expected
        and len(asked) == 3
        and not list(tmp_path.glob("*.progress"))
    )


def test_blank_and_bad_rows_keep_their_places(predict):
    rows = [{"prompt": " "}, {"prompt": "the ship " * 200}, {"prompt": "a"}, {"prompt": None}]
    assert "line 2" in predict(rows, code=2)
    assert [row["prediction"] is None for row in predict(rows, "out.jsonl", "--skip-bad-rows")] == [
        True,
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("ending", ["csv", "xlsx"])
def test_a_tables_blank_rows_keep_their_places_and_its_values_their_digits(predict, model_folder, tmp_path, ending):
    frame, file = pd.DataFrame({"prompt": ["é", None, "b"], "size": [3.14159, None, 2]}), tmp_path / f"in.{ending}"
    if ending == "csv":
        frame.to_csv(file, index=False, encoding="utf-8-sig")
    else:
        frame.to_excel(file, index=False)
        (book := openpyxl.load_workbook(file)).active["B2"].number_format = "0.00"
        book.save(file)
    found = predict(file)
    assert [row["prediction"] is None for row in found] == [False, True, False] and float(found[0]["size"]) == 3.14159
    assert next(iter(predict(file, "out.csv")[0])).startswith("\ufeff") == (ending == "csv")
    assert anytune.predict(model_folder(), data=frame, max_new_tokens=1)["prediction"].isna().tolist() == [0, 1, 0]


def test_mistakes_are_found_before_the_weights_load_and_nothing_changes(predict, tmp_path, monkeypatch):
    monkeypatch.setattr("anytune.inference.trained_model.load_model", None)
    (tmp_path / "mine.csv").write_bytes(b"mine")
    (schema := tmp_path / "schema.json").write_bytes(b'{"type": "thing"}')
    for rows, out, flags, cause in (
        (ROWS, "mine.csv", [], "exists"),
        (ROWS, "rows.jsonl", ["--overwrite"], "is also the data"),
        (ROWS, "out.txt", [], "should end in"),
        (ROWS, "no/out.csv", [], "does not exist"),
        (ROWS, "out.csv", ["--json-schema", schema], "cannot be used"),
        (ROWS, "out.csv", ["--columns", "prompt=promt"], "promt"),
        ([{"prompt": "a", "prediction": "b"}], "out.csv", [], "already has 'prediction'"),
        ([{"left": "cold grey water", "right": "the ship sails"}], "out.csv", [], "--columns prompt="),
        ([{"prompt": "a", "id": "x" * 40_000}], "out.xlsx", [], "32,767"),
        # Excel's escape of each of these has seven characters.
        ([{"prompt": "a", "id": "\x1b" * 5_000}], "out.xlsx", [], "32,767"),
    ):
        assert cause in predict(rows, out, *flags, code=2)
    assert "part of the data" in predict(tmp_path / "*.jsonl", code=2)
    assert {x.name for x in tmp_path.iterdir()} == {"mine.csv", "schema.json", "rows.jsonl"}
    assert (tmp_path / "mine.csv").read_bytes() == b"mine"


def test_answers_in_a_schema(predict, tmp_path):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    (file := tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    for row in predict(ROWS, json_schema=file, max_new_tokens=200, temperature=1, seed=0):
        assert list(map(type, json.loads(row["prediction"]))) == [bool, bool]


def test_python_gets_back_what_it_gave(predict, model_folder, command, tmp_path):
    expected, keys = predict(ROWS), {"max_new_tokens": 4, "precision": "fp32"}
    frame = pd.DataFrame(ROWS, index=list("vwxyz"))
    found = anytune.predict(model_folder(), data=frame, **keys)
    assert found.to_dict("records") == expected and list(found.index) == list("vwxyz") and "prediction" not in frame
    assert anytune.predict(model_folder(), data=pyarrow.Table.from_pylist(ROWS), **keys).to_pylist() == expected
    assert anytune.predict(model_folder(), data=ROWS, **keys) == expected
    with pytest.raises(anytune.InputError, match="Did you mean 'quantize'"):
        anytune.predict(model_folder(), data=ROWS, quantise="nf4")

    data = tiny.write_jsonl(tmp_path / "chats.jsonl", rows := tiny.chats(3))
    printed = command("eval", model_folder(), "--json", "--generate", data=data, **keys).out
    assert anytune.evaluate(model_folder(), data=rows, generate=True, **keys) == json.loads(printed)
