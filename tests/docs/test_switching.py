"""The commands and programs in docs/switching work."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

from anytune.cli.commands import app
from tests.recipe.theirs import AXOLOTL, TORCHTUNE

PAGES = {page.stem: page.read_text(encoding="utf-8") for page in Path(__file__).parents[2].glob("docs/switching/*.md")}


@pytest.mark.parametrize("page", ["torchtune", "axolotl", "fastchat", "unsloth"])
def test_commands_parse_and_their_recipes_resolve(command, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_lora.yaml").write_text(TORCHTUNE, encoding="utf-8")
    (tmp_path / "qlora.yml").write_text(AXOLOTL, encoding="utf-8")
    commands = typer.main.get_command(app).commands
    lines = re.findall(
        r"(?m)(?:^|`)anytune ((?:train|plan|recipe|data|chat|export) [^`\n>]*)", PAGES[page].replace("\\\n", "")
    )
    assert len(lines) >= 3
    for name, *arguments in map(shlex.split, lines):
        commands[name].make_context(name, list(arguments))
        if name in ("train", "plan", "recipe"):
            assert command("recipe", *arguments).code == 0, arguments


@pytest.mark.parametrize("page", ["fastchat", "unsloth"])
def test_the_flags_in_a_tables_last_column_exist(page):
    commands = typer.main.get_command(app).commands.values()
    known = {name for command in commands for parameter in command.params for name in parameter.opts}
    cells = [line.split("|")[-2] for line in PAGES[page].splitlines() if line.startswith("| ")]
    flags = set(re.findall(r"--[\w-]+", " ".join(cells)))
    assert flags and flags <= known


@pytest.mark.parametrize("page", ["unsloth", "liger"])
def test_python_lines_give_a_model_that_trains(page, model_folder):
    (code,) = re.findall(r"(?s)```python\n(import anytune.*?)```", PAGES[page])
    exec(code, names := {"name": str(model_folder())})
    model = names["model"].train()
    ids = torch.arange(3, 19, device=model.device)[None]
    output = model(input_ids=ids, labels=ids)
    output.loss.backward()
    # Only the fast path leaves out the logits.
    assert output.logits is None and any(x.grad is not None and x.grad.any() for x in model.parameters())
