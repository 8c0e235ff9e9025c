"""A whole export: check everything, write, verify, move into place, upload."""

import importlib
import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from anytune.errors import InputError
from anytune.exports import adapter as portable
from anytune.exports import hub, merged
from anytune.exports.card import origin_of, write_card
from anytune.exports.companions import copy_files, write_system_prompt
from anytune.exports.destination import Destination
from anytune.exports.options import ExportRequest, Options
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, ExportResult
from anytune.hardware.device import forked_random_state
from anytune.models.loading.companion_files import licence_files
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify, say
from anytune.runs.adapter_files import CONFIG_FILE
from anytune.runs.opening import is_detached_checkpoint
from anytune.version import __version__

# For the tokenizer and the other small files.
_SPARE_BYTES = 64 << 20
# Of the divergence that leaving the adapter out would bring.
_MOST_ROUNDING_SHARE = 0.05


@dataclass(frozen=True)
class Exported:
    path: Path
    written: ExportResult
    # Of the repository, if it was pushed.
    address: str | None


def export(options: Options, destination: Destination) -> Exported:
    repo = None if options.push is None else hub.check_repo(options.push, options.to, destination.overwrite)
    request = ExportRequest(destination.staging, destination.path, options.plain_quant, options.base_file, repo)
    with quiet_transformers():
        subject = _open(options)
        _refuse_unknown_prompts(subject)
        kind = _kind_for(subject, options.to)
        unverified = kind.check(subject, options.to, request)
        sources = {"what is exported": subject.folder, "the base": Path(subject.source.name)}
        for what, path in (sources | ({"--base": request.base_file} if request.base_file else {})).items():
            destination.check_spares(what, path)
        _tell_of_subject(subject, options)
        licences = licence_files(subject.companions, holds_base=options.to in ("merged", "gguf"))
        origin = origin_of(subject)
        destination.check_space(_size(options.to, subject, request) + _SPARE_BYTES)
        with destination.claimed(), subject.trained.explaining_failures(), forked_random_state(subject.trained.device):
            copy_files(licences, request.staging)
            write_system_prompt(subject, request.staging)
            say("running the model that the export must equal")
            _tell_of_drift(subject)
            say(f"writing {options.to}")
            written = replace(kind.write(subject, options.to, request), unverified=unverified)
            _tell_of_use(subject, written)
            if options.to == "merged":
                _tell_of_rounding(written.agreement)
            write_card(subject, options.to, request, written, origin)
            files = destination.commit(_details(subject, options.to, written))
    address = repo and hub.push(repo, options.to, destination.path, files, destination.overwrite)
    return Exported(destination.path, written, address)


def _details(subject: ExportSubject, to: str, written: ExportResult) -> dict[str, Any]:
    """For export.json."""
    figures = {key: x for key, x in asdict(written.agreement).items() if isinstance(x, float)}
    unusual = {"unverified": written.unverified, **subject.trained.public_keys}
    details = {"kind": to, "quant": written.quant, "anytune": __version__, "verification": figures}
    return details | {key: value for key, value in unusual.items() if value}


def _open(options: Options) -> ExportSubject:
    try:
        return ExportSubject(options.run, options.overrides, with_towers=options.to == "merged")
    except InputError as error:
        # Other commands name an adapter's base with --model.
        message = re.sub(r"(?<!\S)--model\b", "--base", str(error))
        message = re.sub(r"Pass it as --init-adapter.*", "--base takes a model.", message)
        is_adapter = (Path(options.run).expanduser() / CONFIG_FILE).is_file()
        if is_adapter and "model" not in options.overrides and re.match(r"Model .* (not a folder|no config)", message):
            message += " If the adapter's base has moved, name it with --base, and for QLoRA add --quantize nf4."
        raise InputError(message) from error


def _refuse_unknown_prompts(subject: ExportSubject) -> None:
    if is_detached_checkpoint(subject.folder):
        raise InputError(f"'{subject.name}' needs its run's tokenizer. Put it back in that run's checkpoints folder.")


def _kind_for(subject: ExportSubject, to: str) -> Any:
    if subject.trained.is_full_run and to not in ("merged", "gguf"):
        raise InputError(f"'{subject.name}' is a full fine-tune, so it has no adapter. Use --to merged or --to gguf.")
    if subject.trained.adapter is None and not subject.trained.is_full_run and to != "gguf":
        raise InputError(
            f"'{subject.name}' is a model with no adapter, so --to {to} has nothing to export. "
            "Give a run or an adapter folder. A plain model can go --to gguf."
        )
    return {"merged": merged, "peft": portable}.get(to) or importlib.import_module("anytune.exports.gguf.model")


def _size(to: str, subject: ExportSubject, request: ExportRequest) -> int:
    if to != "gguf":
        return (merged if to == "merged" else portable).size(subject, request)
    # llama.cpp's types are made from a 16-bit file, which needs room too.
    sizes = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32}
    per_value = sizes.get(request.quant or "f16", 2.9)
    return int(per_value * sum(x.shape.numel() for x in subject.merge.tensors().values()))


def _tell_of_subject(subject: ExportSubject, options: Options) -> None:
    adapter, source = subject.trained.adapter, subject.source
    if adapter is None:
        if not subject.decodes and subject.recipe.precision != "auto":
            notify("--precision has no effect: a plain model is read a layer at a time, and runs in fp32.")
        return
    if subject.decodes:
        adapter.note_if_base_differs(subject.quantize, options.run)
    names_other = (source.name, source.commit) != (adapter.base_model, adapter.revision or source.commit)
    if options.chooses_base and names_other and subject.trained.base_is_other is None:
        base = f"'{source.name}'" + (f" at {source.commit[:7]}" if source.commit else "")
        notify(f"the adapter is put on {base} and checked there, though it names another base.")


def _tell_of_use(subject: ExportSubject, written: ExportResult) -> None:
    for limit in written.limits:
        notify(limit)
    if written.unverified:
        notify(f"{written.unverified}. Chats without tools are as trained. For tools, use --to merged.")
    if subject.trained.asks_with_preamble:
        notify("questions were trained in Alpaca's wording, which callers must use too. README.md gives it.")


def _tell_of_drift(subject: ExportSubject) -> None:
    reference, quantize = subject.reference, subject.recipe.quantize
    if reference.drift is not None:
        notify(
            f"the adapter was trained against {quantize.upper()} weights, and goes on the base's own. That moves its "
            f"predictions by a KL divergence of {reference.drift:.2g}; leaving the adapter out moves them by "
            f"{reference.base_divergence:.2g}. To export the very model that was trained, pass --quantize {quantize}."
        )


def _tell_of_rounding(agreement: Agreement) -> None:
    share = agreement.divergence / (agreement.base_divergence or math.inf)
    if agreement.is_narrowed and share > _MOST_ROUNDING_SHARE:
        notify(
            f"the adapter's update is so small that rounding to 16 bits moves predictions {share:.0%} as far as it "
            "does. --quant f16 rounds less than bf16, and --quant f32 or --to peft not at all."
        )
