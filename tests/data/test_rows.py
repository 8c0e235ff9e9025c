import json

import pytest

from anytune import InputError
from anytune.data.conversations import interpret
from anytune.data.rows import read_rows

ROWS = [{"text": "café \u2028 \x85 \U0001f600"}, {"text": "two"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(tmp_path, content):
    (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows([str(tmp_path / "rows.jsonl")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\n \n\n", "\n\ufeff"])
def test_the_way_a_file_was_saved_does_not_change_its_rows(tmp_path, encoding, between):
    assert [row.fields for row in read(tmp_path, between.join(LINES).encode(encoding))] == ROWS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b'["a"]', "found a JSON array"),
        (b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (b'{"text": "caf\xe9"}', "not utf-8 text"),
        (b"[" * 100_000, "one JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(InputError, match=f"line 3: .*{cause}"):
        read(tmp_path, b'{"text": "fine"}\n\n' + line)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a", "prompt": None}, r"has 'question', 'prompt' \(null\)"),
        ({"messages": "hello"}, "should be a list of objects"),
        ({"messages": []}, "should be a list of objects"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "turn 1.*Did you mean 'assistant'"),
        ({"messages": [{"role": "user"}]}, "'content' should be a string"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0}]}, "cannot weight"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "cannot train on 'tool_calls'"),
        ({"text": "half \ud83d"}, "half of a character"),
    ],
)
def test_a_row_that_would_train_something_else_is_refused(row, cause):
    with pytest.raises(InputError, match=f"row 1.*{cause}"):
        interpret(read_rows([row])[0], None)
