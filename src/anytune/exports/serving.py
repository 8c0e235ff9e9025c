"""How other programs load a `merged` or `peft` export: commands for vLLM, Python for the card, and their limits."""

import copy
import json
import re
from pathlib import Path
from typing import Any

from anytune.exports.companions import trained_stop_ids
from anytune.exports.image_probe import QUESTION
from anytune.exports.options import ExportRequest
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import Command
from anytune.models.adapters.lora import beyond_plain_lora
from anytune.models.experts import expert_stacks
from anytune.models.gguf_families import rope_of
from anytune.models.linears import find_linears
from anytune.models.loading.companion_files import as_ids
from anytune.models.loading.model_class import auto_class
from anytune.models.loading.storage import weights_to_store
from anytune.models.towers import in_vision_tower, vision_towers
from anytune.models.vocabulary import embedding_and_head
from anytune.notices import count

# The values that --max-lora-rank takes.
_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_DEFAULT_RANK_LIMIT = 16
_TEMPLATE_FILE = "chat_template.jinja"
IMAGE_FILE = "image.png"


def commands_for_model(subject: ExportSubject, request: ExportRequest) -> tuple[list[Command], list[str]]:
    """The commands that use a merged model, and their limits."""
    named = [str(request.out), *trust_flags(subject)]
    flags, limits = _without_dynamic_rope(subject)
    serve = "Serve it with vLLM", ["vllm", "serve", *named, *flags, *_processor_flags(subject)]
    return [*_chat_commands(subject, ["anytune", "chat", *named]), serve], limits


def _chat_commands(subject: ExportSubject, chat: list[str]) -> list[Command]:
    about_image = "Ask it about an image", [*chat, "--image", IMAGE_FILE, "--prompt", QUESTION]
    return [("Talk to it", chat), *([about_image] if subject.image_probe else [])]


def _processor_flags(subject: ExportSubject) -> list[str]:
    args = subject.source.processor_args
    return ["--mm-processor-kwargs", json.dumps(args)] if args else []


def commands_for_adapter(subject: ExportSubject, request: ExportRequest, rank: int) -> tuple[list[Command], list[str]]:
    """The commands that use an adapter, and their limits. There is none for vLLM if it would refuse the adapter."""
    source, out, trust = subject.source, str(request.out), trust_flags(subject)
    chat = ["anytune", "chat", out, *trust]
    if request.repo is not None and source.commit is None:
        chat += ["--model", source.name]
    limits = []
    if source.rope_scaling is not None:
        limits.append(
            "PEFT's files cannot hold rope_scaling. anytune, the card's code and the command for vLLM apply it; any "
            f"other program must be given {json.dumps(source.rope_scaling)} for the base. "
            "--to merged puts it in the config."
        )
    if refusal := _why_vllm_refuses(subject, rank):
        return _chat_commands(subject, chat), [
            *limits,
            f"vLLM refuses {refusal}. To serve it, export it with --to merged.",
        ]
    name = re.sub(r"[^\w.-]+", "-", request.out.name, flags=re.ASCII).strip("-") or "adapter"
    serve = ["vllm", "serve", source.name, *(["--revision", source.commit] if source.commit else []), *trust]
    serve += ["--enable-lora", "--max-lora-rank", str(_rank_limit_for(rank)), "--lora-modules", f"{name}={out}"]
    # vLLM reads none of these from an adapter's folder.
    serve += ["--tokenizer", out, *_processor_flags(subject)]
    if (request.staging / _TEMPLATE_FILE).exists():
        serve += ["--chat-template", str(request.out / _TEMPLATE_FILE)]
    known = {subject.encoder.tokenizer.eos_token_id, *as_ids(subject.generation_config.eos_token_id)}
    if not known.issuperset(trained_stop_ids(subject)):
        serve += ["--generation-config", out]
    flags, rope_limits = _without_dynamic_rope(subject)
    if not flags and source.rope_scaling is not None:
        flags = _rope_flags(subject, source.text_config.rope_parameters)
    purpose = f"Serve it with vLLM, as the model '{name}'"
    if subject.is_quantized and not source.quantization:
        purpose += f", though not on the {subject.quantization.upper()} weights that it was trained against"
    commands = [*_chat_commands(subject, chat), (purpose, serve + flags)]
    return commands, limits + rope_limits + _vllm_warnings(subject, rank)


