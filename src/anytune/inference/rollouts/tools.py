"""Runs the calls that a model writes. A call only picks one of the user's functions, and gives it JSON values."""

import functools
import inspect
from collections.abc import Awaitable, Sequence
from typing import Any

import pydantic

from anytune.data.chat.template import QUESTION
from anytune.data.conversations import Call, Conversation, RowError, Turn
from anytune.data.encoder import Encoder
from anytune.data.tools import tool_definitions
from anytune.errors import InputError
from anytune.inference.engine.own_runner import common_prefix
from anytune.inference.rollouts.calling import results_of
from anytune.recipe.functions import load_tools
from anytune.recipe.schema import Recipe

# No token is longer than about this many characters, so a longer result is known not to fit without tokenising it.
_CHARACTERS_IN_A_TOKEN = 128


class Toolbox:
    def __init__(self, recipe: Recipe, encoder: Encoder) -> None:
        """Refuses a chat template whose calls cannot be read, or that has no place for their results."""
        self.definitions, self._encoder, self._seconds = tool_definitions(recipe), encoder, recipe.call_timeout
        self._most_characters = recipe.max_new_tokens * _CHARACTERS_IN_A_TOKEN
        # The model's arguments are checked against the type hints, so a text never stands in for a number.
        checked = pydantic.validate_call(config={"arbitrary_types_allowed": True})
        self._functions = {name: checked(x) for name, x in load_tools(recipe.tools or (), recipe.reward or ()).items()}
        self._asked = encoder.prompt_ids(Conversation((QUESTION,), self.definitions), set())
        if not self._functions:
            raise InputError("tools names no function but the rewards.")
        result = Turn("tool", "Found", name=min(self._functions))
        if not (encoder.replies_with_tools.call_format and self.ids_of([result])):
            raise InputError(
                "tools cannot be used, since it is not clear how the chat template writes a call and its result. "
                "Pass --chat-template chatml."
            )

    def results(self, calls: Sequence[tuple[str, Call]]) -> list[Turn]:
        """The result of each call, which comes with its row's origin. As in TRL, an error is a result too."""
        work = [(f"Tool '{x.name}', called for {origin},", functools.partial(self._run, x)) for origin, x in calls]
        texts = (result[: self._most_characters] for result in results_of(work, self._seconds))
        # No tokenizer takes a lone surrogate.
        cleaned = (text.encode("utf-8", "replace").decode("utf-8") for text in texts)
        return [Turn("tool", text, name=call.name) for text, (_, call) in zip(cleaned, calls, strict=True)]

    def _run(self, call: Call) -> str | Awaitable[str]:
        async def awaited(result: Awaitable[Any]) -> str:
            try:
                return str(await result)
            except Exception as error:
                return _as_result(error)

        try:
            result = self._functions[call.name](**call.arguments)
            return awaited(result) if inspect.isawaitable(result) else str(result)
        except Exception as error:  # The model may have given any arguments, and should learn from the error.
            return _as_result(error)

    def ids_of(self, results: Sequence[Turn]) -> list[int]:
        """The tokens between the stop that ends some calls and the next answer. They come from a stand-in chat.

        There are none if the template refuses these calls, as Llama 3's does several in one turn.
        """
        calling = Turn("assistant", "", calls=tuple(Call(str(x.name), {}) for x in results))
        try:
            ids = self._encoder.prompt_ids(Conversation((QUESTION, calling, *results), self.definitions), set())
        except RowError:
            return []
        stops, start = self._encoder.replies_with_tools.stop_ids, len(common_prefix([self._asked, ids]))
        return next((ids[place + 1 :] for place in range(start, len(ids)) if ids[place] in stops), [])


def _as_result(error: Exception) -> str:
    text = str(error)
    if isinstance(error, pydantic.ValidationError):
        text = "; ".join(f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
    return str({"error": text})
