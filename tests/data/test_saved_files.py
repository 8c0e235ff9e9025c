"""Small files and folders as people leave them, through to their tokens."""

import datasets
import pytest

from anytune import InputError
from tests import tiny
from tests.data.labelling import chat, dataset_of, tokens_of

CLEAN = [chat("a", "b")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("unicode.txt", "My title\t\r\nPrompt\tResponse\r\na\tb\r\n"),
        ("notes.csv", "User,Bob\nDate,2024\n\nprompt,response\na,b"),
    ],
)
def test_a_header_below_other_lines(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode("utf-16"))
    assert tokens_of([tmp_path / name]) == tokens_of(CLEAN)


def test_classes_that_are_stored_as_numbers_train_as_their_names(tmp_path):
    table = datasets.Dataset.from_dict({"prompt": ["a"], "response": ["b"]}).class_encode_column("response")
    table.to_parquet(tmp_path / "rows.parquet")
    assert tokens_of([tmp_path / "rows.parquet"]) == tokens_of(CLEAN)


def test_columns_are_not_ignored_for_a_text_file(tmp_path):
    (tmp_path / "book.txt").write_bytes(b"Once upon a time")
    with pytest.raises(InputError, match="columns is set, but this file is plain text"):
        dataset_of([tmp_path / "book.txt"], columns={"prompt": "x", "response": "y"})


@pytest.mark.parametrize(
    "word", ["Acme\u2122", "m\u00b2", "\u00dcber", "n\u00e3o", "\u00bfQu\u00e9? S\u00ed se\u00f1or"]
)
def test_a_western_file_with_few_accents(tmp_path, word):
    (tmp_path / "rows.csv").write_bytes(f"prompt,response\na,{word}".encode("cp1252"))
    assert tokens_of([tmp_path / "rows.csv"]) == tokens_of([chat("a", word)])


@pytest.mark.parametrize(
    ("read", "left"),
    [
        (["diet", "strength_training"], []),
        (["diet", "dev_tools"], []),
        (["chats"], ["chats_test"]),
        (["chats_train"], ["test_chats"]),
        (["chats"], ["run/adapter_config", "run/metrics"]),
    ],
)
def test_which_files_of_a_folder_train(tmp_path, read, left):
    (tmp_path / "run").mkdir()
    for name in (*read, *left):
        tiny.write_jsonl(tmp_path / f"{name}.json", CLEAN)
    origins = {example.origin for example in dataset_of([tmp_path]).examples}
    assert origins == {f"{tmp_path / name}.json, line 1" for name in read}
