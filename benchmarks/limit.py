"""The machine's limit: the time that a step's necessary matmuls take at the best matmul rate measured."""

import time
from collections.abc import Sequence

import torch

from anytune.data.encoder import Example
from anytune.hardware.device import wait_for
from anytune.models.linears import decoder_linears, features
from anytune.training.job import Job


def necessary_flops(job: Job, examples: Sequence[Example]) -> float:
    """A frozen weight costs 4 FLOP a token (forward, and the input's gradient), and a trained one costs 6."""
    tokens, targets = sum(map(len, examples)), sum(example.target_count for example in examples)
    frozen = sum(out * inner for out, inner in map(features, decoder_linears(job.skeleton).values()))
    trained = sum(weights.a.numel() + weights.b.numel() for weights in job.start.modules.values())
    head = job.skeleton.get_output_embeddings().weight.numel()
    # Each pair of a query and a key that it sees takes two products forward and four backward.
    config = job.source.text_config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = getattr(config, "sliding_window", None) or max(map(len, examples))
    pairs = sum(min(position + 1, window) for example in examples for position in range(len(example)))
    attention = 12 * pairs * head_dim * config.num_attention_heads * config.num_hidden_layers
    return 4 * frozen * tokens + 6 * trained * tokens + 4 * head * targets + attention


def matmul_rate(job: Job, tokens: int, seconds: float = 0.3) -> float:
    """FLOP/s of torch's matmul in the compute dtype, sustained, on whichever of the model's shapes is fastest."""
    device, rates = job.device.torch_device, []
    shapes = {features(linear) for linear in decoder_linears(job.skeleton).values()}
    for out, inner in shapes:
        x, weight, y = (
            torch.randn(shape, dtype=job.precision.compute, device=device)
            for shape in ((tokens, inner), (out, inner), (tokens, out))
        )
        torch.mm(x, weight.T, out=y)
        wait_for(device)
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            for _ in range(8):
                torch.mm(x, weight.T, out=y)
            wait_for(device)
            calls += 8
        rates.append(2 * tokens * out * inner * calls / elapsed)
    return max(rates)
