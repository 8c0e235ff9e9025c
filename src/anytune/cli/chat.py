"""The commands that stream a model's answers to stdout: `chat`, and `demo`, which trains between two rounds."""

import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import anytune
from anytune.data.conversations import IMAGE_MARK, Conversation, RowError, Turn
from anytune.data.shapes.values import checked_text
from anytune.errors import InputError
from anytune.images.files import EncodedImage, ImageError, file_content
from anytune.inference.sampling import GREEDY, Sampling
from anytune.inference.trained_model import TrainedModel, opened
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify, printable
from anytune.recipe.files import make_recipe
from anytune.runs.claim import check_usable
from anytune.runs.record import REPORT_FILE

# The sample is model-written, and has none of the questions below.
DEMO_RECIPE = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": str(files("anytune.cli") / "demo_sample.jsonl"),
    # The model's default system prompt would take up half of each row.
    "system": "You are a helpful assistant.",
    "batch_size": 4,
    "epochs": 3,
    "lr": 1e-3,
}
_DEMO_QUESTIONS = ("What is the capital of Italy?", "How can I learn to swim?", "Why do cats purr?")
_DEMO_MAX_NEW_TOKENS = 40


def run_chat(
    name: str,
    overrides: Mapping[str, Any],
    prompt: str | None,
    image_files: Sequence[Path],
    max_new_tokens: int,
    sampling: Sampling,
) -> None:
    names = tuple(str(file.expanduser()) for file in image_files)
    try:
        # Each file is read once, so the chat keeps its images whatever becomes of the files.
        images = {name: EncodedImage.of(file_content(name)) for name in names}
    except ImageError as error:
        raise InputError(f"The chat: {error}.") from error
    with opened(name, overrides) as trained:
        if names:
            # This refuses what the model cannot be shown before any weights load, and has the tower load with them.
            first = _question("?" if prompt is None else prompt, names)
            trained.request("The chat", _chat(trained, [*trained.opening(), first], images), max_new_tokens, set())
        trained.network()
        texts = _typed_lines() if prompt is None else [prompt]
        questions = (_question(text, () if index else names) for index, text in enumerate(texts))
        _converse(trained, questions, images, max_new_tokens, sampling)


def _question(text: str, images: tuple[str, ...]) -> Turn:
    try:
        return Turn("user", IMAGE_MARK * len(images) + checked_text("prompt", text), images=images)
    except RowError as error:
        raise InputError(f"The chat: {error}.") from error


def _chat(trained: TrainedModel, turns: Sequence[Turn], images: Mapping[str, EncodedImage]) -> Conversation:
    return replace(trained.chat_as_trained(turns), find_image=images.__getitem__)


def _converse(
    trained: TrainedModel,
    questions: Iterable[Turn],
    images: Mapping[str, EncodedImage],
    max_new_tokens: int,
    sampling: Sampling,
) -> None:
    turns = trained.opening()
    for question in questions:
        turns.append(question)
        answer, finished = _stream_answer(trained, _chat(trained, turns, images), max_new_tokens, sampling)
        turns.append(answer)
        if not finished:
            notify(f"the answer was cut off, at --max-new-tokens {max_new_tokens} or the model's context.")


def _stream_answer(
    trained: TrainedModel, chat: Conversation, max_new_tokens: int, sampling: Sampling = GREEDY
) -> tuple[Turn, bool]:
    """Print the answer as it is generated. Returns it, and whether it ended before the token limit."""

    def show(text: str) -> None:
        print(printable(text), end="", flush=True)

    result = trained.answer(chat, max_new_tokens, sampling, show)
    print(flush=True)
    return result


def _typed_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        # Piped input is UTF-8, whatever the system's code page. Other bytes get through, to be refused with a message.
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


def run_demo(overrides: Mapping[str, Any]) -> None:
    names = itertools.chain(["anytune-demo"], (f"anytune-demo-{number}" for number in itertools.count(2)))
    recipe = {**DEMO_RECIPE, "out": next(name for name in names if not Path(name).exists()), **overrides}
    check_usable(make_recipe(None, recipe))
    settings = {key: value for key, value in recipe.items() if key in ("system", "precision", "device", "kernels")}
    _show_answers("Before training", recipe["model"], settings)
    run = anytune.train(**recipe)
    _show_answers(f"After {run.steps} steps of training", str(run.path), settings)
    print(printable(f'\nTalk to it: anytune chat "{run.path}"\nSee how it trained: {run.path / REPORT_FILE}'))


def _show_answers(title: str, name: str, settings: Mapping[str, Any]) -> None:
    with quiet_transformers():
        trained = TrainedModel(name, settings)
        trained.network()
        print(f"\n{title}")
        for question in _DEMO_QUESTIONS:
            print(f"\nQ: {question}\nA: ", end="", flush=True)
            chat = trained.chat_as_trained([*trained.opening(), Turn("user", question)])
            _stream_answer(trained, chat, _DEMO_MAX_NEW_TOKENS)
