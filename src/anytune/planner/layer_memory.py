"""The bytes that each kind of fused block saves for backward, and needs beside those while its backward runs.

A layer is a token mixer (attention, or a recurrent block) and an MLP block. Each formula counts the tensors that the
code in `nn` and `ops` holds at one moment, so a change there belongs here too.
A flag used as a factor counts as 0 or 1.
"""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from anytune.hardware.device import Device
from anytune.kernels.cpu import attention as c_attention
from anytune.kernels.cpu.recurrent import work_floats
from anytune.model_types import CausalLM, ModelConfig
from anytune.models.adapters.lora import Lora
from anytune.models.experts import holds_experts, is_expert_stack
from anytune.models.families import (
    attention_need,
    exports_keys,
    known_family,
    layer_shape,
    layers_of,
    reuses_keys,
    why_mlp_not_fused,
)
from anytune.nn.experts import gated_kernel_for
from anytune.nn.recompute import Recompute
from anytune.ops.attend.choice import choose_attention
from anytune.ops.attend.fast import has_enable_gqa
from anytune.ops.attend.plain import MAX_KEPT_COPIES
from anytune.ops.attend.rows import MOST_PADDING, MOST_PAIRS
from anytune.ops.delta_rule import CHUNK, DeltaHeads, choose_delta_rule, heads_at_once
from anytune.ops.inventory import LayerShape

# Attention back ends that save copies of their inputs, and anytune's own, which copy nothing.
_COPYING, _OURS = ("SDPA", "tiled", "flex"), ("C", "Triton")


@dataclass(frozen=True)
class TokenCounts:
    """The most tokens that are in memory at once."""

    longest_row: int
    # Tokens of the micro-batch that is running.
    running: int
    # Tokens of that micro-batch and of the prefix KV cache together.
    live: int
    # Tokens of the prefix KV cache.
    cached: int = 0
    # Keys of the running rows, for back ends that give each row its own copy of a shared prefix.
    gathered: int = 0


@dataclass(frozen=True)
class Residual:
    """What surrounds every block of a model: the residual stream, norms, dropout and adapters. Bytes are per token."""

    hidden: int
    # Bytes of a value in the compute dtype, and of a value of the residual stream.
    size: int
    stream_size: int
    norms_input: bool
    norms_output: bool
    drops_output: bool
    # The number of parallel residual streams in a model with hyper-connections; 0 in any other.
    streams: int
    # Bytes of the adapters' products with A, in one block.
    adapters: float
    # Bytes of DoRA's outputs from before their scaling, and how many copies of those backward makes.
    dora_in_mixer: float
    dora_in_mlp: float
    dora_copies: float
    # Whether a fused MLP saves its gate and up projections' outputs in 16 bits, though it computes in 32.
    packs_gates: bool

    @property
    def stream(self) -> int:
        return self.hidden * self.stream_size

    @property
    def layer_input(self) -> int:
        return self.stream * max(self.streams, 1)

    @property
    def connection_saved(self) -> int:
        """A hyper-connection saves the streams in fp32, their norm, their weights and the block's result."""
        return self.streams * self.hidden * (4 + 2 * self.stream_size) + self.stream if self.streams else 0

    @property
    def connection_work(self) -> int:
        """The backward pass of a hyper-connection's norm, in fp32."""
        return self.streams * self.hidden * (4 * 4 + self.stream_size)

    def saved(self, saves_normed: bool, output_size: int) -> float:
        """A block's input, and what its norms, its dropout and its adapters save."""
        inputs = self.stream * (2 if saves_normed and self.norms_input else 1)
        return inputs + self.hidden * (self.norms_output * output_size + self.drops_output) + self.adapters

    def saved_around_mixer(self, recompute: Recompute) -> float:
        return self.saved(not recompute.cheap_ops, self.stream_size) + self.dora_in_mixer + self.connection_saved


