"""Reads the original Llama format, as Meta publishes it: `consolidated.NN.pth`, `params.json` and `tokenizer.model`.

The shards are presented as the tensors of a transformers Llama, with the config and tokenizer to go with them.
"""

import base64
import json
import math
import os
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from anytune.errors import InputError, did_you_mean, first_line
from anytune.notices import count, notify_once

PARAMS_FILE, _TOKENIZER_FILE = "params.json", "tokenizer.model"
_SHARD = re.compile(r"consolidated\.(\d+)\.pth")
_REQUIRED_PARAMS = ("dim", "n_layers", "n_heads")
_PARAM_TYPES: dict[str, type] = {
    **dict.fromkeys((*_REQUIRED_PARAMS, "n_kv_heads"), int),
    **dict.fromkeys(("norm_eps", "rope_theta", "rope_scaling_factor"), float),
    "use_scaled_rope": bool,
}
# The weights' own shapes give the first three, and the others size the cache of Meta's program.
_IGNORED_PARAMS = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "max_seq_len", "max_batch_size")
# Embeddings may be padded so that shards divide them. More spare rows mean a truncated or wrong tokenizer.
_MAX_PADDING = 128
SUFFIXES = (".pth", ".pt")
_EMBEDDING, _HEAD = "tok_embeddings.weight", "output.weight"
# For each original module: transformers' name, and the axis along which shards split it. Norms are not split.
_MODULES = {
    "tok_embeddings": ("model.embed_tokens", 0),
    "norm": ("model.norm", None),
    "output": ("lm_head", 0),
    "attention.wq": ("self_attn.q_proj", 0),
    "attention.wk": ("self_attn.k_proj", 0),
    "attention.wv": ("self_attn.v_proj", 0),
    "attention.wo": ("self_attn.o_proj", 1),
    "feed_forward.w1": ("mlp.gate_proj", 0),
    "feed_forward.w2": ("mlp.down_proj", 1),
    "feed_forward.w3": ("mlp.up_proj", 0),
    "attention_norm": ("input_layernorm", None),
    "ffn_norm": ("post_attention_layernorm", None),
}
_KEY = re.compile(rf"(layers\.\d+\.)?({'|'.join(map(re.escape, _MODULES))})\.weight")
_MOST_MAPPED_BYTES = 128 << 20
_SPACE = "\u2581"
# Llama 3's special tokens follow its ordinary ones. Those named here by their offset are used, and the rest reserved.
_SPECIAL_COUNT = 256
_LLAMA_3 = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_LLAMA_3_1 = _LLAMA_3 | {4: "finetune_right_pad_id", 8: "eom_id", 10: "python_tag"}
_USE_PLAIN_MODEL = "Use the unquantised model, in transformers' format."
_STOPS = ("end_of_text", "eom_id", "eot_id")


class _Shard:
    """One memory-mapped file. A map keeps every page that it has read in the process, so it is remade now and then."""

    def __init__(self, file: Path) -> None:
        self.file, self._bytes_read = file, 0
        self.tensors = self._mapped()

    def read(self, key: str) -> Tensor:
        if self._bytes_read > _MOST_MAPPED_BYTES:
            self.tensors, self._bytes_read = self._mapped(), 0
        self._bytes_read += self.tensors[key].nbytes
        return self.tensors[key].detach()

    def _mapped(self) -> dict[str, Tensor]:
        try:
            found = torch.load(self.file, map_location="cpu", mmap=True, weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"'{self.file}' holds more than tensors, and reading it could run code. Use Meta's own file."
            ) from error
        except (RuntimeError, OSError, EOFError, ValueError) as error:
            is_foreign = os.access(self.file, os.R_OK) and not zipfile.is_zipfile(self.file)
            cause = "it is cut off, a Git LFS pointer, or from before torch 1.6" if is_foreign else first_line(error)
            raise InputError(f"'{self.file}' cannot be read: {cause}. Download it again.") from error
        if not (isinstance(found, dict) and _EMBEDDING in found and all(isinstance(x, Tensor) for x in found.values())):
            raise InputError(
                f"'{self.file}' is not a Llama in Meta's format, which has '{_EMBEDDING}' and only tensors."
            )
        return {key: tensor for key, tensor in found.items() if not key.endswith("rope.freqs")}


