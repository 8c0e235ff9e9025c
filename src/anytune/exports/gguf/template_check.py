"""Checks that llama.cpp writes the prompts of training with the exported template, with and without tools."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import replace

from anytune.data.chat.marks import Form, unmarked
from anytune.data.chat.template import TOOL_CHAT
from anytune.data.conversations import Conversation, Turn
from anytune.errors import InputError
from anytune.exports.gguf import programs
from anytune.exports.gguf.prompts import PROBE, Prompts, chat_of
from anytune.exports.gguf.reading import Reading
from anytune.exports.gguf.server import Server, TemplateError, rendering
from anytune.exports.gguf.vocabulary import ADDS_BOS, template_metadata
from anytune.notices import notify

_CHATS = (chat_of(None, "Why?"), PROBE, chat_of("Be brief.", "Why?"))
# Before a call, and after its result.
_CHATS_WITH_TOOLS = tuple(replace(TOOL_CHAT, turns=TOOL_CHAT.turns[:end]) for end in (1, 3))
_OPENAI = Form(arguments_as_text=True, needs_call_ids=True)
_SHOWN = 40


def check_template(prompts: Prompts, reading: Reading) -> str:
    """Refuses a template with which llama.cpp cannot chat as trained. Returns why it cannot with tools, or ""."""
    if not prompts.has_template:
        return ""
    if not programs.is_installed(programs.SERVER):
        notify(f"{programs.SERVER} is not on PATH, so the chat template was not tried in llama.cpp.")
        return ""
    settings, eos = {ADDS_BOS: reading.adds_bos, **template_metadata(prompts, reading)}, prompts.tokenizer.eos_token
    try:
        with rendering(settings, prompts.tokenizer.bos_token or eos or "<s>", eos or "</s>") as server:
            _require_same(server, prompts, reading, _CHATS)
            try:
                _require_same(server, prompts, reading, _CHATS_WITH_TOOLS)
            except TemplateError as error:
                return f"llama.cpp cannot run the chat template with tools: {error}"
    except TemplateError as error:
        raise InputError(
            f"llama.cpp cannot run the chat template as it was trained: {error}. Update llama.cpp, rewrite that part "
            "of the folder's chat_template.jinja so that it gives the same text, or use --to merged."
        ) from error
    return ""


def _require_same(server: Server, prompts: Prompts, reading: Reading, chats: Iterable[Conversation]) -> None:
    for chat in chats:
        needs_system = prompts.system is not None and chat.turns[0].role != "system"
        opening = [Turn("system", prompts.system or "")] * needs_system
        # What training would refuse was never trained.
        if (text := prompts.text(replace(chat, turns=(*opening, *chat.turns)))) is None:
            continue
        tools = {"tools": chat.tools} if chat.tools else {}
        ours = reading.typed(text, prompts.tokenizer)
        if (theirs := server.prompt(messages=_OPENAI.messages(chat.turns, unmarked), **tools)) != ours:
            start = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, ours, theirs)))
            where = slice(start, start + _SHOWN)
            raise TemplateError(f"it writes {theirs[where]!r} where training has {ours[where]!r}")
