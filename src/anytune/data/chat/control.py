"""Escapes control tokens that are typed inside a turn, so that they stay text and cannot open or close turns.

Each is swapped for a placeholder while the template runs, so that its place in the rendering is known afterwards.
"""

import bisect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.chat.marks import CALL, STEM, Part
from anytune.data.chat.template import ANSWER, QUESTION, TOOL_CHAT, Endings, Template, any_of
from anytune.data.conversations import Conversation, Span, Turn
from anytune.model_types import Tokenizer

_PLACEHOLDER = re.compile(rf"{STEM}P(\d+)Z")


@dataclass(frozen=True, slots=True)
class LabelledText:
    """A rendered chat. A token is trained if it overlaps one of `spans` and none of `masked`."""

    text: str
    spans: list[Span]
    masked: list[Span] = field(default_factory=list)
    # The spans of control tokens that must be tokenised as ordinary text.
    typed: list[Span] = field(default_factory=list)


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def control_tokens(tokenizer: Tokenizer, sources: Iterable[str]) -> dict[str, int]:
    """The ids of the special tokens, and of the other added tokens that a template writes, by their text."""
    written = "\n".join(sources)
    return {
        token.content: index
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or token.content in written)
    }


def structure_tokens(template: Template, endings: Endings, tokenizer: Tokenizer, tokens: Iterable[str]) -> set[str]:
    """The control tokens that open and close turns, unlike tags such as <think> that occur inside a turn."""
    system = (Turn("system", "Be brief"),) if template.keeps_system else ()
    frame = template.probe(Conversation(system + (QUESTION, ANSWER) * 2)).text + endings.after_call
    if template.writes_calls:
        after_call = template.probe(TOOL_CHAT).after(Part(1, CALL))
        frame += any_of([endings.before_user, endings.after_call]).split(after_call, maxsplit=1)[-1]
    named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    # A template may also write the tags, as an empty block or to explain them.
    framing = {x for x in any_of(tokens).findall(frame) if not re.search("think|tool_call", x, re.IGNORECASE)}
    return framing | {token for token in tokens if token in named}


class Escaper:
    """The patterns of what to escape: every control token, or only those that structure the chat."""

    def __init__(self, tokens: Iterable[str], structure: Iterable[str], endings: Endings) -> None:
        self.tokens = set(tokens)
        # An ending that is no token is escaped too, or one inside a call's arguments would end the turn.
        always = [STEM, *endings.stops, *structure]
        self.every, self.structure = any_of([*always, *self.tokens]), any_of(always)


class Escaped:
    """A conversation whose control tokens are placeholders, and the way back to the real text."""

    def __init__(self, escaper: Escaper, chat: Conversation) -> None:
        self._escaper = escaper
        self._originals: list[str] = []
        # The control tokens that stay text, and those in an answer or a system prompt that keep their meaning.
        self.typed: set[str] = set()
        self.kept: set[str] = set()
        self.chat = Conversation(tuple(map(self._turn, chat.turns)), tuple(map(self._value, chat.tools)))

    def _turn(self, turn: Turn) -> Turn:
        search = self._escaper.every.search
        if not (turn.calls or turn.name or turn.call_id or search(turn.content) or search(turn.reasoning)):
            return turn
        text = self._own_text if turn.role in ("assistant", "system") else self._value
        calls = tuple(
            replace(x, name=self._value(x.name), arguments=self._value(x.arguments), id=self._value(x.id))
            for x in turn.calls
        )
        names = {"name": self._value(turn.name), "call_id": self._value(turn.call_id)}
        content = text(turn.content)
        untrained = self._moved(turn.untrained, content) if turn.untrained else ()
        return replace(turn, content=content, untrained=untrained, reasoning=text(turn.reasoning), calls=calls, **names)

    def _moved(self, spans: Iterable[Span], escaped: str) -> tuple[Span, ...]:
        """Maps spans of a text to its escaped form. A span that covers part of a control token covers all of it."""
        starts, ends, shifts = list[int](), list[int](), [0]
        for match in _PLACEHOLDER.finditer(escaped):
            starts.append(match.start() - shifts[-1])
            ends.append(starts[-1] + len(self._originals[int(match[1])]))
            shifts.append(match.end() - ends[-1])
        moved: list[Span] = []
        for start, end in spans:
            before, through = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
            start = min([start, *starts[before : before + 1]]) + shifts[before]
            end = max([end, *ends[max(through - 1, 0) : through]]) + shifts[through]
            moved.append((moved.pop()[0] if moved and moved[-1][1] >= start else start, end))
        return tuple(moved)

    def _own_text(self, text: str) -> str:
        """Escapes an answer or a system prompt, in which tags such as <think> keep their meaning."""
        text = self._escaper.structure.sub(self._placeholder, text)
        self.kept.update(self._escaper.tokens.intersection(self._escaper.every.findall(text)))
        return text

    def _value(self, value: Any) -> Any:
        """Escapes every control token in a text, or in the strings of a JSON value."""
        if isinstance(value, str):
            return self._escaper.every.sub(self._placeholder, value)
        if isinstance(value, Mapping):
            return {self._value(key): self._value(x) for key, x in value.items()}
        return list(map(self._value, value)) if isinstance(value, list) else value

    def _placeholder(self, match: re.Match[str]) -> str:
        self._originals.append(match[0])
        self.typed.update(self._escaper.tokens & {match[0]})
        return f"{STEM}P{len(self._originals) - 1}Z"

    def restore(self, text: str, spans: list[Span], masked: list[Span]) -> LabelledText:
        """Puts the original texts back into a rendering, and moves its spans to match."""
        if not self._originals:
            return LabelledText(text, spans, masked)
        typed: list[Span] = []
        ends, shifts = [0], [0]

        def original(match: re.Match[str]) -> str:
            restored, start = self._originals[int(match[1])], match.start() + shifts[-1]
            if restored in self.typed:
                typed.append((start, start + len(restored)))
            ends.append(match.end())
            shifts.append(shifts[-1] + len(restored) - len(match[0]))
            return restored

        def moved(position: int) -> int:
            return position + shifts[bisect.bisect_right(ends, position) - 1]

        text = _PLACEHOLDER.sub(original, text)
        spans, masked = ([(moved(start), moved(end)) for start, end in x] for x in (spans, masked))
        return LabelledText(text, spans, masked, typed)
