"""The real llama.cpp, as a server on the loopback interface."""

import base64
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager

import pytest
import torch

# With these, it computes in fp32 throughout.
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
PROGRAMS = ("llama-server", "llama-cli", "llama-tokenize", "llama-quantize")

needed = pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason="llama.cpp is not on PATH")


class Server:
    def __init__(self, port):
        self.port = port

    def ask(self, path, seconds=120, **body):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        try:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            return json.loads(connection.getresponse().read())
        finally:
            connection.close()

    def token_ids(self, text, add_special=False):
        return self.ask("/tokenize", content=text, add_special=add_special)["tokens"]

    def prompt(self, messages, **more):
        reply = self.ask("/apply-template", messages=messages, **more)
        assert "prompt" in reply, reply
        return reply["prompt"]

    def log_probabilities(self, ids, vocabulary, printable_id):
        """Of the next token. The server reports them only with whole characters, so it is made to write one."""
        options = {"n_predict": 1, "temperature": 0, "logit_bias": [[printable_id, 1000]], "cache_prompt": False}
        reply = self.ask("/completion", prompt=ids, n_probs=vocabulary, **options)
        by_id = {x["id"]: x["logprob"] for x in reply["completion_probabilities"][0]["top_logprobs"]}
        return torch.tensor([by_id[index] for index in range(vocabulary)])

    def chat(self, messages, most_tokens):
        """The greedy answer, and why it ended."""
        reply = self.ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=most_tokens)
        assert "choices" in reply, reply
        return reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]

    def about_images(self, parts, most_tokens=64, **options):
        """The whole greedy reply to one question. Each of its `parts` is a text, or the bytes of an image's file."""
        content = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image_url", "image_url": {"url": _url(x)}}
            for x in parts
        ]
        options |= {"temperature": 0, "max_tokens": most_tokens, "cache_prompt": False}
        # On one core, a real tower takes minutes over an image's tiles.
        reply = self.ask("/v1/chat/completions", 3600, messages=[{"role": "user", "content": content}], **options)
        assert "choices" in reply, reply
        return reply


def _url(image):
    return f"data:image/png;base64,{base64.b64encode(image).decode('ascii')}"


@contextmanager
def serving(*flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1])
    own = ("--host", "127.0.0.1", "--port", server.port, "--offline", "--parallel", 1, "--no-warmup", "--fit", "off")
    command = ["llama-server", *map(str, (*flags, *own, "--threads", os.environ.get("OMP_NUM_THREADS", 2)))]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server did not start:\n{log.read().decode(errors='replace')[:4000]}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def _is_ready(server):
    try:
        return server.ask("/health").get("status") == "ok"
    except OSError:
        return False


def flags_of(written, program="llama-server"):
    """Those of the command that the export printed."""
    return next(list(command[1:]) for _, command in written.commands if command[0] == program)
