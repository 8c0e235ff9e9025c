"""Completes a step's requests with the weights that train. Each rank samples a share, and rank 0 gets them all."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from anytune.distributed.data_parallel import images_from_json, images_to_json
from anytune.distributed.world import World
from anytune.errors import DivergedError
from anytune.hardware.precision import dtype_name
from anytune.images.spans import ImageSpan, prefix_keys
from anytune.inference.engine.rows import Request, Stops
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
    ends = [len(requests) * rank // world.size for rank in range(world.size + 1)]
    share = _own_share(world, [requests[start:end] for start, end in itertools.pairwise(ends)])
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


def _own_share(world: World, shares: Sequence[Sequence[Request]]) -> Sequence[Request]:
    def as_json(x: Request) -> list[Any]:
        spans = [span.to_json() for span in x.images]
        return [x.prompt, x.max_new_tokens, [list(x.stops.ids), x.stops.texts], asdict(x.sampling), spans]

    if world.is_rank_0:
        world.scatter([None, *([list(map(as_json, share)), images_to_json(share)] for share in shares[1:])])
        return shares[0]
    plain, sent = world.scatter(())
    images = images_from_json(sent)
    return [
        Request(ids, most, Stops(*stops), Sampling(**how), images=tuple(ImageSpan.from_json(x, images) for x in spans))
        for ids, most, stops, how, spans in plain
    ]


def _complete(scorer: Scorer, tokenizer: Tokenizer, share: Sequence[Request]) -> list[Sampled]:
    network = scorer.workspace.network
    model = network.model.eval()
    requests = [
        replace(x, stops=stops_of(model, x.stops.ids, x.stops.texts), logprob_temperature=x.sampling.temperature or 1.0)
        for x in share
    ]
    longest = max(len(x.prompt) + x.max_new_tokens for x in requests)
    prompts = {tuple(prefix_keys(x.prompt, x.images)) for x in requests}
    tokens = sum(map(len, prompts)) + sum(x.max_new_tokens for x in requests)
    spare = scorer.workspace.memory.spare_bytes
    engine = Engine(model, network.logit_transform, tokenizer, spare, longest, len(requests), tokens)
    rows = list(map(engine.add, requests))
    while engine.waiting or engine.running:
        scorer.check()
        engine.step()
    return [Sampled(row.ids, row.logprobs, row.finished) for row in rows]
