"""Measures the defaults on small real models: the rate that `lr: auto` gives, a first classifier, and the verdict."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import anytune
from anytune.runs.report.inputs import History
from anytune.runs.report.verdict import verdict_on
from benchmarks.classifier_peers import PEERS, Row

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rates(folder: Path, args: argparse.Namespace) -> None:
    """The held-out loss after one epoch at five rates that each double the one before. `auto`'s is the third."""
    for model in args.model:
        for data in args.data:
            keys = {"model": model, "data": data, "max_rows": args.rows, "eval_split": 0.2, "samples": 0}
            keys |= {"out": folder / "run", "overwrite": True, **json.loads(args.keys)}
            run = anytune.train(**keys)
            auto = max(line["lr"] for line in run.history)
            losses = {auto: run.eval_loss or 0.0}
            losses |= {auto * x: anytune.train(**keys, lr=auto * x).eval_loss or 0.0 for x in (1 / 4, 1 / 2, 2, 4)}
            each = ", ".join(f"{lr:.2g}: {loss:.4f}" for lr, loss in sorted(losses.items()))
            print(f"{model}, {Path(data).name}, {run.steps} steps. {each}")
            print(f"  auto is {auto:.2g}, and {losses[auto] / min(losses.values()) - 1:+.1%} on the best", flush=True)


def _tickets(file: str, classes: int, rows: int, unseen: int, seed: int) -> tuple[list[Row], list[Row]]:
    """Rows to train on and unseen rows, of so many classes, all drawn at random from a CSV of texts and labels."""
    with Path(file).open(encoding="utf-8", newline="") as stream:
        every = [{"text": text, "category": label} for text, label in list(csv.reader(stream))[1:]]
    draw = random.Random(seed)
    labels = draw.sample(sorted({row["category"] for row in every}), classes)
    chosen = list({row["text"]: row for row in every if row["category"] in labels}.values())
    draw.shuffle(chosen)
    return chosen[:rows], chosen[rows : rows + unseen]


def _write(file: Path, rows: list[Row], columns: list[str]) -> Path:
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([columns, *([row[name] for name in columns] for row in rows)])
    return file


def _command(*words: Any) -> float:
    """Runs anytune as a user would, and returns the seconds that it took."""
    started = time.monotonic()
    subprocess.run([sys.executable, "-m", "anytune", *map(str, words)], check=True, stdout=sys.stderr)
    return time.monotonic() - started


def classify(folder: Path, args: argparse.Namespace) -> None:
    """The built-in recipe with no other flag, and then `predict` on unseen rows that have no label."""
    for seed in args.seeds:
        known, unseen = _tickets(args.data[0], args.classes, args.rows, args.unseen, seed)
        data, run = _write(folder / "tickets.csv", known, ["text", "category"]), folder / f"run-{seed}"
        new, answers = _write(folder / "new.csv", unseen, ["text"]), folder / f"answers-{seed}.jsonl"
        seconds = _command("train", "classify", "--model", args.model[0], "--data", data, "--out", run)
        asking = _command("predict", run, "--data", new, "--out", answers)
        lines = [json.loads(line) for line in answers.read_bytes().splitlines()]
        right = sum(line["prediction"] == row["category"] for line, row in zip(lines, unseen, strict=True))
        error = anytune.evaluate(run, data=unseen)["calibration_error"]
        print(
            f"seed {seed}: {right / len(unseen):.1%} of {len(unseen):,} unseen rows, calibration error {error:.3f}; "
            f"{seconds:.0f} s to train and {asking:.0f} s to predict",
            flush=True,
        )
        for name in args.peers:
            _try_peer(name, args.model[0], known, unseen)


def _try_peer(name: str, model: str, known: list[Row], unseen: list[Row]) -> None:
    started = time.monotonic()
    label = PEERS[name](known, model)
    trained = time.monotonic()
    answers, labels = label([row["text"] for row in unseen]), {row["category"] for row in known}
    right = fmean(answer == row["category"] for answer, row in zip(answers, unseen, strict=True))
    print(
        f"  {name}: {right:.1%}, and {fmean(answer not in labels for answer in answers):.1%} invented labels; "
        f"{trained - started:.0f} s to train and {time.monotonic() - trained:.0f} s to predict",
        flush=True,
    )


def verdicts(folder: Path, args: argparse.Namespace) -> None:
    """Three runs on chats: one at a very low rate, one that repeats a few rows, and one that has all rows."""
    keys = {"model": args.model[0], "data": args.data[0], "max_rows": args.rows, "eval_split": 0.2, "samples": 0}
    made_to_be = {
        "undertrained": {"lr": 1.4e-4},
        "overfitted": {"max_rows": 16, "eval_split": 0.5, "epochs": 16},
        "good": {"max_rows": None},
    }
    for name, changes in made_to_be.items():
        verdict = verdict_on(History(anytune.train(**keys | changes, out=folder / name).path))
        print(f"Made to be {name}, and called {verdict and verdict.kind}:\n{verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.defaults", description=__doc__)
    trials = {trial.__name__: trial for trial in (rates, classify, verdicts)}
    add = parser.add_argument
    add("trial", choices=trials)
    add("--model", nargs="+", default=[_SMALL])
    add("--data", nargs="+", required=True, help="chats, or for classify a CSV of texts and labels")
    add("--rows", type=int, default=200)
    add("--keys", default="{}", help="for rates: further recipe keys, as JSON")
    add("--classes", type=int, default=8, help="for classify")
    add("--unseen", type=int, default=400, help="for classify")
    add("--seeds", type=int, nargs="+", default=[0], help="for classify")
    add("--peers", nargs="+", default=[], choices=PEERS, help="for classify; tf-idf needs scikit-learn")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials[args.trial](Path(folder), args)


if __name__ == "__main__":
    main()
