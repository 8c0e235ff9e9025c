"""Opens a checkpoint's weight files, so that each tensor is read only when it is asked for."""

import json
import pickle
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from anytune.errors import InputError, first_line
from anytune.model_types import CausalLM
from anytune.models.loading.original_llama import PARAMS_FILE, SUFFIXES, original_shards, original_tensors
from anytune.models.loading.packed_tensors import PackedTensor, weight_name, with_parts_joined
from anytune.models.loading.quantization import refuse_other_tensors
from anytune.models.loading.source import ModelSource, refuse_other_files
from anytune.models.towers import without_towers

# A fingerprint reads this many pieces of this size from each file.
_PIECES, _PIECE_BYTES = 64, 1 << 14
# Config keys that cannot change a prediction: who wrote it, what a call returns, and how text is sampled and ended.
_IRRELEVANT_KEY = re.compile(
    r"_?name_or_path|transformers_version|unsloth_\w+|_attn_implementation\w*|initializer_range|gradient_checkpointing|"
    r"use_cache|return_dict|output_(attentions|hidden_states)|(bos|eos|pad)_token_id|"
    r"do_sample|temperature|top_p|repetition_penalty|max_length"
)


def weight_files(source: ModelSource, with_towers: bool = False) -> list[Path]:
    """The model's weight files, downloaded if need be. Shards that hold only towers need `with_towers`."""
    if source.original_llama:
        return source.original_llama.shards
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if single := source.file(filename, trusts_cache=True):
            return [single]
        if index := source.file(f"{filename}.index.json", trusts_cache=True):
            return _shards(source, index, with_towers)
    missing = f"Model '{source.name}' has no model.safetensors or pytorch_model.bin here."
    if source.commit is not None:
        raise InputError(f"{missing} If it has them, go online and run 'hf download {source.name}'.")
    if found := original_shards(Path(source.name)) or original_shards(Path(source.name, "original")):
        raise InputError(f"Model '{source.name}' has weights only in Meta's format. Give '{found[0]}' as the model.")
    refuse_other_files(Path(source.name))
    raise InputError(missing)


def _shards(source: ModelSource, index: Path, with_towers: bool) -> list[Path]:
    meta_model = source.meta_model()
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        names = sorted(set((weight_map if with_towers else without_towers(weight_map, meta_model)).values()))
        if not names:
            raise ValueError("it lists no tensor")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"'{index}' is damaged: {first_line(error)}. Download the model again.") from error
    shards = []
    for name in names:
        if (shard := source.file(name)) is None:
            raise InputError(f"Model '{source.name}' lacks its shard '{name}'. Download the model again.")
        shards.append(shard)
    return shards


class _SafetensorsReader:
    """A lazy tensor that reads with `get_tensor`, since a safetensors slice copies its data twice."""

    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name

    def __getitem__(self, index: Any) -> Tensor:
        return self._handle.get_tensor(self._name)[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle.get_slice(self._name), name)


