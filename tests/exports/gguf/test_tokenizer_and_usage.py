"""Tokens, templates and the Modelfile. The expected texts were confirmed with Ollama 0.24."""

import re
from types import SimpleNamespace

import pytest
from gguf import TokenType
from transformers import GenerationConfig

from anytune.data.chat.choice import set_template
from anytune.data.chat.named import FORMATS, literal
from anytune.data.encoder import Encoder
from anytune.exports.gguf.tokenizer import Prompts, stops_of, tokenization_notes, tokenization_of, vocabulary_metadata
from anytune.exports.gguf.usage import go_literal, make_modelfile, turn_markup_of
from tests import tiny
from tests.exports import gguf_cases as cases


def described(tokenizer, own_stops=None):
    prompts = Prompts(Encoder(tokenizer))
    subject = SimpleNamespace(vocab_size=len(tokenizer), generation_config=GenerationConfig(eos_token_id=own_stops))
    return prompts, tokenization_of(prompts), stops_of(prompts.encoder, subject)


def modelfile(tokenizer, system=None):
    prompts, tokenization, stops = described(tokenizer)
    return make_modelfile({"FROM": "./model.gguf"}, prompts, tokenization, tokenization, stops, system, 2048)


def metadata_of(tokenizer, size=None):
    metadata = vocabulary_metadata(*described(tokenizer), size or len(tokenizer), "llama")
    return {key.removeprefix("tokenizer.").removeprefix("ggml."): value for key, value in metadata.items()}


def test_a_whole_modelfile():
    assert modelfile(tiny.tokenizer(), "Be brief.").text.splitlines() == [
        "FROM ./model.gguf",
        r'TEMPLATE """{{- if .System }}{{ "<|start|>system\n" }}{{ .System }}{{ "<|end|>\n<|start|>user\n" }}',
        r'{{- else }}{{ "<|start|>system\nBe brief.<|end|>\n<|start|>user\n" }}',
        "{{- end }}",
        '{{- $last := "none" }}',
        "{{- range .Messages }}",
        '{{- if eq .Role "assistant" }}',
        r'{{- "<|end|>\n<|start|>assistant\n" }}{{ .Content }}{{ $last = .Role }}',
        '{{- else if ne .Role "system" }}',
        r'{{- if eq $last "assistant" }}{{ "<|end|>\n<|start|>user\n" }}',
        r'{{- else if ne $last "none" }}{{ "\n\n" }}',
        "{{- end }}{{ .Content }}{{ $last = .Role }}",
        "{{- end }}",
        "{{- end }}",
        r'{{- if ne $last "assistant" }}{{ "<|end|>\n<|start|>assistant\n" }}{{ end }}"""',
        'SYSTEM """Be brief."""',
        'PARAMETER stop "<|end|>"',
        "PARAMETER num_ctx 2048",
        "PARAMETER repeat_penalty 1",
    ]


# As a Go literal, and whether SYSTEM can hold it.
HOSTILE = {
    'Say """ twice """': (r"Say \x22\x22\x22 twice \x22\x22\x22", False),
    '"quoted"': (r"\x22quoted\x22", False),
    'a """\nFROM ./b\nSYSTEM """c': (r"a \x22\x22\x22\nFROM ./b\nSYSTEM \x22\x22\x22c", False),
    "\x1b[31mred\r\n\u00a0\U0001f6a2": (r"\u001b[31mred\u000d\n\u00a0\U0001f6a2", False),
    "x\nFROM ./y\nPARAMETER temperature 9": (r"x\nFROM ./y\nPARAMETER temperature 9", True),
    "{{ .Prompt }} {{- end }}": ("{{ .Prompt }} {{- end }}", True),
    'C:\\new\\"x\\': (r"C:\\new\\\x22x\\", True),
    ' two "" \t caf\u00e9\n': (r" two \x22\x22 \t caf\u00e9\n", True),
}


def keywords_of(text):
    """Ollama ends a quoted value at the first three quotes that white space follows."""
    return [line.split()[0] for line in re.sub(r'(?s)""".*?"""(?=\s)', "", text).splitlines()]


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_users_text_stays_text(text):
    (escaped, fits), usual = HOSTILE[text], ["PARAMETER"] * 3
    assert go_literal(text) == f'"{escaped}"'
    as_system = modelfile(tiny.tokenizer(), text)
    assert rf'{{{{- else }}}}{{{{ "<|start|>system\n{escaped}<|end|>' in as_system.text
    assert keywords_of(as_system.text) == ["FROM", "TEMPLATE", *["SYSTEM"] * fits, *usual]
    assert (f'SYSTEM """{text}"""\n' in as_system.text) == fits == (not as_system.notes)
    in_template = modelfile(tiny.tokenizer(f"{{{{ {literal(text)} }}}}{tiny.CHATML}")).text
    assert f'"{escaped}<|start|>' in in_template and keywords_of(in_template) == ["FROM", "TEMPLATE", *usual]


