"""How much memory and arithmetic a model's training takes, worked out from its shapes alone.

Each formula counts the tensors that the code in `nn` and `ops` holds at one moment, so a change there belongs here too.
"""

from dataclasses import dataclass
from typing import Any

import torch

from anytune.data.shares import Costs
from anytune.hardware.device import Device
from anytune.hardware.offload import PIECE_BYTES
from anytune.models.families import described, layer_shape, why_own_mlp
from anytune.models.linears import decoder_linears, features
from anytune.models.loading import Storage
from anytune.models.lora import Lora
from anytune.models.parts import is_experts
from anytune.models.rotary import rope_of_layer
from anytune.nn.recompute import Recompute
from anytune.ops.attend.gathered import MOST_KEPT
from anytune.ops.head_loss import chunk_rows
from anytune.ops.inventory import LayerShape
from anytune.training.resident import Resident

# What a model's own layers keep for each output of a linear layer, as measured on Qwen and Phi. Others keep more.
_OWN_VALUES = 1.8
# Attention back ends that keep copies of their inputs.
_COPYING = ("SDPA", "tiled", "flex")


@dataclass(frozen=True)
class Load:
    """The most tokens that are in memory at once."""

    longest_row: int
    # In the micro-batch that runs; in it and the prefixes held for it; and in those prefixes.
    running: int
    live: int
    held: int = 0
    # Keys of the running rows, when each row has its own copy of a shared prefix.
    gathered: int = 0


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
        self.heads = getattr(config, "num_attention_heads", None) or 1
        self.shape: LayerShape | None = layer_shape(decoder) if paths.fused_layers else None
        self.fused_mlp = paths.fused_layers and not why_own_mlp(described(decoder), decoder.layers[0])
        self.stream_size = 4 if paths.wide_stream else self.size
        if paths.fused_layers:
            # Both halves of a family are alike in these.
            half = described(decoder).mlp
            self.norms_input, self.norms_output = bool(half.before), bool(half.after)
            self.ropes = len({rope_of_layer(decoder, index) for index in range(self.layers)} - {None})
            self.drops_output = bool(half.dropout and config.resid_pdrop)
        self.can_recompute = paths.fused_layers or bool(model.supports_gradient_checkpointing)

        linears = [features(linear) for linear in decoder_linears(model).values()]
        in_linears = sum(out * inner for out, inner in linears)

        # The rest is for one token in one layer. Adapters keep their product with A, and torch's dropout its mask.
        mask = paths.reference * bool(dropout) * (2 * self.size + 4)
        self.adapter_kept = (
            sum(len(x.a) * self.size + mask * x.a.shape[1] for x in lora.modules.values()) // self.layers
        )
        # DoRA keeps each output from before its scaling. Backward scales a copy of its gradient, or with dropout two.
        dora = {name: len(x.b) * self.size for name, x in lora.modules.items() if x.magnitude is not None}
        in_layers = {name: dora[name] / self.layers for name in decoder_linears(model) if name in dora}
        self.dora_in_mlp = sum(size for name, size in in_layers.items() if ".mlp." in name)
        self.dora_in_attention = sum(in_layers.values()) - self.dora_in_mlp
        self.dora_copies = 2.3 if dropout else 1
        self.dora_in_head = any(model.get_submodule(name) is model.get_output_embeddings() for name in dora)
        experts = [x.shape for x in decoder.parameters() if is_experts(x)]
        chosen = getattr(config, "num_experts_per_tok", None) or 2
        self.outputs = (sum(out for out, _ in linears) + chosen * sum(a + b for _, a, b in experts) / 2) / self.layers
        self.layer_values = (in_linears + chosen * sum(a * b for _, a, b in experts)) / self.layers

    def activation_bytes(self, load: Load, recompute: Recompute) -> int:
        """At the peak of a step. An evaluation keeps nothing for backward, and needs less."""
        if self.shape is None:
            return int(self._own_layers(load, recompute) + self._head(load))
        layers, mlps = min(recompute.layers, self.layers), min(recompute.mlps, self.layers)
        attention, mlp = self._attention_kept(load, recompute), self._mlp_kept(load, recompute)
        stream = load.live * self._stream
        inputs = 0 if recompute.offload else layers * stream
        kept = inputs + (self.layers - layers) * attention + (mlps - layers) * stream + (self.layers - mlps) * mlp
        # Held keys and values, their fp32 gradients, RoPE's angles, and the batch's ids, targets and positions.
        kept += load.held * self.layers * self._keys_and_values * (self.size + 4)
        kept += load.live * (self.ropes * (self.shape.rotated or self.shape.head_dim) * 4 + 4 * 8)
        # Backward is of one batch, without the prefixes that are held for it.
        share = load.running / max(load.live, 1)
        in_attention, in_mlp = self._attention_work(load), self._mlp_work(load, recompute)
        # When it reaches a recomputed layer, the layers after it have gone, and at attention so has the layer's MLP.
        if layers < self.layers:
            in_layer = max(in_attention - (mlp * share if mlps < self.layers else 0), in_mlp)
        else:
            # The replayed layer's input is among `inputs`, unless it has come back from the host.
            replayed, copies = (attention - (0 if recompute.offload else stream)) * share, 0
            if self.paths.attention not in ("C", *_COPYING) and load.gathered > load.live:
                # In a replay, flash attention keeps each row's copy of the keys, and not those joined with held ones.
                copies = self._copied_keys(load.gathered) * self.size
                replayed -= bool(load.held) * load.running * self._keys_and_values * self.size
            in_layer = replayed + max(in_attention, stream * share + copies + in_mlp)
        return int(kept + max(in_layer, self._head(load)))

    def offloaded_bytes(self, load: Load, recompute: Recompute) -> int:
        pieces = -(-load.live * self._stream // PIECE_BYTES)
        return recompute.offload * recompute.layers * pieces * PIECE_BYTES

    def slowdown(self, recompute: Recompute, row_length: float) -> float:
        """A step's arithmetic with this recomputation, over that without."""
        scores = 4 * self.hidden * row_length / 2
        step = self.layers * (4 * self.layer_values + 3.5 * scores) + 4 * self.hidden * self.vocabulary
        mlp = 2 * self.hidden * self.shape.intermediate if self.shape else 0
        again = recompute.mlps * 2 * mlp + recompute.layers * (2 * self.layer_values - 3 * mlp + scores)
        # A norm of the MLP's output needs that output again.
        again += recompute.mlps * mlp if self.shape and self.norms_output else 0
        return (1 + again / step) * (1.02 if recompute.cheap_ops else 1) * (1.05 if recompute.offload else 1)

    @property
    def costs(self) -> Costs:
        """The same arithmetic, by which rows are shared out."""
        token = max(self.layers * 4 * self.layer_values, 1)
        return Costs(self.layers * 3.5 * 4 * self.hidden / token, 4 * self.hidden * self.vocabulary / token)

    @property
    def _stream(self) -> int:
        """Bytes for a token."""
        return self.hidden * self.stream_size

    def _ends_kept(self, keeps_normed: bool, output_size: int) -> int:
        """Bytes for a token in one half: its input, and where it has them, what its norms and its dropout need."""
        inputs = self._stream * (1 + (keeps_normed and self.norms_input))
        return inputs + self.hidden * (self.norms_output * output_size + self.drops_output)

    @property
    def _queries(self) -> int:
        assert self.shape is not None
        return self.shape.heads * self.shape.head_dim

    @property
    def _keys_and_values(self) -> int:
        assert self.shape is not None
        return 2 * self.shape.kv_heads * self.shape.head_dim

    def _copied_keys(self, keys: int) -> int:
        """Values that a back end copies for so many keys. Those that run row by row repeat them for each query head."""
        return keys * (2 * self._queries if self.paths.attention in ("SDPA", "tiled") else self._keys_and_values)

    def _attention_kept(self, load: Load, recompute: Recompute) -> float:
        """By one layer: its input, q, k and v, attention's output and its softmax's totals."""
        assert self.shape is not None
        values = load.live * (2 * self._queries + self._keys_and_values)
        if self.shape.query_norm:
            # Queries and keys are kept from before their norms too.
            values += load.live * (self._queries + self._keys_and_values // 2)
        if load.held:
            values += load.live * self._keys_and_values
        if self.paths.attention in _COPYING:
            # They also copy the output, and flex the queries.
            values += 2 * load.live * self._queries + self._copied_keys(load.live)
            # Only they keep copies of a shared prefix.
            values += self._copied_keys(min(load.gathered, MOST_KEPT * load.running))
        ends = self._ends_kept(not recompute.cheap_ops, self.stream_size)
        return values * self.size + load.live * (ends + 4 * self.heads + self.adapter_kept / 2 + self.dora_in_attention)

    def _mlp_kept(self, load: Load, recompute: Recompute) -> float:
        assert self.shape is not None
        whole = not (self.fused_mlp and recompute.cheap_ops)
        values = self.shape.intermediate * (2 + whole)
        if not self.fused_mlp:
            values += 3 * self.hidden * (self.norms_input + self.norms_output) + self.shape.intermediate
        adapters = self.adapter_kept / 2 + self.dora_in_mlp
        return load.live * (values * self.size + self._ends_kept(whole, self.size) + adapters)

    def _attention_work(self, load: Load) -> float:
        """The gradients of the stream, of attention's output, and of q, k and v, first apart and then joined."""
        assert self.shape is not None
        qkv, keys = self._queries + self._keys_and_values, max(load.gathered, load.running)
        joined = load.running * (3 * self._stream + 2 * qkv * self.size + self.dora_copies * self.dora_in_attention)
        apart = load.running * (self._stream + (self._queries + qkv) * self.size)
        if self.paths.attention == "C":
            apart += load.live * self.shape.head_dim * 4 * (2 + 2 * torch.get_num_threads())
        else:
            # Flash attention sums the queries' gradient in fp32, and gives each query head its own of grouped keys.
            is_grouped = self.shape.kv_heads < self.shape.heads or self.paths.attention in _COPYING
            apart += self._queries * (4 * load.running + is_grouped * 2 * self.size * keys)
            # It has a sum for each query, and autograd fills in a gradient for the softmax's totals.
            apart += 2 * 4 * self.heads * load.running
            apart += 2 * self._copied_keys(load.gathered) * self.size
        if self.paths.attention == "tiled":
            apart += 4 * 4 * self.heads * min(512, load.running) * load.longest_row
        return max(joined, apart)

    def _mlp_work(self, load: Load, recompute: Recompute) -> float:
        assert self.shape is not None
        # Plain ops make temporaries of this width too.
        inner, scaled = self.shape.intermediate * (1 if self.paths.kernels else 2), self.dora_copies * self.dora_in_mlp
        whole = load.running * (max(3 * inner * self.size, 2 * inner * self.size + scaled) + 2 * self._stream)
        if not self.fused_mlp:
            return self._mlp_kept(load, recompute) + whole
        if recompute.mlps < self.layers:
            return whole
        tile = min(recompute.tile, load.running)
        each = max(5 * inner * self.size, 4 * inner * self.size + scaled) + self.dora_in_mlp + 2 * self._stream
        return tile * each + load.running * 2 * self._stream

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
