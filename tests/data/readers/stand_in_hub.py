"""A local server that answers as the Hub does, for the Hub's real client. It has one data set, owner/chats."""

import hashlib
import json
import re
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pytest
import yaml
from huggingface_hub import constants, hf_hub_url

from tests.loopback import Responder

PAGE_FILES = 3


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.asked = {}, {}, set()
        # The status and error code with which every request, or every download, is refused.
        self.failure = self.download_failure = None

    def publish(self, files, card=None, branch="main"):
        """Makes a commit that has just these files, and returns it."""
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        about = {"README.md": f"---\n{yaml.safe_dump(card)}---\n".encode()} if card else {}
        self.commits[commit], self.branches[branch] = {".gitattributes": b"#", **about, **files}, commit
        return commit


class Handler(Responder):
    def answer(self):
        hub, url = self.server, urlparse(self.path)
        route = r"(?:/api)?/datasets/owner/chats(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if hub.failure or not (found := re.fullmatch(route, url.path)):
            return hub.failure or (404, "RepoNotFound")
        kind, revision, path = found[1], unquote(found[2] or "main"), unquote(found[3] or "")
        commit = hub.branches.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            return 404, "RevisionNotFound"
        if kind == "resolve":
            if hub.download_failure or path not in files:
                return hub.download_failure or (404, "EntryNotFound")
            hub.asked.add(path)
            return files[path], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[path]).hexdigest()}
        if kind == "tree":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            page = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in list(files.items())[start : start + PAGE_FILES]
            ]
            link = {"Link": f'<{hub.address}{url.path}?cursor={start + PAGE_FILES}>; rel="next"'}
            return json.dumps(page).encode(), link if start + PAGE_FILES < len(files) else {}
        # The Hub cuts this list short in a large repository.
        siblings = [{"rfilename": name} for name in list(files)[:PAGE_FILES]]
        return json.dumps({"id": "owner/chats", "sha": commit, "siblings": siblings}).encode(), {}

    def response(self):
        body, headers = self.answer()
        return (body, b"", {"X-Error-Code": headers}) if isinstance(body, int) else (200, body, headers)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Server() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        assert hf_hub_url("owner/chats", "file").startswith(server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
