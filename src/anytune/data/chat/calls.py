"""Reads the tool calls in a completion. Their format is learned from how the chat template writes one probe call.

A template writes an opening, the tool's name, and then the arguments: as one JSON object, or key by key in markup of
its own.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from anytune.data.chat.marks import CALL, Part
from anytune.data.chat.template import ANSWER, QUESTION, TOOL_CHAT, Template, any_of
from anytune.data.conversations import Call, RowError
from anytune.data.shapes.values import checked_json, parsed

# The probe's tool and its call's id, which markup may repeat.
_NAME, _ID = "look_up", "call00001"
# The keys are in order, since some templates sort them.
_ARGUMENTS = {"key_a": "sextant", "key_b": 90210, "key_c": "north\nstar", "key_d": 10001}
_PAIRS = re.compile(r"(.*?)key_a(.*?)sextant(.*?)key_b(.*?)90210(.*?)key_c.*?north(.*?)star.*?10001(.*)", re.DOTALL)
_JSON = json.JSONDecoder(strict=False)
# A value that is not quoted is tried up to so many of the separators that follow its start.
_MOST_SEPARATORS = 1000


def _loosely(markup: str) -> str:
    """A pattern for a template's markup, in which white space may differ, and a repeated name or id may be any."""
    words = re.findall(rf"{_ID}|\w+|\S", markup)
    core = r"\s*".join(r"[\w.-]*" if word in (_NAME, _ID) else re.escape(word) for word in words)
    # White space at an edge may be a value's own, so no more of it is taken than the template writes.
    before, after = markup[: -len(markup.lstrip()) or None], markup[len(markup.rstrip()) :] if core else ""
    return f"(?:{re.escape(before)})?{core}(?:{re.escape(after)})?" if core else r"\s+" if markup else ""


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _shared_length(first: str, second: str) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


