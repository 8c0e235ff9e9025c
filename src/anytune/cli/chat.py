"""The chat command."""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anytune.data.conversations import RowError, Turn
from anytune.data.shapes.values import checked_text
from anytune.errors import InputError
from anytune.inference.sampling import Sampler
from anytune.inference.trained_model import Trained
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify, printable


def run_chat(
    name: str, overrides: Mapping[str, Any], prompt: str | None, max_new_tokens: int, sampler: Sampler | None
) -> None:
    with quiet_transformers():
        trained = Trained(name, overrides)
        trained.tell_if_template_is_ours()
        with trained.explaining_failures():
            trained.network()
            _converse(trained, _typed_lines() if prompt is None else [prompt], max_new_tokens, sampler)


def _converse(trained: Trained, prompts: Iterable[str], max_new_tokens: int, sampler: Sampler | None) -> None:
    turns = trained.opening()
    for text in prompts:
        try:
            turns.append(Turn("user", checked_text("prompt", text)))
        except RowError as error:
            raise InputError(f"The chat: {error}.") from error
        answer, finished = stream_answer(trained, turns, max_new_tokens, sampler)
        turns.append(answer)
        if not finished:
            notify(f"the answer was cut off, at --max-new-tokens {max_new_tokens} or the model's context.")


def stream_answer(
    trained: Trained, turns: list[Turn], max_new_tokens: int, sampler: Sampler | None = None
) -> tuple[Turn, bool]:
    def show(text: str) -> None:
        print(printable(text), end="", flush=True)

    result = trained.answer("The chat", trained.worded(turns), max_new_tokens, show, sampler)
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
