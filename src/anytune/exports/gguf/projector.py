"""The `mmproj` file, from which llama.cpp runs a model's vision tower and projector, with any adapter merged in."""

from pathlib import Path, PurePath
from typing import Any

from anytune.errors import InputError
from anytune.exports.gguf.files import (
    DEFAULT_QUANT,
    NATIVE_QUANTS,
    GgmlType,
    TensorInfo,
    dtype_read_from,
    read_back,
    require_own_rounding,
    write_file,
)
from anytune.exports.gguf.images import ImageHandling, image_handling
from anytune.exports.gguf.projector_layout import tower_placements, tower_settings
from anytune.exports.merging import stochastically_rounded
from anytune.exports.subject import ExportSubject
from anytune.models.adapters.full_weights import tower_parameters
from anytune.models.gguf_families import why_no_projector
from anytune.models.loading.stored import Blockwise
from anytune.notices import notify

PROJECTOR_FILE = "mmproj.gguf"


def show_images_if_possible(subject: ExportSubject) -> None:
    """Gives the subject its tower if llama.cpp can run that. A run without images goes on if the tower is of no use."""
    if why_no_projector(subject.source):
        return
    try:
        subject.show_images()
    except InputError as error:
        if subject.learned_images:
            raise
        notify(f"no {PROJECTOR_FILE} is written. {error}")


def handling_of(subject: ExportSubject) -> ImageHandling | None:
    """None if the export is text only."""
    return image_handling(subject.source, subject.encoder.image_template) if subject.image_probe else None


def text_only_limits(subject: ExportSubject) -> list[str]:
    source = subject.source
    if subject.image_probe or source.text_config is source.config:
        return []
    reason = why_no_projector(source) or "the model's processor, chat template or tower is not fit for images"
    advice = " For the images that it learned, use --to merged." if subject.learned_images else ""
    return [f"this GGUF is text only, and will not read images: {reason}.{advice}"]


def projector_quant(quant: str) -> str:
    """A tower is small and loses much by quantising, so it stays in 16 bits at least."""
    return quant if quant in ("f32", "bf16") else DEFAULT_QUANT


def projector_size(subject: ExportSubject) -> int:
    """The most bytes that the file takes."""
    return 4 * sum(x.numel() for x in tower_parameters(subject.source.meta_model()).values())


class Projector:
    """Writes the file, and reads its weights back for `compare`."""

    def __init__(self, subject: ExportSubject, handling: ImageHandling, path: Path, quant: str) -> None:
        self._subject, self._path, self._placements = subject, path, tower_placements(subject.source)
        kind, file_type = NATIVE_QUANTS[projector_quant(quant)]
        self._index = {
            name: TensorInfo(x.shape, GgmlType.F32 if x.needs_fp32 else kind)
            for x in self._placements.values()
            for name in x.names
        }
        self._shapes = {name: x.shape for name, x in self._index.items()}
        self._metadata: dict[str, Any] = {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "general.name": PurePath(subject.source.name).name,
            "general.file_type": int(file_type),
            **tower_settings(subject.source, self._shapes),
            **{f"clip.vision.{key}": value for key, value in handling.settings.items()},
        }

    def write(self) -> dict[str, Blockwise]:
        """Returns the weights that the file gives, by transformers' names."""
        subject, placements, weights = self._subject, self._placements, self._subject.merge.tensors()
        for name in subject.trained_weights & placements.keys():
            dtype = dtype_read_from(self._index[placements[name].names[0]].kind)
            weights[name] = stochastically_rounded(name, weights[name], dtype)
        blocks = (block for name, x in placements.items() for block in x.stored(weights[name]))
        write_file(self._path, self._metadata, self._index, blocks)

        file, expected = read_back(self._path, self._metadata, self._shapes), subject.expected(subject.reference.deltas)
        # Adding an offset rounds, which `compare` does not know. So those weights are checked here instead.
        offset = {name: x for name, x in placements.items() if x.offset}
        require_own_rounding(file, (block for name, x in offset.items() for block in x.stored(expected[name])))
        return {name: weights[name] if x.offset else x.restored(file) for name, x in placements.items()}
