"""Runs a model's own vision tower and projector, one image at a time, so that features depend on nothing else."""

import functools
from collections.abc import Iterator, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from inspect import signature
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn

from anytune.errors import TrainingError
from anytune.hardware.device import describe, send
from anytune.images.cache import FeatureCache
from anytune.images.processor import Processor
from anytune.images.spans import ImageSpan
from anytune.model_types import CausalLM
from anytune.models.fused.features import Features
from anytune.models.linears import adopt, compute_of, matmul_dtype, tower_linears
from anytune.models.towers import tower_layers, vision_towers
from anytune.nn.instances import evaluating, extend, running_device
from anytune.nn.tower import C_ATTENTION, TowerLayer, has_c_attention
from anytune.ops.image_layout import ImageLayout
from anytune.version import __version__

# The model's arguments that mark the placeholders among a row's tokens.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# The processor works on at most so many images at once, each in a thread.
_MOST_THREADS = 8


class Vision:
    """The processor and the tower of a loaded model."""

    def __init__(self, model: CausalLM, processor: Processor, device: torch.device) -> None:
        """`device` is where the model will run. Its weights may not be there yet."""
        self._model, self.processor = model, processor
        self._towers = nn.ModuleList(vision_towers(model).values())
        # Only training and evaluation set this. What a server or a chat is shown never reaches the disk.
        self.cache: FeatureCache | None = None
        # Why the fused layers cannot take this model's images, once a self-test has found that.
        self.why_not_fused = ""
        adopt(self._towers, compute_of(model))
        for layer in tower_layers(model):
            extend(layer, TowerLayer)
        if not compute_of(model).reference and has_c_attention(describe(device), self._dtype):
            for tower in (x for x in self._towers if isinstance(x, transformers.PreTrainedModel)):
                tower.set_attn_implementation(C_ATTENTION)

    def features(self, layout: ImageLayout, known: MutableMapping[str, Tensor]) -> Features:
        """The features of a batch's placeholders. `known` has those of some images, by digest, and gains the rest."""
        wanted = {block.span.image.digest: block.span for block in layout.blocks}
        known.update(self._of_images([span for digest, span in wanted.items() if digest not in known]))
        parts = [known[x.span.image.digest].narrow(0, x.first_feature, len(x.computed)) for x in layout.blocks]
        return Features(layout.places, torch.cat(parts))

    def _of_images(self, spans: list[ImageSpan]) -> Iterator[tuple[str, Tensor]]:
        is_frozen, missing = not any(x.requires_grad for x in self._towers.parameters()), []
        cache = self.cache if is_frozen else None
        for span in spans:
            if cache and (found := cache.get(self._key(span))) is not None:
                yield span.image.digest, send(found, self._device)
            else:
                missing.append(span)
        for span, inputs in self._processed(missing):
            with evaluating(self._towers) if is_frozen else nullcontext():
                features = self._run_tower(span, inputs)
            if cache:
                cache.put(self._key(span), features)
            yield span.image.digest, features

    def _processed(self, spans: list[ImageSpan]) -> Iterator[tuple[ImageSpan, dict[str, Tensor]]]:
        """Each image's inputs. Threads make a few at a time, between the tower's passes, which need the same cores."""
        size = min(torch.get_num_threads(), _MOST_THREADS)
        for some in (spans[start : start + size] for start in range(0, len(spans), size)):
            with ThreadPoolExecutor(len(some)) as threads:
                inputs = list(threads.map(self.processor.inputs, ([span.image] for span in some)))
            yield from zip(some, inputs, strict=True)

    def _run_tower(self, span: ImageSpan, inputs: dict[str, Tensor]) -> Tensor:
        run: Any = self._model.base_model.get_image_features
        output = run(**{x: self._sent(inputs[x]) for x in signature(run).parameters if x in inputs}, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.cat(
            [(x if isinstance(x, Tensor) else torch.cat(list(x))).flatten(0, -2) for x in levels], dim=1
        )
        if len(features) != span.feature_count:
            raise TrainingError(
                f"The tower gives {len(features):,} features for an image of {span.width:,} x {span.height:,} pixels, "
                f"and the processor {span.feature_count:,} tokens. Check processor_args, and the model's own files."
            )
        return features

    def own_arguments(self, input_ids: Tensor, spans: Sequence[ImageSpan]) -> dict[str, Tensor]:
        """What the model's own `forward` takes for one row with these images. `input_ids` is [1, tokens]."""
        inputs, is_image = self.processor.inputs([span.image for span in spans]), torch.zeros_like(input_ids)
        for run in (run for span in spans for run in span.placeholders):
            is_image[:, run.start : run.stop] = 1
        arguments = {name: is_image if name in TOKEN_TYPES else self._sent(x) for name, x in inputs.items()}
        del arguments["attention_mask"]
        # The model would take a placeholder that it has sampled for one more image's.
        is_stray = (input_ids == self.processor.placeholder_id) & (is_image == 0)
        return arguments | {"input_ids": input_ids.masked_fill(is_stray, 0)}

    @property
    def _device(self) -> torch.device:
        return running_device(self._model.get_input_embeddings())

    @property
    def _dtype(self) -> torch.dtype:
        return matmul_dtype(self._model.get_decoder())

    def _sent(self, x: Tensor) -> Tensor:
        return send(x.to(self._dtype) if x.is_floating_point() else x, self._device)

    def _key(self, span: ImageSpan) -> str:
        compute = compute_of(self._model)
        arithmetic = (
            self._device.type,
            compute.precision,
            compute.int16,
            compute.reference,
            torch.get_float32_matmul_precision(),
        )
        return xxhash.xxh3_128_hexdigest(repr((self._digest, arithmetic, span.image.digest)).encode())

    @functools.cached_property
    def _digest(self) -> str:
        """A hash of the processor, the tower's weights and the code that runs them."""
        processor, config = self.processor.image_processor, self._model.config
        settings = type(processor).__name__, processor.to_json_string(), self.processor.args, config.to_json_string()
        digest = xxhash.xxh3_128(repr((__version__, transformers.__version__, settings)).encode())
        for tensor in self._towers.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def vision_of(model: CausalLM) -> Vision | None:
    """None if the model was loaded without its vision tower."""
    return vars(model).get("vision")


def features_of(
    model: CausalLM, layout: ImageLayout | None, known: MutableMapping[str, Tensor] | None = None
) -> Features | None:
    """None if the batch computes no placeholder."""
    return known_vision(model).features(layout, {} if known is None else known) if layout and layout.blocks else None


def known_vision(model: CausalLM) -> Vision:
    vision = vision_of(model)
    assert vision is not None, "a job with images loads the tower"
    return vision


def cache_features(model: CausalLM, max_bytes: int) -> None:
    """Have a frozen tower's features kept on disk, if the model has one."""
    if (vision := vision_of(model)) is not None and max_bytes:
        vision.cache = FeatureCache(max_bytes)


def narrow_tower_weights(model: CausalLM) -> list[str]:
    """The names of the tower's weights that may be stored in 16 bits under fp32 compute: those inside its layers.

    A tower casts its pixels to the dtype of its first weights.
    """
    return [f"{name}.weight" for name in layer_linears(model)]


def layer_linears(model: CausalLM) -> dict[str, nn.Module]:
    """The linear layers inside the tower's layers, which leaves out its embedding and its projector."""
    inside = {module for layer in tower_layers(model) for module in layer.modules()}
    return {name: linear for name, linear in tower_linears(model).items() if linear in inside}
