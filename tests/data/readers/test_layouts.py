"""Which files of a folder are read, with `datasets` as the oracle."""

import json
import os
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from anytune import InputError
from anytune.data.readers.file_names import HELD_OUT
from anytune.data.readers.rows import BadRow, Row
from tests.data.readers.saved import fields_of, parquet, read, workbook, write


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(names):
    """Each file of the folder d has one row, which is its name."""
    for name in names.split():
        contents = {".csv": f"text\n{name}\n", ".parquet": parquet(pa.table({"text": [name]})), ".txt": name}
        write(Path("d", name), contents.get(Path(name).suffix, json.dumps({"text": name})))


def names_read(*data, **keys):
    return sorted(row["text"] for row in fields_of(*(data or ["d"]), **keys))


@pytest.mark.parametrize(
    "names",
    [
        "data/good-00000-of-00002.parquet data/good-00001-of-00002.parquet data/bad-00000-of-00001.parquet",
        "data/train-00000-of-00001.parquet data/bad-00000-of-00001.parquet train.parquet raw/train.jsonl",
        "data/train_sft-00000-of-00001-ab.jsonl data/train_gen-00000-of-00001-cd.jsonl",
        "train.csv train.parquet test.csv test.parquet",
        "csv/rows.csv json/rows.jsonl parquet/rows.parquet",
        "a.csv b.csv all.parquet",
        "a.json b.jsonl c.csv",
        "chats_train.jsonl chats_raw.jsonl",
        "training_data.jsonl raw.jsonl",
        "chats_training.jsonl chats_test.jsonl chats.jsonl",
        "train_1.jsonl train_2.jsonl test_set.jsonl dev.jsonl all.jsonl",
        "train/a.jsonl train/b.jsonl train.jsonl test/a.jsonl",
        "en/train.csv fr/train.csv en/valid.csv",
        "part-00000-of-00002.jsonl part-00001-of-00002.jsonl __old__/a.jsonl",
        "en/en-00000-of-00001.jsonl fr/fr-00000-of-00001.jsonl",
        "pretrain.jsonl latest.jsonl dataset_info.json",
    ],
)
def test_splits_and_formats_are_those_of_datasets(names):
    make(names)
    splits = datasets.load_dataset_builder(str(Path("d").resolve()), cache_dir="cache").config.data_files
    for split, files in splits.items():
        expected = sorted(Path(file).relative_to(Path("d").resolve()).as_posix() for file in files)
        assert names_read(split=str(split)) == expected
    if "train" not in splits:
        with pytest.raises(InputError, match=r"no split 'train', only .*Choose with --split"):
            read("d")


def test_good_and_bad_shards_are_not_pooled_when_their_own_folder_is_given():
    make("good-00000-of-00001.jsonl bad-00000-of-00001.jsonl")
    assert names_read(split="good") == ["good-00000-of-00001.jsonl"]
    with pytest.raises(InputError, match="no split 'train', only 'bad', 'good'"):
        read("d")


def test_shards_of_one_name_are_the_data():
    make("data/part-00000-of-00001.jsonl sample.jsonl")
    assert names_read() == ["data/part-00000-of-00001.jsonl"]


def test_a_test_file_in_a_folder_for_training_is_held_out():
    make("training_data/train.jsonl training_data/test.jsonl")
    assert (names_read(), names_read(held_out=True)) == (["training_data/train.jsonl"], ["training_data/test.jsonl"])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("data.csv test_set.csv", "'test_set.csv' may be held out or not.*such as 'data.csv'"),
        ("a.txt b.txt words.csv", "more text files .* than tables"),
        ("a.png a.txt b.JPG b.txt c.txt", r"named as its images are \('a.txt', 'b.txt'\).*metadata.csv"),
    ],
)
def test_an_unclear_folder_is_refused(names, cause):
    make(names)
    with pytest.raises(InputError, match=cause):
        read("d")


def test_a_glob_takes_topics_and_formats_as_they_come():
    make("night_train.csv cooking.jsonl")
    assert names_read("d/*") == ["cooking.jsonl", "night_train.csv"]


def test_a_shard_in_an_unread_packing_is_not_left_out():
    make("a.jsonl")
    write(Path("d/b.jsonl.zst"), b"\x28\xb5\x2f\xfd")
    with pytest.raises(InputError, match=r"b.jsonl.zst' is packed with zstd"):
        read("d")


@pytest.mark.parametrize("entry", ["d", "d/*"])
def test_a_table_under_two_endings_is_read_once(entry):
    make("a.json a.jsonl a.jsonl.gz a.csv b.jsonl")
    assert names_read(entry) == ["a.jsonl", "b.jsonl"]


