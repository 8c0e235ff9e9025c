"""Mistakes, failures and interruptions: each is told, and none leaves half an export or harms a file."""

import errno
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerFast

import anytune
from anytune.exports import adapter as peft_format
from anytune.exports import merged
from anytune.exports.destination import Destination
from anytune.exports.merging import Merge
from tests import tiny
from tests.exports import cases


def test_mistakes_exit_2_with_one_message_and_change_nothing(command, peft_adapter, model_folder, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "README.md").write_bytes(b"Mine.")
    before = tiny.files_in(tmp_path)
    mistakes = {
        "Did you mean 'merged'": {"to": "merge"},
        "--quant does not apply": {"to": "peft", "quant": "f16"},
        "Smaller types need --to gguf": {"quant": "q4_k_m"},
        "only --to gguf-adapter takes": {"base": "base.gguf"},
        "'base.gguf' is not a file": {"to": "gguf-adapter", "base": "base.gguf"},
        "Use the model that the adapter was trained on": {"base": model_folder(**cases.GPT2)},
        "holds no export": {"out": tmp_path / "mine"},
        "is in use": {"out": peft_adapter},
        "is a file": {"out": tmp_path / "mine" / "README.md" / "out"},
        "--out is empty": {"out": ""},
        "not a repository's id": {"push": "a/b/c"},
        "a model with no adapter": {"run": model_folder()},
    }
    for words, keys in mistakes.items():
        keys = {"run": peft_adapter, "to": "merged", "out": tmp_path / "new" / "out"} | keys
        result = command("export", keys.pop("run"), "--overwrite", **keys)
        assert (result.code, result.out, result.err.count("\n")) == (2, "", 1) and words in result.err
    assert tiny.files_in(tmp_path) == before and not (tmp_path / "new").exists()


def test_the_loaders_refusals_name_the_flags_of_export(peft_adapter, model_folder, tmp_path):
    """`export` rewords these messages by their text, so each is provoked through the loader that writes it."""
    file = peft_adapter / "adapter_config.json"
    config, moved = json.loads(file.read_bytes()), "has moved, name it with --base"
    (tmp_path / "empty").mkdir()
    refusals = [
        (None, None, "does not name its base. Pass it with --base"),
        (str(tmp_path / "gone"), None, moved),
        (str(tmp_path / "empty"), None, moved),
        (str(model_folder()), peft_adapter, "holds an adapter, and --base takes a model"),
        (str(model_folder()), file, "holds an adapter, not a model. --base takes a model"),
    ]
    for named, base, words in refusals:
        file.write_text(json.dumps(config | {"base_model_name_or_path": named}), "utf-8")
        with pytest.raises(anytune.InputError, match=words) as refusal:
            cases.export(peft_adapter, base=base)
        assert "--model" not in str(refusal.value) and "--init-adapter" not in str(refusal.value)


