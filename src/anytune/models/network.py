"""A loaded model and the fastest proven way from a batch to its summed loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.device import describe
from anytune.hardware.self_tests import attempt
from anytune.models import own_layers
from anytune.models.families import known_family, why_not_fused
from anytune.models.fused.decoder import fuse, notes_on_layers, why_layers_read_layout
from anytune.models.linears import compute_of, matmul_dtype
from anytune.models.rotary import depends_on_length, forget_longer_rows
from anytune.nn.blocks import PrefixKVCache
from anytune.nn.instances import running_device
from anytune.nn.recompute import Recompute
from anytune.ops.layout import FlatBatch
from anytune.ops.losses import LogitTransform, head_loss
from anytune.ops.projection import Joined

PackingKind = Literal["flat", "padded", "single"]


@dataclass(frozen=True)
class Network:
    model: Any
    # Rows lie end to end through the fused halves; otherwise the model's own layers run.
    packing: PackingKind
    # None where the loss must be taken from the model's own logits.
    logit_transform: LogitTransform | None
    layers_reason: str
    packing_reason: str
    head_reason: str

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def dtype(self) -> torch.dtype:
        precision = compute_of(self.model).precision
        assert precision is not None
        return precision

    @property
    def device(self) -> torch.device:
        return running_device(self.model.get_input_embeddings())

    def run_pass(self, work: Callable[[], Tensor]) -> Tensor:
        """Every use of the model and its head goes through here, so that a subclass can gather sharded weights."""
        return work()

    def reads_only_positions(self, longest_row: int) -> bool:
        """Whether the layers know a batch's layout only through `positions` and `attend`, and never wait for a size."""
        return self.packing == "flat" and not why_layers_read_layout(self.model.get_decoder(), longest_row)

    def summed_loss(
        self,
        batch: FlatBatch,
        loss_scale: float = 1.0,
        recompute: Recompute | None = None,
        held: PrefixKVCache | None = None,
    ) -> Tensor:
        """The fp32 sum over the batch's targets. `loss_scale` announces the factor that backward will bring."""
        return self.run_pass(lambda: self._summed_loss(batch, loss_scale, recompute, held))

    def _summed_loss(
        self, batch: FlatBatch, loss_scale: float, recompute: Recompute | None, held: PrefixKVCache | None
    ) -> Tensor:
        if self.packing != "flat":
            forget_longer_rows(self.model, batch.layout.longest)
            if recompute is not None and recompute.layers:
                own_layers.recompute_layers(self.model)
        if self.logit_transform is None:
            logits = own_layers.label_logits(self.model, batch)
            return F.cross_entropy(logits.float(), batch.labels, reduction="sum")
        if self.packing == "flat":
            hidden = self.model.get_decoder()(flat_batch=batch, recompute=recompute, held=held)
        else:
            hidden = own_layers.label_hidden_states(self.model, batch)
        head = Joined([self.model.get_output_embeddings().projection()], self.dtype)
        return head_loss(hidden, head, batch.labels, self.logit_transform, loss_scale, batch.label_counts)

    def kept_bytes(self, tokens: int) -> int:
        """What training on one row of this length keeps for backward, beside the model's own tensors."""
        own = {x.untyped_storage() for x in (*self.model.parameters(), *self.model.buffers())}
        kept: set[torch.UntypedStorage] = set()
        was_training = self.model.training
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.add(x.untyped_storage()), lambda x: x):
                self.model.train()
                self.summed_loss(own_layers.probe_batch(self.model, tokens))
        finally:
            self.model.train(was_training)
        sizes = [storage.nbytes() for storage in kept - own]
        # The hook, and so this set, may live on in a graph that the model holds.
        kept.clear()
        return sum(sizes)


def prepare_network(model: Any) -> Network:
    """Try each fast path on this model, which must be in evaluation mode, and keep those that pass."""
    if compute_of(model).reference:
        reason = "kernels is 'reference'"
        return Network(model, "single", None, reason, reason, reason)

    decoder = model.get_decoder()
    layers_reason = why_not_fused(decoder)
    # A probe runs the whole model several times, so it is spared where the family's own head is known to be plain.
    is_own_head = type(model).__module__ == type(decoder).__module__
    is_plain = not layers_reason and is_own_head and not known_family(decoder).transforms_logits
    transform, head_reason = (LogitTransform(), "") if is_plain else own_layers.probe_head(model)
    if not layers_reason:
        layers_reason = "flat batches need the fused head" if transform is None else fuse(decoder)
    if not layers_reason:
        notes = notes_on_layers(decoder, describe(running_device(decoder.embed_tokens)), matmul_dtype(decoder))
        return Network(model, "flat", transform, notes, "", "")

    if is_plain:
        transform, head_reason = own_layers.probe_head(model)
    if depends_on_length(model.config.get_text_config(decoder=True)):
        packing_reason = "its RoPE depends on the longest row of a batch"
    elif failure := attempt(own_layers.padding_isolates_rows, model).failure:
        packing_reason = f"a padded batch is off: {failure}"
    else:
        packing_reason = ""
    packing: PackingKind = "single" if packing_reason else "padded"
    return Network(model, packing, transform, layers_reason, packing_reason, head_reason)
