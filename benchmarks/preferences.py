"""Teaches a model to answer sums with a bare number, at several rates, and measures it on held-out sums.

The pairs are model-written: the bare number is chosen, and the model's own answer is rejected. SFT comes first, on rows
of which only a quarter have the bare number, so that the model can write both kinds and mostly writes the wrong one.
"""

import argparse
import itertools
import json
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

import anytune

_FORMS = ("What is {} plus {}?", "Add {} and {}.", "How much is {} + {}?")
_LARGEST, _HELD_OUT_SUMS, _MAX_NEW_TOKENS = 10, 16, 16

Row = dict[str, Any]


def answers_of(run: str | Path, rows: list[Row]) -> list[str]:
    questions = [{"prompt": row["prompt"]} for row in rows]
    return [row["prediction"] for row in anytune.predict(run, data=questions, max_new_tokens=_MAX_NEW_TOKENS)]


def make_pairs(model: str) -> tuple[list[Row], list[Row]]:
    """The training and the held-out pairs, which have different sums."""
    sums = list(itertools.product(range(1, _LARGEST + 1), repeat=2))
    random.Random(0).shuffle(sums)
    rows = [{"prompt": form.format(a, b), "chosen": str(a + b)} for a, b in sums for form in _FORMS]
    pairs = [row | {"rejected": own} for row, own in zip(rows, answers_of(model, rows), strict=True)]
    return pairs[_HELD_OUT_SUMS * len(_FORMS) :], pairs[: _HELD_OUT_SUMS * len(_FORMS)]


def train_on_both_kinds(model: str, pairs: list[Row], out: Path) -> Path:
    rows = [{"prompt": x["prompt"], "completion": x["rejected" if i % 4 else "chosen"]} for i, x in enumerate(pairs)]
    return anytune.train(model=model, data=rows, out=out, lr=1e-3, samples=0).path


def of_answers(run: str | Path, held_out: list[Row]) -> Row:
    """The shares of greedy answers that are a bare number, and that have the right one."""
    answers = answers_of(run, held_out)
    right = [row["chosen"] in re.findall(r"\d+", answer) for row, answer in zip(held_out, answers, strict=True)]
    return {"bare": statistics.fmean(map(str.isdecimal, answers)), "right": statistics.fmean(right)}


def measure(training: list[Row], held_out: list[Row], out: Path, **keys: Any) -> Row:
    """The last held-out figures of a run with these recipe keys, and those of its answers."""
    run = anytune.train(data=training, eval_data=held_out, out=out, samples=0, **keys)
    return json.loads((run.path / "metrics.jsonl").read_bytes().splitlines()[-1]) | of_answers(run.path, held_out)


def _line(name: str, figures: Row) -> str:
    formats = {"eval_accuracy": ".0%", "eval_chosen_logprob": ".2f", "bare": ".0%", "right": ".0%"}
    return f"| {name} | {' | '.join(format(figures[x], form) if x in figures else '' for x, form in formats.items())} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preferences", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", metavar="OBJECTIVE[:LR]")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--sft", action=argparse.BooleanOptionalAction, default=True, help="train on both kinds of answer first")
    args = parser.parse_args()
    training, held_out = make_pairs(args.model)
    with tempfile.TemporaryDirectory() as folder:
        sft = train_on_both_kinds(args.model, training, Path(folder, "sft")) if args.sft else None
        print("| Run | Accuracy | Log-probability of a chosen token | Bare numbers | Right |")
        print(_line("Before", of_answers(sft or args.model, held_out)), flush=True)
        for number, name in enumerate(args.runs):
            objective, _, lr = name.partition(":")
            keys = {"model": args.model, "init_adapter": sft, "objective": objective, "lr": lr or "auto"}
            print(_line(name, measure(training, held_out, Path(folder, str(number)), **keys)), flush=True)


if __name__ == "__main__":
    main()
