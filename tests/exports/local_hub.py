"""A server on the loopback interface that answers the Hub's real client as the Hub does."""

import base64
import functools
import hashlib
import json
import re
import socket
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest
from huggingface_hub import constants

from tests.loopback import Responder

COMMIT = "c" * 40
NOT_FOUND = 404, {}, {"X-Error-Code": "RepoNotFound"}


class Handler(Responder):
    def answer(self):
        path, repos = unquote(urlparse(self.path).path), self.server.repos
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.failing and re.search(self.server.failing, path):
            return 400, {"error": "out of order"}, {}
        if path == "/api/whoami-v2":
            return 200, {"name": "ada", "orgs": []}, {}
        if path == "/api/validate-yaml":
            return 200, {}, {}
        if path == "/api/repos/create":
            repos.setdefault(name := "{organization}/{name}".format(**json.loads(sent)), {".gitattributes": b""})
            return 200, {"url": f"{constants.ENDPOINT}/{name}"}, {}
        name, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?[^/]*/?(.*)", path).groups()
        if (files := repos.get(name)) is None:
            return NOT_FOUND
        if action == "resolve" and rest in files:
            return 200, files[rest], {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(files[rest]).hexdigest()}
        if action == "resolve" or (action == "tree" and rest):
            return 404, {}, {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
        if action == "tree":
            return 200, [{"type": "file", "path": x, "size": len(files[x]), "oid": "0" * 40} for x in files], {}
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": x["path"], **modes} for x in json.loads(sent)["files"]]}, {}
        if action == "commit":
            for line in map(json.loads, sent.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return 200, {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{COMMIT}", "commitOid": COMMIT}, {}
        return 200, {"id": name, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}, {}

    def response(self):
        status, body, headers = self.answer()
        return status, body if isinstance(body, bytes) else json.dumps(body).encode(), headers


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """`repos` has each repository's files by name. Requests whose path matches `failing` fail."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.failing, address = {}, "", f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for setting in settings.items():
            monkeypatch.setattr(constants, *setting)
        monkeypatch.setattr("anytune.models.loading.hub.cache_folder", lambda: tmp_path / "tokenizers")
        # These two clients keep the address that they were made with.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setenv("HF_TOKEN", "hf_for_the_local_server")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.set_offline = functools.partial(monkeypatch.setattr, constants, "HF_HUB_OFFLINE")
        look_up = socket.getaddrinfo

        def only_loopback(host, *rest, **options):
            assert host == "127.0.0.1", f"a test tried to reach {host}"
            return look_up(host, *rest, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
