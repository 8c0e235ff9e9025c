import json
import os
import threading
from pathlib import Path

import psutil
import pytest

from anytune import InputError
from anytune.data.readers.rows import ReadOptions
from anytune.data.readers.sources import find_sources, portable
from tests.data.readers.saved import KNOWN, fields_of, read, saved_ways, write


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*paths):
    """Each file has one row, which is its name."""
    for path in paths:
        write(Path(path), json.dumps({"text": path}))


def names_read(*data, **keys):
    return [row["text"] for row in fields_of(*data, **keys)]


def digest(*data):
    return [source.digest() for source in find_sources(data)]


def test_a_folder_gives_its_data_in_order_and_says_what_it_left():
    make("d/b10.jsonl", "d/b2.json", "d/a/z.jsonl", "d/.h.jsonl", "d/.git/x.json", "d/~$b.xlsx", "d/README.md")
    make("d/prompt.txt", "d/run.py")
    write(Path("d/empty.csv"), "")
    assert names_read("d") == ["d/a/z.jsonl", "d/b2.json", "d/b10.jsonl"]
    others, empty = read("d")[1]
    assert "'prompt.txt', 'run.py'" in others
    assert "empty.csv" in empty


def test_titles_of_documents_are_not_splits():
    for name in ("A train journey.txt", "test_results.md", "other.txt", "README.md"):
        write(Path("d", name), name)
    assert [passage.text for passage in read("d")[0]] == ["A train journey.txt", "other.txt", "test_results.md"]


@pytest.mark.parametrize("entry", ["d", "d/**/*.jsonl"])
@pytest.mark.parametrize(
    ("train", "held"),
    [
        ("train.jsonl", "test.jsonl"),
        ("chats.jsonl", "chats_val.jsonl"),
        ("myTrain2.jsonl", "myEval2.jsonl"),
        ("train/a.jsonl", "dev/a.jsonl"),
        ("data/train_sft-00000-of-00001-ab.jsonl", "data/test_sft-00000-of-00001-cd.jsonl"),
    ],
)
def test_held_out_files_are_never_trained_on(entry, train, held):
    make(f"d/{train}", f"d/{held}")
    assert names_read(entry) == [f"d/{train}"]
    assert held in read(entry)[1][0]
    assert names_read(entry, held_out=True) == [f"d/{held}"]
    assert "was held out" in read(entry, held_out=True)[1][0]


def test_split_and_subset_choose_in_a_folder():
    make("d/en/train.jsonl", "d/en/valid.jsonl", "d/en/test.jsonl", "d/en/all.jsonl", "d/fr/train.jsonl")
    assert names_read("d", subset="en", split="test") == ["d/en/test.jsonl"]
    assert names_read("d", subset="en", split="all") == ["d/en/all.jsonl"]
    assert names_read("d", subset="en", split="test", held_out=True) == ["d/en/valid.jsonl"]
    assert "named after no split were passed over: 'en/all.jsonl'" in read("d", subset="en")[1][1]


def test_a_file_that_is_named_is_read():
    make("test.jsonl", "a[1].jsonl", "a1.jsonl", "d[1]/b.jsonl")
    assert names_read("test.jsonl", "a[1].jsonl", "d[1]/*.jsonl") == ["test.jsonl", "a[1].jsonl", "d[1]/b.jsonl"]
    assert names_read("tes*.jsonl") == names_read("test.jsonl", held_out=True, split="x", subset="y") == ["test.jsonl"]


def test_a_file_named_twice_is_remarked_on():
    make("d/a.jsonl")
    rows, (remark,) = read("d", "d/../d/a.jsonl")
    assert len(rows) == 2
    assert "more than once" in remark


@pytest.mark.parametrize(
    ("entry", "keys", "cause"),
    [
        ("d/tset.jsonl", {}, "was not found.*Did you mean 'test.jsonl'"),
        ("data/train.jsonl", {}, "was not found"),
        ("mine/train.jsnol", {}, "was not found"),
        ("d/chats", {}, "was not found"),
        ("d/*.csv", {}, "No data file matches"),
        ("d", {}, "no split 'train', only 'test'"),
        ("code", {}, "has no JSON.*only 'run.py'"),
        ("d/test.jsonl", {"split": "test"}, "no splits in"),
        ("d/test.jsonl", {"subset": "en"}, "no such subset"),
        ("https://example.invalid/a.jsonl", {}, "web address"),
        ("", {}, "not a file name"),
    ],
)
def test_a_name_that_cannot_be_used_says_why(entry, keys, cause):
    make("d/test.jsonl", "code/run.py")
    with pytest.raises(InputError, match=cause):
        find_sources((entry,), **keys)


def test_the_digest_follows_content_names_and_remarks():
    make("d/train.jsonl")
    digests = [digest("d")]
    assert digest("d") == digests[0]
    make("d/test.jsonl")
    digests.append(digest("d"))
    write(Path("d/train.jsonl"), '{"text": "d/train.jsonX"}')
    digests.append(digest("d"))
    Path("d").rename("e")
    assert len({found for (found,) in [*digests, digest("e")]}) == 4


def test_a_portable_entry_means_the_same_elsewhere(tmp_path, monkeypatch):
    make("in [1]/d/a.jsonl")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "in [1]"))
    monkeypatch.chdir("in [1]")
    entries = [portable(entry) for entry in ("d/a.jsonl", "d", "d/*.jsonl", "~/d")]
    monkeypatch.chdir(tmp_path)
    assert names_read(*entries) == ["in [1]/d/a.jsonl"] * 4
    assert portable("owner/name-v0.1") == "owner/name-v0.1"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes among its files")
def test_a_pipe_can_be_read_again():
    os.mkfifo("pipe")
    (source,) = find_sources(("pipe",))
    threading.Thread(target=make, args=["pipe"], daemon=True).start()
    assert source.digest() == source.digest()
    assert [row.fields for _ in range(2) for row in source.read(ReadOptions(print))] == [{"text": "pipe"}] * 2


def test_stopping_early_closes_the_file(tmp_path):
    process = psutil.Process()
    for name, path in saved_ways([{"text": "a"}, {"text": "b"}], tmp_path):
        if "clean" in name or "gzip" in name:
            rows = find_sources((str(path),))[0].read(ReadOptions(print, KNOWN))
            assert next(rows).fields == {"text": "a"}
            rows.close()
            assert str(path) not in [file.path for file in process.open_files()], name
