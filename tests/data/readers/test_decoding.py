import gzip
import json
import tracemalloc

import pytest

from anytune import InputError
from anytune.data.readers import streams, texts
from anytune.data.readers.rows import MOST_CHARACTERS, BadRow, Passage, Reading, Row
from anytune.data.readers.sources import find_sources
from tests.data.readers.saved import WIDE_ENCODINGS, fields_of, read, write

SENTENCES = [
    ("cp1252", "1252", "It\u2019s “free” \u2013 or €5…"),
    ("cp1252", "1252", "café"),
    ("cp1252", "1252", "Café or tea? déjà vu"),
    ("cp1252", "1252", "naïve résumé"),
    ("cp1252", "1252", "à la carte"),
    ("gbk", "936", "我的iPhone坏了"),
    ("cp1252", "1252", "Müller met José in São Paulo and ate crème brûlée"),
    ("cp1250", "1250", "Děti rády čtou příběhy a učitelé říkají že je to důležité"),
    ("cp1250", "1250", "A gyerekek szeretnek olvasni és az idő gyönyörű ősszel"),
    ("cp1251", "1251", "Где находится библиотека"),
    ("cp1253", "1253", "Πού είναι βιβλιοθήκη"),
    ("cp1254", "1254", "Kafenin yan\u0131nda bulunuyor. Çocuklar kitap okumay\u0131 çok seviyor"),
    ("cp932", "932", "図書館はどこですか。カフェの隣にあります。"),
    ("gbk", "936", "图书馆在咖啡馆的旁边。孩子们喜欢读书。"),
    ("cp949", "949", "도서관은 어디에 있습니까"),
    ("cp950", "950", "圖書館在咖啡館的旁邊。孩子們喜歡讀書。"),
]


@pytest.mark.parametrize(("encoding", "number", "text"), SENTENCES, ids=[row[0] for row in SENTENCES])
def test_a_code_page_is_found_and_named(tmp_path, encoding, number, text):
    (row,), (remark,) = read(write(tmp_path / "a.csv", f"text,n\n{text},1\n".encode(encoding)))
    assert row.fields["text"] == text
    assert f"Windows-{number}" in remark


@pytest.mark.parametrize("encoding", WIDE_ENCODINGS)
@pytest.mark.parametrize("text", ["Где находится библиотека\n", "図書館はどこですか。\nカフェの隣にあります。\n"])
def test_wide_encodings_are_found_with_little_ascii(tmp_path, encoding, text):
    assert read(write(tmp_path / "a.txt", text.encode(encoding)))[0][0].text == text


def test_ambiguous_code_pages_are_named(tmp_path):
    text = "text\nÇocuklar çok seviyor ve öğretmenler bunun şart olduğunu söylüyor\n"
    with pytest.raises(InputError, match=r"ambiguous: it could be .* or .*Save it as UTF-8"):
        read(write(tmp_path / "a.csv", text.encode("cp1254")))


def test_mac_roman_is_never_taken_for_windows_1252(tmp_path):
    """Whether so little text is enough to tell depends on chardet's release."""
    try:
        found = fields_of(write(tmp_path / "a.csv", "text\nIt\u2019s a\nIt\u2019s b\n".encode("mac_roman")))
    except InputError as error:
        assert "ambiguous" in str(error) and "Mac Roman" in str(error)
    else:
        assert found == [{"text": "It\u2019s a"}, {"text": "It\u2019s b"}]


def test_the_whole_file_decides_its_encoding(tmp_path):
    filler = f"{'a' * 999}\n".encode() * 1100
    assert fields_of(write(tmp_path / "a.csv", b"text\n" + filler + b"tr\xe8s caf\xe9\n"))[-1] == {"text": "très café"}
    items, remarks = read(write(tmp_path / "b.csv", b"text\ncaf\xe9\n" + filler + "café\n".encode()))
    assert (type(items[0]), items[-1].fields, remarks) == (BadRow, {"text": "café"}, [])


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
    (good, bad, last), remarks = read(write(tmp_path / name, (content % first).encode().replace(b"#", b"\xff")))
    assert (good.fields, bad.origin.number, last.fields, remarks) == ({"text": first}, 3, {"text": "z"}, [])
    assert "not text in the file's encoding" in bad.reason


def test_a_damaged_line_of_text_is_a_bad_row(tmp_path):
    (bad, passage), _ = read(write(tmp_path / "a.txt", "café\n".encode() + b"b\xffd\nend"))
    assert (type(bad), bad.origin.number, passage.text) == (BadRow, 2, "café\nend")


@pytest.mark.parametrize(("unit", "ending"), [("a line\n", "\n"), ("word ", "word"), ("x", "x")])
def test_a_large_text_comes_in_parts(tmp_path, unit, ending):
    text = unit * (5 * texts.PART_CHARACTERS // 2 // len(unit))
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
    ("name", "start", "end"), [("a.jsonl", b'{"text": "', b'"}\n{"text": "z"}'), ("a.csv", b"text\n", b"\nz")]
)
def test_a_row_beyond_the_limit_is_passed_without_being_held(tmp_path, name, start, end):
    path = write(tmp_path / f"{name}.gz", packed(start, 100, end))
    ((bad, good), _), peak = peak_of(lambda: read(path))
    assert f"more than {MOST_CHARACTERS:,} characters" in bad.reason
    assert good.fields == {"text": "z"}
    assert peak < 1.5 * MOST_CHARACTERS


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("a.json", b'[{"text": "', "more than 32,000,000 characters"),
        ("a.csv", b'text,n\n"a\n', "quote is not closed"),
        ("a.jsonl", '{"text": "é'.encode(), "unpacks to more than"),
    ],
)
def test_a_file_that_unpacks_without_end_is_refused(tmp_path, name, start, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path / f"{name}.gz", packed(start, 5000, b"")))


@pytest.mark.parametrize("layout", ["[%s]", '{"data": [%s]}'])
def test_an_array_is_streamed(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 50_000)
    path = write(tmp_path / "a.json", layout % ",".join([json.dumps({"text": "a" * 5000})] * 2000))
    (source,) = find_sources((str(path),))
    count, peak = peak_of(lambda: sum(isinstance(row, Row) for row in source.read(Reading(lambda remark: None))))
    assert count == 2000
    assert peak < path.stat().st_size / 10
