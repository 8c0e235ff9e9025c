"""Puts `serve` and `predict` under load, with a tiny random model, and reports mistakes, time and memory.

python -m benchmarks.load serve --clients 64 --seconds 300
python -m benchmarks.load predict --rows 10000 100000
"""

import argparse
import asyncio
import csv
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import openai
import psutil

from tests import oracle, tiny

ANYTUNE, FP32 = [sys.executable, "-m", "anytune"], ["--precision", "fp32"]
# Each question is first answered alone, and that answer is the right one.
QUESTIONS = 192


def sentence(draw: random.Random) -> str:
    return " ".join(draw.choices(tiny.WORDS, k=draw.randint(1, 40)))


async def clients_at_once(url: str, server: psutil.Process, clients: int, seconds: float) -> Counter[str]:
    client, draw = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0), random.Random(0)
    names = [model.id async for model in client.models.list()]
    questions = [
        {"model": draw.choice(names), "messages": [{"role": "user", "content": sentence(draw)}], "seed": seed}
        | {"max_tokens": draw.randint(20, 120)}
        for seed in range(QUESTIONS)
    ]
    right = [(await client.chat.completions.create(**x)).choices[0].message.content for x in questions]
    outcomes, deadline = Counter[str](), time.monotonic() + seconds

    async def ask(index: int, leaves: bool) -> str:
        if not leaves and draw.random() < 0.5:
            text = (await client.chat.completions.create(**questions[index])).choices[0].message.content
            return "right" if text == right[index] else "wrong"
        text, chunks = "", draw.randint(1, 10)
        async with await client.chat.completions.create(**questions[index], stream=True) as stream:
            async for chunk in stream:
                text += chunk.choices[0].delta.content
                if leaves and not (chunks := chunks - 1):
                    return "left early" if right[index].startswith(text) else "wrong"
        return "right" if text == right[index] else "wrong"

    async def keep_asking(leaves: bool) -> None:
        while time.monotonic() < deadline:
            try:
                outcomes[await ask(draw.randrange(QUESTIONS), leaves)] += 1
            except openai.APIError:
                outcomes["error"] += 1

    async def watch() -> None:
        for _ in range(10):
            await asyncio.sleep(seconds / 10)
            print(f"{server.memory_info().rss / 2**20:,.0f} MiB after {outcomes.total():,} requests", flush=True)

    await asyncio.gather(watch(), *(keep_asking(number % 3 == 0) for number in range(clients)))
    return outcomes


def serve(model: Path, options: argparse.Namespace) -> None:
    adapter = oracle.save_adapter(model, model.parent / "adapter")
    with psutil.Popen(
        [*ANYTUNE, "serve", adapter, "--port", "0", *FP32], stdout=subprocess.PIPE, encoding="utf-8"
    ) as server:
        try:
            url = server.stdout.readline().strip()
            outcomes = asyncio.run(clients_at_once(url, server, options.clients, options.seconds))
        finally:
            server.terminate()
    print(", ".join(f"{outcomes[name]:,} {name}" for name in ("right", "left early", "wrong", "error")))


def predict(model: Path, options: argparse.Namespace) -> None:
    for count in options.rows:
        draw, data, out = random.Random(0), model.parent / "rows.csv", model.parent / f"{count}.csv"
        odd = ("007", "=1+1", 'a "b", c\nd', " 🚢 ", "", "1e5")
        rows = [["id", "prompt", "note"], *([str(number), sentence(draw), draw.choice(odd)] for number in range(count))]
        with data.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        command = [*ANYTUNE, "predict", model, "--data", data, "--out", out, "--max-new-tokens", "4", *FP32]
        started, peak, process = (
            time.monotonic(),
            0,
            psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        seconds = time.monotonic() - started
        with out.open(encoding="utf-8", newline="") as file:
            cells = "as they were" if [row[:-1] for row in csv.reader(file)] == rows else "CHANGED"
        print(f"{count:,} rows: {seconds:.1f} s, {peak / 2**20:,.0f} MiB, cells {cells}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("serve", "predict"))
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"serve": serve, "predict": predict}[options.command](tiny.save_model(Path(folder, "base")), options)


if __name__ == "__main__":
    main()
