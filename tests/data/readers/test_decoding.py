import gzip
import itertools
import json
import re
import sys
import tracemalloc

import pytest

from anytune import InputError
from anytune.data.readers import decoding
from anytune.data.readers.rows import MAX_ROW_CHARACTERS, BadRow, Passage, ReadOptions, Row
from anytune.data.readers.sources import find_sources
from tests.data.readers.saved import WIDE_ENCODINGS, fields_of, read, write
from tests.tiers import tiered

SENTENCES = [
    ("cp1252", "It\u2019s “free” \u2013 or €5…"),
    ("cp1252", "Café or tea? déjà vu"),
    ("cp1250", "Děti rády čtou příběhy a učitelé říkají že je to důležité"),
    ("cp1251", "Где находится библиотека"),
    ("cp1253", "Πού είναι βιβλιοθήκη"),
    ("cp1254", "Kafenin yan\u0131nda bulunuyor. Çocuklar kitap okumay\u0131 çok seviyor"),
    ("cp932", "図書館はどこですか。カフェの隣にあります。"),
    ("iso2022_jp", "図書館はどこですか。カフェの隣にあります。"),
    ("gbk", "我的iPhone坏了"),
    ("gbk", "图书馆在咖啡馆的旁边。孩子们喜欢读书。"),
    ("cp949", "도서관은 어디에 있습니까"),
    ("cp950", "圖書館在咖啡館的旁邊。孩子們喜歡讀書。"),
]


@pytest.mark.parametrize(("encoding", "text"), SENTENCES, ids=[row[0] for row in SENTENCES])
def test_a_code_page_is_found_and_shown_with_a_line(tmp_path, encoding, text):
    content = f"text,n\n{text},1\n".encode(encoding)
    (row,), (remark,) = read(write(tmp_path / "a.csv", content))
    assert row.fields["text"] == text
    assert text in content.decode(re.search(r"was read as (\S+),", remark)[1])
    assert f"'{text},1'" in remark and "--encoding" in remark


ENGLISH = "The library is next to the station, and the children like to read there.\n"


@pytest.mark.parametrize(("encoding", "text"), SENTENCES, ids=[row[0] for row in SENTENCES])
def test_a_code_page_is_found_wherever_its_letters_lie_in_english(tmp_path, encoding, text):
    for before, after in [(12, 0), (40, 0), (40, 100), (400, 400)]:
        content = f"{ENGLISH * before}{text}\n{ENGLISH * after}"
        (passage,), _ = read(write(tmp_path / "a.txt", content.encode(encoding)))
        assert passage.text == content


def test_a_gbk_table_of_short_cells_is_read(tmp_path):
    rows = [["早上好", "早"], ["几点了", "三点"], ["谢谢", "别客气"], ["晚安", "好梦"]]
    content = "prompt,completion\r\n" + "".join(",".join(row) + "\r\n" for row in rows)
    assert [list(row.values()) for row in fields_of(write(tmp_path / "a.csv", content.encode("gbk")))] == rows


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    "text", ["é", "a\u2019", "好", "\U0001f600", "+AGE- ~{ab~}", "a \x1b(B\x1b[m b", '<meta charset="gbk"> é', "BM é"]
)
def test_utf8_is_read_without_a_remark(tmp_path, text, mark):
    (passage,), remarks = read(write(tmp_path / "a.txt", mark + text))
    assert (passage.text, remarks) == (text, [])


@pytest.mark.parametrize("encoding", ["mac_roman", "cp437", "utf-16-be"])
def test_a_given_encoding_is_used_and_shown(tmp_path, encoding):
    (row,), (remark,) = read(write(tmp_path / "a.csv", "text\nnaïve\n".encode(encoding)), encoding=encoding)
    assert row.fields == {"text": "naïve"}
    assert f"read as {encoding}, in which a line reads 'naïve'" in remark


