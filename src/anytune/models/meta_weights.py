"""Meta's `consolidated.NN.pth` shards, read as the tensors of a transformers Llama."""

import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anytune.errors import InputError, first_line

SUFFIXES = (".pth", ".pt")
EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
# Meta's module, transformers', and the axis along which shards cut its weight. Each shard has the whole of a norm.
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


class _Shard:
    """A map keeps every page that it has read in the process, so it is made anew now and then."""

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
            cause = (
                "it is cut off, a Git LFS pointer, or in torch's form before 1.6" if is_foreign else first_line(error)
            )
            raise InputError(f"'{self.file}' cannot be read: {cause}. Download it again.") from error
        if not (isinstance(found, dict) and EMBEDDING in found and all(isinstance(x, Tensor) for x in found.values())):
            raise InputError(
                f"'{self.file}' is not a Llama in Meta's format, which has '{EMBEDDING}' and only tensors."
            )
        return {key: tensor for key, tensor in found.items() if not key.endswith("rope.freqs")}


class JoinedTensor:
    """One tensor of all the shards, which `[...]` reads."""

    def __init__(self, shards: list[_Shard], key: str, axis: int | None, head_size: int | None) -> None:
        self._shards = shards[:1] if axis is None else shards
        self._key, self._axis, self._head_size = key, axis or 0, head_size
        part = shards[0].tensors[key]
        self.dtype = part.dtype
        self.shape = torch.Size(x * len(self._shards) if i == axis else x for i, x in enumerate(part.shape))

    def __getitem__(self, index: Any) -> Tensor:
        whole = torch.cat([shard.read(self._key) for shard in self._shards], self._axis)
        if self._head_size is not None:
            # Meta rotates neighbouring rows of a head, and transformers each row with the one half a head further.
            whole = whole.unflatten(0, (-1, self._head_size // 2, 2)).transpose(1, 2).reshape(self.shape)
        return whole[index]


def joined_tensors(files: list[Path], width: int, heads: int) -> dict[str, JoinedTensor]:
    """By transformers' names. A head that equals the embedding is left out, as a tied one is."""
    shards = [_Shard(file) for file in files]
    first = shards[0].tensors
    for shard in shards[1:]:
        if {key: x.shape for key, x in shard.tensors.items()} != {key: x.shape for key, x in first.items()}:
            raise InputError(
                f"'{shard.file}' and '{files[0].name}' are shards of different models. Download them again."
            )
    is_tied = all(HEAD not in x.tensors or _are_equal(x.tensors[HEAD], x.tensors[EMBEDDING]) for x in shards)
    found = {}
    for key, part in first.items():
        if (match := _KEY.fullmatch(key)) is None or not part.is_floating_point() or part.element_size() < 2:
            raise InputError(
                f"'{files[0]}' holds '{key}' in {part.dtype}, which a plain text Llama does not. "
                "Use the unquantised model, in transformers' format."
            )
        name, axis = _MODULES[match[2]]
        if key == EMBEDDING and part.shape[-1] != width:
            # Llama 2 cuts it by columns, and Llama 3 by rows.
            axis = 1
        head_size = width // heads if match[2] in ("attention.wq", "attention.wk") else None
        if not (key == HEAD and is_tied):
            found[f"{'model.' + match[1] if match[1] else ''}{name}.weight"] = JoinedTensor(
                shards, key, axis, head_size
            )
    return found


def has_head(file: Path) -> bool:
    return HEAD in _Shard(file).tensors


def _are_equal(one: Tensor, other: Tensor) -> bool:
    """Without reading all of two tensors that are one, or that differ."""
    return one.is_set_to(other) or (torch.equal(one[:1], other[:1]) and torch.equal(one, other))
