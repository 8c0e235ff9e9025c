"""Which tokens are trained. Every answer is trained with all its parts and an ending, or its row is refused."""

import pytest

from anytune import InputError
from anytune.data.conversations import Call, Conversation, Turn
from anytune.data.encoder import Encoder
from tests import tiny
from tests.data.chat.test_real_templates import Case
from tests.data.labelling import FORGETFUL, SOURCES, chat, dataset_of, encoded, marked, marked_turns, shown, tool_chat

TWO_ANSWERS = "<|start|>user\na<|end|>\n<|start|>assistant\n{}\n<|start|>user\nc<|end|>\n<|start|>assistant\n{}\n"
ASKED, ANSWER = Turn("user", "a"), Turn("assistant", "b")
CALL = Turn("assistant", "Wait.", calls=(Call("weather", {"port": "Oslo"}),))
ENDLESS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def remarks_on(row, template=tiny.CHATML, **settings):
    return "\n".join(dataset_of([row], tiny.tokenizer(template), **settings).remarks())


def test_each_answer_and_its_end_token_are_trained_even_when_that_is_the_pad_token():
    assert marked(chat("a", "b", "c", "d")) == TWO_ANSWERS.format("[b<|end|>]", "[d<|end|>]")


def test_train_on():
    row = chat("a", "b", "c", "d")
    assert marked(row, train_on="last") == TWO_ANSWERS.format("b<|end|>", "[d<|end|>]")
    assert marked(row, train_on="all") == f"[{TWO_ANSWERS.format('b<|end|>', 'd<|end|>')}]"


@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": "0"}, {"Weight": 0.0}, {"train": False}], ids=str)
def test_a_turn_of_no_weight_is_never_trained(off):
    row = chat("a", {"content": "b"} | off, "c", {"content": "d", "weight": 1})
    assert marked(row) == TWO_ANSWERS.format("b<|end|>", "[d<|end|>]")
    assert marked(row, train_on="all") == f"[{TWO_ANSWERS.format(']b<|end|>[', 'd<|end|>')}]"


def test_answers_inside_a_prompt_are_context():
    row = {"prompt": chat("a", "b", "c")["messages"], "completion": "d"}
    assert marked(row) == TWO_ANSWERS.format("b<|end|>", "[d<|end|>]")


def test_a_trailing_user_turn_changes_nothing_and_is_reported():
    assert marked(chat("a", "b", "c")) == marked(chat("a", "b"))
    assert "a user turn after the last answer is left out, since nothing after it is trained (row 1)" in remarks_on(
        chat("a", "b", "c")
    )


def test_a_chat_that_the_assistant_opens():
    row = {"messages": [{"role": "assistant", "content": "hello"}, *chat("a", "b")["messages"]]}
    assert marked(row).startswith("<|start|>assistant\n[hello<|end|>]\n<|start|>user\na")


@pytest.mark.parametrize("text", ["ship", "assistant", "", "naïve \U0001f600", "{{ 7 * 7 }}", "QZ7XJS1T0Z QZ7XJP0Z"])
def test_an_answer_that_repeats_its_prompt_is_still_found(text):
    expected = f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n[{text}<|end|>]\n"
    blank = {"blank_answers": "train"}
    assert marked({"prompt": text, "completion": text}, **blank) == marked(chat(text, text), **blank) == expected


def test_the_system_prompt_goes_only_to_rows_without_one():
    assert marked(chat("a", "b"), system="given").startswith("<|start|>system\ngiven<|end|>\n<|start|>user")
    own = {"messages": [{"role": "system", "content": "own"}, *chat("a", "b")["messages"]]}
    assert marked(own, system="given") == marked(own)


@pytest.mark.parametrize("treatment", ["{{ raise_exception('no system') }}", ""], ids=["refused", "left out"])
def test_a_system_prompt_that_the_template_has_no_place_for_starts_the_first_user_turn(treatment):
    template = tiny.CHATML.replace(
        "%}<|start|>{{", f"%}}{{% if m.role == 'system' %}}{treatment}{{% continue %}}{{% endif %}}<|start|>{{{{", 1
    )
    assert marked(chat("a", "b"), template, system="rules") == marked(chat("rules\n\na", "b"))
    assert "no place for a system prompt" in remarks_on(chat("a", "b"), template, system="rules")


def test_a_template_that_trims_and_a_token_that_spans_the_header():
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A:"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
    )
    assert marked(chat("the", "  ship\n"), template, adds_bos=True) == "<s>Q: the A:[ ship <|end|>]"


