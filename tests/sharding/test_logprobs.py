"""`anytune.logprobs` under DDP, FSDP and DeepSpeed, against one process of transformers + PEFT."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anytune
from tests import oracle
from tests.parity.compare import assert_same_logprobs, row_logprobs, weighted_sum
from tests.sharding import test_fsdp1, zero
from tests.sharding.common import LEARNING_RATE, fast, plain, shard, weights
from tests.sharding.ranks import RANKS, on_two_ranks
from tests.tiers import tiered
from tests.tiny import random_tree, relative_error


def rows_of(rank):
    return random_tree(random.Random(rank))


def logprobs(model, **keys):
    rows = rows_of(dist.get_rank())
    return anytune.logprobs(model, [row.input_ids for row in rows], [row.labels for row in rows], **keys)


def wrapped(model, how):
    if how == "zero3":
        return zero.engine_of(model, zero.ZERO3_OF_ALL)
    if how == "fsdp1":
        return test_fsdp1.wrap(model, use_orig_params=True)
    return shard(model) if how == "fsdp2" else DistributedDataParallel(model)


_WRAPPED = [("ddp", "untied"), ("fsdp2", "untied"), ("fsdp1", "untied"), ("fsdp1", "gpt2"), ("zero3", "untied")]


@pytest.mark.parametrize(("how", "kind"), tiered(_WRAPPED, slow=_WRAPPED[:2]))
@on_two_ranks
def test_a_step_with_a_reference_pass_between_forward_and_backward(files, how, kind):
    ours, theirs = fast("add_lora", files[kind]), plain("add_lora", files[kind])
    before = weights(theirs)
    ours = wrapped(ours, how)
    loss = weighted_sum(logprobs(ours))
    base = oracle.base_model(files[kind].model)
    assert_same_logprobs(logprobs(ours, adapter="none"), row_logprobs(base, rows_of(dist.get_rank())))
    if how == "zero3":
        ours.backward(loss)
        ours.step()
        with zero.deepspeed().zero.GatheredParameters(list(ours.parameters())):
            after = weights(ours)
    else:
        loss.backward()
        torch.optim.SGD(ours.parameters(), LEARNING_RATE).step()
        after = test_fsdp1.whole_weights(ours) if how == "fsdp1" else weights(ours)

    (sum(weighted_sum(row_logprobs(theirs, rows_of(rank))) for rank in range(RANKS)) / RANKS).backward()
    for name, weight in oracle.trainable(theirs).items():
        assert relative_error(after[name] - before[name], -LEARNING_RATE * weight.grad) <= 1e-4, name


@pytest.mark.slow
@on_two_ranks
def test_a_sharded_adapter_has_a_start_only_if_it_began_at_the_base(files):
    with pytest.raises(anytune.InputError, match="weights are sharded"):
        logprobs(shard(fast("add_lora", files["tied"])), adapter="start")
    base, model = (oracle.base_model(files["tied"].model) for _ in range(2))
    for weight in oracle.trainable(anytune.add_lora(model)).values():
        weight.data.fill_(0.1)
    assert_same_logprobs(logprobs(shard(model), adapter="start"), row_logprobs(base, rows_of(dist.get_rank())))
