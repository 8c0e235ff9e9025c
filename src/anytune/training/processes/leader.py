"""The stepper that a run sees when it has several processes. Each call becomes one in all of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from anytune.data.batching import share_out_rows
from anytune.data.examples import Example, labels_in
from anytune.inference.scoring import ROWS_AT_A_TIME
from anytune.models.loading.stored import Blockwise, split
from anytune.notices import notify
from anytune.planner.parallelism import rows_by_process
from anytune.training.processes.member import Member
from anytune.training.processes.team import Team
from anytune.training.processes.worker import Worker
from anytune.training.stepper import Stepper, StepResult, Stored

# A round of evaluation has the rows of so many steps, and takes about as long as one. A stop waits for its end.
_STEPS_IN_A_ROUND = 3


class Leader(Worker):
    def lead(self, team: Team, weight_bytes: Sequence[int]) -> None:
        self._team, self._weight_bytes, self._peaks = team, weight_bytes, [0] * team.size
        self._upcoming: tuple[list[Example], list[list[Example]]] = [], self._share_out([])
        self._result_kind = "weight"

    @property
    def can_save(self) -> bool:
        return not self.sharded or self._team.is_at_hand

    def step(self, number: int, examples: Sequence[Example], lr: float, upcoming: Sequence[Example] = ()) -> StepResult:
        shares = self._upcoming[1] if self._upcoming[0] == list(examples) else self._share_out(examples)
        self._upcoming, targets = (list(upcoming), self._share_out(upcoming)), labels_in(examples)
        pairs = zip(shares, self._upcoming[1], strict=True)
        return self._on_each(Worker.step_on_share, [(number, now, lr, later, targets) for now, later in pairs])[0]

    def mean_loss(self, examples: Sequence[Example], before_each: Callable[[], None] = lambda: None) -> float:
        size, batch_size = self._team.size, self._team.member.recipe.batch_size
        total, most = 0.0, min(_STEPS_IN_A_ROUND * max(batch_size, size), ROWS_AT_A_TIME * size)
        for start in range(0, len(examples), most):
            before_each()
            shares = self._share_out(examples[start : start + most])
            total += sum(self._on_each(Worker.loss_of_share, [(share,) for share in shares]))
        if not torch.tensor(total).isfinite() and self._team.each(Member.upcast)[0]:
            return self.mean_loss(examples, before_each)
        return total / labels_in(examples)

    def fault_in(self, examples: Sequence[Example]) -> str:
        if not self.network.is_sharded:
            return super().fault_in(examples)
        faults = self._on_each(Stepper.fault_in, [(examples,), *[([],)] * (self._team.size - 1)])
        return faults[0] or next(filter(None, faults), "")

    def peak_bytes(self) -> int:
        return max(super().peak_bytes(), *self._peaks)

    def processes(self) -> list[dict[str, Any]]:
        figures = zip(self._weight_bytes, [super().peak_bytes(), *self._peaks[1:]], strict=True)
        return [{"frozen_bytes": frozen, "peak_bytes": peak} for frozen, peak in figures]

    def moments(self) -> Stored:
        stored = dict(super().moments())
        for key, own in stored.items():
            name, _, kind = key.rpartition(".")
            if name in self.sharded and own.shape:
                stored[key] = self._gathered(name, kind, own)
        return stored

    def restore(self, moments: Iterable[tuple[str, Tensor]], scaling: Mapping[str, Any]) -> None:
        for key, value in moments:
            pieces = self._pieces(key.rpartition(".")[0], value)
            self._on_each(Stepper.restore, [([(key, piece)], scaling) for piece in pieces])
        self._on_each(Stepper.restore, [([], scaling)] * self._team.size)

    def copy_of_weights(self, stored: Iterable[tuple[str, Tensor]] | None = None) -> Stored:
        if stored is None:
            whole = {name: x.detach().to("cpu", copy=True) for name, x in self.replicated.items()}
            self._team.each(Member.keep_best)
        else:
            whole = {}
            for name, value in stored:
                if name in self.sharded:
                    self._team.each_with(Member.keep_best, [({name: x},) for x in self._pieces(name, value)])
                else:
                    whole[name] = value
        return {**whole, **self._sharded("best")}

    def take_weights(self, copy: Stored) -> None:
        """Nothing runs on a sharded model after this, so its pieces need only be saved from the copy."""
        super().take_weights({name: copy[name] for name in self.replicated})
        self._result_kind = "best"

    def sharded_weights(self) -> dict[str, Blockwise]:
        return self._sharded(self._result_kind)

    def compare_replicas(self) -> None:
        if not self._team.is_at_hand:
            return
        digests = self._team.each(Member.digest)
        if others := [str(rank) for rank, digest in enumerate(digests) if digest != digests[0]]:
            notify(
                f"the weights of process {', '.join(others)} had drifted from those of process 0, as they may on "
                "devices of different kinds. They take its weights, which are the ones that are saved."
            )
            self._team.each(Member.match_leader)

    def _share_out(self, examples: Sequence[Example]) -> list[list[Example]]:
        return share_out_rows(examples, self._team.size, self.workspace.packing, self.workspace.planner.footprint.costs)

    def _on_each(self, method: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        replies = self._team.each_with(Member.on_worker, [(method, *own) for own in arguments])
        self._peaks = [peak for _, peak in replies]
        return [result for result, _ in replies]

    def _sharded(self, kind: str) -> dict[str, Blockwise]:
        return {name: self._gathered(name, kind, self.parameters[name]) for name in self.sharded}

    def _gathered(self, name: str, kind: str, own: Tensor | Blockwise) -> Blockwise:
        """Each process sends its piece only when the tensor is read."""
        length = own.shape[0] * len(self.sharded[name]) // len(self.parameters[name])
        return Blockwise(
            torch.Size((length, *own.shape[1:])),
            own.dtype,
            lambda: split(torch.cat(self._team.each(Member.piece, name, kind))),
        )

    def _pieces(self, name: str, value: Tensor) -> list[Tensor]:
        """Of a weight or one of its moments, by rank."""
        if name not in self.sharded or not value.shape:
            return [value] * self._team.size
        rows = len(self.sharded[name])
        lengths = [len(value) * own // rows for own in rows_by_process(rows, self._team.size)]
        # A view would be pickled with all of its storage.
        return [piece.clone() for piece in value.split(lengths)]
