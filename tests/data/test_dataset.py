"""A data set from small files and rows: its tokens, its account of omitted rows, and its cache."""

import os
import time

import datasets
import pytest

from anytune import InputError
from anytune.data import store
from anytune.data.dataset import count_shared, hold_out
from tests import tiny
from tests.data.labelling import FORGETFUL, chat, dataset_of, tokens_of

LONG_QUESTION = chat("ship " * 50, "b")

CLEAN = [chat("a", "b")]


def test_every_cut_and_dropped_row_is_listed_with_its_reason():
    dataset = dataset_of(
        [chat("a", "b"), chat("a", "ship " * 50), LONG_QUESTION, chat("a"), {"text": ""}], max_length=30
    )
    assert [(example.origin, len(example)) for example in dataset.examples] == [("row 1", 12), ("row 2", 30)]
    assert list(dataset.cut) == ["row 2: 64 tokens, and max_length is 30"]
    assert list(dataset.dropped) == [
        "row 3: max_length 30 cuts off all its trained tokens; it needs 64",
        "row 4: it has no assistant turn to train on",
        "row 5: it has no text to train on",
    ]
    assert dataset.why_unusable() == ""


def test_when_cutting_takes_many_answers_the_length_that_is_named_keeps_them():
    rows = [*tiny.chats(30), *[LONG_QUESTION] * 4, chat("ship " * 70, "b")]
    reason = dataset_of(rows, max_length=50).why_unusable()
    assert "whole answer of 5 of 35 rows, such as row 31. Pass --max-length 84 to keep them whole" in reason
    assert not dataset_of(rows, max_length=84).dropped
    assert "context is 70. Pass --max-length 64 to keep 4" in dataset_of(rows, max_length=50, context=70).why_unusable()
    assert dataset_of(rows[:-1], max_length=50).why_unusable() == ""
    assert dataset_of(rows, max_length=50, skip_bad_rows=True).why_unusable() == ""


def test_a_bad_row_is_an_error_with_its_line_unless_it_is_to_be_skipped(tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b"), {"x": 1}, chat("c", "d"), chat("a", "refuse")])
    file.write_bytes(file.read_bytes() + b'{"text": ')
    tokenizer = tiny.tokenizer("{{ raise_exception('no') if messages[-1].content == 'refuse' }}" + tiny.CHATML)
    with pytest.raises(InputError, match=r"rows.jsonl, line 2: its columns are 'x'.*--skip-bad-rows"):
        dataset_of([file], tokenizer)
    dataset = dataset_of([file], tokenizer, skip_bad_rows=True)
    assert [x.input_ids for x in dataset.examples] == [x for x, _ in tokens_of([chat("a", "b"), chat("c", "d")])]
    assert [line.partition("line ")[2][:14] for line in dataset.skipped] == [
        *("2: its columns", "4: the model's", "5: not valid J")
    ]


def test_max_rows_reads_no_further(tmp_path):
    first = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(2))
    second = tiny.write_jsonl(tmp_path / "b.jsonl", [chat("a", "b"), {"x": 1}])
    assert tokens_of([first, second], max_rows=3) == tokens_of([*tiny.chats(2), chat("a", "b")])


def test_duplicates_and_shared_rows_are_counted():
    rows = [chat("a", str(number)) for number in range(5)]
    dataset = dataset_of([*rows, rows[0], {"prompt": "a", "completion": "0"}])
    assert dataset.duplicates() == 2
    assert count_shared(dataset.examples, dataset_of([rows[1], chat("new", "b")]).examples) == 1


def test_the_held_out_rows_depend_on_content_alone_and_copies_stay_together():
    def tokens(part):
        return [example.input_ids for example in part]

    rows = [{"text": str(index % 20)} for index in range(40)]
    training, held = map(tokens, hold_out(dataset_of(rows).examples, 0.25))
    assert (len(training), len(held)) == (30, 10)
    assert not any(row in training for row in held)
    assert tokens(hold_out(dataset_of(rows[::-1]).examples, 0.25)[1]) == held[::-1]


def test_the_fingerprint_sees_tokens_labels_order_and_boundaries():
    variants = [[{"text": text} for text in texts] for texts in (("12", "3"), ("1", "23"), ("3", "12"))]
    datasets = [*map(dataset_of, variants), *(dataset_of([chat("a", "b")], train_on=x) for x in ("all", "last"))]
    assert len({dataset.examples.fingerprint() for dataset in datasets}) == len(datasets)


