"""Shows on a small real model that GRPO and distillation learn, and on a tiny one that a long run leaks nothing.

All rows but distillation's are made up by this program.
"""

import argparse
import hashlib
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

import anytune
from anytune.recipe.files import make_recipe
from anytune.training import job
from anytune.training.prepare import prepare
from anytune.training.trainer import Trainer

_STUDENT, _TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_GUIDE = Path(__file__).parents[1] / "docs" / "reinforcement.md"

Row = dict[str, Any]


def _train(out: Path, *recipe: str, **keys: Any) -> Row:
    """The run's summary, with its last line of metrics and its held-out figures from before."""
    run = anytune.train(*recipe, out=out, samples=0, **keys)
    record, last = json.loads((out / "run.json").read_bytes()), (out / "metrics.jsonl").read_bytes().splitlines()[-1]
    return json.loads(last) | record["summary"] | {"before": record["first_eval"], "run": run}


def reward(folder: Path, args: argparse.Namespace) -> None:
    """The guide's task, with each seed and rate."""
    script = re.findall(r"(?s)```python\n(.*?)```", _GUIDE.read_text(encoding="utf-8"))[0]
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    keys = {"model": _STUDENT, "data": folder / "sums.jsonl", "reward": "number", "eval_split": 0.15}
    keys |= {"batch_size": 8, "max_new_tokens": 16, "max_steps": args.steps or 20}
    for lr in args.lr:
        for seed in args.seeds:
            found = _train(folder / f"{lr}-{seed}", **keys, seed=seed, lr=lr)
            rise = f"held-out reward {found['first_eval_reward']:.2f} to {found['eval_reward']:.2f}"
            print(f"lr {lr}, seed {seed}: {rise}, in {found['seconds']:.0f} s", flush=True)


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One.
        b: Other.
    """
    return a * b


def _product(draw: random.Random) -> tuple[int, int, Row]:
    a, b = draw.randint(12, 99), draw.randint(12, 99)
    return a, b, {"role": "user", "content": f"What is {a} times {b}?"}


def tool(folder: Path, args: argparse.Namespace) -> None:
    """So small a model never writes a call, so SFT first shows it both ways. Only a quarter of those rows call."""
    from transformers.utils import get_json_schema

    draw, chats = random.Random(0), []
    for index in range(96):
        a, b, question = _product(draw)
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        used = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}] * (index % 4 == 0)
        answer = {"role": "assistant", "content": f"It is {a * b}."}
        chats.append({"messages": [question, *used, answer], "tools": [get_json_schema(multiply)]})
    sft = _train(folder / "sft", model=_STUDENT, data=chats, chat_template="chatml", lr=1e-3, batch_size=4)["run"]
    rows = [{"prompt": [question], "answer": a * b} for a, b, question in (_product(draw) for _ in range(200))]
    keys = {"data": rows, "eval_split": 0.25, "reward": "number", "tools": [multiply], "max_new_tokens": 80}
    for seed in args.seeds:
        found = _train(
            folder / str(seed), init_adapter=sft, **keys, batch_size=4, max_steps=args.steps or 15, seed=seed
        )
        changes = (f"{x} {found['before'][x]:.2f} to {found[x]:.2f}" for x in ("eval_reward", "eval_tool_calls"))
        print(f"seed {seed}: {', '.join(changes)}, in {found['seconds']:.0f} s", flush=True)


def distill(folder: Path, args: argparse.Namespace) -> None:
    """The held-out KL to the teacher, after distillation and after SFT with the same rows and settings."""
    keys = {"model": _STUDENT, "data": args.data, "batch_size": 8, "max_steps": args.steps or 16}
    held_out = {"data": args.eval_data, "max_rows": 32, "teacher": _TEACHER}
    distilled = _train(folder / "distill", **keys, teacher=_TEACHER)["run"]
    sft = _train(folder / "sft", **keys, lr=max(line["lr"] for line in distilled.history))["run"]
    for name, run in {"before": _STUDENT, "distill": distilled, "sft": sft}.items():
        found = anytune.evaluate(run, **held_out)
        print(f"{name}: KL {found['loss']:.4f}, perplexity {found['perplexity']:.3f}", flush=True)


def _stepper(**keys: Any) -> Trainer:
    ready = prepare(job.check(make_recipe(None, keys)))
    return Trainer(ready.stepper, ready.objective, ready.schedule)


def gap(folder: Path, args: argparse.Namespace) -> None:
    """How far a sampled token's log-probability in the update is from the sampler's, over two steps."""

    def compared(scores: Any) -> Any:
        sampled = {tuple(x["prompt_ids"] + x["completion_ids"]): x["logprobs"] for x in objective.rollout_lines}
        for (row,), (own,) in zip(scores.units, scores.logprobs(), strict=True):
            gaps.append((own.detach().cpu() - torch.tensor(sampled[tuple(row.input_ids)])).abs())
        return type(objective).loss(objective, scores)

    keys = {"model": _STUDENT, "data": args.data, "out": folder / "run", "batch_size": 2, "max_new_tokens": 48}
    keys |= {"reward": lambda completion_ids, **_: list(map(sum, completion_ids)), "max_steps": 2}
    for precision in args.precision:
        objective, gaps = (trainer := _stepper(**keys, precision=precision)).objective, []
        objective.loss = compared
        list(trainer.steps())
        found = torch.cat(gaps)
        print(f"{precision}: {len(found):,} tokens, mean {found.mean():.1e}, largest {found.max():.1e}", flush=True)


def soak(folder: Path, args: argparse.Namespace) -> None:
    """The process's memory over a long run, and a checksum of the frozen weights before and after."""
    from tests import rollouts, tiny

    def checksum() -> str:
        frozen = (x for x in trainer.stepper.network.model.state_dict(keep_vars=True).values() if not x.requires_grad)
        return hashlib.sha256(
            b"".join(x.cpu().flatten().view(torch.uint8).numpy().tobytes() for x in frozen)
        ).hexdigest()

    keys = {"model": tiny.save_model(folder / "model"), "data": rollouts.prompts(64), "out": folder / "run"}
    keys |= {"reward": rollouts.vowels, "beta": 0.01, "batch_size": 2, "max_new_tokens": 16, "quantize": args.quantize}
    trainer, rewards = _stepper(**keys, max_steps=(steps := args.steps or 500), lr=1e-3), []
    before, started = checksum(), time.monotonic()
    for metrics in trainer.steps():
        rewards.append(metrics["reward"])
        if metrics["step"] % (steps // 10) == 0:
            memory, mean = psutil.Process().memory_info().rss / 2**20, statistics.fmean(rewards[-(steps // 10) :])
            print(f"step {metrics['step']}: {memory:.1f} MiB, reward {mean:.2f}", flush=True)
    print(f"the base's SHA-256 was {before[:16]} and is {checksum()[:16]}; {time.monotonic() - started:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reinforcement", description=__doc__)
    trials = {trial.__name__: trial for trial in (reward, tool, distill, gap, soak)}
    add = parser.add_argument
    add("trial", choices=trials)
    add("--steps", type=int)
    add("--seeds", type=int, nargs="+", default=[0], help="for reward and tool")
    add("--lr", nargs="+", default=["auto"], help="for reward")
    add("--data", help="for distill and gap: a JSON Lines file of chats")
    add("--eval-data", help="for distill")
    add("--precision", nargs="+", default=["fp32", "int16", "bf16"], help="for gap")
    add("--quantize", default="none", help="for soak")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials[args.trial](Path(folder), args)


if __name__ == "__main__":
    main()
