"""The memory and arithmetic that a vision tower adds to a step. Its weights count with the model's."""

import math
from dataclasses import dataclass

from anytune.images.families import vision_family
from anytune.images.processor import values_in_a_patch
from anytune.images.spans import ImageLoad
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.linears import features, tower_linears
from anytune.models.towers import in_vision_tower, tower_layers
from anytune.models.vision import layer_linears

# A processor holds about so many fp32 copies of an image's pixels.
_PIXEL_COPIES = 4
# A layer's own code holds so many values of its MLP's width, and of its own, for each patch.
_MLP_COPIES, _STREAM_COPIES = 3, 8
# A layer that is recomputed for backward holds this many times what its forward pass does.
_IN_BACKWARD = 2.5
# Attention's arithmetic grows with the square of the patches in a tile, and is about this share at 1,024.
_ATTENTION_SHARE = 0.25


@dataclass(frozen=True)
class TowerSize:
    images: ImageLoad
    trains: bool
    # The bytes that the largest image's pass takes, and those that stay for each token of a micro-batch.
    pass_bytes: int
    token_bytes: float
    # The arithmetic of a forward pass, for each patch.
    patch_flops: float

    @classmethod
    def of(cls, meta_model: CausalLM, lora: Lora, images: ImageLoad, size: int) -> "TowerSize":
        """`size` is the bytes of a value in the compute dtype."""
        config, family = meta_model.config.vision_config, vision_family(meta_model.config)
        layers = tower_layers(meta_model)
        shapes = [features(x) for x in (layer_linears(meta_model) or tower_linears(meta_model)).values()]
        width, widest = min(inner for _, inner in shapes), max(out for out, _ in shapes)
        trains = any(in_vision_tower(meta_model, name) for name in lora.trained_tensors())

        pixels = 4 * _PIXEL_COPIES * values_in_a_patch(config)
        layer = size * (_MLP_COPIES * widest + _STREAM_COPIES * width) * (_IN_BACKWARD if trains else 1)
        mask = (size + 1) * images.largest * bool(family and family.masks_pairs)
        # A projector may read any layer's output, so all of them stay until it has.
        inputs = size * width * len(layers)
        outputs = inputs * hasattr(meta_model.config, "vision_feature_layer")
        # An image's features exist by themselves, joined with the others', and in the stream.
        levels = 1 + len(getattr(config, "deepstack_visual_indexes", ()))
        kept = 3 * size * levels * meta_model.get_input_embeddings().weight.shape[1]
        return cls(
            images,
            trains,
            pass_bytes=int(images.largest * (pixels + layer + mask + outputs)),
            token_bytes=kept + trains * images.per_token * (inputs + pixels / _PIXEL_COPIES),
            patch_flops=2 * sum(map(math.prod, shapes)) * (1 + _ATTENTION_SHARE),
        )

    def with_decoder(self, activations: int, live_tokens: int) -> int:
        """The peak of a step whose decoder alone has these `activations`.

        The decoder's buffers stay allocated between passes, so the tower's come on top.
        """
        return int(activations + self.pass_bytes + live_tokens * self.token_bytes)

    def flops(self, rows: float, is_cached: bool) -> float:
        """The arithmetic for so many rows. A tower that trains also runs each layer again, and then backward."""
        patches = rows * self.images.per_row
        return self.patch_flops * (
            3 * patches if self.trains else min(patches, self.images.distinct) if is_cached else patches
        )
