"""A local server that serves models as the Hub does."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from huggingface_hub import constants

from tests.loopback import Responder

COMMIT = "a" * 40
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_API = re.compile(r"/api/models/([^/]+/[^/?]+)(/tree/)?")


class _Handler(Responder):
    def _answer(self):
        match = _API.match(self.path) or _FILE.match(self.path)
        if match is None or (files := self.server.repositories.get(match[1])) is None:
            return 401, "RepoNotFound"
        if match.re is _FILE:
            is_known = match[2] in ("main", COMMIT)
            return files.get(match[3], (404, "EntryNotFound")) if is_known else (404, "RevisionNotFound")
        listing = {"id": match[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return (404, "EntryNotFound") if match[2] else json.dumps(listing).encode()

    def response(self):
        answer = self._answer()
        status, code, body = (200, "", answer) if isinstance(answer, bytes) else (*answer, b"")
        return status, body, {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}


def files_of(*folders):
    return {file.name: file.read_bytes() for folder in folders for file in folder.iterdir() if file.is_file()}


@contextmanager
def serving(monkeypatch, cache):
    """Yields the repositories by name. Each maps its files to bytes, or to the status and the code of a refusal."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.repositories = {}
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("anytune.models.loading.hub.cache_folder", lambda: cache.with_name("anytune-cache"))
    # It keeps the address that it was made with.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    look_up, strays = socket.getaddrinfo, []

    def only_ours(host, port, *rest, **options):
        if (host, port) != server.server_address:
            strays.append(host)
            raise OSError("this test reaches only its own server")
        return look_up(host, port, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_ours)
    yield server.repositories
    server.shutdown()
    server.server_close()
    assert strays == []
