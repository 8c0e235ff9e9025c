"""Loads the models to serve. Runs on one base share its weights, and the base is served too."""

import copy
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from anytune.data.conversations import IMAGE_MARK, Conversation, Turn
from anytune.errors import InputError
from anytune.hardware.memory import free_bytes
from anytune.images.files import data_url, generated_image
from anytune.images.spans import ImageLoad, ImageSpan
from anytune.inference.engine.scheduler import Engine
from anytune.inference.trained_model import TrainedModel
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.vision import vision_of
from anytune.notices import notify
from anytune.planner.generation import tokens_that_fit
from anytune.planner.tower import TowerSize
from anytune.runs.record import REPORT_FILE

# The context of a model that names none.
_LONGEST_ROW = 1 << 17
_LEAST_ROW = 256
_OF_THE_BASE = ("trust_remote_code", "precision", "device", "kernels")


@dataclass(frozen=True)
class Served:
    # The name that requests use.
    name: str
    trained: TrainedModel
    engine: Engine
    is_base: bool
    # The model's share of the free memory.
    spare_bytes: int
    # Why the model cannot be given images, in whole sentences; "" if it can.
    why_no_images: str
    # A browser sends no API key when it follows a link, so a report's address cannot be guessed instead.
    report_key: str = field(default_factory=secrets.token_urlsafe)

    @property
    def report(self) -> Path | None:
        return file if not self.is_base and (file := self.trained.home / REPORT_FILE).is_file() else None

    def has_memory_for(self, image: ImageSpan) -> bool:
        """Whether the tower's pass over this image fits in the model's share."""
        model, size = self.trained.source.meta_model(), self.trained.precision.compute.itemsize
        return TowerSize.of(model, Lora(), ImageLoad(image.patches), size).pass_bytes <= self.spare_bytes


def with_bases(names: Sequence[str], overrides: Mapping[str, Any]) -> list[TrainedModel]:
    """The named models, after the base of each adapter. No weights load."""
    named, bases = [TrainedModel(name, overrides) for name in dict.fromkeys(names)], list[TrainedModel]()
    for trained in named:
        is_offered = any(x.adapter is None and x.base_key[:2] == trained.base_key[:2] for x in (*named, *bases))
        if not is_offered:
            keys = {
                key: getattr(trained.recipe, key) for key in ("revision", "quantize", "rope_scaling", "processor_args")
            }
            keys |= {key: overrides[key] for key in _OF_THE_BASE if key in overrides}
            # A folder that holds both a base and an adapter always opens with the adapter.
            if (base := TrainedModel(trained.source.name, keys)).adapter is None:
                bases.append(base)
    return [*bases, *named]


def _sharing_weights(model: CausalLM) -> CausalLM:
    """A copy of the modules with the same memory. An adapter gives a parameter other memory, and never writes to it."""
    tensors: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    tensors |= {id(x): nn.Parameter(x.data, x.requires_grad) for x in model.parameters()}
    if vision := vision_of(model):
        tensors[id(vision.processor)] = vision.processor
    return copy.deepcopy(model, tensors)


def _names(models: Sequence[TrainedModel]) -> list[str]:
    """Each model's Hub id or the name of its folder; or the whole path, where folders have the same name."""
    short = [path.resolve().name if (path := Path(x.name).expanduser()).exists() else x.name for x in models]
    counts = Counter(short)
    return [name if counts[name] == 1 else trained.name for name, trained in zip(short, models, strict=True)]


def _ask_for_tower(trained: TrainedModel) -> str:
    """Have the tower load with the model if it can. Returns why the model cannot be given images, or ""."""
    if reason := trained.encoder.why_no_images:
        return f"{reason[0].upper()}{reason[1:]}."
    question = Turn("user", f"{IMAGE_MARK}?", images=(data_url(generated_image(64, 64).read()),))
    try:
        # A run whose template has no place for an image gets the tower too, and so still shares its base's weights.
        trained.use_tower()
        trained.request("A chat with an image", Conversation((question,)), 1, set())
    except InputError as error:
        return str(error)
    return ""


def _load_base(sharing: Sequence[TrainedModel], may_lack_tower: bool) -> tuple[CausalLM, str]:
    """The base of these models, and why it has been loaded without the tower that they asked for, or ""."""
    try:
        return sharing[0].load_base(), ""
    except InputError as error:
        if not (may_lack_tower and sharing[0].source.sees):
            raise
        reason = str(error)
    # Only the tower's weights may be missing. Any other fault is raised again.
    for trained in sharing:
        trained.source = trained.source.without_tower
    return sharing[0].load_base(), reason


def _load(models: Sequence[TrainedModel]) -> dict[TrainedModel, str]:
    """Load each base once. Returns why each model cannot be given images, or ""."""
    with_adapted_tower = {trained for trained in models if trained.source.sees}
    reasons, by_base = {x: _ask_for_tower(x) for x in models}, dict[tuple[str, ...], list[TrainedModel]]()
    for trained in models:
        by_base.setdefault(trained.base_key, []).append(trained)
    for sharing in by_base.values():
        base, reason = _load_base(sharing, with_adapted_tower.isdisjoint(sharing))
        for trained in sharing:
            trained.network(base if trained is sharing[-1] else _sharing_weights(base))
            reasons[trained] = reasons[trained] or reason
    return reasons


def load_all(models: Sequence[TrainedModel]) -> list[Served]:
    why_no_images = _load(models)
    spare, served = free_bytes(models[0].device) // len(models), []
    for name, trained in zip(_names(models), models, strict=True):
        context, network = trained.source.context_length or _LONGEST_ROW, trained.network()
        if (longest := min(context, tokens_that_fit(network.model, network.packing == "flat", spare))) < context:
            if longest < _LEAST_ROW:
                raise InputError("No memory is left for a KV cache. Serve fewer models, or pass --quantize nf4.")
            notify(f"the free memory limits '{name}' to {longest:,} of the {context:,} tokens of its context.")
        is_base = trained.adapter is None and not trained.is_full_run
        if (reason := why_no_images[trained]) and not trained.encoder.why_no_images:
            notify(f"'{name}' is served for text alone. {reason}")
        served.append(Served(name, trained, trained.engine(longest, spare_bytes=spare), is_base, spare, reason))
    return served
