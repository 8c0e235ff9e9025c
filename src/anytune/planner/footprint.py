"""How much memory and arithmetic a model's training takes, worked out from its shapes alone.

Each formula counts the tensors that the code in `nn` and `ops` holds at one moment, so a change there belongs here too.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from anytune.data.batching import Costs
from anytune.hardware.device import Device
from anytune.hardware.offload import PIECE_BYTES
from anytune.models.adapters.lora import Lora
from anytune.models.experts import find_experts, is_experts
from anytune.models.families import known_family, largest_over_layers, layer_shape
from anytune.models.linears import decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.models.rotary import rope_of_layer
from anytune.nn.recompute import Recompute
from anytune.ops.inventory import LayerShape
from anytune.ops.losses import chunk_rows
from anytune.planner.layer_kinds import LayerKind, chosen_experts, layer_kinds
from anytune.planner.layer_memory import Attention, Ends, Load
from anytune.planner.resident import Resident

__all__ = ["Footprint", "Load", "Paths"]

# What a model's own layers keep for each output of a linear layer, as measured on Qwen and Phi. Others keep more.
_OWN_VALUES = 1.8


@dataclass(frozen=True)
class Paths:
    """Which code will run."""

    fused_layers: bool
    fused_head: bool
    # The back end's name, or for a model's own layers, whether its scores are kept.
    attention: str
    quadratic: bool
    kernels: bool
    reads_stored_weights: bool
    reference: bool = False
    # What a loaded model's own layers were seen to keep: bytes for a token, and for a pair of tokens.
    measured: tuple[float, float] = (0, 0)
    # Whether the residual stream is in fp32, whatever the compute dtype.
    wide_stream: bool = False


class Footprint:
    def __init__(
        self, model: Any, storage: Storage, device: Device, paths: Paths, lora: Lora, dropout: float, resident: Resident
    ) -> None:
        """`model` is a skeleton."""
        self.device, self.paths, self.size, self.resident = device, paths, storage.compute.itemsize, resident
        decoder, config = model.get_decoder(), model.config.get_text_config(decoder=True)
        self.hidden = model.get_input_embeddings().weight.shape[1]
        self.vocabulary, self.token_rows = lora.tokens.vocabulary_on(model), len(lora.tokens.ids)
        self.layers: int = getattr(config, "num_hidden_layers", None) or 1
        self.heads = largest_over_layers(config, "num_attention_heads", 1)
        self.shape: LayerShape | None = layer_shape(decoder) if paths.fused_layers else None
        self.stream_size = 4 if paths.wide_stream else self.size
        self.can_recompute = paths.fused_layers or bool(model.supports_gradient_checkpointing)

        linears = {name: features(linear) for name, linear in decoder_linears(model).items()}
        in_linears, chosen = sum(out * inner for out, inner in linears.values()), chosen_experts(config)

        # The rest is for one token in one layer. Adapters keep their product with A, and torch's dropout its mask.
        mask = paths.reference * bool(dropout) * (2 * self.size + 4)
        adapters = [x for x in lora.modules.values() if x.a.ndim == 2]
        self.adapter_kept = sum(x.rank * self.size + mask * x.a.shape[1] for x in adapters) // self.layers
        # DoRA keeps each output from before its scaling. Backward scales a copy of its gradient, or with dropout two.
        dora = {name: len(x.b) * self.size for name, x in lora.modules.items() if x.magnitude is not None}
        in_layers = {name: dora[name] / self.layers for name in linears if name in dora}
        self.dora_in_mlp = sum(size for name, size in in_layers.items() if ".mlp." in name or ".feed_forward." in name)
        self.dora_in_attention = sum(in_layers.values()) - self.dora_in_mlp
        self.dora_copies = 2.3 if dropout else 1
        self.dora_in_head = any(model.get_submodule(name) is model.get_output_embeddings() for name in dora)
        experts = [x.shape for x in decoder.parameters() if is_experts(x)]
        # Our op for experts keeps about a third of what their own code does.
        in_experts = (
            chosen * sum(a + b for _, a, b in experts) / (6 if find_experts(model) and not paths.reference else 2)
        )
        outputs = sum(out for out, _ in linears.values()) + in_experts
        self.outputs = outputs / self.layers
        self.layer_values = (in_linears + chosen * sum(a * b for _, a, b in experts)) / self.layers

        self.kinds: list[LayerKind] = []
        self.layer_input = self._stream
        if paths.fused_layers:
            family = known_family(decoder)
            # Both halves of a family are alike in these.
            norms = bool(family.mlp.before), bool(family.mlp.after), bool(family.mlp.dropout and config.resid_pdrop)
            streams = config.hc_count if family.connections else 0
            of_adapters = self.adapter_kept / 2, self.dora_in_attention, self.dora_in_mlp, self.dora_copies
            self.ends = Ends(self.hidden, self.size, self.stream_size, *norms, streams, *of_adapters)
            self.kinds = layer_kinds(model, self.ends, device, storage.compute, paths.kernels, lora)
            self.layer_input = self.ends.layer_input
            # A layer of each RoPE.
            ropes = {rope_of_layer(decoder, index): index for index in range(self.layers)}
            self.turned = sum(layer_shape(decoder, index).rotated for rope, index in ropes.items() if rope is not None)
        self.fused_mlp = paths.fused_layers and all(kind.mlp.is_fused for kind in self.kinds)

    def activation_bytes(self, load: Load, recompute: Recompute) -> int:
        """At the peak of a step. An evaluation keeps nothing for backward, and needs less."""
        if self.shape is None:
            return int(self._own_layers(load, recompute) + self._head(load))
        kept = [self._kept(kind, load, recompute) for kind in self.kinds]

        def kept_before(index: int) -> float:
            cuts = 0, min(recompute.layers, index), min(max(recompute.mlps, recompute.layers), index), index
            spans = list(itertools.pairwise(cuts))
            return sum(
                (kind.before(end) - kind.before(start)) * size
                for kind, sizes in zip(self.kinds, kept, strict=True)
                for (start, end), size in zip(spans, sizes, strict=True)
            )

        # When backward reaches a layer, those after it have gone.
        in_layers = (kept_before(x.indices[-1] + 1) + self._work(x, load, recompute) for x in self.kinds)
        # Where there are several streams, one more connection makes the head's input of them.
        at_end = load.live * self.ends.connection + max(self._head(load), load.running * self.ends.connection_work)
        at_end += (recompute.layers < self.layers) * self._picked(load)
        return int(self._beside_layers(load, recompute) + max(kept_before(self.layers) + at_end, *in_layers))

    def _picked(self, load: Load) -> int:
        """The last layer keeps a copy of attention's output at the positions with a target."""
        mixer = max(self.kinds, key=lambda kind: kind.indices[-1]).mixer
        return load.running * mixer.queries * self.size if isinstance(mixer, Attention) else 0

    def _kept(self, kind: LayerKind, load: Load, recompute: Recompute) -> tuple[float, float, float]:
        """By one layer: if it is recomputed, if its MLP is, and if neither is."""
        # The model's own code for n-grams has three norms and a convolution of the streams.
        mixer = kind.mixer.kept(load, recompute) + kind.has_n_grams * 2.3 * load.live * self.ends.connection
        whole, lean = (mixer + kind.mlp.kept(load, recompute, is_recomputed) for is_recomputed in (False, True))
        return 0 if recompute.offload else load.live * self.layer_input, lean, whole

    def _work(self, kind: LayerKind, load: Load, recompute: Recompute) -> float:
        """What the last layer of a kind needs in backward, beyond what it kept."""
        index = kind.indices[-1]
        is_lean = index < recompute.mlps
        in_mixer, in_mlp = kind.mixer.work(load), kind.mlp.work(load, recompute, is_lean)
        in_mlp += (index == self.layers - 1) * self._picked(load)
        if self.ends.streams:
            in_mlp = max(in_mlp + load.running * self.layer_input, load.running * self.ends.connection_work)
            in_mixer = max(in_mixer + load.running * self.layer_input, load.running * self.ends.connection_work)
        # Backward is of one batch, without the prefixes that are held for it. At the mixer, the layer's MLP has gone.
        share = load.running / max(load.live, 1)
        mlp = kind.mlp.kept(load, recompute, is_lean) * share
        if index >= recompute.layers:
            return max(in_mixer - (0 if is_lean else mlp), in_mlp)
        # The replayed layer's input was kept, unless it has come back from the host.
        was_kept, lean, whole = self._kept(kind, load, recompute)
        less, copies = kind.mixer.in_replay(load)
        return ((lean if is_lean else whole) - was_kept) * share - less + max(in_mixer - mlp, copies + in_mlp)

    def _beside_layers(self, load: Load, recompute: Recompute) -> float:
        # RoPE's angles, and the batch's ids, targets and positions.
        total = load.live * (self.turned * 4 + 4 * 8)
        for kind in self.kinds:
            # A per-layer input, what its norm keeps in fp32, and its gradient.
            total += load.live * len(kind.indices) * kind.mlp.side * (2 * self.size + 4)
            if isinstance(mixer := kind.mixer, Attention):
                # Held keys and values, and their fp32 gradients.
                total += load.held * len(kind.indices) * mixer.own_keys * (self.size + 4)
                if kind.hands_on_keys:
                    # Their gradient; and they outlast a recomputed layer, with the queries beside them.
                    values = mixer.own_keys + kind.before(recompute.layers) * (mixer.queries + mixer.own_keys)
                    total += load.live * values * self.size
        return total

    def offloaded_bytes(self, load: Load, recompute: Recompute) -> int:
        pieces = -(-load.live * self.layer_input // PIECE_BYTES)
        return recompute.offload * recompute.layers * pieces * PIECE_BYTES

    def slowdown(self, recompute: Recompute, row_length: float) -> float:
        """A step's arithmetic with this recomputation, over that without."""
        scores = self._attending * 4 * self.hidden * row_length / 2
        step = self.layers * (4 * self.layer_values + 3.5 * scores) + 4 * self.hidden * self.vocabulary
        # The values of a layer's weights, on average: in a third of its dense MLP, and in its mixture.
        third = sum(len(x.indices) * self.hidden * x.mlp.inner for x in self.kinds) / self.layers
        routed = (
            sum(len(x.indices) * x.mlp.routed.values(self.hidden) for x in self.kinds if x.mlp.routed) / self.layers
        )
        # A norm of the MLP's output needs that output again.
        again = recompute.mlps * 2 * (third * (2 + bool(self.kinds and self.ends.norms_output)) + routed)
        again += recompute.layers * (2 * (self.layer_values - 3 * third - routed) + scores)
        return (1 + again / step) * (1.02 if recompute.cheap_ops else 1) * (1.05 if recompute.offload else 1)

    @property
    def costs(self) -> Costs:
        """The same arithmetic, by which rows are shared out."""
        token = max(self.layers * 4 * self.layer_values, 1)
        return Costs(
            self._attending * self.layers * 3.5 * 4 * self.hidden / token, 4 * self.hidden * self.vocabulary / token
        )

    @property
    def _stream(self) -> int:
        """Bytes for a token."""
        return self.hidden * self.stream_size

    @property
    def _attending(self) -> float:
        """The share of the layers that have attention."""
        return 1 - sum(len(kind.indices) for kind in self.kinds if not isinstance(kind.mixer, Attention)) / self.layers

    def _head(self, load: Load) -> float:
        if not self.paths.fused_head:
            # Logits exist as they are, chosen, as log-probabilities and as gradients.
            return load.running * self.vocabulary * (self.size + 12)
        logits: float = min(chunk_rows(self.device), load.running) * self.vocabulary
        logits *= self.size * (1 + self.dora_in_head * (1 + self.dora_copies)) + (0 if self.paths.kernels else 8)
        if self.token_rows:
            # Their gradient is summed from fp32 copies.
            logits += min(chunk_rows(self.device), load.running) * (self.hidden + 2 * self.token_rows) * 4
        streams = 3 * load.running * self._stream
        return streams + max(logits, load.running * self.hidden * 4)

    def _own_layers(self, load: Load, recompute: Recompute) -> float:
        scores = self.paths.quadratic * self.heads * load.longest_row * (4 + 2 * self.size)
        expected = self.outputs * _OWN_VALUES * self.size + scores + self.adapter_kept
        expected += self.dora_in_attention + self.dora_in_mlp
        each, pair = self.paths.measured
        layer = load.live * max(expected, (each + pair * load.longest_row) / self.layers)
        # A CPU's heap reuses the room of their temporaries poorly.
        work = (3 if self.device.is_cpu else 0.5) * layer
        return work + (load.live * self.layers * self._stream + layer if recompute.layers else self.layers * layer)
