"""Finds the rows in a batch as transformers takes it, padded or packed.

`unpad` lays the rows flat for the fused blocks. `run_rows_separately` runs packed rows through a recurrent model's own
layers, which would otherwise carry one row's state into the next.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anytune.errors import InputError
from anytune.model_types import TextDecoder
from anytune.ops.layout import Layout

_STATEFUL_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "hybrid_sliding"}
# Arguments that describe the packed batch, and mean nothing once its rows are separated.
_PACKING_ARGUMENTS = (
    *("attention_mask", "position_ids", "cache_position", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
_REFUSAL = "Packed rows cannot be kept apart in this model's recurrent layers, since {}. Pad the rows instead."


@dataclass(frozen=True)
class Unpadded:
    """A batch's rows, laid end to end without their padding."""

    layout: Layout
    # The tokens' positions in the flattened batch; None if there is no padding.
    indices: Tensor | None


def along_one_axis(positions: Tensor) -> Tensor:
    """Reduce multimodal position ids, [axes, batch, positions], to one axis if all agree, as for text."""
    return positions[0] if positions.ndim == 3 and (positions == positions[0]).all() else positions


def unpad(
    arguments: dict[str, Any],
    shape: torch.Size,
    device: torch.device,
    has_windows: bool,
    is_hybrid: bool,
    is_flash: bool,
) -> Unpadded | str:
    """The rows of a call with `shape` [batch, positions], or why they cannot be laid flat.

    Padding inside a row cannot be dropped if it takes up positions of a sliding window or a hybrid's convolution.
    """
    mask, position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        return "its attention mask is not [batch, positions]"
    if position_ids is not None and position_ids.shape not in (shape, (1, shape[1])):
        return "its position ids are not [batch, positions]"
    # `seq_idx` gives each token's packed row. Only a hybrid's layers read it.
    row_ids = arguments.get("seq_idx") if is_hybrid else None
    if row_ids is not None and row_ids.shape != shape:
        return "its seq_idx is not [batch, positions]"
    is_token = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    if not is_token.any():
        return "it has no tokens"
    indices = is_token.flatten().nonzero()[:, 0]
    is_first = (is_token.cumsum(dim=1) == 1) & is_token
    if (has_windows or is_hybrid) and (indices.diff() != 1)[~is_first.flatten()[indices[1:]]].any():
        return "a sliding window or a convolution would span padding inside a row"

    if position_ids is None:
        # Each row starts from zero, as if it ran alone.
        positions = torch.arange(shape[1]) - is_first.int().argmax(dim=1, keepdim=True)
    else:
        positions = position_ids.cpu().expand(shape)
    # transformers finds packed rows from `cu_seq_lens_q` or the positions when there is no mask. Flash attention and
    # a hybrid's layers also do so beside a mask that hides nothing.
    is_full, bounds = len(indices) == shape.numel(), arguments.get("cu_seq_lens_q")
    if bounds is not None and (mask is None or (is_full and (is_flash or is_hybrid))):
        is_first.view(-1)[bounds[bounds < shape.numel()].cpu().long()] = True
    elif mask is None:
        is_first[:, 1:] |= positions.diff(dim=1) != 1
    elif is_full and is_flash and shape[0] == 1:
        is_first |= positions == positions.min()
    if row_ids is not None:
        is_first[:, 1:] |= row_ids.cpu().diff(dim=1) != 0

    starts = is_first.flatten()[indices].nonzero()[:, 0]
    bounds = torch.cat([starts, torch.tensor([len(indices)])]).int()
    positions = positions.flatten()[indices]
    reaches = tuple((positions[bounds[1:].long() - 1] + 1).tolist())
    layout = Layout(tuple(bounds.diff().tolist()), bounds, positions, reaches=reaches).to(device)
    return Unpadded(layout, None if is_full else indices.to(device))


def carries_state(decoder: TextDecoder) -> bool:
    """Whether a token reaches later ones other than by attention, so that no mask keeps rows apart."""
    config = decoder.config
    is_listed = not _STATEFUL_LAYERS.isdisjoint(getattr(config, "layer_types", None) or ())
    has_convolution = any(isinstance(module, nn.Conv1d) for module in decoder.modules())
    return is_listed or has_convolution or config.model_type in ("rwkv", "xlstm")


