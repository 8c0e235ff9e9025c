"""The Hub's real client, against a local server that answers as the Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pytest
import yaml
from huggingface_hub import constants, hf_hub_url

from anytune import InputError
from anytune.data.readers.rows import Reading
from anytune.data.readers.sources import find_sources
from tests.data.readers.saved import fields_of, parquet, read, write

PATHS = ["en/a-0.parquet", "en/a-1.parquet", "en/b-0.parquet", "fr/train.parquet"]
CONFIGS = [
    {"config_name": "en", "data_files": [{"split": "train", "path": "en/a-*"}, {"split": "test", "path": ["**/b-*"]}]},
    {"config_name": "fr", "data_dir": "fr"},
]


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        name = path.partition(f"/resolve/{hub.commit}/")[2]
        status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
        if path == "/api/datasets/owner/chats":
            siblings = [{"rfilename": name} for name in [".gitattributes", "README.md", *hub.files]]
            info = {"id": "owner/chats", "sha": hub.commit, "siblings": siblings, "cardData": hub.card}
            status, body, headers = 200, json.dumps(info).encode(), {}
        elif hub.is_gated:
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif name in hub.files:
            status, body = 200, hub.files[name]
            headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(body).hexdigest()}
            hub.asked.add(name)
        self.send_response(status)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit, server.card, server.asked, server.is_gated = "a" * 40, {"configs": CONFIGS}, set(), False
        server.files = {path: parquet(pa.table({"text": [path]})) for path in PATHS}
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        assert hf_hub_url("owner/chats", "file").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def texts(data="owner/chats", **keys):
    return [row["text"] for row in fields_of(data, **keys)]


def test_the_card_says_which_files_are_which_on_the_hub_and_in_a_copy(hub, tmp_path):
    for path, content in (hub.files | {"README.md": f"---\n{yaml.safe_dump(hub.card)}---\n"}).items():
        write(tmp_path / "copy" / path, content)
    for data in ("owner/chats", "hf://datasets/owner/chats", tmp_path / "copy"):
        assert texts(data, subset="en") == PATHS[:2]
        assert texts(data, subset="en", split="test") == texts(data, subset="en", held_out=True) == PATHS[2:3]
        assert texts(data, subset="fr") == PATHS[3:]


def test_the_default_subset_is_remarked_on(hub):
    hub.card = {"configs": [CONFIGS[0], CONFIGS[1] | {"default": True}]}
    (row,), (remark,) = read("owner/chats")
    assert str(row.origin) == "owner/chats/fr/train.parquet, row 1"
    assert "default subset 'fr' was read, and not 'en'" in remark


def test_without_a_card_names_say_it_and_cells_stay_text(hub):
    hub.card, hub.files = None, {"train.csv": b"text\n0042\n", "test.csv": b"text\nheld\n"}
    assert texts() == ["0042"]


def test_a_file_is_downloaded_only_when_it_is_read(hub):
    first, second = find_sources(("owner/chats",), subset="en")
    assert first.digest() != second.digest()
    assert hub.asked == set()
    next(first.read(Reading(print)))
    assert hub.asked == {PATHS[0]}
    hub.commit = "b" * 40
    assert find_sources(("owner/chats",), subset="en")[1].digest() != second.digest()


@pytest.mark.parametrize(
    ("data", "keys", "cause"),
    [
        ("owner/chats", {}, "several subsets: 'en', 'fr'"),
        ("owner/chats", {"subset": "eng"}, "no subset 'eng'.*Did you mean 'en'"),
        ("owner/chats", {"subset": "en", "split": "dev"}, "no split 'dev', only 'train', 'test'"),
        ("owner/other", {}, "not a file or folder, and the Hugging Face Hub did not give it"),
    ],
)
def test_what_is_not_there_is_named(hub, data, keys, cause):
    with pytest.raises(InputError, match=cause):
        find_sources((data,), **keys)


def test_a_gated_data_set_says_how_to_get_it(hub):
    hub.is_gated = True
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        texts(subset="fr")
