"""Tells when preference training has widened its margin by making the good answers unlikely too."""

import math

from anytune.runs.report.inputs import History

# A chosen token that has become half as likely counts as a collapse. A smaller fall is usual under DPO.
_FALL = math.log(2)
# Without held-out rows, this share of the steps is averaged. Without a reference too, at least so many must be.
_SHARE, _LEAST_STEPS = 0.2, 3


def collapse_warning(history: History) -> str:
    """Two sentences if the result's chosen answers are collapsing, and else ""."""
    if (change := _change(history)) is None or change[1] - change[0] > -_FALL:
        return ""
    return (
        f"The chosen answers are collapsing: the log-probability of their tokens fell from {change[0]:.2f} to "
        f"{change[1]:.2f}, so the model may now write neither kind of answer well. Lower --lr, train for fewer steps, "
        "train on the chosen answers with --objective sft first, or use --objective orpo."
    )


def _change(history: History) -> tuple[float, float] | None:
    """The mean log-probability of a chosen token before training and in the result, if those can be compared."""
    steps, held_out = history.curve("eval_chosen_logprob")
    if len(steps) > 1 and steps[0] == 0:
        return held_out[0], held_out[history.result_in(steps)]
    steps, trained = history.curve("chosen_logprob")
    if not len(steps):
        return None
    end = history.result_in(steps) + 1
    window = slice(end - (size := math.ceil(_SHARE * end)), end)
    if len(reference := history.curve("chosen_reference_logprob")[1]) == len(trained):
        return reference[window].mean(), trained[window].mean()
    # Other steps have other rows, whose answers may just be harder.
    size = max(size, _LEAST_STEPS)
    return (trained[:size].mean(), trained[end - size : end].mean()) if end >= 2 * size else None
