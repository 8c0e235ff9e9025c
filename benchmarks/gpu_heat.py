"""One trainer's timed steps in the GPU race. It imports nothing of anytune's, which a peer's environment lacks."""

import gc
import json
import math
import random
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any, Self

import torch

from benchmarks.task import Setting
from benchmarks.turns import Turns

RANK, ALPHA, LR = 16, 32, 2e-4
IGNORED = -100
# Rows use only so many token ids, which gives a random model something to learn.
_TOKEN_IDS = 300
# As in GSM8K: a row's length varies by 28%, and its last 58% are labels.
_CHAT_SPREAD, _CHAT_LABELS = 0.28, 0.58

# A row's token ids, and its labels.
Row = tuple[list[int], list[int]]
# Makes the update of the step with this index. Returns the loss and the gradient's norm, as floats or tensors.
Step = Callable[[int], tuple[Any, Any]]


@dataclass(frozen=True)
class Heat:
    # A folder with a model and a tokenizer.
    model: str
    device: str
    precision: str
    quantize: str
    # Rows a step, and their mean length.
    rows: int
    length: int
    is_chat: bool
    warm_up_steps: int
    steps: int
    setting: Setting
    # The keys of a recipe that VARIANTS set.
    method: str = "lora"
    dropout: float = 0.0
    targets: str = "all-linear"

    @classmethod
    def parse(cls, line: str) -> Self:
        keys = json.loads(line)
        return cls(**keys | {"setting": Setting(**keys["setting"])})

    @property
    def target_modules(self) -> str | list[str]:
        return self.targets if self.targets == "all-linear" else self.targets.split(",")

    def step_rows(self) -> list[list[Row]]:
        """Each step has new rows. Chats have uneven lengths and an untrained prompt; other rows have neither."""
        draw = random.Random(0)

        def row() -> Row:
            length = max(2, round(self.length * draw.lognormvariate(0, _CHAT_SPREAD))) if self.is_chat else self.length
            ids = draw.choices(range(3, _TOKEN_IDS), k=length)
            prompt = max(1, round(length * (1 - _CHAT_LABELS))) if self.is_chat else 1
            return ids, [IGNORED] * prompt + ids[prompt:]

        return [[row() for _ in range(self.rows)] for _ in range(self.warm_up_steps + self.steps)]


@dataclass(frozen=True)
class Outcome:
    # How the trainer ran: a peer's setting, or anytune's plan.
    setting: str
    # Of each step, with the warm-up's first.
    seconds: list[float]
    losses: list[float]
    first_grad_norm: float
    # What tensors took and what the allocator held, from the first step on. None where the device does not count.
    peak_bytes: int | None
    reserved_bytes: int | None


@torch.no_grad()
def set_start(model: Any) -> None:
    """The same A matrices for all trainers, whose names sort alike. Each B starts at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, a in sorted(model.named_parameters()):
        if ".lora_A." in name:
            a.copy_((torch.rand(a.shape, generator=generator) * 2 - 1) / math.sqrt(a.shape[1]))


def free_memory() -> None:
    # A model lies in reference cycles, which anytune's loader may have frozen.
    gc.unfreeze()
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()


def _measure(heat: Heat, step: Step, setting: str) -> Outcome:
    device = torch.device(heat.device)
    backend, seconds, results = torch.get_device_module(device), [], []
    if counts_memory := hasattr(backend, "reset_peak_memory_stats"):
        backend.empty_cache()
        backend.reset_peak_memory_stats(device)
    for index in range(heat.warm_up_steps + heat.steps):
        started = time.perf_counter()
        results.append(step(index))
        backend.synchronize()
        seconds.append(time.perf_counter() - started)
    peaks = (backend.max_memory_allocated(), backend.max_memory_reserved()) if counts_memory else (None, None)
    return Outcome(setting, seconds, [float(loss) for loss, _ in results], float(results[0][1]), *peaks)


def serve(turns: Turns, packages: list[str], prepare: Callable[[Heat], tuple[Step, str]]) -> None:
    """Run each heat that comes on standard input. The reply has no outcome if the heat does not fit in memory."""
    versions = {name: version(name) for name in ("torch", "transformers", *packages)}
    for line in sys.stdin:
        heat = Heat.parse(line)
        try:
            outcome = asdict(_measure(heat, *prepare(heat)))
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, MemoryError) or "out of memory" in str(error).lower()):
                raise
            outcome = None
        free_memory()
        turns.send({"outcome": outcome, "versions": versions})
