"""The machine's limit: the time that a step's necessary matmuls take at the best matmul rate measured."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from anytune.data.examples import IGNORED, Example
from anytune.hardware.device import wait_for
from anytune.models.linears import decoder_linears, features
from anytune.ops.matmul import multiply, reads_as_stored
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


def necessary_flops(job: Job, examples: Sequence[Example], shared: bool = False) -> float:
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
    return (4 * frozen + 6 * trained) * len(positions) + 4 * head * targets + attention


def _torch_matmul(x: Tensor, weight: Tensor) -> Callable[[], object]:
    y = x.new_empty(len(x), len(weight))
    return lambda: torch.mm(x, weight.T, out=y)


def _our_matmul(x: Tensor, weight: Tensor) -> Callable[[], object] | None:
    y = x.new_empty(len(x), len(weight))
    return (lambda: multiply(y, x, weight.T)) if reads_as_stored(weight, x.dtype) else None


# Each takes x [tokens, in] and a weight [out, in], prepares what it likes (such as a packed weight), and returns the
# call to time, or None where it cannot run.
MATMULS: list[Callable[[Tensor, Tensor], Callable[[], object] | None]] = [_torch_matmul, _our_matmul]


def matmul_rate(job: Job, tokens: int, seconds: float = 0.3) -> float:
    """Sustained FLOP/s in the compute dtype, of whichever matmul and whichever of the model's shapes is fastest."""
    device, dtype, rates = job.device.torch_device, job.precision.compute, []
    tokens = min(tokens, _MOST_CPU_TOKENS) if job.device.is_cpu else tokens
    for out, inner in {features(linear) for linear in decoder_linears(job.meta_model).values()}:
        x, weight = (torch.randn(rows, inner, dtype=dtype, device=device) for rows in (tokens, out))
        for call in filter(None, (prepare(x, weight) for prepare in MATMULS)):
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
