"""A model's own processor, which turns an image into the text of its tokens and into its tower's inputs."""

import copy
import inspect
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from anytune.errors import InputError, did_you_mean, first_line
from anytune.images.families import vision_family
from anytune.images.files import EncodedImage, ImageError, decode
from anytune.images.spans import ImageSpan
from anytune.model_types import ModelConfig, Tokenizer

# The options of an image processor that decide the form of its result, on which the tower relies.
_RESERVED = {"return_tensors", "data_format", "input_data_format", "device", "return_row_col_info"}
_MOST_KEPT = 4096
_NEEDS_TORCHVISION = (
    "transformers' processor for this model's images needs torchvision. Run: pip install 'anytune[torchvision]'"
)


class Expansion(NamedTuple):
    """What the processor writes in place of the chat template's image token."""

    text: str
    # The span of the text's tokens from its first special token to its last, as if they started a row.
    span: ImageSpan


class Processor:
    def __init__(
        self, folder: Path, config: ModelConfig, tokenizer: Tokenizer, saved: Mapping[str, Any], args: Mapping[str, Any]
    ) -> None:
        """`saved` is the processor_config.json in `folder`, and `args` the recipe's. The tokenizer may gain tokens."""
        family = vision_family(config)
        assert family is not None
        self._config, self.args, self._tokenizer = config, dict(args), tokenizer
        try:
            self._own = _images_only(family.processor, _image_processor(folder, args), tokenizer, saved)
        except InputError:
            raise
        except Exception as error:  # Each processor checks its settings and its tokenizer in its own way.
            if "torchvision" in str(error).lower():
                raise InputError(_NEEDS_TORCHVISION) from error
            raise InputError(f"The processor in '{folder}' cannot be read: {first_line(error)}.") from error
        # The token that a chat template writes for an image, and the one whose embedding a feature replaces.
        self.image_token: str = self._own.image_token
        self.placeholder_id: int = config.image_token_id
        self.placeholder: str = tokenizer.convert_ids_to_tokens(self.placeholder_id) or ""
        # By an image's digest, and by its size.
        self._known: dict[str | tuple[int, int], Expansion] = {}

    @property
    def image_processor(self) -> Any:
        return self._own.image_processor

    def expansion(self, image: EncodedImage, name: str) -> Expansion:
        """Decodes the image, and raises ImageError if it is of no use. Its tokens depend on nothing but its size."""
        if (known := self._known.get(image.digest)) is None:
            pixels = decode(image.read(), name)
            known = self._known.get(pixels.size) or self._processed(pixels, name)
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            self._known[image.digest] = self._known[pixels.size] = known
        return Expansion(known.text, replace(known.span, image=image))

    def _processed(self, pixels: Any, name: str) -> Expansion:
        try:
            outputs = self._process([pixels], return_text_replacement_offsets=True)
        except (ValueError, TypeError, ArithmeticError, RuntimeError, LookupError) as error:
            what = f"{name}, of {pixels.width:,} x {pixels.height:,} pixels"
            raise ImageError(f"the model's processor refuses {what}: {first_line(error)}") from error
        return self._expansion_of(outputs, pixels.size)

    def _expansion_of(self, outputs: Mapping[str, Any], size: tuple[int, int]) -> Expansion:
        ids, added = outputs["input_ids"][0].tolist(), self._tokenizer.added_tokens_decoder
        if self.placeholder_id not in ids:
            raise InputError(f"The model's processor writes no token {self.placeholder_id}, which its config names.")
        # White space at either end may share a token with the text beside it.
        special = [index for index, token in enumerate(ids) if token in added and added[token].content.strip()]
        ids, offset, runs = ids[special[0] : special[-1] + 1], 0, []
        for token, run in itertools.groupby(ids):
            length = len(list(run))
            runs += [(offset, length)] * (token == self.placeholder_id)
            offset += length
        vision = self._config.vision_config
        grid = outputs["image_grid_thw"][0, 1:] // vision.spatial_merge_size if "image_grid_thw" in outputs else ()
        patches = outputs["pixel_values"].numel() // values_in_a_patch(vision)
        span = ImageSpan(EncodedImage.of(b""), *size, 0, len(ids), tuple(runs), tuple(map(int, grid)), patches)
        return Expansion(outputs["text_replacement_offsets"][0][0]["replacement"], span)

    def inputs(self, images: Sequence[EncodedImage]) -> dict[str, Tensor]:
        """The model's arguments for a row that has just these images."""
        return dict(self._process([image.pixels() for image in images]))

    def _process(self, pixels: list[Any], **options: Any) -> Any:
        # Some processors have defaults of their own, which would win over the image processor's settings.
        options["images_kwargs"] = {name: x for name, x in self.args.items() if hasattr(self.image_processor, name)}
        text = self.image_token * len(pixels)
        return self._own(images=[pixels], text=[text], add_special_tokens=False, return_tensors="pt", **options)


def values_in_a_patch(vision: ModelConfig) -> int:
    """Qwen's towers take an image as a video of two frames."""
    return int(3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2)


def _image_processor(folder: Path, args: Mapping[str, Any]) -> Any:
    found = transformers.AutoImageProcessor.from_pretrained(folder, **copy.deepcopy(args))
    known = sorted(found.valid_kwargs.__annotations__.keys() - _RESERVED)
    if unknown := [name for name in args if name not in known]:
        raise InputError(
            f"processor_args has '{unknown[0]}', which {type(found).__name__} does not take."
            f"{did_you_mean(unknown[0], known)} It takes {', '.join(known)}."
        )
    return found


def _images_only(name: str, image_processor: Any, tokenizer: Tokenizer, saved: Mapping[str, Any]) -> Any:
    """A processor of this class without its parts for audio and video, which would need further packages."""
    own: Any = getattr(transformers, name)

    class ImagesOnly(own):
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> None:
            pass

    parts = dict.fromkeys(own.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    settings = {key: x for key, x in saved.items() if key in inspect.signature(own.__init__).parameters}
    return ImagesOnly(**settings | parts)
