"""Generates the report's samples: greedy completions of a few prompts, before and after training.

The prompts come from the held-out rows, or else from the training rows. A chat is prompted for its first answer, and a
plain text is continued.
"""

import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from anytune.data.chat.template import any_of
from anytune.data.conversations import IMAGE_MARK, Conversation, Turn
from anytune.data.encoder import Encoder
from anytune.data.examples import IGNORED, Example, first_labels_of, lengths_of
from anytune.data.splits import Splits
from anytune.data.store import StoredExamples
from anytune.errors import first_line
from anytune.hardware.device import Device, describe
from anytune.hardware.memory import free_memory_on, peak_bytes
from anytune.images.spans import cut_outside
from anytune.inference.completion import Completion
from anytune.inference.engine.own_runner import common_prefix
from anytune.inference.engine.rows import Request, Stops
from anytune.inference.engine.scheduler import Engine, stops_of
from anytune.models.adapters.lora import Lora
from anytune.models.network import Network
from anytune.nn.instances import running_device
from anytune.notices import abridged, collecting_notes, notify
from anytune.planner.generation import tokens_that_fit
from anytune.runs.report.thumbnails import thumbnails_of

# A plain text is continued after at most this many tokens.
_OPENING_TOKENS = 48
# A completion may be twice as long as the expected one, within these bounds.
_LEAST_NEW_TOKENS, _MOST_NEW_TOKENS = 24, 160
# A KV cache of so few tokens, or a batch in so few bytes, takes less memory than the optimiser has given back.
_LEAST_CACHE_TOKENS, _LEAST_BYTES = 256, 32 << 20
_CHARACTERS_SHOWN = 1200


@dataclass(frozen=True)
class _Case:
    prompt: Example
    expected: list[int]
    is_chat: bool
    # Whether `expected` is only the final answer, which says nothing of a completion's length.
    is_task: bool = False

    @property
    def max_new_tokens(self) -> int:
        wanted = _MOST_NEW_TOKENS if self.is_task else 2 * len(self.expected)
        return min(max(wanted, _LEAST_NEW_TOKENS), _MOST_NEW_TOKENS)

    def request(self, context: float, stops: Stops) -> Request:
        """Stops at the end of the context. A prompt that is already beyond it, as dynamic RoPE allows, does not."""
        left = context - len(self.prompt)
        most = int(min(self.max_new_tokens, left)) if left > 0 else self.max_new_tokens
        return Request(self.prompt.input_ids, most, stops, images=self.prompt.images)


def seconds_allowed(seconds_trained: float) -> float:
    """The time for samples: a tenth of a short run, up to 4 s, or a fiftieth of a long one, up to a minute."""
    return max(min(seconds_trained / 10, 4.0), min(seconds_trained / 50, 60.0))


def generate_samples(
    network: Network,
    start: Lora,
    result: Lora,
    splits: Splits,
    encoder: Encoder,
    count: int,
    seconds_trained: float,
    limit_bytes: int,
) -> list[dict[str, Any]]:
    """The `samples` of run.json. `result` is the adapter on the model. A failure is noted, and never raised."""
    samples: list[dict[str, Any]] = []
    if not count:
        return samples
    seconds, started, was_training = seconds_allowed(seconds_trained), time.monotonic(), network.model.training
    try:
        markup = ChatMarkup(encoder)
        held_out, training = (
            x.good() if isinstance(x, StoredExamples) else x for x in (splits.held_out, splits.training)
        )
        cases = _choose(held_out or training or splits.training, count, markup)
        model, free = network.model.eval(), limit_bytes - _used_bytes(network)
        max_tokens = max(tokens_that_fit(model, network.packing == "flat", free), _LEAST_CACHE_TOKENS)
        if too_long := [case for case in cases if len(case.prompt) + case.max_new_tokens > max_tokens]:
            notify(
                f"{len(too_long)} of {len(cases)} sample prompts are too long for the free memory, and are left out."
            )
            cases = [case for case in cases if case not in too_long]
        samples += [markup.sample(case, held_out=bool(held_out)) for case in cases]
        context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf
        stops, spare = stops_of(model, encoder.replies.stop_ids, encoder.replies.stop_texts), _spare_bytes(network)
        requests = [case.request(context, stops) for case in cases]

        def complete(requests: list[Request], seconds: float) -> Iterator[tuple[int, Completion]]:
            longest = max((len(x.prompt) + x.max_new_tokens for x in requests), default=1)
            # The engine's notes are about its speed, which the time limit already bounds.
            with collecting_notes(quiet=True):
                engine = Engine(model, network.logit_transform, encoder.tokenizer, spare, longest, len(requests))
            return engine.completions(requests, seconds)

        for index, completion in complete(requests, seconds * 2 / 3):
            samples[index]["after"] = markup.answer(completion)
        answered = [index for index, sample in enumerate(samples) if sample["after"]]
        with _starting_weights(start, result):
            seconds_left = max(seconds - (time.monotonic() - started), seconds / 3)
            for index, completion in complete([requests[index] for index in answered], seconds_left):
                samples[answered[index]]["before"] = markup.answer(completion)
        if len(answered) < len(cases):
            notify(f"there was time for {len(answered)} of {len(cases)} sample answers; 'anytune eval' gives more.")
    except Exception as error:  # The adapter is saved, and any model's own code may run here.
        notify(f"the report lacks some sample answers: {type(error).__name__}: {first_line(error)}.")
    finally:
        network.model.train(was_training)
    return [sample for sample in samples if sample["after"]]


