"""A race's figures: stored as JSON, and printed."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

OURS, TRL, UNSLOTH, SPED_UP = "anytune", "TRL + PEFT", "Unsloth", "+ speed_up"
# The relative difference between two trainers' losses that rounding explains.
LOSS_TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 2e-2}


@dataclass(frozen=True)
class Finisher:
    name: str
    setting: str
    versions: dict[str, str]
    # Of each timed step.
    seconds: list[float]
    # The warm-up's comes first.
    losses: list[float]
    peak_bytes: int
    predicted_bytes: int | None
    # Necessary in the timed steps: of distinct prefixes for anytune, and of each row alone for the others.
    flops: float


@dataclass(frozen=True)
class Result:
    workload: dict[str, Any]
    device: str
    threads: int
    precision: str
    # In the timed steps' rows, whether or not a trainer computes them all.
    tokens: int
    matmul_rate: float
    # anytune comes first.
    finishers: list[Finisher]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, path: Path) -> Self:
        keys = json.loads(path.read_text(encoding="utf-8"))
        return cls(**keys | {"finishers": [Finisher(**each) for each in keys["finishers"]]})

    def speed(self, finisher: Finisher) -> float:
        return self.tokens / sum(finisher.seconds)

    @property
    def peers(self) -> list[Finisher]:
        return [each for each in self.finishers if each.name in (TRL, UNSLOTH)]

    @property
    def faster_peer(self) -> Finisher:
        return max(self.peers, key=self.speed)

    def _loss_gaps(self) -> list[float]:
        ours, *others = self.finishers
        return [abs(a - b) / max(abs(a), 1e-9) for x in others for a, b in zip(ours.losses, x.losses, strict=True)]

    @property
    def losses_agree(self) -> bool:
        return all(gap <= LOSS_TOLERANCE[self.precision] for gap in self._loss_gaps())

    def __str__(self) -> str:
        return "\n".join([*self._conditions(), *self._table(), *self._verdicts()])

    def _conditions(self) -> list[str]:
        work = "{name}: {model}, quantize {quantize}, {steps} steps of {batch_size} rows".format(**self.workload)
        work += "".join(f", {key} {value}" for key, value in self.workload.get("changes", {}).items())
        lines = [f"{self.device}, {self.threads} threads", f"{work}, {self.tokens:,} tokens"]
        for each in self.finishers:
            lines.append(f"{each.name} ({each.setting}): " + ", ".join(map(" ".join, each.versions.items())))
            if each.name == UNSLOTH and self.device.startswith("cpu"):
                lines.append("  On a CPU, Unsloth runs transformers + PEFT with a chunked loss, not its GPU kernels.")
        shared, alone = (self.tokens * self.matmul_rate / each.flops for each in self.finishers[:2])
        rate = f"{self.matmul_rate / 1e9:,.0f} GFLOP/s in {self.precision}"
        return [*lines, f"Limit at {rate}: {shared:,.0f} tokens/s sharing prefixes, {alone:,.0f} with each row alone"]

    def _table(self) -> list[str]:
        return [f"{'':<12}{'tokens/s':>10}{'peak MiB':>10}{'of limit':>10}{'first loss':>12}{'last loss':>11}"] + [
            f"{x.name:<12}{self.speed(x):>10,.0f}{x.peak_bytes / 2**20:>10,.0f}"
            f"{x.flops / self.matmul_rate / sum(x.seconds):>10.0%}{x.losses[0]:>12.4f}{x.losses[-1]:>11.4f}"
            for x in self.finishers
        ]

    def _verdicts(self) -> list[str]:
        lines, peer = [], self.faster_peer
        for ours in (each for each in self.finishers if each not in self.peers):
            ratios = [theirs / mine for mine, theirs in zip(ours.seconds, peer.seconds, strict=True)]
            memory = " and ".join(f"{ours.peak_bytes / x.peak_bytes:.2f} times {x.name}'s" for x in self.peers)
            lines.append(
                f"Ratio: {ours.name} has {self.speed(ours) / self.speed(peer):.2f} times the tokens/s of {peer.name}, "
                f"the fastest peer (steps from {min(ratios):.2f} to {max(ratios):.2f}); its memory is {memory}"
            )
            if predicted := ours.predicted_bytes:
                error = predicted / ours.peak_bytes - 1
                lines.append(f"Predicted peak: {predicted / 2**20:,.0f} MiB, {error:+.0%} from the measured one")
        return [
            *lines,
            f"The losses {'agree' if self.losses_agree else 'DO NOT AGREE'}: the largest relative difference in any "
            f"step is {max(self._loss_gaps()):.1e}, and {LOSS_TOLERANCE[self.precision]:.0e} is allowed",
        ]
