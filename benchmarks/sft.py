"""What the peers have in common: a PEFT adapter, trained by TRL's trainer. Import Unsloth before this."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import trl
from datasets import Dataset, Image, List
from peft.utils.integrations import dequantize_module_weight
from safetensors import safe_open
from transformers import PrinterCallback, TrainerCallback
from trl import SFTConfig, SFTTrainer

from benchmarks.task import Task, scattered
from benchmarks.turns import Turns

PACKAGES = ["torch", "transformers", "trl", "peft", "bitsandbytes"]


def adapted_modules(task: Task) -> list[str]:
    with safe_open(task.adapter, "pt") as start:
        return list(start.keys())


@torch.no_grad()
def copy_start(task: Task, model: Any) -> None:
    with safe_open(task.adapter, "pt") as start:
        for name in adapted_modules(task):
            layer = model.get_base_model().get_submodule(name)
            layer.lora_A["default"].weight.copy_(start.get_tensor(name))
            if task.dora:
                # PEFT rounds its first magnitudes to the base's dtype, and so in 16 bits starts from another model.
                weight = dequantize_module_weight(layer.get_base_layer()).float()
                layer.lora_magnitude_vector["default"].weight.copy_(weight.norm(dim=int(not layer.fan_in_fan_out)))


def _dpo_trainer() -> type:
    class OnOurTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

    return OnOurTokens


def _with_our_labels(collate: Callable[..., Any], rows: list[dict[str, Any]]) -> Any:
    """TRL's collator makes the tokens and pixels. Its own answer-only loss would also train what follows a turn."""
    batch = collate(rows)
    batch["labels"].fill_(-100)
    for row, ids, labels in zip(rows, batch["input_ids"], batch["labels"], strict=True):
        length = len(row["input_ids"])
        if ids[:length].tolist() != row["input_ids"]:
            raise ValueError(f"TRL's tokens {ids.tolist()} are not anytune's {row['input_ids']}")
        labels[:length] = torch.tensor(row["labels"])
    return batch


def train(task: Task, model: Any, tokenizer: Any, turns: Turns) -> None:
    class Pace(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                turns.end_step(logs["loss"], logs.get("completions/mean_length"))

    setting = task.setting
    # transformers is renaming this key, and TRL turns it on by default.
    renamed = "activation_checkpointing" in SFTConfig.__dataclass_fields__
    checkpointing = {"activation_checkpointing" if renamed else "gradient_checkpointing": setting.checkpointing}
    # anytune leaves the expert-balancing loss off, and TRL would add it.
    balancing = {"router_aux_loss_coef": 0.0} if "router_aux_loss_coef" in SFTConfig.__dataclass_fields__ else {}
    trainer_class, config_class, own = SFTTrainer, SFTConfig, {"dataset_kwargs": {"skip_prepare_dataset": True}}
    if task.beta:
        trainer_class, config_class, own = _dpo_trainer(), trl.DPOConfig, {"beta": task.beta}
    own |= {"padding_free": setting.padding_free, "max_length": None, "train_sampling_strategy": "sequential"}
    own |= {"remove_unused_columns": False} if task.has_images else {}
    if task.generations:
        trainer_class, config_class = functools.partial(trl.GRPOTrainer, reward_funcs=scattered), trl.GRPOConfig
        own = {"num_generations": task.generations, "max_completion_length": task.max_new_tokens}
        own |= {"shuffle_dataset": False, "use_transformers_continuous_batching": setting.continuous_batching}
    with tempfile.TemporaryDirectory() as out:
        config = config_class(
            output_dir=out,
            per_device_train_batch_size=setting.rows,
            gradient_accumulation_steps=task.batch_size * (task.generations or 1) // setting.rows,
            bf16=setting.autocast and task.precision == "bf16",
            fp16=setting.autocast and task.precision == "fp16",
            use_cpu=task.device == "cpu",
            optim="adamw_torch_fused",
            learning_rate=task.lr,
            lr_scheduler_type="constant",
            warmup_steps=0,
            weight_decay=task.weight_decay,
            max_grad_norm=task.max_grad_norm,
            max_steps=len(task.rows) // task.batch_size,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **checkpointing,
            **balancing,
            **own,
        )
        rows = Dataset.from_list(task.rows)
        if task.has_images:
            # The loader works one micro-batch ahead. Without rows to spare, the last step would skip that work.
            rows = Dataset.from_list(task.rows + task.rows[: task.batch_size]).cast_column("images", List(Image()))
        trainer = trainer_class(model=model, args=config, train_dataset=rows, processing_class=tokenizer)
        if task.has_images:
            trainer.data_collator = functools.partial(_with_our_labels, trainer.data_collator)
        trainer.add_callback(Pace())
        trainer.remove_callback(PrinterCallback)
        trainer.train()
