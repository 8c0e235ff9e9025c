"""`eval --predictions`, and sampling in `chat`."""

import json
import shutil

import pytest

from anytune.inference.engine.scheduler import Engine
from tests import tiny

ROWS = [{"prompt": prompt, "completion": "é"} for prompt in ("cold grey water at dawn", "the \x1b\u2028 ship", "gulls")]


@pytest.fixture
def evaluate(command, model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return lambda file, data=data: command(
        "eval", model_folder(), "--json", data=data, predictions=file, max_new_tokens=2, precision="fp32"
    )


def test_predictions_are_chats_answers_in_the_order_of_the_rows(evaluate, command, model_folder, tmp_path):
    file = tmp_path / "out.jsonl"
    assert json.loads(evaluate(file).out)["exact_match"] == 0
    lines = tiny.read_jsonl(file)
    said = command("chat", model_folder(), prompt="gulls", max_new_tokens=2, precision="fp32").out.strip()
    assert [line["prompt"] for line in lines] == [row["prompt"] for row in ROWS] and "é" in file.read_text("utf-8")
    assert lines[2].pop("origin").endswith("rows.jsonl, line 3")
    assert lines[2] == {"prompt": "gulls", "expected": "é", "prediction": said, "match": False, "finished": False}
    data = tiny.write_jsonl(tmp_path / "same.jsonl", [{"prompt": "gulls", "completion": said}])
    assert json.loads(evaluate(file, data).out)["exact_match"] == 1
    assert [line["match"] for line in tiny.read_jsonl(file)] == [True]


def test_predictions_replace_nothing_else_and_are_checked_first(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr("anytune.inference.trained_model.load_model", None)
    (tmp_path / "notes.txt").write_bytes(b"mine")
    earlier = tiny.write_jsonl(tmp_path / "earlier.jsonl", [{"origin": "x", **ROWS[0]}])
    before = tiny.files_in(tmp_path)
    for file, data, cause in (
        (earlier, tmp_path / "earl*.jsonl", "is also the data"),
        (tmp_path / "notes.txt", earlier, "does not hold predictions"),
        (tmp_path, earlier, "is a folder"),
        (tmp_path / "no" / "such.jsonl", earlier, "cannot be written"),
        (tmp_path / "new.jsonl", tmp_path / "absent.jsonl", "absent.jsonl"),
    ):
        outcome = evaluate(file, data)
        assert outcome.code == 2 and cause in outcome.err
    assert tiny.files_in(tmp_path) == before


def test_ctrl_c_keeps_every_answer_so_far(evaluate, tmp_path, monkeypatch):
    answers = Engine.completions

    def interrupted(*args):
        yield from (pair for pair in answers(*args) if pair[0] != 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(Engine, "completions", interrupted)
    outcome = evaluate(tmp_path / "out.jsonl")
    assert outcome.code == 130 and "answers to 2 of 3 rows" in outcome.err
    assert [line["origin"][-1] for line in tiny.read_jsonl(tmp_path / "out.jsonl")] == ["1", "3"]


def test_max_new_tokens_without_generate_is_told_of(command, model_folder, recipe):
    assert "does nothing" in command("eval", model_folder(), data=recipe["data"], max_new_tokens=2).err


@pytest.mark.slow
def test_a_seed_repeats_an_answer_whatever_the_checkpoint_asks_for(command, model_folder, tmp_path):
    def chat(folder=None, **keys):
        return command("chat", folder or model_folder(), prompt="the ship", max_new_tokens=6, **keys).out

    greedy, sampled = chat(), chat(temperature=1.5, seed=1)
    assert greedy != sampled != chat(temperature=1.5, seed=2) and chat(temperature=1.5, top_k=1) == greedy
    opinionated = shutil.copytree(model_folder(), tmp_path / "model")
    settings = {"do_sample": True, "temperature": 0.1, "top_k": 2, "repetition_penalty": 50.0, "eos_token_id": 2}
    (opinionated / "generation_config.json").write_text(json.dumps(settings), encoding="ascii")
    assert (chat(opinionated), chat(opinionated, temperature=1.5, seed=1)) == (greedy, sampled)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--temperature {value}" for value in ("-1", "nan", "inf")),
        *(f"--temperature 1 {flag}" for flag in ("--top-p 0", "--top-p 1.1", "--top-p nan", "--top-k 0")),
        *("--top-p 0.9", "--top-k 5", "--seed 0"),
    ],
)
def test_bad_or_idle_sampling_flags_are_refused(command, flags):
    outcome = command("chat", "no-such-model", *flags.split())
    assert outcome.code == 2 and outcome.err.startswith(f"Error: {flags.split()[-2]} ")


def test_a_file_that_only_starts_like_predictions_is_kept(recipe, command, tmp_path):
    flights = tiny.write_jsonl(tmp_path / "flights.jsonl", [{"origin": "LHR", "destination": "JFK"}])
    outcome = command("eval", recipe["model"], data=recipe["data"], predictions=flights)
    assert outcome.code == 2 and tiny.read_jsonl(flights) == [{"origin": "LHR", "destination": "JFK"}]


def test_a_row_whose_last_answer_lies_past_the_context_is_left_out(recipe, command, tmp_path):
    turns = [{"role": role, "content": "the ship sails north"} for role in ("user", "assistant")]
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"messages": turns * 40}, {"messages": turns}])
    outcome = command(
        "eval", recipe["model"], data=data, predictions=tmp_path / "p.jsonl", max_new_tokens=2, max_length=256
    )
    assert outcome.code == 0 and "exact_match leaves out 1 row" in outcome.err
    assert [line["origin"][-6:] for line in tiny.read_jsonl(tmp_path / "p.jsonl")] == ["line 2"]
