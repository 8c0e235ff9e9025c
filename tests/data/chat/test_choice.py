"""Choosing a template and its variables."""

import pytest

from anytune import InputError
from anytune.data.chat.choice import portable_template, set_template
from anytune.data.chat.named import FORMATS, source_of
from anytune.recipe.files import make_recipe
from tests import tiny
from tests.data.labelling import SOURCES, chat, dataset_of, marked, runs_of, tool_chat
from tests.tiers import tiered

WRITTEN = {
    "plain": "<s>System:\nS\nUser:\na\nAssistant:\n[the<|end|>]\n",
    "zephyr": "<s><|system|>\nS<|end|>\n<|user|>\na<|end|>\n<|assistant|>\n[the<|end|>]\n",
    "mistral": "<s>[INST] S\n\na [/INST][ the<|end|>]",
    "llama2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\na [/INST][ the<|end|>]",
    "vicuna": "<s>S USER: a ASSISTANT:[ the<|end|>]",
    "alpaca": "<s>S\n\n### Instruction:\na\n\n### Response:\n[the<|end|>]\n\n",
}


@pytest.mark.parametrize("name", WRITTEN)
def test_a_named_template(name):
    assert marked(chat("a", "the"), name=name.upper(), system="S", adds_bos=True) == WRITTEN[name]


@pytest.mark.parametrize(("name", "published"), [("chatml", "smollm2"), ("llama3", "llama3"), ("gemma", "gemma3")])
def test_a_named_template_writes_what_the_published_one_does_with_tokens_of_its_own(name, published):
    tokenizer, row = tiny.tokenizer(adds_bos=name != "chatml"), chat("a", "b", "c", "d")
    (example,) = dataset_of([row], tokenizer, name=name, system="S").examples
    messages = [{"role": "system", "content": "S"}, *row["messages"]]
    assert example.input_ids == tokenizer.apply_chat_template(messages, chat_template=SOURCES[published])["input_ids"]
    assert example.labels.count(tokenizer.eos_token_id) == 2 and tokenizer.eos_token == FORMATS[name].tokens[-1]


@pytest.mark.parametrize("name", tiered(FORMATS, quick=[0, 1, 7]))
def test_every_named_template_knows_tools(name):
    tokenizer = tiny.tokenizer()
    (example,) = dataset_of([tool_chat()], tokenizer, name=name).examples
    call, answer = (text.strip() for trained, text in runs_of(example, tokenizer) if trained)
    assert call.startswith("<tool_call>")
    assert answer == "<think>\n\n</think>\n\n" * FORMATS[name].reasons + "REPLY1" + tokenizer.eos_token
    assert all(text in tokenizer.decode(example.input_ids) for text in ("Tells the weather", "RESULT"))


def test_the_bare_template_adds_only_the_end_token():
    assert marked(chat("a:", "the", "b:", "at"), name="bare", system="S.") == "S.a:[the<|end|>]b:[at<|end|>]"


def test_a_system_prompt_before_the_assistants_greeting():
    row = {"messages": [{"role": "assistant", "content": "the"}]}
    assert marked(row, name="mistral", system="S") == "[INST] S [/INST][ the<|end|>]"


def test_a_model_without_a_template_gets_the_plain_one():
    assert marked(chat("a", "b"), template=None) == "User:\na\nAssistant:\n[b<|end|>]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_in_a_file(tmp_path, encoding):
    (tmp_path / "own.jinja").write_text(tiny.CHATML, encoding=encoding, newline="\r\n")
    assert marked(chat("a", "b"), template=None, name=str(tmp_path / "own.jinja")) == marked(chat("a", "b"))


def test_a_name_that_is_no_template(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'chatml'"):
        marked(chat("a", "b"), name="chatlm")
    with pytest.raises(InputError, match="should be a Jinja template"):
        marked(chat("a", "b"), name=str(tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(1))))


