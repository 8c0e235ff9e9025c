"""The memory that training holds whatever the batch: weights, gradients and the optimiser's state."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from anytune.hardware.device import Device
from anytune.models.adapters.lora import Lora
from anytune.models.linears import decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.models.vocabulary import is_tied, large_tables
from anytune.ops.grouped import MOST_DECODED_BYTES
from anytune.planner.parallelism import BUCKET_BYTES, Parallelism, Shards
from anytune.training.optimizers import state_bytes


@dataclass(frozen=True)
class Resident:
    # The frozen base, and what loading it needs beside.
    weight_bytes: int
    loading_bytes: int
    # Copies of weights in the compute dtype.
    decoded_bytes: int
    # What trains, in fp32; and its gradients, the optimiser's state and any copy of its start.
    trained_bytes: int
    training_bytes: int
    # What crosses between processes: beside activations, and in their place at the ends of a pass.
    gathered_bytes: int = 0
    gathering_bytes: int = 0
    # Shards in the host's memory, and the weights that each pass gathers.
    host_bytes: int = 0
    pass_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        """Saving makes no copy."""
        return self.weight_bytes + self.decoded_bytes + self.trained_bytes + self.training_bytes + self.gathered_bytes

    def spread_as(self, parallelism: Parallelism, shards: Shards, device: Device) -> "Resident":
        """For the first process, which holds the most."""
        whole, elsewhere = shards.whole, 1 - 1 / parallelism.processes
        weights = max(self.weight_bytes - whole.frozen * (1 if parallelism.in_host else elsewhere), 0)
        kept = 1 - elsewhere * whole.trained / max(self.trained_bytes, 1)
        # The tables are whole until the layers have been sharded.
        tables = shards.head.total + shards.embedding.total
        as_loaded = self.loading_bytes + 2 * tables * parallelism.is_sharded - elsewhere * whole.trained / 2
        # A CPU's heap does not give the room of one kind of tensor to another.
        gathered = max(shards.gathered_bytes, shards.gathering_bytes * device.is_cpu)
        return Resident(
            int(weights),
            int(max(as_loaded, 0)),
            self.decoded_bytes,
            int(self.trained_bytes * kept),
            int(self.training_bytes * kept),
            int(gathered + min(self.trained_bytes - whole.trained, BUCKET_BYTES)),
            int(max(shards.gathering_bytes - gathered, 0)),
            int(parallelism.in_host * whole.frozen / parallelism.processes),
            int(shards.bytes_of_a_pass),
        )


def _decoded_experts(stacks: list[torch.Size], size: int, device: Device, reference: bool) -> int:
    """All of them, a stack at a time or an expert at a time, as `ops/grouped.py` chooses."""
    if reference or not stacks:
        return size * sum(shape.numel() for shape in stacks)
    largest = max(stacks, key=torch.Size.numel)
    is_grouped = device.has_own_memory and size * largest.numel() <= MOST_DECODED_BYTES
    return size * (largest if is_grouped else largest[1:]).numel()


def _reading_bytes(model: Any, storage: Storage) -> int:
    """A tensor is read whole, and in up to two dtypes, before it is stored."""
    tables = {table.weight for table in large_tables(model).values()}
    # That allowance for a large table would outweigh the model. One in the 16 bits of compute is kept as it is read.
    converted = [x for x in tables if x.dtype != storage.compute or x.dtype == torch.float32]
    return 8 * max(x.numel() for x in model.parameters() if x not in tables) + 4 * sum(x.numel() for x in converted)


def resident_memory(
    model: Any, storage: Storage, device: Device, lora: Lora, optimizer: str, reads_stored: bool, reference: bool
) -> Resident:
    """`model` is a skeleton."""
    size, layers = storage.compute.itemsize, getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 0)
    base_vocabulary, hidden = model.get_input_embeddings().weight.shape
    added = (lora.tokens.vocabulary_on(model) - base_vocabulary) * hidden
    linears = [math.prod(features(linear)) for linear in decoder_linears(model).values()]
    in_stacks = storage.expert_bytes(model)
    stacks = {name: model.get_parameter(name).shape for name in in_stacks}
    others = sum(x.numel() for name, x in model.named_parameters() if name not in stacks) - sum(linears)
    others += added * (1 if is_tied(model) else 2)
    in_linears, other_size = storage.linear_bytes(model), 2 if storage.narrow_vocabulary else size
    loaded = in_linears + sum(in_stacks.values()) + others * other_size
    # A master takes its weight's place, unless a tied table still has that.
    masters = [tensor.numel() for tensor in lora.whole.values.values()]
    freed = sum(masters) - lora.whole.unties(model) * (base_vocabulary * hidden + added)
    weights = max(loaded - freed * (storage.narrow or storage.compute).itemsize, 0)

    loading = _reading_bytes(model, storage) if device.is_cpu else 2 * size * max(linears, default=0)
    if storage.is_quantized and not device.is_cpu:
        loading = max([loading, *((size + 1) * shape.numel() for shape in stacks.values())])
    if added:
        # The embedding and the head grow one after the other, each by way of a copy.
        loading = max(loading, (base_vocabulary * hidden + added) * size)
    reads_stored &= storage.quantize != "fp8"
    is_decoded = in_linears != sum(linears) * size and not reads_stored
    # Plain autograd keeps every decoded weight, and our ops one layer's.
    decoded = is_decoded * sum(linears) * size // (1 if reference else layers or 1)
    narrow = [shape for name, shape in stacks.items() if in_stacks[name] != shape.numel() * size]
    decoded += 0 if reads_stored else _decoded_experts(narrow, size, device, reference)

    if masters and not reference:
        # A micro-batch's gradient is whole before it is added: for the head, as a chunk's, their sum and its multiple.
        decoded += max(masters) * (3 * 4 + size * (size < 4))
    elif masters:
        decoded += sum(masters) * size * (size < 4) + max(masters) * 4

    sizes = [tensor.numel() for tensor in lora.trained_tensors().values()]
    trained = 4 * sum(sizes)
    start = sum(tensor.nbytes for tensor in lora.trained_tensors().values()) * device.is_cpu
    return Resident(
        weights, loading + loaded - weights, decoded, trained, trained + start + state_bytes(optimizer, sizes)
    )
