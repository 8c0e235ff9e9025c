"""The data keys, from the command line to a run and back."""

import decimal
import json

import datasets
import pandas
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import anytune
from tests import tiny
from tests.data.labelling import chat
from tests.tiers import full, slow

TABLE = "Lessons\n\nTopic;Reply;Note\nthe ship;sails north;x\ngulls;at dawn;y\n"
LEARNS = {"targets": "all-linear,lm_head", "max_steps": 60, "lr": 5e-3}
COLUMNS = "prompt=topic,response=reply"


@pytest.fixture
def table(tmp_path):
    (tmp_path / "lessons.csv").write_text(TABLE, encoding="utf-16")
    return tmp_path / "lessons.csv"


@pytest.mark.slow
def test_a_table_trains_with_a_named_template_and_the_run_answers_without_being_told_again(command, recipe, table):
    outcome = command("train", **recipe | LEARNS | {"data": table, "rank": 16}, columns=COLUMNS, chat_template="chatml")
    assert outcome.code == 0
    for told in ("2 rows as the named columns", "not used: Note", "[[sails north<|im_end|>]]", "trainable rows for"):
        assert told in outcome.err
    out = recipe["out"]
    assert command("chat", out, prompt="gulls") == (0, "at dawn\n", "")
    chats = tiny.write_jsonl(table.with_name("chats.jsonl"), [chat("the ship", "sails north")])
    for data in (table, chats):
        assert json.loads(command("eval", out, "--generate", "--json", data=data).out)["exact_match"] == 1
    template = json.loads((out / "run.json").read_bytes())["template"]
    assert template == {"name": "chatml", "stop": ["<|im_end|>"], "system": None}

    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(chat("gulls")["messages"], add_generation_prompt=True)["input_ids"]
    for model in (AutoPeftModelForCausalLM.from_pretrained(out), anytune.load(out, device="cpu")[0]):
        output = model.generate(torch.tensor([prompt]), max_new_tokens=9, eos_token_id=tokenizer.eos_token_id)
        assert tokenizer.decode(output[0, len(prompt) :]) == "at dawn<|im_end|>"
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id


@pytest.mark.slow
def test_a_template_whose_ending_is_no_token_and_whose_variables_are_saved(command, recipe, table, monkeypatch):
    template = table.with_name("own.jinja")
    source = "{% for m in messages %}{{ m.role[0] }}{{ mark }}{{ m.content }}<done>{% endfor %}"
    template.write_text(source + "{% if add_generation_prompt %}a{{ mark }}{% endif %}", encoding="utf-8")
    monkeypatch.chdir(table.parent)
    keys = recipe | LEARNS | {"data": table.name, "rank": 16, "columns": COLUMNS}
    first = anytune.train(**keys, chat_template=template.name, template_args={"mark": "="})
    monkeypatch.chdir(first.path)
    assert anytune.train("recipe.yaml", out=table.parent / "again").loss == first.loss
    template.unlink()
    assert command("chat", first.path, prompt="the ship") == (0, "sails north\n", "")


@pytest.mark.slow
def test_exact_match_leaves_reasoning_aside(command, recipe):
    rows = [chat("gulls", {"content": "at dawn", "reasoning_content": "cold"})]
    run = anytune.train(**recipe | LEARNS | {"data": rows, "rank": 16, "max_steps": 90})
    assert command("chat", run.path, prompt="gulls").out == "<think>\ncold\n</think>\n\nat dawn\n"
    other = tiny.write_jsonl(run.path.parent / "other.jsonl", [chat("gulls", "<think>grey</think>at dawn")])
    assert json.loads(command("eval", run.path, "--generate", "--json", data=other).out)["exact_match"] == 1


def test_a_plain_model_is_not_asked_with_tokens_that_it_lacks(command, model_folder):
    outcome = command("chat", model_folder(vocab_size=len(tiny.tokenizer())), prompt="a", chat_template="chatml")
    assert outcome.code == 2 and "Use the chat template that it was trained with" in outcome.err


@pytest.mark.parametrize(
    "table_of",
    [
        pandas.DataFrame,
        slow(datasets.Dataset.from_list),
        full(lambda rows: datasets.DatasetDict(dev=datasets.Dataset.from_list(rows))),
    ],
    ids=["frame", "Dataset", "DatasetDict"],
)
def test_tables_from_python_train_as_their_rows_do_and_the_recipe_repeats_them(recipe, table_of):
    table, out = table_of(tiny.chats(11)), recipe["out"].parent
    expected = anytune.train(**recipe, max_rows=7).loss
    split = "dev" if isinstance(table, dict) else "train"
    assert anytune.train(**recipe | {"data": table, "out": out / "table"}, split=split, max_rows=7).loss == expected
    assert anytune.train(out / "table" / "recipe.yaml", out=out / "again").loss == expected


@pytest.mark.slow
def test_a_stream_is_read_once_and_saved_as_it_was_trained(recipe):
    once = iter([{"prompt": str(number), "completion": decimal.Decimal("1.50")} for number in range(9)])
    stream = datasets.IterableDataset.from_generator(lambda: once)
    first = anytune.train(**recipe | {"data": stream}, max_rows=5)
    assert (first.path / "saved_data.jsonl").read_text(encoding="utf-8").count("1.50") == 5
    assert anytune.train(first.path / "recipe.yaml", out=first.path.parent / "again").loss == first.loss


def test_the_audit(command, recipe, tmp_path):
    rows = [chat("a", "b"), chat("a", "b"), chat("a", "ship " * 50), chat("c", "d"), {"x": 1}]
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", [chat("c", "d"), chat("e", "f")])
    keys = {"model": recipe["model"], "eval_data": held_out, "max_length": 30}
    counts = "4 rows kept, 1 of them cut; 0 dropped; 1 skipped; 1 duplicate; 2 held out, 1 of them also trained on"
    in_full = command("data", data, "--skip-bad-rows", **keys)
    assert counts in in_full.out and f"12 to 13 tokens |{'#' * 40} 3" in in_full.out
    assert "1 row cut (the longest needs --max-length 64):" in in_full.err
    assert "1 row skipped:" in in_full.err and "rows.jsonl, line 5: its columns" in in_full.err
    in_short = command("train", "--skip-bad-rows", **recipe | keys | {"data": data}).err
    assert counts in in_short and "[[b<|end|>]]" in in_short and "tokens |#" in in_short
    record = json.loads((recipe["out"] / "run.json").read_bytes())["data"]
    assert [record[f"rows_{kind}"] for kind in ("cut", "dropped", "skipped", "duplicate", "shared")] == [1, 0, 1, 1, 1]


def test_trained_tokens_are_green_on_a_terminal(command, recipe, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m[[" in command("data", recipe["data"], model=recipe["model"]).out


def test_a_max_length_that_takes_many_answers_stops_every_command(command, recipe, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b"), *[chat("ship " * 50, "b")] * 5])
    outcomes = [
        command("train", **recipe | {"data": data}, max_length=30),
        command("data", data, model=recipe["model"], max_length=30),
        command("eval", recipe["model"], data=data, max_length=30),
    ]
    assert all(x.code == 2 and "Pass --max-length 64" in x.err for x in outcomes)
    assert "line 6: max_length 30 cuts off" in outcomes[1].err and not recipe["out"].exists()


@pytest.mark.parametrize(
    ("lr", "advice"), [(2.8e-4, "10 times below"), slow(1e-3, None), full(2.8e-2, "10 times above")]
)
def test_advice_on_the_rate(command, recipe, lr, advice):
    told = command("train", **recipe | {"lr": lr}, max_steps=1).err
    assert advice in told if advice else "the usual" not in told
