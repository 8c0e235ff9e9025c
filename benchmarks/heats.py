"""Finds a peer's fastest setting. Each change meets the best so far in an interleaved heat, so noise falls on both."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from anytune.notices import say
from benchmarks.runners import Runner, RunnerError, Trainer
from benchmarks.task import Setting, Task

_HEAT_STEPS = 3

Changes = list[dict[str, Any]]


def trl_changes(task: Task) -> Changes:
    fp32 = [{"fp32": True, "autocast": False}] * (task.has_images and task.precision == "bf16")
    return [{"eager_experts": True}] * task.has_experts + _common_changes(task) + fp32


def _common_changes(task: Task) -> Changes:
    sizes = [size for size in sorted({2, 4, task.batch_size}) if size > 1 and task.batch_size % size == 0]
    # TRL's DPOTrainer always pads, and so does its SFTTrainer with images.
    ways = (False,) if task.beta or task.has_images else (False, True)
    return [{"rows": rows, "padding_free": free} for rows in sizes for free in ways] + _autocast(task)


def unsloth_changes(task: Task) -> Changes:
    if task.device != "cpu":
        return _common_changes(task) + [{"offload": True}] * task.setting.checkpointing
    # On a CPU both of its kinds of checkpointing are the same.
    storage = [{"bf16_storage": True}] * (task.precision == "fp32" and task.quantize == "none")
    return [*_common_changes(task), *storage, {"compile": True}]


def _autocast(task: Task) -> Changes:
    """fp16 always has it, for its loss scale."""
    return [{"autocast": True}] * (task.precision == "bf16")


def fastest_setting(trainer: Trainer, task: Task, changes: Changes) -> Setting:
    """Start from the task's setting, and keep each change that makes it faster."""
    steps = min(_HEAT_STEPS, len(task.rows) // task.batch_size - 1)
    # The holder's process lives on from heat to heat, so every step has the same rows.
    timed = task.rows[task.batch_size : 2 * task.batch_size] * steps
    task = replace(task, rows=task.rows[: task.batch_size] + timed * len(changes))

    def start(setting: Setting) -> Runner:
        return Runner(replace(trainer, name=f"{trainer.name} ({setting})"), replace(task, setting=setting))

    holder = start(task.setting)
    try:
        for change in changes:
            holder = _heat(holder, start, replace(holder.orders.setting, **change), steps)
    finally:
        holder.close()
    return holder.orders.setting


def _heat(holder: Runner, start: Callable[[Setting], Runner], setting: Setting, steps: int) -> Runner:
    """Returns the winner, and closes the other."""
    rival = None
    try:
        rival = start(setting)
        seconds: dict[Runner, list[float]] = {holder: [], rival: []}
        for number in range(steps):
            for runner in (holder, rival) if number % 2 else (rival, holder):
                seconds[runner].append(runner.step())
        # The median, since a late compilation or a busy neighbour spoils single steps.
        ratios = [held / tried for held, tried in zip(seconds[holder], seconds[rival], strict=True)]
        ratio = statistics.median(ratios)
        say(
            f"{rival.name} has {ratio:.2f} times the speed of ({holder.orders.setting}), steps from {min(ratios):.2f} "
            f"to {max(ratios):.2f}, in {rival.steps[-1].peak_bytes >> 20:,} MiB against "
            f"{holder.steps[-1].peak_bytes >> 20:,}"
        )
        if ratio > 1:
            holder, rival = rival, holder
    except RunnerError as error:
        # Such as by running out of memory. Only a challenger may drop out.
        if str(error).startswith(holder.name):
            raise
        say(str(error))
    finally:
        if rival is not None:
            rival.close()
    return holder
