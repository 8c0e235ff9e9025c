"""The machine's limit: the time that a step's necessary matmuls take at the best matmul rate measured."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from anytune.data.examples import IGNORED, Example
from anytune.hardware.device import wait_for
from anytune.hardware.precision import DTYPES
from anytune.models.linears import decoder_linears, features
from anytune.ops.matmul import multiply
from anytune.training.job import Job

# A CPU's matmuls are no faster with more, and take longer to measure.
_MOST_CPU_TOKENS = 2048


def _each_row_alone(examples: Sequence[Example]) -> tuple[list[int], int]:
    """The position in its row of each token that is computed, and how many of them the head reads."""
    positions = [position for example in examples for position in range(len(example))]
    return positions, sum(example.label_count for example in examples)


def _distinct_prefixes(examples: Sequence[Example]) -> tuple[list[int], int]:
    """The same for the rows' trie. A row ends at the token that predicts its last target."""
    nodes: dict[tuple[int, int], int] = {}
    positions: list[int] = []
    predicting: set[int] = set()
    for example in examples:
        end = max((index for index, label in enumerate(example.labels) if label != IGNORED), default=0)
        node = -1
        for position, token in enumerate(example.input_ids[:end]):
            node = nodes.setdefault((node, token), len(nodes))
            if node == len(positions):
                positions.append(position)
            # One row of logits serves every row that goes on from here, whatever its next token.
            if example.labels[position + 1] != IGNORED:
                predicting.add(node)
    return positions, len(predicting)


def _routed_values(job: Job) -> int:
    """Of the routers, and of the experts that one token goes to."""
    weights = [(name, x) for name, x in job.meta_model.get_decoder().named_parameters() if x.ndim > 1]
    experts = sum(x[0].numel() for name, x in weights if x.ndim == 3 and ".experts." in name)
    routers = sum(x.numel() for name, x in weights if name.endswith((".gate.weight", ".router.weight")))
    return routers + experts * job.source.text_config.num_experts_per_tok if experts else 0


class Flops(NamedTuple):
    # Of matmuls with frozen weights, and of the adapters and attention, which int16 leaves in fp32.
    frozen: float
    other: float

    def seconds(self, precision: str, rates: Mapping[str, float]) -> float:
        return self.frozen / rates[precision] + self.other / rates["fp32" if precision == "int16" else precision]


def necessary_flops(job: Job, examples: Sequence[Example], shared: bool = False) -> Flops:
    """A frozen weight costs 4 FLOP a token (forward, and the input's gradient), and a trained one costs 6."""
    positions, targets = (_distinct_prefixes if shared else _each_row_alone)(examples)
    frozen = sum(out * inner for out, inner in map(features, decoder_linears(job.meta_model).values()))
    frozen += _routed_values(job)
    trained = sum(weights.a.numel() + weights.b.numel() for weights in job.start.modules.values())
    head = job.meta_model.get_output_embeddings().weight.numel()
    # Each pair of a query and a key that it sees takes two products forward and four backward.
    config = job.source.text_config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None) or max(map(len, examples))
    pairs = sum(min(position + 1, window) for position in positions)
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    attention = 12 * pairs * head_dim * config.num_attention_heads * (config.num_hidden_layers - recurrent)
    if recurrent:
        # The delta rule takes three products with each head's state forward, and six backward.
        state = config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
        attention += 18 * state * recurrent * len(positions)
    if job.recipe.objective == "dpo":
        # The reference adds a forward pass with no adapter.
        return Flops(6 * (frozen * len(positions) + head * targets), 6 * trained * len(positions) + attention * 4 / 3)
    return Flops(4 * (frozen * len(positions) + head * targets), 6 * trained * len(positions) + attention)


def matmul_rate(job: Job, precision: str, tokens: int, seconds: float = 0.15) -> float:
    """Sustained FLOP/s, of whichever matmul and whichever of the model's shapes is fastest. Only ours has int16."""
    device, dtype, rates = job.device.torch_device, DTYPES.get(precision, torch.float32), []
    tokens = min(tokens, _MOST_CPU_TOKENS) if job.device.is_cpu else tokens
    for out, inner in {features(linear) for linear in decoder_linears(job.meta_model).values()}:
        sizes = (tokens, inner), (out, inner), (tokens, out)
        x, weight, y = (torch.randn(size, dtype=dtype, device=device) for size in sizes)
        ours = partial(multiply, y, x, weight.T, int16=precision == "int16")
        for call in [ours] if precision == "int16" else [ours, partial(torch.mm, x, weight.T, out=y)]:
            rates.append(2 * tokens * out * inner * _calls_per_second(call, device, seconds))
    return max(rates)


def _calls_per_second(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    call()
    wait_for(device)
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        for _ in range(8):
            call()
        wait_for(device)
        calls += 8
    return calls / elapsed
