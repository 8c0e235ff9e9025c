"""The export's model card, README.md. It may be published, so it names no path of this machine and no data."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from anytune.data.chat.named import with_preamble
from anytune.errors import InputError
from anytune.exports.options import ExportRequest
from anytune.exports.serving import loading_code
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, ExportResult
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.targets import last_names
from anytune.models.loading.companion_files import CARD_FILE
from anytune.models.loading.source import ModelSource
from anytune.notices import notify, printable
from anytune.recipe import yaml_text
from anytune.runs.opening import record_of
from anytune.runs.peft_format import usual_rank_and_alpha
from anytune.runs.record import MODEL_FILES, read_record, result_files_of
from anytune.runs.saved_recipe import read_run_recipe
from anytune.version import __version__

# For each format: the library that loads it, its relation to the base, and its description.
_FORMATS = {
    "merged": ("transformers", "finetune", "{} with a LoRA adapter merged in"),
    "peft": ("peft", "adapter", "A LoRA adapter for {}"),
    "gguf": ("gguf", "finetune", "A GGUF of {} with a LoRA adapter merged in"),
    "gguf-adapter": ("gguf", "adapter", "A LoRA adapter for a GGUF of {}"),
}
_SETTINGS = (
    *(
        "objective",
        "beta",
        "batch_size",
        "epochs",
        "min_steps",
        "max_steps",
        "lr",
        "schedule",
        "weight_decay",
        "max_length",
    ),
    *("train_on", "seed"),
)
_SUMMARY = {
    "status": "status",
    "steps": "steps",
    "tokens": "tokens",
    "loss": "last loss",
    "first_eval_loss": "held-out loss before",
    "eval_loss": "held-out loss after",
    "reward": "last reward",
    "first_eval_reward": "held-out reward before",
    "eval_reward": "held-out reward after",
}

_LICENCE_KEYS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Origin:
    """The model that an export derives from, and that model's licence."""

    # A Hub id, or a path if there is no commit.
    name: str
    commit: str | None
    # The keys of the model's own card that give its licence.
    licence: dict[str, Any]


def origin_of(subject: ExportSubject) -> Origin:
    """A full fine-tune is loaded from its own folder, which has no card, so its origin is the base that it trained."""
    lineage = list(_lineage(subject.source))
    base = lineage[1] if subject.trained.is_full_run and len(lineage) > 1 else lineage[0]
    return Origin(base.name, base.commit, _licence(lineage[-1]))


def _lineage(source: ModelSource) -> Iterator[ModelSource]:
    """The model, and then for as long as it is a full fine-tune, the base that it was trained from."""
    seen = set()
    while source.name not in seen:
        yield source
        seen.add(source.name)
        record = {} if source.commit else record_of(Path(source.name))
        if result_files_of(record) != MODEL_FILES or "base" not in record:
            return
        source = replace(source, name=record["base"]["model"], commit=record["base"]["revision"])


def _licence(source: ModelSource) -> dict[str, Any]:
    if source.commit is None and not Path(source.name).exists():
        notify(f"the base '{source.name}' is gone, so the card says that its licence holds, and cannot name it.")
    try:
        if (file := source.file(CARD_FILE)) is None:
            return {}
        header = REGEX_YAML_BLOCK.search(file.read_text("utf-8-sig"))
        metadata = dict((header and yaml_text.load(header[2])) or {})
    except (InputError, ValueError, TypeError, yaml.YAMLError):
        notify("the base's model card cannot be read, so this one says that its licence holds, and cannot name it.")
        return {}
    return {key: metadata[key] for key in _LICENCE_KEYS if _is_text_or_texts(metadata.get(key))}


def _is_text_or_texts(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all(isinstance(x, str) for x in value))


def describe_agreement(agreement: Agreement) -> str:
    without = f" ({agreement.base_divergence:.2g} without the adapter)" if agreement.base_divergence else ""
    return (
        f"KL divergence {agreement.divergence:.2g}{without}{' on a text and an image' * agreement.has_image}, "
        f"the same likeliest token at {agreement.same_token:.0%} of positions"
    )


