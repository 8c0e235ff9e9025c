"""A race's figures: stored as JSON, and printed."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

OURS, TRL, UNSLOTH, SPED_UP = "anytune", "TRL + PEFT", "Unsloth", "+ speed_up"
# The relative difference between two trainers' losses that rounding explains.
# int16 is held to fp32's: its matmuls err by a few parts in 10,000, and a mean over many tokens by less.
LOSS_TOLERANCE = {"fp32": 1e-3, "int16": 1e-3, "fp16": 2e-2, "bf16": 2e-2}


@dataclass(frozen=True)
class Finisher:
    name: str
    setting: str
    # The arithmetic of its matmuls with frozen weights.
    precision: str
    versions: dict[str, str]
    # Of each timed step.
    seconds: list[float]
    # The warm-up's comes first.
    losses: list[float]
    peak_bytes: int
    predicted_bytes: int | None
    # What the timed steps' necessary matmuls take in its arithmetic. Only for anytune does a shared prefix count once.
    # None with images, since it leaves out the tower.
    limit_seconds: float | None

    @property
    def label(self) -> str:
        return f"{self.name}, {self.precision}"


@dataclass(frozen=True)
class Result:
    workload: dict[str, Any]
    device: str
    threads: int
    # In the timed steps' rows, whether or not a trainer computes them all.
    tokens: int
    # FLOP/s by precision.
    matmul_rates: dict[str, float]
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

    def _loss_gaps(self) -> list[tuple[float, float]]:
        """Each loss's relative difference from the first peer's, with the difference that is allowed."""
        peer, gaps = self.peers[0], []
        for other in (each for each in self.finishers if each is not peer):
            allowed = max(LOSS_TOLERANCE[each.precision] for each in (peer, other))
            gaps += [(abs(a - b) / max(abs(a), 1e-9), allowed) for a, b in zip(peer.losses, other.losses, strict=True)]
        return gaps

    @property
    def losses_agree(self) -> bool:
        return all(gap <= allowed for gap, allowed in self._loss_gaps())

    def __str__(self) -> str:
        return "\n".join([*self._conditions(), *self._table(), *self._verdicts()])

    def _conditions(self) -> list[str]:
        work = "{name}: {model}, quantize {quantize}, {steps} steps of {batch_size} rows".format(**self.workload)
        work += "".join(f", {key} {value}" for key, value in self.workload.get("changes", {}).items())
        lines = [f"{self.device}, {self.threads} threads", f"{work}, {self.tokens:,} tokens"]
        for each in self.finishers:
            lines.append(f"{each.label} ({each.setting}): " + ", ".join(map(" ".join, each.versions.items())))
            if each.name == UNSLOTH and self.device.startswith("cpu"):
                lines.append("  On a CPU, Unsloth runs transformers + PEFT with a chunked loss, not its GPU kernels.")
        rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in self.matmul_rates.items())
        return lines + [f"The limits are at {rates}"] * bool(rates)

    def _table(self) -> list[str]:
        rows = [(x.label, self._cells(x)) for x in self.finishers]
        lines = [("", list(rows[0][1])), *((label, list(cells.values())) for label, cells in rows)]
        return [f"{label:<18}" + "".join(f"{x:>11}" for x in cells) for label, cells in lines]

    def _cells(self, x: Finisher) -> dict[str, str]:
        cells = {"tokens/s": f"{self.speed(x):,.0f}", "peak MiB": f"{x.peak_bytes / 2**20:,.0f}"}
        if limit := x.limit_seconds:
            cells |= {"limit": f"{self.tokens / limit:,.0f}", "of limit": f"{limit / sum(x.seconds):.0%}"}
        else:
            cells["s a step"] = f"{sum(x.seconds) / len(x.seconds):.2f}"
        return cells | {"first loss": f"{x.losses[0]:.4f}", "last loss": f"{x.losses[-1]:.4f}"}

    def rival_of(self, finisher: Finisher) -> Finisher:
        """The peer that its speed is told against: the one that `speed_up` changed, or else the faster."""
        return next(x for x in self.peers if x.name == TRL) if finisher.name == SPED_UP else self.faster_peer

    def _verdicts(self) -> list[str]:
        lines = []
        for ours in (each for each in self.finishers if each not in self.peers):
            peer = self.rival_of(ours)
            ratios = [theirs / mine for mine, theirs in zip(ours.seconds, peer.seconds, strict=True)]
            memory = " and ".join(f"{ours.peak_bytes / x.peak_bytes:.2f} times {x.name}'s" for x in self.peers)
            lines.append(
                f"Ratio: {ours.name} in {ours.precision} has {self.speed(ours) / self.speed(peer):.2f} times the "
                f"tokens/s of {peer.name} (steps from {min(ratios):.2f} to {max(ratios):.2f}); its memory is {memory}"
            )
            if predicted := ours.predicted_bytes:
                error = predicted / ours.peak_bytes - 1
                lines.append(f"  Predicted peak: {predicted / 2**20:,.0f} MiB, {error:+.0%} from the measured one")
        gap, allowed = max(self._loss_gaps(), key=lambda pair: pair[0] / pair[1])
        return [
            *lines,
            f"The losses {'agree' if self.losses_agree else 'DO NOT AGREE'}: the largest relative difference in any "
            f"step is {gap:.1e}, and {allowed:.0e} is allowed",
        ]
