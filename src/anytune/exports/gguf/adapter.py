"""The `gguf-adapter` format: an adapter that llama.cpp applies to a GGUF of its base.

The base is either a file that `--base` names, which must fit, or one that a printed command will make. llama.cpp puts
no adapter on a vision tower, so a run that learned images brings its own mmproj file.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from gguf import LlamaFileType
from torch import Tensor

from anytune.data.encoder import Encoder
from anytune.errors import InputError, first_line
from anytune.exports import adapter as peft_format
from anytune.exports.gguf.files import GgmlType, GgufFile, TensorInfo, excess_error, read_back, write_file
from anytune.exports.gguf.layout import EMBEDDING, Placement, placements_of, stored_shapes
from anytune.exports.gguf.model import check_gguf_support
from anytune.exports.gguf.programs import check_template
from anytune.exports.gguf.projector import projector_size, text_only_limits
from anytune.exports.gguf.tokenizer import (
    ADDS_BOS,
    ADDS_SPACES,
    PRE_TOKENIZER,
    TEMPLATE,
    TOKENS,
    Prompts,
    prompt_metadata,
    stops_of,
    tokenization_of,
)
from anytune.exports.gguf.usage import (
    ADAPTER_FILE,
    MODEL_FILE,
    GgufBase,
    Usage,
    can_quote,
    file_name,
    name_in_modelfile,
)
from anytune.exports.options import ExportRequest
from anytune.exports.reference import WeightDelta
from anytune.exports.serving import trust_flags
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Agreement, Command, ExportResult, compare, require_exact
from anytune.models.adapters.lora import Lora
from anytune.models.adapters.token_rows import Rows
from anytune.models.gguf_families import gguf_family, why_not_gguf_adapter
from anytune.models.gguf_tokenizers import gguf_tokenizer
from anytune.models.loading.stored import Blockwise
from anytune.models.vocabulary import is_tied, vocabulary_size
from anytune.notices import notify
from anytune.runs.trained_recipe import read_system

_QUANT = "f32"

# The most that each format changes a weight by, as a share of its norm. For NF4 a tenth is usual.
_MOST_ERROR = {"nf4": 0.15, "fp4": 0.2, "int8": 0.05}
# If a file does not say, llama.cpp adds a BOS token with these pre-tokenizers and with SentencePiece.
_ADD_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "llama-v3", "tekken")
_ADVICE = "Leave out --base, and the export prints the command that makes the right one."


def check(subject: ExportSubject, request: ExportRequest) -> str:
    prompts = check_gguf_support(subject, with_images=subject.learned_images)
    if obstacle := why_not_gguf_adapter(subject.source, subject.lora) or _why_tokens_differ(subject):
        raise InputError(f"'{subject.name}' cannot be a GGUF adapter: {obstacle}. Use --to gguf, which merges it.")
    if request.quant not in (None, _QUANT):
        raise InputError(
            f"--quant '{request.quant}' does not apply to a GGUF adapter, which is kept in f32. Quantise its base."
        )
    if subject.base_has_adapter and request.base_file is None:
        raise InputError(
            f"The base '{subject.source.name}' comes with an adapter, which a GGUF of it would include. Use --to gguf, "
            "or give --base a copy of it without the adapter's files."
        )
    _check_base(subject, request)
    return check_template(prompts, tokenization_of(prompts))


def _why_tokens_differ(subject: ExportSubject) -> str:
    own = subject.source.tokenizer().get_added_vocab()
    new = [token for token, index in subject.encoder.tokenizer.get_added_vocab().items() if own.get(token) != index]
    return f"the base's tokenizer lacks {new[0]}, and a GGUF adapter cannot add tokens" if new else ""


def size(subject: ExportSubject, request: ExportRequest) -> int:
    return peft_format.size(subject, request) + projector_size(subject)


def write(subject: ExportSubject, request: ExportRequest) -> ExportResult:
    usage, source, path = Usage(subject), subject.source, request.staging / file_name(ADAPTER_FILE, _QUANT, request)
    placements = placements_of(source, subject.vocab_size, is_tied(source.meta_model()))
    base, commands = _describe_base(subject, usage, placements, request)

    weights = subject.base.tensors(subject.lora.tokens)
    matrices: dict[str, Tensor] = {}
    for name, placement in placements.items():
        matrices.update(_matrices(subject.lora, name, placement, weights[name]))
    metadata: dict[str, Any] = {
        "general.architecture": gguf_family(source).architecture,
        "general.type": "adapter",
        "general.file_type": int(LlamaFileType.ALL_F32),
        "adapter.type": "lora",
        # With an alpha of 0, llama.cpp does not divide by the rank, which may differ from layer to layer.
        "adapter.lora.alpha": 0.0,
    }
    shapes = {name: tuple(matrix.shape) for name, matrix in matrices.items()}
    write_file(path, metadata, {name: TensorInfo(x, GgmlType.F32) for name, x in shapes.items()}, matrices.items())

    file = read_back(path, metadata, shapes)
    tower = usage.write_projector(request, _QUANT)
    require_exact(agreement := _compared(subject, file, placements, weights, tower))
    usage_commands, limits = usage.write(request, _QUANT, base)
    limits += text_only_limits(subject) if subject.learned_images else []
    if base.is_unquantised:
        given = GgufFile(base.path)
        originals = {name: placement.restored(given) for name, placement in placements.items()}
        found = _compared(subject, file, placements, originals, tower)
        agreement = replace(agreement, divergence=found.divergence, same_token=found.same_token)
        limits.append(
            f"the adapter was trained on {subject.quantization.upper()} weights, and '{base.path.name}' holds the "
            f"originals. That moves its predictions by a KL divergence of {found.divergence:.2g}; leaving the adapter "
            f"out moves them by {found.base_divergence:.2g}. For the model as it was trained, leave out --base."
        )
    return ExportResult(agreement, [*commands, *usage_commands], limits=limits)


def _compared(
    subject: ExportSubject,
    file: GgufFile,
    placements: dict[str, Placement],
    base: dict[str, Blockwise],
    tower: dict[str, Blockwise],
) -> Agreement:
    """Compares the trained model with the adapter in `file` on the weights `base`, and the mmproj's `tower`."""
    applied = {name: _applied(file, placement, base[name]) for name, placement in placements.items()}
    return compare(subject, subject.merged_config(), subject.merge.tensors() | tower | applied)


