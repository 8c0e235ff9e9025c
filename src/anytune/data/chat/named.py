"""The built-in chat templates that `chat_template` can name, and helpers for a template's Jinja source.

All built-in templates write tools as Hermes and Qwen do. Runs store the source, so its text must stay the same.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from anytune.model_types import Tokenizer

DEFAULT = "plain"

# For a row without an input, and for a row with one.
ALPACA_PREAMBLES = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.",
    "Below is an instruction that describes a task, paired with an input that provides further context. "
    "Write a response that appropriately completes the request.",
)
ALPACA_INPUT = "\n\n### Input:\n"
_QWEN_PREAMBLE = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_VICUNA_PREAMBLE = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

# llama.cpp's Jinja cannot map a filter over a list, as the templates that older runs stored do.
_OLD_TOOL_LIST = r"{%- set listed = tools | map('tojson') | join('\n') -%}"
_TOOL_LIST = r"""{%- set lines = namespace(text='') -%}
    {%- for tool in tools -%}
        {%- set lines.text = lines.text ~ ('' if loop.first else '\n') ~ (tool | tojson) -%}
    {%- endfor -%}
    {%- set listed = lines.text -%}"""

_TEMPLATE = r"""{%- set has_system = messages[0].role == 'system' -%}
{%- set system = messages[0].content if has_system else DEFAULT_SYSTEM -%}
{%- if tools -%}
    TOOL_LIST
    {%- set system = system ~ ('\n\n' if system else '') ~ 'You can call these tools:\n<tools>\n' ~ listed
        ~ '\n</tools>\nTo call one, write its name and arguments as JSON between <tool_call> and </tool_call>.' -%}
{%- endif -%}
{{- START -}}
{%- set turns = messages[1 if has_system else 0:] -%}
{%- if system -%}{{- OPENING -}}{%- endif -%}
{%- for message in turns -%}
    {%- set text = message.content or '' -%}
    {%- if message.role == 'assistant' -%}
        {%- set turn = namespace(text=text) -%}
        {%- for call in message.tool_calls or [] -%}
            {%- set call = call.function or call -%}
            {%- set arguments = call.arguments if call.arguments is string else call.arguments | tojson -%}
            {%- set turn.text = turn.text ~ ('\n' if turn.text else '') ~ '<tool_call>\n{"name": "' ~ call.name
                ~ '", "arguments": ' ~ arguments ~ '}\n</tool_call>' -%}
        {%- endfor -%}
        {{- ASSISTANT_TURN -}}
    {%- elif message.role == 'system' -%}
        {{- SYSTEM_TURN -}}
    {%- else -%}
        {%- set text = '<tool_response>\n' ~ text ~ '\n</tool_response>' if message.role == 'tool' else text -%}
        {{- USER_TURN -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- HEADER -}}{%- endif -%}
"""

# For a format that reasons: a count of the turns after the last question, an answer's text, and the header's end.
_SINCE_QUESTION = """{%- set since = namespace(turns=0) -%}
{%- for message in messages -%}{%- set since.turns = 0 if message.role == 'user' else since.turns + 1 -%}{%- endfor -%}
"""
_REASONED_TEXT = r"""('<think>\n' ~ (message.reasoning_content or '') ~ '\n</think>\n\n'
            if loop.revindex0 < since.turns and (loop.last or message.reasoning_content) else '') ~ turn.text"""
_NO_REASONING = r" ~ ('<think>\n\n</think>\n\n' if enable_thinking is defined and not enable_thinking else '')"

# An exported template gives chats a default system prompt with this line. The prompt goes between the parts.
DEFAULT_SYSTEM = (
    "{% if not messages or messages[0].role not in ['system', 'developer'] %}"
    "{% set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{% endif %}\n",
)


def literal(value: Any) -> str:
    """A JSON value as a Jinja expression."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{literal(key)}: {literal(x)}" for key, x in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Format:
    """A built-in template. Each role's text has `{}` for the turn's content, and `{eos}` for the end token."""

    # None puts the system prompt at the start of the first user turn.
    system: str | None
    user: str
    assistant: str
    # The special tokens that the format needs. The last one ends an answer.
    tokens: tuple[str, ...] = ()
    # A Jinja expression for the system prompt of a chat that has none.
    default_system: str = "''"
    # How the system prompt is written in the first user turn, if `system` is None.
    folded_system: str = "{}\n\n"
    # Whether the answers since the last question start with a block of reasoning, as Qwen3's do.
    reasons: bool = False

    @property
    def needs_end_token(self) -> bool:
        return "{eos}" in self.assistant


