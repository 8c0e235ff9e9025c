"""The Python code with which a card loads the trained model."""

import json
from pathlib import Path

from anytune.exports.subject import Subject
from anytune.exports.written import Request
from anytune.models.experts import expert_stacks
from anytune.models.linears import find_linears
from anytune.models.loading.model_class import auto_class
from anytune.models.loading.storage import weights_to_store


def loading_code(subject: Subject, to: str, request: Request) -> str:
    source, folder = subject.source, json.dumps(request.repo or ".")
    where = folder + ", trust_remote_code=True" * source.trust_remote_code
    tokenizer, loader = f"tokenizer = AutoTokenizer.from_pretrained({where})", auto_class(source.config).__name__
    if to == "merged":
        imports, lines = [loader], [f"model = {loader}.from_pretrained({where})"]
        libraries = []
    elif why_not_bitsandbytes(subject):
        imports, lines, libraries = [], _with_anytune(subject), ["import anytune"]
    else:
        (imports, lines), libraries = _base_in_transformers(subject, loader), ["from peft import PeftModel"]
        lines.append(f"model = PeftModel.from_pretrained(base, {folder})")
    libraries.append(f"from transformers import {', '.join(sorted([*imports, 'AutoTokenizer']))}")
    return "\n".join([*libraries, "", tokenizer, *lines])


def why_not_bitsandbytes(subject: Subject) -> str:
    """Why transformers with bitsandbytes would not quantise the base as training did; "" if it would."""
    if not subject.decodes or subject.source.quantization:
        return ""
    if subject.kind != "nf4":
        return "its 8 bits also round activations"
    model = subject.source.meta_model()
    if expert_stacks(model):
        return "it leaves experts unquantised"
    linears = {f"{name}.weight" for name, x in find_linears(model).items() if x is not model.get_output_embeddings()}
    return "it quantises other layers" if linears != weights_to_store(model).keys() else ""


def _base_arguments(subject: Subject) -> list[str]:
    source = subject.source
    path = f"path/to/{Path(source.name).name}" + "-in-transformers-format" * bool(source.meta)
    named = [json.dumps(source.name), f'revision="{source.commit}"'] if source.commit else [json.dumps(path)]
    return named + ["trust_remote_code=True"] * source.trust_remote_code


def _with_anytune(subject: Subject) -> list[str]:
    options = [*_base_arguments(subject), f'quantize="{subject.kind}"']
    if (scaling := subject.source.rope_scaling) is not None:
        options.append(f"rope_scaling={scaling!r}")
    return [f"base, _ = anytune.load({', '.join(options)})", 'model = anytune.load_adapter(base, ".").eval()']


def _base_in_transformers(subject: Subject, loader: str) -> tuple[list[str], list[str]]:
    """The names to import, and the lines that make `base`."""
    source, options, imports, lines = subject.source, _base_arguments(subject), [loader], []
    if subject.lora.tokens.trained and (source.is_falsely_tied or not subject.base.ties_hold):
        # PEFT goes by the config, and would give the head the embedding's token rows.
        options.append("tie_word_embeddings=False")
    if source.rope_scaling is not None:
        text = source.text_config
        imports.append("AutoConfig")
        lines += [
            f"config = AutoConfig.from_pretrained({', '.join(options)})",
            f"config.get_text_config().rope_parameters = {text.rope_parameters!r}",
            f"config.get_text_config().max_position_embeddings = {text.max_position_embeddings}",
        ]
        # A given config takes no more settings.
        options = [*(x for x in options if not x.startswith("tie_")), "config=config"]
    if subject.kind == "nf4" and not source.quantization:
        imports.append("BitsAndBytesConfig")
        lines.append(
            'nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
        )
        options.append("quantization_config=nf4")
    lines.append(f"base = {loader}.from_pretrained({', '.join(options)})")
    if subject.vocabulary != source.text_config.vocab_size:
        lines.append(f"base.resize_token_embeddings({subject.vocabulary})")
    return imports, lines
