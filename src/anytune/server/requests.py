"""OpenAI's requests, and the engine's requests that they mean. A parameter that is not supported is refused."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from anytune.data.chat.generation import ReplyParser
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.shapes.parts import read_tools
from anytune.data.shapes.turns import TurnReader
from anytune.data.shapes.values import checked_text
from anytune.errors import InputError
from anytune.images.files import ImageError
from anytune.inference.engine.rows import Request, Stops
from anytune.inference.engine.scheduler import stops_of
from anytune.inference.sampling import Sampling
from anytune.inference.schemas import grammar_for
from anytune.inference.trained_model import ContextIsFullError
from anytune.server.images import check_images
from anytune.server.models import Served

MOST_CHOICES = 128
# The limit on a body without its images. Parsing and tokenising take many times the memory of what they read.
MOST_TEXT_BYTES = 4 << 20
_DATA_URL = re.compile(rb'"data:[^"]*')
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
# Parameters that are supported only at the value at which they do nothing, which some clients always send.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
    "metadata": {},
    "echo": False,
    "best_of": 1,
    "suffix": "",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _check_text_size(size: int) -> None:
    if size > MOST_TEXT_BYTES:
        raise ApiError(413, f"The body has more than {MOST_TEXT_BYTES:,} bytes beside any images, which is the limit.")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_values(cls, given: Any) -> Any:
        return (
            {k: x for k, x in given.items() if x not in (None, _NEUTRAL.get(k))} if isinstance(given, dict) else given
        )


class _StreamOptions(_Strict):
    include_usage: bool = False


class _JsonSchema(_Strict):
    name: str = ""
    # The schema is always enforced, whatever this says.
    strict: bool | None = None
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


@dataclass(frozen=True)
class Asked:
    """The engine's requests for one HTTP request, and how to read their completions."""

    requests: list[Request]
    prompt_tokens: int
    # None where the text is the answer as it stands.
    replies: ReplyParser | None = None
    tools: Sequence[Mapping[str, Any]] = ()


