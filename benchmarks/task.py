"""What a peer is handed through files, so that it needs neither anytune nor anytune's versions of any library."""

import argparse
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

# How each differs from the default recipe.
VARIANTS: dict[str, dict[str, Any]] = {
    "lora": {},
    "dropout": {"dropout": 0.05},
    "subset": {"targets": "q_proj,v_proj"},
    "dora": {"method": "dora"},
}


@dataclass(frozen=True)
class Setting:
    """How a peer runs a step. None of it changes what is learned."""

    # Per micro-batch.
    rows: int = 1
    padding_free: bool = False
    autocast: bool = False
    checkpointing: bool = False
    # TRL: transformers' loop over the experts, in place of its grouped matmul.
    eager_experts: bool = False
    # Unsloth on a CPU, and PEFT in the GPU race: torch.compile on each layer.
    compile: bool = False
    # Unsloth on a CPU: frozen weights in bf16.
    bf16_storage: bool = False
    # Unsloth on a GPU: checkpointing that keeps each layer's input on the host.
    offload: bool = False
    # TRL's GRPO: transformers' continuous batching, in place of `generate`.
    continuous_batching: bool = False
    # TRL: an fp32 base, where the device's best dtype has 16 bits.
    fp32: bool = False
    # TRL after anytune.speed_up.
    speed_up: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """The inverse of `str`."""
        rows, *switches = text.replace("-", "_").split(",")
        known = [field.name for field in dataclasses.fields(cls)[1:]]
        if not rows.isdecimal() or int(rows) < 1 or set(switches) - set(known):
            names = ", ".join(known).replace("_", "-")
            raise ValueError(f"'{text}' should be the rows per micro-batch, then after commas any of: {names}")
        return cls(int(rows), **dict.fromkeys(switches, True))

    @property
    def switches(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is True]

    def __str__(self) -> str:
        return ",".join([str(self.rows), *self.switches]).replace("_", "-")


def scattered(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The reward of a race. It costs nothing, and differs within each group, so that anytune skips no completion."""
    return [float(sum(ids)) for ids in completion_ids]


def parse_setting(text: str) -> Setting:
    try:
        return Setting.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


@dataclass(frozen=True)
class Task:
    model: str
    revision: str | None
    device: str
    precision: str
    quantize: str
    rank: int
    alpha: float
    dropout: float
    dora: bool
    # A safetensors file with the starting A of each adapted module, by the module's name. Each B starts at zero.
    adapter: str
    lr: float
    weight_decay: float
    max_grad_norm: float
    has_experts: bool
    batch_size: int
    # Every step's rows, in order: their input_ids and labels, or for DPO their prompt_ids, chosen_ids and rejected_ids.
    # A row with images also has its messages, and its images' paths.
    rows: list[dict[str, Any]]
    setting: Setting = dataclasses.field(default_factory=Setting)
    # The `precision` of anytune.speed_up, where the setting has it.
    speed_up_precision: str | None = None
    # DPO's; None for SFT.
    beta: float | None = None
    # For GRPO, whose rows are prompts as messages: the completions of each prompt, and their most tokens.
    generations: int | None = None
    max_new_tokens: int | None = None
    # The image processor's settings; None for rows of text.
    processor_args: dict[str, Any] | None = None

    @property
    def has_images(self) -> bool:
        return self.processor_args is not None

    @classmethod
    def read(cls, path: Path) -> Self:
        keys = json.loads(path.read_text(encoding="utf-8"))
        return cls(**keys | {"setting": Setting(**keys["setting"])})
