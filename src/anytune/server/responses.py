"""OpenAI's responses, whole or as a stream of chunks, made from a job's rows as they grow."""

import json
import secrets
import string
import time
from collections.abc import AsyncIterator
from typing import Any

from anytune.data.conversations import Turn
from anytune.inference.engine.rows import Row
from anytune.server.models import Served
from anytune.server.requests import ApiError, Asked, Body, ChatBody, TextBody
from anytune.server.worker import Job

Json = dict[str, Any]
# OpenAI's stand-in for a probability of zero, which JSON cannot hold.
_LEAST_LOGPROB = -9999.0


def _random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


class _Choice:
    """One row, and how much of it has been sent."""

    def __init__(self, index: int, row: Row, reply: "Reply") -> None:
        self._index, self._row, self._reply = index, row, reply
        self._sent, self._tokens, self._characters, self.has_ended = Turn("assistant", ""), 0, 0, False

    def news(self, key: str) -> Json | None:
        """What the choice has gained since the last call, if anything. A chat's text goes under `key`."""
        row, asked, body = self._row, self._reply.asked, self._reply.body
        # The worker sets `is_done` last, so it is read first.
        is_done, tokens, text = row.is_done, len(row.logprobs), row.text
        if self.has_ended or not (is_done or tokens > self._tokens):
            return None
        turn = asked.replies.turn_so_far(text, is_done, asked.tools) if asked.replies else Turn("assistant", text)
        ending = "length" if not row.finished else "tool_calls" if turn.calls else "stop"
        choice = {
            "index": self._index,
            "logprobs": self._logprobs(tokens),
            "finish_reason": ending if is_done else None,
        }
        content, reasoning = turn.content[len(self._sent.content) :], turn.reasoning[len(self._sent.reasoning) :]
        if isinstance(body, ChatBody):
            message: Json = {} if self._tokens else {"role": "assistant"}
            message["content"] = None if turn.calls and not content else content
            message |= {"reasoning_content": reasoning} if reasoning else {}
            choice[key] = message | ({"tool_calls": _calls(turn, key == "delta")} if turn.calls else {})
        else:
            choice["text"] = content
        self._sent, self._tokens, self.has_ended = turn, tokens, is_done
        return choice

    def _logprobs(self, end: int) -> Json | None:
        row, body, text_of = self._row, self._reply.body, self._reply.served.trained.token_text
        if not (
            body.logprobs if isinstance(body, ChatBody) else isinstance(body, TextBody) and body.logprobs is not None
        ):
            return None
        start = len(row.request.prompt)
        places = [at for at in range(self._tokens, end) if row.tokens[start + at] not in row.request.stops.ids]

        def entry(token: int, logprob: float) -> Json:
            text = text_of(token)
            encoded = None if "\N{REPLACEMENT CHARACTER}" in text else list(text.encode())
            return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": encoded}

        entries = [
            entry(row.tokens[start + at], row.logprobs[at])
            | {"top_logprobs": [entry(*x) for x in row.top_logprobs[at]]}
            for at in places
        ]
        if isinstance(body, ChatBody):
            return {"content": entries}
        offsets = []
        for each in entries:
            offsets.append(self._characters)
            self._characters += len(each["token"])
        return {
            "tokens": [each["token"] for each in entries],
            "token_logprobs": [each["logprob"] for each in entries],
            "top_logprobs": [{x["token"]: x["logprob"] for x in each["top_logprobs"][::-1]} for each in entries],
            "text_offset": offsets,
        }


def _calls(turn: Turn, is_streamed: bool) -> list[Json]:
    """The ids have nine letters and digits, since Mistral's templates take no others when they come back."""
    return [
        ({"index": index} if is_streamed else {})
        | {"id": _random_id(9), "type": "function"}
        | {"function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}}
        for index, call in enumerate(turn.calls)
    ]


class Reply:
    def __init__(self, served: Served, body: Body, asked: Asked, job: Job) -> None:
        self.served, self.body, self.asked, self._job = served, body, asked, job
        self._is_chat = isinstance(body, ChatBody)
        self._head = {"id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{_random_id(24)}", "created": int(time.time())}

    def _with(self, choices: list[Json], is_chunk: bool) -> Json:
        kind = "text_completion" if not self._is_chat else "chat.completion.chunk" if is_chunk else "chat.completion"
        return {**self._head, "object": kind, "model": self.served.name, "choices": choices}

    def _usage(self) -> Json:
        prompt, new = self.asked.prompt_tokens, sum(len(row.logprobs) for row in self._job.rows)
        return {"usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}}

    async def _choices(self) -> list[_Choice]:
        await self._job.changed()
        return [_Choice(index, row, self) for index, row in enumerate(self._job.rows)]

    def _check(self) -> None:
        failures = [
            self._job.failure,
            *(row.constraint.failure for row in self._job.rows if row.is_done and row.constraint),
        ]
        if failure := next(filter(None, failures), ""):
            raise ApiError(500, f"Generation failed: {failure}.")

    async def whole(self) -> Json:
        choices = await self._choices()
        while not all(row.is_done for row in self._job.rows):
            await self._job.changed()
        self._check()
        return self._with([choice.news("message") or {} for choice in choices], False) | self._usage()

    async def events(self) -> AsyncIterator[str]:
        """Server-sent events."""
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except ApiError as error:
            yield f"data: {json.dumps(error.body)}\n\n"
        else:
            yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[Json]:
        choices = await self._choices()
        while True:
            news = list(filter(None, (choice.news("delta") for choice in choices)))
            self._check()
            for each in news:
                yield self._with([each], True)
            if all(choice.has_ended for choice in choices):
                break
            await self._job.changed()
        if self.body.stream_options.include_usage:
            yield self._with([], True) | self._usage()
