"""Teaches a model to prefer short answers, at several rates, and measures the held-out pairs and its own answers.

The pairs are model-written: the model's own answer to a question is rejected, and its first sentence is chosen.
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

_FORMS = ("Tell me about {}.", "What should I know about {}?", "Why do people care about {}?", "Explain {} to me.")
_TOPICS = (
    "tides", "volcanoes", "honey bees", "sourdough", "lighthouses", "chess", "glaciers", "bicycles", "coral reefs",
    "jazz", "compost", "comets", "olive oil", "sleep", "bridges", "owls", "maps", "tea", "rainbows", "libraries",
    "wool", "deserts", "violins", "rivers", "vaccines", "pottery", "magnets", "penguins", "coffee", "sailing",
    "fossils", "rice", "clouds", "batteries", "castles", "wolves", "salt", "telescopes", "gardening", "trains",
    "mushrooms", "paper", "earthquakes", "swimming", "cheese", "satellites", "forests", "poetry", "glass", "whales",
    "windmills", "running", "islands", "clocks", "spices", "spiders", "photography", "canals", "snow", "cotton",
)  # fmt: skip
_HELD_OUT_TOPICS = 10
_MAX_NEW_TOKENS = 80
_SENTENCE = re.compile(r".{20,}?[a-z][.!?](?=\s|$)", re.DOTALL)

Row = dict[str, Any]


def make_pairs(model: str) -> list[Row]:
    """The held-out topics come last. A question whose answer has one sentence makes no pair."""
    topics = random.Random(0).sample(_TOPICS, len(_TOPICS))
    questions = [{"prompt": form.format(topic), "topic": topic} for topic, form in itertools.product(topics, _FORMS)]
    pairs = []
    for row in anytune.predict(model, data=questions, max_new_tokens=_MAX_NEW_TOKENS):
        if len(sentences := _SENTENCE.findall(row.pop("prediction"))) > 1:
            split = "test" if row.pop("topic") in topics[-_HELD_OUT_TOPICS:] else "train"
            pairs.append(row | {"chosen": sentences[0], "rejected": "".join(sentences), "split": split})
    return pairs


def answers_of(run: str | Path, held_out: list[Row]) -> list[str]:
    questions = [{"prompt": row["prompt"]} for row in held_out]
    return [row["prediction"] for row in anytune.predict(run, data=questions, max_new_tokens=_MAX_NEW_TOKENS)]


def is_one_sentence(answer: str) -> bool:
    return _SENTENCE.findall(answer) == [answer]


def measure(pairs: list[Row], out: Path, **keys: Any) -> Row:
    """The last held-out figures of a run with these recipe keys, and its answers to the held-out questions."""
    training, held_out = ([row for row in pairs if row["split"] == split] for split in ("train", "test"))
    run = anytune.train(data=training, eval_data=held_out, out=out, samples=0, **keys)
    last = json.loads((run.path / "metrics.jsonl").read_bytes().splitlines()[-1])
    first = json.loads((run.path / "run.json").read_bytes())["first_eval"]
    fall = last["eval_chosen_logprob"] - first["eval_chosen_logprob"]
    return last | {"chosen_change": fall, "answers": answers_of(run.path, held_out)}


def _line(name: str, answers: list[str], figures: Row | None = None) -> str:
    formats = {"step": "", "eval_loss": ".3f", "eval_accuracy": ".0%", "chosen_change": "+.2f"}
    cells = [format(figures[key], form) if figures else "" for key, form in formats.items()]
    words = statistics.fmean(len(answer.split()) for answer in answers)
    cells += [f"{statistics.fmean(map(is_one_sentence, answers)):.0%}", f"{words:.0f}", json.dumps(answers[0][:90])]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.preferences", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--pairs", type=Path, required=True, metavar="FILE", help="JSON Lines; made if it is not there")
    add("--objective", nargs="+", default=["dpo"])
    add("--lr", nargs="+", default=["auto"])
    add("--epochs", type=int, default=1)
    add("--batch-size", type=int, default=16)
    args = parser.parse_args()
    if not args.pairs.exists():
        args.pairs.write_text("".join(json.dumps(row) + "\n" for row in make_pairs(args.model)), encoding="ascii")
    pairs = list(map(json.loads, args.pairs.read_bytes().splitlines()))
    print("| Run | Steps | Held-out loss | Accuracy | Chosen log-probability | One sentence | Words | First answer |")
    print(_line("Before", answers_of(args.model, [row for row in pairs if row["split"] == "test"])), flush=True)
    for objective, lr in itertools.product(args.objective, args.lr):
        with tempfile.TemporaryDirectory() as out:
            keys = {"objective": objective, "lr": lr, "epochs": args.epochs, "batch_size": args.batch_size}
            figures = measure(pairs, Path(out), model=args.model, **keys)
        print(_line(f"{objective} at {lr}", figures["answers"], figures), flush=True)


if __name__ == "__main__":
    main()
