"""The collectives that training uses, over torch.distributed."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anytune.errors import InputError, TrainingError, first_line
from anytune.hardware.collectives import backend_for, gloo_listening_at
from anytune.hardware.device import Device
from anytune.notices import notify
from anytune.planner.parallelism import BUCKET_BYTES
from anytune.training.processes.meeting import Seat

# A death is told over the links, so this need only outlast the slowest process's share of a step.
_TIMEOUT = timedelta(hours=2)
_SECONDS_FOR_AN_ABORT = 10
_SIGNS_OF_A_LOSS = ("gloo", "connection closed", "connection reset", "nccl", "xccl")


def tells_of_another_process(error: BaseException) -> bool:
    """gloo's errors have no class of their own."""
    is_told = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS_OF_A_LOSS)
    return is_told or isinstance(error, dist.DistError)


def cause_of(error: BaseException) -> str:
    """NCCL's first line only says where it failed."""
    _, _, last = str(error).partition("Last error:")
    return ": ".join([first_line(error), *(line.rstrip(". ") for line in last.strip().splitlines()[:1])])


class Group:
    def __init__(self, seat: Seat, device: Device, address: str) -> None:
        """`address` is this machine's, as the others reach it."""
        self.rank, self.size, self.device, self.backend = seat.rank, seat.size, device.torch_device, backend_for(device)
        self._aborting, self._lock = threading.Thread(target=self._abort, daemon=True), threading.Lock()
        self._is_default = not dist.is_initialized()
        if not (self._is_default or seat.launcher):
            raise InputError("processes cannot be used after torch.distributed has been set up. Use torchrun instead.")
        with gloo_listening_at(address):
            if self._is_default:
                place: dict[str, Any] = {"store": seat.store(), "rank": seat.rank, "world_size": seat.size}
                dist.init_process_group(self.backend, timeout=_TIMEOUT, **place)
            self.handle: Any = dist.group.WORLD if self._is_default else dist.new_group(None, _TIMEOUT, self.backend)

    def check(self) -> None:
        total = self.summed(torch.tensor(self.rank + 1.0, device=self.device)).item()
        if total != self.size * (self.size + 1) / 2:
            raise TrainingError(f"{self.backend} added the numbers from 1 to {self.size} up to {total}.")

    def summed(self, tensor: Tensor) -> Tensor:
        """In place."""
        dist.all_reduce(tensor, group=self.handle)
        return tensor

    def largest(self, number: int) -> int:
        dist.all_reduce(tensor := torch.tensor(number, device=self.device), dist.ReduceOp.MAX, self.handle)
        return int(tensor)

    def copied_from(self, rank: int, tensor: Tensor) -> Tensor:
        """In place. It goes as bytes, since a back end knows only some dtypes."""
        dist.broadcast(tensor.detach().view(-1).view(torch.uint8), rank, self.handle)
        return tensor

    def sum_each(self, tensors: Sequence[Tensor]) -> None:
        """In place, with small ones sent together."""
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                self.summed(bucket[0])
                continue
            parts = self.summed(torch.cat([x.reshape(-1) for x in bucket])).split([x.numel() for x in bucket])
            torch._foreach_copy_(bucket, [part.view(x.shape) for part, x in zip(parts, bucket, strict=True)])

    def abort(self) -> None:
        """From any thread. A GPU would wait for a dead process for ever, while gloo sees its connection close."""
        if self.backend == "gloo":
            return
        with self._lock:
            if self._aborting.ident is None:
                self._aborting.start()
        # NCCL's abort can itself wait for the others, and torch gives it the whole of the group's timeout.
        self._aborting.join(_SECONDS_FOR_AN_ABORT)

    def _abort(self) -> None:
        with suppress(RuntimeError):
            self.handle.abort()

    def close(self) -> None:
        if self._aborting.is_alive():
            notify(f"{self.backend} does not shut down, and keeps its hold on the GPU until this process ends.")
            return
        with suppress(RuntimeError, ValueError):
            dist.destroy_process_group(None if self._is_default else self.handle)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket
