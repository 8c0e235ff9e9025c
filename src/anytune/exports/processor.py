"""The image processor of a `merged` or `peft` export: its files gain the run's `processor_args`, and are read back."""

import json
from dataclasses import replace
from pathlib import Path

import torch

from anytune.data.encoder import Encoder
from anytune.errors import InputError, first_line
from anytune.exports.image_probe import Inputs, image_inputs
from anytune.exports.subject import ExportSubject
from anytune.exports.verification import verification_error
from anytune.images.files import EncodedImage, generated_image
from anytune.images.processor import Processor
from anytune.models.loading.companion_files import processor_files_with
from anytune.runs import atomic

# Small, wide and large, since many settings act only beyond some size or shape.
_SIZES = ((56, 56), (1344, 448), (1792, 1792))


def save_args(subject: ExportSubject, folder: Path) -> None:
    for name, values in processor_files_with(subject.companions, subject.source.processor_args).items():
        atomic.write_json(folder / name, values)


def read_back(subject: ExportSubject, folder: Path) -> tuple[Inputs | None, list[str]]:
    """The chat about an image as the export's own tokenizer and processor write it, and that processor's limits."""
    if (expected := subject.reference.image) is None:
        return None, []
    args, limits = subject.source.processor_args or {}, []
    export = replace(subject.source, name=str(folder), commit=None, processor_args=None)
    try:
        if not _are_alike(export.processor, subject.source.processor):
            is_saved = all(getattr(export.processor.image_processor, key, None) == x for key, x in args.items())
            export = replace(export, processor_args=args)
            if not (is_saved and _are_alike(export.processor, subject.source.processor)):
                raise verification_error("its processor does not treat an image as training did")
            limits.append(
                "transformers' processor for this family ignores settings that are saved with it. anytune applies "
                f"them; other programs must pass {json.dumps(args)} with each image."
            )
        found = image_inputs(Encoder(export.tokenizer(), model=export), export, subject.trained.opening())
    except InputError as error:
        raise verification_error(f"it cannot be given an image: {first_line(error)}") from error
    if not torch.equal(found["input_ids"], expected["input_ids"]):
        raise verification_error("it does not write a chat about an image as training did")
    return found, limits


def _are_alike(one: Processor, other: Processor) -> bool:
    for size in _SIZES:
        image = generated_image(*size)
        ours, theirs = _inputs(one, image), _inputs(other, image)
        if ours.keys() != theirs.keys() or not all(torch.equal(x, theirs[name]) for name, x in ours.items()):
            return False
    return True


def _inputs(processor: Processor, image: EncodedImage) -> Inputs:
    """Empty if the processor refuses the image's size."""
    try:
        processor.expansion(image, "an image")
    except InputError:
        return {}
    return processor.inputs([image])
