"""`eval` and `chat` ask a model as it was trained, and `eval` says which rows it was trained on."""

import json
import shutil
from datetime import datetime

import pytest

import anytune
from anytune import InputError
from anytune.data.chat.named import with_preamble
from anytune.inference.engine.scheduler import Engine
from tests import tiny
from tests.tiers import tiered

ROWS = [{"prompt": f"ship {number}", "completion": "sails north and gulls follow"} for number in range(12)]
ALPACA = [{"instruction": row["prompt"], "output": "north"} for row in ROWS[:4]]


@pytest.fixture
def evaluate(command):
    def run(name, data, **keys):
        outcome = command("eval", name, "--json", data=data, precision="fp32", **keys)
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out) | {"notes": outcome.err}

    return run


@pytest.fixture
def prompt_in_chat(command, monkeypatch):
    """The text that the model is given."""
    add, prompts = Engine.add, []

    def watched(engine, request):
        prompts.append(tiny.tokenizer().decode(request.prompt))
        return add(engine, request)

    def run(name, *flags, **keys):
        outcome = command("chat", name, *flags, prompt="gulls", max_new_tokens=1, **keys)
        assert outcome.code == 0, outcome.err
        return prompts[-1]

    monkeypatch.setattr(Engine, "add", watched)
    return run


def test_eval_takes_the_held_out_split_unless_one_is_named(recipe, evaluate, tmp_path):
    (folder := tmp_path / "data").mkdir()
    tiny.write_jsonl(folder / "train.jsonl", ROWS[:8])
    tiny.write_jsonl(folder / "test.jsonl", ROWS[7:])
    run = anytune.train(**recipe | {"data": folder}).path
    result, named = evaluate(run, folder), evaluate(run, folder, split="train")
    assert result["loss"] == evaluate(run, folder / "test.jsonl")["loss"]
    assert [(x["rows"], x["rows_trained_on"]) for x in (result, named)] == [(5, 1), (8, 8)]
    assert "was trained on 1 of these 5 rows" in result["notes"]


@pytest.mark.full
def test_trained_rows_are_known_whatever_the_flags_and_the_date(recipe, evaluate, tmp_path, monkeypatch):
    (template := tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + tiny.CHATML, encoding="ascii")

    class Earlier(datetime):
        now = classmethod(lambda cls: datetime(2001, 2, 3))

    monkeypatch.setattr("anytune.training.job.datetime", Earlier)
    run = anytune.train(**recipe | {"data": ROWS[:8]}, chat_template=str(template)).path
    (run / "saved_data.jsonl").unlink()
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[5:])
    for keys in ({}, {"max_length": 25}, {"system": "Be brief."}, {"chat_template": "vicuna"}):
        assert evaluate(run, data, **keys)["rows_trained_on"] == 3
    unseen = evaluate(run, tiny.write_jsonl(data, ROWS[8:]))
    assert unseen["rows_trained_on"] == 0 and "trained on" not in unseen["notes"]


@pytest.mark.full
def test_rows_that_eval_split_held_out_and_those_of_an_earlier_run(recipe, evaluate, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    first = anytune.train(**recipe | {"data": data}, eval_split=0.25, save_every=1).path
    checkpoint = max((first / "checkpoints").iterdir())
    second = anytune.train(**recipe | {"out": tmp_path / "second"}, init_adapter=first).path
    assert [evaluate(name, data)["rows_trained_on"] for name in (first, checkpoint, second)] == [9, 9, 9]


@pytest.mark.full
def test_an_earlier_runs_rows_are_known_under_any_wording_and_never_said_to_be_none(recipe, evaluate, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [*ROWS[:3], *(row | {"input": "at dawn"} for row in ALPACA)])
    first = anytune.train(**recipe | {"data": data}, alpaca_preamble=True).path
    keys = recipe | {"out": tmp_path / "second", "init_adapter": first, "overwrite": True}
    assert evaluate(anytune.train(**keys, system="New.", chat_template="vicuna").path, data)["rows_trained_on"] == 7
    (first / "trained_rows.bin").unlink()
    unknown = evaluate(anytune.train(**keys).path, data)
    assert "rows_trained_on" not in unknown and "are not at hand" in unknown["notes"]


@pytest.mark.slow
def test_a_run_without_digests_has_its_data_read_again(recipe, evaluate, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    run = anytune.train(**recipe | {"data": data}, eval_split=0.25).path
    (run / "trained_rows.bin").unlink(missing_ok=True)
    longer = tiny.write_jsonl(tmp_path / "longer.jsonl", [*ROWS, *ALPACA])
    assert evaluate(run, longer)["rows_trained_on"] == 9
    assert evaluate(run, data.rename(tmp_path / "moved.jsonl"))["rows_trained_on"] == 9
    shutil.copy(longer, data)
    unknown = evaluate(run, data)
    assert "rows_trained_on" not in unknown and "are not at hand" in unknown["notes"]


@pytest.mark.parametrize(
    "keys", tiered([{}, {"max_length": 40}, {"max_length": 40, "long_text": "cut"}], quick=[1]), ids=str
)
def test_eval_cuts_rows_as_training_did(model_folder, recipe, evaluate, tmp_path, keys):
    text = " ".join(tiny.WORDS * 170)
    data = tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "a", "completion": text}, {"text": text[:400]}])
    model = model_folder(max_position_embeddings=2**17)
    run = anytune.train(**recipe | {"model": model, "data": data}, eval_data=data, max_steps=1, **keys)
    result = evaluate(run.path, data)
    assert result["loss"] == pytest.approx(run.eval_loss, abs=1e-5)
    assert (result["target_tokens"] > 2200) == (not keys)


