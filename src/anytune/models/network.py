"""A loaded model, and the fastest self-tested way from a micro-batch to its loss or log-probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from anytune.hardware.device import describe
from anytune.model_types import CausalLM, TextDecoder
from anytune.models import own_layers
from anytune.models.families import is_recurrent, known_family, why_not_fused
from anytune.models.fused.decoder import fuse, notes_on_layers
from anytune.models.linears import compute_of, matmul_dtype
from anytune.models.rotary import depends_on_length, forget_longer_rows
from anytune.models.vision import features_of, vision_of
from anytune.nn.blocks import PrefixKVCache
from anytune.nn.instances import running_device
from anytune.nn.linear import AdaptableLinear
from anytune.nn.recompute import Recompute
from anytune.ops.divergence import divergences, divergences_
from anytune.ops.layout import FlatBatch
from anytune.ops.losses import LogitTransform, head_logprobs, head_loss, head_sum
from anytune.ops.projection import Joined

PackingKind = Literal["flat", "padded", "single"]


@dataclass(frozen=True)
class Network:
    """A model as our trainer and evaluation run it."""

    model: CausalLM
    # With "flat", rows lie end to end and run through the fused blocks. Otherwise the model's own layers run.
    packing: PackingKind
    # None where the loss must be taken from the model's own logits.
    logit_transform: LogitTransform | None
    # For the plan: why the layers, the packing and the head are not on their fastest path. Empty if they are.
    layers_reason: str
    packing_reason: str
    head_reason: str
    # The temperature of `logprobs` and `summed_divergence`.
    temperature: float = field(default=1.0, kw_only=True)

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
        """Run `work`, as every use of the model and its head must, so that a subclass can gather sharded weights."""
        return work()

    def summed_loss(
        self,
        batch: FlatBatch,
        loss_scale: float = 1.0,
        recompute: Recompute | None = None,
        prefix_cache: PrefixKVCache | None = None,
    ) -> Tensor:
        """The fp32 cross-entropy, summed over the labels. `loss_scale` is the factor that backward will bring."""

        def work() -> Tensor:
            outputs = self.outputs_at_labels(batch, recompute, prefix_cache)
            if self.logit_transform is None:
                losses = F.cross_entropy(outputs.float(), batch.labels, reduction="none")
                return (losses if batch.label_counts is None else losses * batch.label_counts).sum()
            return head_loss(outputs, self._head(), batch.labels, self.logit_transform, loss_scale, batch.label_counts)

        return self.run_pass(work)

    def logprobs(
        self, batch: FlatBatch, recompute: Recompute | None = None, prefix_cache: PrefixKVCache | None = None
    ) -> Tensor:
        """The fp32 log-probability of each of the batch's labels."""

        def work() -> Tensor:
            outputs = self.outputs_at_labels(batch, recompute, prefix_cache)
            if self.logit_transform is None:
                return -F.cross_entropy(outputs.float() / self.temperature, batch.labels, reduction="none")
            return head_logprobs(outputs, self._head(), batch.labels, self.logit_transform.at(self.temperature))

        return self.run_pass(work)

    def summed_divergence(
        self,
        batch: FlatBatch,
        teacher: "Network",
        taught: Tensor,
        counts: Mapping[float, Tensor],
        loss_scale: float = 1.0,
        recompute: Recompute | None = None,
        prefix_cache: PrefixKVCache | None = None,
    ) -> Tensor:
        """The fp32 sum of `divergences` over the labels. `taught` is the teacher's `outputs_at_labels`."""
        own, theirs = ((x.logit_transform or LogitTransform()).at(self.temperature) for x in (self, teacher))

        @torch.no_grad()
        def teacher_logits(rows: slice) -> Tensor:
            is_fused = teacher.logit_transform is not None and len(taught) > 0
            return teacher._head().forward(taught[rows])[0] if is_fused else taught[rows]

        def of_chunk(logits: Tensor, rows: slice, grad_scale: float) -> Tensor:
            in_chunk = {beta: x[rows] for beta, x in counts.items()}
            return divergences_(logits, teacher_logits(rows), (own, theirs), in_chunk, grad_scale)

        def work() -> Tensor:
            outputs = self.outputs_at_labels(batch, recompute, prefix_cache)
            if self.logit_transform is None:
                return divergences(own(outputs.float()), theirs(teacher_logits(slice(None)).float()), counts).sum()
            return head_sum(outputs, self._head(), of_chunk, loss_scale, None)

        return self.run_pass(work)

    def _head(self) -> Joined:
        return Joined([cast(AdaptableLinear, self.model.get_output_embeddings()).projection()], self.dtype)

    def outputs_at_labels(
        self, batch: FlatBatch, recompute: Recompute | None, prefix_cache: PrefixKVCache | None
    ) -> Tensor:
        """The final hidden states of the positions that predict a label; their logits if the head is not fused."""
        if self.packing == "flat":
            decoder, features = self.model.get_decoder(), features_of(self.model, batch.layout.images)
            return decoder(flat_batch=batch, features=features, recompute=recompute, prefix_cache=prefix_cache)
        if recompute is not None and recompute.layers:
            own_layers.recompute_layers(self.model)
        read = own_layers.label_logits if self.logit_transform is None else own_layers.label_hidden_states
        outputs = []
        for part in own_layers.single_rows(batch) if self.packing == "single" else [batch]:
            forget_longer_rows(self.model, part.layout.longest)
            outputs.append(read(self.model, part, rounds=self.packing == "padded"))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def kept_bytes(self, tokens: int) -> int:
        """The bytes that training on one row of this length keeps for backward, beside the model's own tensors."""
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


def prepare_network(model: CausalLM) -> Network:
    """Self-test each fast path on this model, which must be in evaluation mode, and keep those that pass."""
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
    if not layers_reason and (vision := vision_of(model)) and known_family(decoder).images_both_ways != "none":
        failure = own_layers.why_self_test_fails(own_layers.images_attend_as_described, model)
        layers_reason = vision.why_not_fused = failure and f"the fused blocks are off for images: {failure}"
    if not layers_reason:
        notes = notes_on_layers(decoder, describe(running_device(decoder.embed_tokens)), matmul_dtype(decoder))
        return Network(model, "flat", transform, notes, "", "")

    if is_plain:
        transform, head_reason = own_layers.probe_head(model)
    packing_reason = own_layers.why_no_padding(model)
    return Network(
        model, "single" if packing_reason else "padded", transform, layers_reason, packing_reason, head_reason
    )


def why_no_sharing(decoder: TextDecoder, longest_row: int) -> str:
    """Why a fused decoder cannot compute a prefix once for several rows, or "" if it can."""
    if is_recurrent(decoder):
        return "its recurrent layers start each row from an empty state"
    if known_family(decoder).picks_keys:
        return "its sparse attention takes whole rows"
    return "its RoPE depends on a row's length" if depends_on_length(decoder.config, longest_row) else ""