def test_an_encoding_that_cannot_start_on_the_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot be read as utf-16.*--encoding"):
        read(write(tmp_path / "a.csv", "text\nab\n"), encoding="utf-16")


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
@pytest.mark.parametrize(
    "text",
    [
        "Где находится библиотека\n",
        "図書館はどこですか。\nカフェの隣にあります。\n",
        ("ห้องสมุดอยู่ที่ไหน" * 3 + " a b c\n") * 9,
    ],
    ids=["Russian", "Japanese", "Thai"],
)
def test_wide_encodings_are_found_with_little_ascii(tmp_path, encoding, text):
    assert read(write(tmp_path / "a.txt", text.encode(encoding)))[0][0].text == text


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "cp1251"])
def test_the_first_letters_beyond_ascii_decide_however_late_they_come(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 50_000)
    text = "Где находится библиотека" if encoding == "cp1251" else "图书馆在咖啡馆的旁边。孩子们喜欢读书。"
    rows, remarks = read(write(tmp_path / "a.csv", ("text\n" + f"{'a' * 999}\n" * 1040 + text).encode(encoding)))
    assert (rows[-1].fields, len(remarks)) == ({"text": text}, encoding != "utf-8")


def test_detection_holds_only_the_start_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 10_000)
    path = write(tmp_path / "a.jsonl", f'{{"text": "é{"a" * 5000}"}}\n' * 2000)
    (source,) = find_sources((str(path),))
    next(source.read(ReadOptions(print)))
    count, peak = peak_of(lambda: sum(isinstance(row, Row) for row in source.read(ReadOptions(print))))
    assert count == 2000
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize("first", ["café", "plain"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\n{"text": "%s"}\n{"text": "b#d"}\n{"text": "z"}'),
        ("a.json", '[\n{"text": "%s"},\n{"text": "b#d"},\n{"text": "z"}]'),
        ("a.csv", 'text\n%s\n"b#d"\nz'),
        ("a.tsv", "text\n%s\nb#d\nz"),
    ],
)
def test_one_damaged_byte_costs_one_row(tmp_path, name, content, first):
    path = write(tmp_path / name, (content % first).encode().replace(b"#", b"\xff"))
    (good, bad, last), remarks = read(path, encoding="utf-8")
    assert (good.fields, bad.origin.number, last.fields, remarks) == ({"text": first}, 3, {"text": "z"}, [])
    assert "not text in the file's encoding" in bad.reason


def test_a_damaged_line_of_text_is_a_bad_row(tmp_path):
    (bad, passage), _ = read(write(tmp_path / "a.txt", "café\n".encode() + b"b\xffd\nend"), encoding="utf-8")
    assert (type(bad), bad.origin.number, passage.text) == (BadRow, 2, "café\nend")


@pytest.mark.parametrize(("unit", "ending"), [("a line\n", "\n"), ("word ", "word"), ("x", "x")])
def test_a_large_text_comes_in_parts(tmp_path, unit, ending):
    text = unit * (5 * decoding.PART_CHARACTERS // 2 // len(unit))
    parts, _ = read(write(tmp_path / "a.txt", text.replace("\n", "\r\n")))
    assert "".join(part.text for part in parts) == text
    assert [(type(part), part.is_last) for part in parts] == [(Passage, False), (Passage, False), (Passage, True)]
    assert parts[0].text.endswith(ending)
    assert parts[1].origin.number == parts[0].text.count("\n") + 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b" \n", "is empty"),
        ("a.csv", b"prompt,completion\n", "has no rows"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 50, mtime=0)[:-12], "damaged gzip"),
        ("a.txt", b"%PDF-1.7", "is a PDF"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1", r"Save it as \.xlsx"),
        ("a.xlsx", b"PK\x03\x04 cut", "cannot be read as an Excel workbook"),
        ("a.parquet", b"PAR1\x15 cut", "cannot be read as Parquet"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.csv", b"<!DOCTYPE html><html>", "web page"),
        ("notes", b"Some prose.\nMore of it.", "Give it an ending"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(write(tmp_path / name, content))


def packed(start, megabytes, end):
    return gzip.compress(start) + gzip.compress(b"a" * 2**20) * megabytes + gzip.compress(end)


def peak_of(action):
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "start", "end"),
    tiered([("a.jsonl", b'{"text": "', b'"}\n{"text": "z"}'), ("a.csv", b"text\n", b"\nz")], slow=[0, 1]),
)
def test_a_row_beyond_the_limit_is_passed_without_being_held(tmp_path, name, start, end):
    path = write(tmp_path / f"{name}.gz", packed(start, 100, end))
    ((bad, good), _), peak = peak_of(lambda: read(path))
    assert f"more than {MAX_ROW_CHARACTERS:,} characters" in bad.reason
    assert good.fields == {"text": "z"}
    assert peak < 1.5 * MAX_ROW_CHARACTERS


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    tiered(
        [
            ("a.json", b'[{"text": "', "more than 32,000,000 characters"),
            ("a.csv", b'text,n\n"a\n', "quote is not closed"),
            ("a.jsonl", '{"text": "é'.encode(), "unpacks to more than"),
        ],
        quick=[0],
        slow=[1, 2],
    ),
)
def test_a_file_that_unpacks_without_end_is_refused(tmp_path, name, start, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / f"{name}.gz", packed(start, 5000, b"")))


