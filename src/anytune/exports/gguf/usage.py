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
from anytune.models.gguf_families import FAMILIES, exact_context
from anytune.notices import notify

MODEL_FILE, ADAPTER_FILE = "model.gguf", "adapter.gguf"
SYSTEM_FILE, TEMPLATE_FILE = "system.txt", "chat_template.jinja"
# The cache for a model's whole context can outweigh the model.
_USUAL_CONTEXT = 4096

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
        self.vocabulary = subject.lora.tokens.vocabulary_on(source.skeleton())
        self.stops = stops_of(subject.encoder, source, self.vocabulary)
        longest, why_shorter = exact_context(source.text_config, FAMILIES[source.config.model_type])
        self.context = min(longest, max(subject.recipe.max_length or 0, _USUAL_CONTEXT))
        self._remarks = [*remarks_on(self.reading, self.prompts), *self.stops.remarks()]
        if why_shorter:
            self._remarks.append(f"the GGUF's context is {longest:,} tokens: {why_shorter}.")

    def write(self, request: Request, base: Base | None = None) -> list[Command]:
        files = {"FROM": f"./{MODEL_FILE}"}
        flags = ["-m", str(request.out / MODEL_FILE)]
        if base is not None:
            files = {"FROM": path_from(request.out, base.path), "ADAPTER": f"./{ADAPTER_FILE}"}
            flags = ["-m", str(base.path), "--lora", _list_item(request.out / ADAPTER_FILE), *_overrides(base)]
            if base.template is not None:
                _write_text(request.staging / TEMPLATE_FILE, base.template)
                flags += ["--jinja", "--chat-template-file", str(request.out / TEMPLATE_FILE)]
        flags += ["-c", str(self.context), *(x for stop in self.stops.texts for x in ("-r", stop))]

        readings = self.reading, base.reading if base else self.reading
        modelfile = make_modelfile(files, self.prompts, readings, self.stops, self.system, self.context)
        _write_text(request.staging / MODELFILE, modelfile.text)
        for remark in (*self._remarks, *modelfile.remarks):
            notify(remark)

        system, serving = [], "Serve it with llama.cpp"
        if self.system is not None:
            # llama.cpp drops the file's last line break.
            _write_text(request.staging / SYSTEM_FILE, self.system + "\n")
            system = ["--no-escape", "-sysf", str(request.out / SYSTEM_FILE)]
            serving += f", to clients that send the system prompt in {SYSTEM_FILE}"
        commands: list[Command] = [
            ("Chat with it in llama.cpp", ["llama-cli", *flags, *system])
            if self.prompts.has_template
            else ("Continue a text in llama.cpp", ["llama-completion", *flags, "-n", "64", "-p", "Once upon a time"]),
            (serving, ["llama-server", *flags]),
        ]
        if modelfile.has_template:
            name = re.sub(r"[^a-z0-9]+", "-", request.out.resolve().name.lower())[:60].strip("-") or "model"
            commands.append(("Add it to Ollama", ["ollama", "create", name, "-f", str(request.out / MODELFILE)]))
        return commands


def path_from(folder: Path, file: Path) -> str:
    """As a Modelfile in `folder` names it. Ollama takes a bare name for a model to download."""
    try:
        relative = Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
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
