"""What ends an assistant's turn in a template, found from the text that it writes after one."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from anytune.data.chat.marks import CALL, REASONING, Part
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT, TOOL_CHAT, Template
from anytune.data.conversations import Conversation

# A template may be used with a tokenizer that lacks its tokens, and spells them out.
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest that matches. With no texts, it never does."""
    return re.compile("|".join(map(re.escape, sorted(set(texts) - {""}, key=lambda x: (-len(x), x)))) or "(?!)")


@dataclass(frozen=True)
class Endings:
    # Each is "" where the template writes none.
    before_user: str
    at_end: str
    after_call: str
    # Where generation should stop: a token, or text where the tokenizer has no such token.
    stops: tuple[str, ...]

    @property
    def added(self) -> str:
        """What ends a last answer that the template leaves open: one of `stops`, or "" if there is none."""
        usual = (x for x in self.stops if x in self.before_user + self.at_end)
        return next(usual, self.stops[-1] if self.stops else "")


class _Markers:
    def __init__(self, tokens: Iterable[str], eos: str | None) -> None:
        self.tokens, self.eos = any_of(tokens), eos or ""
        self.pattern = re.compile(f"{self.tokens.pattern}|{_TAG}")

    def leading(self, text: str) -> list[re.Match[str]]:
        """Those with which the text starts, white space apart."""
        found: list[re.Match[str]] = []
        for match in self.pattern.finditer(text):
            if text[found[-1].end() if found else 0 : match.start()].strip():
                break
            found.append(match)
        return found

    def last(self, text: str) -> str:
        return ["", *self.pattern.findall(text)][-1]

    def of_answer(self, before_user: str, at_end: str) -> tuple[str, str]:
        middle, final = self.leading(before_user), self.leading(at_end)
        pairs = zip(final, middle, strict=False)
        common = [x for x, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)]
        # Some close the text and then the turn. Others go straight on to a header, which is not part of the turn.
        if len(common) > 1 and not at_end[common[-1].end() :].replace(self.eos, "").strip():
            closing = next((x for x in common if x[0] == self.eos), common[-1])
            return (at_end[common[0].start() : closing.end()],) * 2
        # After words of the template's own, only a real token counts.
        late = self.tokens.search(at_end)
        ending = final[0][0] if final else late[0] if late else ""
        return middle[0][0] if middle else ending * (ending in before_user), ending


def find_endings(template: Template, tokens: Iterable[str], eos: str | None) -> Endings:
    markers = _Markers(tokens, eos)

    def after(part: Part, chat: Conversation) -> str:
        layout = template.trial(chat)
        return layout.after(part) if layout.find(part) else ""

    pair = Conversation((QUESTION, ANSWER))
    before_user, at_end = markers.of_answer(after(Part(1), Conversation(pair.turns * 2)), after(Part(1), pair))

    after_call = ""
    before_result = after(Part(1, CALL), TOOL_CHAT) if template.writes_calls else ""
    if before_result and not any_of([before_user, at_end]).search(before_result):
        alone = after(Part(1, CALL), replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:2]))
        # Where an answer ends only with the next turn's header, so does a call.
        following = markers.leading(before_result.removeprefix(alone) * before_result.startswith(alone))
        after_call = following[0][0] if following and not at_end else markers.last(alone)

    # The token that ends an earlier answer may also end the reasoning inside one.
    inside = after(Part(1, REASONING), Conversation((QUESTION, THOUGHT)))
    stops = [
        markers.last(at_end),
        after_call,
        *(x for x in [markers.last(before_user)] if x not in inside),
        markers.eos,
    ]
    return Endings(before_user, at_end, after_call, tuple(dict.fromkeys(filter(None, stops))))
