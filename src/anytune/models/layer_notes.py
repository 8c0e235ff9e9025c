"""What the plan and the training loop should know of a fused decoder's layers."""

from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.models.families import (
    attention_need,
    described,
    has_experts_beside,
    is_mixture,
    is_recurrent,
    layer_shape,
    layers_of,
    why_own_mlp,
)
from anytune.models.layer_inputs import needs_side_input
from anytune.models.rotary import depends_on_length
from anytune.models.tables import large_tables, tables_in_host
from anytune.ops.attend.choice import choose_attention
from anytune.ops.delta.choice import choose_delta_rule


def notes_on_layers(decoder: Any, device: Device, dtype: torch.dtype, moves_tables: bool = False) -> str:
    """Empty where all of each layer is fused, and attention has one back end.

    `moves_tables` is for a skeleton, whose large tables are still to be placed.
    """
    family, layers, shape, notes = described(decoder), layers_of(decoder), layer_shape(decoder), []
    if reason := next(filter(None, (why_own_mlp(family, layer) for layer in layers)), ""):
        notes.append(f"the MLP runs its own code, since {reason}")
    if shape.delta is not None:
        rule, why = choose_delta_rule(device, dtype, shape.delta)
        notes.append(f"the delta rule runs in {rule.backend}" + f", {why}" * bool(why))
    if family.picks_keys and shape.heads:
        notes.append(
            f"rows of more than {decoder.config.indexer_budget:,} tokens take the model's own sparse attention"
        )
    if shape.heads and layer_shape(decoder, -1).head_dim not in (0, shape.head_dim):
        needs = attention_need(decoder, dtype), attention_need(decoder, dtype, index=-1)
        first, last = (choose_attention(device, need).backend for need in needs)
        notes += [f"heads of {needs[1].head_dim} take {last} attention"] * (first != last)
    if tables := list(large_tables(decoder)) if moves_tables else tables_in_host(decoder):
        notes.append(f"{tables[0].rpartition('.')[2]} stays in the host, since the device's memory is short")
    return "; ".join(notes)


def why_layers_read_layout(decoder: Any, longest_row: int) -> str:
    """Why the ops that run depend on more of a batch than its sizes, its positions and attention's own tables."""
    family, config = described(decoder), decoder.config
    if is_recurrent(decoder):
        return "its recurrent layers follow the lengths of rows"
    if any(is_mixture(family, layer) or has_experts_beside(layer) for layer in layers_of(decoder)):
        return "its experts get other numbers of tokens in each batch"
    if needs_side_input(decoder, family):
        return "its layers look each batch's tokens up in a table of their own"
    grows = family.scales_queries and longest_row > config.rope_parameters["original_max_position_embeddings"]
    if grows or family.picks_keys or depends_on_length(config):
        return "its attention depends on the lengths of rows"
    return ""