class _JoinedTensor:
    """A lazy tensor that `[...]` reads from all the shards and joins."""

    def __init__(self, shards: list[_Shard], key: str, axis: int | None, head_size: int | None) -> None:
        self._shards = shards[:1] if axis is None else shards
        self._key, self._axis, self._head_size = key, axis or 0, head_size
        part = shards[0].tensors[key]
        self.dtype = part.dtype
        self.shape = torch.Size(x * len(self._shards) if i == axis else x for i, x in enumerate(part.shape))

    def __getitem__(self, index: Any) -> Tensor:
        joined = torch.cat([shard.read(self._key) for shard in self._shards], self._axis)
        if self._head_size is not None:
            # Meta rotates neighbouring rows of a head, and transformers each row with the one half a head further.
            joined = joined.unflatten(0, (-1, self._head_size // 2, 2)).transpose(1, 2).reshape(self.shape)
        return joined[index]


class OriginalTokenizer:
    """Reads `tokenizer.model`, which is SentencePiece's file up to Llama 2 and tiktoken's from Llama 3.

    `is_3_1` is true from Llama 3.1 on, which named three more special tokens.
    """

    def __init__(self, file: Path, is_3_1: bool) -> None:
        self.file, self._named = file, _LLAMA_3_1 if is_3_1 else _LLAMA_3
        try:
            content = file.read_bytes()
            self.is_tiktoken = bool(re.match(rb"[A-Za-z0-9+/]+=* \d+\s", content))
            if self.is_tiktoken:
                self._lines = [line for line in content.splitlines() if line.strip()]
                self.size, self.bos_id = len(self._lines) + _SPECIAL_COUNT, len(self._lines)
                self.stop_ids = [self.bos_id + offset for offset, x in sorted(self._named.items()) if x in _STOPS]
            else:
                self._proto = _parse_sentencepiece(content)
                self.size, self.bos_id = len(self._proto.pieces), self._proto.trainer_spec.bos_id
                self.stop_ids = [self._proto.trainer_spec.eos_id]
        except ImportError as error:
            raise InputError(f"Reading '{file}' needs protobuf. Run 'pip install protobuf'.") from error
        except Exception as error:  # protobuf has errors of its own.
            raise InputError(
                f"'{file}' is neither SentencePiece's file nor tiktoken's: {first_line(error)}. Download it again."
            ) from error

    def build(self) -> PreTrainedTokenizerFast:
        backend = self._from_tiktoken() if self.is_tiktoken else _from_sentencepiece(self._proto)
        bos, eos = backend.id_to_token(self.bos_id), backend.id_to_token(self.stop_ids[0])
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, self.bos_id)]
        )
        unknown = {} if self.is_tiktoken else {"unk_token": backend.id_to_token(self._proto.trainer_spec.unk_id)}
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token=bos, eos_token=eos, clean_up_tokenization_spaces=False, **unknown
        )

    def _from_tiktoken(self) -> Tokenizer:
        from transformers.convert_slow_tokenizer import TikTokenConverter

        ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, self._lines)}
        if sorted(ranks.values()) != list(range(len(self._lines))):
            raise ValueError("its ranks have gaps or repeats")
        reserved = (f"reserved_special_token_{number}" for number in range(_SPECIAL_COUNT))
        special = [f"<|{self._named.get(offset) or next(reserved)}|>" for offset in range(_SPECIAL_COUNT)]
        # The converter's default pattern for splitting text is Llama 3's.
        converter = TikTokenConverter(str(self.file), extra_special_tokens=special)
        # tiktoken's own reader keeps a copy for each path, and would give a replaced file's old tokens.
        converter.load_tiktoken_bpe = lambda _: ranks
        return converter.converted()


@dataclass(frozen=True)
class OriginalLlama:
    shards: list[Path]
    tokenizer: OriginalTokenizer
    # The config.json that the same model would have in transformers' format.
    config: dict[str, Any]

    @property
    def folders(self) -> list[Path]:
        """Where to look for files. Meta's Llama 2 download has the tokenizer and licence one folder up."""
        return [self.shards[0].parent, self.tokenizer.file.parent]


