"""Reads rows that are already tokenised."""

import reprlib
from collections.abc import Mapping
from typing import Any

from anytune.data.conversations import RowError, ShapeError, Tokenised
from anytune.data.examples import IGNORED, Example
from anytune.data.shapes.values import parsed

# Columns that have a 1 for every token that may train.
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
LABEL_COLUMNS = ("labels", *_MASKS)
# What a tokenizer returns beside the ids.
_DERIVED = ("token_type_ids", "special_tokens_mask", "offset_mapping", "tokens", "seq_lengths")
_PACKED = "it holds several packed rows. Give them one to a row: anytune packs rows itself, and keeps them apart"


def is_tokens(value: Any) -> bool:
    """Whether one side of a pair is given as token ids, as `anytune data --json` prints it."""
    return isinstance(value, Mapping) and "input_ids" in value


def check_same_prompt(chosen: Tokenised, rejected: Tokenised) -> None:
    end = min(Example("", side.input_ids, side.labels).first_label for side in (chosen, rejected))
    if chosen.input_ids[:end] != rejected.input_ids[:end]:
        raise RowError("the chosen and the rejected ids have different prompts: they differ before their first label")


def take_tokens(unread: dict[str, Any], vocabulary: int) -> Tokenised:
    """Reads a row that is already tokenised, as TRL, Axolotl and Trainer take it, and drops its padding.

    The columns that are read are removed from `unread`.
    """
    if "label" in unread and not isinstance(unread["label"], bool):
        raise ShapeError("token ids stand beside a 'label', which they would not teach. Give the texts instead")
    ids = _numbers("input_ids", unread.pop("input_ids"))
    if unknown := [token for token in ids if not 0 <= token < vocabulary]:
        raise RowError(
            f"'input_ids' has {unknown[0]}, but the model's vocabulary has the ids 0 to {vocabulary - 1:,}. "
            "Tokenise the rows with this model's tokenizer, or give their text"
        )

    def column(name: str, default: list[int]) -> list[int]:
        if len(numbers := _numbers(name, unread.pop(name, default))) != len(ids):
            raise RowError(f"'{name}' has {len(numbers):,} entries, and 'input_ids' {len(ids):,}. Give one for each")
        return numbers

    labels, is_real = column("labels", ids), column("attention_mask", [1] * len(ids))
    for name in (name for name in _MASKS if name in unread):
        if not set(mask := column(name, ids)) <= {0, 1}:
            raise RowError(f"'{name}' should hold only 0 and 1, since every trained token has the same weight")
        labels = [label if trains else IGNORED for label, trains in zip(labels, mask, strict=True)]
    kept = [index for index, flag in enumerate(is_real) if flag]
    positions = column("position_ids", list(range(len(ids))))
    restarts = any(positions[index] == 0 for index in kept[1:])
    for name, value in unread.items():
        is_per_token = isinstance(value, list) and len(value) == len(ids)
        if name not in _DERIVED and (is_per_token or name.startswith("prompt_len")):
            raise ShapeError(
                f"'{name}' may say which tokens train. Write that as 'labels', with {IGNORED} for the rest"
            )
    if restarts or max(is_real) > 1 or len(_numbers("seq_lengths", unread.pop("seq_lengths", [1]))) > 1:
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