def trust_flags(subject: ExportSubject) -> list[str]:
    return ["--trust-remote-code"] if subject.source.trust_remote_code else []


def _rope_flags(subject: ExportSubject, parameters: dict[str, Any]) -> list[str]:
    config, text = subject.source.config, subject.source.text_config
    values: dict[str, Any] = {"rope_parameters": parameters, "max_position_embeddings": text.max_position_embeddings}
    nested = next(({key: values} for key, part in vars(config).items() if part is text), values)
    return ["--hf-overrides", json.dumps(nested), "--max-model-len", str(text.max_position_embeddings)]


def _without_dynamic_rope(subject: ExportSubject) -> tuple[list[str], list[str]]:
    """vLLM's flags that turn dynamic RoPE off, and the limit that this brings. Both are empty for other RoPE.

    In transformers, dynamic scaling changes nothing within the model's own context.
    """
    text = subject.source.text_config
    if rope_of(text).get("rope_type") != "dynamic":
        return [], []
    parameters = copy.deepcopy(text.rope_parameters)
    scaled = parameters.get("full_attention", parameters)
    scaled["rope_type"] = "default"
    for key in ("type", "factor"):
        scaled.pop(key, None)
    return _rope_flags(subject, parameters), [
        "vLLM's dynamic RoPE stretches short texts too, and training's did not. So its command turns the scaling off "
        f"and ends the context at {text.max_position_embeddings:,} tokens, within which it gives the trained model."
    ]


def _rank_limit_for(rank: int) -> int:
    return min(limit for limit in _RANK_LIMITS if limit >= max(rank, _DEFAULT_RANK_LIMIT))


def _why_vllm_refuses(subject: ExportSubject, rank: int) -> str:
    if extra := beyond_plain_lora(subject.source.meta_model(), subject.lora):
        return f"adapters with {extra}"
    if ids := subject.lora.tokens.ids:
        return f"adapters with rows for single tokens, and this one has rows for {count(len(ids), 'token')}"
    return f"ranks over {_RANK_LIMITS[-1]}, and this adapter's is {rank:,}" if rank > _RANK_LIMITS[-1] else ""


def _vllm_warnings(subject: ExportSubject, rank: int) -> list[str]:
    warnings = []
    if rank > _DEFAULT_RANK_LIMIT:
        warnings.append(f"vLLM refuses rank {rank} unless it is started with --max-lora-rank {_rank_limit_for(rank)}.")
    if subject.lora.modules.keys() & embedding_and_head(subject.source.meta_model()):
        warnings.append(
            "vLLM takes an adapter on the head or the embedding for some families only, such as Llama. "
            "--to merged always works."
        )
    if any(in_vision_tower(subject.source.meta_model(), name) for name in subject.lora.modules):
        warnings.append(
            "the adapter changes the vision tower, which vLLM ignores by default. --to merged always works."
        )
    if subject.lora.adapts_parameters:
        warnings.append(
            "the adapter has PEFT's target_parameters, which vLLM may refuse or ignore, depending on its release "
            "and the family. --to merged always works."
        )
    if subject.is_quantized and not subject.source.quantization:
        warnings.append(
            f"the adapter was trained against {subject.quantization.upper()} weights, and vLLM would put it on the "
            "base's own, which answer differently. For the model as it was trained, export it with --to merged."
        )
    if subject.base_has_adapter:
        warnings.append("the base's folder holds an adapter too. Give vLLM a copy of it without the adapter's files.")
    return warnings


