"""The engine's greedy answers are transformers' and PEFT's, and its log-probabilities are the training pass's."""

import pytest

import anytune
from anytune.hardware import self_tests
from anytune.inference.engine.fused_runner import FusedRunner
from anytune.inference.engine.own_runner import PaddedRunner, SingleRunner
from anytune.inference.engine.rows import Request
from tests import oracle
from tests.families import FUSED, NEWER, linear_targets, long_rope
from tests.inference.engines import Opened, assert_same, greedy_ids, logprobs_of, requests
from tests.tiers import grid, tiered

FAMILIES = FUSED | NEWER
DYNAMIC = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 500.0}


def joining_in_mid_flight(opened, asked):
    """A row joins at each step, prompts are read in parts, and the cache is so small that rows have to restart."""
    engine, rows = opened.engine(60, step_tokens=13, cache_tokens=85), []
    for request in asked:
        rows.append(engine.add(request))
        engine.step()
    while engine.waiting or engine.running:
        engine.step()
    return engine, [row.completion() for row in rows]


def check(opened, reference, runner, tolerance=1e-4):
    asked = requests()
    alone = [opened.complete([request])[0] for request in asked]
    assert [x.ids for x in alone] == [greedy_ids(reference, request) for request in asked]
    for completion in alone:
        assert completion.logprobs == pytest.approx(logprobs_of(reference, completion), abs=tolerance)
    engine, joined = joining_in_mid_flight(opened, asked)
    assert_same(opened.complete(asked), alone)
    assert_same(joined, alone)
    assert type(engine._runner) is runner and not any(self_tests.consulted.values())
    return alone


@pytest.fixture(autouse=True)
def _no_earlier_self_tests():
    self_tests.consulted.clear()


@grid(name=FAMILIES, quick=["llama", "gemma2", "qwen3_5"], slow=["gemma4", "gpt_oss", "lfm2", "olmo2", "qwen2"])
def test_a_fused_family_alone_batched_and_joining(model_folder, tmp_path, name):
    config = {"family": "llama"} | FAMILIES[name]
    folder = model_folder(**config)
    targets = linear_targets(config) if name in NEWER else r"model\.(language_model\.)?layers\..*_proj"
    adapter = oracle.save_adapter(folder, tmp_path / "adapter", targets)
    # N-gram embeddings go through the model's own layers.
    runner = SingleRunner if "ple_layer_ids" in config else FusedRunner
    completions = check(Opened(adapter), oracle.adapted_model(folder, adapter), runner)

    model, _ = anytune.load(adapter, device="cpu", precision="fp32")
    ids, labels = ([first(x) + x.ids for x in completions] for first in (lambda x: x.prompt_ids, unlabelled))
    for completion, trained in zip(completions, anytune.logprobs(model, ids, labels), strict=True):
        assert completion.logprobs == pytest.approx(trained.tolist(), abs=1e-4)


def unlabelled(completion):
    return [-100] * len(completion.prompt_ids)


@pytest.mark.parametrize(
    ("config", "keys", "runner"),
    tiered(
        [
            ({"family": "gpt2"}, {}, PaddedRunner),
            ({"family": "mamba"}, {}, SingleRunner),
            ({"family": "starcoder2", "sliding_window": 7}, {}, PaddedRunner),
            ({}, {"kernels": "reference"}, SingleRunner),
        ],
        quick=[0],
        slow=[1, 3],
    ),
)
def test_other_families_go_through_transformers(model_folder, capsys, config, keys, runner):
    check(Opened(folder := model_folder(**config), **keys), oracle.base_model(folder).eval(), runner)
    assert "whole row again" not in capsys.readouterr().err


@grid(options=[{"use_dora": True}, {"modules_to_save": ["lm_head", "norm"]}, {"r": 70}], slow=[0])
def test_other_adapters(model_folder, tmp_path, options):
    adapter = oracle.save_adapter(folder := model_folder(), tmp_path / "adapter", **options)
    check(Opened(adapter), oracle.adapted_model(folder, adapter), FusedRunner)


def test_an_nf4_base(model_folder, tmp_path):
    adapter = oracle.save_adapter(folder := model_folder(), tmp_path / "adapter")
    check(Opened(adapter, quantize="nf4"), oracle.adapted_model(folder, adapter, nf4=True), FusedRunner)


@pytest.mark.parametrize("kernels", tiered(["triton", "none"], slow=["none"]))
@pytest.mark.parametrize("name", ["gemma2", "qwen3_5"])
def test_other_kernels(model_folder, use_kernels, kernels, name):
    use_kernels(kernels)
    folder, asked = model_folder(**FAMILIES[name]), requests(rows=1)
    for completion in Opened(folder).complete(asked):
        assert completion.logprobs == pytest.approx(logprobs_of(oracle.base_model(folder).eval(), completion), abs=1e-4)
    assert not any(self_tests.consulted.values())


@pytest.mark.parametrize(
    "config", tiered([long_rope(24), {"rope_parameters": DYNAMIC, "max_position_embeddings": 24}], quick=[0], slow=[1])
)
def test_rows_that_pass_the_length_at_which_rope_changes(model_folder, config):
    folder, asked = model_folder(**config), [Request(list(range(5, end)), 9) for end in (12, 25, 29, 33, 40)]
    # LongRoPE's switch computes the whole row again, which the cached path of transformers 5.18 gets wrong.
    use_cache = config["rope_parameters"] is DYNAMIC
    for request, completion in zip(asked, Opened(folder).complete(asked), strict=True):
        assert completion.ids == greedy_ids(oracle.base_model(folder).eval(), request, use_cache=use_cache)