def _matrices(lora: Lora, name: str, placement: Placement, weight: Blockwise) -> Iterator[tuple[str, Tensor]]:
    """The file's two matrices for a weight, by name; nothing if the weight was not trained."""
    module, stored, pairs = name.removesuffix(".weight"), placement.names[0], []
    if (own := lora.modules.get(module)) is not None:
        b, a = own.b.float() * lora.scale(own), own.a.float()
        pairs.append((a.T, b.T) if own.is_embedding else (b, a))
    if (rows := lora.tokens.trained.get(module)) is not None:
        pairs.append(_as_product(rows, weight))
    if pairs:
        b, a = placement.permuted_factors(torch.cat([b for b, _ in pairs], 1), torch.cat([a for _, a in pairs]))
        # For an embedding, llama.cpp looks tokens up in the first matrix.
        yield f"{stored}.lora_a", b if stored == EMBEDDING else a
        yield f"{stored}.lora_b", a.T if stored == EMBEDDING else b


def _as_product(rows: Rows, table: Blockwise) -> tuple[Tensor, Tensor]:
    """Trained token rows as a LoRA update: one matrix picks the rows, and the other holds their changes."""
    ids, changes = torch.tensor(rows.ids), rows.values.detach().to("cpu", torch.float32, copy=True)
    for start, block in table.numbered():
        inside = (ids >= start) & (ids < start + len(block))
        changes[inside] -= block[ids[inside] - start].float()
    return F.one_hot(ids, table.shape[0]).T.float(), changes


def _applied(file: GgufFile, placement: Placement, weight: Blockwise) -> Blockwise:
    """The base's weight with what llama.cpp would add to it."""
    stored = placement.names[0]
    if f"{stored}.lora_a" not in file.index:
        return weight
    a, b = (file.read(f"{stored}.lora_{letter}").float() for letter in "ab")
    left, right = (a, b.T) if stored == EMBEDDING else placement.permuted_factors(b, a, back=True)
    alpha = file.metadata["adapter.lora.alpha"]
    factors = (right.T, left.T) if placement.transposed else (left, right)
    return WeightDelta(factors=factors, scale=alpha / len(right) or 1.0).on(weight)


