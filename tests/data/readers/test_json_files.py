import json

import pytest

from anytune import InputError
from anytune.data.readers.rows import MAX_DEPTH, BadRow, Row
from tests.data.readers.saved import fields_of, read, write

GOOD = '{"text": "fine"}'


def nested(levels):
    return '{"text": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"


def test_only_a_line_feed_ends_a_line(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text":\r"a\u2028b\x85c\x0cd\U0001f600"}\n' + GOOD)
    assert fields_of(path) == [{"text": "a\u2028b\x85c\x0cd\U0001f600"}, {"text": "fine"}]


def test_numbers_keep_their_spelling(tmp_path):
    (row,) = fields_of(write(tmp_path / "a.jsonl", '{"a": 1.50, "b": [1e3], "c": 7, "d": NaN}'))
    assert (row["a"], row["a"].written, row["b"][0].written, row["c"], row["d"]) == (1.5, "1.50", "1e3", 7, None)


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"text": "a"', "not valid JSON"),
        ('{"text": "a', "Unterminated string"),
        ('{"text": "a",}', "Remove the comma"),
        ("{'text': 'a'}", "double quotes"),
        ("// a comment", "no comments"),
        ('["a"]', "found a JSON array"),
        ('[{"role": "user", "content": "a"}]', '{"messages": [...]}'),
        ('{"text": "a", "text": "b"}', "'text' is given twice"),
        ('{"text": ' + "1" * 5000 + "}", "thousands of digits"),
        (nested(MAX_DEPTH + 1), "levels deep"),
        ("[" * 100_000, "levels deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_and_the_others_are_read(tmp_path, line, cause, number):
    lines = [GOOD, GOOD]
    lines.insert(number - 1, line)
    items, _ = read(write(tmp_path / "a.jsonl", "\n".join(lines)))
    bad = items.pop(number - 1)
    assert str(bad.origin) == f"{tmp_path / 'a.jsonl'}, line {number}"
    assert cause in bad.reason
    assert [row.fields for row in items] == [{"text": "fine"}] * 2


def test_nesting_up_to_the_limit_is_read(tmp_path):
    assert fields_of(write(tmp_path / "a.jsonl", nested(MAX_DEPTH))) == [json.loads(nested(MAX_DEPTH))]


def test_rows_of_an_array_have_their_lines(tmp_path):
    items, _ = read(write(tmp_path / "a.json", f'[\n{{\n"a": 1, "a": 2\n}},\n{GOOD}, 7,\n\n{GOOD}]'))
    assert [(type(item), str(item.origin).partition("a.json, ")[2]) for item in items] == [
        (BadRow, "line 2"),
        (Row, "line 5"),
        (BadRow, "line 5, item 3"),
        (Row, "line 7"),
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"speaker": "a"}]},
        {"chat": [{"role": "user", "content": "a"}]},
        {"sources": [{"a": 1}], "prompt": "a"},
        {"a": {"b": 1}},
    ],
)
def test_a_single_object_may_be_a_row(tmp_path, row):
    assert fields_of(write(tmp_path / "a.json", json.dumps(row, indent=2))) == [row]


def test_lines_that_hold_lists_are_not_unwrapped(tmp_path):
    assert fields_of(write(tmp_path / "a.json", '{"data": [{"a": 1}]}\n' * 2)) == [{"data": [{"a": 1}]}] * 2


@pytest.mark.parametrize("passage", ["Ann has a cat.", "Ann has a cat. " * 100_000], ids=["short", "long"])
def test_squads_nested_file_gives_a_row_for_each_question(tmp_path, passage):
    asked = {"id": "1", "question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}], "is_impossible": False}
    impossible = {"id": "2", "question": "Why?", "answers": [], "is_impossible": True}
    qas = [asked, impossible | {"plausible_answers": [{"text": "cat", "answer_start": 10}]}]
    articles = [
        {"title": "Cats", "paragraphs": [{"context": passage, "qas": qas}, {"context": "Unasked.", "qas": []}]},
        {"title": "Empty", "paragraphs": []},
        {"title": "Dogs", "paragraphs": [{"context": "Ann has a dog.", "qas": [asked]}]},
    ]
    cats, dogs = {"title": "Cats", "context": passage}, {"title": "Dogs", "context": "Ann has a dog."}
    whole = write(tmp_path / "a.json", json.dumps({"version": "v2.0", "data": articles}))
    lines = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, articles)))
    assert (
        fields_of(whole) == fields_of(lines) == fields_of(*articles) == [cats | asked, cats | impossible, dogs | asked]
    )
    assert str(read(lines)[0][1].origin) == f"{lines}, line 1, question 2"


def test_unwrapping_is_remarked_on(tmp_path):
    (row,), (remark,) = read(write(tmp_path / "a.json", f'{{"data": [{GOOD}]}}'))
    assert row.fields == {"text": "fine"}
    assert "taken from 'data'" in remark


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[\n{GOOD},\n{GOOD}", "line 3: the file ends before"),
        (f"[\n{GOOD}\n{GOOD}]", "line 3: .*expecting ','"),
        ('[\n{\n"text": oops}]', "line 3: .*column 9.*starts on line 2"),
        (f'{{"train": [{GOOD}], "test": [{GOOD}]}}', "under 'train', 'test'"),
        ("[]", "has no rows"),
        (f'{{"task_prefix": "Translate", "data": [{GOOD}]}}', "'task_prefix' beside the rows.*Put it into the rows"),
    ],
)
def test_a_broken_or_ambiguous_document_says_why(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / "a.json", content))
