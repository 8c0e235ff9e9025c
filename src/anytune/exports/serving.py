"""How vLLM serves an adapter, and what it would refuse or get wrong."""

import json
import re

from anytune.exports.companions import trained_stop_ids
from anytune.exports.subject import Subject
from anytune.exports.written import Request
from anytune.models.companion_files import as_ids
from anytune.models.lora import beyond_matrices
from anytune.models.vocabulary import tables
from anytune.notices import count, notify

# The values that --max-lora-rank takes.
_RANK_LIMITS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_DEFAULT_RANK_LIMIT = 16
_TEMPLATE_FILE = "chat_template.jinja"


def commands(subject: Subject, request: Request, rank: int) -> list[tuple[str, list[str]]]:
    """There is none for vLLM if it would refuse the adapter, and a notice says why."""
    source, out = subject.source, str(request.out)
    trust = ["--trust-remote-code"] * source.trust_remote_code
    chat = ["anytune", "chat", out, *trust]
    chat += ["--model", source.name] if request.repo is not None and source.commit is None else []
    if source.rope_scaling is not None:
        notify(
            "PEFT's files cannot hold rope_scaling. anytune applies it, and any other program must be given "
            f"{json.dumps(source.rope_scaling)} for the base. --to merged puts it in the model's config."
        )
    if refusal := _refusal(subject, rank):
        notify(f"vLLM refuses {refusal}. To serve it, export it with --to merged.")
        return [("Talk to it", chat)]
    for warning in _warnings(subject, rank):
        notify(warning)
    name = re.sub(r"[^\w.-]+", "-", request.out.name, flags=re.ASCII).strip("-") or "adapter"
    serve = ["vllm", "serve", source.name, *(["--revision", source.commit] if source.commit else []), *trust]
    serve += ["--enable-lora", "--max-lora-rank", str(_limit_for(rank)), "--lora-modules", f"{name}={out}"]
    # vLLM reads neither of these from an adapter's folder.
    serve += ["--tokenizer", out]
    if (request.staging / _TEMPLATE_FILE).exists():
        serve += ["--chat-template", str(request.out / _TEMPLATE_FILE)]
    return [("Talk to it", chat), (f"Serve it with vLLM, as the model '{name}'", serve)]


def _limit_for(rank: int) -> int:
    return min(limit for limit in _RANK_LIMITS if limit >= max(rank, _DEFAULT_RANK_LIMIT))


def _refusal(subject: Subject, rank: int) -> str:
    if extra := beyond_matrices(subject.source.skeleton(), subject.lora):
        return f"adapters with {extra}"
    if ids := subject.lora.tokens.ids:
        return f"adapters with rows for single tokens, and this one has rows for {count(len(ids), 'token')}"
    return f"ranks over {_RANK_LIMITS[-1]}, and this adapter's is {rank:,}" if rank > _RANK_LIMITS[-1] else ""


def _warnings(subject: Subject, rank: int) -> list[str]:
    warnings = []
    if rank > _DEFAULT_RANK_LIMIT:
        warnings.append(f"vLLM refuses rank {rank} unless it is started with --max-lora-rank {_limit_for(rank)}.")
    if subject.lora.modules.keys() & tables(subject.source.skeleton()):
        warnings.append(
            "vLLM takes an adapter on the head or the embedding for some families only, such as Llama. "
            "--to merged always works."
        )
    if subject.lora.adapts_parameters:
        warnings.append(
            "the adapter has PEFT's target_parameters, which vLLM may refuse or pass over, by its release and the "
            "family. --to merged always works."
        )
    if subject.decodes and not subject.source.quantization:
        warnings.append(
            f"the adapter was trained against {subject.kind.upper()} weights, and vLLM would put it on the base's own, "
            "which answer differently. For the very model that was trained, export it with --to merged."
        )
    known = {subject.encoder.tokenizer.eos_token_id, *as_ids(subject.generation_config.eos_token_id)}
    if stops := [token for token in trained_stop_ids(subject) if token not in known]:
        warnings.append(f"vLLM stops where the base does, so each request must set stop_token_ids to {stops}.")
    return warnings
