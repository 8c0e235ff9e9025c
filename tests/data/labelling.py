"""Helpers that turn rows into tokens and labels, in forms that tests can read."""

import functools
import importlib.util
import itertools
from pathlib import Path

from anytune.data.chat.choice import set_template
from anytune.data.conversations import Conversation, Turn
from anytune.data.dataset import build_dataset
from anytune.data.encoder import Encoder, Entry
from anytune.data.entries import DataSettings
from anytune.data.readers.rows import BadRow, Origin
from anytune.data.readers.sources import find_sources
from tests import tiny

# The chat templates that TRL ships, by name.
_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {file.stem: file.read_text(encoding="utf-8") for file in sorted(_TEMPLATES.glob("*.jinja"))}
# Like Qwen3's, it keeps reasoning in the last turn alone.
FORGETFUL = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}},
    },
}


def chat(*texts):
    """A text may be a whole message instead."""
    roles = itertools.cycle(["user", "assistant"])
    turns = ({"content": x} if isinstance(x, str) else x for x in texts)
    return {"messages": [{"role": role} | turn for role, turn in zip(roles, turns, strict=False)]}


def tool_chat(arguments=None):
    call = {"name": "weather", "arguments": arguments or {"port": "Oslo"}}
    messages = [
        {"role": "user", "content": "ASK1"},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "abcde1234", "type": "function", "function": call}]},
        {"role": "tool", "content": "RESULT", "name": "weather", "tool_call_id": "abcde1234"},
        {"role": "assistant", "content": "REPLY1"},
    ]
    return {"messages": messages, "tools": [WEATHER]}


@functools.cache
def _shared_encoder(template, adds_bos, name):
    """Building a tokenizer and probing its template take longer than most tests do."""
    tokenizer = tiny.tokenizer(template, adds_bos)
    return Encoder(tokenizer, set_template(tokenizer, name, None))


def _dataset(data, encoder, max_length=100_000, **settings):
    sources = find_sources([x if isinstance(x, dict) else str(x) for x in data])
    return build_dataset(sources, encoder, DataSettings(max_length, **settings))


def dataset_of(data, tokenizer=None, name=None, arguments=None, **settings):
    """`data` is a list of rows, or of files."""
    if tokenizer is None and arguments is None:
        return _dataset(data, _shared_encoder(tiny.CHATML, False, name), **settings)
    tokenizer = tokenizer or tiny.tokenizer()
    return _dataset(data, Encoder(tokenizer, set_template(tokenizer, name, arguments)), **settings)


def tokens_of(data, tokenizer=None, **settings):
    return [(example.input_ids, example.labels) for example in dataset_of(data, tokenizer, **settings).examples]


def runs_of(example, tokenizer):
    assert all(label in (token, -100) for token, label in zip(example.input_ids, example.labels, strict=True))
    runs = itertools.groupby(zip(example.input_ids, example.labels, strict=True), key=lambda pair: pair[1] != -100)
    return [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]


def shown(example, tokenizer):
    """An example as text, with its trained tokens in brackets."""
    return "".join(f"[{text}]" if trained else text for trained, text in runs_of(example, tokenizer))


def encoded(turns, tokenizer, train_on="assistant", max_length=10**9, **options):
    """An entry with its examples, or a bad row."""
    entry = Entry(Origin("row", 1), Conversation(tuple(turns)))
    return next(iter(list(Encoder(tokenizer).encode_all([entry], train_on, max_length, **options))))


def marked_turns(*turns, template=tiny.CHATML, name=None, **options):
    """Each example as `shown` gives it, or why the row is refused."""
    tokenizer = tiny.tokenizer(template)
    set_template(tokenizer, name, None)
    entry = encoded(turns, tokenizer, **options)
    return entry.reason if isinstance(entry, BadRow) else [shown(example, tokenizer) for example in entry.examples]


def marked(row, template=tiny.CHATML, adds_bos=False, name=None, arguments=None, **settings):
    """A row's only example, as `shown` gives it."""
    if arguments is None and not isinstance(template, dict):
        encoder = _shared_encoder(template, adds_bos, name)
    else:
        tokenizer = tiny.tokenizer(template, adds_bos)
        encoder = Encoder(tokenizer, set_template(tokenizer, name, arguments))
    (example,) = _dataset([row], encoder, **settings).examples
    return shown(example, encoder.tokenizer)


def after_training(tokenizer, answers, train_on="assistant"):
    """An encoder whose generation prompt has been matched to chats with these answers."""
    encoder, entries = Encoder(tokenizer), [encoded([Turn("user", "a"), x], tokenizer, train_on) for x in answers]
    encoder.match_generation_prompt(lambda remark: sum(remark in entry.remarks for entry in entries) / len(entries))
    return encoder
