"""Runs exported weights, and compares what they predict with the trained model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from anytune.exports.subject import Subject


@dataclass(frozen=True)
class Agreement:
    # The mean KL divergence from the trained model's predictions, in nats.
    divergence: float
    # The share of positions with the same likeliest token.
    same_token: float


def compare(subject: Subject, config: Any, tensors: Mapping[str, Callable[[], Tensor]]) -> Agreement:
    """`tensors` reads each weight back from the export, by transformers' name."""
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict({name: read() for name, read in tensors.items()}, strict=False)
    ids = torch.tensor([subject.encoder.tokenizer("The ship sails north at dawn.")["input_ids"]])
    with torch.no_grad():
        ours, theirs = (x(ids).logits[0].float().log_softmax(-1) for x in (subject.trained.network().model, model))
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item()
    return Agreement((ours.exp() * (ours - theirs)).sum(-1).mean().item(), same)
