import json

import pytest
from transformers import LlamaConfig

GIB = 2**30


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    config = LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, dtype="bfloat16")
    config.save_pretrained(folder := tmp_path_factory.mktemp("70b"))
    return folder


@pytest.fixture
def plan(command, llama_70b):
    return lambda name, **keys: json.loads(
        command("plan", "--json", "--as", name, model=llama_70b, quantize="nf4", **keys).out
    )


def test_a_model_that_fits_is_not_sharded_and_only_its_adapter_is_sent(plan):
    planned = plan("mi250x", processes=8)
    assert planned["fits"] and planned["shard"] == "none"
    assert planned["sent_bytes"] == 2 * 4 * 207_093_760 * 7 // 8


@pytest.mark.slow
def test_a_model_that_does_not_fit_is_sharded(plan):
    planned, refused = plan("rtx4090", processes=2), plan("rtx4090", processes=2, shard="none")
    assert planned["fits"] and planned["shard"] == "fsdp" and planned["sent_bytes"] > 33 * GIB
    assert "shards would not fit on the devices" in planned["reasons"]["processes"]
    assert "prediction" in planned["reasons"]["traffic"]
    assert not refused["fits"] and "--shard fsdp" in refused["reasons"]["fits"]


def test_one_process_says_that_it_shards_nothing(command, recipe):
    outcome = command("plan", "--json", **recipe, shard="fsdp")
    assert "one process holds the whole model" in outcome.err
    assert [json.loads(outcome.out)[key] for key in ("processes", "shard", "sent_bytes")] == [1, "none", 0]


def test_a_model_that_skips_layers_by_chance_is_not_sharded(command, recipe, model_folder):
    model = model_folder("opt", layerdrop=0.1, ffn_dim=16, word_embed_proj_dim=48)
    outcome = command("plan", **recipe | {"model": model}, processes=2, shard="fsdp")
    assert outcome.code == 2 and "layerdrop" in outcome.err
