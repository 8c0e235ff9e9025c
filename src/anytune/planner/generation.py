"""Sizes generation: the rows that run at once, the tokens in the KV cache, and the tokens of prompts in a step."""

import math
from dataclasses import dataclass, replace

import torch

from anytune.hardware.device import Device, describe
from anytune.model_types import CausalLM
from anytune.models.families import largest_over_layers
from anytune.models.fused.decoding import cache_shapes
from anytune.models.linears import matmul_dtype
from anytune.models.own_layers import vocabulary_sizes
from anytune.nn.instances import running_device
from anytune.nn.linear import FastLinear

# The most rows, and the most tokens of prompts in a step. More would gain little speed, and delay the running rows.
_ON_A_CPU, _ON_A_GPU = (64, 512), (256, 2048)
# The share of the spare memory that is planned. The rest is for decoded weights, attention and the allocator.
_PLANNED = 0.7
# How many fp32 copies of a row's logits sampling may hold, and of a token's widest activation a layer may.
_COPIES = 6
# transformers copies its cache as it grows, and again when a row joins.
_COPIES_OF_OWN_CACHE = 3
# Up to this many rows, a step waits for memory and not for arithmetic.
_WORTH_PREPACKING = 8
# A row joins only while each running one has about this many slots to grow into.
_SPARE_SLOTS = 32


@dataclass(frozen=True)
class GenerationPlan:
    rows: int
    cache_tokens: int
    step_tokens: int
    # Whether int16 keeps a packed copy of the weights, so that it need not round them at each step.
    prepacks: bool = False

    def halved(self, longest_row: int) -> "GenerationPlan":
        """The plan to go on with after running out of memory. The smallest gives itself."""
        return GenerationPlan(
            max(self.rows // 2, 1), max(self.cache_tokens // 2, longest_row), max(self.step_tokens // 2, 16)
        )


@dataclass(frozen=True)
class GenerationSizes:
    """What generation with one model takes, in bytes."""

    is_cpu: bool
    # For a token in the cache, for a running row, and for a token in a step.
    cached_token: int
    row: int
    step_token: int
    # The packed copy of int16's weights; 0 if there can be none.
    prepacked: int

    @classmethod
    def of(
        cls, model: CausalLM, is_fused: bool, device: Device, dtype: torch.dtype, prepacked: int
    ) -> "GenerationSizes":
        """`model` may be a meta model."""
        per_token, per_row = _cache_bytes(model, is_fused, dtype)
        hidden = largest_over_layers(model.config.get_text_config(decoder=True), "hidden_size", 4096)
        # An MLP is seldom more than four times as wide as the stream.
        activations = _COPIES * 4 * 4 * hidden
        per_row += _COPIES * 4 * vocabulary_sizes(model)[1] + activations
        return cls(device.is_cpu, per_token, per_row, activations, prepacked * is_fused)

    @classmethod
    def of_loaded(cls, model: CausalLM, is_fused: bool) -> "GenerationSizes":
        projections = (module.projection() for module in model.modules() if is_fused and isinstance(module, FastLinear))
        prepacked = sum(2 * math.prod(x.weight.shape) for x in projections if x is not None and x.int16)
        device = describe(running_device(model.get_input_embeddings()))
        return cls.of(model, is_fused, device, matmul_dtype(model.get_decoder()), prepacked)

    def plan(self, spare_bytes: int, longest_row: int, rows: float, tokens: float = math.inf) -> GenerationPlan:
        """The plan for at most so many `rows`, which have at most so many distinct `tokens`.

        Its cache holds the longest row, even if that takes more than is spare.
        """
        plan = self._within(spare_bytes, rows)
        if plan.rows > _WORTH_PREPACKING and 0 < self.prepacked <= spare_bytes // 4:
            beside = self._within(spare_bytes - self.prepacked, rows)
            if beside.rows == plan.rows and beside.cache_tokens >= longest_row:
                plan = replace(beside, prepacks=True)
        needed = min(plan.rows * longest_row, tokens + plan.rows * _SPARE_SLOTS)
        return replace(plan, cache_tokens=int(max(min(plan.cache_tokens, needed), longest_row)))

    def bytes_of(self, plan: GenerationPlan) -> int:
        running = plan.rows * self.row + plan.step_tokens * self.step_token
        return running + plan.cache_tokens * self.cached_token + plan.prepacks * self.prepacked

    def _within(self, spare_bytes: int, rows: float) -> GenerationPlan:
        """Rows and a step's activations each get up to a quarter of the memory, and the cache gets the rest."""
        (most_rows, most_tokens), planned = _ON_A_CPU if self.is_cpu else _ON_A_GPU, int(max(spare_bytes, 0) * _PLANNED)
        count = int(max(min(rows, most_rows, planned // 4 // self.row), 1))
        step_tokens = max(min(most_tokens, planned // 4 // self.step_token), 64)
        left = planned - count * self.row - step_tokens * self.step_token
        return GenerationPlan(count, left // max(self.cached_token, 1), step_tokens)


def _cache_bytes(model: CausalLM, is_fused: bool, dtype: torch.dtype) -> tuple[int, int]:
    """The cache's bytes for each token, and for each row."""
    if is_fused:
        shapes = [shape for layer in cache_shapes(model.get_decoder(), dtype) for shape in layer]
        sizes = [(x.is_per_token, math.prod(x.shape) * x.dtype.itemsize) for x in shapes]
        return sum(size for is_per_token, size in sizes if is_per_token), sum(size for x, size in sizes if not x)
    config = model.config.get_text_config(decoder=True)
    heads = largest_over_layers(config, "num_attention_heads", 1)
    head_size = largest_over_layers(config, "head_dim", largest_over_layers(config, "hidden_size", 4096) // heads)
    width = largest_over_layers(config, "num_key_value_heads", heads) * head_size
    return _COPIES_OF_OWN_CACHE * 2 * 4 * width * getattr(config, "num_hidden_layers", 32), 0


def tokens_that_fit(model: CausalLM, is_fused: bool, spare_bytes: int) -> int:
    """The longest row that a cache in the spare memory can hold."""
    return max(GenerationSizes.of_loaded(model, is_fused)._within(spare_bytes, math.inf).cache_tokens, 0)
