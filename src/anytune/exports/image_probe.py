"""A chat about a generated image, on which an export is compared with the trained model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from anytune.data.conversations import IMAGE_MARK, Conversation, RowError, Turn
from anytune.data.encoder import Encoder
from anytune.errors import InputError
from anytune.images.files import data_url, generated_image
from anytune.models.loading.source import ModelSource
from anytune.models.vision import TOKEN_TYPES

# The arguments of a model's own `forward` for one row.
Inputs = dict[str, Tensor]

QUESTION = "What does this image show?"
_ANSWER = "Patches of red, green and blue, which blend into each other from left to right."
# A wide image has the fewest tiles. These sides are multiples of every family's patches.
_SIZE = 896, 224


def image_inputs(encoder: Encoder, source: ModelSource, opening: Sequence[Turn]) -> Inputs:
    """The chat as `encoder` writes it, with the pixels that the processor of `source` makes."""
    # A processor that resizes nothing may take only the tower's own size.
    resizes = getattr(source.processor.image_processor, "do_resize", True)
    side = None if resizes else getattr(source.config.vision_config, "image_size", None)
    image = generated_image(*((side, side) if side else _SIZE))
    question = Turn("user", IMAGE_MARK + QUESTION, images=(data_url(image.read()),))
    try:
        prompt = encoder.prompt(Conversation((*opening, question)), set())
    except RowError as error:
        raise InputError(f"A chat about an image cannot be written for '{source.name}': {error}.") from error
    ids = torch.tensor([[*prompt.input_ids, *encoder.tokenizer(_ANSWER, add_special_tokens=False)["input_ids"]]])
    is_image, inputs = ids == source.processor.placeholder_id, source.processor.inputs([image])
    del inputs["attention_mask"]
    inputs |= {name: is_image.long() for name in TOKEN_TYPES if name in inputs}
    # What a model predicts inside an image is never used.
    return inputs | {"input_ids": ids, "logits_to_keep": (~is_image[0]).nonzero()[:, 0]}
