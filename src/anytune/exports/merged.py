"""The `merged` format: a plain transformers folder, with the adapter added to the weights."""

import functools
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from anytune.errors import InputError, TrainingError, did_you_mean, first_line
from anytune.exports import companions, processor, serving
from anytune.exports.merging import stochastically_rounded
from anytune.exports.options import ExportRequest
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import ExportResult, compare, require_exact, verification_error
from anytune.internals import modules_kept_in_fp32
from anytune.models.loading.checkpoint import KeyGroup
from anytune.models.loading.config import config_file
from anytune.models.loading.source import ModelSource
from anytune.models.loading.stored import Blockwise, StoredModel, complete_checkpoint, split
from anytune.notices import in_units, notify, say
from anytune.runs import atomic
from anytune.runs.tensor_files import write_tensors_in_order

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}

INDEX_FILE = "model.safetensors.index.json"
_SHARD_BYTES = 5 * 10**9
_SECONDS_BETWEEN_LINES = 10


def check(subject: ExportSubject, request: ExportRequest) -> str:
    if (quant := request.quant) is not None and quant not in _DTYPES:
        raise InputError(
            f"--quant '{quant}' is not one of {', '.join(_DTYPES)}, which --to merged takes."
            f"{did_you_mean(quant, _DTYPES) or ' Smaller types need --to gguf.'}"
        )
    if subject.learned_images:
        subject.show_images()
    # The Hub may fail to give these files, which should show before the weights are read.
    companions.processor_files(subject)
    return ""


def size(subject: ExportSubject, request: ExportRequest) -> int:
    return sum(tensor.nbytes for tensor in _CheckpointLayout(subject, request.quant).tensors().values())


def write(subject: ExportSubject, request: ExportRequest) -> ExportResult:
    folder, source, layout = request.staging, subject.source, _CheckpointLayout(subject, request.quant)
    if subject.merge.unties:
        notify("the head no longer equals the embedding, so the export stores both, which keeps it exact.")
    atomic.write_json(folder / "config.json", config_file(source, subject.merged_config(), layout.dtype))
    companions.write_code_and_processors(subject, folder)
    companions.write_generation_config(subject, folder)
    companions.write_tokenizer(subject, folder)
    write_shards(folder, layout.tensors())

    say("reading the export back")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
        reloaded = ModelSource(str(folder), None, config, source.trust_remote_code, sees=source.sees)
        written = complete_checkpoint(reloaded)
    except (InputError, OSError, ValueError) as error:
        raise verification_error(f"it does not load: {first_line(error)}") from error
    _require_towers_copied(subject.base.stored, written)
    image, image_limits = processor.read_back(subject, folder)
    require_exact(agreement := compare(subject, config, written.tensors, is_stochastic=True, image=image))
    commands, limits = serving.commands_for_model(subject, request)
    quant = next((x for x in _DTYPES if _DTYPES[x] == layout.dtype), None)
    return ExportResult(agreement, commands, quant, [*companions.limits(subject), *image_limits, *limits])


def _require_towers_copied(base: StoredModel, written: StoredModel) -> None:
    """Checks the base's tensors that the model does not use, such as a tower that it left out. `compare` skips them."""
    for key in base.unused:
        before, after = base.on_disk[key], written.on_disk.get(key)
        if after is None or after.shape != before.shape:
            raise verification_error(f"it lacks the base's '{key}'")
        for one, other in zip(before.blocks(), after.blocks(), strict=True):
            # The tensors are compared as bytes, since NaN equals nothing.
            if not torch.equal(*(x.to(after.dtype).contiguous().view(torch.uint8) for x in (one, other))):
                raise verification_error(f"its '{key}' is not the base's")


