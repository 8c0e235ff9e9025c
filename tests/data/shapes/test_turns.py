"""Gemini's, Bedrock's, Anthropic's, ms-swift's and xLAM's rows give the tokens of the same chat in OpenAI's form."""

import json

import pytest

from anytune import InputError
from tests import tiny
from tests.data.labelling import WEATHER, chat, dataset_of, marked, tokens_of, tool_chat

SYSTEM, TOOL, PORT = "You run a port.", WEATHER["function"], {"port": "Oslo"}
ABOUT = {"name": "weather", "description": TOOL["description"]}


def said(key, *turns):
    return [{"role": role, key: list(parts)} for role, *parts in turns]


def as_cells(row):
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}


@pytest.mark.parametrize("saved", [dict, as_cells])
@pytest.mark.parametrize(
    "row",
    [
        {
            "systemInstruction": {"role": "system", "parts": [{"text": SYSTEM}]},
            "contents": said("parts", ("user", {"text": "a"}), ("model", {"text": "b"})),
        },
        {
            "system_instruction": {"parts": [{"text": SYSTEM}]},
            "contents": said("parts", ("user", {"text": "a"}), ("model", "b")),
        },
        {
            "schemaVersion": "bedrock-conversation-2024",
            "system": [{"text": SYSTEM}],
            "messages": said("content", ("user", {"text": "a"}), ("assistant", {"text": "b"})),
        },
        {"system": SYSTEM, "contents": [{"parts": [{"text": "a"}]}, *said("parts", ("model", "b"))]},
        {"system": SYSTEM, "conversation": [{"human": "a", "assistant": "b"}]},
        {"conversation": [{"system": SYSTEM, "input": "a", "output": "b"}]},
        {"system": SYSTEM, "text_input": "a", "output": "b"},
    ],
)
def test_chats_with_their_system_prompts(row, saved):
    assert marked(saved(row)) == marked(chat("a", "b"), system=SYSTEM)


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"functionDeclarations": [TOOL]}],
            "contents": said(
                "parts",
                ("user", {"text": "ASK1"}),
                ("model", {"functionCall": {"name": "weather", "args": PORT}}),
                ("user", {"functionResponse": {"name": "weather", "response": {"sky": "blue"}}}),
                ("model", {"text": "hm", "thought": True}, {"text": "REPLY1"}),
            ),
        },
        {
            "toolConfig": {"tools": [{"toolSpec": ABOUT | {"inputSchema": {"json": TOOL["parameters"]}}}]},
            "messages": said(
                "content",
                ("user", {"text": "ASK1"}),
                ("assistant", {"toolUse": {"toolUseId": "t1", "name": "weather", "input": PORT}}),
                ("user", {"toolResult": {"toolUseId": "t1", "content": [{"json": {"sky": "blue"}}]}}),
                ("assistant", {"reasoningContent": {"reasoningText": {"text": "hm"}}}, {"text": "REPLY1"}),
            ),
        },
        {
            "tools": [ABOUT | {"input_schema": TOOL["parameters"]}],
            "messages": said(
                "content",
                ("user", {"type": "text", "text": "ASK1"}),
                ("assistant", {"type": "tool_use", "id": "t1", "name": "weather", "input": PORT}),
                ("user", {"type": "tool_result", "tool_use_id": "t1", "content": '{"sky": "blue"}'}),
                ("assistant", {"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "REPLY1"}),
            ),
        },
    ],
    ids=["Gemini", "Bedrock", "Anthropic"],
)
def test_tools_results_and_reasoning_as_parts(row):
    expected = tool_chat()
    expected["messages"][2]["content"] = '{"sky": "blue"}'
    expected["messages"][3]["reasoning_content"] = "hm"
    assert marked(row, name="chatml") == marked(expected, name="chatml")


@pytest.mark.parametrize(
    "part", [{"inlineData": {"data": "AA"}}, {"fileData": {"fileUri": "a"}}, {"document": {"a": 1}}]
)
def test_a_part_that_is_no_text_is_refused(part):
    with pytest.raises(InputError, match="text and images alone"):
        dataset_of([{"contents": said("parts", ("user", {"text": "a"}, part), ("model", {"text": "b"}))}])


def test_xlam_has_its_tools_in_the_prompt_and_calls_as_answers():
    tool = ABOUT | {"parameters": {"port": {"type": "str", "description": "Where"}, "days": {"type": "int, optional"}}}
    row = {"id": 0, "query": "ASK1", "tools": [tool], "answers": [{"name": "weather", "arguments": PORT}]}
    properties = TOOL["parameters"]["properties"] | {"days": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": ["port"]}
    expected = {"messages": tool_chat()["messages"][:2], "tools": [ABOUT | {"parameters": schema}]}
    assert marked(row, name="chatml") == marked(as_cells(row), name="chatml") == marked(expected, name="chatml")


@pytest.mark.parametrize("blank", [" ", "[]", "\n", "null"])
def test_blank_tools_and_a_blank_system_prompt_are_none(blank):
    assert marked(chat("a", "b") | {"tools": blank, "system": " "}) == marked(chat("a", "b"))


IDS, LABELS = [5, 6, 7, 8], [-100, -100, 7, 8]


@pytest.mark.parametrize(
    ("row", "labels"),
    [
        ({"input_ids": IDS}, IDS),
        ({"input_ids": IDS, "labels": LABELS, "attention_mask": [1] * 4, "text": "other"}, LABELS),
        ({"input_ids": str(IDS), "labels": str(LABELS)}, LABELS),
        ({"input_ids": IDS, "completion_mask": [0, 0, 1, 1]}, LABELS),
        ({"input_ids": [0, *IDS, 0], "labels": [0, *LABELS, 0], "attention_mask": [0, 1, 1, 1, 1, 0]}, LABELS),
    ],
)
def test_token_ids_train_as_given(row, labels):
    assert tokens_of([row]) == [(IDS, labels)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [5, len(tiny.tokenizer())]}, "the model's vocabulary has the ids 0 to"),
        ({"input_ids": [5, -100]}, "has -100"),
        ({"input_ids": IDS, "labels": [6, 7, 8, -100]}, "label 0 is 6.*unshifted"),
        ({"input_ids": IDS, "labels": [7, 8]}, "'labels' has 2 entries"),
        ({"input_ids": IDS, "labels": 1}, "'labels' should be a list of whole numbers"),
        ({"input_ids": IDS, "label": 1, "attention_mask": [1] * 4}, "'label'"),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, "several packed rows"),
        ({"input_ids": IDS, "loss_mask": [0, 0, 1, 2]}, "only 0 and 1"),
    ],
)
def test_token_ids_that_would_train_something_else_are_refused(row, cause):
    with pytest.raises(InputError, match=f"^row 1: .*{cause}"):
        dataset_of([row])
