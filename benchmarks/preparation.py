"""Times the way from a file to tokens and labels, for anytune and TRL's SFTTrainer, at two sizes.

    python -m benchmarks.preparation --data chats.jsonl

The file's chats are repeated, each with a number of its own, until there are enough. Every measurement is a new
process with empty caches, apart from anytune's second start. Imports and loading the tokenizer are not timed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

MAX_LENGTH = 2048


def write_rows(source: Path, target: Path, count: int) -> None:
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    with target.open("w", encoding="utf-8") as file:
        for number, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
            *before, question, answer = row["messages"]
            question = question | {"content": f"{number}. {question['content']}"}
            file.write(json.dumps({"messages": [*before, question, answer]}) + "\n")


def ours(model: str, data: str) -> Callable[[], Callable[[], int]]:
    from anytune.data.splits import encoder_for, read_splits
    from anytune.models.loading.source import find_model
    from anytune.recipe.files import make_recipe

    recipe, source = make_recipe(None, {"data": data, "max_length": MAX_LENGTH}), find_model(model)
    tokenizer = source.tokenizer()

    def prepare() -> Callable[[], int]:
        splits, _ = read_splits(recipe, source, encoder_for(recipe, tokenizer))
        return lambda: sum(map(len, splits.training))

    return prepare


def trl(model: str, data: str, processes: int | None) -> Callable[[], Callable[[], int]]:
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    # Its weights play no part, so they are tiny.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    settings = {"max_length": MAX_LENGTH, "assistant_only_loss": True, "dataset_num_proc": processes}
    config = SFTConfig(str(Path(data).parent / "trl"), use_cpu=True, bf16=False, report_to="none", **settings)

    def prepare() -> Callable[[], int]:
        rows = datasets.Dataset.from_json(data)
        trainer = SFTTrainer(network, config, train_dataset=rows, processing_class=tokenizer)
        return lambda: sum(len(ids) for batch in trainer.train_dataset.iter(1000) for ids in batch["input_ids"])

    return prepare


def measure(prepare: Callable[[], Callable[[], int]]) -> dict[str, float]:
    """`prepare` returns what counts the tokens afterwards. Memory is this process's growth, without its workers."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    count_tokens = prepare()
    seconds = time.perf_counter() - started
    done.set()
    growth = max(*sizes, process.memory_info().rss) - sizes[0]
    return {"seconds": seconds, "growth_mib": growth / 2**20, "tokens": count_tokens()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="JSON Lines with 'messages'")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--trl-processes", type=int, nargs="*", default=[1, os.cpu_count()], help="none skips TRL")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure == "anytune":
        print(json.dumps(measure(ours(args.model, args.data))))
    elif args.measure:
        print(json.dumps(measure(trl(args.model, args.data, int(args.measure) if args.measure != "1" else None))))
    else:
        compare(args)


def compare(args: argparse.Namespace) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    runs = {"anytune": "anytune", "anytune, again": "anytune"} | {f"TRL, {x} proc.": str(x) for x in args.trl_processes}
    print(f"{'rows':>8}  {'':16}{'seconds':>8}{'rows/s':>9}{'+MiB':>7}{'tokens':>13}")
    for count in args.rows:
        with tempfile.TemporaryDirectory() as scratch:
            write_rows(Path(args.data), data := Path(scratch, "rows.jsonl"), count)
            for name, which in runs.items():
                caches = dict.fromkeys(("XDG_CACHE_HOME", "LOCALAPPDATA", "HF_DATASETS_CACHE"), f"{scratch}/{which}")
                command = [sys.executable, "-m", __spec__.name, "--model", args.model, "--data", str(data)]
                environment = os.environ | caches | {"HF_HUB_CACHE": HF_HUB_CACHE}
                done = subprocess.run([*command, "--measure", which], env=environment, capture_output=True, text=True)
                if done.returncode:
                    sys.exit(f"{name} failed:\n{done.stderr}")
                seconds, growth, tokens = json.loads(done.stdout.splitlines()[-1]).values()
                print(
                    f"{count:>8,}  {name:16}{seconds:8.2f}{count / seconds:9,.0f}{growth:7.0f}{tokens:13,}", flush=True
                )


if __name__ == "__main__":
    main()