def original_shards(path: Path) -> list[Path]:
    """The shards in a folder, or those that belong with a file; empty if `path` is in another format."""
    if path.is_file() and not _SHARD.fullmatch(path.name):
        return [path] if path.suffix in SUFFIXES else []
    folder = path.parent if path.is_file() else path
    numbered = {int(match[1]): x for x in folder.glob("consolidated.*") if (match := _SHARD.fullmatch(x.name))}
    if missing := set(range(len(numbered))) - numbered.keys():
        raise InputError(f"'{folder}' lacks its shard 'consolidated.{min(missing):02}.pth'. Download the model again.")
    return [numbered[number] for number in sorted(numbered)] or list(folder.glob("consolidated.pth"))


def read_original_llama(shards: list[Path]) -> OriginalLlama:
    """Check the shards against params.json and the tokenizer, and infer the model's config."""
    folder = shards[0].parent
    params, tensors = _read_params(folder / PARAMS_FILE), original_tensors(shards)
    _check_fit(shards, params, tensors)
    file = next((x / _TOKENIZER_FILE for x in (folder, folder.parent) if (x / _TOKENIZER_FILE).is_file()), None)
    if file is None:
        raise InputError(f"'{folder}' has no {_TOKENIZER_FILE}, nor has the folder above it. Copy the model's there.")
    tokenizer = OriginalTokenizer(file, params["use_scaled_rope"])
    config = _config(params, tensors, tokenizer)
    if not 0 <= config["vocab_size"] - tokenizer.size < _MAX_PADDING:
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
    return OriginalLlama(shards, tokenizer, config)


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
    params = {key: value for key, value in given.items() if key not in _IGNORED_PARAMS and value is not None}
    for key, value in params.items():
        if key not in _PARAM_TYPES:
            advice = did_you_mean(key, (*_PARAM_TYPES, *_IGNORED_PARAMS)) or f" {_USE_PLAIN_MODEL}"
            raise InputError(f"'{file}' has '{key}', which no plain text model from Llama 1 to 3.3 has.{advice}")
        kind = _PARAM_TYPES[key]
        is_kind = type(value) is kind or (kind is float and type(value) is int)
        if not is_kind or (kind is not bool and not 0 < value < math.inf):
            wanted = {bool: "true or false", int: "a whole number above 0", float: "a number above 0"}[kind]
            raise InputError(f"'{file}' has {key} {json.dumps(value)}, which should be {wanted}.")
    if missing := [key for key in _REQUIRED_PARAMS if key not in params]:
        raise InputError(f"'{file}' lacks '{missing[0]}'. Download it again.")
    if params["dim"] % (2 * params["n_heads"]):
        raise InputError(f"'{file}' has a dim that its n_heads do not cut into heads of even size. Download it again.")
    return {"n_kv_heads": params["n_heads"], "norm_eps": 1e-5, "rope_theta": 1e4, "use_scaled_rope": False} | params


