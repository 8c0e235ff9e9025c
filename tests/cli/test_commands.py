import io
import json
import math

import pytest

import anytune
from anytune.cli import chat
from anytune.data.examples import Example
from tests import oracle, tiny

LESSONS = [{"prompt": "the ship", "completion": "sails north"}, {"prompt": "gulls", "completion": "at \x1b dawn"}]


@pytest.fixture(scope="module")
def taught(model_folder, tmp_path_factory):
    """A run that has learned the lessons by heart."""
    keys = {"model": model_folder(), "system": "cold", "targets": "all-linear,lm_head", "quantize": "nf4"}
    out = tmp_path_factory.mktemp("taught")
    return anytune.train(**keys, data=LESSONS, out=out, device="cpu", precision="fp32", max_steps=60, lr=5e-3).path


def test_train_prints_its_plan_and_progress_to_stderr_and_its_result_to_stdout(command, recipe):
    outcome = command("train", "--no-shuffle", **recipe)
    assert outcome.code == 0
    assert outcome.out.startswith("Trained 3 steps") and outcome.out.count("\n") == 1
    assert all(text in outcome.err for text in (", in fp32", "step 3/3  loss", "tokens/s", "GiB", "left"))
    assert "\x1b" not in outcome.err and "\r" not in outcome.err
    assert "shuffle: false" in (recipe["out"] / "recipe.yaml").read_text(encoding="utf-8")


def test_data_marks_targets_and_keeps_text_as_text(command, recipe, tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "[bold]a", "completion": "\x1b[2Jb"}, {"text": ""}])
    outcome = command("data", file, model=recipe["model"])
    assert "user\n[bold]a<|end|>\n<|start|>assistant\n[[\\x1b[2Jb<|end|>]]" in outcome.out
    assert "1 row kept, 0 of them cut; 1 dropped" in outcome.out and "line 2: it has no text" in outcome.err


def test_eval_of_a_plain_model_is_transformers_loss_on_the_labels_that_data_shows(command, recipe):
    lines = command("data", recipe["data"], "--json", model=recipe["model"]).out.splitlines()
    examples = [Example("", **json.loads(line)) for line in lines]
    expected = oracle.mean_loss(oracle.base_model(recipe["model"]), examples).item()
    result = json.loads(command("eval", recipe["model"], "--json", data=recipe["data"], precision="fp32").out)
    targets = sum(label != -100 for example in examples for label in example.labels)
    assert result == pytest.approx({"loss": expected, "perplexity": math.exp(expected), "target_tokens": targets}, 1e-5)


def test_exact_match(command, taught, tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [*LESSONS, LESSONS[0] | {"completion": "sails"}])
    assert json.loads(command("eval", taught, "--generate", "--json", data=file).out)["exact_match"] == 2 / 3


def test_chat_answers_as_it_was_taught_and_stops(command, taught):
    assert command("chat", taught, prompt="the ship") == (0, "sails north\n", "")
    assert command("chat", taught, prompt="gulls").out == "at \\x1b dawn\n"
    assert "cut off" in command("chat", taught, prompt="the ship", max_new_tokens=1).err


def test_chat_without_a_prompt_reads_lines_until_they_end(command, taught, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\nthe ship\r\n"))
    assert command("chat", taught).out == "sails north\n"


def test_a_run_from_a_newer_anytune_is_refused(command, recipe):
    recipe["out"].mkdir()
    (recipe["out"] / "run.json").write_bytes(b'{"format_version": 99}')
    assert "newer anytune" in command("chat", recipe["out"]).err


@pytest.mark.slow
def test_the_demo_never_reuses_a_folder(command, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "DEMO_RECIPE", chat.DEMO_RECIPE | {"model": str(model_folder()), "max_steps": 2})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "anytune-demo").mkdir()
    outcome = command("demo")
    assert outcome.code == 0 and "Before training" in outcome.out and "After 2 steps" in outcome.out
    assert (tmp_path / "anytune-demo-2" / "adapter_config.json").exists()
