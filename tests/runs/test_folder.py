import json

import pytest
import safetensors.torch

import anytune
from anytune.runs import atomic
from anytune.runs.adapter_files import read_adapter
from tests import oracle, tiny


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    atomic.write_bytes(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        atomic.write_bytes(tmp_path / "file", b"new")
    assert list(tiny.files_in(tmp_path).values()) == [b"old"]


def test_what_a_run_writes(recipe):
    run = anytune.train(**recipe, eval_split=0.2, eval_every=2)
    expected = {"adapter_config.json", "adapter_model.safetensors", "recipe.yaml", "run.json", "metrics.jsonl"}
    assert expected | {"tokenizer.json"} <= {file.name for file in run.path.iterdir()}
    lines = tiny.read_jsonl(run.path / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert list(lines[0]) == ["step", "loss", "grad_norm", "lr", "tokens", "target_tokens", "seconds", "peak_bytes"]
    assert ["eval_loss" in line for line in lines] == [False, True, True]
    assert (run.steps, run.loss, run.eval_loss) == (3, lines[-1]["loss"], lines[-1]["eval_loss"])
    record = json.loads((run.path / "run.json").read_bytes())
    assert (record["format_version"], record["summary"]["status"]) == (2, "finished")
    assert (record["data"]["rows"], record["data"]["rows_held_out"]) == (9, 2)
    assert record["plan"]["precision"] == {"value": "fp32", "reason": "as requested"}


def test_overwrite_replaces_the_run_and_keeps_the_users_files(recipe):
    out = anytune.train(**recipe | {"data": tiny.chats(11)}).path
    (out / "notes.txt").write_bytes(b"mine")
    anytune.train(**recipe, overwrite=True, max_steps=1)
    assert len(tiny.read_jsonl(out / "metrics.jsonl")) == 1
    assert (out / "notes.txt").read_bytes() == b"mine"
    assert not (out / "saved_data.jsonl").exists()


def test_a_run_repeated_in_place_keeps_the_rows_that_it_reads(recipe):
    out = anytune.train(**recipe | {"data": tiny.chats(11)}).path
    anytune.train(out / "recipe.yaml", overwrite=True)
    anytune.train(out / "recipe.yaml", overwrite=True, data=out / "saved_*.jsonl")
    assert tiny.read_jsonl(out / "saved_data.jsonl") == tiny.chats(11)


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"init_lora_weights": "pissa"}], ids=str)
def test_an_adapter_that_anytune_would_compute_otherwise_is_refused_by_name(model_folder, tmp_path, options):
    with pytest.raises(anytune.InputError, match=f"uses {next(iter(options))}"):
        read_adapter(oracle.save_adapter(model_folder(), tmp_path, **options))


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({}, ""),
        ({"target_modules": ".*[qk]_proj"}, ""),
        ({"target_modules": ["q_proj"]}, "leave out 'model.layers.0.self_attn.k_proj'"),
        ({"target_modules": "k_proj"}, "leave out 'model.layers.0.self_attn.k_proj'"),
        ({"rank_pattern": {}}, "has rank 2, not 4"),
    ],
)
def test_a_config_that_does_not_match_its_weights_is_refused(model_folder, tmp_path, changes, told):
    oracle.save_adapter(model_folder(), tmp_path, ["q_proj", "k_proj"], rank_pattern={"k_proj": 2})
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")
    if told:
        with pytest.raises(anytune.InputError, match=f"does not match its weights.*{told}"):
            read_adapter(tmp_path)
    else:
        assert len(read_adapter(tmp_path).lora.modules) == 4


def test_an_adapter_that_lacks_a_matrix_is_refused(model_folder, tmp_path):
    file = oracle.save_adapter(model_folder(), tmp_path) / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    del tensors[next(name for name in tensors if "lora_B" in name)]
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(anytune.InputError, match="is damaged"):
        read_adapter(tmp_path)
