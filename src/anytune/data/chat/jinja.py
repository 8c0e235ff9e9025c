"""Runs a template as `apply_chat_template` does.

That method copies and checks its input on every call, which takes longer than most templates do. Our messages are
plain already, so the template that transformers compiled is run directly, once it has given the same text.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import nodes
from transformers.utils import chat_template_utils

from anytune.data.chat.form import Message

_Render = Callable[[list[Message], list[Any] | None, bool], str]


class Runner:
    def __init__(self, tokenizer: Any, source: str, now: datetime) -> None:
        """`now` is the date for every row, even if midnight passes."""
        self._tokenizer, self._source, self._now = tokenizer, source, now
        self._direct: _Render | None = None
        self._is_tried = False

    def __call__(
        self, messages: list[Message], tools: Sequence[Mapping[str, Any]], as_prompt: bool, **variables: Any
    ) -> str:
        given = list(tools) or None
        if self._direct is not None and messages and not variables:
            return self._direct(messages, given, as_prompt)
        text: str = self._tokenizer.apply_chat_template(
            messages, given, chat_template=self._source, add_generation_prompt=as_prompt, tokenize=False, **variables
        )
        if not (self._is_tried or variables):
            # That text has today's date, which a resumed run's rows have not.
            self._is_tried, today = True, self._compiled(datetime.now())
            if today and today(messages, given, as_prompt) == text and (direct := self._compiled(self._now)):
                self._direct = direct
                return direct(messages, given, as_prompt)
        return text

    def _compiled(self, now: datetime) -> _Render | None:
        compile_template = getattr(chat_template_utils, "_compile_jinja_template", None)
        is_standard = type(self._tokenizer).apply_chat_template.__module__ == "transformers.tokenization_utils_base"
        if compile_template is None or not is_standard:
            return None
        template = _with_early_exits(compile_template(self._source), self._source)
        constants = {**template.globals, **self._tokenizer.special_tokens_map, "documents": None}
        constants["strftime_now"] = now.strftime

        def render(messages: list[Message], tools: list[Any] | None, as_prompt: bool) -> str:
            variables = {**constants, "messages": messages, "tools": tools, "add_generation_prompt": as_prompt}
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))

        return render


@lru_cache
def _with_early_exits(template: jinja2.Template, source: str) -> jinja2.Template:
    """The same template, whose loops end as soon as a flag has turned their body off.

    Gemma 4's looks for each turn's neighbour in a loop that idles through the rest of the chat, in quadratic time.
    """
    tree, is_changed = template.environment.parse(source), False
    for loop in list(tree.find_all(nodes.For)):
        if loop.else_ or len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If):
            continue
        flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
            continue
        is_fixed = isinstance(loop.target, nodes.Name) and flag.node.name not in ("loop", loop.target.name)
        # Only the body could change the flag, so a pass that does nothing is followed by no other kind.
        idle = branch.else_ if branch.body and not branch.elif_ else branch.body
        if is_fixed and not idle:
            idle.append(nodes.Break(lineno=branch.lineno))
            is_changed = True
    return template.environment.from_string(tree) if is_changed else template
