"""Runs llama.cpp's own programs, where they are installed: to quantise, and to check token ids and chat templates.

Templates are checked by llama-server on a tiny stand-in model, so the check needs no weights.
"""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from gguf import TokenType

from anytune.data.chat.marks import MessageFormat, unmarked
from anytune.data.chat.template import TOOL_CHAT
from anytune.data.conversations import IMAGE_MARK, Conversation, Turn
from anytune.errors import InputError, TrainingError
from anytune.exports.gguf.files import GgmlType, TensorInfo, write_file
from anytune.exports.gguf.images import MARKER
from anytune.exports.gguf.tokenizer import ADDS_BOS, PROBE, Prompts, Tokenization, chat_of, template_metadata
from anytune.exports.verification import verification_error
from anytune.notices import notify, say

QUANTISER, TOKENISER, SERVER = "llama-quantize", "llama-tokenize", "llama-server"

_HOST, _WIDTH, _TIMEOUT_SECONDS = "127.0.0.1", 32, 120

_CHATS = (chat_of(None, "Why?"), PROBE, chat_of("Be brief.", "Why?"))
_CHATS_WITH_IMAGES = tuple(
    Conversation((Turn("user", text, images=("",) * text.count(IMAGE_MARK)), *PROBE.turns[1:end]))
    for text, end in ((f"{IMAGE_MARK}Why?", 1), (f"Is {IMAGE_MARK} like {IMAGE_MARK}", 3))
)
# A chat before a tool call, and after the call's result.
_CHATS_WITH_TOOLS = tuple(replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:end]) for end in (1, 3))
_OPENAI = MessageFormat(arguments_as_text=True, needs_call_ids=True)
_CHARACTERS_SHOWN = 40


class _TemplateError(Exception):
    """llama.cpp cannot run the template. The message is llama.cpp's."""


