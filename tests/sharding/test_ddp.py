"""Under `DistributedDataParallel`, and saving from replicas."""

import random
import time
from unittest import mock

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anytune
from anytune.toolkit import saving, shards
from tests.sharding.common import (
    assert_learned_the_same,
    assert_ran_fused,
    assert_refused,
    assert_same_adapter,
    checkpoint_layers,
    fast,
    fused_ops,
    plain,
    steps,
    train,
    trained_alone,
    was_told,
    weights,
)
from tests.sharding.ranks import on_two_ranks, told
from tests.tiers import full, slow


@pytest.mark.parametrize(
    ("route", "kind", "options"),
    [
        slow("add_lora", "untied", {}),
        full("nf4", "tied", {"gradient_as_bucket_view": True}),
        full("peft", "tied", {"find_unused_parameters": True}),
        full("full", "tied", {"static_graph": True}),
    ],
)
@on_two_ranks
def test_training(files, route, kind, options):
    model = DistributedDataParallel(fast(route, files[kind]), **options)
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls)
    assert_learned_the_same(losses, weights(model), trained_alone(plain(route, files[kind])))
    assert not told


@pytest.mark.full
@on_two_ranks
def test_speed_up_after_wrapping_and_checkpoint_wrappers(files):
    model = anytune.speed_up(DistributedDataParallel(checkpoint_layers(plain("peft", files["tied"]), "wrapper")))
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls)
    assert_learned_the_same(losses, weights(model), trained_alone(plain("peft", files["tied"])))


@pytest.mark.full
@on_two_ranks
def test_adapters_after_wrapping(files):
    own = files["tied"]
    bare = DistributedDataParallel(plain("full", own))
    assert_refused("Call add_lora before", anytune.add_lora, bare)
    assert_refused("Call load_adapter before", anytune.load_adapter, bare, own.adapter)
    model = anytune.load_adapter(DistributedDataParallel(anytune.add_lora(plain("full", own), rank=4)), own.adapter)
    losses = train(model)
    assert_learned_the_same(losses, weights(model), trained_alone(plain("peft", own)))


@pytest.mark.parametrize("route", [slow("add_lora"), full("peft")])
@on_two_ranks
def test_one_process_writes_when_all_save(files, tmp_path, route):
    train(model := DistributedDataParallel(fast(route, files["tied"])), steps()[:1])
    with (
        mock.patch.object(
            saving._AdapterWriter, "write", autospec=True, side_effect=saving._AdapterWriter.write
        ) as write,
        mock.patch.object(saving, "_SECONDS_FOR_REPLICAS", 60),
    ):
        anytune.save_adapter(model, tmp_path)
    assert write.call_count == (dist.get_rank() == 0) and not told
    assert_same_adapter(files["tied"], tmp_path, weights(model))


@pytest.mark.parametrize("savers", [full((0,)), full((1,)), slow((0, 1))])
@on_two_ranks
def test_processes_that_save_at_different_times_each_write(files, tmp_path, savers):
    model = fast("add_lora", files["tied"])
    for rank in savers:
        if dist.get_rank() == rank:
            with mock.patch.object(saving, "_SECONDS_FOR_REPLICAS", 0.1):
                model.save_pretrained(tmp_path)
        dist.barrier()
        assert_same_adapter(files["tied"], tmp_path, weights(model))
        dist.barrier()


@pytest.mark.slow
@on_two_ranks
def test_replicas_that_have_drifted_apart_are_noticed(files, tmp_path):
    """The adapter comes after the wrapper, behind its back."""
    model = anytune.add_lora(DistributedDataParallel(plain("full", files["tied"])).module, seed=0)
    train(model, steps()[:1])
    with mock.patch.object(saving, "_SECONDS_FOR_REPLICAS", 60):
        anytune.save_adapter(model, tmp_path)
    assert was_told("the adapter of process 1 is not that of process 0")
    dist.broadcast_object_list(of_first := [weights(model)])
    assert_same_adapter(files["tied"], tmp_path, of_first[0])


@pytest.mark.slow
@on_two_ranks
def test_ranks_agree_on_whether_all_came_even_if_one_comes_as_the_other_gives_up():
    delays, results = random.Random(dist.get_rank()), []
    for attempt in range(60):
        time.sleep(delays.uniform(0, 0.03))
        results.append(shards.try_all_gather("race", f"{attempt} of {dist.get_rank()}", 0.01 if attempt else 60))
        dist.barrier()
    dist.all_gather_object(of_each := [None, None], results)
    assert of_each[0] == of_each[1] and results[0] is not None
    assert all(texts in (None, [f"{n} of 0", f"{n} of 1"]) for n, texts in enumerate(results))


@pytest.mark.slow
@on_two_ranks
def test_ranks_take_turns_and_a_failure_ends_a_turn(tmp_path):
    for _ in range(5):
        with pytest.raises(KeyError), shards.one_rank_at_a_time("turns"):
            (tmp_path / "busy").touch(exist_ok=False)
            time.sleep(0.02)
            (tmp_path / "busy").unlink()
            raise KeyError
