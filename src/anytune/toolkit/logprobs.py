"""`anytune.logprobs`: per-token log-probabilities, for a user's own objective."""

import math
import operator
from collections.abc import Sequence
from typing import Any, cast, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anytune.data.batching import Limits, Packing
from anytune.data.collating import lay_out
from anytune.data.examples import IGNORED, Example
from anytune.errors import InputError
from anytune.model_types import CausalLM
from anytune.models import own_layers
from anytune.models.adapters.switch import WhichAdapter, using_adapter
from anytune.models.fused.decoder import FlatDecoder
from anytune.models.linears import compute_of
from anytune.models.network import why_no_sharing
from anytune.models.rotary import depends_on_length, forget_longer_rows, rope_kinds
from anytune.models.speed_up import transformers_model
from anytune.nn.instances import evaluating, is_watched, running_device
from anytune.nn.linear import LogprobRequest, requesting
from anytune.nn.sharders import has_zero3_hooks, is_under_fsdp1, unwrapped
from anytune.ops.layout import FlatBatch
from anytune.ops.losses import LogitTransform

Rows = Sequence[Sequence[int] | Tensor]


def logprobs(wrapped: nn.Module, input_ids: Rows, labels: Rows, adapter: WhichAdapter) -> list[Tensor]:
    """See `anytune.logprobs`. It calls `wrapped`, so that DDP or a sharder around the model sees a usual pass."""
    model = fast_model(wrapped, "logprobs")
    if adapter not in get_args(WhichAdapter):
        raise InputError(f"adapter is {adapter!r}, but should be 'current', 'start' or 'none'.")
    rows = _checked_rows(model, input_ids, labels)
    if not rows:
        return []
    packing = _packing(wrapped, model, max(map(len, rows)))
    # As one unit, the rows make one micro-batch however many they are.
    (batch,) = lay_out([tuple(rows)], packing, Limits(1), running_device(model.get_input_embeddings()))
    parts = own_layers.single_rows(batch.tensors) if packing.kind == "single" else [batch.tensors]
    with using_adapter(model, adapter):
        values = torch.cat([_label_logprobs(wrapped, model, part, packing) for part in parts])
    return batch.by_row(values, rows)


def fast_model(wrapped: nn.Module, function: str) -> CausalLM:
    """The transformers model inside any wrappers. It has to be on the fast path for the public `function`."""
    if "logit_transform" not in vars(model := transformers_model(wrapped)):
        raise InputError(
            f"{function} needs a causal language model from anytune.load, add_lora or speed_up, but got a plain "
            f"{type(model).__name__}."
        )
    return model


def _packing(wrapped: nn.Module, model: CausalLM, longest_row: int) -> Packing:
    """The fastest way to put rows together that this model allows. Whether it takes padding is tested once."""
    decoder = model.get_decoder()
    # Under ZeRO-3 all ranks decide together which layers run, so the rows must suit the model's own layers too.
    if _takes_flat_rows(decoder) and not has_zero3_hooks(decoder):
        return Packing("flat", not why_no_sharing(decoder, longest_row), depends_on_length(decoder.config, longest_row))
    if "takes_padding" not in vars(model):
        # Only FSDP1's wrapper gathers the weights of its root.
        probed = cast(CausalLM, wrapped) if is_under_fsdp1(model) else model
        with evaluating(model):
            vars(model)["takes_padding"] = not (compute_of(model).reference or own_layers.why_no_padding(probed))
    return Packing("padded" if vars(model)["takes_padding"] else "single")


def _takes_flat_rows(decoder: object) -> bool:
    return isinstance(decoder, FlatDecoder) and not decoder.why_not_flat(drops_padding=True)


