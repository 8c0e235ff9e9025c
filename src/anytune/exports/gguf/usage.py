"""The commands and files with which llama.cpp and Ollama run an export as it was trained.

Ollama's Modelfile needs the chat template in Go's template language. That is derived from the text which the Jinja
template writes around the turns of a few small chats.
"""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from anytune.data.chat.choice import writes_alpaca
from anytune.data.chat.marks import STEM
from anytune.exports.gguf.projector import PROJECTOR_FILE, Projector, handling_of, projector_quant
from anytune.exports.gguf.tokenizer import (
    AWKWARD_TEXT,
    PRE_TOKENIZER,
    Prompts,
    Stops,
    Tokenization,
    chat_of,
    stops_of,
    tokenization_notes,
    tokenization_of,
)
from anytune.exports.image_probe import QUESTION
from anytune.exports.options import ExportRequest
from anytune.exports.serving import IMAGE_FILE
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Command
from anytune.models.gguf_families import exact_context, gguf_family, long_rope_start, rope_of
from anytune.models.loading.stored import Blockwise
from anytune.notices import notify

MODEL_FILE, ADAPTER_FILE = "model.gguf", "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
# The KV cache for a model's whole context can take more memory than the model.
_USUAL_CONTEXT = 4096
# llama.cpp rounds a context up to a multiple of this.
_CONTEXT_STEP = 256
# Ollama 0.24 runs these with an engine of its own, which applies no adapters. Its window for Gemma 3 is one token wider
# than training's.
_OLLAMA_ENGINE_ARCHITECTURES = (
    "gemma3",
    "gemma4",
    "lfm2",
    "lfm2moe",
    "mistral3",
    "qwen3",
    "qwen3moe",
    "qwen3vl",
    "qwen3vlmoe",
    "qwen35",
    "qwen35moe",
)

MODELFILE = "Modelfile"
_PLAIN_TEXT = "{{ .Prompt }}"

_PLACEHOLDERS = tuple(f"{STEM}{letter}" for letter in "STUV")
_GO_ESCAPES = {"\n": r"\n", "\t": r"\t", "\\": r"\\", '"': r"\x22"}


@dataclass(frozen=True)
class GgufBase:
    """The GGUF that an adapter is applied to."""

    path: Path
    tokenization: Tokenization
    # The metadata, and the chat template, in which the file differs from what the adapter was trained with.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    # Whether the file has the base's unquantised weights, where training had quantised ones.
    is_unquantised: bool = False


@dataclass(frozen=True)
class Modelfile:
    """Ollama's Modelfile, with notes on what it cannot express."""

    text: str
    has_template: bool
    notes: tuple[str, ...]
    # `template`, `system` and `params`, from which the Hub gives Ollama the same settings.
    hub_files: dict[str, str]


@dataclass(frozen=True)
class TurnMarkup:
    """The text that a chat template writes around the turns of a prompt."""

    before_system: str
    after_system: str
    # Everything before the first question, for a chat with no system prompt.
    usual_opening: str
    before_answer: str
    before_question: str
    ending: str

    def prompt(self, system: str | None, texts: Sequence[str]) -> str:
        """The prompt that Ollama writes with `go_source`."""
        opening = self.before_system + system + self.after_system if system else self.usual_opening
        separators = (self.before_answer if index % 2 else self.before_question for index in range(1, len(texts)))
        later = "".join(x + text for x, text in zip(separators, texts[1:], strict=True))
        return opening + texts[0] + later + self.ending

    def go_source(self) -> str:
        """The Go template. Every text is a string literal, so none is read as part of the template or the Modelfile."""
        go = TurnMarkup(**{name: go_literal(text) for name, text in vars(self).items()})
        lines = (
            f"{{{{- if .System }}}}{{{{ {go.before_system} }}}}{{{{ .System }}}}{{{{ {go.after_system} }}}}",
            f"{{{{- else }}}}{{{{ {go.usual_opening} }}}}",
            "{{- end }}",
            '{{- $last := "none" }}',
            "{{- range .Messages }}",
            '{{- if eq .Role "assistant" }}',
            f"{{{{- {go.before_answer} }}}}{{{{ .Content }}}}{{{{ $last = .Role }}}}",
            '{{- else if ne .Role "system" }}',
            f'{{{{- if eq $last "assistant" }}}}{{{{ {go.before_question} }}}}',
            r'{{- else if ne $last "none" }}{{ "\n\n" }}',
            "{{- end }}{{ .Content }}{{ $last = .Role }}",
            "{{- end }}",
            "{{- end }}",
            f'{{{{- if ne $last "assistant" }}}}{{{{ {go.ending} }}}}{{{{ end }}}}',
        )
        return "\n".join(lines)

    def with_start(self, without: str, prefix: str) -> "TurnMarkup":
        before_system, opening = (prefix + x.removeprefix(without) for x in (self.before_system, self.usual_opening))
        return replace(self, before_system=before_system, usual_opening=opening)


