"""What rollouts and a teacher add to a run's memory, and the rows that a step of rollouts is planned for."""

import math
from dataclasses import dataclass

from anytune.data.examples import Example
from anytune.hardware.device import Device
from anytune.model_types import CausalLM
from anytune.models.adapters.lora import Lora
from anytune.models.families import why_not_fused
from anytune.models.linears import decoder_linears, features
from anytune.models.loading.storage import Storage
from anytune.ops.divergence import BLOCK_COPIES, block_rows
from anytune.ops.losses import chunk_rows
from anytune.planner.footprint import CodePaths, resident_memory
from anytune.planner.generation import GenerationSizes


@dataclass(frozen=True)
class RolloutSize:
    """What a step samples, over all ranks."""

    prompts: int
    generations: int
    max_new_tokens: int

    def rows_for(self, example: Example, longest: int) -> list[Example]:
        """The longest rows that an example can become. A prompt's completions share nothing but the prompt."""
        if example.task is None:
            return [example]
        room = min(self.max_new_tokens, longest - len(example))
        completions = ([sample] * room for sample in range(self.generations))
        return [example.continued(x, x) for x in completions]

    def engine_bytes(self, sizes: GenerationSizes, spare_bytes: int, longest_row: int, processes: int) -> int:
        """What the engine of one rank takes."""
        rows, new = math.ceil(self.prompts * self.generations / processes), min(self.max_new_tokens, longest_row)
        tokens = math.ceil(rows / self.generations) * (longest_row - new) + rows * new
        return sizes.bytes_of(sizes.plan(spare_bytes, longest_row, rows, tokens))


@dataclass(frozen=True)
class TeacherSize:
    """In bytes, but for `values`."""

    weights: int
    # What is kept for each label of a step, until the student has read it.
    label: int
    # For each token of one of the teacher's passes, and for the logits that exist beside the student's.
    token: int
    logits: int
    # The weights that a token is multiplied by.
    values: int

    @classmethod
    def of(cls, meta_model: CausalLM, storage: Storage, device: Device, lora: Lora, paths: CodePaths) -> "TeacherSize":
        resident, size = resident_memory(meta_model, storage, device, lora, "adamw", paths), storage.compute.itemsize
        vocabulary, hidden = features(meta_model.get_output_embeddings())
        is_fused = not (paths.reference or why_not_fused(meta_model.get_decoder()))
        sizes = GenerationSizes.of(meta_model, is_fused, device, storage.compute, 0)
        return cls(
            weights=resident.weight_bytes + resident.decoded_bytes + resident.trained_bytes,
            label=size * (vocabulary if paths.reference else hidden),
            token=sizes.step_token + sizes.cached_token * is_fused,
            logits=vocabulary * (chunk_rows(device) * size + block_rows(device) * BLOCK_COPIES * 4),
            values=matmul_values(meta_model),
        )

    def with_student(self, activations: int, live_tokens: int, step_tokens: int) -> int:
        """The peak of a step, whose student alone has these `activations`. The teacher's passes come first."""
        return step_tokens * self.label + max(activations + self.logits, live_tokens * self.token)


def matmul_values(meta_model: CausalLM) -> int:
    linears = (*decoder_linears(meta_model).values(), meta_model.get_output_embeddings())
    return sum(math.prod(features(linear)) for linear in linears)