@dataclass(frozen=True)
class _Pairs:
    """The markup of arguments that are written key by key."""

    # Patterns for what stands between a key and a string, or another value. The first is "" if they are the same.
    before_string: str
    before_value: str
    # Patterns for what follows a value: the next key, or the end.
    separator: str
    end: str
    # What closes a string, and whether a string is escaped as in JSON.
    quote: str
    escapes: bool

    def read(self, text: str, at: int, types: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        arguments: dict[str, Any] = {}
        start = re.compile(rf"\s*([^\s<>]+?)(?:(?P<string>{self.before_string or '(?!)'})|{self.before_value})")
        while key := start.match(text, at):
            is_string = key["string"] is not None
            # Where the markup does not tell a string from a number, the tool's schema does.
            if not self.before_string and isinstance(schema := types.get(key[1]), Mapping):
                is_string = "string" in str(schema.get("type", schema.get("anyOf")))
            arguments[key[1]], after = self._value(text, key.end(), is_string)
            if after["end"] is not None:
                return arguments, after.end()
            at = after.end()
        raise ValueError("a key is missing")

    def _value(self, text: str, at: int, is_string: bool) -> tuple[Any, re.Match[str]]:
        quote = self.quote if is_string else ""
        endings = re.compile(f"{re.escape(quote)}(?:{self.separator}|(?P<end>{self.end}))").finditer(text, at)
        for after in itertools.islice(endings, _MOST_SEPARATORS):
            written = text[at : after.start()]
            if is_string and not (quote and self.escapes):
                return written, after
            with suppress(RowError):
                return parsed("value", quote + written + quote if quote else self._as_json(written)), after
            if not self.quote:
                return written, after
        raise ValueError("a value does not end")

    def _as_json(self, written: str) -> str:
        """A nested value, which may have the template's own quotes around its strings and none around its keys."""
        if len(self.quote) < 2:
            return written
        parts = written.split(self.quote)
        parts[1::2] = map(json.dumps, parts[1::2])
        parts[::2] = (re.sub(r"([{,])\s*([^\s{}\[\],:\"]+):", r'\1"\2":', x) for x in parts[::2])
        return "".join(parts)


@dataclass(frozen=True)
class CallFormat:
    # What the template writes before the first call's name.
    opening: str
    # A pattern for what it writes between a name and its arguments.
    after_name: str
    # None where the arguments are a JSON object.
    pairs: _Pairs | None
    # A pattern for what follows the name of a call without arguments.
    after_bare_name: str
    # What the template writes after the last call's arguments.
    closing: str = ""

    def split(self, text: str, is_whole: bool, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[Call]]:
        """The text around any calls, and the calls. Until the text is whole, whatever may be a call is held back."""
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        names, opening = any_of(functions).pattern, _loosely(self.opening)
        if first := re.search(f"{opening}(?={names})", text):
            if not is_whole:
                return text[: first.start()], []
            with suppress(ValueError, RowError, RecursionError):
                calls, end = self.read(text, first.end(), functions)
                # Where each call has its own opening, one that was passed over is broken.
                if not self.opening or len(re.findall(opening, text)) <= len(calls):
                    return text[: first.start()] + self._prose(text[end:]), calls
        if is_whole:
            return text, []
        starts = [_squeezed(self.opening + name) for name in functions]
        places = range(max(len(text) - 4 * max(map(len, starts)), 0), len(text))
        held = (
            at for at in places if text[at] == starts[0][0] and any(x.startswith(_squeezed(text[at:])) for x in starts)
        )
        return text[: next(held, len(text))], []

    def _prose(self, tail: str) -> str:
        """What the model wrote after its calls, without the markup that closes them."""
        for word in re.findall(rf"{_ID}|\w+|\S", self.closing):
            if not (markup := re.match(rf"\s*{_loosely(word)}", tail)):
                break
            tail = tail[markup.end() :]
        return tail if re.search(r"\w", tail) else ""

    def read(self, text: str, at: int, functions: Mapping[str, Mapping[str, Any]]) -> tuple[list[Call], int]:
        """The calls from a name at `at` on, and where the last one's arguments end."""
        names, calls = any_of(functions).pattern, list[Call]()
        start = re.compile(f"(?<![\\w-])({names})(?:(?P<bare>{self.after_bare_name})|{self.after_name})")
        while call := (start.search if calls else start.match)(text, at):
            arguments, at = dict[str, Any](), call.end()
            if call["bare"] is None and self.pairs:
                parameters = functions[call[1]].get("parameters") or {}
                arguments, at = self.pairs.read(text, at, parameters.get("properties") or {})
            elif call["bare"] is None:
                arguments, at = _JSON.raw_decode(text, at)
            calls.append(Call(call[1], checked_json("arguments", arguments)))
        if not calls:
            raise ValueError("the call has no arguments")
        return calls, at


def learn_call_format(template: Template) -> CallFormat | None:
    """The template's format; None if it writes no calls, or if the format does not read the probe calls back."""

    def around_name(arguments: Mapping[str, Any]) -> tuple[str, str]:
        turn = replace(TOOL_CHAT.turns[1], calls=(Call(_NAME, arguments),))
        placement = template.probe(replace(TOOL_CHAT, turns=(QUESTION, turn)))
        name = placement.find(Part(1, CALL))
        return (placement.text[: name.start], placement.text[name.end :]) if name else ("", "")

    (before, after), (_, bare) = around_name(_ARGUMENTS), around_name({})
    answered = template.probe(replace(TOOL_CHAT, turns=(QUESTION, ANSWER)))
    if not (template.writes_calls and (answer := answered.find(Part(1))) and (found := _PAIRS.match(after))):
        return None
    # The call starts with the word or the tag in which it parts from an answer.
    shared = _shared_length(before, answered.text[: answer.start])
    starts = [word.start() for word in re.finditer(r"(?<=[\s>\]])|(?=[\s<\[])", before) if word.start() <= shared]
    opening = before[max(starts, default=0) :].lstrip()
    call_format = _as_object(opening, found) or _key_by_key(opening, found, bare)
    with suppress(ValueError, RowError):
        (without, _), (calls, end) = (call_format.read(_NAME + text, 0, {_NAME: {}}) for text in (bare, after))
        if (without, calls) == ([Call(_NAME, {})], [Call(_NAME, _ARGUMENTS)]):
            return replace(call_format, closing=(_NAME + after)[end:])
    return None


def _as_object(opening: str, found: re.Match[str]) -> CallFormat | None:
    with suppress(ValueError):
        if _JSON.raw_decode(found.string, brace := found[1].rindex("{"))[0] == _ARGUMENTS:
            return CallFormat(opening, _loosely(found[1][:brace]) + r"\s*(?=\{)", None, "(?!)")
    return None


def _key_by_key(opening: str, found: re.Match[str], bare: str) -> CallFormat:
    after_name, before_string, after_string, before_value, separator, line_feed, end = found.groups()
    pairs = _Pairs(
        "" if before_string == before_value else _loosely(before_string),
        _loosely(before_value),
        _loosely(separator),
        _loosely(_until_it_differs(end, separator)),
        after_string.removesuffix(separator),
        escapes=line_feed != "\n",
    )
    return CallFormat(opening, _loosely(after_name), pairs, _loosely(_until_it_differs(bare, after_name)))


def _until_it_differs(markup: str, other: str) -> str:
    """The start of the markup, up to its first visible character that the other does not have."""
    ends = [character.end() for character in re.finditer(r"\S", markup)]
    return markup[: next(iter(ends[_shared_length(_squeezed(markup), _squeezed(other)) :]), None)]
