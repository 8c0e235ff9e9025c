"""Tiny models whose chat template uses tokens that they lack, or never learned."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests import oracle, tiny

BASE = len(tiny.tokenizer())
# The template does not use the token between them.
OPEN, UNUSED, CLOSE = range(BASE, BASE + 3)
GROWN = BASE + 3


def tokenizer():
    made = tiny.tokenizer(tiny.CHATML.replace("<|start|>", "<|open|>").replace("<|end|>", "<|close|>"))
    made.add_tokens(["<|open|>", "<|unused|>", "<|close|>"], special_tokens=True)
    made.eos_token = "<|close|>"
    return made


def save_model(folder, family="llama", dtype=torch.float32, vocab_size=BASE, change=None, **config):
    model = tiny.model(family, vocab_size=vocab_size, **config)
    if change is not None:
        with torch.no_grad():
            change(model)
    model.to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def resized_base(folder, **options):
    model = oracle.base_model(folder, **options)
    if model.config.vocab_size < GROWN:
        model.resize_token_embeddings(GROWN)
    return model


def save_adapter(model_folder, folder, indices, targets="all-linear"):
    """Have PEFT write an adapter whose B is not zero, and whose token rows differ from the base's."""
    torch.manual_seed(1)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=targets, r=4, trainable_token_indices=indices)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(resized_base(model_folder), config)
        for name, parameter in model.named_parameters():
            if ".lora_B." in name or "trainable_tokens_delta" in name:
                torch.nn.init.normal_(parameter, std=0.05 if ".lora_B." in name else 0.15)
        model.save_pretrained(folder)
    return folder


def adapted_model(model_folder, adapter_folder, **options):
    return PeftModel.from_pretrained(resized_base(model_folder, **options), adapter_folder, is_trainable=True).eval()


@torch.no_grad()
def logits(model):
    input_ids = torch.tensor([[OPEN, 5, 80, CLOSE, UNUSED, 2, OPEN, 40]], device=model.device)
    return model(input_ids=input_ids).logits.cpu()
