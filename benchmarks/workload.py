"""What every trainer in a race is asked to do."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from anytune.data.examples import IGNORED, Example, Unit
from anytune.errors import InputError
from anytune.hardware.precision import choose_precision, dtype_name
from anytune.models.adapters.lora import new_lora
from anytune.models.experts import holds_experts
from anytune.recipe.files import make_recipe
from anytune.training import job
from benchmarks.task import Task

# Each name's defaults for the race's flags.
NAMED: dict[str, dict[str, Any]] = {
    "chat": {"batch_size": 8},
    "chat-nf4": {"batch_size": 8, "quantize": "nf4"},
    "intents": {"batch_size": 16},
    "pairs": {"batch_size": 4},
    "long": {"batch_size": 1, "max_length": 4096, "peer_checkpointing": True},
    "images": {
        "batch_size": 4,
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "processor_args": {"do_image_splitting": False},
    },
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    data: str
    quantize: str
    batch_size: int
    max_length: int | None
    # Timed steps. One more comes first, to warm up.
    steps: int
    device: str
    memory_limit: str | None = None
    precision: str = "auto"
    # The warm-up's rows keep only this many tokens, for every trainer alike.
    warm_up_tokens: int | None = None
    system: str | None = None
    # Keys of the recipe, for one of VARIANTS.
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For rows with images: the processor's settings, and a folder that stands in for the user's cache of features.
    processor_args: dict[str, Any] | None = None
    feature_cache: str | None = None

    @property
    def flags(self) -> str:
        """anytune's flags for speed and memory, where they are not its defaults."""
        changed = {"memory_limit": self.memory_limit, "precision": self.precision != "auto" and self.precision}
        return ", ".join(f"{key} {value}" for key, value in changed.items() if value) or "defaults"

    def checked_job(self, out: str) -> job.Job:
        """anytune's default recipe, in the file's order at a constant rate. Peers take rows and settings from it."""
        keys = {"model": self.model, "data": self.data, "quantize": self.quantize, "device": self.device}
        keys |= {"batch_size": self.batch_size, "max_length": self.max_length, "max_steps": self.steps + 1}
        # A long text is cut, so that each step has one row of the named length.
        keys |= {
            "long_text": "cut",
            "precision": self.precision,
            "shuffle": False,
            "schedule": "constant",
            "warmup_steps": 0,
            "out": out,
            "system": self.system,
            "processor_args": self.processor_args,
        } | self.changes
        if self.memory_limit is not None:
            keys["memory_limit"] = self.memory_limit
        checked = job.check(make_recipe(None, keys))
        if self.warm_up_tokens is not None:
            if checked.recipe.objective != "sft":
                raise InputError("--warm-up-tokens would cut a pair's prompt in two different places.")
            rows = list(checked.splits.training)
            rows[: self.batch_size] = [_tail(row, self.warm_up_tokens) for row in rows[: self.batch_size]]
            checked = dataclasses.replace(checked, splits=dataclasses.replace(checked.splits, training=rows))
        return checked

    def step_rows(self, checked: job.Job) -> list[list[Example]]:
        """The rows of the warm-up, and of each timed step."""
        rows, size = checked.splits.training, self.batch_size * checked.splits.unit_size
        return [rows[step * size : (step + 1) * size] for step in range(self.steps + 1)]

    def peer_task(self, checked: job.Job, folder: Path) -> Task:
        recipe, adapter = checked.recipe, folder / "start.safetensors"
        if recipe.objective not in ("sft", "dpo", "grpo"):
            raise InputError(f"The rows call for {recipe.objective}, and only sft, dpo and grpo are raced.")
        start = new_lora(checked.meta_model, list(checked.start.modules), recipe.rank, recipe.alpha, recipe.seed)
        save_file({name: weights.a for name, weights in start.modules.items()}, adapter)
        rows = list(map(_for_peer, checked.splits.training_units[: (self.steps + 1) * self.batch_size]))
        if self.processor_args is not None:
            lines = Path(self.data).read_bytes().splitlines()
            rows = [row | json.loads(line) for row, line in zip(rows, lines, strict=True)]
        return Task(
            model=checked.source.name,
            revision=checked.source.commit,
            device=str(checked.device.torch_device),
            precision=dtype_name(choose_precision(checked.device).compute),
            quantize=recipe.quantize,
            rank=recipe.rank,
            alpha=recipe.alpha,
            adapter=str(adapter),
            lr=recipe.peak_lr,
            weight_decay=recipe.weight_decay,
            max_grad_norm=recipe.max_grad_norm,
            dropout=recipe.dropout,
            dora=recipe.method == "dora",
            has_experts=any(map(holds_experts, checked.meta_model.modules())),
            batch_size=self.batch_size,
            rows=rows,
            beta=recipe.beta,
            generations=recipe.generations if recipe.objective == "grpo" else None,
            max_new_tokens=recipe.max_new_tokens,
            processor_args=self.processor_args,
        )


def _for_peer(unit: Unit) -> dict[str, Any]:
    """A row as the collator of TRL's SFTTrainer takes it, a pair as that of its DPOTrainer does, or a prompt."""
    if task := unit[0].task:
        asked = task["prompt"]
        return {"prompt": [{"role": "user", "content": asked}] if isinstance(asked, str) else asked}
    if len(unit) == 1:
        return {"input_ids": unit[0].input_ids, "labels": unit[0].labels}
    chosen, rejected = ([label for label in row.labels if label != IGNORED] for row in unit)
    return {"prompt_ids": unit[0].input_ids[: unit[0].first_label], "chosen_ids": chosen, "rejected_ids": rejected}


def _tail(row: Example, tokens: int) -> Example:
    """A chat's targets are at its end. Nothing predicts the new first token, so its label is dropped."""
    return dataclasses.replace(row, input_ids=row.input_ids[-tokens:], labels=[-100, *row.labels[-tokens:][1:]])
