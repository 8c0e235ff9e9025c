"""The chat command."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anytune.data.conversations import Conversation, Message, checked_text
from anytune.models.quiet import quiet_transformers
from anytune.notices import notify, printable
from anytune.training.inference import Trained


def run_chat(name: str, overrides: Mapping[str, Any], prompt: str | None, max_new_tokens: int) -> None:
    with quiet_transformers():
        trained = Trained(name, overrides)
        with trained.explaining_failures():
            trained.network()
            _converse(trained, _typed_lines() if prompt is None else [prompt], max_new_tokens)


def _converse(trained: Trained, prompts: Iterable[str], max_new_tokens: int) -> None:
    messages = trained.opening()
    for text in prompts:
        messages.append({"role": "user", "content": checked_text("The chat", "prompt", text)})
        answer, finished = stream_answer(trained, messages, max_new_tokens)
        messages.append({"role": "assistant", "content": answer})
        if not finished:
            notify(f"the answer was cut off, at --max-new-tokens {max_new_tokens} or the model's context.")


def stream_answer(trained: Trained, messages: list[Message], max_new_tokens: int) -> tuple[str, bool]:
    def show(text: str) -> None:
        print(printable(text), end="", flush=True)

    result = trained.answer(Conversation("The chat", messages), max_new_tokens, show)
    print(flush=True)
    return result


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # Not the system's code page. Bytes that are not UTF-8 get through, to be refused with a message.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except KeyboardInterrupt:
            return
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