def test_a_model_with_a_template_for_tools_uses_it_for_rows_that_have_some():
    templates = {"default": tiny.CHATML, "tool_use": SOURCES["qwen2_5"]}
    assert marked(chat("a", "b"), templates) == marked(chat("a", "b"))
    assert marked(tool_chat(), templates) == marked(tool_chat(), SOURCES["qwen2_5"])


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("enable_thinking=False", {"enable_thinking": False}),
        ("a=1, b=x, y,c=null", {"a": 1, "b": "x, y", "c": None}),
        (
            '{"a": {"b": ["%} {{ 7 * 7 }} \\" \\\\ \\n \U0001f600"]}}',
            {"a": {"b": ['%} {{ 7 * 7 }} " \\ \n \U0001f600']}},
        ),
    ],
)
def test_template_args_become_defaults_that_render_as_transformers_variables_do(given, values):
    source, messages = "\n" + "".join(f"{{{{ {name} }}}};" for name in values), chat("a")["messages"]
    tokenizer = tiny.tokenizer(source)
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **values)
    set_template(tokenizer, None, make_recipe(None, {"template_args": given}).template_args)
    assert tokenizer.apply_chat_template(messages, tokenize=False) == expected
    assert "other" in tokenizer.apply_chat_template(messages, tokenize=False, **dict.fromkeys(values, "other"))


def test_template_args_move_the_header():
    thinking, direct = (
        marked(chat("a", "b"), SOURCES["qwen3"], arguments=x) for x in (None, {"enable_thinking": False})
    )
    assert "[<think>\n\n</think>\n\nb<|im_end|>]" in thinking and "</think>\n\n[b<|im_end|>]" in direct


def test_a_misspelled_variable_is_refused_and_one_that_the_template_has_nothing_like_is_reported(capsys):
    with pytest.raises(InputError, match=r"does not read\. Did you mean 'enable_thinking'"):
        marked(chat("a", "b"), SOURCES["qwen3"], arguments={"enable_thinkng": False})
    assert marked(chat("a", "b"), arguments={"enable_thinking": False}) == marked(chat("a", "b"))
    assert "'enable_thinking', which the chat template has no use for" in capsys.readouterr().err


def test_a_tokenizer_that_renders_in_a_way_of_its_own_is_followed():
    tokenizer = tiny.tokenizer()

    class Prefacing(type(tokenizer)):
        def apply_chat_template(self, messages, *args, **options):
            return "!" * ("ship" in str(messages)) + super().apply_chat_template(messages, *args, **options)

    tokenizer.__class__ = Prefacing
    examples = dataset_of([chat("a", "b"), chat("ship", "b")], tokenizer).examples
    assert [tokenizer.decode(example.input_ids[0]) for example in examples] == ["<|start|>", "!"]


def test_a_named_template_that_an_older_run_stored_is_upgraded_and_renders_as_it_did():
    present, row = source_of("chatml", False), tool_chat()
    listing = present[present.index("{%- set lines =") : present.index("\n    {%- set system = system")]
    stored = present.replace(listing, r"{%- set listed = tools | map('tojson') | join('\n') -%}")
    tokenizer, tools = tiny.tokenizer(stored), row["tools"] * 2
    before = tokenizer.apply_chat_template(row["messages"], tools, tokenize=False)
    set_template(tokenizer, None, None)
    assert tokenizer.chat_template == present and "map(" not in present
    assert tokenizer.apply_chat_template(row["messages"], tools, tokenize=False) == before


@pytest.mark.parametrize("thinks", [None, False])
@pytest.mark.parametrize(("name", "published"), [("qwen2.5", "qwen2_5"), ("qwen3", "qwen3")])
def test_qwens_formats_write_what_the_published_templates_do(name, published, thinks):
    tokenizer, options = tiny.tokenizer(None), {} if thinks is None else {"enable_thinking": thinks}
    set_template(tokenizer, name, None)
    reasoned = chat("a", {"content": "b", "reasoning_content": "hm"}, "c", {"content": "d", "reasoning_content": "so"})
    with_call = tool_chat()["messages"]
    with_call[1]["reasoning_content"] = "look"
    for messages in (chat("a", "b", "c", "d")["messages"], reasoned["messages"], with_call):
        for end in range(1, 5):
            ours, theirs = (
                tokenizer.apply_chat_template(
                    messages[:end], chat_template=source, tokenize=False, add_generation_prompt=end % 2, **options
                )
                for source in (None, SOURCES[published])
            )
            assert ours == theirs


def test_jinja_in_the_recipe_is_the_template():
    assert marked(chat("a", "b"), template=None, name=tiny.CHATML) == marked(chat("a", "b"))
    assert portable_template(tiny.CHATML) == tiny.CHATML and portable_template("own_or_chatml") == "own_or_chatml"
    with pytest.raises(InputError, match="chat_template should be a Jinja template that writes out 'messages'"):
        marked(chat("a", "b"), name="{{ 7 }}")
