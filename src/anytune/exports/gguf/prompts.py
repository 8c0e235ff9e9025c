"""The prompts that the model was trained on, and a Jinja template with which llama.cpp writes the same."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from anytune.data.chat.control import control_tokens
from anytune.data.chat.form import unmarked
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.marks import STEM
from anytune.data.chat.named import literal
from anytune.data.conversations import Conversation, RowError, Turn
from anytune.data.encoder import Encoder

# Digits, contractions, scripts and white space, on which tokenizers differ.
AWKWARD = (
    "I'll pay 1234567.89 for 2 caf\u00e9s,  don't\tyou?\n\n"
    "    x = [1, 22]  # \u4e16\u754c \u043c\u0438\u0440 \U0001f6a2!"
)
_FOLD_SYSTEM = (
    "{% if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' %}"
    "{% set joined = messages[0].content ~ ('\\n\\n' if messages[0].content else '') ~ messages[1].content %}"
    "{% set messages = [{'role': 'user', 'content': joined}] + messages[2:] %}{% endif %}"
)


def chat_of(system: str | None, *texts: str) -> Conversation:
    """The texts are the user's and the assistant's in turn."""
    turns = [Turn("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Conversation(tuple(turns if system is None else [Turn("system", system), *turns]))


PROBE = chat_of(None, AWKWARD, "Yes, at 10:45.", "Why?")


class Prompts:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.tokenizer = encoder, encoder.tokenizer
        self.has_template = encoder.has_own_template
        template = self.tokenizer.chat_template if self.has_template else {}
        self.sources: dict[str, str] = template if isinstance(template, dict) else {"default": template}

    @cached_property
    def _labeller(self) -> Labeller:
        tokens = list(control_tokens(self.tokenizer, self.sources.values()))
        return Labeller(self.tokenizer, self.sources["default"], "the chat template", tokens)

    def text(self, chat: Conversation) -> str | None:
        """None if there is no template, or it refuses the chat."""
        try:
            return self._labeller.prompt(chat, set()).text if self.has_template else None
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
        template = self._labeller.template
        try:
            return template.render(template.form.messages(PROBE.turns[:1], unmarked), as_prompt=True, **variables)
        except RowError:
            return ""

    def templates(self, lead: str = "") -> dict[str, str]:
        """By name. Each does by itself what anytune does around a template, and starts its text with `lead`."""
        return {name: self._portable(source, name == "default", lead) for name, source in self.sources.items()}

    def _portable(self, source: str, is_default: bool, lead: str) -> str:
        variables = dict(self._unset_tokens(source)) | self.fixed_variables
        before = [f"{{% set {name} = {literal(value)} %}}" for name, value in variables.items()]
        if re.search(r"\btools is (not )?none", source) and not re.search(r"\btools is (not )?defined", source):
            # Where there are no tools, transformers passes none and llama.cpp nothing.
            before.append("{% set tools = tools if tools is defined else none %}")
        if is_default and not self._labeller.template.keeps_system:
            before.append(_FOLD_SYSTEM)
        if is_default and (header := self._labeller.template.missing_header):
            # Jinja drops a line break at a template's very end.
            source = source.removesuffix("\n") + f"{{{{ {literal(header)} if add_generation_prompt else '' }}}}"
        # An expression keeps a line break at the template's start from being trimmed.
        return "".join(before) + f"{{{{ {literal(lead)} }}}}" + source if before or lead else source

    def _unset_tokens(self, source: str) -> Sequence[tuple[str, str]]:
        """llama.cpp gives a template only `bos_token` and `eos_token`, and makes up any that is missing."""
        tokens = {"bos_token": "", "eos_token": "", **self.tokenizer.special_tokens_map}
        return [
            (name, token)
            for name, token in tokens.items()
            if re.search(rf"\b{name}\b", source) and not (token and name in ("bos_token", "eos_token"))
        ]
