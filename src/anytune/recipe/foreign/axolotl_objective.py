"""Translates the loss that an Axolotl recipe names with `rl`, and that loss's settings."""

from typing import Any

from anytune.recipe.foreign.translation import REPORTING, SPEED, Translation, set_loss_key
from anytune.recipe.objectives import DEFAULT_BETA, OBJECTIVES

_PREFERENCE_LOSSES = ("dpo", "ipo", "orpo", "simpo", "kto")
_DPO_LOSS_TYPES = {"sigmoid": "dpo", "ipo": "ipo"}
# The first that is set counts, whichever the loss.
_BETA_KEYS = ("trl.beta", "rl_beta", "dpo_beta", "orpo_alpha")
# Keys that change DPO's loss. For each: the values that leave it plain, and what anytune lacks.
_DPO_OPTIONS: dict[str, tuple[tuple[Any, ...], str]] = {
    "dpo_label_smoothing": ((0,), "label smoothing"),
    "dpo_loss_weights": (([1],), "weighted sum of losses"),
    "dpo_use_weighting": ((False,), "weighting of pairs (WPO)"),
    "dpo_ld_alpha": ((1,), "discount for long answers (LD-DPO)"),
    "dpo_norm_loss": ((False,), "DPO that is normalised by length"),
    "rpo_alpha": ((0,), "likelihood term in DPO (RPO)"),
}
_SPEED_KEYS = (
    *("precompute_ref_log_probs", "rl_adapter_ref_model"),
    *("dpo_padding_free", "dpo_use_liger_kernel", "dpo_use_logits_to_keep"),
)


def read_objective(file: Translation) -> str:
    """Set the objective and its keys. Returns the file's `rl`, or "sft"."""
    if not file.get("rl"):
        file.set("rl", objective="sft")
        return "sft"
    if (loss := file.text("rl")) not in _PREFERENCE_LOSSES:
        file.refuse_kind("rl", f"a {loss.upper()} recipe")
    file.set("rl", objective=loss)
    if loss == "dpo":
        _dpo_loss_type(file)
    _beta(file)
    _options(file, loss)
    _reference(file, loss)
    file.unused(SPEED, *_SPEED_KEYS)
    file.unused(REPORTING, "dpo_generate_during_eval")
    return loss


def _dpo_loss_type(file: Translation) -> None:
    names = file.names("dpo_loss_type", ["sigmoid"])
    if len(names) != 1 or names[0] not in _DPO_LOSS_TYPES:
        file.refuse("dpo_loss_type", f"anytune takes one of {', '.join(_DPO_LOSS_TYPES)}", ("objective",))
    elif file.get("dpo_loss_type"):
        file.set("rl", "dpo_loss_type", objective=_DPO_LOSS_TYPES[names[0]])


def _beta(file: Translation) -> None:
    key = next((key for key in _BETA_KEYS if file.get(key) is not None), "rl_beta")
    set_loss_key(file, key, "beta", DEFAULT_BETA)
    file.unused(f"as in Axolotl, {key} wins over these", *_BETA_KEYS)


def _options(file: Translation, loss: str) -> None:
    if loss in ("dpo", "ipo"):
        for key, (plain, what) in _DPO_OPTIONS.items():
            file.only(key, plain, f"anytune has no {what}")
    elif loss == "simpo":
        set_loss_key(file, "simpo_gamma", "simpo_gamma")
        file.only("cpo_alpha", (0,), "anytune's SimPO is the paper's, which has no likelihood term")
        if file.get("cpo_alpha") is None:
            file.differs("the chosen answer's likelihood is left out of the loss; an unset cpo_alpha gives it weight 1")
    elif loss == "kto":
        for ours in ("desirable_weight", "undesirable_weight"):
            if file.number(key := f"kto_{ours}") == 0:
                file.unused("as in Axolotl, a weight of 0 stands for 1", key)
            else:
                set_loss_key(file, key, ours)
    others = *_DPO_OPTIONS, "simpo_gamma", "cpo_alpha", "kto_desirable_weight", "kto_undesirable_weight"
    file.unused(f"as in Axolotl, {loss} has no use for these", *others)


def _reference(file: Translation, loss: str) -> None:
    file.only("ref_model", (file.get("base_model"),), "anytune's reference is the model that training starts from")
    # For these losses, Axolotl gives TRL only the adapter's settings.
    if OBJECTIVES[loss].has_reference and file.get("adapter") and file.get("lora_model_dir"):
        why = f"for {loss} Axolotl starts a new adapter, and does not load this one"
        file.refuse("lora_model_dir", why, ("init_adapter",))
