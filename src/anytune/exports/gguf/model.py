"""The merged model as one GGUF file."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from gguf import GGML_QUANT_VERSION
from torch import Tensor

from anytune.errors import InputError
from anytune.exports.gguf import programs
from anytune.exports.gguf.adapter import check_adapter, write_adapter
from anytune.exports.gguf.files import (
    BY_LLAMA_CPP,
    DEFAULT,
    NATIVE,
    GgmlType,
    GgufFile,
    TensorInfo,
    dtype_read_from,
    excess_error,
    kinds_for,
    quant_named,
    read_back,
    require_own_rounding,
    write_file,
)
from anytune.exports.gguf.layout import Placement, placements_of, stored_shapes
from anytune.exports.gguf.programs import check_template, check_token_ids
from anytune.exports.gguf.settings import model_settings, rope_tensors
from anytune.exports.gguf.tokenizer import Prompts, tokenization_of, vocabulary_metadata
from anytune.exports.gguf.usage import MODEL_FILE, Usage, file_name
from anytune.exports.merging import stochastically_rounded
from anytune.exports.options import ExportRequest
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, ExportResult, compare, require_exact, verification_error
from anytune.models.gguf_families import gguf_family, gguf_tokenizer, why_not_gguf
from anytune.models.loading.stored import Blockwise
from anytune.models.vocabulary import is_tied
from anytune.notices import count, notify, say


def check(subject: ExportSubject, to: str, request: ExportRequest) -> str:
    """Refuses what cannot be exported, before any weights load. Returns what llama.cpp cannot do with the result."""
    source, tokenizer = subject.source, subject.encoder.tokenizer
    if obstacle := why_not_gguf(source, subject.lora) or gguf_tokenizer(tokenizer).obstacle:
        raise InputError(f"'{subject.name}' cannot be exported to GGUF: {obstacle}. Use --to merged or --to peft.")
    vocabulary, prompts = subject.vocabulary, Prompts(subject.encoder, subject.recipe.system)
    placements_of(source, vocabulary, is_tied=False)
    if (highest := max(prompts.probe[1])) >= vocabulary:
        raise InputError(
            f"The chat template writes {tokenizer.convert_ids_to_tokens(highest)!r}, whose id is {highest:,}, but "
            f"'{subject.name}' has only {vocabulary:,} embeddings. Train it with that template first."
        )
    if to == "gguf-adapter":
        check_adapter(subject, request)
    elif (quant := _quant(request)) in BY_LLAMA_CPP:
        programs.require_quantiser(quant)
    return check_template(prompts, tokenization_of(prompts))


def write(subject: ExportSubject, to: str, request: ExportRequest) -> ExportResult:
    """Into `request.staging`, and verified."""
    if to == "gguf-adapter":
        return write_adapter(subject, request)
    return write_model(subject, _quant(request), request)


def _quant(request: ExportRequest) -> str:
    return quant_named(request.quant, (*NATIVE, *BY_LLAMA_CPP), DEFAULT)


_UNQUANTISED_FILE = "unquantised.gguf"
# In nats. Rounding explains about a hundredth of this.
_MOST_DIVERGENCE_IN_Q8 = 0.2


def write_model(subject: ExportSubject, quant: str, request: ExportRequest) -> ExportResult:
    usage, path = Usage(subject), request.staging / file_name(MODEL_FILE, quant, request)
    model = _Model(subject, usage)
    agreement = model.write_through_llama_cpp(path, quant) if quant in BY_LLAMA_CPP else model.write(path, quant)
    check_token_ids(path, usage.prompts, usage.reading)
    if quant in ("q8_0", *BY_LLAMA_CPP):
        _tell_what_is_lost(agreement, quant)
    commands, limits = usage.write(request, quant)
    return ExportResult(agreement, commands, quant, [*model.limits, *limits])


def _tell_what_is_lost(agreement: Agreement, quant: str) -> None:
    closer = f"{'f16' if quant == 'q8_0' else 'q8_0'} keeps them closer"
    if agreement.divergence > agreement.base_divergence > 0:
        notify(f"{quant} changes the model's predictions more than the adapter does. {closer}.")
    elif agreement.divergence > _MOST_DIVERGENCE_IN_Q8:
        notify(f"{quant} changes the likeliest token at {1 - agreement.same_token:.0%} of positions. {closer}.")


class _Model:
    def __init__(self, subject: ExportSubject, usage: Usage) -> None:
        source, family = subject.source, gguf_family(subject.source)
        self.subject, self.config = subject, subject.merged_config()
        text, tied = (
            self.config.get_text_config(decoder=True),
            is_tied(source.meta_model()) and not subject.merge.unties,
        )
        if not (tied or family.can_untie):
            raise InputError(f"The head of '{source.name}' is not its embedding, as llama.cpp needs. Use --to merged.")
        self.limits = ["a GGUF holds only the text model, so this one will not read images."] * (
            text is not self.config
        )
        decoder = source.meta_model().get_decoder()
        self.places, self.rope = placements_of(source, subject.vocabulary, tied), rope_tensors(text, decoder, family)
        self.shapes = stored_shapes(self.places) | {name: tuple(x.shape) for name, x in self.rope.items()}
        self.metadata: dict[str, Any] = {
            "general.architecture": family.architecture,
            "general.type": "model",
            "general.name": usage.reading.model_name(PurePath(source.name).name),
            "general.quantization_version": GGML_QUANT_VERSION,
            **model_settings(text, decoder, family),
            **vocabulary_metadata(usage.prompts, usage.reading, usage.stops, subject.vocabulary, family.architecture),
        }

    def write(self, path: Path, quant: str) -> Agreement:
        kinds = kinds_for(self.shapes, quant)
        if wider := [name for name, kind in kinds.items() if quant == "q8_0" and kind == GgmlType.F16]:
            notify(f"{count(len(wider), 'tensor')}, such as '{wider[0]}', stay in f16: q8_0 needs rows of 32 values.")
        metadata = self.metadata | {"general.file_type": int(NATIVE[quant][1])}
        index = {name: TensorInfo(shape, kinds[name]) for name, shape in self.shapes.items()}
        weights = self.subject.merge.tensors()
        for name in self.subject.trained_weights & self.places.keys():
            weights[name] = stochastically_rounded(
                name, weights[name], dtype_read_from(kinds[self.places[name].names[0]])
            )
        write_file(path, metadata, index, self._blocks(self.places, weights))

        file = read_back(path, metadata, self.shapes)
        # These are stored in a form whose rounding `compare` does not know.
        own = {name: x for name, x in self.places.items() if x.changes_values or kinds[x.names[0]] == GgmlType.Q8_0}
        require_own_rounding(file, self._blocks(own, self._expected()))
        agreement = self._compared(file)
        # A tied head has no place, and is checked as the embedding.
        inexact = tuple(name for name in agreement.inexact if name in self.places and name not in own)
        agreement = replace(agreement, inexact=inexact)
        if quant != "q8_0" or inexact:
            require_exact(agreement)
        elif not agreement.divergence <= _MOST_DIVERGENCE_IN_Q8:
            raise verification_error(f"its predictions are {agreement.divergence:.2g} nats away", " Try --quant f16.")
        return agreement

    def write_through_llama_cpp(self, path: Path, quant: str) -> Agreement:
        """The quantiser starts from a file that is verified, since its own rounding would hide a lost update."""
        unquantised = path.with_name(_UNQUANTISED_FILE)
        try:
            self.write(unquantised, DEFAULT)
            say(f"Quantising to {quant} with {programs.QUANTISER}")
            log = programs.quantise(unquantised, path, quant)
        finally:
            unquantised.unlink(missing_ok=True)
        if "fallback" in log:
            notify(f"the rows of some tensors do not fill {quant}'s blocks, so llama.cpp gave those a wider type.")

        file = read_back(path, self.metadata, self.shapes)
        if excess := excess_error(file, self._blocks(self.places, self._expected())):
            raise verification_error(excess)
        agreement = self._compared(file)
        if not math.isfinite(agreement.divergence):
            raise verification_error("its predictions are not finite")
        return agreement

    def _blocks(
        self, places: Mapping[str, Placement], weights: Mapping[str, Blockwise]
    ) -> Iterator[tuple[str, Tensor]]:
        return itertools.chain(self.rope.items(), *(place.stored(weights[name]) for name, place in places.items()))

    def _expected(self) -> dict[str, Blockwise]:
        return self.subject.expected(self.subject.reference.changes)

    def _compared(self, file: GgufFile) -> Agreement:
        # The merge stands in for a vision tower, which is neither exported nor run.
        tensors = self.subject.merge.tensors() | {name: x.restored(file) for name, x in self.places.items()}
        return compare(self.subject, self.config, tensors, by_chance=True)
