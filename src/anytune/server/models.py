"""Loads the models to serve. Runs on one base share its weights, and the base is served too."""

import copy
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from anytune.errors import InputError
from anytune.hardware.memory import free_bytes
from anytune.inference.engine.scheduler import Engine
from anytune.inference.trained_model import TrainedModel
from anytune.model_types import CausalLM
from anytune.notices import notify
from anytune.planner.generation import tokens_that_fit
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
    # A browser sends no API key when it follows a link, so a report's address cannot be guessed instead.
    report_key: str = field(default_factory=secrets.token_urlsafe)

    @property
    def report(self) -> Path | None:
        return file if not self.is_base and (file := self.trained.home / REPORT_FILE).is_file() else None


def with_bases(names: Sequence[str], overrides: Mapping[str, Any]) -> list[TrainedModel]:
    """The named models, after the base of each adapter. No weights load."""
    named, bases = [TrainedModel(name, overrides) for name in dict.fromkeys(names)], list[TrainedModel]()
    for trained in named:
        is_offered = any(x.adapter is None and x.base_key[:2] == trained.base_key[:2] for x in (*named, *bases))
        if not is_offered:
            keys = {key: getattr(trained.recipe, key) for key in ("revision", "quantize", "rope_scaling")}
            keys |= {key: overrides[key] for key in _OF_THE_BASE if key in overrides}
            # A folder that holds both a base and an adapter always opens with the adapter.
            if (base := TrainedModel(trained.source.name, keys)).adapter is None:
                bases.append(base)
    return [*bases, *named]


def _sharing_weights(model: CausalLM) -> CausalLM:
    """A copy of the modules with the same memory. An adapter gives a parameter other memory, and never writes to it."""
    tensors: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    tensors |= {id(x): nn.Parameter(x.data, x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, tensors)


def _names(models: Sequence[TrainedModel]) -> list[str]:
    """Each model's Hub id or the name of its folder; or the whole path, where folders have the same name."""
    short = [path.resolve().name if (path := Path(x.name).expanduser()).exists() else x.name for x in models]
    counts = Counter(short)
    return [name if counts[name] == 1 else trained.name for name, trained in zip(short, models, strict=True)]


def load_all(models: Sequence[TrainedModel]) -> list[Served]:
    keys, loaded = [trained.base_key for trained in models], dict[tuple[str, ...], CausalLM]()
    for index, (trained, key) in enumerate(zip(models, keys, strict=True)):
        if key not in loaded:
            loaded[key] = trained.load_base()
        trained.network(_sharing_weights(loaded[key]) if key in keys[index + 1 :] else loaded.pop(key))
    spare, served = free_bytes(models[0].device) // len(models), []
    for name, trained in zip(_names(models), models, strict=True):
        context, network = trained.source.context_length or _LONGEST_ROW, trained.network()
        if (longest := min(context, tokens_that_fit(network.model, network.packing == "flat", spare))) < context:
            if longest < _LEAST_ROW:
                raise InputError("No memory is left for a KV cache. Serve fewer models, or pass --quantize nf4.")
            notify(f"the free memory limits '{name}' to {longest:,} of the {context:,} tokens of its context.")
        is_base = trained.adapter is None and not trained.is_full_run
        served.append(Served(name, trained, trained.engine(longest, spare_bytes=spare), is_base))
    return served
