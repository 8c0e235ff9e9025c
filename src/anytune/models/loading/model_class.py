"""Tells from a config which transformers class builds the model, and whether anytune can train it."""

import re
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto import modeling_auto

from anytune.model_types import ModelConfig

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
SEES_AHEAD = "its attention is not causal, so each token would see the one that it is to predict"
_DIFFUSION = "it is a diffusion model, which learns to fill in masked tokens"
_DRAFTER = "it drafts tokens for a larger model, and runs only on that model's states. Train the larger model"
# By the architecture's name, since many such models have remote code, and the `model_type` of their base.
_REASON_BY_NAME = {
    r"Diffusion|LLaDA|^Dream|^SDAR": _DIFFUSION,
    r"Assistant|Draft|Eagle3|ForCausalLMEagle|^Eagle\w*ForCausalLM$|Medusa|Speculator|MTPModel": _DRAFTER,
}
_NEED_IMAGES = (
    "blip",
    "blip-2",
    "instructblip",
    "instructblipvideo",
    "idefics",
    "kosmos-2",
    "kosmos-2.5",
    "pi0",
    "pi05",
)
_REASON_BY_TYPE = {
    **dict.fromkeys(_NEED_IMAGES, "it answers only about an image"),
    **dict.fromkeys(("voxtral_realtime", "kyutai_speech_to_text"), "it reads audio at every step"),
    **dict.fromkeys(("cpmant", "prophetnet"), SEES_AHEAD),
    "reformer": "it trains only on rows whose length is a multiple of its chunks'",
    "shieldgemma2": "it classifies images",
    "xlnet": "it predicts tokens in a shuffled order, and not each next one",
    **dict.fromkeys(("musicgen", "musicgen_melody", "moshi"), "it writes audio"),
    **dict.fromkeys(
        ("qwen2_5_omni", "qwen3_omni_moe"), "it is several models in one. Save its thinker alone, and train that"
    ),
}


def auto_class(config: ModelConfig) -> Any:
    """The auto class that builds the model with the module names of its checkpoint.

    AutoModelForCausalLM fails on most multimodal checkpoints, and for some builds a text-only class with other names.
    """
    kind, named = config.model_type, config.architectures or ()
    has_own_code = names_remote_code(config) and not _is_built_in(config)
    is_multimodal = kind in _MULTIMODAL and (kind not in _CAUSAL or _MULTIMODAL[kind] in named)
    is_other = is_multimodal and _MULTIMODAL[kind] != _CAUSAL.get(kind)
    return AutoModelForMultimodalLM if is_other and not has_own_code else AutoModelForCausalLM


def names_remote_code(config: ModelConfig) -> bool:
    """Whether the config points to a causal LM class in the model's own repository."""
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})


def _is_built_in(config: ModelConfig) -> bool:
    return type(config).__module__.startswith("transformers.")


def why_not_trainable(config: ModelConfig) -> str:
    """Why this model's task is not next-token prediction on text alone; "" if it is."""
    kind, text = config.model_type, config.get_text_config(decoder=True)
    names = config.architectures or [_CAUSAL.get(kind) or _MULTIMODAL.get(kind) or ""]
    for pattern, reason in _REASON_BY_NAME.items():
        if any(re.search(pattern, name) for name in names):
            return reason
    if getattr(config, "draft_vocab_size", None) or getattr(config, "speculators_config", None):
        return _DRAFTER
    if kind in _REASON_BY_TYPE:
        return _REASON_BY_TYPE[kind]
    if config.is_encoder_decoder or text.is_encoder_decoder:
        return "it is an encoder-decoder"
    if _is_masked(text):
        return "it is a masked language model, whose tokens see those that follow them"
    if not getattr(text, "is_causal", True) or getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return SEES_AHEAD
    return _why_it_has_no_head(config) if _is_built_in(config) else ""


def _is_masked(config: ModelConfig) -> bool:
    """Whether this is an encoder such as BERT, whose config does not switch it to causal attention."""
    switch = "causal" if hasattr(type(config), "causal") else "is_decoder"
    is_encoder = config.model_type in {*modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"}
    return is_encoder and not getattr(config, switch, False)


def _why_it_has_no_head(config: ModelConfig) -> str:
    kind = config.model_type
    if kind not in _CAUSAL and kind not in _MULTIMODAL:
        return "" if names_remote_code(config) else "transformers has no causal language model of this type"
    # With a tied head, the checkpoint of a classifier or a bare decoder has every weight of the language model.
    is_tied = any(getattr(x, "tie_word_embeddings", False) for x in (config, config.get_text_config(decoder=True)))
    bare = modeling_auto.MODEL_MAPPING_NAMES.get(kind)
    for name in () if is_tied else config.architectures or ():
        if name == bare != _MULTIMODAL.get(kind) or re.search(r"For\w+Classification$|ForQuestionAnswering$", name):
            return f"it is a {name}, which has no head that predicts tokens"
    return ""
