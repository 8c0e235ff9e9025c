"""The Hub's real client, against a local server that answers as the Hub does."""

import pyarrow as pa
import pytest
from huggingface_hub import constants

from anytune import InputError
from anytune.data.readers.rows import ReadOptions
from anytune.data.readers.sources import find_sources, pinned, portable
from tests.data.readers.saved import fields_of, parquet, read, write
from tests.data.readers.stand_in_hub import hub as hub

PATHS = ["en/a-0.parquet", "en/a-1.parquet", "en/b-0.parquet", "fr/train.parquet"]
FILES = {path: parquet(pa.table({"text": [path]})) for path in PATHS}
CONFIGS = [
    {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}, {"split": "test", "path": ["**/b-*"]}]},
    {"config_name": "fr", "data_dir": "fr"},
]


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.publish(FILES, {"configs": CONFIGS})


def texts(data="owner/chats", **keys):
    return [row["text"] for row in fields_of(data, **keys)]


def test_the_card_says_which_files_are_which_on_the_hub_and_in_a_copy(hub, commit, tmp_path):
    for path, content in hub.commits[commit].items():
        write(tmp_path / "copy" / path, content)
    for data in ("owner/chats", "hf://datasets/owner/chats", tmp_path / "copy"):
        assert texts(data, subset="en") == PATHS[:2]
        assert texts(data, subset="en", split="test") == texts(data, subset="en", held_out=True) == PATHS[2:3]
        assert texts(data, subset="fr") == PATHS[3:]


def test_the_default_subset_is_remarked_on(hub):
    hub.publish(FILES, {"configs": [CONFIGS[0], CONFIGS[1] | {"default": True}]})
    (row,), (remark,) = read("owner/chats")
    assert str(row.origin) == "owner/chats/fr/train.parquet, row 1"
    assert "default subset 'fr' was read, and not 'en'" in remark


def test_without_a_card_names_say_it_and_cells_stay_text(hub):
    hub.publish({"train.csv": b"text\n0042\n", "test.csv": b"text\nheld\n"})
    assert texts() == ["0042"]


def test_a_file_is_downloaded_only_when_it_is_read(hub):
    first, second = find_sources(("owner/chats",), subset="en")
    assert first.digest() != second.digest()
    assert hub.asked.isdisjoint(PATHS)
    next(first.read(ReadOptions(print)))
    assert hub.asked.intersection(PATHS) == {PATHS[0]}
    hub.publish(FILES, {"configs": CONFIGS})
    assert find_sources(("owner/chats",), subset="en")[1].digest() != second.digest()


def test_every_page_of_files_is_listed(hub):
    hub.publish({f"part{number}.csv": b"text\n%d\n" % number for number in range(11)})
    assert texts() == [str(number) for number in range(11)]


def test_pinned_data_stays_at_its_commit_when_the_branch_moves(hub):
    first, commits = hub.publish({"a.csv": b"text\nfirst\n"}), {}
    data = pinned(["owner/chats", "rows.csv", {"text": "a"}], commits)
    assert data == (f"hf://datasets/owner/chats@{first}", "rows.csv", {"text": "a"})
    second = hub.publish({"a.csv": b"text\nsecond\n"})
    assert (texts(portable(data[0])), texts(f"owner/chats@{first}"), texts()) == (["first"], ["first"], ["second"])
    assert pinned(["hf://datasets/owner/chats/a.csv"], commits) == (f"{data[0]}/a.csv",)
    assert pinned(["owner/chats", data[0]], {}) == (f"hf://datasets/owner/chats@{second}", data[0])


def test_a_branch_and_a_path_can_be_named(hub):
    hub.publish({"a.csv": b"text\nconverted\n"}, branch="refs/convert/parquet")
    assert texts("hf://datasets/owner/chats@refs/convert/parquet") == ["converted"]
    assert texts("hf://datasets/owner/chats/en/b-0.parquet") == PATHS[2:3]
    assert texts("hf://datasets/owner/chats@main/en/a-*") == PATHS[:2]
    assert texts("hf://datasets/owner/chats/fr") == PATHS[3:]


@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "down"])
def test_what_was_read_once_is_read_without_the_hub(hub, commit, monkeypatch, is_offline):
    assert texts(subset="en") == PATHS[:2]
    hub.failure = 503, ""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert texts(subset="en") == texts(f"owner/chats@{commit}", subset="en") == PATHS[:2]


def test_a_file_that_was_never_read_is_not_left_out_offline(monkeypatch):
    next(find_sources(("owner/chats",), subset="en")[0].read(ReadOptions(print)))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"a-1.parquet' is not in the cache, and HF_HUB_OFFLINE is set"):
        texts(subset="en")


def test_a_failure_of_the_hub_is_not_a_missing_file(hub):
    hub.failure = 503, ""
    with pytest.raises(InputError, match=r"asking the Hugging Face Hub failed: .*503"):
        texts(subset="en")
    # Without its card, the data set would be read as a plain folder.
    hub.failure, hub.download_failure = None, (403, "")
    with pytest.raises(InputError, match=r"asking the Hugging Face Hub failed: .*403"):
        find_sources(("owner/chats",), subset="en")


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        ("owner/chats", {}, "several subsets: 'en', 'fr'"),
        ("owner/chats", {"subset": "eng"}, "no subset 'eng'.*Did you mean 'en'"),
        ("owner/chats", {"subset": "en", "split": "dev"}, "no split 'dev', only 'train', 'test'"),
        ("owner/other", {}, "not a file or folder, and the Hugging Face Hub did not give it"),
        ("owner/chats@v2", {}, "has no revision 'v2'"),
        (f"owner/chats@{'0' * 40}", {}, "has no revision '000"),
        ("hf://datasets/owner/chats/fr/trian.parquet", {}, "has no file.*Did you mean 'fr/train.parquet'"),
        ("hf://datasets/chats", {}, "does not name a Hub data set"),
    ],
)
def test_what_is_not_there_is_named(data, keys, cause):
    with pytest.raises(InputError, match=cause):
        find_sources((data,), **keys)


def test_a_gated_data_set_says_how_to_get_it(hub):
    hub.download_failure = 403, "GatedRepo"
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        texts(subset="fr")