def file_name(usual: str, quant: str, request: ExportRequest) -> str:
    """On the Hub, Ollama and llama.cpp choose a GGUF by the type in its name."""
    return usual if request.repo is None else usual.replace(".gguf", f"-{quant.upper()}.gguf")


def _projector_name(quant: str, request: ExportRequest) -> str:
    return file_name(PROJECTOR_FILE, projector_quant(quant), request)


class Usage:
    """How llama.cpp and Ollama must run the subject: its prompts, tokenization, stops and context length."""

    def __init__(self, subject: ExportSubject) -> None:
        self.prompts = Prompts(subject.encoder, subject.recipe.system, handling_of(subject))
        self.tokenization = tokenization_of(self.prompts)
        self._subject, source = subject, subject.source
        self.stops, self.family = stops_of(subject.encoder, subject), gguf_family(source)
        longest, why_shorter = exact_context(source.text_config, self.family)
        # Twice the longest row leaves room for a longer answer.
        self.context = min(longest, max(subject.recipe.max_length or 2 * subject.longest_row, _USUAL_CONTEXT))
        self._notes = [*tokenization_notes(self.tokenization, self.prompts), *self.stops.notes()]
        self._overrides: dict[str, Any] = {}
        if start := long_rope_start(source.text_config):
            self._choose_rope_factors(start, longest, subject.longest_row)
        if why_shorter:
            self._notes.append(f"the GGUF's context is {longest:,} tokens: {why_shorter}.")
        if self.family.architecture.startswith("qwen3") and rope_of(source.text_config).get("rope_type") == "yarn":
            self._notes.append("Ollama 0.24 computes this family's YaRN differently. llama.cpp runs it as trained.")
        if self.family.architecture == "gemma4":
            self._notes.append("Ollama 0.24 writes Gemma 4's chats in Google's format, whatever the Modelfile says.")
        if images := self.prompts.images:
            self._notes += [
                *images.limits,
                "Ollama prepares and places images in its own way. For images, use llama.cpp.",
            ]

    def write_projector(self, request: ExportRequest, quant: str) -> dict[str, Blockwise]:
        """Writes the mmproj file if the export reads images. Returns the file's weights, by transformers' names."""
        if self.prompts.images is None:
            return {}
        path = request.staging / _projector_name(quant, request)
        return Projector(self._subject, self.prompts.images, path, quant).write()

    def _choose_rope_factors(self, start: int, longest: int, longest_row: int) -> None:
        """transformers takes the long factors for a text past `start`, and llama.cpp for any in a longer context."""
        if longest_row > start:
            self.context = min(longest, max(self.context, longest_row))
            chosen, other = "long", f"For shorter texts as trained, give it a context of {start:,}"
        else:
            self.context = start
            chosen, other = "short", f"For longer texts, give it a context of up to {longest:,}"
            if start % _CONTEXT_STEP:
                rounded = start - start % _CONTEXT_STEP + _CONTEXT_STEP
                self._overrides[f"{self.family.architecture}.rope.scaling.original_context_length"] = rounded
        self._notes.append(
            f"llama.cpp takes the long RoPE factors for every text if its context is over {start:,} tokens, and "
            f"transformers only for texts that long. The commands choose the {chosen} ones. {other}."
        )

    def write(
        self, request: ExportRequest, quant: str, base: GgufBase | None = None
    ) -> tuple[list[Command], list[str]]:
        """Writes the Modelfile and any template, and returns the commands that run the export, and their limits."""
        name = file_name(MODEL_FILE if base is None else ADAPTER_FILE, quant, request)
        projector = _projector_name(quant, request) if self.prompts.images else None
        modelfile = self._write_modelfile(request, name, projector, base)
        commands, limits = self._for_llama_cpp(request, name, projector, base), [*self._notes, *modelfile.notes]
        if obstacle := base and self._why_not_ollama(base):
            limits.append(f"{obstacle}. For Ollama, use --to gguf.")
        elif modelfile.has_template:
            model = re.sub(r"[^a-z0-9]+", "-", request.out.name.lower())[:60].strip("-") or "model"
            commands.append(("Add it to Ollama", ["ollama", "create", model, "-f", str(request.out / MODELFILE)]))
            if request.repo is not None and base is None:
                commands.append(("Run it from the Hub", ["ollama", "run", f"hf.co/{request.repo}:{quant.upper()}"]))
        return commands, limits

    def _for_llama_cpp(
        self, request: ExportRequest, name: str, projector: str | None, base: GgufBase | None
    ) -> list[Command]:
        flags = ["-m", str(base.path if base else request.out / name), "-c", str(self.context)]
        flags += [word for stop in self.stops.texts for word in ("-r", stop)]
        flags += ["--lora", _list_item(request.out / name)] if base else []
        flags += _overrides({**self._overrides, **(base.overrides if base else {})})
        if base is not None and base.template is not None:
            _write_text(request.staging / TEMPLATE_FILE, base.template)
            flags += ["--jinja", "--chat-template-file", str(request.out / TEMPLATE_FILE)]
        about_image = []
        if projector and self.prompts.images:
            flags += ["--mmproj", str(request.out / projector), *self.prompts.images.flags]
            about_image.append(("Ask it about an image", ["llama-cli", *flags, "--image", IMAGE_FILE, "-p", QUESTION]))
        chat = "Chat with it in llama.cpp", ["llama-cli", *flags]
        text = "Continue a text in llama.cpp", ["llama-completion", *flags, "-n", "64", "-p", "Once upon a time"]
        serve = "Serve it with llama.cpp", ["llama-server", *flags]
        return [chat if self.prompts.has_template else text, *about_image, serve]

    def _write_modelfile(
        self, request: ExportRequest, name: str, projector: str | None, base: GgufBase | None
    ) -> Modelfile:
        files = {"FROM": f"./{name}"}
        if base is not None:
            files = {"FROM": name_in_modelfile(request, base.path), "ADAPTER": f"./{name}"}
        given = base.tokenization if base else self.tokenization
        modelfile = make_modelfile(
            files, self.prompts, self.tokenization, given, self.stops, self.prompts.system, self.context, projector
        )
        # Ollama takes no adapter from the Hub.
        for_hub = modelfile.hub_files if request.repo is not None and base is None else {}
        for file, text in {MODELFILE: modelfile.text, **for_hub}.items():
            _write_text(request.staging / file, text)
        if request.repo is not None and request.base_file is not None:
            notify(f"the Modelfile is uploaded, so it looks for '{request.base_file.name}' in its own folder.")
        return modelfile

    def _why_not_ollama(self, base: GgufBase) -> str:
        if self.family.architecture in _OLLAMA_ENGINE_ARCHITECTURES:
            return f"Ollama 0.24 applies no adapter to {self.family.architecture}"
        if PRE_TOKENIZER in base.overrides:
            return f"'{base.path.name}' splits words differently from training, which a Modelfile cannot change"
        return ""