class ChatMarkup:
    """The markup that the chat template puts around a question, found by rendering small chats."""

    def __init__(self, encoder: Encoder) -> None:
        self.replies = encoder.replies
        chats = [
            (Turn("user", "7"),),
            (Turn("user", "x"),),
            (Turn("user", "x"), Turn("assistant", "y"), Turn("user", "7")),
        ]
        first, second, longer = (encoder.prompt_ids(Conversation(turns), set()) for turns in chats)
        self._before_answer = _common_suffix(first, second)
        self._after_question = self.replies.decoded(self._before_answer)
        around = self.replies.decoded(_common_suffix(first, longer))
        self._before_question = around.removesuffix(self._after_question).removesuffix("7").strip()
        # Some templates put a token of their own on each side of an image's tokens.
        special = any_of([x.content for x in encoder.tokenizer.added_tokens_decoder.values() if x.special]).pattern
        self._image = re.compile(f"(?:{special})?{IMAGE_MARK}(?:{special})?")

    def case(self, example: Example) -> _Case:
        ids, labels, mark = example.input_ids, example.labels, self._before_answer
        if example.task:
            expected = self.replies.tokenizer.encode(example.task["answer"] or "", add_special_tokens=False)
            return _Case(example, expected, is_chat=True, is_task=True)
        start = example.first_label
        if start == 1:
            # Every token is trained, so only the template can tell where an answer starts.
            ends = (end for end in range(len(mark), len(ids)) if mark and ids[end - len(mark) : end] == mark)
            if not (start := next(ends, 0)):
                start = max(cut_outside(example.images, min(len(ids) // 2, _OPENING_TOKENS)), 1)
                return _Case(example.prompt(start), ids[start : start + _OPENING_TOKENS], is_chat=False)
        stops = (i + 1 for i in range(start, len(ids)) if ids[i] in self.replies.stop_ids)
        untrained = (i for i in range(start, len(ids)) if labels[i] == IGNORED)
        end = min(next(stops, len(ids)), next(untrained, len(ids)))
        return _Case(example.prompt(start), ids[start:end], is_chat=True)

    def question(self, asked: Example) -> str:
        """The text of the last question in a chat's prompt, without its images."""
        prompt = IMAGE_MARK.join(map(self.replies.decoded, asked.around_images()))
        if self._before_question:
            prompt = prompt.removesuffix(self._after_question).rpartition(self._before_question)[2]
        return self._shown(self._image.sub("", prompt))

    def sample(self, case: _Case, held_out: bool) -> dict[str, Any]:
        opening = "" if case.is_chat else self.replies.decoded(case.prompt.text_ids())
        return {
            "origin": case.prompt.origin,
            "held_out": held_out,
            "kind": "answer" if case.is_chat else "continuation",
            "prompt": self.question(case.prompt) if case.is_chat else self._shown(opening),
            **thumbnails_of(case.prompt.images),
            "expected": self._shown(self.replies.decoded(case.expected)),
            "before": None,
            "after": None,
        }

    def answer(self, completion: Completion) -> dict[str, Any]:
        return {"text": self._shown(completion.text), "finished": completion.finished}

    def _shown(self, text: str) -> str:
        return abridged(self.replies.shown(text).strip(), _CHARACTERS_SHOWN)


def _common_suffix(first: list[int], second: list[int]) -> list[int]:
    return common_prefix([first[::-1], second[::-1]])[::-1]


def _choose(rows: Sequence[Example], count: int, markup: ChatMarkup) -> list[_Case]:
    """Distinct prompts, evenly spaced over the half of the rows that have the shortest prompts."""
    order = np.lexsort((lengths_of(rows), first_labels_of(rows)))
    preferred = np.linspace(0, len(order) // 2, count + 2)[1:-1].astype(int)
    # Further rows take the place of duplicates.
    spare = np.linspace(0, len(order) - 1, 8 * count).astype(int)
    cases: dict[int, _Case] = {}
    for place in dict.fromkeys([*preferred.tolist(), *spare.tolist()]):
        case = markup.case(rows[order[place]])
        cases.setdefault(case.prompt.digest, case)
        if len(cases) == count:
            break
    return list(cases.values())


def _device_of(network: Network) -> Device:
    return describe(running_device(network.model.get_input_embeddings()))


def _used_bytes(network: Network) -> int:
    model, device = network.model, _device_of(network)
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return free_memory_on(device, None).taken_bytes if device.is_cpu else weights


def _spare_bytes(network: Network) -> int:
    """How far memory may grow before it passes training's peak."""
    return max(peak_bytes(_device_of(network)) - _used_bytes(network), _LEAST_BYTES)


@contextmanager
def _starting_weights(start: Lora, result: Lora) -> Iterator[None]:
    """Run the model as it was before step 1. The trained values are set aside, and never written to."""
    parameters, first = result.trained_tensors(), start.trained_tensors()
    trained = {name: parameter.data for name, parameter in parameters.items()}
    try:
        for name, parameter in parameters.items():
            parameter.data = first[name].detach().to(parameter).contiguous()
        yield
    finally:
        for name, parameter in parameters.items():
            parameter.data = trained[name]
