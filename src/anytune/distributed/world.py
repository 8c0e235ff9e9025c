"""The ranks of a job, and the collectives between them. With one rank, each collective returns what it was given.

JSON and checkpoints' tensors go over a gloo group on the CPU, whose waits a failure can interrupt. Gradients and
weights go over the devices' own back end.
"""

import json
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from anytune.distributed.watchdog import JobFinishedError, LostRankError, Watchdog
from anytune.errors import TrainingError
from anytune.hardware.collectives import backend_for, gloo_listening_at
from anytune.hardware.device import Device
from anytune.internals import foreach_copy_
from anytune.notices import notify
from anytune.planner.parallelism import BUCKET_BYTES

T = TypeVar("T")

# The watchdog notices a death, so this need only outlast the slowest rank's share of a step.
_DEVICE_TIMEOUT = timedelta(hours=2)
_POLL = timedelta(seconds=0.1)
_SECONDS_FOR_A_CAUSE, _SECONDS_TO_SHUT_DOWN = 3, 10
# gloo's errors have no class of their own.
_SIGNS_OF_A_LOST_RANK = ("gloo", "connection closed", "connection reset", "nccl", "xccl")


class World:
    """A job of one process. `ConnectedWorld` has several."""

    rank, size = 0, 1

    @property
    def is_rank_0(self) -> bool:
        return self.rank == 0

    @property
    def can_request(self) -> bool:
        """Whether the workers are still waiting in `on_rank_0`, and will answer a `request`."""
        return True

    def check(self) -> None:
        """Raise if another rank has failed or is gone."""

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Around work with collectives on the devices, so that a lost rank is named rather than waited for."""
        yield

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's JSON value, on every rank."""
        return value

    def scatter(self, values: Sequence[Any]) -> Any:
        """This rank's own among rank 0's JSON values."""
        return values[0]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank. The workers' notes and stop signals reach rank 0 with it."""
        return [value]

    def broadcast_tensors(self, tensors: Iterable[tuple[str, Tensor]] = ()) -> Iterator[tuple[str, Tensor]]:
        """Rank 0's named tensors on every rank's CPU, one at a time."""
        yield from tensors

    def on_rank_0(self, work: Callable[[], T], answer: Callable[..., object]) -> T:
        """Run `work` on rank 0 while the workers wait, and return its JSON result on every rank.

        When `work` needs something that the workers hold, it calls `request`, and they call `answer` with the same
        arguments. If `work` raises, they go on answering until the job ends, so rank 0 can still save.
        """
        return work()