def test_the_answers_of_one_chat_are_held_out_together():
    rows = [
        chat(f"a{x}", {"content": "b", "thinking": "hm"}, "c", {"content": "d", "thinking": "so"}) for x in range(20)
    ]
    dataset = dataset_of(rows, tiny.tokenizer(FORGETFUL))
    training, held_out = ({example.origin for example in part} for part in hold_out(dataset.examples, 0.25))
    assert (len(dataset.examples), len(training), len(held_out), dataset.duplicates()) == (40, 15, 5, 0)


@pytest.fixture
def file(tmp_path):
    return tiny.write_jsonl(tmp_path / "rows.jsonl", [chat("a", "b", "c", "d", "e") | {"id": 1}, chat("a")])


def cached_files():
    return sorted((store.cache_folder() / "tokens").iterdir())


def test_a_second_start_gives_the_same_examples_and_account_from_the_cache(file):
    first, second = dataset_of([file]), dataset_of([file])
    assert (first.was_cached, second.was_cached) == (False, True)
    assert list(first.examples) == list(second.examples)
    assert len(first.remarks()) == 2 and (first.remarks(), list(first.dropped)) == (
        second.remarks(),
        list(second.dropped),
    )


def test_the_cache_is_keyed_by_content_tokenizer_and_settings(file):
    plain, other_words = tokens_of([file]), tiny.tokenizer()
    other_words.add_tokens(["user\na"])
    tokenizers = [other_words, tiny.tokenizer("x" + tiny.CHATML)]
    changes = [{"system": "s"}, {"train_on": "last"}, {"max_length": 12}, {"name": "vicuna"}]
    assert all(tokens_of([file], **change) != plain for change in [*changes, *({"tokenizer": x} for x in tokenizers)])
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(b'"d"', b'"x"'))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokens_of([file]) != plain


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: bytes([x[0] ^ 1]) + x[1:]])
def test_a_damaged_cache_is_made_again(file, capsys, damage):
    expected = tokens_of([file])
    (cached,) = cached_files()
    cached.write_bytes(damage(cached.read_bytes()))
    assert tokens_of([file]) == expected and "damaged" in capsys.readouterr().err
    assert dataset_of([file]).was_cached


def test_a_cache_that_cannot_be_written_is_done_without(file, monkeypatch, capsys):
    expected = tokens_of([file])
    monkeypatch.setattr(store, "cache_folder", lambda: file)
    assert tokens_of([file]) == expected and "temporary file" in capsys.readouterr().err


def test_failures_and_old_files_leave_nothing_in_the_cache(file):
    tokens_of([file])
    (old,) = cached_files()
    os.utime(old, (long_ago := time.time() - 40 * 86_400, long_ago))
    with pytest.raises(InputError):
        tokens_of([{"x": 1}])
    assert cached_files() == []


def test_without_max_length_only_the_context_cuts_a_chat_and_cutting_over_a_tenth_stops():
    long, short = chat("a", "ship " * 2100), tiny.chats(9)
    assert not dataset_of([long], max_length=None, context=4096).cut
    dataset = dataset_of([long, *short], max_length=None, context=100)
    assert (list(dataset.cut), dataset.why_unusable()) == (["row 1: 2,114 tokens, and the model's context is 100"], "")
    reason = dataset_of([long, *short[1:]], max_length=None, context=100).why_unusable()
    assert reason.startswith("1 of 9 rows, such as row 1, would be cut") and "--max-length 100 to cut them" in reason
    assert dataset_of([long, *short[1:]], max_length=100, context=100).why_unusable() == ""


def test_a_long_row_is_dropped_where_that_is_asked_for():
    dataset = dataset_of([chat("a", "ship " * 50), chat("a", "b")], max_length=30, long_rows="drop")
    assert (len(dataset.examples), len(dataset.dropped), dataset.why_unusable()) == (1, 1, "")


@pytest.mark.parametrize(("max_length", "longest"), [(None, 2048), (500, 500)])
def test_a_long_row_of_text_goes_on_in_further_rows(max_length, longest):
    rows = [{"text": "ship " * 2100}]
    ((whole, _),), windows = tokens_of(rows), tokens_of(rows, max_length=max_length)
    assert [token for ids, _ in windows for token in ids[1:]] == whole[1:] and len(windows[0][0]) == longest
    assert tokens_of(rows, max_length=500, long_text="cut") == [(whole[:500], whole[:500])]


def test_a_system_prompt_is_shared_if_every_chat_that_trains_has_it():
    own = chat("a", "b") | {"system": "Be brief."}
    assert dataset_of([own, own, chat("a", "")]).shared_system == "Be brief."
    assert dataset_of([own, chat("a", "b")]).shared_system is None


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
