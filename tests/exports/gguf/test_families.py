"""What cannot go to GGUF says so from the config and the tokenizer alone."""

import subprocess
import sys

import pytest
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import (
    AutoConfig,
    GemmaTokenizer,
    GPT2Tokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from anytune.errors import InputError
from anytune.models.adapters.lora import Lora, lora_shapes
from anytune.models.adapters.targets import resolve_targets
from anytune.models.adapters.token_rows import Rows, TokenRows
from anytune.models.gguf_tokenizers import GgufTokenizer, gguf_tokenizer
from anytune.models.loading.source import ModelSource, find_model
from anytune.planner.decisions import Decision
from anytune.planner.exportable import describe_exports
from tests import new_tokens, tiny
from tests.exports import gguf_cases as cases


def planned(family="llama", targets="all-linear", tokenizer=None, **config):
    sizes = {key: x for key, x in (tiny._SIZES | cases.SIZES | config).items() if x is not ...}
    source = ModelSource("model", None, AutoConfig.for_model(family, **sizes), False)
    lora = lora_shapes(source.meta_model(), resolve_targets(source.meta_model(), targets), 4, 8)
    return describe_exports(source, lora, tokenizer)["exports"]


def changed(name, **config):
    return cases.FAMILIES[name] | config


def rope(name, **values):
    return changed(name, rope_parameters=cases.FAMILIES[name]["rope_parameters"] | values)


@pytest.mark.parametrize("name", cases.FAMILIES)
def test_each_family_can_be_exported(name):
    shorter = {"mistral": "llama.cpp has no sliding window", "phi3 with longrope": "llama.cpp cannot switch RoPE"}
    shorter = {name: f"64 tokens: {why}" for name, why in (shorter | {"ministral": shorter["mistral"]}).items()}
    shorter["llama with dynamic rope"] = "256 tokens: llama.cpp has no dynamic RoPE"
    decision = planned(targets="q_proj" if name == "gemma4" else "all-linear", **cases.FAMILIES[name])
    assert decision.value == "merged, peft, gguf, gguf-adapter"
    assert (
        decision.reason.startswith(f"a GGUF's context is {shorter[name]}") if name in shorter else not decision.reason
    )


REFUSED = {
    "no GGUF layout for the family opt": {"family": "opt"},
    "its activation is gelu": changed("llama", hidden_act="gelu"),
    "its activation is relu": changed("gpt2", activation_function="relu"),
    "scale_attn_by_inverse_layer_idx is True": changed("gpt2", scale_attn_by_inverse_layer_idx=True),
    "its YaRN sets beta_fast to 16": rope("llama with yarn", beta_fast=16),
    "its RoPE is of the kind llama3": rope("llama 3, tied") | {"family": "qwen3"},
    "attention_bias is True": changed("qwen3", attention_bias=True),
    "head_dim is 24": changed("qwen2", head_dim=24),
    "norm_topk_prob is False": changed("qwen3_moe", norm_topk_prob=False),
    "query_pre_attn_scalar is 7": changed("gemma2", query_pre_attn_scalar=7),
    "it lacks a soft cap": changed("gemma2", final_logit_softcapping=None),
    "its layer_types do not end each group of 6": changed("gemma3", layer_types=["full_attention"] * 6),
    "no_rope_layers is not every fourth": changed("smollm3", no_rope_layers=[1, 0, 1, 0]),
    "linear_value_head_dim is 8": changed("qwen3_5", linear_value_head_dim=8),
    "its layer_types do not end each group of 1": changed(
        "qwen3_5", layer_types=["full_attention", "linear_attention"]
    ),
    "conv_bias is True": changed("lfm2", conv_bias=True),
    "routed_scaling_factor is 2.0": changed("lfm2_moe", routed_scaling_factor=2.0),
    "its YaRN sets mscale to 0.7": rope("ministral3 with mscale", mscale=0.7),
    "llama.cpp would take its shared keys": changed("gemma4", num_kv_shared_layers=1),
    "its head differs from its embedding": changed("gemma2", targets="lm_head"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_llama_cpp_would_compute_differently(cause):
    decision = planned(**REFUSED[cause])
    assert decision.value == "merged, peft" and cause in decision.reason


def test_an_adapter_that_llama_cpp_would_pass_over_is_refused():
    reason = "no gguf-adapter: llama.cpp would ignore the adapter on per_layer_model_projection"
    assert planned(**cases.FAMILIES["gemma4"]) == Decision("merged, peft, gguf", reason)


def test_an_adapted_tied_head_rules_out_only_the_adapter():
    reason = "no gguf-adapter: a tied head is trained, and llama.cpp applies no adapter to one"
    assert planned(targets="lm_head", tie_word_embeddings=True) == Decision("merged, peft, gguf", reason)


def test_tokens_that_take_spare_rows_rule_out_the_adapter_only_if_they_are_new(tmp_path):
    source = find_model(str(new_tokens.save_model(tmp_path, vocab_size=new_tokens.GROWN + 1)))
    tokenizer = source.tokenizer()
    tokenizer.add_tokens(["<|new|>"], special_tokens=True)
    for token, reason in ((new_tokens.OPEN, ""), (new_tokens.GROWN, "no gguf-adapter: the tokenizer gains tokens")):
        lora = Lora(tokens=TokenRows({"model.embed_tokens": Rows((token,), torch.empty(1, 48, device="meta"))}))
        assert describe_exports(source, lora, tokenizer)["exports"].reason.partition(",")[0] == reason


def test_the_export_refuses_for_the_same_reason(tmp_path):
    with pytest.raises(InputError, match=r"cannot be exported to GGUF: its activation is gelu.*Use --to merged"):
        cases.export(cases.save_model(tmp_path / "base", hidden_act="gelu"), tmp_path / "out")


@pytest.mark.parametrize("name", cases.SPLITTERS)
def test_a_pre_tokenizer_is_known_by_its_structure(name):
    assert gguf_tokenizer(cases.byte_level(*cases.SPLITTERS[name])).pre_tokenizer == name


def test_the_tokenizers_that_transformers_builds_are_known():
    found = [gguf_tokenizer(x()) for x in (GPT2Tokenizer, Qwen2Tokenizer, LlamaTokenizer, GemmaTokenizer)]
    assert found == [
        GgufTokenizer("gpt2", "gpt-2"),
        GgufTokenizer("gpt2", "qwen2", composes_accents=True),
        GgufTokenizer("llama", space_prefix="first"),
        GgufTokenizer("llama", space_prefix="never"),
    ]


def test_other_tokenizers_are_refused_rather_than_guessed():
    lowering, (steps, _) = tiny.tokenizer(), cases.SPLITTERS["qwen2"]
    lowering.backend_tokenizer.normalizer = normalizers.Lowercase()
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizers = {
        "normaliser (Lowercase)": lowering,
        "is WordLevel": PreTrainedTokenizerFast(tokenizer_object=words),
        "puts a space before": cases.byte_level([pre_tokenizers.ByteLevel(add_prefix_space=True)]),
        "cutting words (Split, ByteLevel)": cases.byte_level(
            [pre_tokenizers.Split(Regex(r"\w+"), "isolated"), steps[1]]
        ),
        "way of cutting words": cases.byte_level(steps, ignore_merges=True),
    }
    for cause, tokenizer in tokenizers.items():
        decision = planned(tokenizer=tokenizer)
        assert decision.value == "merged, peft" and cause in decision.reason


@pytest.mark.slow
def test_planning_does_not_import_gguf():
    subprocess.run(
        [sys.executable, "-c", "import sys, anytune.planner.exportable; assert 'gguf' not in sys.modules"], check=True
    )


def test_adapted_experts_rule_out_only_the_adapter():
    reason = "no gguf-adapter: anytune writes no GGUF adapter for experts or routers"
    assert planned(targets="experts", **cases.FAMILIES["qwen3_moe"]) == Decision("merged, peft, gguf", reason)