def name_in_modelfile(request: ExportRequest, file: Path) -> str:
    """The file's path for a Modelfile. It is never a bare name, which Ollama would take for a model to download."""
    if request.repo is not None and not file.is_relative_to(request.out):
        return f"./{file.name}"
    try:
        relative = Path(os.path.relpath(file.resolve(), request.out.resolve())).as_posix()
    except ValueError:  # On Windows, they may lie on two drives.
        return file.resolve().as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def _overrides(values: Mapping[str, Any]) -> list[str]:
    items = [f"{key}={type(value).__name__}:{str(value).lower()}" for key, value in values.items()]
    return ["--override-kv", ",".join(items)] if items else []


def _list_item(path: Path) -> str:
    """The path as an item of `--lora`, which llama.cpp reads as a row of CSV."""
    return '"' + str(path).replace('"', '""') + '"' if "," in str(path) else str(path)


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="")


def can_quote(text: str) -> bool:
    """Whether a Modelfile can hold the text. It has no escapes: three quotes end a value, and unprintables drop."""
    # An old version of Unicode, so that Ollama's knows every character that passes.
    kinds = {unicodedata.ucd_3_2_0.category(x)[0] for x in text if x not in " \t\n"}
    return bool(text) and '"""' not in text and '"' not in (text[0], text[-1]) and kinds <= set("LMNPS")


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def make_modelfile(
    files: dict[str, str],
    prompts: Prompts,
    needed: Tokenization,
    given: Tokenization,
    stops: Stops,
    system: str | None,
    context: int,
    projector: str | None = None,
) -> Modelfile:
    """`files` has the paths for FROM and ADAPTER. `needed` is training's tokenization, and `given` is the GGUF's."""
    lines = [f"{keyword} {_quoted(path) if set(path) & set(' #') else path}" for keyword, path in files.items()]
    lines += [f"FROM ./{projector}"] if projector else []
    markup, obstacle = _fitting_markup(prompts, needed, given, system) if prompts.has_template else (None, "")
    notes = list(_ollama_differences(prompts)) if markup else []
    hub_files = {}
    if obstacle:
        lines.append(f"# There is no TEMPLATE, since {obstacle}. Ollama would guess one: write your own here.")
        notes.append(
            f"the Modelfile has no TEMPLATE, since {obstacle}. Write one before using Ollama, or use llama.cpp."
        )
    else:
        hub_files["template"] = markup.go_source() if markup else _PLAIN_TEXT
        lines.append(f'TEMPLATE """{hub_files["template"]}"""')

    def is_as_trained(text: str) -> bool:
        return markup is None or markup.prompt(text, ["?"]) == markup.prompt(None, ["?"])

    # A template may trim the system prompt, and Ollama's cannot.
    if system and (fitting := next(filter(is_as_trained, (system, system.strip())), None)):
        hub_files["system"] = fitting
    if system is not None and is_as_trained(system) and can_quote(system):
        lines.append(f'SYSTEM """{system}"""')
    elif system is not None:
        instead = "The TEMPLATE writes it for chats that bring none" if markup else "Send it with each chat"
        notes.append(
            "a Modelfile's SYSTEM cannot hold this system prompt as it was trained, since Ollama has no escapes and "
            f"does not trim it. {instead}."
        )

    for stop in (endings := [*stops.tokens.values(), *stops.texts]):
        if can_quote(stop):
            lines.append(f"PARAMETER stop {_quoted(stop)}")
        else:
            notes.append(f"a Modelfile cannot hold the stop {stop!r}. Send it with each request to Ollama.")
    # Ollama's own penalty on repeated tokens would change even a greedy answer.
    numbers = {"num_ctx": context, "repeat_penalty": 1}
    lines += [f"PARAMETER {name} {value}" for name, value in numbers.items()]
    hub_files["params"] = json.dumps({"stop": endings, **numbers}, indent=2) + "\n"
    return Modelfile("\n".join(lines) + "\n", not obstacle, tuple(notes), hub_files)


