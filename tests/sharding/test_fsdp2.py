"""Under `fully_shard`, against one process of plain transformers and PEFT."""

import json
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import anytune
from anytune.models.fused import layer
from anytune.toolkit import shards
from tests import new_tokens, oracle
from tests.sharding.common import (
    Files,
    assert_answers_the_same,
    assert_learned_the_same,
    assert_ran_fused,
    assert_refused,
    assert_same_adapter,
    checkpoint_layers,
    fast,
    fused_ops,
    plain,
    saved_weights,
    shard,
    steps,
    train,
    trained_alone,
    was_told,
    weights,
)
from tests.sharding.ranks import RANKS, on_two_ranks, told
from tests.tiers import grid
from tests.tiny import relative_error


@grid(
    head=["alone", "with the norm", "in the root"],
    kind=["untied", "tied"],
    route=["full", "add_lora"],
    slow=[("alone", "tied", "add_lora")],
)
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


@pytest.mark.full
@pytest.mark.parametrize(
    ("route", "kind"), [("nf4", "untied"), ("peft", "tied"), ("full", "gemma2"), ("add_lora", "gpt2")]
)
@on_two_ranks
def test_other_models(files, route, kind):
    model = shard(fast(route, files[kind]))
    assert all(isinstance(x, DTensor) for x in model.parameters())
    assert (torch.uint8 in {x.dtype for x in model.parameters()}) == (route == "nf4")
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls, layers=0 if kind == "gpt2" else 2)
    assert_learned_the_same(losses, weights(model), trained_alone(plain(route, files[kind])))


@pytest.mark.full
@pytest.mark.parametrize(("route", "kind"), [("full", "tied"), ("peft", "untied"), ("full", "gpt2")])
@on_two_ranks
def test_speed_up_after_sharding(files, route, kind):
    model = shard(plain(route, files[kind]))
    before = dict(model.named_parameters())
    anytune.speed_up(model)
    assert before.keys() == (after := dict(model.named_parameters())).keys() and all(
        after[k] is before[k] for k in after
    )
    with fused_ops() as calls:
        losses = train(model)
    assert_ran_fused(calls, layers=0 if kind == "gpt2" else 2)
    assert_learned_the_same(losses, weights(model), trained_alone(plain(route, files[kind])))


@pytest.mark.full
@pytest.mark.parametrize("how", ["transformers", "transformers, re-entrant", "checkpoint_wrapper"])
@on_two_ranks
def test_activation_checkpointing(files, tmp_path, how):
    model = shard(checkpoint_layers(fast("add_lora", files["untied"]), how), "with the norm")
    with mock.patch.object(layer, "mlp_block", wraps=layer.mlp_block) as block:
        losses = train(model)
    assert block.call_count == 3 * 2 * 2 and not told, (block.call_count, told)
    anytune.save_adapter(model, tmp_path)
    assert_learned_the_same(
        losses, saved_weights(files["untied"], tmp_path), trained_alone(plain("peft", files["untied"]))
    )
    assert "q_proj" in json.loads((tmp_path / "adapter_config.json").read_bytes())["target_modules"]


@pytest.mark.full
@pytest.mark.parametrize("adapter", ["dora, the head and whole norms", "token rows"])
@on_two_ranks
def test_other_adapters_are_loaded_trained_and_saved(files, tmp_path, adapter):
    folder, start = files["untied"].model, tmp_path / f"start {dist.get_rank()}"
    if adapter == "token rows":
        used = steps()[0][0]["input_ids"][0, 3:5].tolist()
        new_tokens.save_adapter(folder, start, {"embed_tokens": used, "lm_head": used})
    else:
        oracle.save_adapter(folder, start, ["v_proj", "lm_head"], use_dora=True, modules_to_save=["input_layernorm"])
    model = shard(fast("add_lora", own := Files(folder, start)))
    train(model, steps()[:1])
    with fused_ops() as calls:
        losses = train(anytune.load_adapter(model, start))
    assert_ran_fused(calls)
    anytune.save_adapter(model, tmp_path / "out")
    assert_learned_the_same(losses, saved_weights(own, tmp_path / "out"), trained_alone(plain("peft", own)))


