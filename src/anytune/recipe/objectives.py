"""What each objective asks of a recipe and its data. The losses themselves are in `anytune.objectives`."""

import math
from dataclasses import dataclass
from typing import Literal

# How a file judges its answers: not at all, as a chosen and a rejected one, or each with a label of true or false.
Feedback = Literal["none", "pairs", "labels"]
# Which rows the model completes itself: none, all, or those that have no answer.
Prompts = Literal["never", "always", "unanswered"]

# TRL's, for each of its preference trainers.
DEFAULT_BETA = 0.1
# The rates below were measured with the default adapter, and hold up to this width.
_SMALL_WIDTH, _ALPHA = 768, 32
_SFT_LR = 2.8e-3
# Published practice for SFT with LoRA is 2e-4 at this width, and half that at twice the width.
_LARGE_WIDTH, _LARGE_SHARE = 4096, 2e-4 / _SFT_LR


@dataclass(frozen=True)
class Traits:
    # The kinds of feedback that the objective trains on. Rows are read as the first, until one shows another.
    feedback: tuple[Feedback, ...]
    # The peak learning rate that `lr: auto` gives LoRA at that width.
    lr: float
    # The recipe keys that its loss reads.
    keys: tuple[str, ...] = ()
    has_reference: bool = False
    prompts: Prompts = "never"
    # The held-out figure that `keep_best` follows, if there are no `metrics`.
    goal: Literal["loss", "reward"] = "loss"

    @property
    def is_preference(self) -> bool:
        return "none" not in self.feedback


_ROLLOUT_KEYS = ("max_new_tokens", "temperature", "tools", "max_tool_turns", "call_timeout", "save_rollouts")
# These keys shape the ratio to the policy that sampled, which is 1 in a batch's first update.
RATIO_KEYS = ("epsilon", "epsilon_high", "importance_sampling_level")
_GRPO_KEYS = ("reward", "reward_weights", "generations", "scale_rewards", "mask_cut_off", "iterations", *RATIO_KEYS)

OBJECTIVES = {
    "auto": Traits(("none", "pairs", "labels"), _SFT_LR),
    "sft": Traits(("none",), _SFT_LR),
    "dpo": Traits(("pairs",), 5e-5, ("beta",), has_reference=True),
    "ipo": Traits(("pairs",), 5e-5, ("beta",), has_reference=True),
    "orpo": Traits(("pairs",), 2e-4, ("beta",)),
    "simpo": Traits(("pairs",), 5e-5, ("beta", "simpo_gamma")),
    "kto": Traits(("labels", "pairs"), 5e-5, ("beta", "desirable_weight", "undesirable_weight"), has_reference=True),
    "grpo": Traits(("none",), 2e-4, ("beta", *_GRPO_KEYS, *_ROLLOUT_KEYS), prompts="always", goal="reward"),
    "distill": Traits(("none",), 1.4e-3, ("beta", "teacher", "teacher_quantize", *_ROLLOUT_KEYS), prompts="unanswered"),
}
LOSS_KEYS = tuple(dict.fromkeys(key for traits in OBJECTIVES.values() for key in traits.keys))
# What `objective: auto` takes for each kind of feedback.
USUAL_OBJECTIVE = {"none": "sft", "pairs": "dpo", "labels": "kto"}


def usual_lr(objective: str, width: int, alpha: float | None) -> float:
    """What `lr: auto` gives. `alpha` is the adapter's scale times its rank, or None if whole modules train.

    Adam moves each weight by about the rate, and a layer's output sums as many weights as the model is wide. An
    adapter's update grows with its alpha, and with the rate through each of its two matrices.
    """
    rate = OBJECTIVES[objective].lr * _share_at(width)
    rate *= 0.1 if alpha is None else min(math.sqrt(_ALPHA / alpha), 1)
    return float(f"{rate:.2g}")


def _share_at(width: int) -> float:
    """The share of a small model's rate. A power law joins the measured rates to the published ones."""
    if width >= _LARGE_WIDTH:
        return _LARGE_SHARE * _LARGE_WIDTH / width
    return math.pow(_LARGE_SHARE, math.log(max(width / _SMALL_WIDTH, 1), _LARGE_WIDTH / _SMALL_WIDTH))


def rows_in_a_unit(feedback: Feedback) -> int:
    return 2 if feedback == "pairs" else 1


def noun_for(feedback: Feedback) -> str:
    """What a file and `batch_size` count."""
    return "pair" if feedback == "pairs" else "row"
