"""Has llama.cpp's server render chats with a template, on a tiny model that stands in for the real one."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from gguf import TokenType

from anytune.errors import TrainingError
from anytune.exports.gguf import programs
from anytune.exports.gguf.files import Stored, write_file
from anytune.exports.gguf.quants import Kind

_HOST, _WIDTH, _PATIENCE_SECONDS = "127.0.0.1", 32, 120


class TemplateError(Exception):
    """llama.cpp cannot run the template. The message is llama.cpp's."""


class Server:
    def __init__(self, port: int) -> None:
        self._port = port

    def prompt(self, **request: Any) -> str:
        """The text that the model would be given for this request to /v1/chat/completions."""
        try:
            reply = self._ask("POST", "/apply-template", json.dumps(request))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise TemplateError(f"{programs.SERVER} stopped answering ({error})") from error
        if "prompt" not in reply:
            raise TemplateError(_last_line(reply["error"]["message"]))
        return reply["prompt"]

    def is_ready(self) -> bool:
        with suppress(OSError, ValueError, http.client.HTTPException):
            return self._ask("GET", "/health").get("status") == "ok"
        return False

    def _ask(self, method: str, path: str, body: str | None = None) -> Any:
        connection = http.client.HTTPConnection(_HOST, self._port, timeout=_PATIENCE_SECONDS)
        try:
            connection.request(method, path, body)
            return json.loads(connection.getresponse().read())
        finally:
            connection.close()


@contextmanager
def rendering(settings: Mapping[str, Any], bos: str, eos: str) -> Iterator[Server]:
    """`settings` are a GGUF's keys for its templates and its BOS token."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        _write_stand_in(model := Path(folder, "model.gguf"), settings, bos, eos)
        flags = ["-m", str(model), "--host", _HOST, "--port", str(port)]
        flags += ["--jinja", "--no-warmup", "-ngl", "0", "-t", "1"]
        # These variables would give the server the user's own template or key.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        server, deadline = Server(port), time.monotonic() + _PATIENCE_SECONDS
        with programs.start(
            programs.SERVER, *flags, stdout=output, stderr=subprocess.STDOUT, env=environment
        ) as process:
            try:
                while not server.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise _why_not_started(log.read_text("utf-8", "replace"))
                    time.sleep(0.02)
                yield server
            finally:
                process.kill()


def _why_not_started(log: str) -> Exception:
    _, is_template, rest = log.partition("chat template parsing error:")
    if is_template:
        return TemplateError(_last_line(rest.partition("please consider")[0].rpartition("\n")[0]))
    return TrainingError(f"{programs.SERVER} did not start: {_last_line(log)}. An old llama.cpp may need updating.")


def _last_line(text: str) -> str:
    """llama.cpp quotes the template before it gives the cause."""
    return text.strip().rpartition("\n")[2].strip(". ")[:300]


def _write_stand_in(path: Path, settings: Mapping[str, Any], bos: str, eos: str) -> None:
    named = list(dict.fromkeys((bos, eos)))
    tokens = [*named, *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        "general.architecture": "llama",
        "llama.context_length": 256,
        **{f"llama.{key}": _WIDTH for key in ("embedding_length", "feed_forward_length")},
        **{f"llama.{key}": 1 for key in ("block_count", "attention.head_count")},
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.CONTROL)] * len(named) + [int(TokenType.BYTE)] * 256,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": len(named) - 1,
        **settings,
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes: dict[str, tuple[int, ...]] = {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (_WIDTH,))
    shapes["token_embd"] = len(tokens), _WIDTH
    index = {f"{name}.weight": Stored(shape, Kind.F32) for name, shape in shapes.items()}
    write_file(path, metadata, index, ((name, torch.ones(stored.shape)) for name, stored in index.items()))
