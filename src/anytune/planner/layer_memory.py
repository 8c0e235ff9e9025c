"""What each kind of fused half keeps for backward, and needs beside that while its backward runs, in bytes.

Each formula counts the tensors that the code in `nn` and `ops` holds at one moment, so a change there belongs here too.
"""

from dataclasses import dataclass

import torch

from anytune.kernels.cpu.delta_rule import work_floats
from anytune.nn.recompute import Recompute
from anytune.ops.attend.gathered import MOST_KEPT
from anytune.ops.delta.chunked import CHUNK, heads_at_once
from anytune.ops.delta.heads import DeltaHeads
from anytune.ops.inventory import LayerShape

# Attention back ends that keep copies of their inputs, and our own, which copy nothing.
_COPYING, _OURS = ("SDPA", "tiled", "flex"), ("C", "Triton")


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
class Ends:
    """What all halves of a model have in common. Sizes are in bytes, for one token."""

    hidden: int
    # Of a value in the compute dtype, and of one of the stream.
    size: int
    stream_size: int
    norms_input: bool
    norms_output: bool
    drops_output: bool
    # How many streams lie side by side, where connections join the halves; else 0.
    streams: int
    # Adapters' products with A, and DoRA's outputs from before their scaling, of which backward makes so many copies.
    adapters: float
    dora_in_mixer: float
    dora_in_mlp: float
    dora_copies: float

    @property
    def stream(self) -> int:
        return self.hidden * self.stream_size

    @property
    def layer_input(self) -> int:
        return self.stream * max(self.streams, 1)

    @property
    def connection(self) -> int:
        """The model's own code keeps the streams in fp32, their norm and their weights; and we the half's result."""
        return self.streams and self.streams * self.hidden * (4 + 2 * self.stream_size) + self.stream

    @property
    def connection_work(self) -> int:
        """The backward pass of its norm, in fp32."""
        return self.streams * self.hidden * (4 * 4 + self.stream_size)

    def kept(self, keeps_normed: bool, output_size: int) -> float:
        """By one half: its input, and where it has them, what its norms, its dropout and its adapters need."""
        inputs = self.stream * (1 + (keeps_normed and self.norms_input))
        return inputs + self.hidden * (self.norms_output * output_size + self.drops_output) + self.adapters

    def of_mixer(self, recompute: Recompute) -> float:
        return self.kept(not recompute.cheap_ops, self.stream_size) + self.dora_in_mixer + self.connection