def _check_fit(shards: list[Path], params: dict[str, Any], tensors: dict[str, _JoinedTensor]) -> None:
    width, layers = params["dim"], sum(name.endswith("gate_proj.weight") for name in tensors)
    rows = {"q_proj": width, "k_proj": width // params["n_heads"] * params["n_kv_heads"]}
    cause = "" if layers == params["n_layers"] else f"there are {count(layers, 'layer')}, not {params['n_layers']}"
    for module, wanted in rows.items():
        tensor = tensors.get(f"model.layers.0.self_attn.{module}.weight")
        if tensor is None or tensor.shape != (wanted, width):
            cause = f"{module} is {tensor and list(tensor.shape)}, not {[wanted, width]}"
    # Only Llama 3.2 ties its head, and so may be saved without one.
    if "lm_head.weight" not in tensors and not (params["use_scaled_rope"] or _HEAD in _Shard(shards[0]).tensors):
        cause = f"{_HEAD} is missing"
    if cause or "model.layers.0.mlp.gate_proj.weight" not in tensors:
        raise InputError(
            f"The {count(len(shards), 'shard')} in '{shards[0].parent}' and its {PARAMS_FILE} do not fit: "
            f"{cause or 'the first layer is missing'}. A shard may be missing, or a file be another model's."
        )


def _config(params: dict[str, Any], tensors: dict[str, _JoinedTensor], tokenizer: OriginalTokenizer) -> dict[str, Any]:
    """The transformers config. What params.json leaves out follows from the release, as in Meta's own configs.

    Scaled RoPE means Llama 3.1 or later, with a context of 131,072. Otherwise tiktoken means Llama 3 (8,192), a large
    `rope_theta` means Code Llama (16,384), and the rest is taken for Llama 2 (4,096).
    """
    embedding, is_tied = tensors["model.embed_tokens.weight"], "lm_head.weight" not in tensors
    scaling = None
    if params["use_scaled_rope"]:
        # Llama 3.2 scales by 32, and is the only release that ties its head. The others scale by 8.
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


def original_tensors(files: list[Path]) -> dict[str, _JoinedTensor]:
    """The shards' lazy tensors by transformers' names. A head that equals the embedding is tied, and left out."""
    params = _read_params(files[0].parent / PARAMS_FILE)
    shards = [_Shard(file) for file in files]
    first = shards[0].tensors
    for shard in shards[1:]:
        if {key: x.shape for key, x in shard.tensors.items()} != {key: x.shape for key, x in first.items()}:
            raise InputError(
                f"'{shard.file}' and '{files[0].name}' are shards of different models. Download them again."
            )
    is_tied = all(_HEAD not in x.tensors or _are_equal(x.tensors[_HEAD], x.tensors[_EMBEDDING]) for x in shards)
    found = {}
    for key, part in first.items():
        if (match := _KEY.fullmatch(key)) is None or not part.is_floating_point() or part.element_size() < 2:
            raise InputError(
                f"'{files[0]}' holds '{key}' in {part.dtype}, which a plain text Llama does not. {_USE_PLAIN_MODEL}"
            )
        name, axis = _MODULES[match[2]]
        if key == _EMBEDDING and part.shape[-1] != params["dim"]:
            # Llama 2 cuts it by columns, and Llama 3 by rows.
            axis = 1
        head_size = params["dim"] // params["n_heads"] if match[2] in ("attention.wq", "attention.wk") else None
        if not (key == _HEAD and is_tied):
            prefix = f"model.{match[1]}" if match[1] else ""
            found[f"{prefix}{name}.weight"] = _JoinedTensor(shards, key, axis, head_size)
    return found


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Compare two tensors, without reading them in full if they share storage or their first rows differ."""
    return one.is_set_to(other) or (torch.equal(one[:1], other[:1]) and torch.equal(one, other))


def _parse_sentencepiece(content: bytes) -> Any:
    from transformers.convert_slow_tokenizer import import_protobuf

    proto = import_protobuf().ModelProto.FromString(content)
    spec = proto.trainer_spec
    if not (proto.pieces and proto.HasField("normalizer_spec")):
        raise ValueError("it is empty or cut off")
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or min(spec.bos_id, spec.eos_id) < 0:
        raise ValueError("it is not BPE or Unigram with a start and an end token")
    return proto


def _from_sentencepiece(proto: Any) -> Tokenizer:
    """Convert a SentencePiece model. transformers orders merges by id, not score, which splits spaces wrongly."""
    from transformers.tokenization_utils_base import generate_merges

    spec, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    if spec.model_type == spec.BPE:
        ids = {x.piece: index for index, x in enumerate(pieces)}
        scores = {x.piece: x.score for x in pieces if x.type == x.NORMAL}
        merges = generate_merges({piece: ids[piece] for piece in scores}, scores)
        unknown = pieces[spec.unk_id].piece
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=spec.byte_fallback))
    else:
        backend = Tokenizer(models.Unigram([(x.piece, x.score) for x in pieces], spec.unk_id, spec.byte_fallback))
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:
        # Meta encodes each stretch of text between special tokens separately, so each gets the leading space.
        steps.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    backend.decoder = decoders.Sequence(decoding)
    added = [x for x in pieces if x.type in (x.UNKNOWN, x.CONTROL, x.USER_DEFINED)]
    backend.add_tokens([AddedToken(x.piece, normalized=False, special=x.type != x.USER_DEFINED) for x in added])
    return backend
