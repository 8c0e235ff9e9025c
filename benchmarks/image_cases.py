"""The three cases of the race on images, each a file of rows in the order in which they are trained."""

import json
import math
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.drawings import shapes
from benchmarks.workload import Workload

FIRST, LATER, QUESTIONS = "first-epoch", "later-epoch", "four-questions"
_IMAGES_READ = 512


def cases(workload: Workload, folder: Path) -> list[Workload]:
    """Each has a warm-up on images of its own, and then one whole epoch. LATER needs the features that FIRST leaves."""
    size, count, draw = workload.batch_size, workload.steps * workload.batch_size, random.Random(0)
    warm_up, first = _rows(folder / "warm-up", size, 1, draw), _rows(folder / FIRST, count, 1, draw)
    epochs = {FIRST: first, LATER: first, QUESTIONS: _rows(folder / QUESTIONS, count, 4, draw)}
    return [
        replace(
            workload,
            name=f"{workload.name}, {case}",
            data=_write(folder / f"{case}.jsonl", warm_up + draw.sample(rows, count)),
            # At the default rate with no warm-up, rounding soon takes two trainers to different losses.
            changes=workload.changes | {"lr": 2e-4},
            feature_cache=str(folder / "features" / (FIRST if case == LATER else case)),
        )
        for case, rows in epochs.items()
    ]


def seconds_to_read(workload: Workload, folder: Path) -> float:
    """What one more image adds to anytune's reading of the data, which comes before step 1."""
    rows, seconds = _rows(folder / "read", workload.batch_size + _IMAGES_READ, 1, random.Random(1)), []
    for part in rows[: workload.batch_size], rows:
        new = replace(workload, data=_write(folder / f"read-{len(part)}.jsonl", part))
        started = time.perf_counter()
        new.checked_job(str(folder / "run"))
        seconds.append(time.perf_counter() - started)
    return (seconds[1] - seconds[0]) / _IMAGES_READ


def _rows(folder: Path, count: int, questions: int, draw: random.Random) -> list[dict[str, Any]]:
    """Chats in TRL's form, with so many questions on each image."""
    folder.mkdir()
    rows = []
    for number in range(math.ceil(count / questions)):
        image, answers = shapes(draw)
        image.save(file := folder / f"{number}.png")
        for question, answer in draw.sample(list(answers.items()), questions):
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            rows.append({"images": [str(file)], "messages": messages})
    return rows[:count]


def _write(file: Path, rows: list[dict[str, Any]]) -> str:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(file)
