"""Reads back what a model writes after the generation prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from anytune.data.chat.endings import any_of
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.marks import REASONING, Part
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT
from anytune.data.conversations import Conversation, Turn


class Replies:
    def __init__(self, tokenizer: Any, labeller: Labeller, control: Mapping[str, int]) -> None:
        self.tokenizer, template, endings = tokenizer, labeller.template, labeller.endings
        self.stop_ids = {control[stop] for stop in endings.stops if stop in control}
        # Endings that the tokenizer has to spell out.
        self.stop_texts = [stop for stop in endings.stops if stop not in control]
        self._endings = any_of([*endings.stops, endings.before_user, endings.at_end])
        self._hidden = any_of(labeller.structure)

        prompt = template.trial(Conversation((QUESTION,)), as_prompt=True).text
        plain, reasoned = (template.trial(Conversation((QUESTION, turn))) for turn in (ANSWER, THOUGHT))
        # What the template writes, and so the model too, before an answer and around reasoning.
        self._lead = self._opening = self._closing = ""
        if (answer := plain.find(Part(1))) and plain.text.startswith(prompt):
            self._lead = plain.text[len(prompt) : answer.start].strip()
        if thought := reasoned.find(Part(1, REASONING)):
            self._closing = reasoned.after(thought.part).strip()
            self._opening = reasoned.text[len(prompt) : thought.start].strip() * reasoned.text.startswith(prompt)

    def decoded(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def has_stopped(self, ids: Sequence[int]) -> bool:
        """Whether these tokens, which had not stopped before the last of them, now spell an ending."""
        return any(stop in self.decoded(ids[-len(stop.encode()) - 1 :]) for stop in self.stop_texts)

    def shown(self, written: str) -> str:
        """Without the tokens that frame turns. Think and tool-call tags are part of the reply."""
        return self._hidden.sub("", any_of(self.stop_texts).split(written, maxsplit=1)[0])

    def turn(self, written: str) -> Turn:
        closing = self._closing if self._closing and self._closing in written else "</think>"
        thought, _, text = written.rpartition(closing)
        thought = thought.strip().removeprefix(self._opening).removeprefix("<think>")
        text = self._endings.split(text.strip().removeprefix(self._lead), maxsplit=1)[0]
        return Turn("assistant", self.shown(text).strip(), self.shown(thought).strip())
