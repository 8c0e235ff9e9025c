"""A mistake gets one message and exit 2, before any weights load, and changes nothing on disk."""

import shutil

import pytest

from tests import oracle, tiny


def text_file(name, text):
    def write(folder, recipe):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
        return folder / name.partition("/")[0]

    return write


def model_without(pattern):
    def copy(folder, recipe):
        return shutil.copytree(recipe["model"], folder / "partial", ignore=shutil.ignore_patterns(pattern))

    return copy


def adapter_of_another_model(folder, recipe):
    return oracle.save_adapter(tiny.save_model(folder / "other", intermediate_size=40), folder / "adapter")


OWN_CODE = '{"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}'
QUANTISED = '{"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}'
MISTAKES = {
    "missing file": ("data", "nowhere.jsonl", "'nowhere.jsonl' was not found"),
    "missing held-out file": ("eval_data", "nowhere.jsonl", "'nowhere.jsonl' was not found"),
    "empty file": ("data", text_file("empty.jsonl", "\n"), "is empty"),
    "malformed line": ("data", text_file("bad.jsonl", '{"text": "a"}\n{"text": '), "line 2: not valid JSON"),
    "no assistant turn": (
        "data",
        text_file("asks.jsonl", '{"messages": [{"role": "user", "content": "a"}]}'),
        "No row has a trainable token",
    ),
    "every target cut off": ("max_length", 3, "No row has a trainable token"),
    "unknown Hub model": ("model", "nobody/nothing", "Model 'nobody/nothing' is not a folder"),
    "unknown model folder": ("model", "./nothing", "Model './nothing' is not a folder"),
    "no tokenizer": ("model", model_without("tokenizer*"), "tokenizer"),
    "no config": ("model", model_without("config.json"), "has no config.json"),
    "not a causal model": ("model", text_file("t5/config.json", '{"model_type": "t5"}'), "causal language model"),
    "code of its own": ("model", text_file("novel/config.json", OWN_CODE), "--trust-remote-code"),
    "already quantised": ("model", text_file("gptq/config.json", QUANTISED), "already quantised (gptq)"),
    "a revision of a folder": ("revision", "main", "is a folder"),
    "unmatched target": ("targets", "q_proj,v_prj", "'v_prj' matches no linear layer of the model. Did you mean"),
    "used out": ("out", text_file("used/notes.txt", "mine"), "already in use"),
    "out is a file": ("out", text_file("taken", "mine"), "is a file"),
    "not an adapter": ("init_adapter", text_file("notes/a.txt", ""), "has no adapter_config.json"),
    "another model's adapter": ("init_adapter", adapter_of_another_model, "Use the model that the adapter"),
    "bad number": ("lr", "fast", "lr is 'fast'"),
    "huge rank": ("rank", 10**10, "less than or equal to 16384"),
    "undecodable system prompt": ("system", "caf\udce9", "system is"),
    "absent device": ("device", "cuda:99", "is not available"),
}


@pytest.fixture
def refused(command, tmp_path, monkeypatch):
    monkeypatch.setattr("anytune.models.loading.load.lazy_tensors", lambda files: pytest.fail("weights were loaded"))

    def run(*args, **keys):
        before = tiny.files_in(tmp_path), sorted(tmp_path.rglob("*"))
        outcome = command(*args, **keys)
        assert (outcome.code, outcome.out) == (2, "")
        assert (tiny.files_in(tmp_path), sorted(tmp_path.rglob("*"))) == before
        return outcome.err

    return run


@pytest.mark.parametrize("name", MISTAKES)
def test_train(refused, recipe, tmp_path, name):
    key, value, message = MISTAKES[name]
    (line,) = refused("train", **recipe | {key: value(tmp_path, recipe) if callable(value) else value}).splitlines()
    assert line.startswith("Error: ") and message in line


def test_unknown_key_and_flag(refused, recipe, tmp_path):
    assert "Did you mean 'rank'?" in refused("train", text_file("r.yaml", "rnk: 4")(tmp_path, recipe), **recipe)
    assert "--rank" in refused("train", **recipe, rnk=4)


def test_a_mistake_with_overwrite_leaves_the_old_run(refused, recipe, tmp_path):
    text_file("old/run.json", '{"format_version": 1}')(tmp_path, recipe)
    out = text_file("old/adapter_config.json", "{}")(tmp_path, recipe)
    assert "matches no linear layer" in refused("train", "--overwrite", **recipe | {"out": out}, targets="x")


def test_a_models_folder_is_never_a_run_folder(refused, recipe):
    assert "holds a model" in refused("train", "--overwrite", **recipe | {"out": recipe["model"]})


def test_other_commands(refused, recipe):
    assert "pass --model and --data and --out" in refused("train")
    assert "pass --model" in refused("data", recipe["data"])
    assert "pass --data" in refused("eval", recipe["model"])
    assert "was not found" in refused("eval", recipe["model"], data="nowhere.jsonl")
    assert "is not a folder" in refused("chat", "./nothing", prompt="a")
