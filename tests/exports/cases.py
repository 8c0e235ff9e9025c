"""Tiny bases with adapters that PEFT wrote, and what PEFT makes of them."""

import warnings

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import anytune
from anytune.exports.subject import ExportSubject
from tests import new_tokens, oracle

GPT2 = {"family": "gpt2", "head_dim": ..., "num_key_value_heads": ...}
TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"k_proj": 3, "up_proj": 6}, "alpha_pattern": {"up_proj": 1, "q_proj": 5}}
ATTENTION = ["q_proj", "v_proj"]

# The base's config, and the adapter's.
CASES = {
    "llama": ({}, {}),
    "rslora and patterns": ({}, {"use_rslora": True, **PATTERNS}),
    "tied head": (TIED, {"target_modules": ["lm_head", "q_proj"]}),
    "qwen2": ({"family": "qwen2", **TIED}, {}),
    "gpt2": (GPT2, {}),
    "gemma2": ({"family": "gemma2"}, {}),
    "mixtral": ({"family": "mixtral", "num_local_experts": 3}, {"target_modules": ATTENTION}),
}
IDS = [new_tokens.OPEN, new_tokens.UNUSED, new_tokens.CLOSE]
# The base's config, the adapter's token rows, and its targets.
ROW_CASES = {
    "tied": (TIED, IDS, ATTENTION),
    "untied": ({}, {"embed_tokens": IDS, "lm_head": IDS}, ATTENTION),
    "some rows": ({}, [5, new_tokens.CLOSE], ATTENTION),
    "tied and adapted": (TIED, IDS, ["lm_head", "q_proj"]),
    "scaled embedding": ({"family": "gemma2"}, IDS, ATTENTION),
}


def adapter(base, folder, **options):
    with warnings.catch_warnings(action="ignore"):
        return oracle.save_adapter(base, folder, **options)


def with_rows(tmp_path, name, **options):
    config, indices, targets = ROW_CASES[name]
    base = new_tokens.save_model(tmp_path / "base", **config, **options)
    return base, new_tokens.save_adapter(base, tmp_path / "adapter", indices, targets)


def subject(folder, **overrides):
    return ExportSubject(str(folder), {"device": "cpu", "precision": "fp32", **overrides})


def export(folder, to="merged", **keys):
    return anytune.export(folder, to=to, **{"out": folder.parent / "out", "device": "cpu", "precision": "fp32"} | keys)


def on_disk(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in safetensors.torch.load(file.read_bytes()).items()}


def loaded(folder, **options):
    """By plain transformers, which must find every tensor and no others."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.tensor([[1, 5, 80, 2, 270, 2, 1, 40]])).logits
