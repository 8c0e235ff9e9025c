"""Reads where torchrun or Slurm has put this process. It needs no torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from anytune.errors import InputError

# Slurm jobs get a port below those that Linux hands out by itself.
_FIRST_PORT, _PORTS = 15_000, 15_000


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    # The rank among this machine's processes.
    local_rank: int
    # The rendezvous store's address. With `has_store` the launcher serves it, and otherwise rank 0 does.
    host: str
    port: int
    has_store: bool = False


def find_launch(variables: Mapping[str, str] = os.environ) -> Launch | None:
    """What the launcher's environment variables say, or None for a process that is alone."""

    def number(name: str, default: int | None = None) -> int:
        text = variables.get(name, "").strip()
        if not text and default is not None:
            return default
        if not text.isdecimal():
            problem = f"is '{text}', which is not a whole number" if text else "is not set"
            raise InputError(f"This is one of several processes, but {name} {problem}. Start them with torchrun.")
        return int(text)

    host = variables.get("MASTER_ADDR", "").strip()
    if variables.get("WORLD_SIZE") and variables.get("RANK"):
        if (size := number("WORLD_SIZE")) < 2:
            return None
        if not host:
            raise InputError(f"WORLD_SIZE is {size}, but MASTER_ADDR is not set. Start the processes with torchrun.")
        is_torchrun = "TORCHELASTIC_RUN_ID" in variables
        launch = Launch(
            "torchrun" if is_torchrun else "a launcher",
            *(number("RANK"), size, number("LOCAL_RANK", 0), host, number("MASTER_PORT")),
            has_store=variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )
    # A batch script has SLURM_NTASKS too, though it is one process. Only srun sets this.
    elif (size := number("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in variables:
        port = _FIRST_PORT + (number("SLURM_JOB_ID") * 101 + number("SLURM_STEP_ID", 0)) % _PORTS
        host = host or first_host(variables.get("SLURM_STEP_NODELIST", ""))
        launch = Launch(
            "Slurm", number("SLURM_PROCID"), size, number("SLURM_LOCALID"), host, number("MASTER_PORT", port)
        )
    else:
        return None
    if launch.rank >= launch.size:
        raise InputError(f"This process has rank {launch.rank}, of only {launch.size}. Ranks start from 0.")
    return launch


def first_host(nodes: str) -> str:
    """The first machine in a Slurm node list such as `gpu[07-09,12],cpu3`."""
    if not (host := re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0].strip()):
        raise InputError("Slurm has not said which machines the step runs on. Set MASTER_ADDR to the first.")
    return host
