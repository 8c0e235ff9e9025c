"""The memory and arithmetic that a model's training takes, worked out from its shapes alone.

`Resident` is what stays allocated whatever the batch, and `Footprint` adds a step's activations. Each formula counts
the tensors that the code in `nn` and `ops` holds at one moment, so a change there belongs here too. A flag used as a
factor counts as 0 or 1.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from anytune.data.batching import Costs
from anytune.hardware.device import Device
from anytune.hardware.memory import PIECE_BYTES
from anytune.kernels.cpu.products import MAX_RANK
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.experts import find_experts, is_expert_stack
from anytune.models.families import known_family, largest_over_layers, layer_shape
from anytune.models.linears import decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.models.rotary import rope_of_layer
from anytune.models.vocabulary import is_tied, large_tables
from anytune.nn.recompute import Recompute
from anytune.ops.adamw8bit import BLOCK
from anytune.ops.grouped import MAX_DECODED_BYTES
from anytune.ops.losses import chunk_rows
from anytune.planner.layer_memory import Attention, LayerKind, Residual, TokenCounts, experts_per_token, layer_kinds
from anytune.planner.parallelism import BUCKET_BYTES, Parallelism, Shards

# Values that a model's own layers save per output of a linear layer, as measured on Qwen and Phi. Others save more.
_OWN_VALUES = 1.8


@dataclass(frozen=True)
class CodePaths:
    """Which code will run."""

    fused_layers: bool = True
    fused_head: bool = True
    # Whether a model's own attention saves all its scores.
    quadratic: bool = False
    kernels: bool = True
    # Whether matmuls take the weights as they are stored, with no copy in the compute dtype.
    reads_stored_weights: bool = False
    reference: bool = False
    # Bytes that a loaded model's own layers were seen to save: per token, and per pair of tokens.
    measured: tuple[float, float] = (0, 0)
    # Whether the residual stream is in fp32, whatever the compute dtype.
    fp32_stream: bool = False


def state_bytes(optimizer: str, sizes: Iterable[int]) -> int:
    """The bytes of the optimiser's moments, for parameters with so many values each."""
    if optimizer == "adamw8bit":
        return sum(2 * size + 8 * math.ceil(size / BLOCK) for size in sizes)
    return 8 * sum(sizes)


def checkpoint_bytes(lora: Lora, optimizer: str, keep_best: bool) -> int:
    """The size of a checkpoint: the trained weights in fp32, any best ones, and the optimiser's state."""
    sizes = [tensor.numel() for tensor in lora.trained_tensors().values()]
    return 4 * (2 if keep_best else 1) * sum(sizes) + state_bytes(optimizer, sizes)


@dataclass(frozen=True)
class Resident:
    """The memory that training holds whatever the batch. Saving a checkpoint makes no copy."""

    # The frozen base, and what loading needs beside it.
    weight_bytes: int
    loading_bytes: int
    # Copies of weights in the compute dtype, and int16's scales.
    decoded_bytes: int
    # The trained weights in fp32.
    trained_bytes: int
    # Their gradients, the optimiser's state, and on a CPU their starting values.
    training_bytes: int
    # Buffers for collectives: those held beside the activations, and those held in their place at the ends of a pass.
    gathered_bytes: int = 0
    gathering_bytes: int = 0
    # Shards and tables that stay in host memory.
    host_bytes: int = 0
    # The weights and gradients that cross between ranks in each pass.
    pass_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.decoded_bytes + self.trained_bytes + self.training_bytes + self.gathered_bytes

    def on_rank_0(self, parallelism: Parallelism, shards: Shards, device: Device) -> "Resident":
        """A single process's figures, converted to those of rank 0 of several, which holds the most."""
        sharded, elsewhere = shards.total, 1 - 1 / parallelism.processes
        weights = max(self.weight_bytes - sharded.frozen * (1 if parallelism.in_host else elsewhere), 0)
        trained_here = 1 - elsewhere * sharded.trained / max(self.trained_bytes, 1)
        # The embedding and the head stay whole until the layers have been sharded.
        tables = shards.head.size + shards.embedding.size
        loading = self.loading_bytes + 2 * tables * parallelism.is_sharded - elsewhere * sharded.trained / 2
        # A CPU's heap does not give the memory of freed activations to gathered weights.
        gathered = max(shards.gathered_bytes, shards.gathering_bytes * device.is_cpu)
        return Resident(
            weight_bytes=int(weights),
            loading_bytes=int(max(loading, 0)),
            decoded_bytes=self.decoded_bytes,
            trained_bytes=int(self.trained_bytes * trained_here),
            training_bytes=int(self.training_bytes * trained_here),
            gathered_bytes=int(gathered + min(self.trained_bytes - sharded.trained, BUCKET_BYTES)),
            gathering_bytes=int(max(shards.gathering_bytes - gathered, 0)),
            host_bytes=int(parallelism.in_host * sharded.frozen / parallelism.processes),
            pass_bytes=int(shards.bytes_of_a_pass),
        )


