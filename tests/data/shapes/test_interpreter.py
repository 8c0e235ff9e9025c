"""Every shape of a row gives the tokens of the same chat in OpenAI's messages."""

import json

import pytest

from anytune import InputError
from anytune.data.shapes.turns import MAX_TURNS
from anytune.recipe.files import make_recipe
from tests.data.labelling import WEATHER, chat, dataset_of, marked, tokens_of, tool_chat
from tests.data.readers.saved import saved_texts, saved_ways
from tests.tiers import tiered

CLEAN = chat("the ship", "42")
ALIKE = {
    "ShareGPT": {"conversations": [{"from": "Human", "value": "the ship"}, {"from": "GPT", "value": 42}]},
    "messages": {" Messages": [{"Role": " USER ", "Content": "the ship"}, {"role": "Assistant", "content": "42"}]},
    "messages ": chat({"content": [{"type": "text", "text": "the "}, {"type": "text", "text": "ship"}]}, "42"),
    "messages  ": chat("the ship", {"content": "42", "tool_calls": None, "weight": None}) | {"tools": None},
    "messages   ": {"messages": json.dumps(CLEAN["messages"]), "text": "", "system": None},
    "messages    ": {"messages": repr(CLEAN["messages"])},
    "prompt/completion": {"PROMPT": "the ship", "completion": 42, "messages": None},
    "question/answer": {"Question ": "the ship", "answer": "42", "system": ""},
    "messages     ": {"messages": "[{'role': 'user', 'content': 'the ship'}\n {'role': 'assistant', 'content': '42'}]"},
    "prompt/completion ": {"prompt": json.dumps(CLEAN["messages"][:1]), "completion": repr(CLEAN["messages"][1:])},
    "question/answer ": {"prompt": "", "completion": None, "question": "the ship", "answer": "42"},
    "input/output": {"input": "the ship", "output": "42"},
}


def columns(text):
    return make_recipe(None, {"columns": text}).columns


@pytest.mark.parametrize("name", ALIKE)
def test_shapes_are_detected_and_named(name):
    dataset = dataset_of([ALIKE[name]])
    assert tokens_of([ALIKE[name]]) == tokens_of([CLEAN])
    assert (dataset.shapes, dataset.remarks()) == ({name.strip(): 1}, [])


