"""Tiny models that take images, changed where llama.cpp has a value built in, and what transformers makes of them."""

import json
import warnings
from unittest import mock

import torch
from tokenizers import models

from tests import seeing


def _changed(name, vision=None, text=None, **fields):
    kind = seeing.KINDS[name]
    return kind._replace(vision=kind.vision | (vision or {}), text=kind.text | (text or {}), **fields)


def _rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections), **more}}


_GEMMA3 = {
    "query_pre_attn_scalar": 16,
    "sliding_window": 32,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
# llama.cpp b9222 leaves the epsilon out of this family's norms.
_QWEN2 = _rope(2, 2, 4) | {"rms_norm_eps": 1e-12}
_QWEN3_5 = _rope(2, 1, 1, partial_rotary_factor=0.5) | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
FOR_LLAMA_CPP = {
    "idefics3": _changed("idefics3"),
    "smolvlm": _changed("smolvlm"),
    "gemma3": _changed("gemma3", text=_GEMMA3),
    "qwen2_vl": _changed("qwen2_vl", text=_QWEN2),
    "qwen2_5_vl": _changed("qwen2_5_vl", {"window_size": 112}, _QWEN2),
    "qwen3_vl": _changed("qwen3_vl", text=_rope(3, 3, 2)),
    "qwen3_vl_moe": _changed("qwen3_vl_moe", text=_rope(3, 3, 2) | {"num_local_experts": 4}),
    "qwen3_5": _changed("qwen3_5", text=_QWEN3_5),
}


def _tokenizer_of(kind, usual=seeing.tokenizer_of):
    """llama.cpp needs a merge, and for Idefics3 a token of two line breaks."""
    tokenizer = usual(kind)
    vocabulary = tokenizer.get_vocab()
    vocabulary["\u010a\u010a"] = len(vocabulary)
    tokenizer.backend_tokenizer.model = models.BPE(vocabulary, [("\u010a", "\u010a")])
    return tokenizer


def save_for_llama_cpp(name, folder):
    folder.mkdir(parents=True)
    with mock.patch.dict(seeing.KINDS, FOR_LLAMA_CPP), mock.patch.object(seeing, "tokenizer_of", _tokenizer_of):
        return seeing.save(name, folder)


def save_adapter(base, folder, with_tower=True):
    with warnings.catch_warnings(action="ignore"):
        return seeing.save_adapter(base, folder, with_tower)


def update(file, **values):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values), encoding="utf-8")


def inputs_for(processor, parts):
    """What transformers makes of a question whose parts are texts and PIL images."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [x for x in parts if not isinstance(x, str)]
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def next_token(model, inputs):
    return model(**inputs).logits[0, -1].log_softmax(-1)
