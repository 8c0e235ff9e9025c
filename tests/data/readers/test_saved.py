import random
import subprocess
import sys

import pytest

from anytune import InputError
from anytune.data.readers import decoding
from anytune.data.readers.file_names import FORMATS
from anytune.data.readers.rows import BadRow, Passage, Row
from tests.data.readers.saved import fields_of, read, saved_texts, saved_ways, write
from tests.tiers import tiered

PAIRS = [
    {"prompt": "Où est le café, s\u2019il vous plaît ?", "completion": "À côté; très près"},
    {"prompt": 'Say "two" | 2', "completion": "One\n\nTwo, three\n"},
    {"prompt": "NA", "completion": "0042"},
    {"prompt": "null", "completion": "42"},
    {"prompt": "Nothing", "completion": ""},
]
TEXTS = [{"text": "Un café, très chaud"}, {"text": 'Two "lines"\nof text'}, {"text": "Three; four"}]
CHATS = [
    {"messages": [{"role": "user", "content": "Un café"}, {"role": "assistant", "content": "Voilà", "weight": 1}]},
    {"messages": [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "content": "```\nx\n```"}]},
]


def outcome(path):
    try:
        return fields_of(path)
    except (InputError, AssertionError) as error:
        return str(error)


@pytest.mark.parametrize("rows", tiered([PAIRS, TEXTS, CHATS], quick=[0], slow=[1, 2]), ids=["pairs", "texts", "chats"])
def test_the_way_rows_were_saved_does_not_change_them(tmp_path, rows):
    outcomes = {name: outcome(path) for name, path in saved_ways(rows, tmp_path)}
    assert len(outcomes) > 60
    assert {name: found for name, found in outcomes.items() if found != rows} == {}


def test_the_way_a_text_was_saved_does_not_change_it(tmp_path):
    text = "Un café, très chaud\n\n  prompt, completion\n[1] \x0c end\n"
    for name, path in saved_texts(text, tmp_path):
        assert [(passage.text, passage.is_last) for passage in read(path)[0]] == [(text, True)], name


@pytest.mark.parametrize("size", tiered([257, 300, 331], quick=[0]))
def test_rows_may_cross_blocks_anywhere(tmp_path, monkeypatch, size):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 4 * size)
    rows = PAIRS * 12
    ways = {name: path for name, path in saved_ways(rows, tmp_path) if "xlsx" not in name}
    assert {name: found for name, path in ways.items() if (found := outcome(path)) != rows} == {}


def assert_rows_or_our_error(path):
    try:
        items, _ = read(path)
    except InputError as error:
        assert path.name in str(error)
    else:
        assert items
        assert all(isinstance(item, (Row, Passage, BadRow)) for item in items)


PIECES = [
    *(bytes([byte]) for byte in b'{}[]",:;|\t\n\r\\ \x00\xff\xe9\x1a'),
    *b'text prompt "text": "data":[{ null NaN 1e999 - \\ud83d ``` sep= \xef\xbb\xbf \xff\xfe \xc3\xa9'.split(),
    *(b"\x1f\x8b", b"PAR1\x15", b"PK\x03\x04", b"ARROW1\0\0", b"\xff\xff\xff\xff"),
]


@pytest.mark.parametrize("seed", tiered(range(2), slow=[0]))
class TestAnyInput:
    def test_any_bytes_under_any_ending(self, tmp_path, seed):
        rng = random.Random(seed)
        for _ in range(500):
            size = rng.choice([0, 1, 3, 8, 30, 200])
            content = rng.randbytes(size) if rng.random() < 0.2 else b"".join(rng.choices(PIECES, k=size))
            ending = rng.choice([*FORMATS, "", ".gz", ".csv", ".json", ".tsv"])
            assert_rows_or_our_error(write(tmp_path / f"any{ending}", content))

    def test_any_change_to_a_good_file(self, tmp_path, seed):
        rng = random.Random(seed)
        paths = [path for _, path in saved_ways(rng.choice([PAIRS, TEXTS, CHATS]), tmp_path) if path.is_file()]
        for path in rng.choices(paths, k=500):
            content = bytearray(path.read_bytes())
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(len(content) + 1)
                piece = rng.choice([b"", rng.choice(PIECES), rng.randbytes(1)])
                content[at : at + rng.choice([0, len(piece), len(piece), 7, len(content)])] = piece
            assert_rows_or_our_error(write(tmp_path / f"changed-{path.name}", bytes(content)))


def test_json_lines_need_no_heavy_library(tmp_path):
    heavy = {"torch", "numpy", "pyarrow", "pandas", "openpyxl", "datasets", "huggingface_hub"}
    script = f"""
import sys
from anytune.data.readers.rows import ReadOptions
from anytune.data.readers.sources import find_sources
(source,) = find_sources((sys.argv[1],))
print(bool(source.digest()), len(list(source.read(ReadOptions(print)))), sorted({heavy} & sys.modules.keys()))
"""
    path = write(tmp_path / "rows.jsonl", '{"text": "café"}')
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "True 1 []"
