"""What the fused halves need under DeepSpeed's ZeRO-3, which otherwise gathers each projection around its own call."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from anytune.nn.sharders import GATHERED_BY_LAYER, unwrapped


def gather_layers_whole(decoder: Any) -> None:
    """DeepSpeed's leaf modules would do it too, but reduce a gradient once for each forward pass that it sums."""
    for layer in map(unwrapped, decoder.layers):
        if GATHERED_BY_LAYER in vars(layer):
            continue
        for weight in layer.parameters():
            sys.modules["deepspeed"].zero.register_external_parameter(layer, weight)
        for module in layer.modules():
            vars(module)[GATHERED_BY_LAYER] = module is not layer


def holds_everywhere(decoder: Any, fact: bool) -> bool:
    """DeepSpeed prefetches by the order in which modules are called, so all processes have to take the same path."""
    weight = next(decoder.parameters())
    flag = torch.tensor(int(fact), device=weight.device)
    dist.all_reduce(flag, dist.ReduceOp.MIN, weight.ds_process_group)
    return bool(flag)
