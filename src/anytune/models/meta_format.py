"""A Llama in Meta's own format: `consolidated.NN.pth`, `params.json` and `tokenizer.model`."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anytune.errors import InputError, did_you_mean, first_line
from anytune.models.meta_tokenizer import MetaTokenizer
from anytune.models.meta_weights import HEAD, SUFFIXES, JoinedTensor, has_head, joined_tensors
from anytune.notices import count, notify_once

PARAMS_FILE, _TOKENIZER_FILE = "params.json", "tokenizer.model"
_SHARD = re.compile(r"consolidated\.(\d+)\.pth")
_REQUIRED = ("dim", "n_layers", "n_heads")
_KINDS: dict[str, type] = {
    **dict.fromkeys((*_REQUIRED, "n_kv_heads"), int),
    **dict.fromkeys(("norm_eps", "rope_theta", "rope_scaling_factor"), float),
    "use_scaled_rope": bool,
}
# The weights' own shapes give the first three, and the others size the cache of Meta's program.
_UNREAD = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "max_seq_len", "max_batch_size")
# Embeddings may be padded so that shards divide them. More spare rows mean a tokenizer that is cut off or another's.
_MOST_PADDING = 128


@dataclass(frozen=True)
class MetaCheckpoint:
    shards: list[Path]
    tokenizer_file: Path
    tokenizer: MetaTokenizer
    # The config.json of its transformers twin.
    config: dict[str, Any]

    @property
    def folders(self) -> list[Path]:
        """Meta's Llama 2 download has the tokenizer and the licence above each model's folder."""
        return [self.shards[0].parent, self.tokenizer_file.parent]


def shards_at(path: Path) -> list[Path]:
    """Those of a folder, or those that go with a file. There are none if it is not in Meta's format."""
    if path.is_file() and not _SHARD.fullmatch(path.name):
        return [path] if path.suffix in SUFFIXES else []
    folder = path.parent if path.is_file() else path
    numbered = {int(match[1]): x for x in folder.glob("consolidated.*") if (match := _SHARD.fullmatch(x.name))}
    if missing := set(range(len(numbered))) - numbered.keys():
        raise InputError(f"'{folder}' lacks its shard 'consolidated.{min(missing):02}.pth'. Download the model again.")
    return [numbered[number] for number in sorted(numbered)] or list(folder.glob("consolidated.pth"))


def meta_tensors(shards: list[Path]) -> dict[str, JoinedTensor]:
    params = _read_params(shards[0].parent / PARAMS_FILE)
    return joined_tensors(shards, params["dim"], params["n_heads"])


def read_meta(shards: list[Path]) -> MetaCheckpoint:
    folder = shards[0].parent
    params, tensors = _read_params(folder / PARAMS_FILE), meta_tensors(shards)
    _check_fit(shards, params, tensors)
    file = next((x / _TOKENIZER_FILE for x in (folder, folder.parent) if (x / _TOKENIZER_FILE).is_file()), None)
    if file is None:
        raise InputError(f"'{folder}' has no {_TOKENIZER_FILE}, nor has the folder above it. Copy the model's there.")
    tokenizer = MetaTokenizer(file, params["use_scaled_rope"])
    config = _config(params, tensors, tokenizer)
    if not 0 <= config["vocab_size"] - tokenizer.size < _MOST_PADDING:
        raise InputError(
            f"'{file}' has {tokenizer.size:,} tokens, but '{shards[0]}' has embeddings for {config['vocab_size']:,}. "
            f"Put the model's own {_TOKENIZER_FILE} beside its weights."
        )
    scaled = f", with RoPE scaled by {scaling['factor']:g}" if (scaling := config["rope_scaling"]) else ""
    notify_once(
        f"Meta's format states no context length and no chat template. '{folder}' is taken to have a context of "
        f"{config['max_position_embeddings']:,}{scaled}. If it is a chat model, train it with "
        f"--chat-template {'llama3' if tokenizer.is_tiktoken else 'llama2'}."
    )
    return MetaCheckpoint(shards, file, tokenizer, config)


