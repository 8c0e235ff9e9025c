"""Checks a loaded model for what its config need not tell, as when it brings code of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.trials import attempt
from anytune.models.families import why_not_fused
from anytune.models.model_class import SEES_AHEAD
from anytune.models.own_layers import probe_batch
from anytune.models.source import ModelSource, untrainable


def refuse_if_not_causal(source: ModelSource, model: Any) -> None:
    """Such a model's loss would fall fast, and mean nothing. A probe that raises proves nothing either way."""
    if why_not_fused(model.get_decoder()) and not attempt(_sees_ahead, model).failure:
        raise untrainable(source.name, source.config, SEES_AHEAD)


def _sees_ahead(model: Any) -> bool:
    """Whether early logits depend on later tokens. Rounding cannot make a gradient where there is no path."""
    input_ids, embedded = probe_batch(model, 8).input_ids[None], []

    def watch(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(watch):
        logits = model(input_ids=input_ids, use_cache=False).logits
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits[0, :4].float(), input_ids[0, 1:5]), embedded[0])
    earlier, later = gradient.float().reshape(2, 4 * gradient.shape[-1]).norm(dim=1)
    return bool(later > 1e-3 * earlier)
