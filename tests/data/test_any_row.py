"""Seeded properties of the shapes and the labeller."""

import itertools
import random
import re

import pytest

from anytune import InputError
from anytune.data import entries
from anytune.data.chat.named import FORMATS
from tests import tiny
from tests.data.labelling import SOURCES, dataset_of, runs_of, tool_chat
from tests.tiers import tiered

TEMPLATES = [
    "qwen3",
    "gptoss",
    "gemma4_training",
    "glm4moe",
    "llama3_1",
    "mistral_v3",
    "deepseek_r1_distill",
    "smolvlm",
]
SCRAPS = ["", " ", "\n", "the", "\U0001f600", "\x00", "\u2028", "{{ 1 }}", "{% x", '"', "\\", "{", "[1]", "QZ7XJ"]
SCRAPS += ["\ud83d", "<|end|>", "<|start|>", "<s>", "<|im_end|>", "<think>", "</think>", "<tool_response>", "assistant"]
SCRAPS += ["\U00100001"]
KEYS = [
    *("messages", "conversations", "prompt", "completion", "text", "instruction", "input", "output", "history"),
    "tools",
    *("system", "role", "from", "content", "value", "type", "weight", "tool_calls", "function", "name", "arguments"),
    *("thinking", "id", "tool_call_id", "Role", ""),
    *("context", "question", "answer", "answers", "solution", "choices", "label", "chosen", "rejected", "input_ids"),
    *("labels", "parts", "contents", "human", "assistant", "train", "train_detail", "begin_offset", "toolResult"),
]
WORDS = ["user", "assistant", "system", "tool", "function_call", "observation", "text"]


def any_value(draw, depth=0):
    kind = draw.randrange(8 if depth < 3 else 5)
    if kind < 2:
        return "".join(draw.choices(SCRAPS, k=draw.randrange(4)))
    if kind < 5:
        return draw.choice([None, True, 0, 1, -2.5, 10**30, float("inf"), [], {}, *WORDS])
    if kind == 5:
        return [any_value(draw, depth + 1) for _ in range(draw.randrange(4))]
    return {draw.choice(KEYS): any_value(draw, depth + 1) for _ in range(draw.randrange(5))}


def mutated(draw, value):
    if draw.random() < 0.04:
        return any_value(draw)
    if isinstance(value, dict):
        extra = {draw.choice(KEYS): any_value(draw)} if draw.random() < 0.1 else {}
        return {key: mutated(draw, x) for key, x in value.items() if draw.random() > 0.02} | extra
    if isinstance(value, list):
        return [mutated(draw, x) for x in (draw.choices(value, k=4) if value and draw.random() < 0.2 else value)]
    return value + "".join(draw.choices(SCRAPS[:14] + SCRAPS[15:], k=2)) if value in ("ASK1", "REPLY1") else value


@pytest.mark.parametrize(
    ("name", "train_on"),
    tiered(itertools.product(["chatml", *TEMPLATES], ["assistant", "all"]), quick=[0], slow=[3]),
)
def test_any_row_gives_examples_or_a_reason(name, train_on, monkeypatch):
    draw, tokenizer = random.Random(f"{name} {train_on}"), tiny.tokenizer(SOURCES.get(name))
    seeds = [tool_chat(), *tiny.chats(2), {"instruction": "ASK1", "output": "REPLY1", "history": [["a", "b"]]}]
    rows = [row if isinstance(row := mutated(draw, draw.choice(seeds)), dict) else {"text": row} for _ in range(250)]
    rows += [{draw.choice(KEYS[:11]): any_value(draw) for _ in range(3)} for _ in range(100)]
    settings = {"name": name if name in FORMATS else None, "train_on": train_on}
    # Such a jumble of columns may refuse the file as a whole, which would keep its rows from being tried.
    with monkeypatch.context() as patch:
        patch.setattr(entries, "suspects", lambda meanings: [])
        dataset = dataset_of(rows, tokenizer, skip_bad_rows=True, **settings)
    origins = {x.origin for x in dataset.examples} | {x.partition(":")[0] for x in (*dataset.skipped, *dataset.dropped)}
    assert len(origins) == len(rows) and len(dataset.examples) > 40 and len(dataset.skipped) > 40
    with pytest.raises(InputError, match=r"^row \d+: "):
        dataset_of(rows, tokenizer, **settings)


@pytest.mark.slow
def test_any_few_rows_are_read_or_refused_with_a_row():
    draw, tokenizer, refusals = random.Random(0), tiny.tokenizer(), 0
    seeds = [{"text": "a"}, {"question": "a", "answer": "b"}, tiny.chats(1)[0]]
    for _ in range(100):
        rows = [draw.choice(seeds) | {draw.choice(KEYS): any_value(draw) for _ in range(2)} for _ in range(3)]
        try:
            dataset_of(rows, tokenizer, skip_bad_rows=True, classify=draw.random() < 0.2)
        except InputError as error:
            assert re.match(r"row \d: ", str(error))
            refusals += 1
    assert 10 < refusals < 90


@pytest.mark.parametrize("name", tiered([*FORMATS, *TEMPLATES], quick=[0, 1, len(FORMATS)]))
def test_whatever_the_turns_say_just_the_answers_are_trained(name):
    draw, tokenizer = random.Random(name), tiny.tokenizer(SOURCES.get(name))
    scraps = [x for x in SCRAPS if x not in ("\ud83d", "<think>", "</think>", "\U00100001")]

    def text(word):
        before, after = ("".join(draw.choices(scraps, k=draw.randrange(3))) for _ in range(2))
        # An end token at an answer's end would be taken for its ending.
        return f"{before}{word}{after}" + "." * after.rstrip().endswith(">")

    def turns(count):
        for number in range(count):
            yield {"role": "user", "content": text(f"ASK{number}")}
            yield {"role": "assistant", "content": text(f"REPLY{number}"), "weight": int(number != 1)}

    rows = [{"messages": list(turns(draw.randint(1, 3)))} for _ in range(40)]
    dataset = dataset_of(rows, tokenizer, name=name if name in FORMATS else None)
    for row, example in zip(rows, dataset.examples, strict=True):
        answers = [x["content"].strip() for x in row["messages"] if x.get("weight")]
        trained = [piece for is_trained, piece in runs_of(example, tokenizer) if is_trained]
        for answer, piece in zip(answers, trained, strict=True):
            assert answer in piece and re.findall(r"(?:ASK|REPLY)\d", piece) == re.findall(r"REPLY\d", answer)
        assert tokenizer.bos_token_id not in example.input_ids[1:]
