"""What a template writes for an answer's reasoning and tool calls is read back, whole and while it is being written."""

from dataclasses import replace

import pytest

from anytune.data.chat.template import any_of
from anytune.data.conversations import Call, Conversation, RowError, Turn
from tests.data.chat.test_real_templates import FAMILIES, Case, by_tier
from tests.data.labelling import _shared_encoder
from tests.tiny import CHATML

PROPERTIES = {"port": "string", "days": "integer", "exact": "boolean", "hours": "array", "code": "string"}
TOOLS = tuple(
    {
        "type": "function",
        "function": {"name": name, "description": "It", "parameters": {"type": "object", "properties": x}},
    }
    for name, x in (
        ("weather", {k: {"type": t, "description": "It"} for k, t in PROPERTIES.items()}),
        ("weather_now", {}),
    )
)
CALL = Call("weather", {"port": "Oslo, in {Norway}", "days": 3, "exact": True, "hours": [6, 18], "code": "007"})
WHOLE = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'


def as_generated(encoder, answer):
    """What a model writes for this answer; None if the template refuses it, or writes it after another prompt."""
    chat, replies = Conversation((Turn("user", "ASK"), answer), TOOLS), encoder.replies_with_tools
    chat = chat if answer.calls else replace(chat, tools=())
    labeller = encoder._labeller(bool(chat.tools))
    try:
        prompt = labeller.prompt(replace(chat, turns=chat.turns[:1]), set()).text
        whole = labeller.label(chat, "last", set())[-1]
    except RowError:
        return None
    text = whole.text[len(prompt) : whole.spans[-1][1]]
    stops = any_of([*replies.stop_texts, *(replies.decoded([token]) for token in replies.stop_ids)])
    return stops.split(text)[0] if whole.text.startswith(prompt) else None


@pytest.mark.parametrize("name", by_tier(FAMILIES))
def test_a_real_templates_calls_and_reasoning(name):
    encoder = Case(name, has_tokens=True).encoder
    replies = encoder.replies_with_tools
    # MiniCPM 5 wraps only some strings in CDATA.
    assert (replies.call_format is not None) == (replies._template.writes_calls and name != "minicpm5")
    answers = [Turn("assistant", "It is <cold>."), Turn("assistant", "Cold.", "Think it\nover")]
    for calls in [(CALL,), (Call("weather_now", {}), CALL)] if replies.call_format else []:
        answers += [Turn("assistant", "", calls=calls), Turn("assistant", "", "Look", calls=calls)]
    for answer in answers:
        if (text := as_generated(encoder, answer)) is not None:
            assert replies.turn_so_far(text, True, TOOLS) == answer, text
            for _, end in encoder.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]:
                part = replies.turn_so_far(text[:end], False, TOOLS)
                assert answer.content.startswith(part.content) and answer.reasoning.startswith(part.reasoning), text


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('Looking.\n<tool_call>{"name":"weather_now","arguments":{}}</tool_call>', "Looking.", 1),
        ('<tool_call>\n{"name": "weather", "arguments": {"port": "Os', None, 0),
        ('<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>', None, 0),
        ('<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>\n<tool_call>\n{"name": "wea', None, 0),
        (f"{WHOLE}\n{WHOLE.replace('weather', 'unknown')}\n{WHOLE}", None, 0),
        (f"Wait.\n{WHOLE}\nI will tell you.", "Wait.\n\nI will tell you.", 1),
        ("<think>\nweather <tool_call>\n</think>\nSunny", "Sunny", 0),
    ],
)
def test_what_is_no_whole_call_stays_text(text, content, calls):
    turn = _shared_encoder(CHATML, False, "chatml").replies.turn_so_far(text, True, TOOLS)
    assert (turn.content, len(turn.calls)) == (content or text, calls)