def steps_of(action):
    """The action's result, and how often Python entered a function or a generator for it."""
    steps = itertools.count()
    sys.setprofile(lambda frame, event, argument: event == "call" and next(steps))
    try:
        return action(), next(steps)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize(
    ("name", "start", "blank", "end"),
    tiered(
        [
            ("a.jsonl", '{"text": "a"}\n', "\n", '{"text": "z"}'),
            ("a.jsonl", '{"text": "a"}\n', " ,\r\n", '{"text": "z"}'),
            ("a.json", '[{"text": "a"},\n', "\n", '{"text": "z"}]'),
            ("a.csv", "text\na\n", "\r\n", "z"),
            ("a.csv", "text,n\na,1\n", " ,\n", "z,2"),
        ],
        quick=[0, 2, 3],
    ),
)
def test_blank_lines_are_passed_in_runs(tmp_path, name, start, blank, end):
    lines = 2_000_000
    path = write(tmp_path / f"{name}.gz", gzip.compress((start + blank * lines + end).encode()))
    ((first, last), _), steps = steps_of(lambda: read(path))
    assert (first.fields["text"], last.fields["text"]) == ("a", "z")
    assert last.origin.number == start.count("\n") + lines + 1
    assert steps < lines / 20


def test_a_run_of_blank_lines_stays_in_its_quoted_cell(tmp_path):
    cell = "a" + "\n, \n" * 40_000 + "b"
    (row, last), _ = read(write(tmp_path / "a.csv", f'text,n\n"{cell}",1\nz,2'))
    assert (row.fields["text"], last.origin.number) == (cell, 80_003)


def test_blank_parts_of_a_text_are_not_passed_on(tmp_path):
    blanks = "\n" * (3 * decoding.PART_CHARACTERS)
    parts, _ = read(write(tmp_path / "a.txt", f"a{blanks}z"))
    assert [part.text.strip() for part in parts] == ["a", "z"]
    with pytest.raises(InputError, match="has no rows"):
        read(write(tmp_path / "b.txt", blanks))


@pytest.mark.parametrize(
    ("name", "junk"),
    [("a.jsonl", b"```\n"), ("a.jsonl", b"{}"), ("a.json", b"[]"), ("a.csv", b"x\n"), ("a.csv", b'""\n')],
)
def test_junk_that_unpacks_far_is_refused_at_its_start(tmp_path, name, junk):
    path = write(tmp_path / f"{name}.gz", gzip.compress(junk * (2_000_000 // len(junk))))

    def refused():
        with pytest.raises(InputError, match="unpacks to more than 500 times"):
            read(path)

    assert steps_of(refused)[1] < 100_000


@pytest.mark.parametrize("layout", ["[%s]", '{"data": [%s]}'])
def test_an_array_is_streamed(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 50_000)
    path = write(tmp_path / "a.json", layout % ",".join([json.dumps({"text": "a" * 5000})] * 2000))
    (source,) = find_sources((str(path),))
    count, peak = peak_of(lambda: sum(isinstance(row, Row) for row in source.read(ReadOptions(lambda remark: None))))
    assert count == 2000
    assert peak < path.stat().st_size / 10
