"""The prompts that the model was trained on, and a Jinja template with which llama.cpp writes the same."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from anytune.data.chat.control import control_tokens
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.marks import STEM, unmarked
from anytune.data.chat.named import by_name, literal
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.encoder import Encoder
from anytune.exports.templates import exported_templates

# Digits, contractions, scripts and white space, on which tokenizers differ.
AWKWARD = (
    "I'll pay 1234567.89 for 2 caf\u00e9s,  don't\tyou?\n\n"
    "    x = [1, 22]  # \u4e16\u754c \u043c\u0438\u0440 \U0001f6a2!"
)


def chat_of(system: str | None, *texts: str) -> Conversation:
    """The texts are the user's and the assistant's in turn."""
    turns = [Turn("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Conversation(tuple(turns if system is None else [Turn("system", system), *turns]))


PROBE = chat_of(None, AWKWARD, "Yes, at 10:45.", "Why?")


class Prompts:
    def __init__(self, encoder: Encoder, system: str | None = None) -> None:
        """The exported templates give `system` to chats that bring no system prompt."""
        self.encoder, self.tokenizer, self.system = encoder, encoder.tokenizer, system
        self.has_template, self.sources = encoder.has_own_template, by_name(encoder.own_template)
        self._labellers: dict[str, Labeller] = {}

    def _labeller(self, for_tools: bool = False) -> Labeller:
        name = "tool_use" if for_tools and "tool_use" in self.sources else "default"
        if name not in self._labellers:
            tokens = list(control_tokens(self.tokenizer, self.sources.values()))
            self._labellers[name] = Labeller(self.tokenizer, self.sources[name], "the chat template", tokens)
        return self._labellers[name]

    def text(self, chat: Conversation) -> str | None:
        """None if there is no template, or it refuses the chat."""
        try:
            return self._labeller(bool(chat.tools)).prompt(chat, set()).text if self.has_template else None
        except RowError:
            return None

    @cached_property
    def probe(self) -> tuple[str, list[int]]:
        """An awkward prompt, and its tokens in training."""
        for chat in (PROBE, chat_of(None, AWKWARD)):
            if (text := self.text(chat)) is not None:
                return text, self.encoder.prompt_ids(chat, set())
        return AWKWARD, self.tokenizer(AWKWARD)["input_ids"]

    @cached_property
    def fixed_variables(self) -> dict[str, Any]:
        """llama.cpp passes these itself, so a template's own defaults would not count."""
        source, fixed = self.sources.get("default", ""), dict[str, Any]()
        usual = self._rendered() if "enable_thinking" in source or "date_string" in source else ""
        if usual and usual == self._rendered(enable_thinking=False) != self._rendered(enable_thinking=True):
            fixed["enable_thinking"] = False
        before, mark, after = self._rendered(date_string=STEM).partition(STEM) if usual else ("", "", "")
        date = usual.removeprefix(before).removesuffix(after)
        if mark and before + date + after == usual and date != datetime.now().strftime("%d %b %Y"):
            fixed["date_string"] = date
        return fixed

    def _rendered(self, **variables: Any) -> str:
        template = self._labeller().template
        try:
            return template.render(template.form.messages(PROBE.turns[:1], unmarked), as_prompt=True, **variables)
        except RowError:
            return ""

    def templates(self, lead: str = "") -> dict[str, str]:
        """By name. Each does by itself what anytune does around a template, and starts its text with `lead`."""
        exported = exported_templates(self.encoder, self.system)
        return {name: self._preface(self.sources[name], lead) + source for name, source in exported.items()}

    def _preface(self, source: str, lead: str) -> str:
        variables = dict(self._unset_tokens(source)) | self.fixed_variables
        before = [f"{{% set {name} = {literal(value)} %}}" for name, value in variables.items()]
        if re.search(r"\btools is (not )?none", source) and not re.search(r"\btools is (not )?defined", source):
            # Where there are no tools, transformers passes none and llama.cpp nothing.
            before.append("{% set tools = tools if tools is defined else none %}")
        # An expression keeps a line break at the template's start from being trimmed.
        return "".join(before) + f"{{{{ {literal(lead)} }}}}" if before or lead else ""

    def _unset_tokens(self, source: str) -> Sequence[tuple[str, str]]:
        """llama.cpp gives a template only `bos_token` and `eos_token`, and makes up any that is missing."""
        tokens = {"bos_token": "", "eos_token": "", **self.tokenizer.special_tokens_map}
        return [
            (name, token)
            for name, token in tokens.items()
            if re.search(rf"\b{name}\b", source) and not (token and name in ("bos_token", "eos_token"))
        ]