@dataclass(frozen=True)
class Attention:
    ends: Ends
    shape: LayerShape
    backend: str
    is_gated: bool = False
    norms_values: bool = False
    reuses_keys: bool = False
    # Longer rows take the model's own sparse attention, whose indexer has so many scores for each pair of tokens.
    budget: int | None = None
    indexer_scores: float = 0

    @property
    def queries(self) -> int:
        return self.shape.heads * self.shape.head_dim

    @property
    def keys_and_values(self) -> int:
        return 2 * self.shape.kv_heads * self.shape.head_dim

    @property
    def own_keys(self) -> int:
        return 0 if self.reuses_keys else self.keys_and_values

    def _copied_keys(self, keys: int) -> int:
        """Values that a back end copies for so many keys. Those that run row by row repeat them for each query head."""
        return keys * (2 * self.queries if self.backend in ("SDPA", "tiled") else self.keys_and_values)

    def _is_sparse(self, load: Load) -> bool:
        return self.budget is not None and load.longest_row > self.budget

    def kept(self, load: Load, recompute: Recompute) -> float:
        """Its input, q, k and v, attention's output and its softmax's totals."""
        # A gate is kept too, and so is the gated output.
        values = load.live * ((2 + 2 * self.is_gated) * self.queries + self.own_keys)
        if self.shape.query_norm:
            # They are kept from before their norms too.
            values += load.live * (self.queries + self.own_keys // (2 - self.norms_values))
        if load.held:
            values += load.live * self.own_keys
        if self.backend in _COPYING:
            # They also copy the output, and flex the queries.
            values += 2 * load.live * self.queries + self._copied_keys(load.live)
            # Only they keep copies of a shared prefix.
            values += self._copied_keys(min(load.gathered, MOST_KEPT * load.running))
        # The model's own code has a mask for each row, and norms in fp32.
        own = self._is_sparse(load) * (load.longest_row * self.ends.size + 4 * 3 * self.queries)
        return values * self.ends.size + load.live * (self.ends.of_mixer(recompute) + 4 * self.shape.heads + own)

    def in_replay(self, load: Load) -> tuple[float, float]:
        """What a recomputed layer keeps less of, and what it keeps instead until attention's backward."""
        if self.backend in (*_OURS, *_COPYING) or load.gathered <= load.live:
            return 0, 0
        # Flash attention keeps each row's copy of the keys, and not those joined with held ones.
        size = self.ends.size
        return bool(load.held) * load.running * self.own_keys * size, self._copied_keys(load.gathered) * size

    def work(self, load: Load) -> float:
        """The gradients of the stream, of attention's output, and of q, k and v, first apart and then joined."""
        ends, shape, size = self.ends, self.shape, self.ends.size
        qkv, keys = self.queries + self.keys_and_values, max(load.gathered, load.running)
        copies = 1 if self.backend == "Triton" and not load.held else 2
        joined = load.running * (3 * ends.stream + copies * qkv * size + ends.dora_copies * ends.dora_in_mixer)
        joined += self.is_gated * load.running * qkv * size
        apart = load.running * (ends.stream + (self.queries + qkv) * size)
        if self.backend == "C":
            apart += load.live * shape.head_dim * 4 * (2 + 2 * torch.get_num_threads())
        elif self.backend == "Triton":
            apart += 4 * shape.heads * load.running + load.held * self.keys_and_values * size
        else:
            # Flash attention sums the queries' gradient in fp32, and gives each query head its own of grouped keys.
            is_grouped = shape.kv_heads < shape.heads or self.backend in _COPYING
            apart += self.queries * (4 * load.running + is_grouped * 2 * size * keys)
            # It has a sum for each query, and autograd fills in a gradient for the softmax's totals.
            apart += 2 * 4 * shape.heads * load.running
            apart += 2 * self._copied_keys(load.gathered) * size
        if self.backend == "tiled":
            apart += 4 * 4 * shape.heads * min(512, load.running, load.longest_row) * load.longest_row
        return max(joined, apart) + self._is_sparse(load) * load.longest_row**2 * (
            2 * 4 * self.indexer_scores + 2 * size
        )


@dataclass(frozen=True)
class Recurrent:
    ends: Ends
    # None for a gated convolution.
    delta: DeltaHeads | None
    backend: str
    is_cpu: bool
    kernels: bool

    @property
    def _projected(self) -> int:
        delta = self.delta
        return 3 * self.ends.hidden if delta is None else delta.width + delta.values + 2 * delta.value_heads

    def kept(self, load: Load, recompute: Recompute) -> float:
        """Its input, the projections and the output. The delta rule's is kept from before the gated norm too."""
        outputs = self.ends.hidden if self.delta is None else 2 * self.delta.values
        decays = 0 if self.delta is None else 2 * 4 * self.delta.value_heads
        return load.live * ((self._projected + outputs) * self.ends.size + decays + self.ends.of_mixer(recompute))

    def in_replay(self, load: Load) -> tuple[float, float]:
        return 0, 0

    def work(self, load: Load) -> float:
        """The output's gradient takes the output's place."""
        ends, delta = self.ends, self.delta
        each = ends.stream + self._projected * ends.size + ends.dora_copies * ends.dora_in_mixer
        # Plain ops make temporaries in fp32.
        plain = (not self.kernels) * load.running * 3 * 4 * (ends.hidden if delta is None else delta.width)
        if delta is None:
            return load.running * (each + ends.hidden * ends.size) + plain
        # The convolution again and its gradient, and that of the rule's output.
        each += (2 * delta.width + delta.values) * ends.size
        return load.running * each + max(self._in_rule(delta, load), plain)

    def _in_rule(self, delta: DeltaHeads, load: Load) -> float:
        if self.backend == "C":
            return 4 * torch.get_num_threads() * work_floats(load.longest_row, delta.key_dim, delta.value_dim, True)
        states = delta.key_dim * delta.value_dim / CHUNK
        if self.backend == "fla":
            # Counted from its code: copies of the inputs, each chunk's state and its gradient, and sums in fp32.
            each = 9 * delta.key_dim + 6 * delta.value_dim + 2 * states + 3 * CHUNK
            return load.running * delta.value_heads * each * self.ends.size
        # Rows are filled up to whole chunks, and with more tokens, fewer heads may run at once.
        most = max(x * heads_at_once(x, delta, self.is_cpu) for x in (load.running, int(1.25 * load.running) + CHUNK))
        return 4 * most * delta.group * (8 * delta.key_dim + 6 * delta.value_dim + states + 5 * CHUNK)


@dataclass(frozen=True)
class Routed:
    """A mixture of experts. Widths are those of one expert."""

    count: int
    chosen: int
    wide: int
    inner: int
    # Whether our kernel has their activation.
    is_gated_kernel: bool
    # Of all an expert's adapters together.
    rank: int
    # Of an MLP that the mixture runs for every token.
    shared: int

    def values(self, hidden: int) -> int:
        """Of the weights that a token meets."""
        return hidden * (self.chosen * (self.wide + self.inner) + 3 * self.shared)

    def kept(self, ends: Ends) -> int:
        """For a token: the up projection's outputs, the router's scores, and what a shared MLP's own code keeps."""
        values = self.chosen * (self.wide + self.rank) + ends.hidden * bool(self.rank or self.shared)
        values += 4 * self.shared + ends.hidden * bool(self.shared)
        return values * ends.size + 4 * self.count + 32 * self.chosen

    def work(self, ends: Ends) -> int:
        rows = ends.hidden + self.wide + max(2 * self.inner, bool(self.rank) * ends.hidden)
        rows = max(rows, (not self.is_gated_kernel) * (self.wide + 8 * self.inner))
        # The gradient of a shared MLP's output waits meanwhile, and so does its gate's.
        return (self.chosen * rows + 2 * ends.hidden * bool(self.shared)) * ends.size + 2 * ends.stream


@dataclass(frozen=True)
class Mlp:
    ends: Ends
    # Of the dense MLP; 0 without one.
    inner: int
    is_fused: bool
    kernels: bool
    routed: Routed | None = None
    # The width of a per-layer input.
    side: int = 0

    def _dense_kept(self, recompute: Recompute) -> float:
        ends, whole = self.ends, not (self.is_fused and recompute.cheap_ops)
        if not self.inner:
            return ends.kept(False, 0)
        values = self.inner * (2 + whole)
        if not self.is_fused:
            values += 3 * ends.hidden * (ends.norms_input + ends.norms_output) + self.inner
        return values * ends.size + ends.kept(whole, ends.size) + ends.dora_in_mlp

    @property
    def _routed_kept(self) -> int:
        if self.routed is None:
            return 0
        # Beside a dense MLP, the experts have a norm after them, and their router one in fp32.
        return self.routed.kept(self.ends) + bool(self.inner) * (
            self.ends.stream + 4 * self.ends.hidden * (self.ends.size < 4)
        )

    @property
    def _side_kept(self) -> int:
        return self.side and 2 * self.ends.stream + 3 * self.side * self.ends.size

    def kept(self, load: Load, recompute: Recompute, is_recomputed: bool) -> float:
        ends = self.ends
        # These are outside of what is recomputed: a sum before its norm, and a per-layer input's modules.
        always = ends.connection + bool(self.inner and self.routed) * ends.stream
        always += self._side_kept
        return load.live * (
            always + (ends.stream if is_recomputed else self._dense_kept(recompute) + self._routed_kept)
        )

    def work(self, load: Load, recompute: Recompute, is_recomputed: bool) -> float:
        ends, size = self.ends, self.ends.size
        routed = (
            0 if self.routed is None else load.running * (self.routed.work(ends) + is_recomputed * self._routed_kept)
        )
        # Plain ops make temporaries of this width too.
        inner, scaled = self.inner * (1 if self.kernels else 2), ends.dora_copies * ends.dora_in_mlp
        dense = load.running * (max(3 * inner * size, 2 * inner * size + scaled) + 2 * ends.stream)
        if not self.is_fused:
            dense += load.live * self._dense_kept(recompute)
        elif is_recomputed:
            each = max(5 * inner * size, 4 * inner * size + scaled) + ends.dora_in_mlp + 2 * ends.stream
            dense = min(recompute.tile, load.running) * each + load.running * 2 * ends.stream
        # What the per-layer input kept has gone by then.
        return max(dense, routed) - load.running * self._side_kept