def packed_rows(arguments: dict[str, Any], has_cache: bool, is_flash: bool) -> Sequence[Tensor]:
    """The flattened positions of each row's tokens. Empty unless several rows share a line of the batch."""
    tokens = _tokens(arguments)
    if tokens is None or tokens.ndim < 2 or tokens.shape[1] == 1:
        return ()
    shape, packing = tokens.shape[:2], {name: arguments.get(name) for name in _PACKING_ARGUMENTS}
    if (positions := packing["position_ids"]) is not None:
        # Where position ids have four axes, the first counts a row's tokens, whether text or image.
        positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else along_one_axis(positions)
        packing["position_ids"] = positions if positions.ndim == 2 else None
    mask = packing["attention_mask"]
    mask = mask.get("full_attention", mask) if isinstance(mask, Mapping) and not has_cache else mask
    if is_square := isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[2:] == (shape[1], shape[1]):
        attends = (mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0].bool()).expand(shape[0], -1, -1)
        packing |= _boundaries_in_mask(attends)
    if isinstance(found := unpad(packing, shape, torch.device("cpu"), False, True, is_flash), str):
        if packing["seq_idx"] is not None and packing["seq_idx"].diff().any():
            raise InputError(_REFUSAL.format(found))
        return ()
    rows = (torch.arange(shape.numel()) if found.indices is None else found.indices).split(list(found.layout.lengths))
    if len({int(row[0]) // shape[1] for row in rows}) == len(rows):
        return ()
    if has_cache:
        raise InputError(_REFUSAL.format("the call asks for a cache, which holds one state for each line of the batch"))
    if is_square and not _is_causal_by_row(attends, packing):
        raise InputError(_REFUSAL.format("its 4-D mask does more than separate causal rows"))
    return rows


def refuse_if_packed(model: nn.Module, arguments: dict[str, Any]) -> None:
    """Refuse packed rows for a model such as Mamba, whose decoder is never told where a row starts."""
    if packed_rows(arguments, has_cache=False, is_flash=False):
        raise InputError(_REFUSAL.format(f"{type(model).__name__} takes no position_ids"))


def _tokens(arguments: dict[str, Any]) -> Any:
    return arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]


def _boundaries_in_mask(attends: Tensor) -> dict[str, Tensor]:
    """The 2-D mask and `seq_idx` that a [batch, queries, keys] mask implies.

    Padding does not attend to itself, and a row's first token does not attend to the token before it.
    """
    is_token, continues = attends.diagonal(0, 1, 2), nn.functional.pad(attends.diagonal(-1, 1, 2), (1, 0))
    return {"attention_mask": is_token, "seq_idx": (is_token & ~continues).cumsum(1)}


def _is_causal_by_row(attends: Tensor, packing: dict[str, Any]) -> bool:
    is_token, row_ids = packing["attention_mask"], packing["seq_idx"]
    expected = ((row_ids[:, :, None] == row_ids[:, None]) & is_token[:, None]).tril()
    return torch.equal(attends[is_token], expected[is_token])


def run_rows_separately(
    forward: Callable[..., Any], arguments: dict[str, Any], rows: Sequence[Tensor], at_once: bool
) -> Any:
    """Run packed rows as right-padded batches, and return the decoder's output in the packed shape.

    Rows of similar length share a call, so padding at most doubles the work. A sharded model runs all rows `at_once`,
    since every rank has to make the same number of calls.
    """
    by_length: dict[int, list[Tensor]] = {}
    for row in rows:
        by_length.setdefault(0 if at_once else len(row).bit_length(), []).append(row)
    shape, outputs, indices = _tokens(arguments).shape[:2], [], []
    for group in by_length.values():
        indices.append(nn.utils.rnn.pad_sequence(group, batch_first=True, padding_value=-1))
        outputs.append(forward(**_arguments_for_rows(arguments, shape, indices[-1]) | {"return_dict": True}))

    def joined(name: str, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], tuple | list):
            return tuple(joined(name, of_layer) for of_layer in zip(*parts, strict=True))
        if not isinstance(parts[0], Tensor):
            return None
        return (_repacked_attention if name == "attentions" else _repacked)(parts, indices, shape)

    return type(outputs[0])(**{name: joined(name, [x[name] for x in outputs]) for name in outputs[0]})


def _arguments_for_rows(arguments: dict[str, Any], shape: torch.Size, indices: Tensor) -> dict[str, Any]:
    """The call's arguments for the rows at `indices`, which is [rows, longest] with -1 for padding.

    Padding repeats a row's last token, and needs no mask.
    """
    taken, past_end = indices.cummax(dim=1).values, (indices < 0).cumsum(dim=1)
    given = {
        name: x.flatten(0, 1)[taken] if isinstance(x, Tensor) and x.shape[:2] == shape else x
        for name, x in arguments.items()
        if name not in _PACKING_ARGUMENTS
    }
    if (positions := arguments.get("position_ids")) is not None:
        positions = positions.expand(*positions.shape[:-2], *shape).flatten(-2)
        given["position_ids"] = positions[..., taken] + past_end.to(positions.device)
    return given


def _repacked(parts: Sequence[Tensor], indices: Sequence[Tensor], shape: torch.Size) -> Tensor:
    """Put outputs back in the packed shape. Each is [rows, longest, ...], or [tokens, experts] from a router."""
    is_flat = parts[0].ndim == 2
    values = torch.cat([x if is_flat else x.flatten(0, 1) for x in parts])
    where = torch.cat([x.flatten() for x in indices]).to(values.device)
    packed = values.new_zeros(shape.numel(), *values.shape[1:]).index_copy(0, where[where >= 0], values[where >= 0])
    return packed if is_flat else packed.view(*shape, *values.shape[1:]).clone()


def _repacked_attention(parts: Sequence[Tensor], indices: Sequence[Tensor], shape: torch.Size) -> Tensor | None:
    """Put attention weights, each [rows, heads, queries, keys], back in the packed shape.

    Returns None for the recurrent layers that give their state in place of attention weights.
    """
    if any(x.shape[2:] != (where.shape[1],) * 2 for x, where in zip(parts, indices, strict=True)):
        return None
    packed = parts[0].new_zeros(shape[0], parts[0].shape[1], shape[1], shape[1])
    for part, part_indices in zip(parts, indices, strict=True):
        for weights, where in zip(part, part_indices, strict=True):
            (line, start), length = divmod(int(where[0]), shape[1]), int((where >= 0).sum())
            packed[line, :, start : start + length, start : start + length] = weights[:, :length, :length]
    return packed
