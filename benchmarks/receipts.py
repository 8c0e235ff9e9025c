"""Teaches a small model to read generated receipts into JSON, and asks its GGUF export the same in llama.cpp."""

import argparse
import base64
import json
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import anytune
from benchmarks.drawings import receipt
from benchmarks.llama_server import llama_server

QUESTION = 'Read this receipt. Answer with JSON that has the keys "shop", "date" and "total".'
_NEW_TOKENS = 64

Rows = list[dict[str, str]]


def draw_rows(folder: Path, training: int, held_out: int, seed: int) -> tuple[Rows, Rows]:
    """Draw the receipts into `folder`. Each part has its own seed, so that its rows do not change with the other's."""
    folder.mkdir(parents=True, exist_ok=True)

    def part(name: str, count: int) -> Rows:
        draw, rows = random.Random(f"{seed}:{name}"), []
        for number in range(count):
            image, fields = receipt(draw)
            image.save(file := folder / f"{name}-{number}.png")
            rows.append({"image": file.name, "question": QUESTION, "answer": json.dumps(fields)})
        return rows

    return part("training", training), part("held-out", held_out)


def shuffled(rows: Rows) -> Rows:
    """Each row with the image of the row before it. The rows are in a random order, and none keeps its own."""
    return [row | {"image": rows[index - 1]["image"]} for index, row in enumerate(rows)]


def chance(rows: Rows) -> float:
    """The best exact match that one answer, given whatever the image shows, could get."""
    return max(Counter(row["answer"] for row in rows).values()) / len(rows)


def score(answers: list[str], rows: Rows) -> str:
    """Exact match of the whole text, and how often each field's value is anywhere in it, which needs no JSON."""
    pairs = [(answer, row["answer"]) for answer, row in zip(answers, rows, strict=True)]
    found = {key: fmean(json.loads(right)[key] in answer for answer, right in pairs) for key in json.loads(pairs[0][1])}
    exact, fields = sum(answer == right for answer, right in pairs), (f"{key} {x:.0%}" for key, x in found.items())
    return f"exact match {exact / len(rows):.1%} ({exact} of {len(rows)}); the answer holds {', '.join(fields)}"


def _write(file: Path, rows: Rows) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def _ask(title: str, model: str | Path, file: Path, rows: Rows, **keys: Any) -> list[str]:
    answered = anytune.predict(model, data=_write(file, rows), max_new_tokens=_NEW_TOKENS, **keys)
    answers = [row["prediction"].strip() for row in answered]
    print(f"{title}: {score(answers, rows)}\n  Such as {answers[0]!r}", flush=True)
    return answers


def llama_cpp_answers(export: Path, data: Path, rows: Rows) -> list[str]:
    """The greedy answers of llama-server, from the GGUF files in `export`."""
    (mmproj,) = export.glob("mmproj*.gguf")
    (model,) = set(export.glob("*.gguf")) - {mmproj}
    answers = []
    with llama_server("--model", model, "--mmproj", mmproj, "--parallel", 1) as client:
        for row in rows:
            url = "data:image/png;base64," + base64.b64encode((data / row["image"]).read_bytes()).decode()
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": row["question"]}]
            body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": _NEW_TOKENS}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status().json()
            answers.append(reply["choices"][0]["message"]["content"].strip())
    return answers


def _compare_gguf(out: Path, rows: Rows, ours: list[str]) -> None:
    export = anytune.export(out / "run", to="gguf", out=out / "gguf", overwrite=True)
    theirs = llama_cpp_answers(export, out / "data", rows)
    other = [(row["image"], a, b) for row, a, b in zip(rows, ours, theirs, strict=True) if a != b]
    print(f"llama.cpp: {len(rows) - len(other)} of {len(rows)} answers are anytune's; {score(theirs, rows)}")
    for image, a, b in other:
        print(f"  {image}: {a!r} from anytune, and {b!r} from llama.cpp")


def _run(args: argparse.Namespace) -> None:
    data, run = args.out / "data", args.out / "run"
    training, held_out = draw_rows(data, args.rows, args.held_out, args.seed)
    keys = {"processor_args": {"do_image_splitting": False}}
    if not args.trained:
        _ask("Before training", args.model, data / "held-out.jsonl", held_out, **keys)
        keys |= {"model": args.model, "data": _write(data / "training.jsonl", training), "out": run, "overwrite": True}
        started = time.monotonic()
        steps = anytune.train(**keys | args.keys).steps
        print(f"Trained on {len(training)} receipts, in {steps} steps and {time.monotonic() - started:.0f} s")
    answers = _ask("After training", run, data / "held-out.jsonl", held_out)
    _ask("With the images shuffled", run, data / "shuffled.jsonl", shuffled(held_out))
    print(f"Chance: {chance(held_out):.1%}, for the best answer that ignores the image", flush=True)
    if args.gguf_rows:
        _compare_gguf(args.out, held_out[: args.gguf_rows], answers[: args.gguf_rows])


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.receipts", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="a folder that keeps the data, the run and the export")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    add("--rows", type=int, default=240, help="receipts to train on")
    add("--held-out", type=int, default=40, help="new receipts to measure on")
    add("--gguf-rows", type=int, default=4, help="how many of those llama.cpp reads too; 0 skips the export")
    add("--seed", type=int, default=0, help="of the receipts")
    add("--keys", type=json.loads, default={}, help="further recipe keys, as JSON")
    add("--trained", action="store_true", help="measure the run that is in --out already")
    args = parser.parse_args(words)
    if args.rows < 1 or args.held_out < 2 or args.gguf_rows < 0:
        parser.error("--rows must be at least 1, --held-out at least 2, and --gguf-rows at least 0")
    if args.gguf_rows and not shutil.which("llama-server"):
        parser.error("llama-server is not on PATH. Put it there, or pass --gguf-rows 0")
    try:
        _run(args)
    except anytune.AnytuneError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