class _Server:
    def __init__(self, port: int) -> None:
        self._port = port

    def prompt(self, **request: Any) -> str:
        """The text that the model would be given for this request to /v1/chat/completions."""
        try:
            reply = self._ask("POST", "/apply-template", json.dumps(request))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _TemplateError(f"{SERVER} stopped answering ({error})") from error
        if "prompt" not in reply:
            raise _TemplateError(_last_line(reply["error"]["message"]))
        return reply["prompt"]

    def is_ready(self) -> bool:
        with suppress(OSError, ValueError, http.client.HTTPException):
            return self._ask("GET", "/health").get("status") == "ok"
        return False

    def _ask(self, method: str, path: str, body: str | None = None) -> Any:
        connection = http.client.HTTPConnection(_HOST, self._port, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request(method, path, body)
            return json.loads(connection.getresponse().read())
        finally:
            connection.close()


def is_installed(program: str) -> bool:
    return shutil.which(program) is not None


def require_quantiser(quant: str) -> None:
    if not is_installed(QUANTISER):
        raise InputError(
            f"--quant {quant} needs llama.cpp's {QUANTISER}, which is not on PATH. Install llama.cpp "
            "('conda install -c conda-forge llama.cpp', 'brew install llama.cpp' or 'winget install llama.cpp'), "
            "or pass --quant q8_0."
        )


def quantise(source: Path, target: Path, quant: str) -> str:
    """Runs llama-quantize, and returns its log."""
    return _run(QUANTISER, str(source.absolute()), str(target.absolute()), quant.upper()).stderr


def check_template(prompts: Prompts, tokenization: Tokenization) -> str:
    """Refuses a template with which llama.cpp cannot chat as trained. Returns why it cannot with tools, or ""."""
    if not prompts.has_template:
        return ""
    if not is_installed(SERVER):
        notify(f"{SERVER} is not on PATH, so the chat template was not tried in llama.cpp.")
        return ""
    settings = {ADDS_BOS: tokenization.adds_bos, **template_metadata(prompts, tokenization)}
    eos = prompts.tokenizer.eos_token
    try:
        with _template_server(settings, prompts.tokenizer.bos_token or eos or "<s>", eos or "</s>") as server:
            _require_same(server, prompts, tokenization, _CHATS + _CHATS_WITH_IMAGES * bool(prompts.images))
            try:
                _require_same(server, prompts, tokenization, _CHATS_WITH_TOOLS)
            except _TemplateError as error:
                return f"llama.cpp cannot run the chat template with tools: {error}"
    except _TemplateError as error:
        raise InputError(
            f"llama.cpp cannot run the chat template as it was trained: {error}. Update llama.cpp, rewrite that part "
            "of the folder's chat_template.jinja so that it gives the same text, or use --to merged."
        ) from error
    return ""


def _require_same(server: _Server, prompts: Prompts, tokenization: Tokenization, chats: Iterable[Conversation]) -> None:
    for chat in chats:
        needs_system = prompts.system is not None and chat.turns[0].role != "system"
        opening = [Turn("system", prompts.system or "")] if needs_system else []
        # What training would refuse was never trained.
        if (text := prompts.text(replace(chat, turns=(*opening, *chat.turns)))) is None:
            continue
        tools = {"tools": chat.tools} if chat.tools else {}
        ours = tokenization.llama_cpp_input(text, prompts.tokenizer)
        # The server does the same to an image before it runs the template.
        turns = [replace(x, content=x.content.replace(IMAGE_MARK, MARKER), images=()) for x in chat.turns]
        if (theirs := server.prompt(messages=_OPENAI.messages(turns, unmarked), **tools)) != ours:
            start = _first_difference(ours, theirs)
            where = slice(start, start + _CHARACTERS_SHOWN)
            raise _TemplateError(f"it writes {theirs[where]!r} where training has {ours[where]!r}")


def check_token_ids(path: Path, prompts: Prompts, tokenization: Tokenization) -> None:
    """Refuses a file with which llama.cpp tokenises a prompt differently from training, unless a note says why."""
    if not is_installed(TOKENISER):
        notify(f"{TOKENISER} is not on PATH, so llama.cpp's own token ids were not checked.")
        return
    text, ours = prompts.probe
    theirs = _token_ids(path, tokenization.llama_cpp_input(text, prompts.tokenizer))
    if theirs == ours:
        say(f"{TOKENISER} gives a test prompt the same {len(ours):,} tokens as training would.")
    elif not tokenization.mismatch:
        start = _first_difference(ours, theirs)
        where = slice(start, start + 4)
        raise verification_error(f"llama.cpp cuts a prompt into {theirs[where]} where training has {ours[where]}")


def _first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    differing = (index for index, (x, y) in enumerate(zip(one, other, strict=False)) if x != y)
    return next(differing, min(len(one), len(other)))


def _token_ids(model: Path, text: str) -> list[int]:
    """llama.cpp's token ids for the text, with the BOS token if the file asks for one."""
    output = _run(TOKENISER, "--model", str(model), "--ids", "--no-escape", "--stdin", text=text).stdout
    try:
        return json.loads(output.strip().rpartition("\n")[2])
    except ValueError as error:
        raise TrainingError(f"{TOKENISER} printed no ids, but '{output[:80]}'. Update llama.cpp.") from error


@contextmanager
def _starting(program: str) -> Iterator[str]:
    """Yields the program's path, and reports a failure to start it."""
    path = shutil.which(program) or program
    try:
        yield path
    except OSError as error:
        raise TrainingError(f"'{path}' did not start: {error.strerror}. Install llama.cpp again.") from error


def _run(program: str, *arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
    with _starting(program) as path:
        result = subprocess.run([path, *arguments], input=text, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        lines = result.stderr.strip().splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line or "failed" in line), lines[-1]).strip(". ")
        raise TrainingError(
            f"{program} failed with status {result.returncode}: {cause}. An old llama.cpp may need updating."
        )
    return result


@contextmanager
def _template_server(settings: Mapping[str, Any], bos: str, eos: str) -> Iterator[_Server]:
    """Starts llama-server on the loopback interface. `settings` are the GGUF metadata for templates and BOS."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        _write_stand_in(model := Path(folder, "model.gguf"), settings, bos, eos)
        flags = ["-m", str(model), "--host", _HOST, "--port", str(port)]
        flags += ["--jinja", "--no-warmup", "-ngl", "0", "-t", "1"]
        # These variables would give the server the user's own template or key.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        server, deadline = _Server(port), time.monotonic() + _TIMEOUT_SECONDS
        with _starting(SERVER) as path:
            process = subprocess.Popen(
                [path, *flags], stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT, env=environment
            )
        with process:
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
        return _TemplateError(_last_line(rest.partition("please consider")[0].rpartition("\n")[0]))
    return TrainingError(f"{SERVER} did not start: {_last_line(log)}. An old llama.cpp may need updating.")


def _last_line(text: str) -> str:
    """The cause in one of llama.cpp's errors, which quote the template first."""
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
    index = {f"{name}.weight": TensorInfo(shape, GgmlType.F32) for name, shape in shapes.items()}
    write_file(path, metadata, index, ((name, torch.ones(stored.shape)) for name, stored in index.items()))
