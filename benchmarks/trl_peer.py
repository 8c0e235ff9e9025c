"""The process in which TRL races, with PEFT."""

import sys
from pathlib import Path

from benchmarks.peer_models import transformers_base
from benchmarks.task import Task
from benchmarks.turns import Turns


def train(task: Task, turns: Turns) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoProcessor, AutoTokenizer

    from benchmarks import sft

    options = {"experts_implementation": "eager"} if task.setting.eager_experts else {}
    precision = "fp32" if task.setting.fp32 else task.precision
    options |= {"has_images": task.has_images, "revision": task.revision}
    base = transformers_base(task.model, task.device, precision, task.quantize, **options)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=task.rank,
        lora_alpha=task.alpha,
        lora_dropout=task.dropout,
        use_dora=task.dora,
        target_modules=sft.adapted_modules(task),
    )
    model = get_peft_model(base, config)
    sft.copy_start(task, model)
    if task.setting.speed_up:
        import anytune

        anytune.speed_up(model, precision=task.speed_up_precision)
    turns.start(task.device, sft.PACKAGES)
    auto = AutoProcessor if task.has_images else AutoTokenizer
    processor = auto.from_pretrained(task.model, revision=task.revision, **task.processor_args or {})
    sft.train(task, model, processor, turns)


if __name__ == "__main__":
    train(Task.read(Path(sys.argv[1])), Turns())