def _check_base(subject: ExportSubject, request: ExportRequest) -> None:
    """Checks the base's path and, for a file that exists, all that its metadata and shapes can tell."""
    path = _base_path(request)
    if not can_quote(name_in_modelfile(request, path)):
        raise InputError(f"A Modelfile cannot name the path '{path}'. Use one of ordinary characters.")
    if request.base_file is None:
        return
    file, model = _opened(path), subject.source.meta_model()
    architecture, found = gguf_family(subject.source).architecture, file.metadata
    if found.get("general.type") == "adapter":
        raise _misfit(path, "it is an adapter")
    if found.get("split.count", 1) > 1:
        raise InputError(f"--base '{path}' is one part of a model. Join the parts with 'llama-gguf-split --merge'.")
    if (other := found.get("general.architecture")) != architecture:
        raise _misfit(path, f"its architecture is {other}, not {architecture}")
    for name, shape in stored_shapes(placements_of(subject.source, vocabulary_size(model), is_tied(model))).items():
        if name not in file.index or file.index[name].shape != shape:
            raise _misfit(path, f"it has no '{name}' of {shape}")
    # Layers for multi-token prediction come last, and are not part of the model.
    layers = found.get(f"{architecture}.block_count", 0) - found.get(f"{architecture}.nextn_predict_layers", 0)
    if layers != subject.source.text_config.num_hidden_layers:
        raise _misfit(path, f"it has {layers} layers")
    tokens = found.get(TOKENS, [])
    for index, token in subject.encoder.tokenizer.added_tokens_decoder.items():
        if token.special and index < vocabulary_size(model) and tokens[index : index + 1] != [token.content]:
            raise _misfit(path, f"its token {index:,} is not {token.content}")


def _describe_base(
    subject: ExportSubject, usage: Usage, placements: Mapping[str, Placement], request: ExportRequest
) -> tuple[GgufBase, list[Command]]:
    """The base, and the command that makes it unless `--base` named a file."""
    path, commands, is_unquantised = _base_path(request), [], False
    if request.base_file is None:
        given, commands = _metadata_of_future_base(subject), [_command_for_base(subject, path.parent)]
    else:
        file = _opened(path)
        is_unquantised = _has_unquantised_weights(subject, file, placements)
        is_spm = file.metadata.get("tokenizer.ggml.model") == "llama"
        given = {ADDS_BOS: is_spm or file.metadata.get(PRE_TOKENIZER) in _ADD_BOS_BY_DEFAULT, ADDS_SPACES: is_spm}
        given |= file.metadata

    needed = prompt_metadata(usage.prompts, usage.tokenization, usage.stops)
    if (kind := gguf_tokenizer(subject.encoder.tokenizer)).model == "gpt2" and PRE_TOKENIZER in given:
        needed[PRE_TOKENIZER] = kind.pre_tokenizer
    differing = {key: value for key, value in needed.items() if given.get(key) != value}
    overrides = {key: value for key, value in differing.items() if not key.startswith(TEMPLATE)}
    tokenization = replace(usage.tokenization, adds_bos=given[ADDS_BOS], adds_spaces=given[ADDS_SPACES])
    return GgufBase(path, tokenization, overrides, differing.get(TEMPLATE), is_unquantised), commands


def _base_path(request: ExportRequest) -> Path:
    return request.base_file or request.out / "base" / MODEL_FILE


def _opened(path: Path) -> GgufFile:
    try:
        return GgufFile(path)
    except GgufFile.ERRORS as error:
        raise InputError(f"--base '{path}' cannot be read as a GGUF file: {first_line(error)}. {_ADVICE}") from error


def _misfit(path: Path, cause: str) -> InputError:
    return InputError(f"--base '{path}' is not the model that the adapter was trained on: {cause}. {_ADVICE}")


def _has_unquantised_weights(subject: ExportSubject, file: GgufFile, placements: Mapping[str, Placement]) -> bool:
    """Whether the file has the weights from before training's quantisation. Any other difference is refused."""
    weights = subject.base.tensors(subject.lora.tokens)

    def excess(slack: float) -> str:
        blocks = itertools.chain(*(placement.stored(weights[name]) for name, placement in placements.items()))
        try:
            return excess_error(file, blocks, slack)
        except NotImplementedError as error:
            raise InputError(f"--base '{file.path}' cannot be checked: {first_line(error)}. {_ADVICE}") from error

    if not (cause := excess(0.0)):
        return False
    if not subject.is_quantized or (cause := excess(_MOST_ERROR[subject.quantization])):
        raise _misfit(file.path, cause)
    return True


def _metadata_of_future_base(subject: ExportSubject) -> dict[str, Any]:
    """The prompt metadata that the base will have once the printed command has made it."""
    encoder = Encoder(subject.source.tokenizer())
    prompts = Prompts(encoder, read_system(Path(subject.source.name)))
    return prompt_metadata(prompts, tokenization_of(prompts), stops_of(encoder, subject))


def _command_for_base(subject: ExportSubject, folder: Path) -> Command:
    source = subject.source
    flags = [] if subject.quantize == "none" else ["--quantize", subject.quantize]
    flags += trust_flags(subject)
    if source.commit is not None:
        flags += ["--revision", source.commit]
    if (folder / MODEL_FILE).exists():
        notify(
            f"'{folder}' is from an earlier export, and may be another base. Make it again, or check it with --base."
        )
        flags.append("--overwrite")
    return "Make its base", ["anytune", "export", source.name, "--to", "gguf", *flags, "--out", str(folder)]