def test_a_template_that_acts_on_how_a_user_turn_ends():
    template = tiny.CHATML.replace("<|end|>", "{{ '!' if m.role == 'user' and not m.content.endswith('!') }}<|end|>")
    assert marked(chat("a!", "b"), template) == marked(chat("a", "b"), template) == marked(chat("a!", "b"))


@pytest.mark.parametrize("start", ["{{ bos_token }}", "{{ bos_token }}<s>"])
def test_a_chat_has_one_start_token_at_most(start):
    assert marked(chat("a", "b"), start + tiny.CHATML, adds_bos=True) == "<s>" + marked(chat("a", "b"))
    assert marked(chat("a", "b"), adds_bos=True) == marked(chat("a", "b"))


@pytest.mark.parametrize("text", ["ship", "<s>ship", "ship<|end|>"])
def test_plain_text_has_one_start_token_and_trains_its_end_token(text):
    assert marked({"text": text}, adds_bos=True) == "[<s>ship<|end|>]"


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_long_text_file_goes_on_in_further_rows_and_trains_each_token_once(tmp_path, adds_bos):
    tokenizer, file = tiny.tokenizer(adds_bos=adds_bos), tmp_path / "book.txt"
    file.write_text(text := " ".join(tiny.WORDS * 5), encoding="utf-8")
    dataset = dataset_of([file], tokenizer, max_length=16)
    whole = [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]
    assert [label for example in dataset.examples for label in example.labels[1:]] == whole[1:]
    assert {example.input_ids[0] == tokenizer.bos_token_id for example in dataset.examples} == {adds_bos}
    assert max(map(len, dataset.examples)) == 16 and not dataset.cut


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}{{ messages }}", "row 1: .* refused it: roles must alternate"),
        ("{% for m in messages %}{{ m.content }}{{ m.content }}{% endfor %}", "row 1: .* one findable place"),
        ("{% for m in messages %}{{ m.content | reverse }}{% endfor %}", "row 1: .* one findable place"),
        ("{{ messages[-1].content }}", "leaves out the text of a user turn"),
        ("\n{% for m in messages %}", "line 2, is not valid Jinja"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        marked(chat("a", "b"), template)


@pytest.mark.parametrize("row", [tool_chat(), chat("a", "b") | {"tools": tool_chat()["tools"]}], ids=["calls", "tools"])
def test_tools_that_the_template_would_leave_out_are_refused_with_the_way_out(row):
    with pytest.raises(InputError, match="--chat-template chatml"):
        marked(row)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning", "inline"])
def test_reasoning_that_the_template_drops_from_earlier_turns_is_trained_as_it_will_be_generated(key):
    def answer(reasoning, text):
        return f"<think>\n{reasoning}\n</think>\n\n{text}" if key == "inline" else {"content": text, key: reasoning}

    tokenizer, row = tiny.tokenizer(FORGETFUL), chat("a", answer("hm", "b"), "c", answer("so", "d"))
    assert [shown(example, tokenizer) for example in dataset_of([row], tokenizer).examples] == [
        "<|start|>user\na<|end|>\n<|start|>assistant\n[<think>hm</think>b<|end|>]\n",
        TWO_ANSWERS.format("b<|end|>", "[<think>so</think>d<|end|>]"),
    ]
    assert "each answer that has some is a row of its own" in remarks_on(row, FORGETFUL)
    assert marked(row, FORGETFUL, train_on="last") == TWO_ANSWERS.format("b<|end|>", "[<think>so</think>d<|end|>]")


def test_reasoning_that_the_template_knows_nothing_of_is_written_between_think_tags():
    row = chat("a", {"content": "b", "thinking": "hm"})
    assert marked(row).endswith("assistant\n[<think>\nhm\n</think>\n\nb<|end|>]\n")
    assert "no place for reasoning" in remarks_on(row)
    assert marked(chat("a", " <think>hm </think>b")).endswith("assistant\n[ <think>hm </think>b<|end|>]\n")


def test_an_end_token_that_an_answer_already_has_is_written_once():
    assert marked(chat("a", "b <|end|>\n")) == marked(chat("a", "b"))
    assert "already ends with the end token" in remarks_on(chat("a", "b<|end|>"))


def test_a_template_without_a_generation_prompt_does_not_train_its_header():
    template = tiny.CHATML.partition("{% if add_generation_prompt")[0]
    assert marked(chat("a", "b", "c", "d"), template) == marked(chat("a", "b", "c", "d"))
    asked = Conversation((Turn("user", "a"),))
    prompts = [Encoder(tiny.tokenizer(source)).prompt_ids(asked, set()) for source in (template, tiny.CHATML)]
    assert prompts[0] == prompts[1]


@pytest.mark.parametrize("question", ["the ship", "<|end|>"])
def test_a_chat_of_many_turns_is_labelled_as_far_as_it_is_kept(question):
    row = chat(*[question, "sails north"] * 100)
    (whole,), (cut,) = (dataset_of([row], max_length=length).examples for length in (100_000, 500))
    assert (cut.input_ids, cut.labels) == (whole.input_ids[:500], whole.labels[:500])


def test_generation_starts_from_the_tokens_that_training_saw():
    encoder, texts = Encoder(tiny.tokenizer()), ("the <|end|> ship", "sails", "north", "at dawn")
    (example,) = dataset_of([chat(*texts)], train_on="last").examples
    prompt = encoder.prompt_ids(Conversation(tuple(map(Turn, ("user", "assistant", "user"), texts))), set())
    assert prompt == example.input_ids[: [label != -100 for label in example.labels].index(True)]
    assert encoder.stop_ids() == [[label for label in example.labels if label != -100][-1]]


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize(("last", "ending"), [(ANSWER, "<|user|>"), (CALL, "<|observation|>")], ids=["text", "call"])
def test_under_glms_template_the_last_answer_ends_with_the_header_that_would_follow(last, ending, train_on):
    case = Case("glm4moe", has_tokens=True)
    token = case.tokenizer.convert_tokens_to_ids(ending)
    (example,) = encoded([ASKED, ANSWER, ASKED, last], case.tokenizer, train_on).examples
    assert example.labels[-1] == token and token in case.encoder.stop_ids() and token in case.encoder.replies.stop_ids


def test_under_a_template_that_ends_no_answer_each_is_a_row_with_the_end_token():
    assert marked_turns(ASKED, ANSWER, ASKED, Turn("assistant", "d"), template=ENDLESS) == [
        "user: a\nassistant:[ b\n<|end|>]",
        "user: a\nassistant: b\nuser: a\nassistant:[ d\n<|end|>]",
    ]
    assert Encoder(tiny.tokenizer(ENDLESS)).stops() == ["<|end|>"]


def test_without_any_end_token_the_row_is_refused():
    tokenizer = tiny.tokenizer(ENDLESS)
    tokenizer.eos_token = None
    assert "has a token that ends an answer. Pass --chat-template chatml" in encoded([ASKED, ANSWER], tokenizer).reason


@pytest.mark.parametrize("text", ["<|end|>", " <|end|><|end|>\n"])
def test_an_answer_that_is_only_a_typed_end_token_is_blank(text):
    turns = ASKED, Turn("assistant", text), Turn("user", "c"), Turn("assistant", "d")
    assert marked_turns(*turns) == [TWO_ANSWERS.format("<|end|>", "[d<|end|>]")]
    assert marked_turns(*turns, trains_blank=True) == [TWO_ANSWERS.format("[<|end|>]", "[d<|end|>]")]
    assert marked_turns(*turns[:2]) == marked_turns(ASKED, ANSWER, *turns[:2], train_on="last") == []


def test_with_every_token_trained_earlier_reasoning_is_trained_too():
    turns = ASKED, Turn("assistant", "b", "hm"), Turn("user", "c"), Turn("assistant", "d")
    assert marked_turns(*turns, template=FORGETFUL, train_on="all") == [
        "<|start|>user\na<|end|>\n<|start|>assistant\n[<think>hm</think>b<|end|>]\n",
        f"[{TWO_ANSWERS.format(']b<|end|>[', 'd<|end|>')}]",
    ]


def test_text_beside_a_call_that_the_template_cannot_write_is_refused_unless_it_is_masked():
    reason = marked_turns(ASKED, CALL, template=SOURCES["llama3_1"])
    assert "leaves out the text that comes with a tool call, in turn 2. Remove or mask that text" in reason
    masked = Turn("assistant", "Wait.", calls=CALL.calls, untrained=((0, 5),))
    (text,) = marked_turns(ASKED, masked, template=SOURCES["llama3_1"])
    assert text.endswith('[{"name": "weather", "parameters": {"port": "Oslo"}}<|eot_id|>]')


def test_text_beside_a_call_that_the_template_drops_later_is_trained_in_a_row_of_its_own():
    early, late = marked_turns(ASKED, CALL, Turn("tool", "Calm"), ANSWER, template=SOURCES["gptoss"])
    assert "[<|channel|>analysis<|message|>Wait." in early and "Wait." not in late


def test_tools_that_the_prompt_would_not_tell_of_are_refused():
    with pytest.raises(InputError, match=r"leaves out the row's tools.*describe them in the system prompt"):
        marked(tool_chat(), SOURCES["deepseekv3"])
    assert "Oslo" in marked(tool_chat(), SOURCES["deepseekv3"], system="You can call weather(port).")
    assert marked(chat("a", "b"), SOURCES["deepseekv3"])
