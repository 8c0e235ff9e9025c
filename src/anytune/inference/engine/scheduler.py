"""Continuous batching: at each step, finished rows leave and waiting ones join.

Rows run in the order in which they came. If the cache fills up, the newest goes back to waiting, and its tokens are
computed again later. The same restart serves after a lack of memory, and after fp16 has overflowed.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from anytune.errors import DivergedError
from anytune.hardware.memory import is_out_of_memory
from anytune.inference.completion import Completion
from anytune.inference.engine.fused_runner import FusedRunner
from anytune.inference.engine.own_runner import PaddedRunner, SingleRunner, why_no_batches, why_no_cache
from anytune.inference.engine.rows import Request, Row, Stops
from anytune.inference.engine.sampler import pick
from anytune.model_types import CausalLM, Tokenizer
from anytune.models.fused.decoding import why_no_fused_decoding
from anytune.models.overflow import upcast
from anytune.models.rotary import switching_length
from anytune.notices import count, notify, notify_once
from anytune.ops.losses import LogitTransform
from anytune.planner.generation import GenerationSizes

# A completion that has begun gets this many tokens, even after the deadline.
_LEAST_TOKENS = 12


class Runner(Protocol):
    """Holds the running rows' cache, and runs the model."""

    def admit(self, row: Row) -> bool:
        """Start a row if there is room. There always is for the first."""

    def grow(self, row: Row) -> bool:
        """Make room for a running row's newest token, if there is any."""

    def release(self, row: Row) -> None: ...

    def forward(self, rows: Sequence[Row]) -> tuple[list[Row], Tensor]:
        """Those of the running rows that are ready for their next token, and their fp32 logits."""


class Engine:
    """Generates with a model in evaluation mode. Its cache holds what the weights gave, so they must not change."""

    def __init__(
        self,
        model: CausalLM,
        transform: LogitTransform | None,
        tokenizer: Tokenizer,
        spare_bytes: int,
        longest_row: int,
        rows: float = math.inf,
        tokens: float = math.inf,
    ) -> None:
        """`longest_row` counts a prompt and its new tokens.

        `rows` is the most that will ever wait at once, and `tokens` the most that they have, a shared prompt's once.
        """
        self._model, self._transform, self._tokenizer = model, transform, tokenizer
        self._is_fused = transform is not None and not why_no_fused_decoding(model, longest_row)
        self._sizes, self.longest_row = (spare_bytes, longest_row), longest_row
        self.plan = GenerationSizes.of_loaded(model, self._is_fused).plan(*self._sizes, rows, tokens)
        # A failure here only makes generation slower.
        self._why_no_batches = "" if self._is_fused else "there is one row" if rows == 1 else why_no_batches(model)
        self._why_no_cache = self._why_no_batches and why_no_cache(model)
        if self._why_no_batches and rows > 1:
            notify_once(
                f"rows are generated one at a time, which is slower and gives the same text: {self._why_no_batches}."
            )
        if self._why_no_cache:
            notify_once(
                f"each new token reads its whole row again, since the model's cache is off: {self._why_no_cache}."
            )
        self._switching_length = switching_length(model.config.get_text_config(decoder=True))
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self._runner: Runner | None = None

    def _new_runner(self) -> Runner:
        if self._is_fused:
            assert self._transform is not None
            return FusedRunner(self._model, self._transform, self.plan)
        if self._why_no_batches:
            return SingleRunner(self._model, caches=not self._why_no_cache)
        return PaddedRunner(self._model, self.plan)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def add(self, request: Request) -> Row:
        assert request.prompt and 0 < request.max_new_tokens <= self.longest_row - len(request.prompt)
        self.waiting.append(row := Row(request, self.decode))
        return row

    def cancel(self, row: Row) -> None:
        """Take a row out, and end it where it stands."""
        if row in self.running:
            self._stop_running(row)
        elif row in self.waiting:
            self.waiting.remove(row)
        if not row.is_done:
            row.cut()

    def _stop_running(self, row: Row) -> None:
        assert self._runner is not None
        self.running.remove(row)
        self._runner.release(row)

    def _restart(self) -> None:
        """Drop the cache, which may be half written. The running rows wait at the front."""
        self.waiting.extendleft(reversed(self.running))
        self.running, self._runner = [], None

    def _schedule(self, runner: Runner) -> None:
        for row in list(self.running):
            while row in self.running and not runner.grow(row):
                self.waiting.appendleft(self.running[-1])
                self._stop_running(self.running[-1])
        while self.waiting and len(self.running) < self.plan.rows and runner.admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())

    @torch.no_grad()
    def step(self) -> list[Row]:
        """Run the model once, and return the rows that got a token. After an error, the rows are all waiting."""
        try:
            return self._step()
        except BaseException as error:
            self._restart()
            if not is_out_of_memory(error) or (smaller := self.plan.halved(self.longest_row)) == self.plan:
                raise
        self.plan = smaller
        notify(f"generation ran out of memory, and goes on with at most {count(smaller.rows, 'row')} at once.")
        return []

    def _step(self) -> list[Row]:
        self._runner = runner = self._runner or self._new_runner()
        self._schedule(runner)
        rows, logits = runner.forward(self.running)
        if not rows:
            return []
        picks = pick(logits, rows)
        if not all(map(math.isfinite, picks.logprobs)):
            if not upcast(self._model):
                cause = "The model's logits are not finite. Its weights may have diverged; in fp16, try fp32."
                raise DivergedError(cause, weights_are_good=False)
            self._restart()
            self.plan = GenerationSizes.of_loaded(self._model, self._is_fused).plan(*self._sizes, self.plan.rows)
            return []
        for row, token, logprob, top in zip(rows, picks.tokens, picks.logprobs, picks.top, strict=True):
            row.append(token, logprob, top)
            if row.is_done or len(row.tokens) == self._switching_length:
                self._stop_running(row)
                if not row.is_done:
                    self.waiting.appendleft(row)
        return rows

    def completions(self, requests: Iterable[Request], seconds: float = math.inf) -> Iterator[tuple[int, Completion]]:
        """Each request's index and completion, as it ends. Requests are read as there is room for them.

        After `seconds`, running rows are cut and no more begin.
        """
        deadline, unread, indices = time.monotonic() + seconds, enumerate(requests), dict[Row, int]()
        while True:
            while len(indices) < self.plan.rows and (numbered := next(unread, None)):
                indices[self.add(numbered[1])] = numbered[0]
            if not indices:
                return
            advanced = self.step()
            if is_late := time.monotonic() >= deadline:
                unread = enumerate(())
                for row in list(self.waiting):
                    self.cancel(row)
                    if row.logprobs:
                        advanced.append(row)
                    else:
                        del indices[row]
            for row in advanced:
                if is_late and len(row.logprobs) >= _LEAST_TOKENS:
                    self.cancel(row)
                if row.is_done and row in indices:
                    yield indices.pop(row), row.completion()


def stops_of(model: CausalLM, ids: Iterable[int | None], texts: Sequence[str] = ()) -> Stops:
    """These stops, and the end tokens that the model's checkpoint names."""
    own = model.generation_config.eos_token_id
    return Stops({x for x in (*ids, *(own if isinstance(own, list) else [own])) if x is not None}, texts)
