"""Describes a run by its shapes alone, before any weights load. It needs torch and transformers, and no recipe."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from anytune.data.batching import (
    Costs,
    Packing,
    StepUnits,
    share_out,
    step_rows,
    steps_per_epoch,
)
from anytune.data.examples import Example, Units, lengths_of
from anytune.hardware.device import Device
from anytune.hardware.memory import FreeMemory
from anytune.images.spans import ImageLoad
from anytune.internals import attention_implementation
from anytune.kernels import why_no_kernels
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.families import why_not_fused
from anytune.models.loading.storage import Storage
from anytune.models.network import Network, why_no_sharing
from anytune.models.overflow import has_large_stream
from anytune.models.rotary import depends_on_length
from anytune.models.vocabulary import large_tables
from anytune.ops.matmul import STORED_DTYPES, choose_matmul
from anytune.planner.footprint import CodePaths, Footprint, resident_memory
from anytune.planner.parallelism import Parallelism, Shards, why_not_sharded
from anytune.planner.rollouts import RolloutSize, TeacherSize

# Time is estimated from at most this many steps and rows.
_SAMPLE_STEPS, SAMPLE_ROWS = 16, 256


@dataclass(frozen=True)
class Sizing:
    """Everything that a run's memory depends on, known before any weights load."""

    meta_model: CausalLM
    storage: Storage
    device: Device
    free_memory: FreeMemory
    lora: Lora
    rows: Sequence[Example]
    batch_size: int
    # Tokens in the longest training or evaluation row.
    longest_row: int
    dropout: float = 0.0
    # The seed that shuffles the rows; None if they keep their order.
    seed: int | None = None
    share_prefix: bool = True
    recompute: str = "auto"
    # Whether the recipe's `kernels` is "reference", which turns every fast path off.
    reference: bool = False
    tf32: bool = False
    # The rank of a new adapter; None for a stored adapter or full fine-tuning.
    rank: int | None = None
    optimizer: str = "adamw"
    parallelism: Parallelism = field(default_factory=Parallelism)
    # So many neighbouring rows make a unit, which is what `batch_size` counts.
    unit_size: int = 1
    # The passes without gradients that the objective makes over an average row of a step.
    scoring_passes: float = 0.0
    # With rollouts, `rows` are those of one step at their longest.
    rollouts: RolloutSize | None = None
    teacher: TeacherSize | None = None
    # Whether an evaluation generates answers for its metrics.
    generates: bool = False
    images: ImageLoad | None = None
    caches_features: bool = True

    @property
    def why_not_sharded(self) -> str:
        if self.rollouts or self.generates:
            return "sampling would gather the whole model for each token. --quantize nf4 makes it smaller"
        return why_not_sharded(self.meta_model, self.storage)

    @property
    def units(self) -> Units:
        return Units(self.rows, self.unit_size)

    @property
    def is_fused(self) -> bool:
        """Whether the config allows fused layers. A self-test on the loaded model may still turn them off."""
        return not (self.reference or why_not_fused(self.meta_model.get_decoder()))

    def why_nothing_is_shared(self, flat: bool) -> str:
        """Why rows cannot share their prefixes; "" if they can."""
        if not self.share_prefix:
            return "share_prefix is off"
        if not flat:
            return "only the fused layers share prefixes"
        return why_no_sharing(self.meta_model.get_decoder(), self.longest_row)

    def needs(self, network: Network | None, measures: bool) -> tuple[Footprint, "Workload"]:
        """The memory and the work of the code that the loaded `network` runs, or else that the config suggests.

        With `measures`, a network that runs the model's own layers is run, to see how much they save for backward.
        """
        is_single = self.reference or self.depends_on_length() or self.images is not None
        expected = "flat" if self.is_fused else "single" if is_single else "padded"
        kind = expected if network is None else network.packing
        flat = kind == "flat"
        whole_rows = not flat or self.depends_on_length(self.longest_row)
        packing = Packing(kind, not self.why_nothing_is_shared(flat), whole_rows, not self.parallelism.is_sharded)
        paths = self._code_paths(flat, not self.reference if network is None else network.logit_transform is not None)
        if network is not None and measures and not flat and self.lora.trained_tensors():
            paths = replace(paths, measured=_measure_saved_bytes(network, min(self.longest_row // 3, 24)))
        resident = resident_memory(self.meta_model, self.storage, self.device, self.lora, self.optimizer, paths)
        if self.parallelism.processes > 1:
            resident = resident.on_rank_0(self.parallelism, self.shards(flat), self.device)
        if self.storage.tables_in_host:
            moved = sum(self.table_bytes().values())
            resident = replace(
                resident, weight_bytes=resident.weight_bytes - moved, host_bytes=moved * self.parallelism.processes
            )
        footprint = Footprint(self.meta_model, self.storage, self.device, paths, self.lora, self.dropout, resident)
        return footprint, self._workload(packing, footprint.costs)

    def sharded(self) -> list["Sizing"]:
        """The same run with a sharded model, from the fastest way to the smallest."""
        on_devices = replace(self, parallelism=Parallelism(self.parallelism.processes, is_sharded=True))
        # Weights that train stay beside their optimiser.
        if not self.device.has_own_memory or on_devices.shards(self.is_fused).total.trained:
            return [on_devices]
        return [on_devices, replace(self, parallelism=replace(on_devices.parallelism, in_host=True))]

    def shards(self, flat: bool) -> Shards:
        if not self.parallelism.is_sharded:
            return Shards()
        return Shards.of(self.meta_model, self.storage, self.lora, self.optimizer, self.parallelism.processes, flat)

    def depends_on_length(self, longest_row: int | None = None) -> bool:
        return depends_on_length(self.meta_model.config.get_text_config(decoder=True), longest_row)

    def table_bytes(self) -> dict[str, int]:
        size = 2 if self.storage.narrow_vocabulary else self.storage.compute.itemsize
        return {name: table.weight.numel() * size for name, table in large_tables(self.meta_model).items()}

    def _code_paths(self, flat: bool, fused_head: bool) -> CodePaths:
        config, device, dtype = self.meta_model.get_decoder().config, self.device, self.storage.compute
        is_eager = attention_implementation(config) == "eager" or bool(getattr(config, "attn_logit_softcapping", 0))
        kernels = not (self.reference or why_no_kernels(device, dtype))
        return CodePaths(
            fused_layers=flat,
            fused_head=fused_head,
            quadratic=is_eager or not device.fused_sdpa,
            kernels=kernels,
            reads_stored_weights=kernels and reads_stored_weights(device, self.storage),
            reference=self.reference,
            fp32_stream=dtype == torch.float16 and has_large_stream(self.meta_model) and not self.reference,
        )

    def _workload(self, packing: Packing, costs: Costs) -> "Workload":
        count, size = len(self.units), min(self.batch_size, len(self.units))
        per_epoch = steps_per_epoch(count, size, None)
        wanted = min(_SAMPLE_STEPS, max(SAMPLE_ROWS // size, 1), per_epoch)
        # The samples span an epoch, since a file's order may be anything but random.
        steps = itertools.islice(step_rows(count, size, per_epoch, self.seed), 0, per_epoch, per_epoch // wanted)
        processes = self.parallelism.processes
        samples = []
        for step in steps:
            units = [self.units[index] for index in step[: SAMPLE_ROWS * processes]]
            if processes > 1:
                # A step takes as long as the rank with the most work.
                units = share_out(units, processes, packing, costs)[-1]
            samples.append(StepUnits(units, packing))
        lengths = np.sort(lengths_of(self.rows))[::-1][: size * self.unit_size].tolist()
        largest_step = sum(lengths) if packing.kind == "flat" else len(lengths) * lengths[0]
        return Workload(packing, self.longest_row, largest_step, samples)


def reads_stored_weights(device: Device, storage: Storage) -> bool:
    """Whether matmuls take the weights as they are stored, with no copy in the compute dtype."""
    return choose_matmul(device, storage.compute).backend == "C" and storage.narrow in (None, *STORED_DTYPES)


def _measure_saved_bytes(network: Network, tokens: int) -> tuple[float, float]:
    """Bytes saved for backward per token and per pair of tokens, fitted to rows of 1, 2 and 3 times `tokens`."""
    if not tokens:
        return 0, 0
    short, middle, long = (network.kept_bytes(tokens * times) for times in (1, 2, 3))
    pair = max(long - 2 * middle + short, 0) / (2 * tokens**2)
    return (long - short) / (2 * tokens) - 4 * pair * tokens, pair


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's rows and steps."""

    packing: Packing
    longest_row: int
    # The tokens of the largest step that there could be.
    largest_step: int
    # Some of the steps, to estimate time from.
    samples: Sequence[StepUnits]