def test_a_number_keeps_its_spelling(tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(b'{"prompt": 1e3, "completion": 1.50}')
    assert tokens_of([tmp_path / "rows.jsonl"]) == tokens_of([chat("1e3", "1.50")])


def test_an_alpaca_row_is_bare_unless_its_wording_is_asked_for():
    start = "Below is an instruction that describes a task"
    end = ". Write a response that appropriately completes the request.\n\n### Instruction:\nAdd\n\n"
    bare = f"{start}{end}### Response:\n"
    paired = f"{start}, paired with an input that provides further context{end}### Input:\n1, 2\n\n### Response:\n"
    for given, prompt in [(None, bare), ("", bare), ("1, 2", paired)]:
        row = {"instruction": "Add", "input": given, "output": "3", "text": "unused"}
        assert marked(row) == marked(chat("Add\n\n1, 2" if given else "Add", "3"))
        assert marked(row, alpaca_preamble=True) == marked(chat(prompt, "3"))
        assert marked(row, name="alpaca", alpaca_preamble=True) == marked(row, name="alpaca")
        assert marked(row, name="alpaca") == f"{prompt}[3<|end|>]\n\n"


def test_a_history_and_a_system_column():
    row = {"question": "c", "answer": "d", "history": [["a", "b"]], "system": "own"}
    assert marked(row, system="given") == marked(chat("a", "b", "c", "d"), system="own")


def test_tools_in_each_of_their_forms():
    call = {"name": "weather", "arguments": {"port": "Oslo"}}
    said = [("human", "ASK1"), ("function_call", json.dumps(call)), ("observation", "RESULT"), ("gpt", "REPLY1")]
    sharegpt = {"conversations": [{"from": x, "value": text} for x, text in said]}
    sharegpt["tools"] = json.dumps([WEATHER["function"]])
    older = chat("ASK1", {"content": None, "function_call": call | {"arguments": '{"port":"Oslo"}'}})
    older["messages"] += [{"role": "function", "content": "RESULT"}, {"role": "assistant", "content": "REPLY1"}]
    older["functions"] = [WEATHER["function"]]
    expected = marked(tool_chat(), name="chatml")
    assert marked(sharegpt, name="chatml") == marked(older, name="chatml") == expected
    assert f"<tools>\n{json.dumps(WEATHER)}\n</tools>" in expected
    assert f"[<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>]" in expected


@pytest.mark.parametrize(
    ("given", "prompt", "answer"),
    [
        ("prompt=subject,response=Category", "Hi", "7"),
        ("question = subject , answer = category", "Hi", "7"),
        (r"prompt={subject}, x=1:\n{Body Text} {{ok}},response=#{category}", "Hi, x=1:\n{subject} {ok}", "#7"),
        ({"prompt": "{subject}{empty}", "response": "extra.tags.1"}, "Hi", "b"),
        ('{"prompt": "subject", "response": "{extra}"}', "Hi", '{"tags": ["a", "b"]}'),
        ("prompt=subject", "Hi", "yes"),
        ("prompt=extra.tags.-2,response=extra.tags.-1", "a", "b"),
    ],
)
def test_columns_map_and_template(given, prompt, answer):
    row = {"subject": "Hi", "body_text": "{subject}", "category": 7, "empty": None, "extra": {"tags": ["a", "b"]}}
    assert marked(row | {"answer": "yes"}, columns=columns(given)) == marked(chat(prompt, answer))


def test_columns_name_the_keys_of_a_turn():
    row = {"log": [{"who": "user", "said": "the ship"}, {"who": "bot", "said": "42"}]}
    assert marked(row, columns=columns("messages=log,role=who,content=said")) == marked(CLEAN)


def test_rows_without_the_named_columns_keep_their_own_shape_unless_no_row_has_them():
    named = columns("prompt=q,response=a")
    assert tokens_of([{"q": "the ship", "a": "42"}, CLEAN], columns=named) == tokens_of([CLEAN, CLEAN])
    with pytest.raises(InputError, match="row 1: columns names 'q', but the row has 'text', 'label'"):
        dataset_of([{"text": "x", "label": "y"}], columns=named)
    with pytest.raises(InputError, match="Did you mean 'category'"):
        dataset_of([{"text": "x", "category": "y"}], columns=columns("prompt=text,response=categry"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("text", "should be pairs"),
        ("response=b,prompt={a},sytem={s}", "Did you mean 'system'"),
        ("promt=a", "Did you mean 'prompt'"),
        ("prompt=a,respons=b", "Did you mean 'response'"),
        ("prompt=a,question=b", "one column or template"),
        ("text=a,response=b", "different shapes"),
        ("messages=a,prompt=b", "different shapes"),
    ],
)
def test_a_mistake_in_columns(given, cause):
    with pytest.raises(InputError, match=f"columns is .*{cause}"):
        columns(given)


@pytest.mark.parametrize("order", [1, -1])
def test_a_row_never_trains_another_column_in_place_of_the_named_one(order):
    rows = [{"question": "q", "answer": "wrong", "good": "right"}, {"question": "q", "answer": "wrong"}]
    with pytest.raises(InputError, match="columns names 'good'"):
        dataset_of(rows[::order], columns=columns("response=good"))


def test_a_blank_answer_does_not_change_a_rows_shape():
    assert not dataset_of([{"question": "a", "response": "", "answer": "b"}]).examples
    dataset = dataset_of([{"instruction": "a", "output": blank, "text": "a"} for blank in ("", None)])
    assert (dataset.shapes, len(dataset.dropped)) == ({"Alpaca": 2}, 2)


def test_beside_a_named_prompt_and_answer_other_columns_are_not_guessed_at():
    row, named = {"q": "a", "a": "b", "history": "asthma", "reasoning": "a note"}, columns("prompt=q,response=a")
    assert marked(row, columns=named) == marked(chat("a", "b"))
    assert dataset_of([row], columns=named).remarks() == ["columns not used: history, reasoning."]


def test_hermes_rows_get_their_tools_and_result_tags_once():
    call, system = '<tool_call>\n{"name": "weather"}\n</tool_call>', f"Use <tools>{json.dumps(WEATHER)}</tools>"
    results = "<tool_response>\nsun\n</tool_response>\n<tool_response>\nrain\n</tool_response>\n"
    said = [("system", system), ("human", "a"), ("gpt", call), ("tool", results), ("gpt", "b")]
    text = marked({"conversations": [{"from": x, "value": y} for x, y in said], "tools": [WEATHER]}, name="chatml")
    assert [text.count(x) for x in ("<tools>", "<tool_response>", "\nsun\n", f"[{call}<|im_end|>]")] == [1, 2, 1, 1]


def test_a_tools_result_that_is_data_is_written_as_json():
    row = tool_chat()
    row["messages"][2]["content"] = [{"text": "sun", "degrees": 3}]
    assert '[{"text": "sun", "degrees": 3}]' in marked(row, name="chatml")


def test_named_columns_leave_an_image_out_only_if_nothing_points_to_it():
    row = {"ask": "a", "output": "b", "image": "x.png"}
    assert dataset_of([row], columns={"prompt": "ask", "response": "output"}).remarks() == ["columns not used: image."]
    for prompt, columns in (("a", {"prompt": "ask"}), ("<image>Who?", {"prompt": "ask", "response": "output"})):
        with pytest.raises(InputError, match="text alone"):
            dataset_of([row | {"ask": prompt}], columns=columns)


def test_rows_that_only_look_as_if_they_had_images_train():
    rows = [CLEAN | {"images": blank} for blank in ("[]", [None], False, {"bytes": None, "path": None})]
    rows += [chat(prompt, "b") for prompt in ("<video> will not play", "<image>\n<url>a</url>\n</image>")]
    rows.append(searched := tool_chat())
    searched["messages"][2]["content"] = [{"type": "video", "title": "Tides", "url": "a"}]
    assert len(dataset_of(rows, name="chatml").examples) == len(rows)


def test_think_tags_around_a_field_of_reasoning_are_not_doubled():
    tagged, bare = (chat("a", {"content": "b", "thinking": text}) for text in ("<think>\nhm\n</think>", "hm"))
    assert marked(tagged) == marked(bare)


def test_unused_columns_and_keys_are_reported():
    row = chat({"content": "a", "lang": "en"}, "b") | {"Source Id": 1, "note": None}
    assert dataset_of([row]).remarks() == ["columns not used: Source Id, messages.lang."]


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"id": "7", "mail": "a", "tag": "b"},
            "its columns are 'id', 'mail', 'tag'.*--columns \"prompt=mail,response=tag\"",
        ),
        ({"log": CLEAN["messages"], "id": 1}, '--columns "messages=log"'),
        ({"prompt": None, "completion": "a"}, "'prompt' has no value"),
        ({"prompt": "a", "completion": {"b": 1}}, r"--columns 'response=\{completion\}'"),
        ({"prompt": "a", "Prompt": "b", "completion": "c"}, "'prompt' and 'Prompt' are one name"),
        ({"messages": "hello"}, '--columns "text=messages"'),
        ({"messages": "[{"}, "should be JSON"),
        (chat("a", "<think>and so on"), "never closes it"),
        (chat("a", {"tool_calls": [{"name": "f", "with": {"a": 1}}]}), "has 'with', but no 'arguments'"),
        ({"messages": []}, "should be a list of objects"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "turn 1.*Did you mean 'assistant'"),
        ({"messages": [{"who": "user"}]}, "--columns role=KEY"),
        ({"messages": [{"role": "user"}]}, "'content' has no value"),
        (chat("a", {"content": "b", "weight": 0.5}), "turn 2, the weight is 0.5"),
        (chat("a", {"content": "", "tool_calls": [{}]}), "has no 'name'"),
        (tool_chat("{port"), "'arguments' should be JSON"),
        (tool_chat("[1]"), "'arguments' should be an object"),
        (tool_chat(json.dumps(nested(200))), "nested more than 100"),
        (chat("a", {"content": "<think>x</think>b", "thinking": "y"}), "both in a field and between think tags"),
        (chat({"content": [{"type": "image_url", "image_url": "x"}]}, "b"), "text alone"),
        (chat("a", "b") | {"images": ["x.png"]}, "text alone"),
        ({"prompt": "a", "response": "b", "Image Path": "x.png"}, "'image_path', and this function takes text alone"),
        (
            chat({"content": [{"text": "a", "video": "x.mp4"}]}, "b"),
            "'video', and anytune trains on text and images alone",
        ),
        (chat({"content": [{"type": "input_audio", "input_audio": {"data": "x"}}]}, "b"), "text and images alone"),
        (
            chat("a", {"role": "tool", "content": [{"type": "image", "data": "AAAA"}]}),
            "an image, which only a user's turn can have",
        ),
        ({"image_name": "x.png", "q": "a", "a": "b"}, "'image_name', and this function takes text alone"),
        (chat("<image>\nWhat is it?", "b") | {"file": "x.png"}, "the placeholder <image>"),
        (chat("a", "b") | {"image": {"bytes": b"\x89PNG"}}, "'image', and this function takes text alone"),
        (
            chat("a", "b") | {"audio": {"bytes": b"\xff\xfb"}},
            "binary data, and anytune trains on text and images alone",
        ),
        (chat(*"a" * (MAX_TURNS + 1)), "the limit is 10,000"),
        ({"text": "half \ud83d"}, "half of a character"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_row_that_would_train_something_else_is_refused(row, cause):
    with pytest.raises(InputError, match=f"^row 1: .*{cause}"):
        dataset_of([row])


PAIRS = [
    {"prompt": 'Caf\u00e9, "NA"; or\ntea?', "completion": "0042"},
    {"prompt": "d\u00e9j\u00e0 vu", "completion": "NA"},
]


@pytest.mark.parametrize(
    "rows", tiered([PAIRS, [chat(*pair.values()) for pair in PAIRS]], slow=[0]), ids=["pairs", "chats"]
)
def test_the_way_a_file_was_saved_does_not_change_its_tokens(tmp_path, rows):
    ways, expected = dict(saved_ways(rows, tmp_path)), tokens_of(rows)
    # Three accents are too few for any detector to know a code page by.
    named = {name: "cp1252" if name.endswith("cp1252") else None for name in ways}
    assert [name for name, path in ways.items() if tokens_of([path], encoding=named[name]) != expected] == []


def test_the_way_a_text_was_saved_does_not_change_its_tokens(tmp_path):
    text = "Le caf\u00e9 est d\u00e9j\u00e0 ferm\u00e9.\n\nThe ship sails.\n"
    ways, expected = dict(saved_texts(text, tmp_path)), tokens_of([{"text": text}])
    assert [name for name, path in ways.items() if tokens_of([path]) != expected] == []
