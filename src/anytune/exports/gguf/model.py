"""The `gguf` format: the merged model as one GGUF file, and its vision tower as another."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from gguf import GGML_QUANT_VERSION

from anytune.errors import InputError
from anytune.exports.gguf import programs
from anytune.exports.gguf.files import (
    DEFAULT_QUANT,
    LLAMA_CPP_QUANTS,
    NATIVE_QUANTS,
    Blocks,
    GgmlType,
    GgufFile,
    TensorInfo,
    dtype_read_from,
    excess_error,
    quant_named,
    read_back,
    require_own_rounding,
    types_for,
    write_file,
)
from anytune.exports.gguf.layout import Placement, placements_of, stored_shapes
from anytune.exports.gguf.projector import handling_of, projector_size, show_images_if_possible, text_only_limits
from anytune.exports.gguf.settings import model_settings, rope_tensors
from anytune.exports.gguf.tokenizer import Prompts, tokenization_of, vocabulary_metadata
from anytune.exports.gguf.usage import MODEL_FILE, Usage, file_name
from anytune.exports.merging import stochastically_rounded
from anytune.exports.options import ExportRequest
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, ExportResult, compare, require_exact, verification_error
from anytune.models.gguf_families import gguf_family, why_not_gguf
from anytune.models.gguf_tokenizers import gguf_tokenizer
from anytune.models.loading.stored import Blockwise
from anytune.models.vocabulary import is_tied
from anytune.notices import count, notify, say

_UNQUANTISED_FILE = "unquantised.gguf"
_BYTES_PER_VALUE = {"f32": 4, "f16": 2, "bf16": 2, "q8_0": 34 / 32}
# llama.cpp's types are made from a 16-bit file, which needs disk space too.
_BYTES_PER_VALUE_TO_QUANTISE = 2.9
# The KL divergence allowed, in nats. Rounding to q8_0 explains about a hundredth of this.
_MOST_DIVERGENCE_IN_Q8 = 0.2


def check(subject: ExportSubject, request: ExportRequest) -> str:
    prompts = check_gguf_support(subject, with_images=True)
    if (quant := quant_named(request.quant)) in LLAMA_CPP_QUANTS:
        programs.require_quantiser(quant)
    return programs.check_template(prompts, tokenization_of(prompts))


def check_gguf_support(subject: ExportSubject, with_images: bool) -> Prompts:
    """Refuses a model or a tokenizer that llama.cpp would not run as trained. Returns the subject's prompts."""
    source, tokenizer = subject.source, subject.encoder.tokenizer
    if obstacle := why_not_gguf(source, subject.lora) or gguf_tokenizer(tokenizer).obstacle:
        raise InputError(f"'{subject.name}' cannot be exported to GGUF: {obstacle}. Use --to merged or --to peft.")
    if with_images:
        show_images_if_possible(subject)
    prompts = Prompts(subject.encoder, subject.recipe.system, handling_of(subject))
    # This refuses a weight that GGUF has no name for.
    placements_of(source, subject.vocab_size, is_tied=False)
    if (highest := max(prompts.probe[1])) >= subject.vocab_size:
        raise InputError(
            f"The chat template writes {tokenizer.convert_ids_to_tokens(highest)!r}, whose id is {highest:,}, but "
            f"'{subject.name}' has only {subject.vocab_size:,} embeddings. Train it with that template first."
        )
    return prompts


def size(subject: ExportSubject, request: ExportRequest) -> int:
    per_value = _BYTES_PER_VALUE.get(quant_named(request.quant), _BYTES_PER_VALUE_TO_QUANTISE)
    return int(per_value * sum(x.shape.numel() for x in subject.merge.tensors().values())) + projector_size(subject)


def write(subject: ExportSubject, request: ExportRequest) -> ExportResult:
    quant = quant_named(request.quant)
    usage, path = Usage(subject), request.staging / file_name(MODEL_FILE, quant, request)
    model = _ModelWriter(subject, usage, usage.write_projector(request, quant))
    agreement = model.write_through_llama_cpp(path, quant) if quant in LLAMA_CPP_QUANTS else model.write(path, quant)
    programs.check_token_ids(path, usage.prompts, usage.tokenization)
    if quant in ("q8_0", *LLAMA_CPP_QUANTS):
        _note_quantisation_error(agreement, quant)
    commands, limits = usage.write(request, quant)
    return ExportResult(agreement, commands, quant, [*text_only_limits(subject), *limits])


def _note_quantisation_error(agreement: Agreement, quant: str) -> None:
    closer = f"{'f16' if quant == 'q8_0' else 'q8_0'} keeps them closer"
    if agreement.divergence > agreement.base_divergence > 0:
        notify(f"{quant} changes the model's predictions more than the adapter does. {closer}.")
    elif agreement.divergence > _MOST_DIVERGENCE_IN_Q8:
        notify(f"{quant} changes the likeliest token at {1 - agreement.same_token:.0%} of positions. {closer}.")


