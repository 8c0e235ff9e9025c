"""The gguf and gguf-adapter exports."""

from anytune.errors import InputError
from anytune.exports.gguf import programs
from anytune.exports.gguf.adapter import write_adapter
from anytune.exports.gguf.adapter_base import check_base
from anytune.exports.gguf.layout import places_of
from anytune.exports.gguf.model import write_model
from anytune.exports.gguf.prompts import Prompts
from anytune.exports.gguf.quants import BY_LLAMA_CPP, DEFAULT, NATIVE, quant_named
from anytune.exports.gguf.reading import reading_of
from anytune.exports.gguf.template_check import check_template
from anytune.exports.subject import Subject
from anytune.exports.written import Request, Written
from anytune.models.gguf_families import why_not_gguf, why_not_gguf_adapter
from anytune.models.gguf_tokenizers import gguf_tokenizer


def check(subject: Subject, to: str, request: Request) -> str:
    """Refuses what cannot be exported, before any weights load. Returns what llama.cpp cannot do with the result."""
    source, tokenizer = subject.source, subject.encoder.tokenizer
    if obstacle := why_not_gguf(source, subject.lora) or gguf_tokenizer(tokenizer).obstacle:
        raise InputError(f"'{subject.name}' cannot be exported to GGUF: {obstacle}. Use --to merged or --to peft.")
    vocabulary, prompts = subject.vocabulary, Prompts(subject.encoder, subject.recipe.system)
    places_of(source, vocabulary, is_tied=False)
    if (highest := max(prompts.probe[1])) >= vocabulary:
        raise InputError(
            f"The chat template writes {tokenizer.convert_ids_to_tokens(highest)!r}, whose id is {highest:,}, but "
            f"'{subject.name}' has only {vocabulary:,} embeddings. Train it with that template first."
        )
    if to == "gguf-adapter":
        _check_adapter(subject, request)
    elif (quant := _quant(request)) in BY_LLAMA_CPP:
        programs.require_quantiser(quant)
    return check_template(prompts, reading_of(prompts))


def write(subject: Subject, to: str, request: Request) -> Written:
    """Into `request.staging`, and verified."""
    if to == "gguf-adapter":
        return write_adapter(subject, request)
    return write_model(subject, _quant(request), request)


def _quant(request: Request) -> str:
    return quant_named(request.quant, (*NATIVE, *BY_LLAMA_CPP), DEFAULT)


def _check_adapter(subject: Subject, request: Request) -> None:
    if obstacle := why_not_gguf_adapter(subject.source, subject.lora) or _why_tokens_differ(subject):
        raise InputError(f"'{subject.name}' cannot be a GGUF adapter: {obstacle}. Use --to gguf, which merges it.")
    if request.quant not in (None, "f32"):
        raise InputError(
            f"--quant '{request.quant}' does not apply to a GGUF adapter, which is kept in f32. Quantise its base."
        )
    if subject.base_has_adapter and request.base_file is None:
        raise InputError(
            f"The base '{subject.source.name}' comes with an adapter, which a GGUF of it would include. Use --to gguf, "
            "or give --base a copy of it without the adapter's files."
        )
    check_base(subject, request)


def _why_tokens_differ(subject: Subject) -> str:
    own = subject.source.tokenizer().get_added_vocab()
    new = [token for token, index in subject.encoder.tokenizer.get_added_vocab().items() if own.get(token) != index]
    return f"the base's tokenizer lacks {new[0]}, and a GGUF adapter cannot add tokens" if new else ""