def _fitting_markup(
    prompts: Prompts, needed: Tokenization, given: Tokenization, system: str | None
) -> tuple[TurnMarkup | None, str]:
    if given.adds_spaces != needed.adds_spaces or (given.adds_bos and not needed.adds_bos):
        return None, "the base starts a prompt with other tokens than training did, which a Modelfile cannot change"
    if (markup := turn_markup_of(prompts, system)) is None:
        return None, "the chat template does not write the same text around each turn"
    bos = prompts.tokenizer.bos_token if given.adds_bos else None
    return markup.with_start(bos or "", needed.prefix), ""


def _ollama_differences(prompts: Prompts) -> Iterator[str]:
    if prompts.text(chat_of(None, " Hello\n")) == prompts.text(chat_of(None, "Hello")):
        yield "the chat template trims the white space around a turn's text, and Ollama's cannot."
    if "strftime_now" in prompts.sources["default"]:
        yield "the chat template writes the date, and the Modelfile's always writes today's."
    if writes_alpaca(prompts.tokenizer) and prompts.system is None:
        yield "the Modelfile always writes Alpaca's preamble for a task without an input."


def go_literal(text: str) -> str:
    """The text as a Go string in ASCII, since Ollama drops the characters of a Modelfile that it finds unprintable."""

    def escaped(match: re.Match[str]) -> str:
        code = ord(match[0])
        return _GO_ESCAPES.get(match[0]) or (f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escaped, text) + '"'


def turn_markup_of(prompts: Prompts, system: str | None) -> TurnMarkup | None:
    """The template's markup, or None if no fixed markup gives its prompts. `system` is for chats that have none."""
    with_system = _between_placeholders(prompts.text(chat_of(*_PLACEHOLDERS)), _PLACEHOLDERS)
    usual = _between_placeholders(prompts.text(chat_of(system, _PLACEHOLDERS[1])), _PLACEHOLDERS[1:2])
    if with_system is None or usual is None:
        return None
    before_system, after_system, before_answer, before_question, ending = with_system
    markup = TurnMarkup(before_system, after_system, usual[0], before_answer, before_question, ending)
    texts = (AWKWARD_TEXT, "Hi.", "Why?", "It is so.", "Go on.")
    for given in (None, "Be brief."):
        for length in (1, 3, 5):
            if markup.prompt(given, texts[:length]) != prompts.text(chat_of(given or system, *texts[:length])):
                return None
    return markup


def _between_placeholders(text: str | None, expected: tuple[str, ...]) -> list[str] | None:
    pieces = re.split(f"({'|'.join(_PLACEHOLDERS)})", text or "")
    return pieces[::2] if tuple(pieces[1::2]) == expected else None
