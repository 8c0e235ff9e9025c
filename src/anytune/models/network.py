"""A loaded model and the fastest proven way from a batch to its summed loss."""

from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from anytune.models import own_layers
from anytune.models.families import mlp_fits, why_not_fused
from anytune.models.fused import fuse
from anytune.models.rotary import depends_on_length, forget_longer_rows
from anytune.nn.linear import Linear
from anytune.ops.dispatch import why_untrusted
from anytune.ops.layout import FlatBatch
from anytune.ops.linear_cross_entropy import LogitTransform, linear_cross_entropy

Packing = Literal["flat", "padded", "single"]


@dataclass(frozen=True)
class Network:
    model: Any
    # Rows lie end to end through the fused halves; otherwise the model's own layers run.
    packing: Packing
    # None where the loss must be taken from the model's own logits.
    logit_transform: LogitTransform | None
    layers_reason: str
    packing_reason: str
    head_reason: str

    def summed_loss(self, batch: FlatBatch, loss_scale: float = 1.0) -> Tensor:
        """The fp32 sum over the batch's targets. `loss_scale` announces the factor that backward will bring."""
        if self.packing != "flat":
            forget_longer_rows(self.model, batch.layout.longest)
        if self.logit_transform is None:
            logits = own_layers.target_logits(self.model, batch)
            return F.cross_entropy(logits.float(), batch.targets, reduction="sum")
        if self.packing == "flat":
            hidden = self.model.get_decoder()(flat_batch=batch)
        else:
            hidden = own_layers.target_hidden_states(self.model, batch)
        head = self.model.get_output_embeddings().projection()
        return linear_cross_entropy(hidden, head, batch.targets, self.logit_transform, loss_scale)


def prepare_network(model: Any, reference: bool = False) -> Network:
    """Try each fast path on this model, which must be in evaluation mode, and keep those that pass."""
    if reference:
        for module in model.modules():
            if isinstance(module, Linear):
                module.use_reference = True
        reason = "kernels is 'reference'"
        return Network(model, "single", None, reason, reason, reason)

    decoder = model.get_decoder()
    layers_reason = why_not_fused(decoder) or fuse(decoder)
    if not layers_reason:
        if not mlp_fits(decoder.config):
            layers_reason = f"the MLP runs its own code, since its activation is {decoder.config.hidden_act}"
        return Network(model, "flat", LogitTransform(), layers_reason, "", "")

    transform, head_reason = _probe_head(model)
    if depends_on_length(model.config.get_text_config(decoder=True)):
        packing_reason = "its RoPE depends on the longest row of a batch"
    elif failure := why_untrusted(lambda: own_layers.padding_isolates_rows(model)):
        packing_reason = f"a padded batch is off: {failure}"
    else:
        packing_reason = ""
    packing: Packing = "single" if packing_reason else "padded"
    return Network(model, packing, transform, layers_reason, packing_reason, head_reason)


def _probe_head(model: Any) -> tuple[LogitTransform | None, str]:
    if not isinstance(model.get_output_embeddings(), Linear):
        return None, "the model's head is not a linear layer"
    found = []

    def trial() -> bool:
        found.append(own_layers.read_logit_transform(model))
        return own_layers.head_is_separable(model, found[0])

    failure = why_untrusted(trial)
    return (None, f"the fused head is off: {failure}") if failure else (found[0], "")
