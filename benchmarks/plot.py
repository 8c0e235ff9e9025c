"""Plots the speed and peak memory that `benchmarks.race --json` stored."""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks.results import OURS, SPED_UP, TRL, UNSLOTH, Result

_COLOURS = {OURS: "#1f6feb", SPED_UP: "#4ac26b", TRL: "#6e7781", UNSLOTH: "#b6bec7"}
# For anytune in a precision other than the race's first.
_PALER = "#9ec5fe"


def draw(results: list[Result], figure: Any) -> None:
    """Each race's speeds have a scale of their own, since only figures from one race can be compared."""
    speed, memory = figure.subplots(1, 2, sharey=True)
    height, bars = 0.8 / max(len(result.finishers) for result in results), {}
    for row, result in enumerate(results):
        for index, finisher in enumerate(result.finishers):
            y = row + (index - (len(result.finishers) - 1) / 2) * height
            style = {"color": _PALER if index and finisher.name == OURS else _COLOURS[finisher.name]}
            share = result.speed(finisher) / max(map(result.speed, result.finishers))
            ratio = result.speed(finisher) / result.speed(result.faster_peer)
            bars[finisher.label] = bar = speed.barh(y, share, height * 0.9, **style)
            rate = f"{result.speed(finisher):,.0f} tokens/s"
            speed.bar_label(
                bar, [rate if finisher in result.peers else f"{ratio:.2f}\u00d7, {rate}"], padding=3, size=8
            )
            bar = memory.barh(y, finisher.peak_bytes / 2**20, height * 0.9, **style)
            memory.bar_label(bar, fmt="{:,.0f}", padding=3, size=8)
    speed.set_yticks(range(len(results)), [result.workload["name"] for result in results])
    speed.invert_yaxis()
    for axes, title, room in ((speed, "Speed, and times the fastest peer's", 0.55), (memory, "Peak memory, MiB", 0.15)):
        axes.set_title(title, loc="left", size=10)
        axes.margins(x=room, y=0.02)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    devices = "; ".join(dict.fromkeys(result.device for result in results))
    if any(result.device.startswith("cpu") and x.name == UNSLOTH for result in results for x in result.peers):
        devices += ". On a CPU, Unsloth has none of its GPU kernels"
    legend = {"title": devices, "title_fontsize": 8, "fontsize": 9, "frameon": False}
    figure.legend(bars.values(), list(bars), loc="outside lower center", ncols=len(bars), **legend)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, metavar="RESULT.json")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or a .png")
    args = parser.parse_args(argv)
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("Error: the plot needs matplotlib. In the checkout, run: pip install -e '.[plot]'")
    results = []
    for path in args.results:
        try:
            results.append(Result.read(path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            sys.exit(f"Error: '{path}' is not a race's result: {error}")
        if not results[-1].losses_agree:
            sys.exit(f"Error: the trainers in '{path}' did not learn the same, so their speeds cannot be compared.")
    # Text stays text, which keeps the file small; without a date or random ids, the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anytune"}):
        figure = Figure(
            figsize=(8, 0.9 + 0.22 * len(results) * max(len(x.finishers) for x in results)), layout="constrained"
        )
        draw(results, figure)
        figure.savefig(args.out, dpi=120, metadata={"Date": None})


if __name__ == "__main__":
    main()