def _label_logprobs(wrapped: nn.Module, model: CausalLM, batch: FlatBatch, packing: Packing) -> Tensor:
    """The log-probability of each of the batch's labels. The head computes them where it can, and makes no logits."""
    arguments: dict[str, Any]
    if is_flat := packing.kind == "flat":
        arguments, positions = {"input_ids": batch.input_ids[None], "use_cache": False}, batch.label_positions
    else:
        forget_longer_rows(model, batch.layout.longest)
        arguments, positions = own_layers.padded_inputs(model, batch, rounds=packing.kind == "padded")
    head, transform = unwrapped(model.get_output_embeddings()), vars(model)["logit_transform"]
    # A hook on the head must see real logits.
    is_fused = transform is not None and not is_watched(head)
    shape = arguments["input_ids"].shape
    request = LogprobRequest(head if is_fused else None, shape, positions, batch.labels, transform or LogitTransform())
    request.layout = batch.layout if is_flat else None
    with requesting(request):
        logits = wrapped(**arguments, return_dict=True).logits
    if request.result is not None:
        return request.result_behind(logits)
    logits = logits.flatten(0, 1).index_select(0, positions.to(logits.device))
    return -F.cross_entropy(logits.float(), batch.labels.to(logits.device), reduction="none")


def _checked_rows(model: CausalLM, input_ids: Rows, labels: Rows) -> list[Example]:
    """The caller's rows, if the model can take them. A GPU kernel would not notice an id or position out of range."""
    all_ids, all_labels = _as_lists("input_ids", input_ids), _as_lists("labels", labels)
    if len(all_ids) != len(all_labels):
        raise InputError(f"input_ids has {len(all_ids):,} rows, but labels has {len(all_labels):,}.")
    embedded, predicted = own_layers.vocabulary_sizes(model)
    config = model.config.get_text_config(decoder=True)
    context = getattr(config, "max_position_embeddings", None) or 0
    # Dynamic RoPE runs past the context.
    longest = context if context > 0 and "dynamic" not in rope_kinds(config) else math.inf
    rows = [Example(f"row {index}", *pair) for index, pair in enumerate(zip(all_ids, all_labels, strict=True))]
    for index, row in enumerate(rows):
        if not row.input_ids:
            raise InputError(f"input_ids[{index}] is empty. Each row needs at least one token.")
        if len(row) > longest:
            raise InputError(
                f"input_ids[{index}] has {len(row):,} tokens, but the model's context is {context:,}. Cut the row, "
                "or load the model with rope_scaling."
            )
        if len(row.labels) != len(row):
            raise InputError(
                f"labels[{index}] has {len(row.labels):,} values, but input_ids[{index}] has {len(row):,}. Give each "
                f"token a label, unshifted: its own id, or {IGNORED} to leave it out."
            )
        if outside := [token for token in row.input_ids if not 0 <= token < embedded]:
            raise InputError(f"input_ids[{index}] has {outside[0]}, which is none of the {embedded:,} token ids.")
        if outside := [label for label in row.labels if label != IGNORED and not 0 <= label < predicted]:
            raise InputError(
                f"labels[{index}] has {outside[0]}, which is neither {IGNORED} nor one of the {predicted:,} token ids."
            )
    if getattr(input_ids, "ndim", None) == 2:
        _refuse_left_padding(model, rows)
    return rows


def _refuse_left_padding(model: CausalLM, rows: list[Example]) -> None:
    """Without a mask, padding would be read as text. After a row's last label that is harmless, but not before it."""
    if len({row.input_ids[0] for row in rows}) == 1:
        # A model's first token may also be the one that it pads with.
        return
    pad, stops = model.generation_config.pad_token_id, model.generation_config.eos_token_id
    fillers = {pad, *(stops if isinstance(stops, list) else [stops])}
    for index, row in enumerate(rows):
        if row.input_ids[0] in fillers and row.labels[0] == IGNORED:
            raise InputError(
                f"input_ids[{index}] starts with {row.input_ids[0]}, which looks like padding, and the model would "
                "read it as text. Pass lists of rows without padding, such as [row[mask.bool()] for row, mask in "
                "zip(input_ids, attention_mask)], and the same for labels."
            )


def _as_lists(name: str, rows: Any) -> list[list[int]]:
    try:
        return [list(map(token_id, row.tolist() if isinstance(row, Tensor) else row)) for row in rows]
    except TypeError as error:
        raise InputError(
            f"{name} should be a list of rows, each a list of integers or a 1-D tensor of them, but {error}."
        ) from None


def token_id(value: Any) -> int:
    if isinstance(value, bool):
        # A mask would pass for the ids 0 and 1.
        raise TypeError(f"it has {value}, as a mask would")
    return operator.index(value)
