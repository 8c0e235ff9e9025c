"""Races generation against transformers + PEFT and llama.cpp, in turns. All are greedy, and stop at the end token.

python -m benchmarks.generation RUN --data questions.jsonl --gguf merged-f16.gguf
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

from anytune.inference.engine.rows import Request
from anytune.inference.engine.scheduler import Engine
from anytune.inference.engine.slots import Slots
from anytune.inference.trained_model import TrainedModel
from benchmarks.llama_server import llama_server
from benchmarks.peer_models import DTYPES

Prompts = list[list[int]]
# Takes prompts and how many may run at once, and gives each one's new tokens.
Generator = Callable[[Prompts, int], list[list[int]]]


def ours(trained: TrainedModel, longest: int, new_tokens: int, keeps_engine: bool = True) -> Generator:
    """A kept engine is like a running server. A new one also has to get its memory, and to pack int16's weights."""
    engines: dict[int, Engine] = {}

    def generate(prompts: Prompts, at_once: int) -> list[list[int]]:
        if engine := engines.get(at_once):
            # No prompt may stay cached from an earlier round.
            engine._runner._slots = Slots(engine.plan.cache_tokens)
        else:
            engine = trained.engine(longest, at_once)
        if keeps_engine:
            engines[at_once] = engine
        ended = dict(engine.completions(Request(ids, new_tokens, trained.stops) for ids in prompts))
        return [ended[index].ids for index in range(len(prompts))]

    return generate


def transformers_and_peft(trained: TrainedModel, precision: str, new_tokens: int) -> Generator:
    device, stops = trained.device.torch_device, sorted(trained.stops.ids)
    model = AutoPeftModelForCausalLM.from_pretrained(trained.folder, dtype=DTYPES[precision]).to(device).eval()

    def generate(prompts: Prompts, at_once: int) -> list[list[int]]:
        # Rows of a like length go together, which spares padding.
        order, answers = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
        for indices in (order[start : start + at_once] for start in range(0, len(order), at_once)):
            rows = {"input_ids": [prompts[index] for index in indices]}
            batch = trained.encoder.tokenizer.pad(rows, padding_side="left", return_tensors="pt").to(device)
            with torch.inference_mode():
                output = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False, eos_token_id=stops)
            for index, ids in zip(indices, output[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
                answers[index] = ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)]
        return [answers[index] for index in range(len(prompts))]

    return generate


@contextmanager
def llama_cpp(gguf: Path, slots: int, longest: int, new_tokens: int) -> Iterator[Generator]:
    """llama-server with continuous batching and its prompt cache."""

    def complete(ids: list[int], at_once: int) -> list[int]:
        # In a batch, each slot would otherwise find its whole prompt cached from the round before.
        body = {"prompt": ids, "n_predict": new_tokens, "temperature": 0, "cache_prompt": at_once == 1}
        return client.post("/completion", json=body | {"return_tokens": True}).json()["tokens"]

    def generate(prompts: Prompts, at_once: int) -> list[list[int]]:
        with ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(complete, prompts, itertools.repeat(at_once)))

    with llama_server("--model", gguf, "--parallel", slots, "--ctx-size", slots * longest, "--cache-ram", 0) as client:
        yield generate


def race(title: str, prompts: Prompts, sides: dict[str, tuple[Generator, int]], rounds: int) -> None:
    rates, answers = {name: list[float]() for name in sides}, {}
    for name, (generate, at_once) in [*sides.items()] * rounds:
        started = time.perf_counter()
        answers[name] = generate(prompts, at_once)
        rates[name].append(sum(map(len, answers[name])) / (time.perf_counter() - started))
    peer = max((name for name in sides if name.startswith("transformers")), key=lambda x: statistics.median(rates[x]))
    print(
        f"\n{title}\n\n| | tokens/s | Each round | Times the best transformers | Same answers |\n|---|---|---|---|---|"
    )
    for name, own in rates.items():
        same = sum(a == b for a, b in zip(answers[name], answers[peer], strict=True))
        rate, each = statistics.median(own), ", ".join(f"{x:.0f}" for x in own)
        print(
            f"| {name} | {rate:.0f} | {each} | {rate / statistics.median(rates[peer]):.2f} | {same} of {len(prompts)} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run or a PEFT adapter")
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines of chats")
    parser.add_argument("--gguf", type=Path, help="the merged model, for llama-server")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", nargs="+", default=["auto"])
    parser.add_argument("--peer-precision", default="fp32", choices=DTYPES)
    parser.add_argument("--peer-batch-sizes", type=int, nargs="+", default=[8, 16, 32])
    options = parser.parse_args()

    opened = [TrainedModel(options.run, {"precision": precision}) for precision in options.precision]
    with options.data.open(encoding="utf-8") as file:
        chats = [json.loads(line)["messages"][:-1] for line in itertools.islice(file, options.rows)]
    prompts = opened[0].encoder.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    peer, new_tokens = transformers_and_peft(opened[0], options.peer_precision, options.new_tokens), options.new_tokens
    longest = max(map(len, prompts)) + new_tokens
    with ExitStack() as stack:
        batched = {f"anytune, {x.precision.name}": (ours(x, longest, new_tokens), len(prompts)) for x in opened}
        single = {name: (generate, 1) for name, (generate, _) in batched.items()} | {"transformers + PEFT": (peer, 1)}
        # This model has its own weights, so its engines cannot share the kept engine's packed ones.
        fresh = ours(TrainedModel(options.run, {"precision": options.precision[0]}), longest, new_tokens, False)
        batched[f"anytune, {opened[0].precision.name}, a new engine each time"] = fresh, len(prompts)
        batched |= {f"transformers + PEFT, batches of {size}": (peer, size) for size in options.peer_batch_sizes}
        for sides, slots in ((batched, len(prompts)), (single, 1)) if options.gguf else ():
            server = llama_cpp(options.gguf, slots, longest + 1, new_tokens)
            sides["llama.cpp, merged"] = stack.enter_context(server), slots
        # Loading and self-tests are no part of the race.
        for generate, at_once in (*batched.values(), *single.values()):
            generate(prompts[-1:], at_once)
        race(f"{len(prompts)} prompts at once", prompts, batched, options.rounds)
        race("One stream", prompts[:2], single, options.rounds)


if __name__ == "__main__":
    main()
