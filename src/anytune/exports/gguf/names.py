"""llama.cpp's names for a decoder's weights."""

import re
from typing import Any

from anytune.errors import InputError

_OUTSIDE_LAYERS = {
    **dict.fromkeys(("embed_tokens", "wte"), "token_embd"),
    **dict.fromkeys(("norm", "ln_f"), "output_norm"),
    "wpe": "position_embd",
    # Despite its name, it is LFM2's last norm.
    "embedding_norm": "token_embd_norm",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_ATTENTION = {
    **dict.fromkeys(("input_layernorm", "ln_1", "operator_norm"), "attn_norm"),
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    **{f"self_attn.{x}_{norm}": f"attn_{x}_norm" for x in "qk" for norm in ("norm", "layernorm")},
    "attn.c_attn": "attn_qkv",
    **dict.fromkeys(("self_attn.o_proj", "self_attn.out_proj", "attn.c_proj"), "attn_output"),
    "post_attention_layernorm": "post_attention_norm",
}
_RECURRENT = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"conv.{x}": f"shortconv.{x}" for x in ("conv", "in_proj", "out_proj")},
}
_MLP = {
    **dict.fromkeys(("pre_feedforward_layernorm", "ln_2", "ffn_norm"), "ffn_norm"),
    "post_feedforward_layernorm": "post_ffw_norm",
    **dict.fromkeys(("mlp.gate_proj", "feed_forward.w1"), "ffn_gate"),
    **dict.fromkeys(("mlp.up_proj", "mlp.gate_up_proj", "mlp.c_fc", "feed_forward.w3"), "ffn_up"),
    **dict.fromkeys(("mlp.down_proj", "mlp.c_proj", "feed_forward.w2"), "ffn_down"),
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale",
}
_EXPERTS = {
    **dict.fromkeys(("mlp.gate", "feed_forward.gate", "router.proj"), "ffn_gate_inp"),
    **{f"{x}.experts.gate_up_proj": "ffn_gate_exps ffn_up_exps" for x in ("mlp", "feed_forward")},
    **{f"{x}experts.down_proj": "ffn_down_exps" for x in ("mlp.", "feed_forward.", "")},
    "experts.gate_up_proj": "ffn_gate_up_exps",
    **{f"mlp.shared_expert.{x}_proj": f"ffn_{x}_shexp" for x in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm_{x}": f"post_ffw_norm_{x}" for x in "12"},
}
_IN_LAYERS = _ATTENTION | _RECURRENT | _MLP | _EXPERTS
# These end otherwise than in ".weight".
_WHOLE_NAMES = {
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def stored_names(decoder: Any, name: str) -> tuple[str, ...]:
    """The experts' joined weight may be cut in two."""
    parts = re.fullmatch(r"(?:(?:layers|h)\.(\d+)\.)?(.+?)(?:\.(weight|bias))?", name)
    assert parts is not None
    layer, module, kind = parts[1], parts[2], parts[3] or "weight"
    if layer and module in _WHOLE_NAMES:
        return (f"blk.{layer}.{_WHOLE_NAMES[module]}",)
    stored = (_IN_LAYERS if layer else _OUTSIDE_LAYERS).get(module)
    if stored is None:
        raise InputError(f"GGUF has no place for the model's '{name}'. Export it with --to merged.")
    if stored == "post_attention_norm" and _is_mlps_norm(decoder, int(layer)):
        stored = "ffn_norm"
    return tuple(f"blk.{layer}.{x}.{kind}" if layer else f"{x}.{kind}" for x in stored.split())


def _is_mlps_norm(decoder: Any, layer: int) -> bool:
    """transformers has one name for the norm after attention and, where there is none, for that before the MLP.

    For Qwen3.5, llama.cpp has followed it.
    """
    is_qwen3_5 = decoder.config.model_type.startswith("qwen3_5")
    return not (is_qwen3_5 or hasattr(decoder.layers[layer], "post_feedforward_layernorm"))
