"""The files and commands with which llama.cpp and Ollama run an export as it was trained."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anytune.exports.gguf.modelfile import MODELFILE, Modelfile, make_modelfile
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.reading import Reading, reading_of, remarks_on
from anytune.exports.gguf.stops import stops_of
from anytune.exports.gguf.vocabulary import SPLITTER
from anytune.exports.subject import Subject
from anytune.exports.written import Command, Request
from anytune.models.gguf_families import exact_context, gguf_family, long_rope_start, rope_of
from anytune.notices import notify

MODEL_FILE, ADAPTER_FILE = "model.gguf", "adapter.gguf"
TEMPLATE_FILE = "chat_template.jinja"
# The cache for a model's whole context can outweigh the model.
_USUAL_CONTEXT = 4096
# llama.cpp rounds a context up to a multiple of this.
_CONTEXT_STEP = 256
# Ollama runs these without llama.cpp.
_OLLAMAS_OWN = ("gemma3", "gemma4", "lfm2", "lfm2moe", "mistral3", "qwen3", "qwen3moe", "qwen35", "qwen35moe")


@dataclass(frozen=True)
class Base:
    """The GGUF that an adapter is applied to."""

    path: Path
    reading: Reading
    # The keys in which it differs from what the adapter was trained with.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None
    # Whether it has the base's own weights, where training had quantised ones.
    is_unquantised: bool = False


def file_name(usual: str, quant: str, request: Request) -> str:
    """On the Hub, Ollama and llama.cpp choose a GGUF by the type in its name."""
    return usual if request.repo is None else usual.replace(".gguf", f"-{quant.upper()}.gguf")


class Usage:
    def __init__(self, subject: Subject) -> None:
        self.prompts = Prompts(subject.encoder, subject.recipe.system)
        self.reading = reading_of(self.prompts)
        source = subject.source
        self.stops, self.family = stops_of(subject.encoder, subject), gguf_family(source)
        longest, why_shorter = exact_context(source.text_config, self.family)
        # Twice the longest row leaves room for a longer answer.
        self.context = min(longest, max(subject.recipe.max_length or 2 * subject.longest_row, _USUAL_CONTEXT))
        self._remarks = [*remarks_on(self.reading, self.prompts), *self.stops.remarks()]
        self._overrides: dict[str, Any] = {}
        if start := long_rope_start(source.text_config):
            self._choose_rope_factors(start, longest, subject.longest_row)
        if why_shorter:
            self._remarks.append(f"the GGUF's context is {longest:,} tokens: {why_shorter}.")
        if self.family.architecture.startswith("qwen3") and rope_of(source.text_config).get("rope_type") == "yarn":
            self._remarks.append("Ollama 0.24 computes this family's YaRN differently. llama.cpp runs it as trained.")
        if self.family.architecture == "gemma4":
            self._remarks.append("Ollama 0.24 writes Gemma 4's chats in Google's format, whatever the Modelfile says.")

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
        self._remarks.append(
            f"llama.cpp takes the long RoPE factors for every text if its context is over {start:,} tokens, and "
            f"transformers only for texts that long. The commands choose the {chosen} ones. {other}."
        )

    def write(self, request: Request, quant: str, base: Base | None = None) -> tuple[list[Command], list[str]]:
        """Returns the commands, and their limits."""
        name = file_name(MODEL_FILE if base is None else ADAPTER_FILE, quant, request)
        modelfile = self._write_modelfile(request, name, base)
        commands, limits = self._for_llama_cpp(request, name, base), [*self._remarks, *modelfile.remarks]
        if obstacle := base and self._why_not_ollama(base):
            limits.append(f"{obstacle}. For Ollama, use --to gguf.")
        elif modelfile.has_template:
            model = re.sub(r"[^a-z0-9]+", "-", request.out.name.lower())[:60].strip("-") or "model"
            commands.append(("Add it to Ollama", ["ollama", "create", model, "-f", str(request.out / MODELFILE)]))
            if request.repo is not None and base is None:
                commands.append(("Run it from the Hub", ["ollama", "run", f"hf.co/{request.repo}:{quant.upper()}"]))
        return commands, limits

    def _for_llama_cpp(self, request: Request, name: str, base: Base | None) -> list[Command]:
        flags = ["-m", str(base.path if base else request.out / name), "-c", str(self.context)]
        flags += [word for stop in self.stops.texts for word in ("-r", stop)]
        flags += ["--lora", _list_item(request.out / name)] if base else []
        flags += _overrides({**self._overrides, **(base.overrides if base else {})})
        if base is not None and base.template is not None:
            _write_text(request.staging / TEMPLATE_FILE, base.template)
            flags += ["--jinja", "--chat-template-file", str(request.out / TEMPLATE_FILE)]
        chat = "Chat with it in llama.cpp", ["llama-cli", *flags]
        text = "Continue a text in llama.cpp", ["llama-completion", *flags, "-n", "64", "-p", "Once upon a time"]
        return [chat if self.prompts.has_template else text, ("Serve it with llama.cpp", ["llama-server", *flags])]

    def _write_modelfile(self, request: Request, name: str, base: Base | None) -> Modelfile:
        files = {"FROM": f"./{name}"}
        if base is not None:
            files = {"FROM": name_in_modelfile(request, base.path), "ADAPTER": f"./{name}"}
        readings = self.reading, base.reading if base else self.reading
        modelfile = make_modelfile(files, self.prompts, readings, self.stops, self.prompts.system, self.context)
        # Ollama takes no adapter from the Hub.
        for_hub = modelfile.hub_files if request.repo is not None and base is None else {}
        for file, text in {MODELFILE: modelfile.text, **for_hub}.items():
            _write_text(request.staging / file, text)
        if request.repo is not None and request.base_file is not None:
            notify(f"the Modelfile is uploaded, so it looks for '{request.base_file.name}' in its own folder.")
        return modelfile

    def _why_not_ollama(self, base: Base) -> str:
        if self.family.architecture in _OLLAMAS_OWN:
            return f"Ollama 0.24 applies no adapter to {self.family.architecture}"
        if SPLITTER in base.overrides:
            return f"'{base.path.name}' cuts words otherwise than training did, which a Modelfile cannot change"
        return ""


def name_in_modelfile(request: Request, file: Path) -> str:
    """Never a bare name, which Ollama would take for a model to download."""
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
    """llama.cpp reads this flag as a row of CSV."""
    return '"' + str(path).replace('"', '""') + '"' if "," in str(path) else str(path)


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="")
