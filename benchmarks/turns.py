"""A trainer's side of the race: report a step, then wait for the next turn. It imports nothing of anytune's."""

import json
import os
import re
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any


def peak_bytes(device: str) -> int:
    """The most memory used so far: by this process on a CPU, by its tensors on a GPU."""
    if device != "cpu":
        import torch

        if device.startswith("mps"):
            return torch.mps.driver_allocated_memory()
        return torch.get_device_module(torch.device(device)).max_memory_allocated(device)
    if sys.platform == "linux":
        # ru_maxrss would start from the parent's peak, which survives fork and exec.
        return int(re.findall(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())[0]) * 1024
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Turns:
    """Make it before importing a trainer: it takes over standard output, on which some of them print."""

    def __init__(self) -> None:
        self._replies = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)

    def start(self, device: str, packages: list[str], **facts: Any) -> None:
        self._device = device
        self.send({"versions": {name: version(name) for name in packages}, **facts})
        self._started = time.perf_counter()

    def end_step(self, loss: float, sampled: float | None = None) -> None:
        """Returns when the next step may start, and exits if there is none."""
        import torch

        if self._device != "cpu":
            torch.accelerator.synchronize(self._device)
        seconds = time.perf_counter() - self._started
        self.send({"seconds": seconds, "loss": loss, "peak_bytes": peak_bytes(self._device), "sampled": sampled})
        if not sys.stdin.readline():
            sys.exit()
        self._started = time.perf_counter()

    def send(self, reply: dict[str, Any]) -> None:
        print(json.dumps(reply), file=self._replies, flush=True)