def test_chat_has_the_system_prompt_that_the_rows_shared(recipe, prompt_in_chat, tmp_path):
    run = anytune.train(**recipe | {"data": [row | {"system": "Be brief."} for row in ROWS]}, save_every=1).path
    uploaded = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("run.json", "recipe.yaml"))
    for name in (run, max((run / "checkpoints").iterdir()), uploaded):
        assert prompt_in_chat(name).startswith("<|start|>system\nBe brief.<|end|>")
    assert prompt_in_chat(run, system="Sing.").startswith("<|start|>system\nSing.<|end|>\n<|start|>user")


@pytest.mark.full
def test_an_empty_system_prompt_asks_with_none(recipe, prompt_in_chat, evaluate, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    run = anytune.train(**recipe, system="Be brief.").path
    merged = anytune.export(run, to="merged", out=tmp_path / "merged", precision="fp32")
    bare = anytune.export(run, to="merged", out=tmp_path / "bare", system="", precision="fp32")
    for name, keys in ((run, {"system": ""}), (merged, {"system": ""}), (bare, {})):
        assert prompt_in_chat(name, **keys).startswith("<|start|>user")
    without = evaluate(bare, data)["loss"]
    assert evaluate(run, data, system="")["loss"] == pytest.approx(without, abs=1e-5) != evaluate(run, data)["loss"]


@pytest.mark.slow
def test_an_empty_system_turn_that_was_trained_is_asked_with(recipe, prompt_in_chat):
    run = anytune.train(**recipe, system="", empty_system_turn=True).path
    assert prompt_in_chat(run).startswith("<|start|>system\n<|end|>")
    assert prompt_in_chat(run, system="").startswith("<|start|>user")


@pytest.mark.parametrize(
    ("rows", "keys", "is_worded"),
    tiered(
        [
            (ALPACA, {}, True),
            (ALPACA, {"alpaca_preamble": False}, False),
            (ROWS, {}, False),
            (ROWS, {"columns": "instruction=prompt,response=completion"}, True),
            (ROWS, {"columns": "prompt=completion,response=prompt"}, False),
        ],
        quick=[0],
    ),
)
def test_chat_asks_with_alpacas_preamble_if_training_did(recipe, prompt_in_chat, tmp_path, rows, keys, is_worded):
    run = anytune.train(**recipe | {"data": rows, "alpaca_preamble": True} | keys).path
    uploaded = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("run.json", "recipe.yaml"))
    for name in (run, uploaded):
        assert f"user\n{with_preamble('gulls') if is_worded else 'gulls'}<|end|>" in prompt_in_chat(name)


@pytest.mark.slow
def test_a_checkpoint_away_from_its_run_is_asked_as_it_was_trained(recipe, prompt_in_chat, evaluate, tmp_path):
    run = anytune.train(**recipe, system="Be brief.", chat_template="vicuna", max_length=60, save_every=1).path
    checkpoint = max((run / "checkpoints").iterdir())
    stray = shutil.copytree(checkpoint, tmp_path / "stray")
    assert prompt_in_chat(stray) == prompt_in_chat(checkpoint)
    assert evaluate(stray, recipe["data"])["loss"] == evaluate(checkpoint, recipe["data"])["loss"]
    assert anytune.load(stray, device="cpu")[1].chat_template == anytune.load(run, device="cpu")[1].chat_template


@pytest.mark.full
def test_such_a_checkpoint_is_refused_if_only_its_run_knows_its_template(recipe, command, prompt_in_chat, tmp_path):
    first = anytune.train(**recipe, chat_template="vicuna").path
    run = anytune.train(**recipe | {"out": tmp_path / "second"}, init_adapter=first, save_every=1).path
    stray = shutil.copytree(max((run / "checkpoints").iterdir()), tmp_path / "stray")
    outcome = command("chat", stray, prompt="gulls")
    assert outcome.code == 2 and "pass --chat-template" in outcome.err
    assert prompt_in_chat(stray, chat_template="vicuna") == prompt_in_chat(run)


def test_a_changed_base_or_adapter_is_refused_unless_it_is_meant(recipe, command, evaluate, tmp_path):
    def spoil(file):
        file.write_bytes(file.read_bytes()[:-400] + bytes(400))

    base = shutil.copytree(recipe["model"], tmp_path / "base")
    run = anytune.train(**recipe | {"model": base}).path
    spoil(base / "model.safetensors")
    outcome = command("eval", run, data=recipe["data"])
    assert outcome.code == 2 and "has changed since training" in outcome.err
    with pytest.raises(InputError, match=r"has changed since training.*load_adapter"):
        anytune.load(run, device="cpu")
    assert "has other weights" in evaluate(run, recipe["data"], model=base)["notes"]
    spoil(run / "adapter_model.safetensors")
    outcome = command("chat", run, model=recipe["model"], prompt="a")
    assert outcome.code == 2 and "is not as the run wrote it" in outcome.err
    record = json.loads((run / "run.json").read_bytes())
    (run / "run.json").write_text(json.dumps({k: x for k, x in record.items() if k != "checksums"}), encoding="ascii")
    assert command("chat", run, model=recipe["model"], prompt="a", max_new_tokens=1).code == 0
