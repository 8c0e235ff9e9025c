import datetime
import decimal
import itertools
import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from anytune import InputError
from anytune.data.readers import values
from anytune.data.readers.rows import ReadOptions
from anytune.data.readers.sources import find_sources
from tests.data.readers.saved import fields_of, parquet, read, write

ROWS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "weight": 0}], "system": None},
    {"messages": [{"role": "user", "name": "Ann"}], "system": "Be brief."},
]
TABLES = {
    "Dataset": datasets.Dataset.from_list,
    "formatted Dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "reordered Dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]),
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "pandas": pd.DataFrame,
    "pandas with an index": lambda rows: pd.DataFrame(rows).set_index("system"),
    "pandas from Arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "polars": lambda rows: pl.from_arrow(pa.Table.from_pylist(rows)),
    "pyarrow": pa.Table.from_pylist,
}


def digest(*data):
    return [source.digest() for source in find_sources(data)]


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_rows_that_it_was_made_from(kind):
    table = TABLES[kind](ROWS)
    assert fields_of(table) == ROWS
    assert digest(table) != digest(TABLES[kind](ROWS[::-1]))
    assert (digest(table) == digest(TABLES[kind](ROWS))) == (kind != "IterableDataset")


def test_a_transform_of_a_dataset_is_applied():
    table = datasets.Dataset.from_list([{"a": "x"}]).with_transform(lambda batch: {"text": batch["a"]})
    assert fields_of(table) == [{"text": "x"}]


def test_an_endless_stream_gives_its_first_rows():
    (source,) = find_sources((datasets.IterableDataset.from_generator(lambda: ({"n": n} for n in itertools.count())),))
    assert source.digest() == source.digest()
    assert [row.fields["n"] for row in itertools.islice(source.read(ReadOptions(print)), 2)] == [0, 1]


def test_splits_of_a_dataset_dict_and_of_its_folder(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test", "extra")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "cached"})
    for data in (datasets.DatasetDict(splits), tmp_path / "saved"):
        assert fields_of(data) == [{"text": "train"}]
        assert fields_of(data, split="extra") == [{"text": "extra"}]
        assert fields_of(data, held_out=True) == [{"text": "test"}]
        assert "split 'train' was read, and not" in read(data)[1][0]


def test_values_become_plain():
    row = {"a": np.int64(3), "b": np.array([[1, 2]]), "c": np.float32(0.1), "d": (np.str_("x"), np.bool_(True))}
    row |= {"e": float("nan"), "f": pd.NA, "g": datetime.date(2024, 3, 5), "h": decimal.Decimal("1.50"), "i": {1: None}}
    (plain,) = fields_of(row)
    assert repr(list(plain.values())) == "[3, [[1, 2]], 0.1, ['x', True], None, None, '2024-03-05', 1.5, {'1': None}]"
    assert plain["h"].written == "1.50"


def test_arrow_types_become_plain(tmp_path):
    columns = {
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"default": null}'], pa.json_()),
        "single": pa.array([0.1], pa.float32()),
        "category": pa.array(["a"]).dictionary_encode(),
    }
    path = write(tmp_path / "a.parquet", parquet(pa.table(columns)))
    assert fields_of(path) == [{"map": {"k": 1}, "json": {"default": None}, "single": 0.1, "category": "a"}]


def test_rows_that_json_could_not_hold_are_bad_rows(monkeypatch):
    monkeypatch.setattr(values, "MAX_ROW_CHARACTERS", limit := 100_000)
    looped, doubled = {}, ["a"]
    looped["text"] = [looped, looped]
    for _ in range(60):
        doubled = [doubled, doubled]
    rows = [looped, {"text": doubled}, {"text": "a" * (limit + 1)}, {"a": {1}}, {"b": b"\xff"}, "text"]
    causes = ["hold itself", "characters", "characters", "'a' holds a set", "'b' holds binary data", "found a str"]
    for number, (bad, cause) in enumerate(zip(read(*rows)[0], causes, strict=True), start=1):
        assert str(bad.origin) == f"row {number}"
        assert cause in bad.reason
    assert digest(looped) != digest({"text": "a"})


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "same column name twice"),
        (pa.table([[1], [2]], names=["a", "a"]), {}, "same column name twice"),
        (7, {}, "type int cannot be read"),
        ({"text": "a"}, {"split": "test"}, "no splits in the data from Python"),
    ],
)
def test_what_cannot_be_read_says_why(data, keys, cause):
    with pytest.raises(InputError, match=cause):
        read(data, **keys)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", parquet(pa.table({"text": ["a"]})))
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"pip install 'anytune\[parquet\]'"):
        read(path)
