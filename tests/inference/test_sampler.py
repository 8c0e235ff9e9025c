"""Tokens are drawn as often as the softmax says."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from anytune.inference.engine.rows import Request, Row
from anytune.inference.engine.sampler import pick
from anytune.inference.sampling import Sampling

DRAWS = 4000


def rows_with(samplings, **keys):
    return [Row(Request([1], 1, sampling=sampling, **keys), lambda _: "") for sampling in samplings]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"),
    [(1.0, None, None), (0.5, 1.0, 9999), (1.0, 0.65, None), (1.0, None, 3), (2.0, 0.5, 40), (30.0, 0.95, None)],
)
def test_frequencies_fit_transformers_distribution(temperature, top_p, top_k):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    scores = TopKLogitsWarper(top_k or 700)(None, TemperatureLogitsWarper(temperature)(None, logits))
    expected = DRAWS * TopPLogitsWarper(top_p or 1.0)(None, scores).softmax(1)[0]
    rows = rows_with(Sampling(temperature, top_p, top_k, seed) for seed in range(DRAWS))
    picks = pick(logits.expand(DRAWS, -1), rows)
    assert picks.logprobs == pytest.approx(logits.log_softmax(1)[0, picks.tokens].tolist())
    counts = torch.tensor(picks.tokens).bincount(minlength=700)
    assert not counts[expected == 0].any()
    # Pearson's test, with the rare tokens in one class. Its variance is twice its degrees of freedom.
    is_common = expected >= 5
    found, wanted = (torch.cat([x[is_common], x[~is_common].sum()[None]]) for x in (counts, expected))
    freedom = int((wanted > 0).sum()) - 1
    assert ((found - wanted) ** 2 / wanted).nansum() < freedom + 4 * (2 * freedom) ** 0.5


def test_each_row_of_a_batch_has_its_own_settings_however_extreme():
    logits = torch.randn(6, 1000, generator=torch.Generator().manual_seed(0))
    settings = [
        Sampling(),
        Sampling(1e-300),
        Sampling(1e300, top_k=1),
        Sampling(5.0, top_p=1e-9),
        Sampling(1.0, 0.1, 2),
    ]
    picks = pick(logits, rows_with([*settings, Sampling(9.0, seed=4)], top_logprobs=2))
    assert picks.tokens[:5] == logits[:5].argmax(1).tolist()
    assert picks.tokens[5:] == pick(logits[5:], rows_with([Sampling(9.0, seed=4)])).tokens != [logits[5].argmax()]
    assert [[token for token, _ in top] for top in picks.top] == logits.topk(2).indices.tolist()
