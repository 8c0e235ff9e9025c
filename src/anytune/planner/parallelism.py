"""How a model is replicated or sharded over several processes, and the bytes that each then holds and sends."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.linears import decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.models.parts import layer_weights
from anytune.models.vocabulary import embedding_and_head, is_tied
from anytune.ops.adamw8bit import BLOCK

# Gradients are summed over the processes in pieces of this size.
BUCKET_BYTES = 32 << 20


@dataclass(frozen=True)
class Parallelism:
    processes: int = 1
    is_sharded: bool = False
    # Whether the shards wait in host memory between passes.
    in_host: bool = False


def why_not_sharded(meta_model: CausalLM, storage: Storage) -> str:
    if storage.is_quantized and torch.__version__ < "2.12":
        return f"torch {torch.__version__} cannot shard quantised weights. Install 2.12 or later"
    if getattr(meta_model.config.get_text_config(decoder=True), "layerdrop", 0):
        return "the model skips layers by chance, and every process must gather the same. Set its layerdrop to 0"
    return "" if layer_weights(meta_model) else "the model has no list of layers"


def rows_by_process(rows: int, processes: int) -> list[int]:
    """How many rows of a sharded weight each rank holds, as FSDP cuts it."""
    most = -(-rows // processes)
    return [max(min(rows - rank * most, most), 0) for rank in range(processes)]


def can_shard(name: str, shape: Collection[int], lora: Lora, optimizer: str, processes: int) -> bool:
    """Resized tables cannot, since an adapter's file holds them whole. Nor can 8-bit moments' blocks span two ranks."""
    if name in lora.full.values and optimizer == "adamw8bit":
        rows, *rest = shape
        return not any(own * math.prod(rest) % BLOCK for own in rows_by_process(rows, processes))
    return name not in lora.tokens.resized


@dataclass(frozen=True)
class ShardUnit:
    """The bytes of weights that FSDP gathers together."""

    frozen: float = 0
    trained: float = 0

    @property
    def size(self) -> float:
        return self.frozen + self.trained


@dataclass(frozen=True)
class Shards:
    """The weights that are sharded: none, by default."""

    layers: list[ShardUnit] = field(default_factory=list)
    # The head stays gathered through a pass, and with it the embedding, unless that is a unit of its own.
    head: ShardUnit = ShardUnit()
    embedding: ShardUnit = ShardUnit()

    @classmethod
    def of(
        cls, meta_model: CausalLM, storage: Storage, lora: Lora, optimizer: str, processes: int, flat: bool
    ) -> "Shards":
        linears = {f"{name}.weight": math.prod(features(x)) for name, x in decoder_linears(meta_model).items()}
        per_linear_value = storage.linear_bytes(meta_model) / max(sum(linears.values()), 1)
        stacks = storage.expert_bytes(meta_model)
        ends = [f"{name}.weight" for name in embedding_and_head(meta_model)]

        def unit(names: Collection[str]) -> ShardUnit:
            frozen = trained = 0.0
            for name in names:
                shape = meta_model.get_parameter(name).shape
                if not can_shard(name, shape, lora, optimizer, processes):
                    continue
                if name in lora.full.values:
                    trained += 4 * shape.numel()
                elif name in stacks:
                    frozen += stacks[name]
                else:
                    size = 2 if storage.narrow_vocabulary and name in ends else storage.compute.itemsize
                    frozen += shape.numel() * (per_linear_value if name in linears else size)
            return ShardUnit(frozen, trained)

        layers = [unit(names) for names in layer_weights(meta_model).values()]
        if is_tied(meta_model) and not lora.full.unties(meta_model):
            return cls(layers, unit(ends[:1]))
        return cls(layers, unit(ends[1:]), unit(ends[:1])) if flat else cls(layers, unit(ends))

    @property
    def total(self) -> ShardUnit:
        units = *self.layers, self.head, self.embedding
        return ShardUnit(sum(x.frozen for x in units), sum(x.trained for x in units))

    @property
    def _layer(self) -> ShardUnit:
        return max(self.layers, key=lambda unit: unit.size, default=ShardUnit())

    @property
    def gathered_bytes(self) -> float:
        """Held beside the activations: the head, a layer, buffers for two more, and gradients with their copies."""
        return self.head.size + self.head.trained + 3 * self._layer.size + 2 * self._layer.trained

    @property
    def gathering_bytes(self) -> float:
        """Held at the ends of a pass, with no activations. FSDP frees a buffer only once the next has been read."""
        at_start = 2 * self.head.size + 2 * max(self.embedding.size, self._layer.size)
        return max(at_start, self.head.size + 2 * self.head.trained + 3 * self.embedding.trained)

    @property
    def bytes_of_a_pass(self) -> float:
        """Layers are gathered for forward and again for backward, and gradients are scattered."""
        again = sum(layer.size for layer in self.layers) + self.embedding.trained
        return self.total.size + again + self.total.trained


def bytes_sent(shards: Shards, lora: Lora, processes: int, passes: float) -> int:
    """The bytes that each process sends in a step, with ring collectives."""
    replicated = 4 * sum(x.numel() for x in lora.trained_tensors().values()) - shards.total.trained
    return int((2 * replicated + passes * shards.bytes_of_a_pass) * (processes - 1) / processes)