def test_help_and_a_mistyped_kind_need_no_torch():
    code = (
        "import sys, anytune, anytune.cli.commands\n"
        "try: anytune.export('run', to='merge', out='out')\n"
        "except anytune.InputError: sys.exit('torch' in sys.modules)\n"
        "sys.exit(3)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_overwrite_removes_only_what_an_export_wrote(peft_adapter, tmp_path):
    out = cases.export(peft_adapter, "peft")
    with pytest.raises(anytune.InputError, match="pass --overwrite"):
        cases.export(peft_adapter)
    with pytest.raises(anytune.InputError, match="would replace what is exported"):
        cases.export(out, overwrite=True)
    manifest = json.loads((out / "export.json").read_bytes())
    manifest["files"].append("../adapter/adapter_config.json")
    (out / "export.json").write_text(json.dumps(manifest), "utf-8")
    (out / "config.json").write_bytes(b"Mine.")
    before = tiny.files_in(tmp_path)
    with pytest.raises(anytune.InputError, match=r"config\.json' is in the way"):
        cases.export(peft_adapter, overwrite=True)
    assert tiny.files_in(tmp_path) == before
    (out / "config.json").rename(out / "notes.txt")
    cases.export(peft_adapter, overwrite=True)
    assert (out / "notes.txt").read_bytes() == b"Mine." and (peft_adapter / "adapter_config.json").exists()
    listed = json.loads((out / "export.json").read_bytes())["files"]
    assert {x.name for x in out.iterdir()} == {*listed, "export.json", "notes.txt"} and "config.json" in listed
    with pytest.raises(anytune.InputError, match="would replace the base"):
        cases.export(peft_adapter, base=out, overwrite=True)


def test_a_full_disk_or_ctrl_c_leaves_the_earlier_export_whole(peft_adapter, monkeypatch):
    before = tiny.files_in(out := cases.export(peft_adapter, "peft"))

    def fill(folder, tensors):
        (folder / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def interrupt(source, target, move=Path.replace):
        if target == out / "config.json":
            raise KeyboardInterrupt
        return move(source, target)

    usage = shutil.disk_usage(out)._replace(free=1 << 20)
    for owner, name, stand_in, error, words in [
        (shutil, "disk_usage", lambda path: usage, anytune.InputError, "has 1 MiB free"),
        (merged, "write_shards", fill, anytune.TrainingError, "its disk is full"),
        (Path, "replace", interrupt, KeyboardInterrupt, None),
    ]:
        with monkeypatch.context() as patch, pytest.raises(error, match=words):
            patch.setattr(owner, name, stand_in)
            cases.export(peft_adapter, overwrite=True)
        assert tiny.files_in(out) == before


def test_a_killed_export_does_not_block_the_next_and_a_running_one_does(peft_adapter, tmp_path):
    running = Destination(str(tmp_path / "out"), overwrite=False)
    with running.staged():
        with pytest.raises(anytune.InputError, match="being written by another export"):
            cases.export(peft_adapter, "peft")
        assert running.staging.is_dir()
    running.staging.mkdir(parents=True)
    (running.staging / "left.safetensors").touch()
    assert not list(cases.export(peft_adapter, "peft").rglob("left.*"))


def doubling_merge(patch, merge=Merge.__init__):
    def doubled(self, base, lora):
        merge(self, base, replace(lora, modules={name: replace(x, b=2 * x.b) for name, x in lora.modules.items()}))

    patch.setattr(Merge, "__init__", doubled)


def damaging_disk(patch, write=merged.write_shards):
    def damaged(folder, tensors):
        (file,) = write(folder, tensors)
        file.write_bytes(file.read_bytes()[:-4] + bytes(4))

    patch.setattr(merged, "write_shards", damaged)


def rounding_the_update_away(patch):
    patch.setattr(merged, "stochastically_rounded", lambda name, weight, dtype: weight)


def losing_the_template(patch, save=PreTrainedTokenizerFast.save_pretrained):
    def lossy(self, folder):
        save(self, folder)
        (folder / "chat_template.jinja").unlink()

    patch.setattr(PreTrainedTokenizerFast, "save_pretrained", lossy)


def forgetting_rslora(patch):
    patch.setattr(peft_format, "_folded", lambda subject: replace(subject.lora, rslora=False))


@pytest.mark.parametrize(
    ("to", "sabotage"),
    [
        *(("merged", x) for x in (doubling_merge, damaging_disk, rounding_the_update_away)),
        *(("peft", x) for x in (losing_the_template, forgetting_rslora)),
    ],
)
def test_a_faulty_export_exits_1_and_is_not_kept(command, model_folder, tmp_path, monkeypatch, to, sabotage):
    adapter = cases.adapter(model_folder(dtype=torch.bfloat16), tmp_path / "adapter", use_rslora=True, lora_alpha=0.01)
    sabotage(monkeypatch)
    result = command("export", adapter, to=to, out=tmp_path / "new" / "out")
    assert (result.code, result.out) == (1, "") and "The export is not the trained model" in result.err
    assert not (tmp_path / "new").exists()


def test_an_unfinished_run_exports_with_a_notice(command, recipe):
    run = anytune.train(**recipe).path
    record = json.loads((run / "run.json").read_bytes())
    record["summary"]["status"] = "interrupted"
    (run / "run.json").write_text(json.dumps(record), "utf-8")
    result = command("export", run, to="merged", out=run / "merged")
    assert result.code == 0 and "did not finish (interrupted)" in result.err
    assert result.out.startswith(f"Exported to {run / 'merged'}\nVerified: KL divergence") and "Note" not in result.out
