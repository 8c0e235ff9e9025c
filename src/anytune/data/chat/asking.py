"""Gives a template the generation prompt after which its answers were trained.

Some open a block of reasoning in the prompt, and write an answer that has no reasoning without one; others do the
reverse. A model that was trained on such answers would be asked in a way that it never saw.
"""

import re
from contextlib import suppress
from dataclasses import replace

from anytune.data.chat.form import unmarked
from anytune.data.chat.labeller import Labeller
from anytune.data.chat.named import literal
from anytune.data.chat.template import ANSWER, QUESTION, THOUGHT, TOOL_CHAT
from anytune.data.conversations import Conversation, RowError
from anytune.errors import InputError

_BEFORE = (
    "{{% set trained_headers = {} %}}"
    "{{% set has_header = add_generation_prompt and messages[-1].role in trained_headers %}}"
    "{{% set add_generation_prompt = add_generation_prompt and not has_header %}}{{{{ '' }}}}"
)
_AFTER = "{{ trained_headers[messages[-1].role] if has_header else '' }}"
_EARLIER = re.compile(r"\{% set trained_headers = .*? and not has_header %\}\{\{ '' \}\}")


def asking_as_trained(labeller: Labeller, with_reasoning: bool) -> str:
    """The template's source, with a generation prompt that such an answer follows. Chats render as they did."""
    template, answer, headers = labeller.template, THOUGHT if with_reasoning else ANSWER, {}
    for asked in (Conversation((QUESTION,)), Conversation(TOOL_CHAT.turns[:-1])):
        with suppress(RowError):
            before = template.render(template.form.messages(asked.turns, unmarked))
            trained = labeller.label(replace(asked, turns=(*asked.turns, answer)), "last", set())[-1]
            if (prompt := trained.text[: trained.spans[0][0]]).startswith(before):
                # A space belongs to the answer's first token.
                headers[asked.turns[-1].role] = prompt.removeprefix(before).rstrip(" ")
    if "user" not in headers:
        raise InputError(
            f"{template.title} starts an answer otherwise than its generation prompt does, so the model would be asked "
            "in a way that it was not trained on. Correct the template, or pass --chat-template chatml."
        )
    # Jinja drops a line break at a template's very end.
    source = _EARLIER.sub("", template.source.removesuffix(_AFTER), count=1).removesuffix("\n")
    return _BEFORE.format(literal(headers)) + source + _AFTER


def was_made_from(stored: str, source: str) -> bool:
    """Whether a run's template is this source, with the generation prompt of its training."""
    return stored.endswith(source.removesuffix("\n") + _AFTER)
