import datasets
import pyarrow as pa
import pytest
import yaml
from datasets import ClassLabel, Features, List, Value

from anytune import InputError
from anytune.data.readers.sources import find_sources
from anytune.runs.folder import json_lines
from tests.data.readers.saved import fields_of, parquet, read, write
from tests.data.readers.stand_in_hub import hub as hub

MOOD = ClassLabel(names=["sad", "glad", "no"])
FEATURES = Features(
    n=Value("int64"), label=MOOD, tags=List(MOOD), parts=List({"kind": MOOD, "n": Value("int64")}), about={"mood": MOOD}
)
STORED = [
    {"n": 1, "label": 1, "tags": [2, 0], "parts": [{"kind": 0, "n": 0}], "about": {"mood": 2}},
    {"n": 0, "label": -1, "tags": [], "parts": [], "about": {"mood": 0}},
]
NAMED = [
    {"n": 1, "label": "glad", "tags": ["no", "sad"], "parts": [{"kind": "sad", "n": 0}], "about": {"mood": "no"}},
    {"n": 0, "label": None, "tags": [], "parts": [], "about": {"mood": "sad"}},
]


@pytest.fixture
def dataset():
    return datasets.Dataset.from_list(STORED, features=FEATURES)


def card_of(features, subset="default"):
    card = {}
    datasets.info.DatasetInfosDict({subset: datasets.DatasetInfo(features=features)}).to_dataset_card_data(card)
    return card


def folder_with_card(folder, card, files):
    for path, content in (files | {"README.md": f"---\n{yaml.safe_dump(card)}---\n"}).items():
        write(folder / path, content)
    return folder


def test_objects_of_datasets_give_names(dataset):
    streamed, transformed = dataset.to_iterable_dataset(), dataset.with_transform(lambda batch: batch)
    for data in (dataset, dataset.with_format("numpy"), datasets.DatasetDict(train=dataset), streamed, transformed):
        assert fields_of(data) == NAMED
    assert fields_of(dataset.rename_column("label", "mood").select([0]))[0]["mood"] == "glad"


def test_files_of_datasets_give_names(dataset, tmp_path):
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "splits")
    for name in ("a.parquet", "one", "splits"):
        assert (fields_of(tmp_path / name), read(tmp_path / name)[1]) == (NAMED, [])


def test_a_card_gives_names_to_files_that_have_none(hub, tmp_path):
    files = {"train.parquet": parquet(pa.Table.from_pylist(STORED))}
    hub.publish(files, card_of(FEATURES))
    copy = folder_with_card(tmp_path / "copy", card_of(FEATURES), files)
    for data in ("owner/chats", "hf://datasets/owner/chats/train.parquet", copy):
        assert fields_of(data) == NAMED


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "label\n1\n0\n"), ("a.csv", "label\nglad\nsad\n"), ("a.jsonl", '{"label": 1}\n{"label": 0}')],
)
def test_a_card_names_the_classes_of_text_files_as_in_datasets(tmp_path, name, content):
    folder = folder_with_card(tmp_path / "d", card_of(Features(label=MOOD)), {name: content})
    expected = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    names = expected.features["label"].int2str(list(expected["label"]))
    assert [row["label"] for row in fields_of(folder)] == names == ["glad", "sad"]


def test_the_chosen_subsets_names_win_over_the_files_own(dataset, tmp_path):
    infos = [
        card_of(Features(label=ClassLabel(names=names)), subset)["dataset_info"]
        for subset, names in {"en": ["a", "b"], "fr": ["triste", "gai"]}.items()
    ]
    card = {"dataset_info": infos, "configs": [{"config_name": x, "data_files": "*.parquet"} for x in ("en", "fr")]}
    dataset.to_parquet(folder_with_card(tmp_path, card, {}) / "a.parquet")
    assert fields_of(tmp_path, subset="fr")[0] == NAMED[0] | {"label": "gai"}


def test_a_number_without_a_name_is_a_bad_row(tmp_path):
    (bad,), _ = read(folder_with_card(tmp_path, card_of(Features(label=MOOD)), {"a.jsonl": '{"label": 3}'}))
    assert "'label' is class 3, but only classes 0 to 2 have names" in bad.reason


def test_other_names_give_another_digest(tmp_path):
    digests = set()
    for names in (["a", "b"], ["b", "a"]):
        features = Features(label=ClassLabel(names=names))
        folder = folder_with_card(tmp_path, card_of(features), {"a.jsonl": '{"label": 1}'})
        for data in (str(folder), datasets.Dataset.from_list([{"label": 1}], features=features)):
            digests.add(find_sources((data,))[0].digest())
    assert len(digests) == 4


@pytest.mark.parametrize("encoding", [None, "utf-16"])
def test_saved_rows_read_back_the_same(dataset, tmp_path, encoding):
    path = write(tmp_path / "rows.jsonl", b"".join(json_lines(read(dataset)[0], encoding)))
    assert fields_of(path, encoding=encoding) == NAMED


def test_a_card_of_nested_aliases_is_refused(tmp_path):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
    write(tmp_path / "README.md", f"---\na0: &a0 [x]\n{levels}configs:\n- data_files: [*a30]\n---\n")
    with pytest.raises(InputError, match=r"not usable YAML.*alias"):
        read(tmp_path)
