"""Turns a batch as transformers takes it, padded or packed, into a flat one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anytune.ops.layout import Layout


@dataclass(frozen=True)
class Unpadded:
    layout: Layout
    # Where the tokens lie among the flattened positions; None if there is no padding.
    places: Tensor | None


def along_one_axis(positions: Tensor) -> Tensor:
    """A multimodal RoPE's [axes, batch, positions] without the axes, if they agree, as they do in a text."""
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

    Padding between two tokens takes up a window or a hybrid's convolution, and so cannot be dropped there.
    """
    mask, position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == shape):
        return "its attention mask is not [batch, positions]"
    if position_ids is not None and position_ids.shape not in (shape, (1, shape[1])):
        return "its position ids are not [batch, positions]"
    # Only a hybrid's layers read these numbers of rows.
    numbers = arguments.get("seq_idx") if is_hybrid else None
    if numbers is not None and numbers.shape != shape:
        return "its seq_idx is not [batch, positions]"
    is_token = torch.ones(shape, dtype=torch.bool) if mask is None else mask.cpu() != 0
    if not is_token.any():
        return "it has no tokens"
    places = is_token.flatten().nonzero()[:, 0]
    is_first = (is_token.cumsum(dim=1) == 1) & is_token
    if (has_windows or is_hybrid) and (places.diff() != 1)[~is_first.flatten()[places[1:]]].any():
        return "a sliding window or a convolution would span padding inside a row"

    if position_ids is None:
        # Each row starts from zero, as if it ran alone.
        positions = torch.arange(shape[1]) - is_first.int().argmax(dim=1, keepdim=True)
    else:
        positions = position_ids.cpu().expand(shape)
    # transformers reads packed rows from these when there is no mask. Flash attention and a hybrid's layers do so
    # beside one that hides nothing too.
    is_full, bounds = len(places) == shape.numel(), arguments.get("cu_seq_lens_q")
    if bounds is not None and (mask is None or (is_full and (is_flash or is_hybrid))):
        is_first.view(-1)[bounds[bounds < shape.numel()].cpu().long()] = True
    elif mask is None:
        is_first[:, 1:] |= positions.diff(dim=1) != 1
    elif is_full and is_flash and shape[0] == 1:
        is_first |= positions == positions.min()
    if numbers is not None:
        is_first[:, 1:] |= numbers.cpu().diff(dim=1) != 0

    starts = is_first.flatten()[places].nonzero()[:, 0]
    bounds = torch.cat([starts, torch.tensor([len(places)])]).int()
    positions = positions.flatten()[places]
    reaches = tuple((positions[bounds[1:].long() - 1] + 1).tolist())
    layout = Layout(tuple(bounds.diff().tolist()), bounds, positions, reaches=reaches).to(device)
    return Unpadded(layout, None if is_full else places.to(device))