class _SkipsUpcast(Tensor):
    """A tensor that ignores transformers' cast from 16 bits to fp32, and comes out of it as a plain tensor."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        tensor = self.as_subclass(Tensor)
        if kwargs.get("dtype") == torch.float32 and tensor.dtype in (torch.bfloat16, torch.float16):
            kwargs["dtype"] = tensor.dtype
        return tensor.to(*args, **kwargs)


class _ReaderWithoutUpcast:
    """Wraps a lazy tensor, and reads it as a `_SkipsUpcast`."""

    def __init__(self, lazy: Any) -> None:
        self._lazy = lazy

    def __getitem__(self, index: Any) -> Tensor:
        return self._lazy[index].as_subclass(_SkipsUpcast)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lazy, name)


@contextmanager
def lazy_tensors(files: list[Path], not_upcast: Collection[str] = ()) -> Iterator[dict[str, Any]]:
    """Yield each tensor by key, as an object that `[...]` reads. A quantised weight is one entry, read decoded.

    The keys in `not_upcast` stay in 16 bits when transformers asks for fp32, for a caller that casts them itself.
    """
    with ExitStack() as stack:
        tensors: dict[str, Any]
        if _is_original_llama(files):
            tensors = original_tensors(files)
        else:
            tensors = {name: lazy for file in files for name, lazy in _tensors_in(file, stack).items()}
            refuse_other_tensors(str(files[0].parent), tensors)
            tensors = with_parts_joined(tensors, files[0].parent)
        narrow = {name for name in tensors.keys() & not_upcast if not isinstance(tensors[name], PackedTensor)}
        yield {name: _ReaderWithoutUpcast(lazy) if name in narrow else lazy for name, lazy in tensors.items()}


def files_by_tensor(files: list[Path]) -> dict[str, list[Path]]:
    """The files that `lazy_tensors` needs for each key. Quantised and original Llama weights may span several."""
    if _is_original_llama(files):
        return dict.fromkeys(original_tensors(files), files)
    found: dict[str, list[Path]] = {}
    with ExitStack() as stack:
        for file in files:
            for name in set(map(weight_name, _tensors_in(file, stack))):
                found.setdefault(name, []).append(file)
    return found


def _is_original_llama(files: list[Path]) -> bool:
    return any(file.suffix in SUFFIXES and file.with_name(PARAMS_FILE).is_file() for file in files)


def _tensors_in(file: Path, stack: ExitStack) -> dict[str, Any]:
    try:
        if file.suffix != ".safetensors":
            # Files from before torch 1.6 cannot be mapped.
            return torch.load(file, map_location="cpu", mmap=zipfile.is_zipfile(file), weights_only=True)
        # A memory map would keep every page that it has read in the process until the end.
        handle = stack.enter_context(safe_open(file, framework="pt", backend="pread"))
        return {name: _SafetensorsReader(handle, name) for name in handle.keys()}  # noqa: SIM118
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise InputError(f"'{file}' cannot be read: {first_line(error)}. Download it again.") from error


@dataclass
class KeyGroup:
    """The checkpoint keys that are converted together, such as those of the experts that make one stack."""

    # The `WeightConverter` that joins or splits them; None if one key is only renamed.
    converter: Any = None
    # Each key in natural order, with the converter's pattern that it matched.
    keys: dict[str, str | None] = field(default_factory=dict)
    # The model's names of the results. Only `StoredModel` fills this in.
    names: list[str] = field(default_factory=list)


def group_keys(meta_model: CausalLM, keys: Iterable[str], rules: list[Any] | None = None) -> dict[str, KeyGroup]:
    """Group a checkpoint's keys under the model's names, by transformers' conversion rules. Unused keys are dropped."""
    rules = get_model_conversion_mapping(meta_model) if rules is None else rules
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    state = meta_model.state_dict()
    groups: dict[str, KeyGroup] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, meta_model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name in state:
            groups.setdefault(name, KeyGroup(by_pattern.get(pattern))).keys[key] = pattern
    return groups


def fingerprint(source: ModelSource) -> str:
    """A digest of the model's config and weights, to recognise the same base later."""
    config, ignored = source.read_json("config.json"), ("transformers_version", "_name_or_path")
    return _digest(source.without_tower, {key: x for key, x in config.items() if key not in ignored})


def computation_fingerprint(source: ModelSource) -> str:
    """Like `fingerprint`, but without the config keys that cannot change a prediction."""

    def relevant(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key.removeprefix("torch_"): x for key, x in config.items() if not _IRRELEVANT_KEY.fullmatch(key)}
        return {key: relevant(x) if isinstance(x, dict) else x for key, x in kept.items()}

    return _digest(source.without_tower, relevant(source.read_json("config.json")))


def vision_fingerprint(source: ModelSource) -> str:
    """A digest of the image processor's settings, and of the weights with the vision tower's."""
    return _digest(source, {"processor": source.processor_settings()})


def _digest(source: ModelSource, config: dict[str, Any]) -> str:
    """Hash the config and pieces of each weight file. Reading all of a large model would take minutes."""
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
    for path in weight_files(source):
        size = path.stat().st_size
        with path.open("rb") as weights:
            for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
                weights.seek(start)
                digest.update(weights.read(_PIECE_BYTES))
    return digest.hexdigest()
