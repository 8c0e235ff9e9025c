"""The GPU race's figures for one model and one workload: stored as JSON, and printed."""

import functools
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.gpu_heat import Heat, Outcome
from benchmarks.results import LOSS_TOLERANCE, OURS


@dataclass
class Contest:
    device: str
    shape: str
    workload: str
    heat: Heat
    # All by the trainer's name. A trainer has an outcome for each of its settings.
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    versions: dict[str, dict[str, str]] = field(default_factory=dict)

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Of each step, without padding."""
        return [sum(len(ids) for ids, _ in rows) for rows in self.heat.step_rows()]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"tokens": self.tokens}

    def speed(self, outcome: Outcome) -> float:
        """Tokens a second in the median timed step, which a late compilation does not spoil."""
        rates = [tokens / seconds for tokens, seconds in zip(self.tokens, outcome.seconds, strict=True)]
        return statistics.median(rates[self.heat.warm_up_steps :])

    def _gaps(self, theirs: Outcome) -> list[float]:
        """Relative differences from anytune: in the first gradient's norm, and then in each loss."""
        (ours,) = self.outcomes[OURS]
        pairs = [(ours.first_grad_norm, theirs.first_grad_norm), *zip(ours.losses, theirs.losses, strict=True)]
        return [abs(a - b) / abs(a) for a, b in pairs]

    @property
    def _peers(self) -> list[tuple[str, Outcome]]:
        return [(name, x) for name, outcomes in self.outcomes.items() if name != OURS for x in outcomes]

    @property
    def is_sound(self) -> bool:
        """Whether anytune ran, and every peer that ran learned the same. With dropout, each has its own masks."""
        if OURS not in self.outcomes or self.heat.dropout:
            return OURS in self.outcomes
        return all(gap <= LOSS_TOLERANCE[self.heat.precision] for _, x in self._peers for gap in self._gaps(x))

    def __str__(self) -> str:
        heat = self.heat
        title = (
            f"{self.shape}, quantize {heat.quantize}, {self.workload}: {heat.steps} steps of {heat.length}-token rows"
        )
        header = "tokens/s", "on average", "warm-up s", "peak GiB", "held GiB", "first loss", "last loss", "grad norm"
        lines = [f"\n{title}, after {heat.warm_up_steps}", " " * 14 + "".join(f"{x:>11}" for x in header)]
        lines += [self._row(name, x) for name, outcomes in self.outcomes.items() for x in outcomes]
        lines += [f"  {name} FAILED: {failure}" for name, failure in self.failures.items()]
        return "\n".join(lines + (self._verdicts() if OURS in self.outcomes and self._peers else []))

    def _row(self, name: str, outcome: Outcome) -> str:
        warm = self.heat.warm_up_steps
        speeds = self.speed(outcome), sum(self.tokens[warm:]) / sum(outcome.seconds[warm:])
        cells = [*(f"{x:,.0f}" for x in speeds), f"{sum(outcome.seconds[:warm]):.1f}"]
        cells += [f"{x / 2**30:.2f}" if x else "" for x in (outcome.peak_bytes, outcome.reserved_bytes)]
        cells += [f"{x:.4f}" for x in (outcome.losses[0], outcome.losses[-1], outcome.first_grad_norm)]
        return f"  {name:<12}{''.join(f'{x:>11}' for x in cells)}  {outcome.setting}"

    def _verdicts(self) -> list[str]:
        (ours,), (name, best) = self.outcomes[OURS], max(self._peers, key=lambda peer: self.speed(peer[1]))
        memory = f", in {ours.peak_bytes / best.peak_bytes:.2f} times its memory" if best.peak_bytes else ""
        ratio = f"  Ratio: {self.speed(ours) / self.speed(best):.2f} times the tokens/s of {name}, the fastest peer"
        if self.heat.dropout:
            return [ratio + memory, "  The losses are not compared, since each trainer draws its own dropout masks"]
        norms, *losses = zip(*(self._gaps(x) for _, x in self._peers), strict=True)
        return [
            ratio + memory,
            f"  The losses {'agree' if self.is_sound else 'DO NOT AGREE'}: they differ by at most "
            f"{max(map(max, losses)):.1e} and the first gradient's norm by {max(norms):.1e}, and "
            f"{LOSS_TOLERANCE[self.heat.precision]:.0e} is allowed",
        ]
