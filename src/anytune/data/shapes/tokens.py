"""Rows that are tokenised already, as TRL, Axolotl and transformers' Trainer take them."""

import reprlib
from typing import Any

from anytune.data.conversations import RowError, ShapeError, Tokenised
from anytune.data.examples import IGNORED
from anytune.data.shapes.values import parsed

# Each has a 1 for every token that may train.
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
LABEL_COLUMNS = ("labels", *_MASKS)
# What a tokenizer returns beside the ids.
_DERIVED = ("token_type_ids", "special_tokens_mask", "offset_mapping", "tokens", "seq_lengths")
_PACKED = "it holds several packed rows. Give them one to a row: anytune packs rows itself, and keeps them apart"


def take_tokens(free: dict[str, Any], vocabulary: int) -> Tokenised:
    """The ids and labels as given, less any padding. The columns that are read leave `free`."""
    if "label" in free and not isinstance(free["label"], bool):
        raise ShapeError("token ids stand beside a 'label', which they would not teach. Give the texts instead")
    ids = _numbers("input_ids", free.pop("input_ids"))
    if strangers := [token for token in ids if not 0 <= token < vocabulary]:
        raise RowError(
            f"'input_ids' has {strangers[0]}, but the model's vocabulary has the ids 0 to {vocabulary - 1:,}. "
            "Tokenise the rows with this model's tokenizer, or give their text"
        )

    def column(name: str, default: list[int]) -> list[int]:
        if len(numbers := _numbers(name, free.pop(name, default))) != len(ids):
            raise RowError(f"'{name}' has {len(numbers):,} entries, and 'input_ids' {len(ids):,}. Give one for each")
        return numbers

    labels, is_real = column("labels", ids), column("attention_mask", [1] * len(ids))
    for name in (name for name in _MASKS if name in free):
        if not set(mask := column(name, ids)) <= {0, 1}:
            raise RowError(f"'{name}' should hold only 0 and 1, since every trained token has the same weight")
        labels = [label if trains else IGNORED for label, trains in zip(labels, mask, strict=True)]
    kept = [index for index, flag in enumerate(is_real) if flag]
    positions = column("position_ids", list(range(len(ids))))
    restarts = any(positions[index] == 0 for index in kept[1:])
    for name, value in free.items():
        if name not in _DERIVED and (
            name.startswith("prompt_len") or (isinstance(value, list) and len(value) == len(ids))
        ):
            raise ShapeError(
                f"'{name}' may say which tokens train. Write that as 'labels', with {IGNORED} for the rest"
            )
    if restarts or max(is_real) > 1 or len(_numbers("seq_lengths", free.pop("seq_lengths", [1]))) > 1:
        raise RowError(_PACKED)
    if (other := next((index for index in kept if labels[index] not in (IGNORED, ids[index])), None)) is not None:
        raise RowError(
            f"label {other} is {labels[other]}, but should be that token's id, {ids[other]}, or {IGNORED}. "
            "Give labels unshifted, as transformers takes them"
        )
    return Tokenised([ids[index] for index in kept], [labels[index] for index in kept])


def _numbers(name: str, value: Any) -> list[int]:
    numbers = parsed(name, value)
    is_list = isinstance(numbers, (list, tuple)) and numbers
    if not (is_list and all(isinstance(x, int) or (isinstance(x, float) and x.is_integer()) for x in numbers)):
        raise RowError(f"'{name}' should be a list of whole numbers, but is {reprlib.repr(value)}")
    return list(map(int, numbers))
