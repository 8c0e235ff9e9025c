"""Answers to a few prompts before and after training, for the report."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from anytune.data.conversations import Conversation, Turn
from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Example, first_labels_of, lengths_of
from anytune.data.splits import Splits
from anytune.errors import first_line
from anytune.hardware.device import Device, describe
from anytune.hardware.memory import free_memory_on, peak_bytes
from anytune.inference.answering import Answerer, Prompt, shared_start, tokens_that_fit
from anytune.inference.generation import Written
from anytune.models.adapters.lora import Lora
from anytune.models.network import Network
from anytune.nn.instances import running_device
from anytune.notices import abridged, notify

# A continuation starts from this many tokens of a text. An answer may be twice the expected one, within these bounds.
_OPENING_TOKENS, _LEAST_NEW_TOKENS, _MOST_NEW_TOKENS = 48, 24, 160
# Keys and values for so few tokens take less memory than the optimiser gave back.
_LEAST_HELD_TOKENS = 256
_CHARACTERS = 1200


@dataclass(frozen=True)
class _Case:
    origin: str
    ids: list[int]
    expected: list[int]
    is_chat: bool

    @property
    def prompt(self) -> Prompt:
        return Prompt(self.ids, min(max(2 * len(self.expected), _LEAST_NEW_TOKENS), _MOST_NEW_TOKENS))


def seconds_allowed(seconds_trained: float) -> float:
    """A tenth of a short run, up to 4 s; a fiftieth of a long one, up to a minute."""
    return max(min(seconds_trained / 10, 4.0), min(seconds_trained / 50, 60.0))


def sample_answers(
    network: Network,
    start: Lora,
    result: Lora,
    splits: Splits,
    encoder: Encoder,
    count: int,
    seconds_trained: float,
    limit_bytes: int,
) -> list[dict[str, Any]]:
    """`result` is on the model, and is there again afterwards. A failure is told, and costs only the samples."""
    samples: list[dict[str, Any]] = []
    if not count:
        return samples
    seconds, started, was_training = seconds_allowed(seconds_trained), time.monotonic(), network.model.training
    try:
        frame = _Frame(encoder)
        cases = _choose(splits.held_out or splits.training, count, frame)
        most_tokens = max(tokens_that_fit(network, limit_bytes - _held_bytes(network)), _LEAST_HELD_TOKENS)
        if too_long := [case for case in cases if len(case.ids) + case.prompt.most_new_tokens > most_tokens]:
            notify(
                f"{len(too_long)} of {len(cases)} sample prompts are too long to answer in the memory that there is."
            )
            cases = [case for case in cases if case not in too_long]
        samples += [frame.sample(case, held_out=bool(splits.held_out)) for case in cases]
        answerer = Answerer(
            network, encoder.replies, max(tokens_that_fit(network, _spare_bytes(network)), _LEAST_HELD_TOKENS)
        )
        prompts = [_within_context(case.prompt, answerer.context) for case in cases]
        for index, written in answerer.answers(prompts, seconds * 2 / 3):
            samples[index]["after"] = frame.answer(written)
        answered = [index for index, sample in enumerate(samples) if sample["after"]]
        with _starting_weights(start, result):
            seconds_left = max(seconds - (time.monotonic() - started), seconds / 3)
            for index, written in answerer.answers([prompts[index] for index in answered], seconds_left):
                samples[answered[index]]["before"] = frame.answer(written)
        if len(answered) < len(cases):
            notify(f"there was time for {len(answered)} of {len(cases)} sample answers; 'anytune eval' gives more.")
    except Exception as error:  # The adapter is saved, and any model's own code may run here.
        notify(f"the report lacks some sample answers: {type(error).__name__}: {first_line(error)}.")
    finally:
        network.model.train(was_training)
    return [sample for sample in samples if sample["after"]]


class _Frame:
    """What the template writes around a question, found by rendering small chats."""

    def __init__(self, encoder: Encoder) -> None:
        self.replies = encoder.replies
        chats = [
            (Turn("user", "7"),),
            (Turn("user", "x"),),
            (Turn("user", "x"), Turn("assistant", "y"), Turn("user", "7")),
        ]
        first, second, longer = (encoder.prompt_ids(Conversation(turns), set()) for turns in chats)
        self._before_answer = _shared_end(first, second)
        self._after_question = self.replies.decoded(self._before_answer)
        around = self.replies.decoded(_shared_end(first, longer))
        self._before_question = around.removesuffix(self._after_question).removesuffix("7").strip()

    def case(self, example: Example) -> _Case:
        ids, labels, mark = example.input_ids, example.labels, self._before_answer
        start = next(index for index, label in enumerate(labels) if index and label != IGNORED)
        if start == 1:
            # Every token is trained, so only the template can tell where an answer starts.
            ends = (end for end in range(len(mark), len(ids)) if mark and ids[end - len(mark) : end] == mark)
            if not (start := next(ends, 0)):
                start = min(max(len(ids) // 2, 1), _OPENING_TOKENS)
                return _Case(example.origin, ids[:start], ids[start : start + _OPENING_TOKENS], is_chat=False)
        stops = (i + 1 for i in range(start, len(ids)) if ids[i] in self.replies.stop_ids)
        untrained = (i for i in range(start, len(ids)) if labels[i] == IGNORED)
        return _Case(
            example.origin, ids[:start], ids[start : min(next(stops, len(ids)), next(untrained, len(ids)))], True
        )

    def sample(self, case: _Case, held_out: bool) -> dict[str, Any]:
        prompt = self.replies.decoded(case.ids)
        if case.is_chat and self._before_question:
            prompt = prompt.removesuffix(self._after_question).rpartition(self._before_question)[2]
        return {
            "origin": case.origin,
            "held_out": held_out,
            "kind": "answer" if case.is_chat else "continuation",
            "prompt": self._shown(prompt),
            "expected": self._shown(self.replies.decoded(case.expected)),
            "before": None,
            "after": None,
        }

    def answer(self, written: Written) -> dict[str, Any]:
        return {"text": self._shown(written.text), "finished": written.finished}

    def _shown(self, text: str) -> str:
        return abridged(self.replies.shown(text).strip(), _CHARACTERS)


def _shared_end(first: list[int], second: list[int]) -> list[int]:
    return shared_start([first[::-1], second[::-1]])[::-1]


def _choose(rows: Sequence[Example], count: int, frame: _Frame) -> list[_Case]:
    """Different prompts, spread over the half of the rows whose answers start soonest, or else are shortest."""
    order = np.lexsort((lengths_of(rows), first_labels_of(rows)))
    parallelism = np.linspace(0, len(order) // 2, count + 2)[1:-1].astype(int)
    # The others stand in for copies.
    spare = np.linspace(0, len(order) - 1, 8 * count).astype(int)
    cases: dict[tuple[int, ...], _Case] = {}
    for place in dict.fromkeys([*parallelism.tolist(), *spare.tolist()]):
        case = frame.case(rows[order[place]])
        cases.setdefault(tuple(case.ids), case)
        if len(cases) == count:
            break
    return list(cases.values())


def _device_of(network: Network) -> Device:
    return describe(running_device(network.model.get_input_embeddings()))


def _held_bytes(network: Network) -> int:
    model, device = network.model, _device_of(network)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return free_memory_on(device, None).taken_bytes if device.is_cpu else weights


def _spare_bytes(network: Network) -> int:
    """How far memory may grow before it passes training's peak."""
    return peak_bytes(_device_of(network)) - _held_bytes(network)


def _within_context(prompt: Prompt, context: float) -> Prompt:
    """With dynamic RoPE, a prompt may be longer than the context that the config names."""
    free_memory = context - len(prompt.ids)
    return Prompt(prompt.ids, int(min(prompt.most_new_tokens, free_memory))) if free_memory > 0 else prompt


@contextmanager
def _starting_weights(start: Lora, result: Lora) -> Iterator[None]:
    """The trained values are set aside and never written to, so nothing that happens here can harm them."""
    parameters, first = result.trained_tensors(), start.trained_tensors()
    trained = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = first[name].detach().to(parameter).contiguous()
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = trained[name]
