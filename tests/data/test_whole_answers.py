"""Every answer is trained with all its parts and an ending, or its row is refused."""

import pytest

from anytune import InputError
from anytune.data.conversations import Call, Turn
from anytune.data.encoder import Encoder
from tests import tiny
from tests.data.labelling import FORGETFUL, SOURCES, chat, encoded, marked, marked_turns, tool_chat
from tests.data.test_labels import TWO_ANSWERS
from tests.data.test_real_templates import Case

ASKED, ANSWER = Turn("user", "a"), Turn("assistant", "b")
CALL = Turn("assistant", "Wait.", calls=(Call("weather", {"port": "Oslo"}),))
ENDLESS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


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