def resident_memory(
    meta_model: CausalLM, storage: Storage, device: Device, lora: Lora, optimizer: str, paths: CodePaths
) -> Resident:
    size, config = storage.compute.itemsize, meta_model.config.get_text_config(decoder=True)
    base_vocabulary, hidden = meta_model.get_input_embeddings().weight.shape
    added = (lora.tokens.vocabulary_on(meta_model) - base_vocabulary) * hidden
    table = base_vocabulary * hidden + added
    linears = [math.prod(features(linear)) for linear in decoder_linears(meta_model).values()]
    linear_bytes, stack_bytes = storage.linear_bytes(meta_model), storage.expert_bytes(meta_model)
    stacks = {name: meta_model.get_parameter(name).shape for name in stack_bytes}
    others = sum(x.numel() for name, x in meta_model.named_parameters() if name not in stacks) - sum(linears)
    others += added * (1 if is_tied(meta_model) else 2)
    loaded = linear_bytes + sum(stack_bytes.values()) + others * (2 if storage.narrow_vocabulary else size)
    # An fp32 master weight replaces the loaded weight, unless a tied table still uses that.
    masters = [tensor.numel() for tensor in lora.full.values.values()]
    freed = sum(masters) - lora.full.unties(meta_model) * table
    weights = max(loaded - freed * (storage.narrow or storage.compute).itemsize, 0)

    loading = _reading_bytes(meta_model, storage) if device.is_cpu else 2 * size * max(linears, default=0)
    if storage.is_quantized and not device.is_cpu:
        loading = max([loading, *((size + 1) * shape.numel() for shape in stacks.values())])
    if added:
        # The embedding and the head grow one after the other, each by way of a copy.
        loading = max(loading, table * size)

    decoded = 0
    if not paths.reads_stored_weights or storage.quantize == "fp8":
        if linear_bytes != sum(linears) * size:
            # Plain autograd saves every decoded weight, and anytune's ops hold one layer's.
            decoded = sum(linears) * size // (1 if paths.reference else getattr(config, "num_hidden_layers", 0) or 1)
        packed = [shape for name, shape in stacks.items() if stack_bytes[name] != shape.numel() * size]
        decoded += _decoded_expert_bytes(packed, size, device, paths.reference)
    if storage.int16:
        # For each way round, a matrix has two floats for each input, and one for each output and for each 576 values.
        shapes = [*map(features, decoder_linears(meta_model).values()), *stacks.values(), (base_vocabulary, hidden)]
        decoded += 4 * sum(math.prod(x[:-2]) * (3 * sum(x[-2:]) + x[-2] * x[-1] // 288) for x in shapes)
    if masters and not paths.reference:
        # A micro-batch's gradient exists whole before it is added. The head has three: a chunk's, the sum, and scaled.
        decoded += max(masters) * (3 * 4 + size * (size < 4))
    elif masters:
        decoded += sum(masters) * size * (size < 4) + max(masters) * 4

    sizes = [tensor.numel() for tensor in lora.trained_tensors().values()]
    start = sum(tensor.nbytes for tensor in lora.trained_tensors().values()) if device.is_cpu else 0
    training = 4 * sum(sizes) + start + state_bytes(optimizer, sizes)
    return Resident(weights, loading + loaded - weights, decoded, 4 * sum(sizes), training)


def _decoded_expert_bytes(stacks: list[torch.Size], size: int, device: Device, reference: bool) -> int:
    """Experts are decoded all at once, a stack at a time or an expert at a time, as `ops/grouped.py` chooses."""
    if reference or not stacks:
        return size * sum(shape.numel() for shape in stacks)
    stack = max(stacks, key=torch.Size.numel)
    is_grouped = device.has_torch_allocator and size * stack.numel() <= MAX_DECODED_BYTES
    return size * (stack if is_grouped else stack[1:]).numel()


def _reading_bytes(meta_model: CausalLM, storage: Storage) -> int:
    """Loading reads a tensor whole, and in up to two dtypes, before it stores the tensor."""
    tables = {table.weight for table in large_tables(meta_model).values()}
    # That allowance for a large table would outweigh the model. A table in the 16-bit compute dtype is kept as read.
    converted = [x for x in tables if x.dtype != storage.compute or x.dtype == torch.float32]
    largest_other = max(x.numel() for x in meta_model.parameters() if x not in tables)
    return 8 * largest_other + 4 * sum(x.numel() for x in converted)


class Footprint:
    """Predicts a step's activation memory and arithmetic, for any micro-batch and level of recomputation."""

    def __init__(
        self,
        meta_model: CausalLM,
        storage: Storage,
        device: Device,
        paths: CodePaths,
        lora: Lora,
        dropout: float,
        resident: Resident,
    ) -> None:
        self.device, self.paths, self.size, self.resident = device, paths, storage.compute.itemsize, resident
        decoder, config = meta_model.get_decoder(), meta_model.config.get_text_config(decoder=True)
        self.hidden = meta_model.get_input_embeddings().weight.shape[1]
        self.vocabulary, self.token_rows = lora.tokens.vocabulary_on(meta_model), len(lora.tokens.ids)
        self.layers: int = getattr(config, "num_hidden_layers", None) or 1
        self.heads = largest_over_layers(config, "num_attention_heads", 1)
        self.can_recompute = paths.fused_layers or bool(meta_model.supports_gradient_checkpointing)
        linears = {name: features(linear) for name, linear in decoder_linears(meta_model).items()}
        experts, per_token = [x.shape for x in decoder.parameters() if is_expert_stack(x)], experts_per_token(config)

        # The figures below are for one token in one layer.
        weights = sum(out * inner for out, inner in linears.values()) + per_token * sum(a * b for _, a, b in experts)
        self.layer_values = weights / self.layers
        # anytune's op for experts saves about a third of what their own code does.
        is_ours = bool(find_experts(meta_model)) and not paths.reference
        expert_outputs = per_token * sum(a + b for _, a, b in experts) / (6 if is_ours else 2)
        self.outputs = (sum(out for out, _ in linears.values()) + expert_outputs) / self.layers
        # An adapter saves its product with A, and torch's dropout saves its mask.
        mask = 2 * self.size + 4 if paths.reference and dropout else 0
        adapters = [x for x in lora.modules.values() if x.a.ndim == 2]
        self.adapters_saved = sum(x.rank * self.size + mask * x.a.shape[1] for x in adapters) // self.layers
        # DoRA saves each output from before its scaling. Backward scales a copy of its gradient, or with dropout two.
        dora = {name: len(x.b) * self.size for name, x in lora.modules.items() if x.magnitude is not None}
        in_layers = {name: dora[name] / self.layers for name in linears if name in dora}
        dora_in_mlp = sum(size for name, size in in_layers.items() if ".mlp." in name or ".feed_forward." in name)
        self.dora_in_head = any(meta_model.get_submodule(name) is meta_model.get_output_embeddings() for name in dora)

        # A family's two blocks have norms and dropout in the same places.
        family = known_family(decoder) if paths.fused_layers else None
        is_plain = not (dropout or dora or lora.full.values) and all(x.rank <= MAX_RANK for x in adapters)
        self.residual = Residual(
            self.hidden,
            self.size,
            stream_size=4 if paths.fp32_stream else self.size,
            norms_input=bool(family and family.mlp.before),
            norms_output=bool(family and family.mlp.after),
            drops_output=bool(family and family.mlp.dropout and config.resid_pdrop),
            streams=config.hc_count if family and family.connections else 0,
            adapters=self.adapters_saved / 2,
            dora_in_mixer=sum(in_layers.values()) - dora_in_mlp,
            dora_in_mlp=dora_in_mlp,
            dora_copies=2.3 if dropout else 1,
            packs_gates=storage.int16 and paths.reads_stored_weights and storage.quantize != "fp8" and is_plain,
        )
        self.kinds: list[LayerKind] = []
        if paths.fused_layers:
            self.kinds = layer_kinds(meta_model, self.residual, device, storage.compute, paths.kernels, lora)
            layer_of_rope = {rope_of_layer(decoder, index): index for index in range(self.layers)}
            self.rotated = sum(layer_shape(decoder, i).rotated for rope, i in layer_of_rope.items() if rope is not None)
        self.fused_mlp = paths.fused_layers and all(kind.mlp.is_fused for kind in self.kinds)
        self.can_keep_attention = any(kind.mixer.kept for kind in self.kinds)
        recurrent = sum(len(kind.indices) for kind in self.kinds if not isinstance(kind.mixer, Attention))
        self._attention_share = 1 - recurrent / self.layers

    def activation_bytes(self, tokens: TokenCounts, recompute: Recompute) -> int:
        """The activations at the peak of a step. An evaluation saves nothing for backward, and needs less."""
        if not self.paths.fused_layers:
            return int(self._own_layers(tokens, recompute) + self._head(tokens))
        saved = [self._saved(kind, tokens, recompute) for kind in self.kinds]

        def saved_before(index: int) -> float:
            # The first layers are recomputed whole, the next recompute their MLP, and the rest neither.
            cuts = 0, min(recompute.layers, index), min(max(recompute.mlps, recompute.layers), index), index
            spans = list(itertools.pairwise(cuts))
            kept = sum(kind.count_before(min(recompute.attention, index)) * kind.mixer.kept for kind in self.kinds)
            return tokens.live * kept + sum(
                (kind.count_before(end) - kind.count_before(start)) * size
                for kind, sizes in zip(self.kinds, saved, strict=True)
                for (start, end), size in zip(spans, sizes, strict=True)
            )

        # When backward reaches a layer, those after it have been freed.
        in_layers = (saved_before(x.indices[-1] + 1) + self._work(x, tokens, recompute) for x in self.kinds)
        # With several streams, one more hyper-connection merges them into the head's input.
        at_end: float = tokens.live * self.residual.connection_saved
        at_end += max(self._head(tokens), tokens.running * self.residual.connection_work)
        at_end += (recompute.layers < self.layers) * self._last_layer_copy(tokens)
        return int(self._outside_layers(tokens, recompute) + max(saved_before(self.layers) + at_end, *in_layers))

    def offloaded_bytes(self, tokens: TokenCounts, recompute: Recompute) -> int:
        pieces = math.ceil(tokens.live * self.residual.layer_input / PIECE_BYTES)
        return recompute.layers * pieces * PIECE_BYTES if recompute.offload else 0

    @property
    def flops_per_token(self) -> float:
        """The arithmetic of one token's matmuls with the layers' frozen weights, forward and backward."""
        return max(self.layers * 4 * self.layer_values, 1)

    @property
    def costs(self) -> Costs:
        """The arithmetic of a pair of tokens in attention and of a trained token in the head, in tokens."""
        pair = self._attention_share * self.layers * 3.5 * 4 * self.hidden
        return Costs(pair / self.flops_per_token, 4 * self.hidden * self.vocabulary / self.flops_per_token)

    def slowdown(self, recompute: Recompute, row_length: float) -> float:
        """A step's arithmetic with this recomputation, divided by its arithmetic with none."""
        hidden, kinds = self.hidden, self.kinds
        scores = self._attention_share * 4 * hidden * row_length / 2
        step = self.layers * (4 * self.layer_values + 3.5 * scores) + 4 * hidden * self.vocabulary
        # An average layer's weights: in one of the dense MLP's three projections, and in a token's experts.
        projection = sum(len(x.indices) * hidden * x.mlp.inner for x in kinds) / self.layers
        routed = sum(len(x.indices) * x.mlp.experts.weights_per_token(hidden) for x in kinds if x.mlp.experts)
        routed_per_layer = routed / self.layers
        # A norm of the MLP's output needs the down projection again too.
        again = recompute.mlps * 2 * (projection * (3 if self.residual.norms_output else 2) + routed_per_layer)
        again += recompute.layers * (2 * (self.layer_values - 3 * projection - routed_per_layer) + scores)
        again -= recompute.attention * scores
        return (1 + again / step) * (1.02 if recompute.cheap_ops else 1) * (1.05 if recompute.offload else 1)

    def _saved(self, kind: LayerKind, tokens: TokenCounts, recompute: Recompute) -> tuple[float, float, float]:
        """What one layer saves: if it is recomputed, if only its MLP is, and if neither is."""
        # The model's own code for n-grams has three norms and a convolution of the streams.
        n_grams = 2.3 * tokens.live * self.residual.connection_saved if kind.has_n_grams else 0
        mixer = kind.mixer.saved(tokens, recompute) + n_grams
        return (
            0 if recompute.offload else tokens.live * self.residual.layer_input,
            mixer + kind.mlp.saved(tokens, recompute, is_recomputed=True),
            mixer + kind.mlp.saved(tokens, recompute, is_recomputed=False),
        )

    def _work(self, kind: LayerKind, tokens: TokenCounts, recompute: Recompute) -> float:
        """What the last layer of a kind needs in backward, beyond what it saved."""
        index, residual = kind.indices[-1], self.residual
        recomputes_mlp = index < recompute.mlps
        in_mixer, in_mlp = kind.mixer.work(tokens), kind.mlp.work(tokens, recompute, recomputes_mlp)
        in_mlp += (index == self.layers - 1) * self._last_layer_copy(tokens)
        if residual.streams:
            in_mlp = max(in_mlp + tokens.running * residual.layer_input, tokens.running * residual.connection_work)
            in_mixer = max(in_mixer + tokens.running * residual.layer_input, tokens.running * residual.connection_work)
        # Backward runs one micro-batch, without its cached prefixes. At the mixer, the layer's MLP has been freed.
        share = tokens.running / max(tokens.live, 1)
        mlp = kind.mlp.saved(tokens, recompute, recomputes_mlp) * share
        if index >= recompute.layers:
            return max(in_mixer - (0 if recomputes_mlp else mlp), in_mlp)
        # A replay saves the layer's activations again. Its input is counted already, unless that was offloaded.
        layer_input, without_mlp, with_mlp = self._saved(kind, tokens, recompute)
        not_saved, copies = kind.mixer.in_replay(tokens)
        replayed = ((without_mlp if recomputes_mlp else with_mlp) - layer_input) * share
        replayed -= (index < recompute.attention) * tokens.running * kind.mixer.kept
        return replayed - not_saved + max(in_mixer - mlp, copies + in_mlp)

    def _last_layer_copy(self, tokens: TokenCounts) -> int:
        """The last layer saves a copy of attention's output at the positions that predict a trained token."""
        mixer = max(self.kinds, key=lambda kind: kind.indices[-1]).mixer
        return tokens.running * mixer.queries * self.size if isinstance(mixer, Attention) else 0

    def _outside_layers(self, tokens: TokenCounts, recompute: Recompute) -> float:
        # RoPE's angles, and the batch's ids, labels and positions.
        total = tokens.live * (self.rotated * 4 + 4 * 8)
        for kind in self.kinds:
            # A per-layer input, what its norm saves in fp32, and its gradient.
            total += tokens.live * len(kind.indices) * kind.mlp.per_layer_input * (2 * self.size + 4)
            if isinstance(mixer := kind.mixer, Attention):
                # The prefix KV cache, and its fp32 gradients.
                total += tokens.cached * len(kind.indices) * mixer.own_keys * (self.size + 4)
                if kind.exports_keys:
                    # Reused keys have a gradient, and they outlast a recomputed layer, with the queries beside them.
                    values = mixer.own_keys + kind.count_before(recompute.layers) * (mixer.queries + mixer.own_keys)
                    total += tokens.live * values * self.size
        return total

    def _head(self, tokens: TokenCounts) -> float:
        if not self.paths.fused_head:
            # Logits exist four times: as computed, at the trained positions, as log-probabilities and as gradients.
            return tokens.running * self.vocabulary * (self.size + 12)
        chunk = min(chunk_rows(self.device), tokens.running)
        copies = 1 + self.dora_in_head * (1 + self.residual.dora_copies)
        logits = chunk * self.vocabulary * (self.size * copies + (0 if self.paths.kernels else 8))
        if self.token_rows:
            # The gradient of trainable token rows is summed from fp32 copies.
            logits += chunk * (self.hidden + 2 * self.token_rows) * 4
        return 3 * tokens.running * self.residual.stream + max(logits, tokens.running * self.hidden * 4)

    def _own_layers(self, tokens: TokenCounts, recompute: Recompute) -> float:
        """The activations of transformers' own layers: an estimate, or a measurement if that is larger."""
        scores = self.paths.quadratic * self.heads * tokens.longest_row * (4 + 2 * self.size)
        expected = self.outputs * _OWN_VALUES * self.size + scores + self.adapters_saved
        expected += self.residual.dora_in_mixer + self.residual.dora_in_mlp
        each, pair = self.paths.measured
        layer = tokens.live * max(expected, (each + pair * tokens.longest_row) / self.layers)
        # A CPU's heap reuses the memory of these layers' temporaries poorly.
        work = (3 if self.device.is_cpu else 0.5) * layer
        inputs = tokens.live * self.layers * self.residual.stream
        return work + (inputs + layer if recompute.layers else self.layers * layer)
