"""Measures what each process holds, and its peak, in one process and in several, replicated and sharded."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def _row(flags: list[str], processes: int, shard: str) -> list[str]:
    """Each run has a new process, since a peak cannot be forgotten."""
    with tempfile.TemporaryDirectory() as out:
        layout = ["--processes", str(processes), "--shard", shard, "--samples", "0", "--out", out]
        subprocess.run([sys.executable, "-m", "anytune", "train", *flags, *layout], check=True, stdout=sys.stderr)
        record = json.loads(Path(out, "run.json").read_bytes())
    summary, plan = record["summary"], record["plan"]
    each = summary.get("processes", [summary])

    def listed(key: str) -> str:
        return " and ".join(f"{process[key] / 2**20:,.0f}" for process in each if key in process)

    predicted = re.search(r"predicted peak ([\d.,]+) (.)iB", plan["memory"]["reason"])
    assert predicted is not None
    mebibytes = float(predicted[1].replace(",", "")) * (1024 if predicted[2] == "G" else 1)
    figures = listed("frozen_bytes"), listed("peak_bytes"), f"{mebibytes:,.0f}", f"{summary['loss']:.6f}"
    return [str(processes), shard, *figures]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.processes", description=__doc__, epilog="Other flags go to anytune train."
    )
    parser.add_argument("--processes", type=int, default=2)
    args, flags = parser.parse_known_args(argv)
    rows = [["Processes", "shard", "Frozen weights, MiB", "Peak, MiB", "Predicted peak", "Last loss"], ["---"] * 6]
    try:
        rows += [_row(flags, *layout) for layout in ((1, "none"), (args.processes, "none"), (args.processes, "fsdp"))]
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
