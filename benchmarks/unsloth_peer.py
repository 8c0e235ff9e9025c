"""The process in which Unsloth races, in its own environment.

On a CPU, Unsloth runs transformers + PEFT with a chunked loss, and none of its GPU kernels.
"""

import os
import sys
from pathlib import Path

from benchmarks.task import Task
from benchmarks.turns import Turns


def train(task: Task, turns: Turns) -> None:
    setting = task.setting
    switches = {
        "UNSLOTH_FORCE_CPU": task.device == "cpu",
        "UNSLOTH_CPU_COMPILE": setting.compile,
        "UNSLOTH_CPU_FROZEN_BF16": setting.bf16_storage,
        "UNSLOTH_DISABLE_STATISTICS": True,
    }
    os.environ.update({name: str(int(on)) for name, on in switches.items()})
    # Its generated files would otherwise land in the checkout.
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(task.adapter).with_name("unsloth_compiled_cache"))

    # It patches transformers and TRL, and so must come first.
    from unsloth import FastLanguageModel

    from benchmarks import sft

    checkpointing = setting.checkpointing and ("unsloth" if setting.offload else True)
    model, tokenizer = FastLanguageModel.from_pretrained(
        task.model,
        revision=task.revision,
        # Otherwise it may swap in its own upload of the model, quantised in another way.
        use_exact_model_name=True,
        max_seq_length=max(len(row["input_ids"]) for row in task.rows),
        dtype=sft.DTYPES[task.precision],
        load_in_4bit=task.quantize == "nf4",
        use_gradient_checkpointing=checkpointing,
    )
    if task.quantize == "nf4" and not getattr(model, "is_loaded_in_4bit", False):
        sys.exit("Unsloth fell back to an unquantised base")
    model = FastLanguageModel.get_peft_model(
        model,
        r=task.rank,
        lora_alpha=task.alpha,
        lora_dropout=task.dropout,
        use_dora=task.dora,
        target_modules=sorted({name.rpartition(".")[2] for name in sft.adapted_modules(task)}),
        use_gradient_checkpointing=checkpointing,
    )
    sft.copy_start(task, model)
    turns.start(task.device, ["unsloth", "unsloth_zoo", *sft.PACKAGES])
    sft.train(task, model, tokenizer, turns)


if __name__ == "__main__":
    train(Task.read(Path(sys.argv[1])), Turns())
