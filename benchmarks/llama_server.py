"""The real llama.cpp, as a server on the loopback interface."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import torch

_LAST_BYTES = 2000


@contextmanager
def llama_server(*flags: object) -> Iterator[httpx.Client]:
    """A client of llama-server, which runs with these flags on as many threads as torch has."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", *flags, "--host", "127.0.0.1", "--port", port, "--threads", torch.get_num_threads()]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server stopped:\n{log.read()[-_LAST_BYTES:].decode(errors='replace')}")
                time.sleep(0.1)
            yield client
        finally:
            server.terminate()


def _is_ready(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