@pytest.mark.parametrize("name", FORMATS)
def test_each_named_template_can_be_restated(name):
    tokenizer, turns = tiny.tokenizer(None, adds_bos=True), ["one", "two", "three"]
    set_template(tokenizer, name, None)
    messages = [{"role": role, "content": x} for role, x in zip(("user", "assistant", "user"), turns, strict=True)]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert turn_markup_of(Prompts(Encoder(tokenizer)), None).prompt(None, turns) == expected
    # Ollama adds the BOS token itself.
    assert expected.startswith("<s>") and "<s>" not in modelfile(tokenizer).text


def test_a_template_that_cannot_be_restated_is_left_out():
    made = modelfile(tiny.tokenizer(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")))
    assert not made.has_template and keywords_of(made.text)[:3] == ["FROM", "#", "PARAMETER"]
    assert "does not write the same text around each turn" in made.notes[0]


def test_a_system_prompt_that_the_template_trims_is_written_as_trained():
    made = modelfile(tiny.tokenizer(tiny.CHATML.replace("m.content", "m.content | trim")), " Be brief.\n")
    assert r"system\nBe brief.<|end|>" in made.text and "SYSTEM" not in keywords_of(made.text)
    assert "trims the white space" in made.notes[0]


def test_a_spelled_ending_is_a_stop_parameter():
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>", "<over>"))
    assert 'PARAMETER stop "<over>"\n' in modelfile(tokenizer).text
    assert "answers end with the text '<over>'" in described(tokenizer)[2].notes()[0]


def test_trained_stops_come_before_the_checkpoints():
    stops = described(cases.byte_level(*cases.SPLITTERS["gpt-2"]), own_stops=[0, 2])[2]
    assert list(stops.tokens.values()) == ["</s>", "<|end|>", "<s>", "<|start|>"]
    assert list(stops.metadata.values()) == [1, 3, 0] and "may not stop at <|start|>" in stops.notes()[0]


@pytest.mark.parametrize(
    ("template", "tokenizer_adds", "file_adds"),
    [(cases.WITH_BOS, True, True), (cases.WITH_BOS, False, False), (tiny.CHATML, True, False), (None, True, True)],
    ids=["both", "the template", "the tokenizer", "no template"],
)
def test_llama_cpp_adds_a_bos_token_only_where_training_had_it(template, tokenizer_adds, file_adds):
    assert metadata_of(tiny.tokenizer(template, tokenizer_adds))["add_bos_token"] is file_adds


def test_token_types_padding_and_named_templates():
    tokenizer = cases.sentence_piece("never", {"default": cases.WITH_BOS, "tool-use": tiny.CHATML})
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    tokenizer.add_tokens(["sextant"])
    metadata = metadata_of(tokenizer, len(tokenizer) + 2)
    types = dict(zip(metadata["tokens"], map(TokenType, metadata["token_type"]), strict=True))
    assert len(types) == len(metadata["scores"]) == len(tokenizer) + 2
    tokens = ("<|end|>", "<0x0A>", "\u2581\u2581", "<think>", "sextant", metadata["tokens"][-1])
    assert [types[x].name for x in tokens] == ["CONTROL", "BYTE", "NORMAL", "USER_DEFINED", "USER_DEFINED", "UNUSED"]
    assert (metadata["chat_template"], metadata["chat_template.tool_use"]) == (cases.WITH_BOS, tiny.CHATML)


def test_variables_that_llama_cpp_would_override_are_fixed():
    tokenizer = tiny.tokenizer("{{ date_string }} {{ enable_thinking }}" + tiny.CHATML)
    set_template(tokenizer, None, {"date_string": "1 May", "enable_thinking": False})
    options = {"tokenize": False, "date_string": "today", "enable_thinking": True}
    messages, template = [{"role": "user", "content": "Hi"}], metadata_of(tokenizer)["chat_template"]
    assert tokenizer.apply_chat_template(messages, chat_template=template, **options).startswith("1 May False<|start|>")


def test_where_sentence_piece_gets_its_spaces():
    tokenizations = {name: described(cases.sentence_piece(*x))[1] for name, x in cases.SENTENCE_PIECES.items()}
    assert [(x.adds_spaces, x.prefix) for x in tokenizations.values()] == [
        *((False, ""), (False, ""), (False, " ")),
        *[(True, "")] * 4,
    ]
    assert not any(x.mismatch for x in tokenizations.values())
    assert (
        tokenizations["Phi-3's"].model_name("run") == "run (Phi-3)"
        and tokenizations["Gemma's"].model_name("phi3") == "phi 3"
    )


def test_tokens_that_llama_cpp_cannot_match_are_told_of():
    for tokenizer, mismatch in (
        (cases.sentence_piece("always", cases.WITH_BOS.replace("<|start|>", "<|start|> ")), "puts a space after every"),
        (cases.sentence_piece("never", cases.WITH_BOS, rstrip=True), "white space beside <|end|>"),
    ):
        prompts, tokenization, _ = described(tokenizer)
        assert mismatch in tokenization_notes(tokenization, prompts)[0]
