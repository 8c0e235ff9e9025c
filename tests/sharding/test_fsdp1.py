"""Under `FullyShardedDataParallel`, whose weights are flat shards outside their unit's call."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft.utils.other import fsdp_auto_wrap_policy
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

import anytune
from anytune.models.fused import layer
from tests.sharding.common import (
    assert_learned_the_same,
    assert_ran_fused,
    assert_refused,
    assert_same_adapter,
    checkpoint_layers,
    fast,
    fused_ops,
    plain,
    saved_weights,
    steps,
    train,
    trained_alone,
    was_told,
    weights,
)
from tests.sharding.ranks import on_two_ranks, told
from tests.tiers import full, slow


def wrap(model, *endings, **options):
    """Each layer is a unit, and so is each module whose name has one of the endings."""
    units = {x for name, x in model.named_modules() if name.endswith(endings) or name.split(".")[-2:-1] == ["layers"]}
    options = {"auto_wrap_policy": CustomPolicy(units.__contains__)} | options
    # On a CPU, FSDP1 would take the current device's index for a GPU's.
    with mock.patch.object(torch.cpu, "current_device", lambda: "cpu"):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def whole_weights(model):
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        return weights(model)


@pytest.mark.full
@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize(("kind", "head"), [("untied", "alone"), ("untied", "in the root"), ("tied", "in the root")])
@on_two_ranks
def test_the_fused_loss_with_a_sharded_head(files, kind, head, use_orig_params):
    """FSDP1 cannot have tied weights in two units."""
    units = ("lm_head", "embed_tokens", "model.norm") if head == "alone" else ()
    model = wrap(fast("full", files[kind]), *units, use_orig_params=use_orig_params)
    assert all(x.ndim == 1 for x in model.parameters())
    assert isinstance(model.lm_head, FullyShardedDataParallel) == (head == "alone")
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls)
    assert_learned_the_same(losses, whole_weights(model), trained_alone(plain("full", files[kind])))
    assert not told


@pytest.mark.full
@pytest.mark.parametrize("how", ["transformers", "checkpoint_wrapper"])
@on_two_ranks
def test_activation_checkpointing(files, how):
    model = checkpoint_layers(wrap(fast("full", files["tied"])), how)
    with mock.patch.object(layer, "mlp_block", wraps=layer.mlp_block) as block:
        losses = train(model)
    assert block.call_count == 3 * 2 * 2, block.call_count
    assert_learned_the_same(losses, whole_weights(model), trained_alone(plain("full", files["tied"])))


@pytest.mark.full
@pytest.mark.parametrize("use_orig_params", [False, True])
@on_two_ranks
def test_mixed_precision(files, use_orig_params):
    policy = MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=True)
    model = wrap(fast("full", files["tied"]), mixed_precision=policy, use_orig_params=use_orig_params)
    with mock.patch.object(layer, "mlp_block", wraps=layer.mlp_block) as block:
        losses = train(model)
    contexts = [call.args[3] for call in block.call_args_list]
    assert {(x.dtype, x.angles.cos.dtype) for x in contexts} == {(torch.bfloat16, torch.float32)}
    assert losses == pytest.approx(trained_alone(plain("full", files["tied"]))[0], rel=1e-2)


@pytest.mark.parametrize("set_up", [slow("use_orig_params"), full("a unit for each matrix"), full("PEFT's policy")])
@on_two_ranks
def test_an_adapter_trains_and_is_saved_whole(files, tmp_path, set_up):
    own = files["tied"]
    if set_up == "PEFT's policy":
        model = wrap(inner := fast("peft", own), auto_wrap_policy=fsdp_auto_wrap_policy(inner))
    elif set_up == "use_orig_params":
        model = wrap(inner := fast("add_lora", own), use_orig_params=True)
    else:
        model = wrap(inner := fast("add_lora", own), "lora_A", "lora_B")
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls, layers=0 if set_up == "PEFT's policy" else 2)
    assert was_told("calls its own modules") == (set_up == "PEFT's policy")
    anytune.save_adapter(model, tmp_path)
    assert_learned_the_same(losses, saved_weights(own, tmp_path), trained_alone(plain("peft", own)))
    if set_up != "PEFT's policy":
        state = model.state_dict()
        model.save_pretrained(tmp_path / "from state", is_main_process=dist.get_rank() == 0, state_dict=state)
        dist.barrier()
        assert_same_adapter(own, tmp_path / "from state", saved_weights(own, tmp_path))
    assert_refused("outermost wrapper", anytune.save_adapter, inner, tmp_path / "inner")
    assert train(model, steps()[:1])[0] > 0


@pytest.mark.full
@on_two_ranks
def test_what_comes_too_late_is_refused(files):
    for use_orig_params in (False, True):
        model = wrap(plain("full", files["tied"]), use_orig_params=use_orig_params)
        for given in (model, model.module):
            assert_refused("Call speed_up before", anytune.speed_up, given)
            assert_refused("Call add_lora before", anytune.add_lora, given)
            assert_refused("Call load_adapter before", anytune.load_adapter, given, files["tied"].adapter)
