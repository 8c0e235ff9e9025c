"""A request for a completion, and the row that it is while the engine works on it."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from anytune.data.chat.generation import before_any_start
from anytune.images.spans import Spans
from anytune.inference.completion import Completion
from anytune.inference.sampling import GREEDY, Sampling

Decode = Callable[[Sequence[int]], str]
_BROKEN = "\N{REPLACEMENT CHARACTER}"
# A character has at most four bytes, and so at most four tokens.
_TOKENS_IN_A_CHARACTER = 4


class Constraint(Protocol):
    """Limits one completion to a grammar."""

    def allowed(self) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether it may come next."""

    def advance(self, token: int) -> bool:
        """Take the next token, and return whether nothing can follow it."""

    @property
    def failure(self) -> str:
        """Why the grammar had to be given up, which ends the completion unfinished; "" if it did not."""


@dataclass(frozen=True)
class Stops:
    """The tokens and the strings that end a completion."""

    ids: Collection[int] = ()
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    stops: Stops = Stops()
    sampling: Sampling = GREEDY
    # Makes the completion's constraint.
    constrain: Callable[[], Constraint] | None = None
    # How many of the likeliest tokens to record at each place.
    top_logprobs: int = 0
    # The temperature at which log-probabilities are recorded.
    logprob_temperature: float = 1.0
    images: Spans = ()


class Row:
    """A completion in the making. Its lists and its text only grow, and `is_done` is set last."""

    def __init__(self, request: Request, decode: Decode) -> None:
        self.request, self.tokens = request, list(request.prompt)
        self.logprobs: list[float] = []
        self.top_logprobs: list[list[tuple[int, float]]] = []
        seed = request.sampling.for_sample().seed
        self.seed = secrets.randbits(64) if seed is None else seed
        self.constraint = request.constrain and request.constrain()
        # What is certain of the text: whole characters that cannot be the start of a stop string.
        self.text = ""
        self.finished = self.is_done = False
        self._decode, self._held = decode, ""
        # A token's text may depend on the one before it, so the tokens from `_start` up to `_read` are decoded again.
        self._read = end = len(self.tokens)
        starts = range(end - 1, max(end - _TOKENS_IN_A_CHARACTER, 0) - 1, -1)
        self._start = next((start for start in starts if _BROKEN not in decode(self.tokens[start:])), end)

    @property
    def ids(self) -> list[int]:
        return self.tokens[len(self.request.prompt) :]

    def append(self, token: int, logprob: float, top: list[tuple[int, float]]) -> None:
        self.tokens.append(token)
        self.top_logprobs.append(top)
        self.logprobs.append(logprob)
        is_stop = token in self.request.stops.ids
        if is_stop or (self.constraint and self.constraint.advance(token)):
            self._end(len(self.tokens) - is_stop, not (self.constraint and self.constraint.failure))
        elif len(self.logprobs) == self.request.max_new_tokens:
            self.cut()
        else:
            self._read_up_to(len(self.tokens), is_last=False)

    def cut(self) -> None:
        """End the completion where it stands."""
        self._end(len(self.tokens), False)

    def _end(self, end: int, finished: bool) -> None:
        self._read_up_to(end, is_last=True)
        self.finished, self.is_done = self.finished or finished, True

    def _read_up_to(self, end: int, is_last: bool) -> None:
        text = self._decode(self.tokens[self._start : end])
        # Bytes that never make a character must not be waited for.
        if text.endswith(_BROKEN) and not is_last and end - self._read < 4 * _TOKENS_IN_A_CHARACTER:
            return
        self._held += text[len(self._decode(self.tokens[self._start : self._read])) :]
        self._start, self._read, stops = self._read, end, self.request.stops.texts
        if found := [place for stop in stops if (place := self._held.find(stop)) >= 0]:
            self.text += self._held[: min(found)]
            self.finished = self.is_done = True
            return
        certain = len(self._held) if is_last else before_any_start(self._held, stops)
        self.text, self._held = self.text + self._held[:certain], self._held[certain:]

    def completion(self) -> Completion:
        return Completion(self.text, self.ids, self.logprobs, self.finished, self.request.prompt)
