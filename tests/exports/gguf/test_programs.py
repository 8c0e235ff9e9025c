"""What a GGUF export says of a template that the real llama.cpp cannot run."""

import json

import pytest

import anytune
from anytune.data.chat import named
from tests import tiny
from tests.exports import gguf_cases as cases
from tests.exports import llama_cpp
from tests.tiers import grid, tiered

pytestmark = llama_cpp.needed

LISTS_TOOLS = "{% if tools %}{{ tools | map('tojson') | join }}{% endif %}" + tiny.CHATML


@grid(to=["gguf", "gguf-adapter"], slow=["gguf"])
def test_a_template_that_fails_with_tools_is_not_called_verified(command, tmp_path, to):
    adapter = cases.save_adapter(cases.save_model(tmp_path / "base", tiny.tokenizer(LISTS_TOOLS)), tmp_path / "adapter")
    result, cause = command("export", adapter, to=to, out=tmp_path / "out"), "cannot run the chat template with tools"
    assert result.code == 0 and "Verified" not in result.out and cause in result.out
    assert cause in (tmp_path / "out/README.md").read_text("utf-8")
    assert cause in json.loads((tmp_path / "out/export.json").read_bytes())["unverified"]


@pytest.mark.parametrize(
    "start",
    tiered(
        ["{{ messages | map('tojson') | join }}", "{{ '\\u00e9' }}", "{{ 'Only here.' if documents is none else '' }}"],
        slow=[0],
    ),
    ids=["fails", "does not parse", "differs"],
)
def test_a_template_with_which_llama_cpp_cannot_chat_as_trained_is_refused(command, tmp_path, start):
    base = cases.save_model(tmp_path / "base", tiny.tokenizer(start + tiny.CHATML))
    result = command("export", base, to="gguf", out=tmp_path / "out")
    assert result.code == 2 and "cannot run the chat template as it was trained" in result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_run_that_stored_the_older_named_template_exports_one_that_takes_tools(recipe, command, tmp_path):
    file = anytune.train(**recipe, chat_template="chatml", max_steps=1).path / "chat_template.jinja"
    file.write_text(file.read_text("utf-8").replace(named._TOOL_LIST, named._OLD_TOOL_LIST), "utf-8")
    assert "map('tojson')" in file.read_text("utf-8")
    assert "Verified" in command("export", file.parent, to="gguf", out=tmp_path / "out").out
    tool = {"type": "function", "function": {"name": "sound", "description": "Finds the depth", "parameters": {}}}
    with llama_cpp.serving("-m", tmp_path / "out/model.gguf") as server:
        assert "Finds the depth" in server.prompt([{"role": "user", "content": "How deep?"}], tools=[tool])
