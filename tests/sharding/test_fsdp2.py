"""Under `fully_shard`, against one process of plain transformers and PEFT."""

import warnings

import pytest
from torch.distributed.tensor import DTensor

from tests.sharding.common import (
    assert_learned_the_same,
    assert_ran_fused,
    fast,
    fused_ops,
    plain,
    shard,
    train,
    trained_alone,
    weights,
)
from tests.sharding.ranks import on_two_ranks, told

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("head", ["alone", "with the norm", "in the root"])
@pytest.mark.parametrize("kind", ["untied", "tied"])
@pytest.mark.parametrize("route", ["full", "add_lora"])
@on_two_ranks
def test_the_fused_loss_with_a_sharded_head(files, route, kind, head):
    model = shard(fast(route, files[kind]), head)
    assert isinstance(model.lm_head.weight, DTensor) and len(model.lm_head.weight.to_local()) in (165, 166)
    with fused_ops() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", "FSDP2")
        losses = train(model)
    assert_ran_fused(calls)
    assert_learned_the_same(losses, weights(model), trained_alone(plain(route, files[kind])))
    assert not told