def loading_code(subject: ExportSubject, request: ExportRequest) -> str:
    """The Python code with which the model card loads the export."""
    source, folder = subject.source, json.dumps(request.repo or ".")
    where = f"{folder}, trust_remote_code=True" if source.trust_remote_code else folder
    tokenizer, loader = f"tokenizer = AutoTokenizer.from_pretrained({where})", auto_class(source.config).__name__
    if request.to == "merged":
        imports, lines, libraries = [loader], [f"model = {loader}.from_pretrained({where})"], []
    elif why_not_bitsandbytes(subject):
        imports, lines, libraries = [], _loading_with_anytune(subject), ["import anytune"]
    else:
        (imports, lines), libraries = _base_in_transformers(subject, loader), ["from peft import PeftModel"]
        lines.append(f"model = PeftModel.from_pretrained(base, {folder})")
    if subject.image_probe and imports:
        imports, lines = [*imports, "AutoProcessor"], [*lines, "", *_asking_about_an_image(subject, where)]
    libraries.append(f"from transformers import {', '.join(sorted([*imports, 'AutoTokenizer']))}")
    return "\n".join([*libraries, "", tokenizer, *lines])


def _asking_about_an_image(subject: ExportSubject, where: str) -> list[str]:
    # Some processors ignore the settings that are saved with them.
    kept = vars(subject.source.processor.image_processor)
    args = {name: x for name, x in subject.source.processor.args.items() if name in kept}
    options = 'add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"'
    options += f", processor_kwargs={args!r}" if args else ""
    return [
        f"processor = AutoProcessor.from_pretrained({where})",
        f'content = [{{"type": "image", "path": "{IMAGE_FILE}"}}, {{"type": "text", "text": "{QUESTION}"}}]',
        f'inputs = processor.apply_chat_template([{{"role": "user", "content": content}}], {options})',
        "output = model.generate(**inputs.to(model.device), max_new_tokens=64)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]


def why_not_bitsandbytes(subject: ExportSubject) -> str:
    """Why transformers with bitsandbytes would not quantise the base as training did; "" if it would."""
    if not subject.is_quantized or subject.source.quantization:
        return ""
    if subject.quantization != "nf4":
        return "its 8 bits also round activations"
    model = subject.source.without_tower.meta_model()
    if expert_stacks(model):
        return "it leaves experts unquantised"
    linears = {f"{name}.weight" for name, x in find_linears(model).items() if x is not model.get_output_embeddings()}
    return "it quantises other layers" if linears != weights_to_store(model).keys() else ""


def _base_arguments(subject: ExportSubject) -> list[str]:
    source = subject.source
    path = f"path/to/{Path(source.name).name}" + ("-in-transformers-format" if source.original_llama else "")
    named = [json.dumps(source.name), f'revision="{source.commit}"'] if source.commit else [json.dumps(path)]
    return [*named, "trust_remote_code=True"] if source.trust_remote_code else named


def _loading_with_anytune(subject: ExportSubject) -> list[str]:
    options = [*_base_arguments(subject), f'quantize="{subject.quantization}"']
    if (scaling := subject.source.rope_scaling) is not None:
        options.append(f"rope_scaling={scaling!r}")
    return [f"base, _ = anytune.load({', '.join(options)})", 'model = anytune.load_adapter(base, ".").eval()']


def _base_in_transformers(subject: ExportSubject, loader: str) -> tuple[list[str], list[str]]:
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
        # from_pretrained takes no further settings beside a config.
        options = [*(x for x in options if not x.startswith("tie_")), "config=config"]
    if subject.quantization == "nf4" and not source.quantization:
        imports.append("BitsAndBytesConfig")
        settings = 'load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True'
        if towers := vision_towers(source.meta_model()):
            # Training left the tower unquantised. This list replaces the usual one, which has the head.
            settings += f", llm_int8_skip_modules={json.dumps([*towers, 'lm_head'])}"
        lines.append(f"nf4 = BitsAndBytesConfig({settings})")
        options.append("quantization_config=nf4")
    lines.append(f"base = {loader}.from_pretrained({', '.join(options)})")
    if subject.vocab_size != source.text_config.vocab_size:
        lines.append(f"base.resize_token_embeddings({subject.vocab_size})")
    return imports, lines
