"""An export from start to end: check everything, write, verify, move into place, upload.

Each format is a module with three functions of the subject and the request. `check` refuses what cannot be exported
before any weights load, and returns `ExportResult.unverified`. `size` is the bytes that the export needs. `write` fills
the staging folder and verifies it.
"""

import importlib
import math
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from anytune.errors import InputError
from anytune.exports import hub
from anytune.exports.card import origin_of, write_card
from anytune.exports.companions import copy_files, write_system_and_classes
from anytune.exports.destination import Destination
from anytune.exports.options import ExportRequest, Options
from anytune.exports.reference import Reference
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, ExportResult
from anytune.hardware.device import forked_random_state
from anytune.models.loading.companion_files import licence_files
from anytune.models.loading.source import quiet_transformers
from anytune.notices import notify, say
from anytune.runs.adapter_files import CONFIG_FILE
from anytune.runs.opening import is_detached_checkpoint
from anytune.version import __version__

# Each format's module. It is imported on use, since only the GGUF formats need the gguf package.
_WRITERS = {"merged": "merged", "peft": "adapter", "gguf": "gguf.model", "gguf-adapter": "gguf.adapter"}
# Disk space for the tokenizer and the other small files.
_SPARE_BYTES = 64 << 20
# Rounding gets a note if it moves predictions by this share of what the adapter does.
_MOST_ROUNDING_SHARE = 0.05


@dataclass(frozen=True)
class Exported:
    path: Path
    written: ExportResult
    # The repository's address, if the export was pushed.
    address: str | None


def export(options: Options, destination: Destination) -> Exported:
    repo = None if options.push is None else hub.check_repo(options.push, options.to, destination.overwrite)
    request = ExportRequest(
        options.to, destination.staging, destination.path, options.plain_quant, options.base_file, repo
    )
    with quiet_transformers():
        subject = _open(options)
        writer = _writer_for(subject, options.to)
        unverified = writer.check(subject, request)
        sources = {"what is exported": subject.folder, "the base": Path(subject.source.name)}
        if request.base_file:
            sources["--base"] = request.base_file
        for what, path in sources.items():
            destination.check_not_replaced(what, path)
        _note_base(subject, options)
        licences = licence_files(subject.companions, holds_base=options.to in ("merged", "gguf"))
        origin = origin_of(subject)
        destination.check_space(writer.size(subject, request) + _SPARE_BYTES)
        with destination.staged(), subject.trained.using_device(), forked_random_state(subject.trained.device):
            copy_files(licences, request.staging)
            write_system_and_classes(subject, request.staging)
            say("running the trained model, to compare the export with it")
            _note_drift(subject.reference, subject.recipe.quantize)
            say(f"writing {options.to}")
            written = replace(writer.write(subject, request), unverified=unverified)
            _note_limits(subject, written)
            if options.to == "merged":
                _note_rounding(written.agreement)
            write_card(subject, request, written, origin)
            files = destination.commit(_details(subject, options.to, written))
    address = repo and hub.push(repo, options.to, destination.path, files, destination.overwrite)
    return Exported(destination.path, written, address)


def _details(subject: ExportSubject, to: str, written: ExportResult) -> dict[str, Any]:
    """What export.json records, besides the list of files."""
    figures = {key: x for key, x in asdict(written.agreement).items() if isinstance(x, float)}
    optional = {"unverified": written.unverified, **subject.trained.public_keys}
    details = {"kind": to, "quant": written.quant, "anytune": __version__, "verification": figures}
    return details | {key: value for key, value in optional.items() if value}


def _open(options: Options) -> ExportSubject:
    """The subject. The loader's refusals name the flags of `train` and `chat`, so they are put in this command's."""
    try:
        return ExportSubject(options.run, options.overrides, with_towers=options.to == "merged")
    except InputError as error:
        message = re.sub(r"(?<!\S)--model\b", "--base", str(error))
        message = re.sub(r"(Pass it|Run '.*) as --init-adapter.*", "--base takes a model.", message)
        is_adapter = (Path(options.run).expanduser() / CONFIG_FILE).is_file()
        if is_adapter and "model" not in options.overrides and re.match(r"Model .* (not a folder|no config)", message):
            message += " If the adapter's base has moved, name it with --base, and for QLoRA add --quantize nf4."
        raise InputError(message) from error


def _writer_for(subject: ExportSubject, to: str) -> ModuleType:
    if is_detached_checkpoint(subject.folder):
        raise InputError(f"'{subject.name}' needs its run's tokenizer. Put it back in that run's checkpoints folder.")
    if subject.trained.is_full_run and to not in ("merged", "gguf"):
        raise InputError(f"'{subject.name}' is a full fine-tune, so it has no adapter. Use --to merged or --to gguf.")
    if subject.trained.adapter is None and not subject.trained.is_full_run and to != "gguf":
        raise InputError(
            f"'{subject.name}' is a model with no adapter, so --to {to} has nothing to export. "
            "Give a run or an adapter folder. A plain model can go --to gguf."
        )
    return importlib.import_module(f"anytune.exports.{_WRITERS[to]}")


def _note_base(subject: ExportSubject, options: Options) -> None:
    adapter, source = subject.trained.adapter, subject.source
    if adapter is None:
        if not subject.is_quantized and subject.recipe.precision != "auto":
            notify("--precision has no effect: a plain model is read a layer at a time, and runs in fp32.")
        return
    if subject.is_quantized:
        adapter.note_if_base_differs(subject.quantize, options.run)
    names_other = (source.name, source.commit) != (adapter.base_model, adapter.revision or source.commit)
    if options.overrides.keys() & {"model", "revision"} and names_other and subject.trained.base_is_other is None:
        base = f"'{source.name}'" + (f" at {source.commit[:7]}" if source.commit else "")
        notify(f"the adapter is put on {base} and checked there, though it names another base.")


def _note_limits(subject: ExportSubject, written: ExportResult) -> None:
    for limit in written.limits:
        notify(limit)
    if written.unverified:
        notify(f"{written.unverified}. Chats without tools are as trained. For tools, use --to merged.")
    if subject.trained.asks_with_preamble:
        notify("questions were trained in Alpaca's wording, which callers must use too. README.md gives it.")


def _note_drift(reference: Reference, quantize: str) -> None:
    if reference.drift is not None:
        notify(
            f"the adapter was trained against {quantize.upper()} weights, and goes on the base's own. That moves its "
            f"predictions by a KL divergence of {reference.drift:.2g}; leaving the adapter out moves them by "
            f"{reference.base_divergence:.2g}. To export the model as it was trained, pass --quantize {quantize}."
        )


def _note_rounding(agreement: Agreement) -> None:
    share = agreement.divergence / (agreement.base_divergence or math.inf)
    if agreement.export_is_rounded and share > _MOST_ROUNDING_SHARE:
        notify(
            f"the adapter's update is so small that rounding to 16 bits moves predictions {share:.0%} as far as the "
            "adapter does. --quant f16 rounds less than bf16, and --quant f32 or --to peft not at all."
        )
