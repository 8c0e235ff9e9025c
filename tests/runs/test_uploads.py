"""What leaves the machine when a run folder is uploaded as it is."""

import json
import shutil
import subprocess

import pytest
import torch

import anytune
from anytune.runs.trained_recipe import read_system
from tests import oracle, tiny
from tests.resuming import stop_after
from tests.tiers import grid

SECRET, SYSTEM = "the harbour code", "Be brief."
ROWS = [{"prompt": f"{SECRET} {word}", "completion": f"{word} {SECRET}"} for word in tiny.WORDS[:8]]

pytestmark = pytest.mark.skipif(shutil.which("git") is None, reason="needs git")


def sent_from(folder):
    """The Hub applies a .gitignore as git does."""
    git = ["git", f"--git-dir={folder.with_name('git')}", f"--work-tree={folder}"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    listed = subprocess.run(
        [*git, "ls-files", "--others", "--exclude-per-directory=.gitignore"],
        check=True,
        capture_output=True,
        cwd=folder,
    )
    return {name: (folder / name).read_bytes() for name in listed.stdout.decode().splitlines()}


@grid(method=["lora", "full"], quick=["lora"], rest="slow")
def test_no_row_and_no_path_is_sent_and_what_is_sent_is_the_trained_model(recipe, tmp_path, command, method):
    keys = recipe | {"data": ROWS, "eval_data": ROWS[:2], "system": SYSTEM, "samples": 1, "log_to": "tensorboard"}
    start = oracle.save_adapter(recipe["model"], tmp_path / "start")
    run = anytune.train(**keys | ({"init_adapter": start} if method == "lora" else {"method": "full"}))
    sent = sent_from(run.path)
    weights = (
        {"adapter_config.json", "adapter_model.safetensors"}
        if method == "lora"
        else {"config.json", "model.safetensors"}
    )
    beside = {"chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "system.txt"}
    assert sent.keys() == weights | beside | {".gitignore", "metrics.jsonl"}
    # PEFT finds a base that is a folder by this path alone.
    base = json.dumps(str(recipe["model"])).encode()
    for name, content in sent.items():
        rest = content.replace(base, b"") if name == "adapter_config.json" else content
        assert SECRET.encode() not in rest and tmp_path.parent.name.encode() not in rest, name
    (copy := tmp_path / "downloaded").mkdir()
    for name, content in sent.items():
        (copy / name).write_bytes(content)
    answers = [command("chat", x, prompt="the ship", max_new_tokens=8, device="cpu") for x in (run.path, copy)]
    assert answers[0].out == answers[1].out and answers[1].code == 0 and read_system(copy) == SYSTEM
    if method == "lora":
        ids, ours = torch.arange(9)[None], anytune.load(run.path, precision="fp32", device="cpu")[0]
        assert tiny.relative_error(ours(ids).logits, oracle.adapted_model(recipe["model"], copy)(ids).logits) < 1e-5


def test_a_users_own_gitignore_keeps_its_lines_and_gains_the_runs_once(recipe):
    recipe["out"].mkdir()
    (recipe["out"] / ".gitignore").write_bytes(b"*.log")
    (recipe["out"] / "job.log").write_bytes(b"")
    (recipe["out"] / "README.md").write_bytes(b"")
    stop_after(1, **recipe, resume=True)
    first, sent = (recipe["out"] / ".gitignore").read_bytes(), sent_from(recipe["out"])
    assert first.startswith(b"*.log\n") and "README.md" in sent and not sent.keys() & {"job.log", "run.json"}
    assert (anytune.train(**recipe, overwrite=True).path / ".gitignore").read_bytes() == first