def test_a_file_that_is_matched_twice_is_read_once():
    make("a1.jsonl a2.jsonl b2.jsonl")
    assert names_read("d/a*", "d/*2.jsonl") == ["a1.jsonl", "a2.jsonl", "b2.jsonl"]
    write(Path("d/README.md"), "---\nconfigs:\n- config_name: default\n  data_files: ['a*', '*2.jsonl']\n---\n")
    assert names_read() == ["a1.jsonl", "a2.jsonl", "b2.jsonl"]


@pytest.mark.skipif(os.name == "nt", reason="Links need a privilege on Windows")
def test_links_do_not_repeat_rows_or_hide_a_split():
    make("a/x.jsonl")
    Path("d/a/latest.jsonl").symlink_to("x.jsonl")
    Path("d/a/up").symlink_to("..")
    Path("d/b").symlink_to("a")
    os.link("d/a/x.jsonl", "d/hard.jsonl")
    assert names_read() == names_read("d/*") == ["a/x.jsonl"]
    make("test/y.jsonl other.jsonl")
    Path("d/train").symlink_to("a")
    assert names_read() == ["a/x.jsonl"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.jsonl val.jsonl test.jsonl", "val.jsonl"),
        ("train.jsonl test.jsonl", "test.jsonl"),
        ("train.jsonl", "train.jsonl"),
        ("data/train-00000-of-00001.jsonl data/extra-00000-of-00001.jsonl", "data/train-00000-of-00001.jsonl"),
        ("rows.jsonl", "rows.jsonl"),
    ],
)
def test_evaluation_takes_the_held_out_split_if_there_is_one(names, expected):
    make(names)
    assert names_read(split=HELD_OUT) == names_read("d/**/*.jsonl", split=HELD_OUT) == [expected]


def test_evaluation_takes_the_held_out_table_or_sheet_and_checks_its_subset():
    tables = datasets.DatasetDict({x: datasets.Dataset.from_list([{"text": x}]) for x in ("train", "test")})
    book = write(Path("a.xlsx"), workbook(Train=[["text"], ["train"]], Test=[["text"], ["test"]]))
    assert names_read(tables, split=HELD_OUT) == names_read(book, split=HELD_OUT) == ["test"]
    assert "split 'test' was read, and not 'train'" in read(tables, split=HELD_OUT)[1][0]
    with pytest.raises(InputError, match="no such subset"):
        read(tables, split=HELD_OUT, subset="en")


@pytest.mark.parametrize(
    "manifest", ["dataset_info.json", "state.json", "metadata.csv", "manifest.json", "train_stats.json", "_SUCCESS"]
)
def test_a_known_manifest_is_left_out(manifest):
    make(f"rows.json {manifest}")
    assert names_read() == names_read("d/*") == ["rows.json"]


def test_a_table_named_as_a_manifest_is_read_when_nothing_else_is_data():
    make("metadata.jsonl prompt.txt")
    assert names_read() == ["metadata.jsonl"]
    make("other.txt")
    assert [passage.text for passage in read("d")[0]] == ["other.txt", "prompt.txt"]


@pytest.mark.parametrize("content", ['{"rows": 1, "version": 2}', '{"files": [{"path": "rows.json"}]}'])
@pytest.mark.parametrize("name", ["about.json", "summary.json"])
def test_any_other_manifest_is_named_as_the_cause(name, content):
    make("rows.json")
    write(Path("d", name), content)
    items = {type(item): item for item in read("d")[0]}
    assert items[Row].fields == {"text": "rows.json"}
    assert name in str(items[BadRow].origin)
    assert f"manifest that describes the data in '{Path('d/rows.json')}'" in items[BadRow].reason


@pytest.mark.parametrize("name", ["summary.json", "rows.json"])
def test_a_manifest_whose_format_wins_is_named_as_the_cause(name):
    make("rows.csv")
    write(Path("d", name), '{"rows": 1}')
    (bad,), _ = read("d")
    assert f"manifest that describes the data in '{Path('d/rows.csv')}'" in bad.reason


def test_a_manifest_given_as_the_data_is_named_as_the_cause():
    (bad,), _ = read(write(Path("dataset_info.json"), '{"chats": {"file_name": "chats.json"}}'))
    assert "seems to be a manifest" in bad.reason


def test_files_that_all_have_unknown_columns_are_no_manifests():
    for name in ("a", "b"):
        write(Path("d", f"{name}.json"), '{"ask": "a", "say": "b"}')
    assert fields_of("d") == [{"ask": "a", "say": "b"}] * 2
