"""What the fused halves need under DeepSpeed's ZeRO-3, which otherwise gathers each projection around its own call."""

from typing import Any

import torch
import torch.distributed as dist


def gather_layers_whole(decoder: Any) -> None:
    """As `deepspeed.utils.set_z3_leaf_modules` would. Without DeepSpeed, the mark does nothing."""
    for layer in decoder.layers:
        layer._z3_leaf = True


def with_input_that_needs_gradient(decoder: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed reduces a whole layer's gradients when its input gets one. With none due, it would reduce zeros."""
    input_ids, x = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if not torch.is_grad_enabled() or (input_ids is None) == (x is None):
        return arguments
    x = decoder.embed_tokens(input_ids) if x is None else x
    return arguments | {"input_ids": None, "inputs_embeds": x if x.requires_grad else x.detach().requires_grad_()}


def holds_everywhere(decoder: Any, fact: bool) -> bool:
    """DeepSpeed prefetches by the order in which modules are called, so all processes have to take the same path."""
    weight = next(decoder.parameters())
    flag = torch.tensor(int(fact), device=weight.device)
    dist.all_reduce(flag, dist.ReduceOp.MIN, weight.ds_process_group)
    return bool(flag)
