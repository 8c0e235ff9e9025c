"""Finds the linear layers of a transformers model."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from anytune.nn.linear import Linear


def find_linears(model: nn.Module) -> dict[str, nn.Module]:
    """By name, every module that computes just `x W' + b`. A shared module is listed under each of its names."""
    verdicts: dict[type, bool] = {nn.Linear: True, Conv1D: True}
    found = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, (nn.Linear, Conv1D)):
            if type(module) not in verdicts:
                verdicts[type(module)] = isinstance(module, Linear) or _acts_as_linear(module)
            if verdicts[type(module)]:
                found[name] = module
    return found


def _acts_as_linear(module: Any) -> bool:
    """Some subclasses only restate nn.Linear; others, such as routers, do more and must be left alone."""
    x, weight = torch.linspace(-2, 3, 6).view(2, 3), torch.linspace(-1, 2, 12).view(4, 3)
    bias = None if module.bias is None else torch.linspace(1, 2, 4)
    tensors = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    try:
        result = torch.func.functional_call(module, tensors, (x,))
        return isinstance(result, torch.Tensor) and torch.allclose(result, F.linear(x, weight, bias))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False


def is_transposed(module: nn.Module) -> bool:
    return module.transposed if isinstance(module, Linear) else isinstance(module, Conv1D)


def features(module: Any) -> tuple[int, int]:
    """(out, in)."""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


def decoder_linears(model: Any) -> dict[str, nn.Module]:
    """The linear layers of the text decoder, which leaves out the head and any vision tower."""
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    return {name: module for name, module in find_linears(model).items() if module in inside}
