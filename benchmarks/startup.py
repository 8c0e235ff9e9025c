"""How long `anytune train` takes to reach its first step, from a warm cache: the median of fresh processes.

python -m benchmarks.startup [--runs 3] --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

_CHILD = "import sys; from benchmarks.startup import measure; measure(float(sys.argv[1]), sys.argv[2:])"


class ImportClock:
    """Adds up the time spent importing, by the package whose import came first. Nested imports count once."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._is_inside = False
        # Both `import` and `import_module` go through this function, and only for a module that is not yet loaded.
        self._load = importlib._bootstrap._find_and_load
        importlib._bootstrap._find_and_load = self._timed

    def _timed(self, name: str, *args: Any) -> Any:
        if self._is_inside:
            return self._load(name, *args)
        self._is_inside, started = True, time.perf_counter()
        try:
            return self._load(name, *args)
        finally:
            package, self._is_inside = name.partition(".")[0], False
            self.seconds[package] = self.seconds.get(package, 0.0) + time.perf_counter() - started


def measure(launched: float, flags: list[str]) -> None:
    """Run the command in this process as far as step 1, print the figures and end the process."""
    from anytune.cli import main
    from anytune.hardware.host import collector_paused

    # As `anytune.train` imports it.
    with collector_paused():
        from anytune.training import stepper, train  # noqa: F401

    imported, clock = time.time(), ImportClock()

    def report(stepper: Any, *_: Any) -> None:
        reached = time.time()
        from anytune.hardware.device import describe
        from anytune.hardware.memory import peak_bytes

        figures = {
            "imports, s": imported - launched,
            "from the imports' end to step 1, s": reached - imported,
            "  of which lazy imports of torch and transformers": sum(
                clock.seconds.get(package, 0.0) for package in ("torch", "transformers")
            ),
            "from the process's start to step 1, s": reached - launched,
            "peak memory until step 1, MiB": peak_bytes(describe(stepper.device)) / 2**20,
        }
        print(json.dumps(figures), flush=True)
        os._exit(0)

    stepper.Stepper.step = report
    sys.argv = ["anytune", "train", *flags]
    main()


def _one_start(flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-c", _CHILD, str(time.time()), *flags, "--out", out]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode or not result.stdout:
        sys.exit(f"The run did not reach step 1:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def _help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "anytune", "--help"], capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.", allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=3, help="timed processes")
    parser.add_argument("--warm", action="store_true", help="the caches are warm, so no untimed process comes first")
    options, flags = parser.parse_known_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if not options.warm:
        _one_start(flags)
    runs = [_one_start(flags) | {"anytune --help, s": _help_seconds()} for _ in range(options.runs)]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"{name:<50} {statistics.median(values):8.2f}  ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
