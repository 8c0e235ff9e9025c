"""A caller who sends only a question gets the prompt of training, in transformers and in llama.cpp."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import anytune
from anytune.data.chat.named import ALPACA_PREAMBLES
from anytune.data.encoder import Encoder
from anytune.exports.companions import as_trained
from anytune.exports.gguf.files import GgufFile
from anytune.exports.gguf.tokenizer import Prompts, chat_of
from tests import tiny
from tests.exports import cases, gguf_cases, llama_cpp
from tests.tiers import grid

without_llama_cpp = gguf_cases.without_llama_cpp

AWKWARD = "\"Ho\" 'x' {{ 7 * 7 }} {% generation %} %} {# c #} \\n \\\u00e9 \u4e16 \U0001f6a2 \x1b[1m\r\n\t<|x|>\u2028."
NO_SYSTEM = "{{ raise_exception('No system role') if messages[0].role == 'system' else '' }}" + tiny.CHATML
TEMPLATES = {
    "plain": tiny.CHATML,
    "no system role": NO_SYSTEM,
    "its own default": "{{ '<|start|>system\nHelp.<|end|>\n' if messages[0].role != 'system' else '' }}" + tiny.CHATML,
    "only parts": tiny.CHATML.replace("{{ m.content }}", "{% for x in m.content %}{{ x.text }}{% endfor %}"),
    "an indented start": "  {% set unused = 1 %}\n\n" + tiny.CHATML,
    "no generation prompt": tiny.CHATML.partition("{% if add")[0] + "\n",
}
QUESTION = {"role": "user", "content": "Why?"}


def asked(tokenizer, *messages, **options):
    return tokenizer.apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True, **options)


def in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def in_training(template, system):
    return Prompts(Encoder(tiny.tokenizer(template))).text(chat_of(system, "Why?"))


def template_of(out):
    if (out / "model.gguf").exists():
        return GgufFile(out / "model.gguf").metadata["tokenizer.chat_template"]
    return (out / "chat_template.jinja").read_text("utf-8")


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_text_is_the_default_and_a_callers_own_system_prompt_wins(name):
    tokenizer, form = tiny.tokenizer(TEMPLATES[name]), in_parts if name == "only parts" else dict
    exported = {"chat_template": as_trained(tokenizer, TEMPLATES[name], AWKWARD)}
    assert asked(tokenizer, form(QUESTION), **exported) == in_training(TEMPLATES[name], AWKWARD)
    own = form({"role": "system", "content": "Mine."})
    assert asked(tokenizer, own, form(QUESTION), **exported) == in_training(TEMPLATES[name], "Mine.")


def test_a_system_prompt_is_folded_into_a_question_that_comes_in_parts():
    template = NO_SYSTEM.replace("{{ m.content }}", "{% for x in m.content %}{{ x.text or '[image]' }}{% endfor %}")
    tokenizer = tiny.tokenizer(template.replace("x.text or '[image]'", "'[image]' if x.type == 'image' else x.text"))
    exported = {"chat_template": as_trained(tokenizer, tokenizer.chat_template, "Be brief.")}
    assert "user\nBe brief.\n\nWhy?<" in asked(tokenizer, in_parts(QUESTION), **exported)
    picture = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}
    assert "user\nBe brief.\n\n[image]Why?<" in asked(tokenizer, picture, **exported)


@grid(systems=["aaa", "aab"], quick=["aaa"])
def test_a_system_prompt_that_the_rows_share_is_in_every_export(recipe, tmp_path, without_llama_cpp, systems):
    pairs = zip(systems, tiny.chats(3), strict=True)
    rows = [{"messages": [{"role": "system", "content": x}, *chat["messages"]]} for x, chat in pairs]
    run, system = anytune.train(**recipe | {"data": rows}).path, "a" if systems == "aaa" else None
    for to in ("merged", "peft", "gguf", "gguf-adapter") if system else ("merged", "gguf"):
        out = anytune.export(run, to=to, out=tmp_path / to)
        assert asked(tiny.tokenizer(template_of(out)), QUESTION) == in_training(tiny.CHATML, system)
        assert (out / "system.txt").exists() == bool(system)
        if to.startswith("gguf"):
            assert ('SYSTEM """a"""' in (out / "Modelfile").read_text("utf-8")) == bool(system)


@pytest.mark.slow
def test_an_older_runs_shared_prompt_is_read_from_its_data_or_its_record(recipe, tmp_path):
    rows = [{"messages": [{"role": "system", "content": "Be brief."}, *x["messages"]]} for x in tiny.chats(3)]
    run = anytune.train(**recipe | {"data": tiny.write_jsonl(recipe["data"], rows)}).path
    record = json.loads((run / "run.json").read_bytes())
    record["files"].remove("system.txt")
    (run / "system.txt").unlink()
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}), "utf-8")
    assert (cases.export(run, "peft") / "system.txt").read_bytes() == b"Be brief.\n"
    recipe["data"].unlink()
    assert (anytune.export(run, to="peft", out=tmp_path / "again") / "system.txt").read_bytes() == b"Be brief.\n"


@pytest.mark.slow
def test_an_export_of_an_export_has_one_default_and_evaluates_as_its_run(recipe, output_of, tmp_path):
    (template := tmp_path / "template.jinja").write_text(NO_SYSTEM, "utf-8")
    run = anytune.train(**recipe, system="Be {% generation %} brief.", chat_template=str(template), max_steps=1).path
    first = anytune.export(run, to="peft", out=tmp_path / "first")
    losses = [json.loads(output_of("eval", x, "--json", "--data", recipe["data"]))["loss"] for x in (run, first)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    assert template_of(anytune.export(first, to="merged", out=tmp_path / "same")) == template_of(first)
    other = anytune.export(first, to="merged", out=tmp_path / "other", system="Other.")
    assert asked(AutoTokenizer.from_pretrained(other), QUESTION) == in_training(NO_SYSTEM, "Other.")
    assert "brief" not in template_of(other)


def test_a_processors_template_and_one_for_tools_get_the_default_too(model_folder, tmp_path):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    tiny.tokenizer({"default": tiny.CHATML, "tool_use": "Tools. " + tiny.CHATML}).save_pretrained(base)
    (base / "preprocessor_config.json").write_bytes(b"{}")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATES["only parts"]}), "utf-8")
    out = cases.export(cases.adapter(base, tmp_path / "adapter"), system="Be brief.")
    tokenizer, expected = AutoTokenizer.from_pretrained(out), in_training(tiny.CHATML, "Be brief.")
    assert asked(tokenizer, QUESTION, chat_template="tool_use") == "Tools. " + expected
    assert asked(tokenizer, in_parts(QUESTION), **json.loads((out / "chat_template.json").read_bytes())) == expected


@grid(has_preamble=[True, False], quick=[True], rest="slow")
def test_the_card_gives_alpacas_wording_where_it_was_trained(recipe, command, tmp_path, has_preamble):
    rows = [{"instruction": "the ship", "input": "", "output": "sails"}]
    run = anytune.train(**recipe | {"data": rows}, alpaca_preamble=has_preamble).path
    result = command("export", run, to="peft", out=tmp_path / "peft")
    again = anytune.export(tmp_path / "peft", to="merged", out=tmp_path / "merged")
    wording = f"{ALPACA_PREAMBLES[0]}\n\n### Instruction:\n{{instruction}}\n\n### Response:\n"
    assert (wording in (again / "README.md").read_text("utf-8")) == ("Alpaca's wording" in result.err) == has_preamble


@llama_cpp.needed
@pytest.mark.parametrize("to", ["gguf", "gguf-adapter"])
@grid(name=TEMPLATES, slow=["no system role"])
def test_llama_server_writes_the_system_prompt_for_a_client_that_sends_none(tmp_path, name, to):
    base = gguf_cases.save_model(tmp_path / "base", tiny.tokenizer(TEMPLATES[name]))
    written = gguf_cases.export(gguf_cases.save_adapter(base, tmp_path / "a"), tmp_path / "out", to, system=AWKWARD)
    gguf_cases.export(base, tmp_path / "out/base")
    with llama_cpp.serving(*llama_cpp.flags_of(written)) as server:
        for question in (QUESTION, in_parts(QUESTION)):
            assert server.prompt([question]) == in_training(TEMPLATES[name], AWKWARD)
        own = {"role": "system", "content": "Mine."}
        assert server.prompt([own, QUESTION]) == in_training(TEMPLATES[name], "Mine.")