def _alike(turn: str, *tokens: str) -> Format:
    """A format in which the roles differ only by their names."""
    system, user, assistant = (turn.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return Format(system, user, assistant, tokens)


_CHATML = _alike("<|im_start|>ROLE\n{}<|im_end|>\n", "<|im_start|>", "<|im_end|>")
_INSTRUCT = Format("{}\n\n", "### Instruction:\n{}\n\n", "### Response:\n{}{eos}\n\n")

FORMATS = {
    "plain": Format("System:\n{}\n", "User:\n{}\n", "Assistant:\n{}{eos}\n"),
    "chatml": _CHATML,
    "qwen2.5": replace(_CHATML, default_system=literal(_QWEN_PREAMBLE)),
    "qwen3": replace(_CHATML, reasons=True),
    "phi3": _alike("<|ROLE|>\n{}<|end|>\n", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    "llama3": _alike(
        "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ),
    "zephyr": _alike("<|ROLE|>\n{}{eos}\n"),
    "gemma": Format(
        None,
        "<start_of_turn>user\n{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "mistral": Format(None, "[INST] {} [/INST]", " {}{eos}"),
    "llama2": Format(None, "[INST] {} [/INST]", " {}{eos}", folded_system="<<SYS>>\n{}\n<</SYS>>\n\n"),
    "bare": Format("{}", "{}", "{}{eos}"),
    "vicuna": Format("{} ", "USER: {} ", "ASSISTANT: {}{eos}", default_system=literal(_VICUNA_PREAMBLE)),
    "instruct": _INSTRUCT,
    "alpaca": replace(
        _INSTRUCT,
        default_system=(
            f"{literal(ALPACA_PREAMBLES[1])} if {literal(ALPACA_INPUT)} in messages[0].content "
            f"else {literal(ALPACA_PREAMBLES[0])}"
        ),
    ),
}


def _expression(turn: str, text: str) -> str:
    """A Jinja expression that writes the expression `text` in the place of a turn's `{}`."""
    before, _, after = turn.partition("{}")
    return f"{literal(before)} ~ {text} ~ " + " ~ eos_token ~ ".join(map(literal, after.split("{eos}")))


def source_of(name: str, starts_with_bos: bool) -> str:
    """The Jinja source of a built-in template."""
    form = FORMATS[name]
    opening = _expression(form.folded_system, "system")
    folded = "text" if form.system else f"({opening} if system and loop.first else '') ~ text"
    alone = f"({_expression(form.user, 'system')}) if not turns or turns[0].role in ('assistant', 'system') else ''"
    parts = {
        "START": "bos_token" if starts_with_bos else "''",
        "DEFAULT_SYSTEM": f"({form.default_system})",
        "OPENING": _expression(form.system, "system") if form.system else alone,
        "SYSTEM_TURN": _expression(form.system or form.user, "text"),
        "USER_TURN": _expression(form.user, folded),
        "ASSISTANT_TURN": _expression(form.assistant, _REASONED_TEXT if form.reasons else "turn.text"),
        # A space belongs to the answer's first token.
        "HEADER": literal(form.assistant.partition("{}")[0].rstrip(" ")) + (_NO_REASONING if form.reasons else ""),
    }
    source = (_SINCE_QUESTION if form.reasons else "") + _TEMPLATE.replace("TOOL_LIST", _TOOL_LIST)
    for placeholder, expression in parts.items():
        source = source.replace(f" {placeholder} ", f" {expression} ")
    return source


def upgraded(source: str) -> str:
    """The current source of a built-in template that an older run stored. Both render the same text."""
    return source.replace(_OLD_TOOL_LIST, _TOOL_LIST)


def by_name(template: str | dict[str, str] | None) -> dict[str, str]:
    """A tokenizer's `chat_template` as sources by name. A single source is named "default"."""
    return dict(template) if isinstance(template, dict) else {"default": template} if template else {}


def as_chat_template(sources: dict[str, str]) -> str | dict[str, str] | None:
    """The inverse of `by_name`."""
    return sources if sources.keys() - {"default"} else sources.get("default")


def without_default_system(tokenizer: Tokenizer) -> Tokenizer:
    """Removes the default system prompt that an export wrote into the tokenizer's templates."""
    sources = by_name(tokenizer.chat_template)
    if given := {name: x.partition("\n")[2] for name, x in sources.items() if x.startswith(DEFAULT_SYSTEM[0])}:
        tokenizer.chat_template = as_chat_template(sources | given)
    return tokenizer


def task_of(instruction: str, given: str) -> str:
    """An Alpaca row's instruction and input, for a chat template that writes the rest of Alpaca's wording."""
    return instruction + ALPACA_INPUT + given if given.strip() else instruction


def with_preamble(instruction: str, given: str = "") -> str:
    """An Alpaca row's whole prompt, in Alpaca's own wording."""
    task = task_of(instruction, given)
    return f"{ALPACA_PREAMBLES[task != instruction]}\n\n### Instruction:\n{task}\n\n### Response:\n"
