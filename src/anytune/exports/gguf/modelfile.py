"""Ollama's Modelfile, and the files from which the Hub gives Ollama the same settings."""

import json
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from anytune.data.chat.choice import writes_alpaca
from anytune.exports.gguf.ollama_template import Frame, frame_of
from anytune.exports.gguf.prompts import Prompts, chat_of
from anytune.exports.gguf.reading import Reading
from anytune.exports.gguf.stops import Stops

MODELFILE = "Modelfile"
_PLAIN_TEXT = "{{ .Prompt }}"


@dataclass(frozen=True)
class Modelfile:
    text: str
    has_template: bool
    remarks: tuple[str, ...]
    # The text of each by its name: `template`, `system` and `params`.
    hub_files: dict[str, str]


def can_quote(text: str) -> bool:
    """Ollama has no escapes. It ends a value at three quotes, and drops characters that it cannot print."""
    # An old Unicode, so that whatever it knows, Ollama's knows too.
    kinds = {unicodedata.ucd_3_2_0.category(x)[0] for x in text if x not in " \t\n"}
    return bool(text) and '"""' not in text and '"' not in (text[0], text[-1]) and kinds <= set("LMNPS")


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def make_modelfile(
    files: dict[str, str],
    prompts: Prompts,
    readings: tuple[Reading, Reading],
    stops: Stops,
    system: str | None,
    context: int,
) -> Modelfile:
    """`files` are by their keywords. `readings` are the one that the prompts need, and the one that the model has."""
    lines = [f"{keyword} {_quoted(path) if set(path) & set(' #') else path}" for keyword, path in files.items()]
    frame, obstacle = _fitting_frame(prompts, *readings, system) if prompts.has_template else (None, "")
    remarks = list(_differences(prompts)) if frame else []
    hub_files = {}
    if obstacle:
        lines.append(f"# There is no TEMPLATE, since {obstacle}. Ollama would guess one: write your own here.")
        remarks.append(
            f"the Modelfile has no TEMPLATE, since {obstacle}. Write one before using Ollama, or use llama.cpp."
        )
    else:
        hub_files["template"] = frame.go_source() if frame else _PLAIN_TEXT
        lines.append(f'TEMPLATE """{hub_files["template"]}"""')

    def is_as_trained(text: str) -> bool:
        return frame is None or frame.prompt(text, ["?"]) == frame.prompt(None, ["?"])

    # A template may trim the system prompt, and Ollama's cannot.
    if system and (fitting := next(filter(is_as_trained, (system, system.strip())), None)):
        hub_files["system"] = fitting
    if system is not None and is_as_trained(system) and can_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    elif system is not None:
        instead = "The TEMPLATE writes it for chats that bring none" if frame else "Send it with each chat"
        remarks.append(f"a Modelfile's SYSTEM cannot hold this system prompt as it was trained. {instead}.")

    for stop in (endings := [*stops.tokens.values(), *stops.texts]):
        if can_quote(stop):
            lines.append(f"PARAMETER stop {_quoted(stop)}")
        else:
            remarks.append(f"a Modelfile cannot hold the stop {stop!r}. Send it with each request to Ollama.")
    # Ollama's own penalty on repeated tokens would change even a greedy answer.
    numbers = {"num_ctx": context, "repeat_penalty": 1}
    lines += [f"PARAMETER {name} {value}" for name, value in numbers.items()]
    hub_files["params"] = json.dumps({"stop": endings, **numbers}, indent=2) + "\n"
    return Modelfile("\n".join(lines) + "\n", not obstacle, tuple(remarks), hub_files)


def _fitting_frame(prompts: Prompts, needed: Reading, given: Reading, system: str | None) -> tuple[Frame | None, str]:
    if given.adds_spaces != needed.adds_spaces or (given.adds_bos and not needed.adds_bos):
        return None, "the base starts a prompt otherwise than training did, which a Modelfile cannot change"
    if (frame := frame_of(prompts, system)) is None:
        return None, "the chat template does not write the same text around each turn"
    return frame.starting(prompts.tokenizer.bos_token if given.adds_bos else "", needed.lead), ""


def _differences(prompts: Prompts) -> Iterator[str]:
    if prompts.text(chat_of(None, " Hello\n")) == prompts.text(chat_of(None, "Hello")):
        yield "the chat template trims the white space around a turn's text, and Ollama's cannot."
    if "strftime_now" in prompts.sources["default"]:
        yield "the chat template writes the date, and the Modelfile's always writes today's."
    if writes_alpaca(prompts.tokenizer) and prompts.system is None:
        yield "the Modelfile always writes Alpaca's preamble for a task without an input."
