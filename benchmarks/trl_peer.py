"""TRL's SFTTrainer with PEFT, given the same rows, labels and starting adapter as anytune."""

from dataclasses import dataclass
from typing import Any

import torch

import anytune
from anytune.hardware.device import Device
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name
from anytune.training.job import Job
from benchmarks.runners import EndStep


@dataclass(frozen=True)
class TrlSetting:
    precision: str
    rows: int
    padding_free: bool = False
    autocast: bool = False
    checkpointing: bool = False
    speed_up: bool = False

    def __str__(self) -> str:
        switches = {"padding-free": self.padding_free, "autocast": self.autocast, "checkpointing": self.checkpointing}
        return ", ".join([self.precision, f"{self.rows} per micro-batch", *(x for x, on in switches.items() if on)])

    def __call__(self, job: Job, end_step: EndStep) -> None:
        _train(self, job, end_step)


def settings_to_try(device: Device, batch_size: int, checkpointing: bool) -> list[TrlSetting]:
    """An emulated 16-bit dtype is left out: it is several times slower than fp32."""
    precision = dtype_name(choose_precision(device).compute)
    autocasts = {"fp32": [False], "bf16": [False, True], "fp16": [True]}[precision]
    sizes = sorted({size for size in (1, 2, 4, batch_size) if batch_size % size == 0})
    return [
        TrlSetting(precision, rows, padding_free, autocast, checkpointing)
        for rows in sizes
        for padding_free in ([False, True] if rows > 1 else [False])
        for autocast in autocasts
    ]


def _load(setting: TrlSetting, job: Job) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype, options = DTYPES[setting.precision], {}
    if job.recipe.quantize == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    base = AutoModelForCausalLM.from_pretrained(
        job.source.name, revision=job.source.commit, dtype=dtype, device_map={"": job.device.torch_device}, **options
    )
    config = LoraConfig(
        task_type="CAUSAL_LM", r=job.recipe.rank, lora_alpha=job.recipe.alpha, target_modules=list(job.start.modules)
    )
    model = get_peft_model(base, config)
    with torch.no_grad():
        for name, weights in job.start.modules.items():
            base.get_submodule(name).lora_A["default"].weight.copy_(weights.a)
    return anytune.speed_up(model) if setting.speed_up else model


def _train(setting: TrlSetting, job: Job, end_step: EndStep) -> None:
    from datasets import Dataset, disable_progress_bars
    from transformers import PrinterCallback, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Pace(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                end_step(logs["loss"])

    disable_progress_bars()
    recipe = job.recipe
    config = SFTConfig(
        output_dir=recipe.out,
        per_device_train_batch_size=setting.rows,
        gradient_accumulation_steps=recipe.batch_size // setting.rows,
        padding_free=setting.padding_free,
        activation_checkpointing=setting.checkpointing,
        bf16=setting.autocast and setting.precision == "bf16",
        fp16=setting.autocast and setting.precision == "fp16",
        use_cpu=job.device.is_cpu,
        optim="adamw_torch_fused",
        learning_rate=recipe.lr,
        lr_scheduler_type="constant",
        max_grad_norm=recipe.max_grad_norm,
        max_steps=recipe.max_steps,
        max_length=None,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"input_ids": x.input_ids, "labels": x.labels} for x in job.splits.training])
    trainer = SFTTrainer(
        _load(setting, job), config, train_dataset=rows, processing_class=job.tokenizer, callbacks=[Pace()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