def _read_params(file: Path) -> dict[str, Any]:
    try:
        given = json.loads(file.read_bytes())
    except FileNotFoundError:
        raise InputError(f"'{file.parent}' has no {PARAMS_FILE}, which Meta's weights need. Copy it there.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"'{file}' cannot be read: {first_line(error)}. Download it again.") from error
    given = given.get("model", given) if isinstance(given, dict) else None
    if not isinstance(given, dict):
        raise InputError(f"'{file}' should hold one object, with keys such as 'dim'. Download it again.")
    params = {key: value for key, value in given.items() if key not in _UNREAD and value is not None}
    for key, value in params.items():
        if key not in _KINDS:
            advice = did_you_mean(key, (*_KINDS, *_UNREAD)) or " Use the unquantised model, in transformers' format."
            raise InputError(f"'{file}' has '{key}', which no plain text model from Llama 1 to 3.3 has.{advice}")
        kind = _KINDS[key]
        is_kind = type(value) is kind or (kind is float and type(value) is int)
        if not is_kind or (kind is not bool and not 0 < value < math.inf):
            wanted = {bool: "true or false", int: "a whole number above 0", float: "a number above 0"}[kind]
            raise InputError(f"'{file}' has {key} {json.dumps(value)}, which should be {wanted}.")
    if missing := [key for key in _REQUIRED if key not in params]:
        raise InputError(f"'{file}' lacks '{missing[0]}'. Download it again.")
    if params["dim"] % (2 * params["n_heads"]):
        raise InputError(f"'{file}' has a dim that its n_heads do not cut into heads of even size. Download it again.")
    return {"n_kv_heads": params["n_heads"], "norm_eps": 1e-5, "rope_theta": 1e4, "use_scaled_rope": False} | params


def _check_fit(shards: list[Path], params: dict[str, Any], tensors: dict[str, JoinedTensor]) -> None:
    width, layers = params["dim"], sum(name.endswith("gate_proj.weight") for name in tensors)
    rows = {"q_proj": width, "k_proj": width // params["n_heads"] * params["n_kv_heads"]}
    cause = "" if layers == params["n_layers"] else f"there are {count(layers, 'layer')}, not {params['n_layers']}"
    for module, wanted in rows.items():
        tensor = tensors.get(f"model.layers.0.self_attn.{module}.weight")
        if tensor is None or tensor.shape != (wanted, width):
            cause = f"{module} is {tensor and list(tensor.shape)}, not {[wanted, width]}"
    # Only Llama 3.2 ties its head, and so may be saved without one.
    if "lm_head.weight" not in tensors and not (params["use_scaled_rope"] or has_head(shards[0])):
        cause = f"{HEAD} is missing"
    if cause or "model.layers.0.mlp.gate_proj.weight" not in tensors:
        raise InputError(
            f"The {count(len(shards), 'shard')} in '{shards[0].parent}' and its {PARAMS_FILE} do not fit: "
            f"{cause or 'the first layer is missing'}. A shard may be missing, or a file be another model's."
        )


def _config(params: dict[str, Any], tensors: dict[str, JoinedTensor], tokenizer: MetaTokenizer) -> dict[str, Any]:
    """What params.json leaves out follows from the release, as in the configs that Meta publishes for transformers."""
    embedding, is_tied = tensors["model.embed_tokens.weight"], "lm_head.weight" not in tensors
    scaling = None
    if params["use_scaled_rope"]:
        # Only Llama 3.2 ties its head.
        factor = float(params.get("rope_scaling_factor", 32 if is_tied else 8))
        scaling = {"rope_type": "llama3", "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        scaling["original_max_position_embeddings"] = 8192
    is_code_llama = params["rope_theta"] > 1e4
    context = 131072 if scaling else 8192 if tokenizer.is_tiktoken else 16384 if is_code_llama else 4096
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": params["dim"],
        "intermediate_size": tensors["model.layers.0.mlp.gate_proj.weight"].shape[0],
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": params["n_heads"],
        "num_key_value_heads": params["n_kv_heads"],
        "vocab_size": embedding.shape[0],
        "rms_norm_eps": float(params["norm_eps"]),
        "rope_theta": float(params["rope_theta"]),
        "rope_scaling": scaling,
        "max_position_embeddings": context,
        "tie_word_embeddings": is_tied,
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.stop_ids if tokenizer.is_tiktoken else tokenizer.stop_ids[0],
        "torch_dtype": str(embedding.dtype).removeprefix("torch."),
    }