@pytest.mark.full
@on_two_ranks
def test_evaluating_and_generating_between_steps(files):
    model, alone = shard(fast("nf4", files["tied"]), "with the norm"), plain("nf4", files["tied"])
    train(model), trained_alone(alone)
    assert_answers_the_same(model, alone)


@pytest.mark.full
@on_two_ranks
def test_one_process_runs_the_models_own_layers(files):
    model, schedule = shard(fast("full", files["untied"])), steps()
    schedule[0] = schedule[0][0], schedule[0][1] | {"output_hidden_states": True}
    with fused_ops() as calls:
        losses = train(model, schedule)
    assert_ran_fused(calls[:1], layers=0 if dist.get_rank() else 2)
    assert_learned_the_same(losses, weights(model), trained_alone(plain("full", files["untied"])))


@pytest.mark.full
@pytest.mark.parametrize(("ending", "note"), [("mlp", "own layers"), ("v_proj", "own modules"), ("lora_A", "")])
@on_two_ranks
def test_units_inside_a_layer(files, ending, note):
    model = fast("add_lora", files["untied"])
    for name, module in model.named_modules():
        if name.endswith(ending):
            fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)))
    with fused_ops() as calls:
        losses = train(shard(model))
    assert was_told(note) if note else not told
    assert ("_ToHeadsBackward" in calls[0]) == (not note)
    assert_learned_the_same(losses, weights(model), trained_alone(plain("peft", files["untied"])))


@pytest.mark.full
@pytest.mark.parametrize("quantize", ["none", "nf4"])
@on_two_ranks
def test_mixed_precision_rounds_nothing_that_bf16_compute_would_not(files, quantize):
    """Far positions show any rounding of the angles, and NF4 any of its scales."""

    def load():
        model, _ = anytune.load(files["untied"].model, quantize=quantize, precision="bf16", device="cpu")
        # Shards of q, k and v do not lie side by side, and three matmuls round otherwise than one.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        return anytune.add_lora(model, init_adapter=files["untied"].adapter).train()

    policy, batch = MixedPrecisionPolicy(torch.bfloat16, torch.float32), steps()[0][0]
    models, batch = (load(), shard(load(), mp_policy=policy)), batch | {"position_ids": torch.arange(200, 219)[None]}
    with fused_ops() as calls:
        alone, sharded = (model(**batch).loss for model in models)
    assert_ran_fused(calls)
    assert torch.equal(sharded, alone) and sharded.dtype == torch.float32, (sharded, alone)
    for loss in (alone, sharded):
        loss.backward()
    expected, actual = map(oracle.trainable, models)
    errors = {name: relative_error(actual[name].grad.full_tensor(), x.grad) for name, x in expected.items()}
    assert not any(errors.values()), errors
    assert not was_told("casts")


@pytest.mark.full
@on_two_ranks
def test_a_model_without_a_precision_computes_in_the_policys(files):
    model = shard(
        fast("full", files["tied"]), mp_policy=MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
    )
    with mock.patch.object(layer, "mlp_block", wraps=layer.mlp_block) as block:
        losses = train(model)
    assert {call.args[3].dtype for call in block.call_args_list} == {torch.bfloat16}
    assert losses == pytest.approx(trained_alone(plain("full", files["tied"]))[0], rel=1e-2)


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "precision", "cast", "note"),
    [
        ("lora", "fp32", torch.bfloat16, "though the model computes in torch.float32"),
        ("dora", None, torch.bfloat16, "DoRA's magnitudes"),
        ("lora", "fp16", torch.float16, "unless the loss is scaled"),
    ],
)
@on_two_ranks
def test_a_policy_that_loses_something_is_reported(files, method, precision, cast, note):
    model = anytune.add_lora(anytune.speed_up(plain("full", files["tied"]), precision), method=method, seed=0)
    losses = train(shard(model, mp_policy=MixedPrecisionPolicy(cast)), steps()[:1])
    assert sum("casts" in line for line in told) == 1 and was_told(note)
    assert losses == pytest.approx(trained_alone(plain("full", files["tied"]), steps()[:1])[0], rel=1e-2)


