"""The files and commands with which llama.cpp and Ollama run an export as it was trained."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.exports.gguf.modelfile import MODELFILE, make_modelfile
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.reading import Reading, reading_of, remarks_on
from anytune.exports.gguf.stops import stops_of
from anytune.exports.subject import Subject
from anytune.exports.written import Request
from anytune.models.gguf_families import exact_context, gguf_family, rope_of
from anytune.notices import notify
from anytune.runs.record import SYSTEM_FILE

MODEL_FILE, ADAPTER_FILE = "model.gguf", "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
# The cache for a model's whole context can outweigh the model.
_USUAL_CONTEXT = 4096
# Ollama runs these without llama.cpp.
_OLLAMAS_OWN = ("gemma3", "gemma4", "lfm2", "lfm2moe", "mistral3", "qwen3", "qwen3moe", "qwen35", "qwen35moe")

Command = tuple[str, Sequence[str]]


@dataclass(frozen=True)
class Base:
    """The GGUF that an adapter is applied to."""

    path: Path
    reading: Reading
    # The keys in which it differs from what the adapter was trained with.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None


class Usage:
    def __init__(self, subject: Subject) -> None:
        self.prompts, self.system = Prompts(subject.encoder), subject.recipe.system
        self.reading = reading_of(self.prompts)
        source = subject.source
        self.stops, self.family = stops_of(subject.encoder, subject), gguf_family(source)
        longest, why_shorter = exact_context(source.text_config, self.family)
        self.context = min(longest, max(subject.recipe.max_length or 0, _USUAL_CONTEXT))
        self._remarks = [*remarks_on(self.reading, self.prompts), *self.stops.remarks()]
        if why_shorter:
            self._remarks.append(f"the GGUF's context is {longest:,} tokens: {why_shorter}.")
        if self.family.architecture.startswith("qwen3") and rope_of(source.text_config).get("rope_type") == "yarn":
            self._remarks.append("Ollama 0.24 computes this family's YaRN differently. llama.cpp runs it as trained.")
        if self.family.architecture == "gemma4":
            self._remarks.append("Ollama 0.24 writes Gemma 4's chats in Google's format, whatever the Modelfile says.")

    def write(self, request: Request, base: Base | None = None) -> list[Command]:
        for remark in self._remarks:
            notify(remark)
        return [*self._for_llama_cpp(request, base), *self._for_ollama(request, base)]

    def _for_llama_cpp(self, request: Request, base: Base | None) -> list[Command]:
        flags = ["-m", str(base.path if base else request.out / MODEL_FILE), "-c", str(self.context)]
        flags += [word for stop in self.stops.texts for word in ("-r", stop)]
        if base is not None:
            flags += ["--lora", _list_item(request.out / ADAPTER_FILE), *_overrides(base)]
        if base is not None and base.template is not None:
            _write_text(request.staging / TEMPLATE_FILE, base.template)
            flags += ["--jinja", "--chat-template-file", str(request.out / TEMPLATE_FILE)]
        system, serving = [], "Serve it with llama.cpp"
        if self.system is not None:
            system = ["--no-escape", "-sysf", str(request.out / SYSTEM_FILE)]
            serving += f", to clients that send the system prompt in {SYSTEM_FILE}"
        chat = "Chat with it in llama.cpp", ["llama-cli", *flags, *system]
        text = "Continue a text in llama.cpp", ["llama-completion", *flags, "-n", "64", "-p", "Once upon a time"]
        return [chat if self.prompts.has_template else text, (serving, ["llama-server", *flags])]

    def _for_ollama(self, request: Request, base: Base | None) -> list[Command]:
        files = {"FROM": f"./{MODEL_FILE}"}
        if base is not None:
            files = {"FROM": name_in_modelfile(request, base.path), "ADAPTER": f"./{ADAPTER_FILE}"}
        readings = self.reading, base.reading if base else self.reading
        modelfile = make_modelfile(files, self.prompts, readings, self.stops, self.system, self.context)
        _write_text(request.staging / MODELFILE, modelfile.text)
        for remark in modelfile.remarks:
            notify(remark)
        if request.repo is not None and request.base_file is not None:
            notify(f"the Modelfile is uploaded, so it looks for '{request.base_file.name}' in its own folder.")
        if base is not None and self.family.architecture in _OLLAMAS_OWN:
            notify(f"Ollama 0.24 applies no adapter to {self.family.architecture}. For Ollama, use --to gguf.")
            return []
        name = re.sub(r"[^a-z0-9]+", "-", request.out.name.lower())[:60].strip("-") or "model"
        command = "Add it to Ollama", ["ollama", "create", name, "-f", str(request.out / MODELFILE)]
        return [command] if modelfile.has_template else []


def name_in_modelfile(request: Request, file: Path) -> str:
    """Never a bare name, which Ollama would take for a model to download."""
    if request.repo is not None and not file.is_relative_to(request.out):
        return f"./{file.name}"
    try:
        relative = Path(os.path.relpath(file.resolve(), request.out.resolve())).as_posix()
    except ValueError:  # On Windows, they may lie on two drives.
        return file.resolve().as_posix()
    return relative if relative.startswith("../") else f"./{relative}"


def _overrides(base: Base) -> list[str]:
    items = [f"{key}={type(value).__name__}:{str(value).lower()}" for key, value in base.overrides.items()]
    return ["--override-kv", ",".join(items)] if items else []


def _list_item(path: Path) -> str:
    """llama.cpp reads this flag as a row of CSV."""
    return '"' + str(path).replace('"', '""') + '"' if "," in str(path) else str(path)


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="")
