"""One process's part in a step. Every process ends it with the same sums, and so decides alike."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from anytune.data.batching import MicroBatch as Rows
from anytune.data.collating import CollatedBatch, collate
from anytune.data.examples import Example
from anytune.hardware.device import wait_for
from anytune.inference.passes import Passes
from anytune.inference.scoring import micro_batches
from anytune.nn.blocks import PrefixKVCache
from anytune.planner.workspace import Workspace
from anytune.training.processes.group import Group
from anytune.training.stepper import Settings, Stepper, StepResult

_IDLE_ROW = Example("", [1, 2], [1, 2])


class Worker(Stepper):
    def __init__(self, workspace: Workspace, settings: Settings, group: Group, check: Callable[[], None]) -> None:
        """`check` raises once another process has been lost."""
        self._group, self._check, self._targets = group, check, 0
        self._next_share: Sequence[Example] = ()
        trained = {name: x for name, x in workspace.network.model.named_parameters() if x.requires_grad}
        # The optimiser sees this process's piece of each as a plain parameter.
        self.sharded = {name: x for name, x in trained.items() if hasattr(x, "to_local")}
        pieces = {name: nn.Parameter(x.to_local().detach()) for name, x in self.sharded.items()}
        super().__init__(workspace, settings, trained | pieces)
        self._idle = collate(Rows([], [_IDLE_ROW], [0], [len(_IDLE_ROW)]), self.device).tensors

    @property
    def replicated(self) -> dict[str, nn.Parameter]:
        return {name: x for name, x in self.parameters.items() if name not in self.sharded}

    def step_on_share(
        self, number: int, share: Sequence[Example], lr: float, upcoming: Sequence[Example], targets: int
    ) -> StepResult:
        """`targets` are those of all shares."""
        self._targets, self._next_share = targets, upcoming
        return Stepper.step(self, number, share, lr)

    @torch.no_grad()
    def loss_of_share(self, share: Sequence[Example]) -> float:
        """The sum over its targets, with dropout off."""
        self.network.model.eval()
        passes = Passes(self.network, before_each=self._check)

        def summed() -> float:
            return self._summed_loss(passes, list(micro_batches(self.workspace, share))).item()

        return self.workspace.run("an evaluation", summed)

    def _dropout_key(self, index: int) -> int:
        self._check()
        return index * self._group.size + self._group.rank

    def _summed_loss(self, passes: Passes, batches: Sequence[CollatedBatch]) -> Tensor:
        """Every pass gathers sharded weights from all processes, so those with fewer run idle ones."""
        idle = self._group.largest(len(batches)) - len(batches) if self.network.is_sharded else 0
        total = passes.summed_loss(batches) if batches else torch.zeros((), device=self.device)
        for _ in range(idle):
            loss = self.network.summed_loss(self._idle, 1.0, passes.recompute, PrefixKVCache(None, holds=False))
            if loss.requires_grad:
                loss.backward(torch.zeros_like(loss))
        for name, parameter in self.sharded.items():
            if parameter.grad is not None:
                self.parameters[name].grad, parameter.grad = parameter.grad.to_local(), None
        return total

    def _over_all_processes(self, total: Tensor, examples: Sequence[Example]) -> tuple[Tensor, int]:
        parameters = list(self.replicated.values())
        unreached = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        reached = total.new_ones(len(parameters))
        for index in unreached:
            parameters[index].grad, reached[index] = torch.zeros_like(parameters[index]), 0
        self._group.sum_each([total, reached, *(x.grad for x in parameters if x.grad is not None)])
        if self._next_share:
            self._batches(self._next_share)
        # A GPU's collective is only queued, and raises nothing if it is aborted. Its sums must then change no weight.
        wait_for(self.device)
        self._check()
        if unreached:
            # As in one process, the optimiser passes over a weight that no row has reached.
            for parameter, processes in zip(parameters, reached.tolist(), strict=True):
                parameter.grad = parameter.grad if processes else None
        return total, self._targets

    def _grad_norm(self) -> Tensor:
        def norm(parameters: Sequence[Tensor]) -> Tensor:
            return torch.nn.utils.get_total_norm([x.grad for x in parameters if x.grad is not None]).to(self.device)

        whole = norm(list(self.replicated.values()))
        if not self.sharded:
            return whole
        return (whole.square() + self._group.summed(norm([self.parameters[x] for x in self.sharded]).square())).sqrt()