@pytest.mark.full
@on_two_ranks
def test_an_overflow_in_one_process_repeats_no_pass(files):
    model = shard(anytune.speed_up(plain("full", files["tied"]), "fp16"), "in the root")
    model.model.compute.may_upcast = True
    model(inputs_embeds=torch.full((1, 3, 48), torch.inf if dist.get_rank() else 1.0))
    assert was_told("cannot go on in fp32 while sharded") == bool(dist.get_rank())
    dist.barrier()


@pytest.mark.full
@pytest.mark.parametrize("route", ["add_lora", "nf4", "peft"])
@on_two_ranks
def test_saving_gathers_the_fp32_adapter(files, tmp_path, route):
    model = shard(fast(route, files["tied"]), "in the root", mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    train(model, steps()[:1])
    expected = weights(model)
    anytune.save_adapter(model, tmp_path)
    assert_same_adapter(files["tied"], tmp_path, expected)
    assert not was_told("drifted")
    assert train(model, steps()[:1])[0] > 0


@pytest.mark.full
@on_two_ranks
def test_save_pretrained(files, tmp_path):
    """With a weight in the root, which a pass without backward leaves gathered in bf16."""
    base = plain("full", files["untied"])
    model = anytune.add_lora(base, rank=4, modules_to_save="lm_head", seed=0)
    train(shard(model, "in the root", mp_policy=MixedPrecisionPolicy(torch.bfloat16)), steps()[:1])
    expected = weights(model)
    with torch.no_grad():
        model(**steps()[0][0])
    model.save_pretrained(tmp_path / "everywhere", is_main_process=dist.get_rank() == 0)
    assert_same_adapter(files["untied"], tmp_path / "everywhere", expected)

    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    model.save_pretrained(tmp_path / "from state", state_dict=state)
    if dist.get_rank() == 0:
        assert_same_adapter(files["untied"], tmp_path / "from state", expected)
        del state["lm_head.weight"]
        for partial in ({}, state, model.state_dict()):
            assert_refused("does not hold all of", model.save_pretrained, tmp_path / "partial", state_dict=partial)
        assert not (tmp_path / "partial").exists()


@pytest.mark.slow
@on_two_ranks
def test_saving_from_one_process_is_refused_and_spoils_no_later_call(files, tmp_path):
    model = shard(fast("add_lora", files["tied"]))
    with mock.patch.object(shards, "SECONDS_FOR_ALL", 0.1):
        if dist.get_rank() == 0:
            assert_refused("Call it in every process", anytune.save_adapter, model, tmp_path / "alone")
    dist.barrier()
    assert not (tmp_path / "alone").exists()
    with pytest.raises(anytune.AnytuneError, match="holds a model"):
        anytune.save_adapter(model, files["tied"].model)
    anytune.save_adapter(model, tmp_path)
    assert_same_adapter(files["tied"], tmp_path, weights(model))


@pytest.mark.slow
@on_two_ranks
def test_loading_into_the_shards(files):
    own = files["untied"]
    model = shard(anytune.add_lora(plain("full", own), rank=4, alpha=1))
    before = list(model.parameters())
    anytune.load_adapter(model, own.adapter)
    assert all(x is y for x, y in zip(before, model.parameters(), strict=True))
    losses = train(model)
    assert_learned_the_same(losses, weights(model), trained_alone(plain("peft", own)))


@pytest.mark.full
@on_two_ranks
def test_what_comes_too_late_is_refused(files):
    own = files["untied"]
    bare, adapted = shard(plain("full", own)), shard(anytune.add_lora(plain("full", own), rank=2))
    assert_refused("Call add_lora before", anytune.add_lora, bare)
    for model in (bare, adapted):
        assert_refused("Call load_adapter before", anytune.load_adapter, model, own.adapter)
    mesh = init_device_mesh("cpu", (RANKS,), mesh_dim_names=("tp",))
    assert_refused(
        "tensor parallelism",
        anytune.speed_up,
        parallelize_module(plain("full", own), mesh, {"lm_head": ColwiseParallel()}),
    )
