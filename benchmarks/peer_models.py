"""Loads a model as each peer's users do. Unsloth patches the other libraries, so none is imported until it is used."""

import os
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.task import Setting

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def transformers_base(
    model: str, device: str, precision: str, quantize: str, has_images: bool = False, **options: Any
) -> Any:
    import transformers
    from transformers import BitsAndBytesConfig

    auto = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    dtype = DTYPES[precision]
    if quantize == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return auto.from_pretrained(model, dtype=dtype, device_map={"": device}, **options)


def import_unsloth(device: str, setting: Setting, folder: Path) -> None:
    """Its generated files go into `folder`, and not into the checkout."""
    switches = {
        "UNSLOTH_FORCE_CPU": device == "cpu",
        "UNSLOTH_CPU_COMPILE": setting.compile,
        "UNSLOTH_CPU_FROZEN_BF16": setting.bf16_storage,
        # It would otherwise ignore load_in_4bit where 16-bit weights fit.
        "UNSLOTH_CPU_LOAD_IN_4BIT": True,
        "UNSLOTH_DISABLE_STATISTICS": True,
    }
    os.environ.update({name: str(int(on)) for name, on in switches.items()})
    os.environ["UNSLOTH_COMPILE_LOCATION"] = str(folder / "unsloth_compiled_cache")
    import unsloth  # noqa: F401


def unsloth_model(
    name: str, precision: str, quantize: str, setting: Setting, longest: int, lora: dict[str, Any], **options: Any
) -> tuple[Any, Any]:
    """The model with an adapter of PEFT's `lora` keys, and its tokenizer."""
    from unsloth import FastLanguageModel

    checkpointing = setting.checkpointing and ("unsloth" if setting.offload else True)
    model, tokenizer = FastLanguageModel.from_pretrained(
        name,
        # Otherwise it may swap in its own upload of the model, quantised in another way.
        use_exact_model_name=True,
        max_seq_length=longest,
        dtype=DTYPES[precision],
        load_in_4bit=quantize == "nf4",
        use_gradient_checkpointing=checkpointing,
        **options,
    )
    if quantize == "nf4" and not getattr(model, "is_loaded_in_4bit", False):
        sys.exit("Unsloth fell back to an unquantised base")
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=checkpointing, **lora), tokenizer
