"""Under real DeepSpeed, against one process of plain transformers and PEFT."""

import copy
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import anytune
from anytune.models.fused import layer
from anytune.nn import blocks
from tests import new_tokens, oracle
from tests.sharding.common import (
    Files,
    assert_answers_the_same,
    assert_learned_the_same,
    assert_ran_fused,
    assert_refused,
    checkpoint_layers,
    fast,
    fused_ops,
    plain,
    saved_weights,
    share_of_targets,
    steps,
    trained_alone,
    was_told,
    weights,
)
from tests.sharding.ranks import on_two_ranks, report, told
from tests.sharding.zero import ZERO2, ZERO3, ZERO3_OF_ALL, deepspeed, engine_of, partitioned_on_loading, train_engine
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES

pytestmark = [pytest.mark.full, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")]


def assert_saves_what_one_process_learns(engine, files, folder, route="peft", schedule=None, layers=2):
    expected = trained_alone(plain(route, files), schedule)
    with fused_ops() as calls:
        losses = train_engine(engine, schedule)
    assert_ran_fused(calls, layers)
    anytune.save_adapter(engine, folder)
    assert_learned_the_same(losses, saved_weights(files, folder), expected)
    assert not was_told("drifted")


@on_two_ranks
def test_zero3_without_a_bf16_section_trains_and_saves_a_full_adapter(files, tmp_path):
    engine = engine_of(fast("add_lora", files["wide"]), ZERO3)
    assert_saves_what_one_process_learns(engine, files["wide"], tmp_path)
    large = {name: x for name, x in engine.module.named_parameters() if x.ds_numel > 100_000}
    assert {"lm_head.weight", *(f"model.layers.1.mlp.up_proj.{x}weight" for x in ("", "lora_A.", "lora_B."))} <= {
        *large
    }
    assert all(x.numel() == 0 and x.ds_tensor.numel() == x.ds_numel // 2 for x in large.values())
    assert not told
    report(
        f"{len(large)} matrices above 100,000 elements are partitioned, {sum('lora' in x for x in large)} are LoRA's"
    )


@pytest.mark.parametrize(
    ("route", "kind"),
    [("nf4", "untied"), ("peft", "tied"), ("add_lora", "gemma2"), ("add_lora", "gpt2"), ("peft", "gpt2")],
)
@on_two_ranks
def test_zero3_with_other_models(files, tmp_path, route, kind):
    engine = engine_of(fast(route, files[kind]), ZERO3_OF_ALL)
    reference = "nf4" if route == "nf4" else "peft"
    assert_saves_what_one_process_learns(engine, files[kind], tmp_path, reference, layers=0 if kind == "gpt2" else 2)


@pytest.mark.parametrize("kind", ["untied", "tied"])
@pytest.mark.parametrize("stage", [2, 3])
@on_two_ranks
def test_a_full_fine_tune(files, stage, kind):
    config = ZERO3_OF_ALL if stage == 3 else ZERO2
    engine = engine_of(fast("full", files[kind]), config)
    with fused_ops() as calls:
        losses = train_engine(engine)
    assert_ran_fused(calls)
    with deepspeed().zero.GatheredParameters(list(engine.parameters())):
        learned = weights(engine)
    assert_learned_the_same(losses, learned, trained_alone(plain("full", files[kind])))


@on_two_ranks
def test_zero2(files, tmp_path):
    assert_saves_what_one_process_learns(engine_of(fast("add_lora", files["tied"]), ZERO2), files["tied"], tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@on_two_ranks
def test_speed_up_after_initialize(files, tmp_path, stage):
    engine = engine_of(plain("peft", files["tied"]), ZERO2 if stage == 2 else ZERO3_OF_ALL)
    assert_saves_what_one_process_learns(anytune.speed_up(engine), files["tied"], tmp_path)


@pytest.mark.parametrize("how", ["transformers", "transformers, re-entrant", "checkpoint_wrapper"])
@on_two_ranks
def test_zero3_with_activation_checkpointing(files, tmp_path, how):
    engine = engine_of(checkpoint_layers(fast("add_lora", files["untied"]), how), ZERO3_OF_ALL)
    assert_saves_what_one_process_learns(engine, files["untied"], tmp_path, layers=0 if "re-entrant" in how else 2)
    assert not told


@on_two_ranks
def test_zero3_runs_own_layers_everywhere_if_one_process_needs_them(files, tmp_path):
    engine, schedule = engine_of(fast("add_lora", files["untied"]), ZERO3_OF_ALL), steps() * 2
    schedule[2] = schedule[2][0], schedule[2][1] | {"output_hidden_states": True}
    with fused_ops() as calls:
        losses = train_engine(engine, schedule)
    assert ["_ToHeadsBackward" in x for x in calls] == [True, True, False, True, True, True]
    assert was_told("asks for output_hidden_states" if dist.get_rank() else "another process's call needs them")
    engine.module.save_pretrained(tmp_path)
    expected = trained_alone(plain("peft", files["untied"]), schedule)
    assert_learned_the_same(losses, saved_weights(files["untied"], tmp_path), expected)


@pytest.mark.parametrize("backward_passes", [1, 2])
@on_two_ranks
def test_zero3_with_two_forward_passes_in_a_step(files, tmp_path, backward_passes):
    """Each process takes both batches."""
    own, config = files["untied"], ZERO3_OF_ALL | {"gradient_accumulation_steps": backward_passes}
    engine, losses = engine_of(fast("add_lora", own), config), []
    for batches in steps():
        losses.append(0)
        for part in [batches] if backward_passes == 1 else [[x] for x in batches]:
            loss = sum(engine(**x, num_items_in_batch=share_of_targets(batches)).loss for x in part) / len(part)
            engine.backward(loss)
            engine.step()
            losses[-1] += loss.item() / backward_passes
    anytune.save_adapter(engine, tmp_path)
    assert_learned_the_same(losses, saved_weights(own, tmp_path), trained_alone(plain("peft", own)))


@on_two_ranks
def test_zero3_evaluates_and_generates_between_steps(files):
    engine, alone = engine_of(fast("add_lora", files["tied"]), ZERO3_OF_ALL), plain("peft", files["tied"])
    train_engine(engine), trained_alone(alone)
    assert_answers_the_same(engine, alone)


@on_two_ranks
def test_zero3_holds_one_layer_at_a_time(files):
    config = copy.deepcopy(ZERO3_OF_ALL)
    config["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    engine, present = engine_of(fast("add_lora", files["untied"]), config), set()

    def note(*args, block=layer.mlp_block):
        present.update([frozenset(name[:14] for name, x in engine.module.named_parameters() if x.numel())])
        return block(*args)

    with mock.patch.object(layer, "mlp_block", note):
        train_engine(engine)
    assert present == {frozenset(["model.layers.0"]), frozenset(["model.layers.1"])}, present


@pytest.mark.parametrize("adapter", ["lora", "dora and whole weights", "token rows"])
@on_two_ranks
def test_an_adapter_is_loaded_onto_weights_that_zero_init_has_partitioned(files, tmp_path, adapter):
    own, start = files["tied"], tmp_path / f"start {dist.get_rank()}"
    if adapter == "token rows":
        own = Files(own.model, new_tokens.save_adapter(own.model, start, [5, 77]))
    elif adapter != "lora":
        own = Files(
            own.model, oracle.save_adapter(own.model, start, use_dora=True, modules_to_save=["lm_head", "model.norm"])
        )
    model = anytune.load_adapter(partitioned_on_loading(own.model), own.adapter).train()
    assert model.model.layers[0].mlp.up_proj.weight.numel() == 0
    assert_saves_what_one_process_learns(engine_of(model, ZERO3_OF_ALL), own, tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("untied", {}),
        ("tied", {"method": "dora", "targets": "all-linear,embed_tokens"}),
        ("tied", {"modules_to_save": "lm_head"}),
        ("untied", {"targets": "v_proj,lm_head"}),
        ("gpt2", {"method": "dora", "bias": "all"}),
    ],
)
@on_two_ranks
def test_add_lora_on_weights_that_zero_init_has_partitioned(files, tmp_path, kind, keys):
    def adapted(model):
        """With a B of zero, A would move by little more than fp32 rounds it."""
        anytune.add_lora(model, rank=4, alpha=8, seed=0, **keys)
        torch.manual_seed(1)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        return model.train()

    anytune.save_adapter(adapted(plain("full", files[kind])), start := tmp_path / f"start {dist.get_rank()}")
    engine = engine_of(adapted(partitioned_on_loading(files[kind].model)), ZERO3_OF_ALL)
    own = Files(files[kind].model, start)
    assert_saves_what_one_process_learns(engine, own, tmp_path / "out", layers=0 if kind == "gpt2" else 2)


@pytest.mark.parametrize("set_up", ["no bf16 section", "zero.Init", "stage 2", "stage 3"])
@on_two_ranks
def test_bf16(files, tmp_path, set_up):
    """Without a bf16 section, an fp32 adapter must not drag a bf16 base into fp32, which flash attention refuses."""
    own, config = files["untied"], ZERO2 if set_up == "stage 2" else ZERO3_OF_ALL
    config = config if set_up == "no bf16 section" else config | {"bf16": {"enabled": True}}
    base = (
        partitioned_on_loading(own.model, config)
        if set_up == "zero.Init"
        else oracle.base_model(own.model, torch.bfloat16)
    )
    engine = engine_of(anytune.add_lora(base, init_adapter=own.adapter).train(), config)
    with mock.patch.object(blocks, "attend", wraps=blocks.attend) as attend:
        losses = train_engine(engine)
    assert {call.args[0].dtype for call in attend.call_args_list} == {torch.bfloat16}
    anytune.save_adapter(engine, tmp_path)
    expected, start, end = trained_alone(plain("peft", own))
    assert losses == pytest.approx(expected, rel=1e-2), (losses, expected)
    saved = saved_weights(own, tmp_path)
    moved = [torch.cat([(x[name] - start[name]).flatten() for name in end]) for x in (saved, end)]
    assert (error := relative_error(*moved)) < TOLERANCES["bf16"], error


@pytest.mark.parametrize("stage", [2, 3])
@on_two_ranks
def test_loading_reaches_the_optimisers_own_copy(files, tmp_path, stage):
    engine = engine_of(
        anytune.add_lora(plain("full", files["tied"]), rank=4).train(), ZERO2 if stage == 2 else ZERO3_OF_ALL
    )
    anytune.load_adapter(engine.module, files["tied"].adapter)
    assert_saves_what_one_process_learns(engine, files["tied"], tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
@on_two_ranks
def test_what_comes_too_late_is_refused(files, stage):
    engine = engine_of(plain("full", files["tied"]), ZERO2 if stage == 2 else ZERO3_OF_ALL)
    for given in (engine, engine.module):
        assert_refused("Call add_lora before", anytune.add_lora, given)
        assert_refused("Call load_adapter before", anytune.load_adapter, given, files["tied"].adapter)
