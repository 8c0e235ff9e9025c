"""Chat templates that do by themselves what anytune does around one, so that other programs ask as training did."""

import re
from typing import Any

from anytune.data.chat.named import DEFAULT_SYSTEM, by_name
from anytune.data.chat.template import Template
from anytune.data.encoder import Encoder

# The named templates that training renders with.
_TRAINED = ("default", "tool_use")
# Each preface is one line. Jinja drops the line break after a block, and the template then starts a line as before.
_FOLD_SYSTEM = (
    "{% if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' %}"
    "{% set opening_text = messages[0].content %}{% set first_question = messages[1].content %}"
    "{% if opening_text is not string %}{% set opening_text = opening_text | map(attribute='text') | join %}{% endif %}"
    "{% set opening_text = opening_text ~ ('\\n\\n' if opening_text else '') %}"
    "{% if first_question is string %}{% set first_question = opening_text ~ first_question %}"
    "{% elif first_question and first_question[0].type == 'text' %}"
    "{% set first_question = [{'type': 'text', 'text': opening_text ~ first_question[0].text}] + first_question[1:] %}"
    "{% else %}{% set first_question = [{'type': 'text', 'text': opening_text}] + first_question %}{% endif %}"
    "{% set messages = [{'role': 'user', 'content': first_question}] + messages[2:] %}{% endif %}\n"
)
# llama.cpp knows no numeric escapes, so every other character stands as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def text_literal(text: str) -> str:
    """A Jinja expression for any text. Tags in it are cut in two, since programs search a template for them."""
    pieces = [f'"{piece.translate(_ESCAPES)}"' for piece in re.split(r"(?<=\{)(?=[%#{])|(?<=<)(?=\|)", text)]
    return f"([{', '.join(pieces)}] | join)" if pieces[1:] else pieces[0]


def exported_templates(encoder: Encoder, system: str | None) -> dict[str, str]:
    """The trained templates by name. `system` is for chats that bring no system prompt."""
    return {
        name: as_trained(encoder.tokenizer, source, system) if name in _TRAINED else source
        for name, source in by_name(encoder.own_template).items()
    }


def as_trained(tokenizer: Any, source: str, system: str | None) -> str:
    """`source` with a default system prompt, and where it lacks them a system role and a generation prompt."""
    template = Template(tokenizer, source, "the chat template")
    if header := template.missing_header:
        # Jinja drops a line break at a template's very end.
        source = source.removesuffix("\n") + f"{{{{ {text_literal(header)} if add_generation_prompt else '' }}}}"
    if not template.keeps_system:
        source = _FOLD_SYSTEM + source
    if system is None:
        return source
    content = text_literal(system)
    if template.form.content_in_parts:
        content = f"[{{'type': 'text', 'text': {content} }}]"
    return f"{content} ".join(DEFAULT_SYSTEM) + source
