"""Runs any causal LM through its own layers, and probes what is safe to do around them."""

from typing import Any

import torch
from torch import Tensor

from anytune.ops.dispatch import agree
from anytune.ops.layout import FlatBatch, Layout
from anytune.ops.linear_cross_entropy import LogitTransform


def _run_padded(model: Any, batch: FlatBatch) -> tuple[Tensor, Tensor]:
    """The logits of the right-padded rows, and where each target lies among their flattened positions."""
    layout = batch.layout
    is_token = torch.arange(layout.longest, device=layout.bounds.device) < layout.bounds.diff()[:, None]
    input_ids = batch.input_ids.new_zeros(is_token.shape).masked_scatter_(is_token, batch.input_ids)
    logits = model(input_ids=input_ids, attention_mask=is_token.long(), use_cache=False).logits
    rows = torch.bucketize(batch.target_positions, layout.bounds[1:].long(), right=True)
    return logits, rows * layout.longest + layout.positions[batch.target_positions]


def target_logits(model: Any, batch: FlatBatch) -> Tensor:
    logits, places = _run_padded(model, batch)
    return logits.flatten(0, 1).index_select(0, places)


def target_hidden_states(model: Any, batch: FlatBatch) -> Tensor:
    """What the head would read at each position with a target. The head itself sees one position a row."""
    taken = []

    def take(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor]:
        taken.append(inputs[0])
        return (inputs[0][:, :1].detach(),)

    with model.get_output_embeddings().register_forward_pre_hook(take):
        _, places = _run_padded(model, batch)
    (hidden,) = taken
    return hidden.flatten(0, 1).index_select(0, places)


def probe_batch(model: Any, *lengths: int) -> FlatBatch:
    """Rows of ordinary tokens, in which every position of the first row has a target."""
    embedding = model.get_input_embeddings().weight
    input_ids = (torch.arange(sum(lengths), device=embedding.device) * 7 + 11) % len(embedding)
    positions = torch.arange(lengths[0], device=embedding.device)
    return FlatBatch(input_ids, Layout.of(lengths, embedding.device), positions, input_ids[positions])


@torch.no_grad()
def read_logit_transform(model: Any) -> LogitTransform:
    """The scale and soft cap that the model puts on its head's output, measured since configs name them variously."""

    def through_model(values: float) -> float:
        def replace(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
            return torch.full_like(output, values, dtype=torch.float32)

        with model.get_output_embeddings().register_forward_hook(replace):
            return target_logits(model, probe_batch(model, 2))[0, 0].item()

    tiny, huge = 2.0**-14, 2.0**30
    scale, limit = through_model(tiny) / tiny, through_model(huge)
    return LogitTransform(scale, limit if limit < huge * scale / 2 else 0.0)


@torch.no_grad()
def head_is_separable(model: Any, transform: LogitTransform) -> bool:
    """Whether the logits are just the transform of the head's output, for large values too."""
    head, batch = model.get_output_embeddings(), probe_batch(model, 3, 4)

    def amplify(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        return output.float() * (100 / output.float().abs().amax(dim=-1, keepdim=True))

    with head.register_forward_hook(amplify):
        ours, own = transform(head(target_hidden_states(model, batch))), target_logits(model, batch)
    return agree([ours], [own], model.get_input_embeddings().weight.dtype)


@torch.no_grad()
def padding_isolates_rows(model: Any) -> bool:
    """Whether a row's logits stay the same when it is padded beside a longer row."""
    beside, alone = (target_logits(model, probe_batch(model, *lengths)) for lengths in ((5, 12), (5,)))
    return agree([beside], [alone], model.get_input_embeddings().weight.dtype)