class _ModelWriter:
    def __init__(self, subject: ExportSubject, usage: Usage, tower: dict[str, Blockwise]) -> None:
        """`tower` has the weights that the mmproj file gives, if there is one."""
        source, family = subject.source, gguf_family(subject.source)
        self.subject, self.config, self.tower = subject, subject.merged_config(), tower
        text = self.config.get_text_config(decoder=True)
        tied = is_tied(source.meta_model()) and not subject.merge.unties
        if not (tied or family.can_untie):
            raise InputError(f"The head of '{source.name}' is not its embedding, as llama.cpp needs. Use --to merged.")
        decoder = source.meta_model().get_decoder()
        self.placements = placements_of(source, subject.vocab_size, tied)
        self.rope = rope_tensors(text, decoder, family)
        self.shapes = stored_shapes(self.placements) | {name: tuple(x.shape) for name, x in self.rope.items()}
        architecture = family.architecture
        self.metadata: dict[str, Any] = {
            "general.architecture": architecture,
            "general.type": "model",
            "general.name": usage.tokenization.model_name(PurePath(source.name).name),
            "general.quantization_version": GGML_QUANT_VERSION,
            **model_settings(text, decoder, family),
            **vocabulary_metadata(usage.prompts, usage.tokenization, usage.stops, subject.vocab_size, architecture),
        }
        if architecture.startswith("qwen3vl"):
            levels = self.config.vision_config.deepstack_visual_indexes
            self.metadata[f"{architecture}.n_deepstack_layers"] = len(levels)

    def write(self, path: Path, quant: str) -> Agreement:
        """Writes the file in one of `NATIVE_QUANTS`, and verifies it."""
        kinds = types_for(self.shapes, quant)
        if wider := [name for name, kind in kinds.items() if quant == "q8_0" and kind == GgmlType.F16]:
            notify(f"{count(len(wider), 'tensor')}, such as '{wider[0]}', stay in f16: q8_0 needs rows of 32 values.")
        metadata = self.metadata | {"general.file_type": int(NATIVE_QUANTS[quant][1])}
        index = {name: TensorInfo(shape, kinds[name]) for name, shape in self.shapes.items()}
        weights = self.subject.merge.tensors()
        for name in self.subject.trained_weights & self.placements.keys():
            dtype = dtype_read_from(kinds[self.placements[name].names[0]])
            weights[name] = stochastically_rounded(name, weights[name], dtype)
        write_file(path, metadata, index, self._blocks(self.placements, weights))

        file = read_back(path, metadata, self.shapes)
        # `compare` does not know how these are rounded, so they are checked here.
        own = {name: x for name, x in self.placements.items() if x.changes_values or kinds[x.names[0]] == GgmlType.Q8_0}
        require_own_rounding(file, self._blocks(own, self._expected()))
        agreement = self._compared(file)
        # A tied head has no placement, and is checked as the embedding.
        exact = (self.placements.keys() - own.keys()) | self.tower.keys()
        inexact = tuple(name for name in agreement.inexact if name in exact)
        agreement = replace(agreement, inexact=inexact)
        if quant != "q8_0" or inexact:
            require_exact(agreement)
        elif not agreement.divergence <= _MOST_DIVERGENCE_IN_Q8:
            raise verification_error(f"its predictions are {agreement.divergence:.2g} nats away", " Try --quant f16.")
        return agreement

    def write_through_llama_cpp(self, path: Path, quant: str) -> Agreement:
        """Writes and verifies a 16-bit file, since quantising would hide a lost update, and then quantises that."""
        unquantised = path.with_name(_UNQUANTISED_FILE)
        try:
            self.write(unquantised, DEFAULT_QUANT)
            say(f"Quantising to {quant} with {programs.QUANTISER}")
            log = programs.quantise(unquantised, path, quant)
        finally:
            unquantised.unlink(missing_ok=True)
        if "fallback" in log:
            notify(f"the rows of some tensors do not fill {quant}'s blocks, so llama.cpp gave those a wider type.")

        file = read_back(path, self.metadata, self.shapes)
        if excess := excess_error(file, self._blocks(self.placements, self._expected())):
            raise verification_error(excess)
        agreement = self._compared(file)
        if not math.isfinite(agreement.divergence):
            raise verification_error("its predictions are not finite")
        return agreement

    def _blocks(self, placements: Mapping[str, Placement], weights: Mapping[str, Blockwise]) -> Blocks:
        yield from self.rope.items()
        for name, placement in placements.items():
            yield from placement.stored(weights[name])

    def _expected(self) -> dict[str, Blockwise]:
        return self.subject.expected(self.subject.reference.deltas)

    def _compared(self, file: GgufFile) -> Agreement:
        # The merged weights stand in for what is neither exported nor run, such as a text-only export's tower.
        tensors = self.subject.merge.tensors() | self.tower
        tensors |= {name: x.restored(file) for name, x in self.placements.items()}
        return compare(self.subject, self.config, tensors, is_stochastic=True)
