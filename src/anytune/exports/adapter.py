"""The `peft` format: an adapter that every reader scales correctly.

Some readers ignore rsLoRA, `rank_pattern` and `alpha_pattern`. So every module is padded to one rank, and its scale is
folded into B.
"""

from dataclasses import replace

import torch.nn.functional as F

from anytune.errors import InputError, first_line
from anytune.exports import companions, processor, serving
from anytune.exports.merging import Merge
from anytune.exports.options import ExportRequest
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import ExportResult, compare, require_exact, verification_error
from anytune.models.adapters.lora import Lora
from anytune.notices import notify, say
from anytune.runs.adapter_files import CONFIG_FILE, StoredAdapter, read_adapter, write_stored_adapter


def check(subject: ExportSubject, request: ExportRequest) -> str:
    if subject.learned_images:
        subject.show_images()
    if subject.source.commit is None and request.repo is not None:
        notify(
            "the base is a folder of this machine, so the pushed adapter names none. "
            "If the base is on the Hub, give its id with --base."
        )
    elif subject.source.commit is None:
        notify(
            f"{CONFIG_FILE} has the path of the base's folder, since PEFT finds the base by it. To publish the adapter "
            "without that path, use --push, or give the base's Hub id with --base."
        )
    return ""


def size(subject: ExportSubject, request: ExportRequest) -> int:
    lora = _folded(subject)
    return sum(x.nbytes for x in (*lora.trained_tensors().values(), *lora.tokens.resized.values()))


def write(subject: ExportSubject, request: ExportRequest) -> ExportResult:
    source, lora, trained = subject.source, _folded(subject), subject.trained.adapter
    assert trained is not None
    base = None if request.repo is not None and source.commit is None else source.name
    quantize = subject.quantize if subject.is_quantized else trained.quantize and "none"
    stored = StoredAdapter(lora, base, source.commit, quantize, trained.dropout, source.rope_scaling)
    write_stored_adapter(request.staging, source.meta_model(), stored)
    if subject.image_probe:
        companions.write_code_and_processors(subject, request.staging)
    companions.write_generation_config(subject, request.staging)
    companions.write_tokenizer(subject, request.staging)

    say("reading the export back")
    try:
        reloaded = read_adapter(request.staging).fitted_to(source.meta_model(), str(request.out)).lora
    except InputError as error:
        raise verification_error(f"it does not load: {first_line(error)}") from error
    merge = Merge(subject.base, reloaded)
    image, image_limits = processor.read_back(subject, request.staging)
    require_exact(agreement := compare(subject, merge.config(source.config), merge.tensors(), image=image))
    commands, limits = serving.commands_for_adapter(subject, request, _rank(lora))
    if cause := serving.why_not_bitsandbytes(subject):
        limits.append(
            f"bitsandbytes cannot give the {subject.quantization.upper()} base that was trained, since {cause}. "
            "Load the base with anytune, as the card does, or export with --to merged."
        )
    return ExportResult(agreement, commands, limits=[*companions.limits(subject), *image_limits, *limits])


def _rank(lora: Lora) -> int:
    return max(weights.rank for weights in lora.modules.values())


def _folded(subject: ExportSubject) -> Lora:
    lora, rank = subject.lora, _rank(subject.lora)
    modules = {}
    for name, x in lora.modules.items():
        a, b, more = x.a.float(), x.b.float() * lora.scale(x), rank - x.rank
        modules[name] = replace(x, a=F.pad(a, (0, 0, 0, more)), b=F.pad(b, (0, more)), alpha=rank)
    # PEFT may store a tied head's rows twice, and would read a second entry as rows of the head's own.
    rows = {name: x for name, x in lora.tokens.trained.items() if subject.merge.rows[name] is x}
    return Lora(modules, tokens=replace(lora.tokens, trained=rows), full=lora.full)
