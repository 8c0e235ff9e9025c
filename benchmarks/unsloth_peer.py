"""The process in which Unsloth races, in its own environment.

On a CPU, Unsloth runs transformers + PEFT with a chunked loss, and none of its GPU kernels.
"""

import sys
from pathlib import Path

from benchmarks.peer_models import import_unsloth, unsloth_model
from benchmarks.task import Task
from benchmarks.turns import Turns


def train(task: Task, turns: Turns) -> None:
    import_unsloth(task.device, task.setting, Path(task.adapter).parent)
    from benchmarks import sft

    lora = {"r": task.rank, "lora_alpha": task.alpha, "lora_dropout": task.dropout, "use_dora": task.dora}
    lora["target_modules"] = sorted({name.rpartition(".")[2] for name in sft.adapted_modules(task)})
    longest = max(len(row["input_ids"]) for row in task.rows)
    loading = task.model, task.precision, task.quantize, task.setting, longest
    model, tokenizer = unsloth_model(*loading, lora, revision=task.revision)
    sft.copy_start(task, model)
    turns.start(task.device, ["unsloth", "unsloth_zoo", *sft.PACKAGES])
    sft.train(task, model, tokenizer, turns)


if __name__ == "__main__":
    train(Task.read(Path(sys.argv[1])), Turns())