@dataclass(frozen=True)
class Attention:
    residual: Residual
    shape: LayerShape
    backend: str
    is_gated: bool
    norms_values: bool
    reuses_keys: bool
    # Longer rows than this take the model's own sparse attention, whose indexer has so many scores per pair of tokens.
    longest_dense_row: int | None
    indexer_scores: float

    @property
    def queries(self) -> int:
        return self.shape.heads * self.shape.head_dim

    @property
    def keys_and_values(self) -> int:
        return 2 * self.shape.kv_heads * self.shape.head_dim

    @property
    def own_keys(self) -> int:
        return 0 if self.reuses_keys else self.keys_and_values

    @property
    def _repeats_heads(self) -> bool:
        """Whether flash attention is given a copy of the keys and values for each query head."""
        return self.backend == "varlen_attn" and self.shape.kv_heads < self.shape.heads and not has_enable_gqa()

    def _key_copy(self, tokens: TokenCounts) -> int:
        """The values saved for each token in a copy of its keys and values: repeated, or joined with cached ones."""
        return 2 * self.queries if self._repeats_heads else self.own_keys if tokens.cached else 0

    def saved(self, tokens: TokenCounts, recompute: Recompute) -> float:
        """The block's input, q, k and v, attention's output and the softmax's log-sum-exp."""
        # A gate is saved too, and so is the gated output.
        values = tokens.live * ((2 + 2 * self.is_gated) * self.queries + self.own_keys)
        if self.shape.query_norm:
            # q and k, and v if it has a norm, are saved from before their norms too.
            values += tokens.live * (self.queries + (self.own_keys if self.norms_values else self.own_keys // 2))
        values += tokens.live * self._key_copy(tokens)
        if self.backend in _COPYING:
            # These also copy the output and the queries. SDPA and the tiled one pad their rows.
            padding = 1 if self.backend == "flex" or tokens.running == tokens.longest_row else MOST_PADDING
            values += int(padding * (2 * tokens.live * self.queries + self._copied_keys(tokens.live)))
            # No other back end saves copies of a shared prefix.
            values += self._copied_keys(min(tokens.gathered, MAX_KEPT_COPIES * tokens.running))
        size = self.residual.size
        # The model's own sparse attention has a mask for each row, and norms in fp32.
        sparse = tokens.longest_row * size + 4 * 3 * self.queries if self._is_sparse(tokens) else 0
        around = self.residual.saved_around_mixer(recompute)
        return values * size + tokens.live * (around + 4 * self.shape.heads + sparse)

    @property
    def kept(self) -> int:
        """The bytes of a token's output and log-sum-exp; 0 if a recomputed layer cannot keep those."""
        return 0 if self.backend in _COPYING else self.queries * self.residual.size + 4 * self.shape.heads

    def in_replay(self, tokens: TokenCounts) -> tuple[float, float]:
        """The bytes that a recomputed layer does not save, and those that it holds instead for a while."""
        if self.backend in (*_OURS, *_COPYING) or tokens.gathered <= tokens.live:
            return 0, 0
        # Flash attention saves each row's copy of the keys, and not the keys that those were gathered from.
        size, sources = self.residual.size, tokens.running * self._key_copy(tokens)
        return sources * size, self._copied_keys(tokens.gathered) * size

    def work(self, tokens: TokenCounts) -> float:
        """The gradients of the stream, of attention's output, and of q, k and v, first apart and then joined."""
        residual, shape, size, running = self.residual, self.shape, self.residual.size, tokens.running
        qkv, keys = self.queries + self.keys_and_values, max(tokens.gathered, running)
        copies = 1 if self.backend in _OURS and not tokens.cached else 2
        joined = running * (3 * residual.stream + copies * qkv * size + residual.dora_copies * residual.dora_in_mixer)
        joined += self.is_gated * running * qkv * size
        apart = running * (residual.stream + (self.queries + qkv) * size)
        if self.backend == "C":
            apart += 4 * sum(c_attention.work_floats(tokens.live, shape.kv_heads, shape.head_dim, backward=True))
        elif self.backend == "Triton":
            apart += 4 * shape.heads * running + tokens.cached * self.keys_and_values * size
        else:
            # Flash attention sums the queries' gradient in fp32, and gives grouped keys a gradient for each query head.
            is_grouped = shape.kv_heads < shape.heads or self.backend in _COPYING
            apart += self.queries * (4 * running + is_grouped * 2 * size * keys)
            # Backward has a sum for each query, and autograd fills in a gradient for the log-sum-exp.
            apart += 2 * 4 * shape.heads * running
            # Gathered keys have a gradient, which is the one above where heads were repeated.
            apart += (2 - self._repeats_heads) * self._copied_keys(tokens.gathered) * size
        if self.backend == "tiled":
            in_batch = min(int(MOST_PADDING * running * tokens.longest_row), MOST_PAIRS)
            apart += 4 * 4 * shape.heads * max(min(512, running) * tokens.longest_row, in_batch)
        sparse = tokens.longest_row**2 * (2 * 4 * self.indexer_scores + 2 * size) if self._is_sparse(tokens) else 0
        return max(joined, apart) + sparse

    def _copied_keys(self, keys: int) -> int:
        """The values copied for so many keys. SDPA and the tiled back end repeat them for each query head."""
        is_repeated = self._repeats_heads or self.backend in ("SDPA", "tiled")
        return keys * (2 * self.queries if is_repeated else self.keys_and_values)

    def _is_sparse(self, tokens: TokenCounts) -> bool:
        return self.longest_dense_row is not None and tokens.longest_row > self.longest_dense_row


@dataclass(frozen=True)
class Recurrent:
    residual: Residual
    # The heads of a gated delta rule; None for a gated convolution.
    delta: DeltaHeads | None
    backend: str
    is_cpu: bool
    kernels: bool
    # A recomputed layer keeps nothing of this block.
    kept = 0

    @property
    def _projected(self) -> int:
        delta = self.delta
        return 3 * self.residual.hidden if delta is None else delta.width + delta.values + 2 * delta.value_heads

    def saved(self, tokens: TokenCounts, recompute: Recompute) -> float:
        """The block's input, projections and output. The delta rule's output is saved from before its norm too."""
        outputs = self.residual.hidden if self.delta is None else 2 * self.delta.values
        decays = 0 if self.delta is None else 2 * 4 * self.delta.value_heads
        around = self.residual.saved_around_mixer(recompute)
        return tokens.live * ((self._projected + outputs) * self.residual.size + decays + around)

    def in_replay(self, tokens: TokenCounts) -> tuple[float, float]:
        return 0, 0

    def work(self, tokens: TokenCounts) -> float:
        """The gradients of the stream and the projections. The output's gradient takes the output's place."""
        residual, delta, running = self.residual, self.delta, tokens.running
        each = residual.stream + self._projected * residual.size + residual.dora_copies * residual.dora_in_mixer
        # Without kernels, PyTorch's ops make temporaries in fp32.
        plain = 0 if self.kernels else running * 3 * 4 * (residual.hidden if delta is None else delta.width)
        if delta is None:
            return running * (each + residual.hidden * residual.size) + plain
        # The recomputed convolution, its gradient, and the gradient of the delta rule's output.
        each += (2 * delta.width + delta.values) * residual.size
        return running * each + max(self._delta_rule_work(delta, tokens), plain)

    def _delta_rule_work(self, delta: DeltaHeads, tokens: TokenCounts) -> float:
        if self.backend == "C":
            return 4 * torch.get_num_threads() * work_floats(tokens.longest_row, delta.key_dim, delta.value_dim, True)
        states = delta.key_dim * delta.value_dim / CHUNK
        if self.backend == "fla":
            # Counted from fla's code: copies of the inputs, each chunk's state and its gradient, and sums in fp32.
            each = 9 * delta.key_dim + 6 * delta.value_dim + 2 * states + 3 * CHUNK
            return tokens.running * delta.value_heads * each * self.residual.size
        # Rows are padded to whole chunks, and with more tokens, fewer heads may run at once.
        lengths = tokens.running, int(1.25 * tokens.running) + CHUNK
        most = max(length * heads_at_once(length, delta, self.is_cpu) for length in lengths)
        return 4 * most * delta.group * (8 * delta.key_dim + 6 * delta.value_dim + states + 5 * CHUNK)


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Bytes are per token."""

    count: int
    per_token: int
    # The widths of one expert: its up projection's output, gate included, and its down projection's input.
    up: int
    inner: int
    # Whether anytune has a kernel for the experts' activation.
    has_gated_kernel: bool
    # The summed rank of one expert's adapters.
    rank: int
    # The width of a shared expert, which runs for every token; 0 without one.
    shared: int

    def weights_per_token(self, hidden: int) -> int:
        return hidden * (self.per_token * (self.up + self.inner) + 3 * self.shared)

    def saved(self, residual: Residual) -> int:
        """The up projection's outputs, the router's scores, and what a shared expert's own code saves."""
        values = self.per_token * (self.up + self.rank) + residual.hidden * bool(self.rank or self.shared)
        values += 4 * self.shared + residual.hidden * bool(self.shared)
        return values * residual.size + 4 * self.count + 32 * self.per_token

    def work(self, residual: Residual) -> int:
        values = residual.hidden + self.up + max(2 * self.inner, residual.hidden if self.rank else 0)
        if not self.has_gated_kernel:
            values = max(values, self.up + 8 * self.inner)
        # The gradients of a shared expert's output and of its gate wait meanwhile.
        waiting = 2 * residual.hidden if self.shared else 0
        return (self.per_token * values + waiting) * residual.size + 2 * residual.stream


@dataclass(frozen=True)
class Mlp:
    residual: Residual
    # The width of the dense MLP; 0 without one.
    inner: int
    is_fused: bool
    kernels: bool
    experts: Experts | None
    # The width of the layer's own embedding input, as in Gemma 4; 0 without one.
    per_layer_input: int

    def saved(self, tokens: TokenCounts, recompute: Recompute, is_recomputed: bool) -> float:
        residual = self.residual
        # Never recomputed: a hyper-connection, the sum of a dense MLP and experts, and a per-layer input's modules.
        always = residual.connection_saved + bool(self.inner and self.experts) * residual.stream
        always += self._per_layer_input_saved
        inside = residual.stream if is_recomputed else self._dense_saved(recompute) + self._experts_saved
        return tokens.live * (always + inside)

    def work(self, tokens: TokenCounts, recompute: Recompute, is_recomputed: bool) -> float:
        residual, size, running = self.residual, self.residual.size, tokens.running
        routed = running * (self.experts.work(residual) + is_recomputed * self._experts_saved) if self.experts else 0
        # Without kernels, PyTorch's ops make temporaries of the same width.
        inner, scaled = self.inner * (1 if self.kernels else 2), residual.dora_copies * residual.dora_in_mlp
        dense = running * (max(3 * inner * size, 2 * inner * size + scaled) + 2 * residual.stream)
        if not self.is_fused:
            dense += tokens.live * self._dense_saved(recompute)
        elif is_recomputed:
            each = max(5 * inner * size, 4 * inner * size + scaled) + residual.dora_in_mlp + 2 * residual.stream
            dense = min(recompute.tile, running) * each + running * 2 * residual.stream
        # What the per-layer input saved has been freed by then.
        return max(dense, routed) - running * self._per_layer_input_saved

    def _dense_saved(self, recompute: Recompute) -> float:
        residual, saves_cheap_ops = self.residual, not (self.is_fused and recompute.cheap_ops)
        if not self.inner:
            return residual.saved(False, 0)
        values = self.inner * (3 if saves_cheap_ops else 2 - residual.packs_gates)
        if not self.is_fused:
            values += 3 * residual.hidden * (residual.norms_input + residual.norms_output) + self.inner
        return values * residual.size + residual.saved(saves_cheap_ops, residual.size) + residual.dora_in_mlp

    @property
    def _experts_saved(self) -> int:
        if self.experts is None:
            return 0
        residual = self.residual
        # Beside a dense MLP, the experts have a norm after them, and their router has one in fp32.
        norms = residual.stream + 4 * residual.hidden * (residual.size < 4) if self.inner else 0
        return self.experts.saved(residual) + norms

    @property
    def _per_layer_input_saved(self) -> int:
        width = self.per_layer_input
        return 2 * self.residual.stream + 3 * width * self.residual.size if width else 0


@dataclass(frozen=True)
class LayerKind:
    """The layers of a model that take the same memory."""

    mixer: Attention | Recurrent
    mlp: Mlp
    # Whether later layers reuse these layers' keys and values.
    exports_keys: bool
    has_n_grams: bool
    indices: tuple[int, ...]

    def count_before(self, index: int) -> int:
        """How many layers of this kind come before layer `index`."""
        return bisect_left(self.indices, index)


def layer_kinds(
    model: CausalLM, residual: Residual, device: Device, dtype: torch.dtype, kernels: bool, lora: Lora
) -> list[LayerKind]:
    """Sort the layers of a meta model that can be fused into kinds."""
    decoder = model.get_decoder()
    family, config, expert_ranks = known_family(decoder), decoder.config, Counter[nn.Module]()
    for name, weights in lora.modules.items():
        if weights.is_parameter:
            expert_ranks[model.get_submodule(name.rpartition(".")[0])] += weights.rank
    backends: dict[LayerShape, str] = {}
    found: dict[tuple[Attention | Recurrent, Mlp, bool, bool], list[int]] = {}
    for index, layer in enumerate(layers_of(decoder)):
        shape = layer_shape(decoder, index)
        if shape not in backends and shape.heads:
            backends[shape] = choose_attention(device, attention_need(decoder, dtype, index=index)).backend
        elif shape not in backends:
            backends[shape] = "" if shape.delta is None else choose_delta_rule(device, dtype, shape.delta)[0].backend
        mixer: Attention | Recurrent
        if shape.heads:
            mixer = Attention(
                residual,
                shape,
                backends[shape],
                is_gated=family.gates_attention,
                norms_values=len(family.head_norms) == 3,
                reuses_keys=reuses_keys(family, layer),
                longest_dense_row=config.indexer_budget if family.picks_keys else None,
                indexer_scores=config.indexer_n_heads / config.indexer_compress_ratio if family.picks_keys else 0,
            )
        else:
            mixer = Recurrent(residual, shape.delta, backends[shape], device.is_cpu, kernels)
        experts, own_input = _experts_of(layer, config, expert_ranks), getattr(layer, "hidden_size_per_layer_input", 0)
        mlp = Mlp(residual, shape.intermediate, not why_mlp_not_fused(family, layer), kernels, experts, own_input)
        key = mixer, mlp, exports_keys(family, layer), getattr(layer, "ple", None) is not None
        found.setdefault(key, []).append(index)
    return [LayerKind(*key, tuple(indices)) for key, indices in found.items()]


def experts_per_token(config: ModelConfig) -> int:
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 2


def _experts_of(layer: nn.Module, config: ModelConfig, ranks: Counter[nn.Module]) -> Experts | None:
    if (experts := next(filter(holds_experts, layer.modules()), None)) is None:
        return None
    stacks = [weight for weight in experts.parameters() if is_expert_stack(weight) or weight.ndim == 3]
    up, down = (stack.numel() // (len(stack) * config.hidden_size) for stack in stacks)
    shared = next((x.down_proj.in_features for name, x in layer.named_modules() if name.endswith("shared_expert")), 0)
    has_kernel = gated_kernel_for(experts) is not None
    return Experts(len(stacks[0]), experts_per_token(config), up, down, has_kernel, ranks[experts], shared)
