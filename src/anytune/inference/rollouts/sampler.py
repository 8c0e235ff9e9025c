"""Completes a step's requests with the weights that train. Each rank samples a share, and rank 0 gets them all."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from anytune.errors import DivergedError
from anytune.hardware.precision import dtype_name
from anytune.inference.engine.rows import Request
from anytune.inference.engine.scheduler import Engine, stops_of
from anytune.inference.sampling import Sampling
from anytune.inference.scoring import Scorer
from anytune.model_types import Tokenizer


class Sampled(NamedTuple):
    """A `Completion` without its text. Its log-probabilities are those at the temperature that it was drawn with."""

    ids: list[int]
    logprobs: list[float]
    finished: bool


def sample(scorer: Scorer, tokenizer: Tokenizer, requests: Sequence[Request]) -> list[Sampled]:
    """Every rank calls this, the workers with no requests. Neighbouring requests go to one rank, to share a prompt."""
    world, workspace = scorer.world, scorer.workspace
    plain = [[x.prompt, x.max_new_tokens, list(x.stops.ids), x.stops.texts, asdict(x.sampling)] for x in requests]
    ends = [len(plain) * rank // world.size for rank in range(world.size + 1)]
    share = world.scatter([plain[ends[rank] : ends[rank + 1]] for rank in range(world.size)])
    # The plan gives sampling the memory that a step's activations take in turn.
    workspace.free()
    try:
        own = _complete(scorer, tokenizer, share) if share else []
    except DivergedError:
        own = None
    shares, dtypes = zip(*world.all_gather([own, dtype_name(workspace.network.dtype)]), strict=True)
    if len(set(dtypes)) > 1:
        # One rank's completions have overflowed fp16.
        workspace.upcast()
    if None in shares and world.is_rank_0:
        advice = "--precision fp32" if "fp16" in dtypes else "a lower --lr"
        raise DivergedError(f"Training diverged: the model's logits are not finite. Try {advice}.", False)
    return [Sampled(*fields) for share in shares for fields in share] if world.is_rank_0 else []


def _complete(scorer: Scorer, tokenizer: Tokenizer, share: Sequence[Any]) -> list[Sampled]:
    network = scorer.workspace.network
    model = network.model.eval()
    requests = [
        Request(ids, most, stops_of(model, *stops), Sampling(**how), logprob_temperature=how["temperature"] or 1.0)
        for ids, most, *stops, how in share
    ]
    longest = max(len(x.prompt) + x.max_new_tokens for x in requests)
    tokens = sum(map(len, {tuple(x.prompt) for x in requests})) + sum(x.max_new_tokens for x in requests)
    spare = scorer.workspace.memory.spare_bytes
    engine = Engine(model, network.logit_transform, tokenizer, spare, longest, len(requests), tokens)
    rows = list(map(engine.add, requests))
    while engine.waiting or engine.running:
        scorer.check()
        engine.step()
    return [Sampled(row.ids, row.logprobs, row.finished) for row in rows]
