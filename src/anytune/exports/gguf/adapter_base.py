"""The base that a GGUF adapter is applied to: a file that must fit, or one that is yet to be made."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from anytune.data.encoder import Encoder
from anytune.errors import InputError, first_line
from anytune.exports.gguf.checks import excess_error
from anytune.exports.gguf.files import GgufFile
from anytune.exports.gguf.layout import Place, places_of, stored_shapes
from anytune.exports.gguf.modelfile import can_quote
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.reading import reading_of
from anytune.exports.gguf.stops import stops_of
from anytune.exports.gguf.usage import MODEL_FILE, Base, Usage, name_in_modelfile
from anytune.exports.gguf.vocabulary import ADDS_BOS, ADDS_SPACES, SPLITTER, TEMPLATE, TOKENS, prompt_metadata
from anytune.exports.subject import Subject
from anytune.exports.written import Command, Request
from anytune.models.gguf_families import gguf_family
from anytune.models.gguf_tokenizers import gguf_tokenizer
from anytune.models.vocabulary import is_tied, vocabulary_size
from anytune.notices import notify
from anytune.runs.record import read_system

# The most that each format changes a weight by, as a share of its norm. For NF4 a tenth is usual.
_MOST_ERROR = {"nf4": 0.15, "fp4": 0.2, "int8": 0.05}
# Where a file does not say, these splitters and SentencePiece have llama.cpp add a BOS token.
_ADD_BOS_UNASKED = ("llama-bpe", "llama3", "llama-v3", "tekken")
_ADVICE = "Leave out --base, and the export prints the command that makes the right one."


def check_base(subject: Subject, request: Request) -> None:
    """All that can be told without weights."""
    path = _path_of(request)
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
    for name, shape in stored_shapes(places_of(subject.source, vocabulary_size(model), is_tied(model))).items():
        if name not in file.index or file.index[name].shape != shape:
            raise _misfit(path, f"it has no '{name}' of {shape}")
    # Layers that only draft tokens come last.
    layers = found.get(f"{architecture}.block_count", 0) - found.get(f"{architecture}.nextn_predict_layers", 0)
    if layers != subject.source.text_config.num_hidden_layers:
        raise _misfit(path, f"it has {layers} layers")
    tokens = found.get(TOKENS, [])
    for index, token in subject.encoder.tokenizer.added_tokens_decoder.items():
        if token.special and index < vocabulary_size(model) and tokens[index : index + 1] != [token.content]:
            raise _misfit(path, f"its token {index:,} is not {token.content}")


def describe_base(
    subject: Subject, usage: Usage, places: Mapping[str, Place], request: Request
) -> tuple[Base, list[Command]]:
    """Also the command that makes it, if it does not exist."""
    path, commands, is_unquantised = _path_of(request), [], False
    if request.base_file is None:
        given, commands = _metadata_to_come(subject), [_making(subject, path.parent)]
    else:
        file = _opened(path)
        is_unquantised = _holds_originals(subject, file, places)
        is_spm = file.metadata.get("tokenizer.ggml.model") == "llama"
        given = {ADDS_BOS: is_spm or file.metadata.get(SPLITTER) in _ADD_BOS_UNASKED, ADDS_SPACES: is_spm}
        given |= file.metadata

    needed = prompt_metadata(usage.prompts, usage.reading, usage.stops)
    if (kind := gguf_tokenizer(subject.encoder.tokenizer)).model == "gpt2" and SPLITTER in given:
        needed[SPLITTER] = kind.splitter
    differing = {key: value for key, value in needed.items() if given.get(key) != value}
    overrides = {key: value for key, value in differing.items() if not key.startswith(TEMPLATE)}
    reading = replace(usage.reading, adds_bos=given[ADDS_BOS], adds_spaces=given[ADDS_SPACES])
    return Base(path, reading, overrides, differing.get(TEMPLATE), is_unquantised), commands


def _path_of(request: Request) -> Path:
    return request.base_file or request.out / "base" / MODEL_FILE


def _opened(path: Path) -> GgufFile:
    try:
        return GgufFile(path)
    except GgufFile.ERRORS as error:
        raise InputError(f"--base '{path}' cannot be read as a GGUF file: {first_line(error)}. {_ADVICE}") from error


def _misfit(path: Path, cause: str) -> InputError:
    return InputError(f"--base '{path}' is not the model that the adapter was trained on: {cause}. {_ADVICE}")


def _holds_originals(subject: Subject, file: GgufFile, places: Mapping[str, Place]) -> bool:
    """Whether the file has the weights from before training's quantisation. Any other difference is refused."""
    weights = subject.base.tensors(subject.lora.tokens)

    def excess(slack: float) -> str:
        blocks = itertools.chain(*(place.stored(weights[name]) for name, place in places.items()))
        try:
            return excess_error(file, blocks, slack)
        except NotImplementedError as error:
            raise InputError(f"--base '{file.path}' cannot be checked: {first_line(error)}. {_ADVICE}") from error

    if not (cause := excess(0.0)):
        return False
    if not subject.decodes or (cause := excess(_MOST_ERROR[subject.kind])):
        raise _misfit(file.path, cause)
    return True


def _metadata_to_come(subject: Subject) -> dict[str, Any]:
    encoder = Encoder(subject.source.tokenizer())
    prompts = Prompts(encoder, read_system(Path(subject.source.name)))
    return prompt_metadata(prompts, reading_of(prompts), stops_of(encoder, subject))


def _making(subject: Subject, folder: Path) -> Command:
    source = subject.source
    flags = ["--quantize", subject.quantize] * (subject.quantize != "none")
    flags += ["--trust-remote-code"] * source.trust_remote_code
    if source.commit is not None:
        flags += ["--revision", source.commit]
    if (folder / MODEL_FILE).exists():
        notify(
            f"'{folder}' is from an earlier export, and may be another base. Make it again, or check it with --base."
        )
        flags.append("--overwrite")
    return "Make its base", ["anytune", "export", source.name, "--to", "gguf", *flags, "--out", str(folder)]