class _CheckpointLayout:
    """Lays the merged tensors out like the base's checkpoint: the same keys, the same splits and the same dtypes."""

    def __init__(self, subject: ExportSubject, quant: str | None) -> None:
        self._base, self._stored, self._merged = subject.base, subject.base.stored, subject.merge.tensors()
        sizes = Counter[torch.dtype]()
        for tensor in self._stored.tensors.values():
            sizes[tensor.dtype] += tensor.shape.numel() * tensor.dtype.is_floating_point
        self._main_dtype = sizes.most_common(1)[0][0]
        self.dtype = self._main_dtype if quant is None else _DTYPES[quant]
        for name in subject.trained_weights & self._merged.keys():
            dtype = self._dtype_for(name, self._base.stored_dtype(name))
            self._merged[name] = stochastically_rounded(name, self._merged[name], dtype)
        # One group may be hundreds of keys, as experts are, and they are written one after another.
        self._last_group = functools.lru_cache(maxsize=1)(self._converted)

    def tensors(self) -> dict[str, Blockwise]:
        found: dict[str, Blockwise] = {}
        # A head that has become a tensor of its own is in none of the base's groups.
        new = [KeyGroup(names=[name]) for name in self._merged if name not in self._stored.tensors]
        for group in (*self._stored.groups.values(), *new):
            if names := [name for name in group.names if name in self._merged]:
                dtype = self._dtype_for(names[0], self._base.stored_dtype(names[0]))
                found |= {key: _cast(key, tensor, dtype) for key, tensor in self._on_disk(group, names).items()}
        for key in self._stored.unused:
            tensor = self._stored.on_disk[key]
            found.setdefault(key, _cast(key, tensor, self._dtype_for(key, tensor.dtype)))
        return found

    def _dtype_for(self, name: str, stored: torch.dtype) -> torch.dtype:
        """A tensor that the checkpoint or the model keeps wider than the rest stays so."""
        is_kept = any(part in name for part in modules_kept_in_fp32(self._base.meta_model, in_fp16=True))
        if not stored.is_floating_point or (stored == torch.float32 and is_kept):
            return stored
        return self.dtype if stored == self._main_dtype or self.dtype.itemsize > stored.itemsize else stored

    def _on_disk(self, group: KeyGroup, names: list[str]) -> Mapping[str, Blockwise]:
        stored, merged = self._stored, {name: self._merged[name] for name in names}
        if group.keys and all(merged[name] is stored.tensors[name] for name in names):
            return {key: stored.on_disk[key] for key in group.keys}
        if group.keys and group.converter is None:
            return {next(iter(group.keys)): merged[names[0]]}
        empty = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in merged.items()}
        shapes = stored.as_on_disk(empty)
        if len(shapes) == 1 and next(iter(shapes.values())) is empty[names[0]]:
            return dict.fromkeys(shapes, merged[names[0]])

        def blocks(key: str) -> Iterator[Tensor]:
            return split(self._last_group(*names)[key])

        return {key: Blockwise(x.shape, torch.float32, functools.partial(blocks, key)) for key, x in shapes.items()}

    def _converted(self, *names: str) -> dict[str, Tensor]:
        return self._stored.as_on_disk({name: self._merged[name](torch.float32) for name in names})


def _cast(key: str, tensor: Blockwise, dtype: torch.dtype) -> Blockwise:
    def blocks() -> Iterator[Tensor]:
        for block in tensor.blocks():
            cast = block.to(dtype)
            if cast is not block and not cast.isfinite().all() and (cast.isinf() & block.isfinite()).any():
                largest, name = block.abs().max().item(), str(dtype).removeprefix("torch.")
                raise TrainingError(f"'{key}' holds {largest:.3g}, which overflows {name}. Pass --quant bf16 or f32.")
            yield cast

    return Blockwise(tensor.shape, dtype, blocks)


def write_shards(folder: Path, tensors: Mapping[str, Blockwise]) -> list[Path]:
    """Writes the tensors in files of up to 5 GB, with an index if there are several, as transformers does."""
    total, done, last_line = sum(x.nbytes for x in tensors.values()), 0, time.monotonic()

    def with_progress(tensor: Blockwise) -> Iterator[Tensor]:
        nonlocal done, last_line
        yield from tensor.blocks()
        done += tensor.nbytes
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"written {in_units(done)} of {in_units(total)}")

    shards: list[dict[str, Blockwise]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if size and size + tensor.nbytes > _SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][key] = replace(tensor, blocks=functools.partial(with_progress, tensor))
        size += tensor.nbytes
    numbered = {f"model-{x:05}-of-{len(shards):05}.safetensors": shard for x, shard in enumerate(shards, 1)}
    by_name = numbered if len(shards) > 1 else {"model.safetensors": shards[0]}
    for name, shard in by_name.items():
        write_tensors_in_order(folder / name, shard)
    if len(shards) > 1:
        weight_map = {key: name for name, shard in by_name.items() for key in shard}
        atomic.write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return [folder / name for name in by_name]