class ConnectedWorld(World):
    def __init__(
        self,
        group: Any,
        watchdog: Watchdog,
        store: Any,
        address: str,
        *,
        launcher: str,
        local_rank: int,
        ranks_on_machine: int,
        ranks_on_cores: int,
    ) -> None:
        """`address` is this machine's, as the other ranks reach it. The counts include this rank."""
        self.rank, self.size, self.local_rank = group.rank(), group.size(), local_rank
        self.launcher = launcher
        self.ranks_on_machine, self.ranks_on_cores = ranks_on_machine, ranks_on_cores
        # On a worker, what the next `all_gather` takes to rank 0. On rank 0, `notes` are those that it has printed.
        self.notes: list[str] = []
        self.signals: list[int] = []
        self.device_group: Any = None
        self._cpu_group, self.watchdog, self._store, self._address = group, watchdog, store, address
        self._are_answering, self._is_out_of_step = False, False
        self._answer: Callable[..., object] | None = None
        self._aborting, self._is_aborted = threading.Lock(), False

    @property
    def can_request(self) -> bool:
        return self._are_answering and not self._is_out_of_step and self.watchdog.error is None

    def check(self) -> None:
        self.watchdog.check()

    @contextmanager
    def communicating(self) -> Iterator[None]:
        self.check()
        if self._is_out_of_step:
            raise LostRankError("The other ranks were left in the middle of a collective.")
        try:
            with self.watchdog.may_block():
                yield
        except BaseException as error:
            was_in_step, self._is_out_of_step = not self._is_out_of_step, True
            is_echo = isinstance(error, RuntimeError) and any(x in str(error).lower() for x in _SIGNS_OF_A_LOST_RANK)
            if was_in_step and (is_echo or isinstance(error, dist.DistError)):
                # The error may only echo another rank's, which is then the one to report.
                self.watchdog.check(_SECONDS_FOR_A_CAUSE)
            raise

    def broadcast(self, value: Any = None) -> Any:
        return self.scatter([value] * self.size)

    def scatter(self, values: Sequence[Any]) -> Any:
        received = self._all_to_all([None, *values[1:]] if self.is_rank_0 else [None] * self.size)
        return values[0] if self.is_rank_0 else received[0]

    def all_gather(self, value: Any) -> list[Any]:
        messages: list[dict[str, Any]] = [{"value": value} for _ in range(self.size)]
        if not self.is_rank_0:
            messages[0] |= {"notes": self.notes[:], "signals": self.signals[:]}
            del self.notes[:], self.signals[: len(messages[0]["signals"])]
        received = self._all_to_all(messages)
        if self.is_rank_0:
            self._pass_on(dict(enumerate(received[1:], start=1)))
        return [message["value"] for message in received]

    def broadcast_tensors(self, tensors: Iterable[tuple[str, Tensor]] = ()) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors if self.is_rank_0 else ():
            self.broadcast([name, tensor.shape, str(tensor.dtype).removeprefix("torch.")])
            self._wait(self._cpu_group.broadcast(_as_bytes(tensor.cpu().contiguous()), 0))
            yield name, tensor
        while header := self.broadcast(None):
            tensor = torch.empty(header[1], dtype=getattr(torch, header[2]), device="cpu")
            self._wait(self._cpu_group.broadcast(_as_bytes(tensor), 0))
            yield header[0], tensor

    def gather_rows(self, rows: Tensor) -> Tensor:
        """Every rank's rows end to end, on rank 0's CPU. A worker gets none."""
        row_shape, counts = rows.shape[1:], self.all_gather(len(rows))
        none = [0] * self.size
        counts, sent = (counts if self.is_rank_0 else none), [len(rows), *none[1:]]
        whole = torch.empty(sum(counts), *row_shape, dtype=rows.dtype, device="cpu")
        self._wait(self._cpu_group.alltoall_base(whole, rows.detach().cpu().contiguous(), counts, sent))
        return whole

    def on_rank_0(self, work: Callable[[], T], answer: Callable[..., object]) -> T:
        if not self.is_rank_0:
            return self.answer_requests(answer)
        with self.requesting(answer) as last_message:
            last_message["result"] = work()
        return last_message["result"]

    @contextmanager
    def requesting(self, answer: Callable[..., object]) -> Iterator[dict[str, Any]]:
        """Rank 0's side of `on_rank_0`. Unless the block raises, the workers are released with the message it gets."""
        self._are_answering, self._answer = True, answer
        yield (last_message := {"result": None})
        self._are_answering = False
        self.broadcast(last_message)

    def answer_requests(self, answer: Callable[..., object]) -> Any:
        """A worker's side of `on_rank_0`."""
        while "request" in (message := self.broadcast()):
            answer(*message["request"])
        return message["result"]

    def request(self, *arguments: Any) -> Any:
        """Inside `on_rank_0`: every rank calls its `answer` with these JSON arguments. Returns rank 0's result."""
        assert self._answer is not None
        with self.communicating():
            self.broadcast({"request": arguments})
            return self._answer(*arguments)

    def connect_devices(self, device: Device) -> None:
        """Open the group that carries gradients and weights, and check that it adds correctly."""
        self.device, self._backend = device.torch_device, backend_for(device)
        # Under a launcher, the user's script may have opened the default group already.
        self._is_default = not dist.is_initialized()
        # The ranks arrive minutes apart after loading, and only this wait can be interrupted.
        self.all_gather(None)
        with self.communicating():
            with gloo_listening_at(self._address):
                if self._is_default:
                    place = {"store": self._store, "rank": self.rank, "world_size": self.size}
                    dist.init_process_group(self._backend, timeout=_DEVICE_TIMEOUT, **place)
                    self.device_group = dist.group.WORLD
                else:
                    self.device_group = dist.new_group(timeout=_DEVICE_TIMEOUT, backend=self._backend)
            if self._backend != "gloo":
                # A GPU would wait for a dead rank for ever, while gloo sees its connection close.
                self.watchdog.on_failure.append(lambda: _within_limit(self._abort))
                self.watchdog.may_exit |= self.is_rank_0
            self.sum_([total := torch.tensor(self.rank + 1.0, device=self.device)])
            if total.item() != self.size * (self.size + 1) / 2:
                raise TrainingError(f"{self._backend} added the numbers from 1 to {self.size} up to {total.item()}.")

    def sum_(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over the ranks, in place. Small ones travel together."""
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0], group=self.device_group)
                continue
            dist.all_reduce(flat := torch.cat([x.reshape(-1) for x in bucket]), group=self.device_group)
            parts = flat.split([x.numel() for x in bucket])
            foreach_copy_(bucket, [part.view(x.shape) for part, x in zip(parts, bucket, strict=True)])

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Fill a tensor on the device with the `source` rank's."""
        dist.broadcast(_as_bytes(tensor), source, self.device_group)
        return tensor

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        """Share how this rank's program has ended, and close the groups, which releases any rank blocked on them."""
        try:
            self.watchdog.finish(result, None if isinstance(error, JobFinishedError) else error)
        finally:
            self._answer, has_failed = None, self.watchdog.error is not None or (self.is_rank_0 and error is not None)
            if self.device_group is not None and not _within_limit(lambda: self._shut_down_devices(has_failed)):
                notify(f"{self._backend} does not shut down, and keeps its hold on the device until this process ends.")
            _within_limit(lambda: vars(self).pop("_cpu_group"))

    def _abort(self) -> None:
        """Break any collective on the devices. The watchdog's thread and the main one may both call this."""
        with self._aborting, suppress(RuntimeError):
            if not self._is_aborted and self.device_group is not None:
                self._is_aborted = True
                self.device_group.abort()

    def _shut_down_devices(self, has_failed: bool) -> None:
        if has_failed:
            self._abort()
        with suppress(RuntimeError, ValueError):
            dist.destroy_process_group(None if self._is_default else self.device_group)
        self.device_group = None

    def _all_to_all(self, outgoing: Sequence[Any]) -> list[Any]:
        """Send each rank its JSON value, and return the value that each has sent."""
        texts = [json.dumps(value, separators=(",", ":")).encode("ascii") for value in outgoing]
        sent = torch.tensor([len(text) for text in texts], device="cpu")
        self._wait(self._cpu_group.alltoall_base(sizes := torch.empty_like(sent), sent, [], []))
        content, incoming = torch.frombuffer(bytearray().join(texts), dtype=torch.uint8), sizes.tolist()
        received = content.new_empty(sum(incoming))
        self._wait(self._cpu_group.alltoall_base(received, content, incoming, sent.tolist()))
        return [json.loads(part.numpy().tobytes()) for part in received.split(incoming)]

    def _wait(self, work: Any) -> None:
        with self.communicating():
            while not work.is_completed():
                self.check()
                # The wait raises when its time is up, and the collective goes on.
                with suppress(RuntimeError):
                    work.wait(_POLL)
            work.wait()

    def _pass_on(self, reports: dict[int, dict[str, Any]]) -> None:
        """Print the workers' notes that rank 0 has not printed itself, and act on their signals as on its own."""
        printed = set(self.notes) if any(report["notes"] for report in reports.values()) else set()
        for note in dict.fromkeys(note for report in reports.values() for note in report["notes"]):
            if note not in printed:
                notify(f"on rank {', '.join(str(rank) for rank, x in reports.items() if note in x['notes'])}, {note}")
        if rank := next((rank for rank, report in reports.items() if report["signals"]), None):
            number = signal.Signals(reports[rank]["signals"][0])
            notify(f"rank {rank} was sent {number.name}.")
            # A forwarded Ctrl-C would count as a second press.
            signal.raise_signal(signal.SIGTERM if number == signal.SIGINT else number)


def _as_bytes(tensor: Tensor) -> Tensor:
    """A back end knows only some dtypes."""
    return tensor.detach().view(-1).view(torch.uint8)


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


def _within_limit(shut_down: Callable[[], object]) -> bool:
    """Whether it ended in time. Closing a group can wait for the other ranks for as long as the group's timeout."""
    thread = threading.Thread(target=shut_down, daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_SHUT_DOWN)
    return not thread.is_alive()
