"""Engines on tiny models, and transformers' own answers to compare with."""

import random
from dataclasses import replace

import pytest
import torch

from anytune.inference.engine.rows import Request
from anytune.inference.trained_model import TrainedModel
from tests import tiny


class Opened:
    def __init__(self, folder, **keys):
        self.trained = TrainedModel(str(folder), {"device": "cpu", "precision": "fp32", **keys})
        self.model = self.trained.network().model

    def engine(self, longest_row=100, **plan):
        engine = self.trained.engine(longest_row, spare_bytes=1 << 28)
        engine.plan = replace(engine.plan, **plan)
        return engine

    def complete(self, asked, **plan):
        ended = dict(self.engine(**plan).completions(asked))
        return [ended[index] for index in range(len(asked))]

    def tokens_embedded(self):
        """A list that gains the number of tokens in each pass."""
        counts = []
        self.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: counts.append(x[0].numel()))
        return counts


def requests(shared=20, rows=4):
    """One is a copy, one ends inside the start that the others share, and one is a single token."""
    draw = random.Random(0)
    start = draw.choices(range(3, tiny.VOCABULARY), k=shared)
    ids = [start + draw.choices(range(3, tiny.VOCABULARY), k=draw.choice([1, 4, 30])) for _ in range(rows)]
    return [Request(x, draw.choice([1, 5, 9])) for x in [*ids, ids[0], start[:-2] or [7], [9]]]


@torch.no_grad()
def greedy_ids(reference, request, **options):
    ids = torch.tensor([request.prompt])
    options |= {"max_new_tokens": request.max_new_tokens, "do_sample": False, "eos_token_id": tiny.VOCABULARY + 1}
    return reference.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=1, **options)[
        0, ids.shape[1] :
    ].tolist()


@torch.no_grad()
def logprobs_of(reference, completion):
    """From one pass over the whole row, with no cache."""
    ids = torch.tensor([completion.prompt_ids + completion.ids[:-1]])
    logprobs = reference(input_ids=ids, use_cache=False).logits[0, len(completion.prompt_ids) - 1 :].log_softmax(1)
    return logprobs.gather(1, torch.tensor(completion.ids)[:, None])[:, 0].tolist()


def assert_same(found, expected):
    assert [x.ids for x in found] == [x.ids for x in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