class Body(_Strict):
    """The parameters that both endpoints take."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int | None = Field(None, ge=1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    # It names the end user, and has no effect on an answer.
    user: str = ""

    @classmethod
    def read(cls, content: bytes) -> Self:
        # Only the parsed body can tell which of its data URLs are images.
        _check_text_size(len(content) - sum(found.end() - found.start() for found in _DATA_URL.finditer(content)))
        body = cls._parsed(content)
        _check_text_size(len(content) - sum(len(image["url"]) for image in body._image_urls()))
        return body

    @classmethod
    def _parsed(cls, content: bytes) -> Self:
        try:
            given = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not JSON: {error}.") from error
        if not isinstance(given, dict):
            raise ApiError(400, "The body should be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
        if first["type"] == "extra_forbidden":
            name = ".".join(map(str, first["loc"]))
            raise ApiError(400, f"The parameter '{name}' is not supported.", name, "unsupported_parameter")
        name = str(first["loc"][0]) if first["loc"] else "body"
        raise ApiError(400, f"'{name}' is not valid: {first['msg']}.", name, "invalid_value")

    def _image_urls(self) -> Iterator[Mapping[str, Any]]:
        """The `image_url` of each part that holds a data URL."""
        return iter(())

    def has_images(self) -> bool:
        return False

    def asked(self, served: Served) -> Asked:
        raise NotImplementedError

    def _requests(
        self, served: Served, prompt: Conversation | list[int], most: int | None, stops: Stops, param: str
    ) -> list[Request]:
        """The `n` requests for one prompt. Without `most`, an answer may go on to the end of the context."""
        longest = served.engine.longest_row
        try:
            request = served.trained.request(f"'{param}'", prompt, longest, set())
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, ContextIsFullError) else None
            raise ApiError(400, str(error), param, code) from error
        if (left := longest - len(request.prompt)) < 1:
            message = f"The prompt has {len(request.prompt):,} tokens, and this server's limit is {longest:,}."
            raise ApiError(400, message, param, "context_length_exceeded")
        if large := next((image for image in request.images if not served.has_memory_for(image)), None):
            size = f"{large.width:,} x {large.height:,} pixels"
            raise ApiError(400, f"An image of {size} needs more memory than this server has. Scale it down.", param)
        texts = [*stops.texts, *([self.stop] if isinstance(self.stop, str) else self.stop)]
        request = replace(request, max_new_tokens=min(most or left, left), stops=Stops(stops.ids, texts))
        # A top-p of 0 keeps only the likeliest token.
        sampling = Sampling(self.temperature if self.top_p else 0.0, self.top_p, self.top_k, self.seed)
        return [replace(request, sampling=sampling.for_sample(index)) for index in range(self.n)]


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: Literal[True] = True

    def _image_urls(self) -> Iterator[Mapping[str, Any]]:
        contents = (x.get("content") for x in self.messages if x.get("role") == "user")
        for part in (part for content in contents if isinstance(content, list) for part in content):
            match part:
                case {"type": "image_url", "image_url": {"url": str(url)} as image} if url.startswith("data:"):
                    yield image

    def has_images(self) -> bool:
        return any(turn.images for turn in self._turns)

    def asked(self, served: Served) -> Asked:
        self._check_images(served)
        trained, tools = served.trained, self._tools()
        replies = trained.encoder.replies_with_tools if tools else trained.encoder.replies
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        if tools and replies.call_format is None:
            raise ApiError(400, f"The chat template of '{served.name}' writes no tool calls that can be read.", "tools")
        stops = stops_of(trained.network().model, replies.stop_ids, replies.stop_texts)
        chat, most = replace(self._chat(served), tools=tools), self.max_completion_tokens or self.max_tokens
        requests, constrain = self._requests(served, chat, most, stops, "messages"), None
        if (schema := self._schema()) is not None:
            if tools:
                raise ApiError(400, "'response_format' would rule out every tool call. Leave one out.", "tools")
            try:
                constrain = trained.schemas.constrain(grammar_for(schema))
            except InputError as error:
                raise ApiError(400, str(error), "response_format") from error
        requests = [replace(x, constrain=constrain, top_logprobs=self.top_logprobs) for x in requests]
        return Asked(requests, len(requests[0].prompt), None if constrain else replies, tools)

    def _check_images(self, served: Served) -> None:
        names = [name for turn in self._turns for name in turn.images]
        if names and served.why_no_images:
            raise ApiError(400, f"'{served.name}' takes no images. {served.why_no_images}", "messages")
        if any(image.get("detail") not in (None, "auto", "high") for image in self._image_urls()):
            raise ApiError(
                400, "An image's 'detail' can only be 'auto' or 'high'.", "messages", "unsupported_parameter"
            )
        try:
            check_images(names)
        except ImageError as error:
            raise ApiError(400, f"'messages': {error}.", "messages") from error

    @cached_property
    def _turns(self) -> list[Turn]:
        unused: set[str] = set()
        try:
            turns = TurnReader("role", "content").read("messages", self.messages, unused)
        except RowError as error:
            raise ApiError(400, f"'messages' is not valid: {error}.", "messages") from error
        # OpenAI's client adds this to a message that it has parsed.
        if unused := unused - {"messages.parsed"}:
            raise ApiError(400, f"The parameter '{min(unused)}' is not supported.", "messages", "unsupported_parameter")
        # Some templates write the tool's name above its result.
        names = {call.id: call.name for turn in turns for call in turn.calls}
        return [replace(x, name=x.name or names.get(x.call_id)) if x.role == "tool" else x for x in turns]

    def _chat(self, served: Served) -> Conversation:
        """The messages, asked as the run was trained: with its system prompt unless they have one.

        The chat has no `find_image`, so it can read no file and fetch no address.
        """
        turns = self._turns
        opening: list[Turn] = [] if any(turn.role == "system" for turn in turns) else served.trained.opening()
        whole = (*opening, *turns)
        return served.trained.chat_as_trained(whole) if whole[-1].role == "user" else Conversation(whole)

    def _tools(self) -> tuple[Mapping[str, Any], ...]:
        """The tools that the model is told of, and so may call."""
        try:
            tools = read_tools("tools", self.tools) if self.tools and self.tool_choice == "auto" else ()
        except RowError as error:
            raise ApiError(400, f"'tools' is not valid: {error}.", "tools") from error
        for tool in tools:
            function, parameters = tool["function"], tool["function"].get("parameters") or {}
            if function.get("strict"):
                raise ApiError(400, "A tool's 'strict' is not supported.", "tools", "unsupported_parameter")
            if not (
                function["name"] and isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)
            ):
                raise ApiError(400, "Each tool needs a name, and a JSON schema as its 'parameters'.", "tools")
        return tools

    def _schema(self) -> dict[str, Any] | None:
        kind, given = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != (given is not None):
            raise ApiError(400, "'json_schema' goes with the type 'json_schema', and only with it.", "response_format")
        return given.definition if given else {"type": "object"} if kind == "json_object" else None


class TextBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(16, ge=1)
    logprobs: int | None = Field(None, ge=0, le=20)

    def asked(self, served: Served) -> Asked:
        given: Any = self.prompt
        prompts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        if len(prompts) * self.n > MOST_CHOICES:
            raise ApiError(400, f"A request may ask for at most {MOST_CHOICES} completions.", "prompt")
        requests, trained = list[Request](), served.trained
        for prompt in prompts:
            try:
                ids = trained.encoder.text_ids(checked_text("prompt", prompt)) if isinstance(prompt, str) else prompt
            except RowError as error:
                raise ApiError(400, f"{error}.", "prompt") from error
            requests += self._requests(served, ids, self.max_tokens, trained.stops, "prompt")
        requests = [replace(request, top_logprobs=self.logprobs or 0) for request in requests]
        return Asked(requests, sum(len(request.prompt) for request in requests[:: self.n]))
