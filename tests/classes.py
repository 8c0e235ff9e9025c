"""Model-written rows for a tiny classifier, whose labels share their first tokens."""

import csv
import random

from tests import tiny

LABELS = ["card lost", "card late", "card", "refund", "=top up"]


def tickets(count, seed=0, labels=LABELS):
    """A ticket ends with a word that gives its class away."""
    draw = random.Random(seed)
    classes = [draw.randrange(len(labels)) for _ in range(count)]
    texts = [" ".join([*draw.choices(tiny.WORDS, k=draw.randint(2, 6)), tiny.WORDS[index]]) for index in classes]
    return [{"text": text, "category": labels[index]} for text, index in zip(texts, classes, strict=True)]


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return path
