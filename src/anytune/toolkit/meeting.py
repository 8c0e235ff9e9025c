"""Lets the processes of a job find out whether all of them have come to the same call.

A collective would wait for ever for one that has not. These go through the process group's store, and can give up.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from anytune.errors import InputError
from anytune.notices import notify

# Less than NCCL lets the other processes wait in their next collective, so that this error comes first.
SECONDS_FOR_ALL = 300.0
_SECONDS_UNTIL_NOTICE = 15.0
_SECONDS_BETWEEN_LOOKS = 0.01


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def board(topic: str) -> Any:
    """A store that all processes share."""
    return dist.PrefixStore(f"anytune/{topic}", dist.distributed_c10d._get_default_store())


def meet(topic: str, seconds: float, word: str = "", notice: str = "") -> list[str] | None:
    """Each process's word, or None if not all of them came in time. `notice` is told if they are slow.

    Between two meetings on one topic there has to be one on another, by which time all have read the words.
    """
    if (count := process_count()) == 1:
        return [word]
    store, start = board(topic), time.monotonic()
    store.set(f"word of {rank()}", word)
    full = -(-store.add("arrivals", 1) // count) * count
    while (arrivals := store.add("arrivals", 0)) < full:
        waited = time.monotonic() - start
        if waited > seconds and _withdraw(store, arrivals):
            return None
        if notice and waited > _SECONDS_UNTIL_NOTICE:
            notify(notice)
            notice = ""
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return [store.get(f"word of {other}").decode() for other in range(count)]


def _withdraw(store: Any, arrivals: int) -> bool:
    """It fails if a process has just come. Two that left at once would take one change for both of theirs."""
    with _alone(store):
        is_current = store.add("arrivals", 0) == arrivals
        return is_current and int(store.compare_set("arrivals", str(arrivals), str(arrivals - 1))) == arrivals - 1


def meet_all(call: str) -> None:
    """Before collectives."""
    waiting = f"{call} is waiting for the other processes, each of which holds a part of the model."
    if meet(call, SECONDS_FOR_ALL, notice=waiting) is None:
        raise InputError(
            f"The model is sharded, and not all {process_count()} processes called {call} within "
            f"{SECONDS_FOR_ALL:g} seconds. Call it in every process."
        )


@contextmanager
def _alone(store: Any) -> Iterator[None]:
    while store.compare_set("turn", "", own := str(rank())).decode() != own:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    try:
        yield
    finally:
        store.set("turn", "")


@contextmanager
def in_turn(topic: str) -> Iterator[None]:
    """One process at a time."""
    if process_count() == 1:
        yield
        return
    with _alone(board(topic)):
        yield
