"""Sets up the planner for a model and its rows, before any weights load."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from anytune.data.batching import Costs, Packing, StepRows, share_out_rows, step_rows, steps_per_epoch
from anytune.data.examples import Example, lengths_of
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.kernels import why_no_kernels
from anytune.models.adapters.lora import Lora
from anytune.models.families import attention_need, is_recurrent, known_family, why_not_fused
from anytune.models.loading.storage import Storage
from anytune.models.network import Network
from anytune.models.overflow import has_large_stream
from anytune.models.rotary import depends_on_length
from anytune.models.vocabulary import large_tables
from anytune.ops.attend.choice import choose_attention
from anytune.ops.matmul import STORED_DTYPES, choose_matmul
from anytune.planner.footprint import Footprint, Paths
from anytune.planner.parallelism import Parallelism, Shards
from anytune.planner.resident import resident_memory
from anytune.planner.search import Demand, Planner

# Time is estimated from at most this many steps and rows.
_SAMPLE_STEPS, _SAMPLE_ROWS = 16, 256


def reads_stored_weights(device: Device, storage: Storage) -> bool:
    """Whether matmuls take the weights with no copy in the compute dtype."""
    return choose_matmul(device, storage.compute).backend == "C" and storage.narrow in (None, *STORED_DTYPES)


@dataclass(frozen=True)
class Sizing:
    meta_model: Any
    storage: Storage
    device: Device
    free_memory: FreeMemory
    lora: Lora
    rows: Sequence[Example]
    batch_size: int
    # Of the held-out rows too.
    longest_row: int
    dropout: float = 0.0
    # The seed of the rows' order; None if they keep theirs.
    seed: int | None = None
    share_prefix: bool = True
    recompute: str = "auto"
    reference: bool = False
    # None where a stored adapter decides it.
    rank: int | None = None
    optimizer: str = "adamw"
    parallelism: Parallelism = field(default_factory=Parallelism)

    @property
    def is_fused(self) -> bool:
        """Going by the config. A trial of the loaded model has the last word."""
        return not (self.reference or why_not_fused(self.meta_model.get_decoder()))

    def why_nothing_is_shared(self, flat: bool) -> str:
        if not self.share_prefix:
            return "share_prefix is off"
        if not flat:
            return "only the fused layers share prefixes"
        if is_recurrent(decoder := self.meta_model.get_decoder()):
            return "its recurrent layers start each row from an empty state"
        if known_family(decoder).picks_keys:
            return "its sparse attention takes whole rows"
        return "its RoPE depends on a row's length" if self._depends_on_length(self.longest_row) else ""

    def _depends_on_length(self, longest_row: int | None = None) -> bool:
        return depends_on_length(self.meta_model.config.get_text_config(decoder=True), longest_row)

    def planner(self, network: Network | None = None) -> Planner:
        """For the paths that the loaded `network` takes, or without one, for those that the config suggests."""
        expected = "flat" if self.is_fused else "single" if self.reference or self._depends_on_length() else "padded"
        kind = expected if network is None else network.packing
        flat = kind == "flat"
        whole_rows = not flat or self._depends_on_length(self.longest_row)
        packing = Packing(kind, not self.why_nothing_is_shared(flat), whole_rows, not self.parallelism.is_sharded)
        fused_head = not self.reference if network is None else network.logit_transform is not None
        paths = self._paths(flat, fused_head)
        if network is not None and not flat and self.lora.trained_tensors():
            paths = replace(paths, measured=_measure(network, min(self.longest_row // 3, 24)))
        model = self.meta_model, self.storage, self.device
        resident = resident_memory(*model, self.lora, self.optimizer, paths.reads_stored_weights, self.reference)
        if self.parallelism.processes > 1:
            resident = resident.spread_as(self.parallelism, self.shards(flat), self.device)
        if self.storage.tables_in_host:
            moved = sum(self._tables().values())
            resident = replace(
                resident, weight_bytes=resident.weight_bytes - moved, host_bytes=moved * self.parallelism.processes
            )
        footprint = Footprint(*model, paths, self.lora, self.dropout, resident)
        return Planner(self.device, footprint, self._demand(packing, footprint.costs), self.free_memory, self.recompute)

    def _tables(self) -> dict[str, int]:
        """The bytes of each large table."""
        size = 2 if self.storage.narrow_vocabulary else self.storage.compute.itemsize
        return {name: table.weight.numel() * size for name, table in large_tables(self.meta_model).items()}

    def with_tables_placed(self) -> "Sizing":
        """Reading their rows from the host costs less than recomputing."""
        tables = self._tables()
        trains = any(name.startswith(table) for table in tables for name in self.lora.trained_tensors())
        if not (tables and self.device.has_own_memory) or trains or self.parallelism.is_sharded:
            return self
        plan = self.planner().plan()
        is_short = not plan.fits or (self.recompute == "auto" and bool(plan.recompute.mlps or plan.recompute.layers))
        moved = replace(self, storage=replace(self.storage, tables_in_host=True))
        return moved if is_short and (not plan.fits or moved.planner().plan().fits) else self

    def sharded(self) -> list["Sizing"]:
        """The same run with a sharded model, from the fastest way to the smallest."""
        on_devices = replace(self, parallelism=Parallelism(self.parallelism.processes, is_sharded=True))
        # Weights that train stay beside their optimiser.
        if not self.device.has_own_memory or on_devices.shards(self.is_fused).whole.trained:
            return [on_devices]
        return [on_devices, replace(self, parallelism=replace(on_devices.parallelism, in_host=True))]

    def shards(self, flat: bool) -> Shards:
        if not self.parallelism.is_sharded:
            return Shards()
        return Shards.of(self.meta_model, self.storage, self.lora, self.optimizer, self.parallelism.processes, flat)

    def _paths(self, flat: bool, fused_head: bool) -> Paths:
        decoder, device, dtype = self.meta_model.get_decoder(), self.device, self.storage.compute
        attention = choose_attention(device, attention_need(decoder, dtype)).backend if flat else ""
        is_eager = decoder.config._attn_implementation == "eager" or getattr(
            decoder.config, "attn_logit_softcapping", 0
        )
        quadratic = bool(is_eager) or not device.fused_sdpa
        kernels = not (self.reference or why_no_kernels(device, dtype))
        reads_stored = kernels and reads_stored_weights(device, self.storage)
        wide = dtype == torch.float16 and has_large_stream(self.meta_model) and not self.reference
        return Paths(flat, fused_head, attention, quadratic, kernels, reads_stored, self.reference, wide_stream=wide)

    def _demand(self, packing: Packing, costs: Costs) -> Demand:
        count, size = len(self.rows), min(self.batch_size, len(self.rows))
        per_epoch = steps_per_epoch(count, size, None)
        wanted = min(_SAMPLE_STEPS, max(_SAMPLE_ROWS // size, 1), per_epoch)
        # Spread over an epoch, since a file's order may be anything but random.
        steps = itertools.islice(step_rows(count, size, per_epoch, self.seed), 0, per_epoch, per_epoch // wanted)
        processes = self.parallelism.processes
        rows = [[self.rows[index] for index in step[: _SAMPLE_ROWS * processes]] for step in steps]
        # A step takes as long as its largest share.
        samples = [
            StepRows(share_out_rows(x, processes, packing, costs)[-1] if processes > 1 else x, packing) for x in rows
        ]
        lengths = np.sort(lengths_of(self.rows))[::-1][:size].tolist()
        return Demand(packing, self.longest_row, sum(lengths) if packing.kind == "flat" else size * lengths[0], samples)


def _measure(network: Network, tokens: int) -> tuple[float, float]:
    """The linear and the quadratic term of what a row keeps, from three short ones."""
    if not tokens:
        return 0, 0
    short, middle, long = (network.kept_bytes(tokens * times) for times in (1, 2, 3))
    pair = max(long - 2 * middle + short, 0) / (2 * tokens**2)
    return (long - short) / (2 * tokens) - 4 * pair * tokens, pair