def write_card(subject: ExportSubject, request: ExportRequest, written: ExportResult, origin: Origin) -> None:
    library, relation, what = _FORMATS[request.to]
    storage, tags = subject.trained.storage, ["anytune"]
    if subject.trained.is_full_run:
        what = "A full fine-tune of {}"
    elif subject.lora.modules:
        tags.append("lora")
    else:
        relation, what = "quantized", "A GGUF of {}"
    if storage.is_quantized:
        tags.append("qlora")
    task = "image-text-to-text" if subject.image_probe else "text-generation"
    metadata = {"library_name": library, "pipeline_tag": task, "tags": tags, **origin.licence}
    base = _inline_code(Path(origin.name).name)
    if origin.commit is not None:
        # The Hub refuses a card whose base is not one of its models.
        metadata |= {"base_model": origin.name, "base_model_relation": relation}
        base = f"[{_escaped(origin.name)}](https://huggingface.co/{origin.name}/tree/{origin.commit})"

    summary = f"{what.format(base)}, exported by anytune {__version__}."
    if written.quant:
        summary += f" Its weights are in {written.quant}."
    if subject.trained.base_is_other:
        summary += " The adapter was trained on another base, and the figures under Training are from that one."
    if subject.is_quantized and relation == "adapter":
        summary += f" It was trained against the base's weights in {subject.quantization.upper()}."
    elif subject.is_quantized:
        summary += f" The base's weights are its {subject.quantization.upper()} ones, decoded."
    if not origin.licence:
        summary += " The base's licence holds, and is not known here."

    parts = [f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---", f"# {_escaped(request.repo or request.out.name)}"]
    parts += [summary, *_usage_section(subject, request, written)]
    if written.limits:
        parts += ["## Limits", "\n".join(f"- {_escaped(limit)}" for limit in written.limits)]
    parts += [*_training_section(subject), "## Verification"]
    parts.append(
        "The files were read back and compared with the model that they were made from, weight by weight and on a "
        f"short chat: {describe_agreement(written.agreement)}."
    )
    if written.unverified:
        parts[-1] += f" But {_escaped(written.unverified)}."
    if (drift := subject.reference.drift) is not None:
        saw = f"Training saw {storage.quantize.upper()} weights"
        parts.append(f"{saw}, and this is the adapter on the base's own: KL divergence {drift:.2g}.")
    (request.staging / CARD_FILE).write_bytes((printable("\n\n".join(parts)) + "\n").encode("utf-8"))


def _usage_section(subject: ExportSubject, request: ExportRequest, written: ExportResult) -> list[str]:
    parts = ["## Use", "From this folder:"]
    for purpose, command in written.commands:
        line = shlex.join(_without_paths(command, subject, request))
        parts.append(_fenced(f"# {purpose}\n{line}", "sh"))
    if request.to in ("merged", "peft"):
        parts.append(_fenced(loading_code(subject, request), "python"))
    if subject.recipe.system is not None:
        given = "Its chat template gives chats that have no system prompt this one:"
        parts.append(given if subject.encoder.has_own_template else "It goes with this system prompt:")
        parts.append(_fenced(subject.recipe.system, "text"))
    if subject.trained.asks_with_preamble:
        parts += [
            "It was trained on questions in Alpaca's wording, which its chat template does not add. Send this as the "
            "user's message:",
            _fenced(with_preamble("{instruction}"), "text"),
            "Or, for a task with an input:",
            _fenced(with_preamble("{instruction}", "{input}"), "text"),
        ]
    return parts


def _without_paths(command: Sequence[str], subject: ExportSubject, request: ExportRequest) -> list[str]:
    """The command with paths relative to the export's folder. A path outside it keeps only its last part."""
    outside = [request.base_file, None if subject.source.commit else Path(subject.source.name)]
    names = {
        str(request.out) + os.sep: "./",
        str(request.out): ".",
        **{str(x): f"path/to/{x.name}" for x in outside if x},
    }
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    words = [re.subn(pattern, lambda match: names[match[0]], word) for word in command]
    return [word.replace(os.sep, "/") if is_path else word for word, is_path in words]


def _training_section(subject: ExportSubject) -> list[str]:
    lora = subject.lora
    if not (lora.modules or subject.trained.is_full_run):
        return []
    rows: dict[str, Any] = _adapter_rows(lora) if lora.modules else {"method": "full"}
    if record := read_record(subject.home):
        recipe, summary = read_run_recipe(subject.home), record.get("summary") or {"status": "unfinished"}
        if subject.home != subject.folder:
            # The run's figures are not this checkpoint's.
            summary = {"status": f"checkpoint {subject.folder.resolve().name}"}
        adapter_keys = ("quantize", "dropout") if lora.modules else ()
        rows |= {key: recipe.get(key) for key in (*adapter_keys, "rope_scaling", *_SETTINGS)}
        rows["rows"] = (record.get("data") or {}).get("rows")
        rows |= {label: summary.get(key) for key, label in _SUMMARY.items()}
    cells = {key: f"{x:.4g}" if isinstance(x, float) else _escaped(str(x)) for key, x in rows.items() if x is not None}
    return ["## Training", "\n".join(["| | |", "|---|---|", *(f"| {key} | {x} |" for key, x in cells.items())])]


def _adapter_rows(lora: Lora) -> dict[str, Any]:
    rank, alpha = usual_rank_and_alpha(lora)
    rows = {
        "method": "DoRA" if lora.is_dora else None,
        "rank": rank,
        "alpha": alpha,
        "rsLoRA": lora.rslora,
        "targets": ", ".join(last_names(lora.modules)),
        "modules_to_save": ", ".join(last_names(lora.full.modules)),
        "bias": lora.full.bias.removeprefix("none"),
        "tokens with trained rows": len(lora.tokens.ids),
    }
    return {key: value for key, value in rows.items() if value}


def _escaped(text: str) -> str:
    """The text on one line, with no meaning in Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&#!~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def _ticks(text: str, least: int) -> str:
    """More backticks than the text has in a row, to fence it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _inline_code(text: str) -> str:
    return f"{_ticks(text, 1)} {' '.join(text.split())} {_ticks(text, 1)}"


def _fenced(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
