import json
import shlex
import warnings

import pytest
import safetensors.torch
import torch
from peft import AutoPeftModelForCausalLM

import anytune
from tests import new_tokens, oracle, tiny
from tests.exports import cases
from tests.tiers import grid


def serving_command(text):
    return next((shlex.split(line) for line in text.splitlines() if line.strip().startswith("vllm")), None)


@grid(name=["rslora and patterns", "tied head", "gpt2"], quick=["rslora and patterns"], rest="slow")
def test_a_reader_that_knows_only_r_and_alpha_gets_pefts_update(model_folder, tmp_path, name):
    base = model_folder(**cases.CASES[name][0])
    adapter = cases.adapter(base, tmp_path / "adapter", **cases.CASES[name][1])
    out, original = cases.export(adapter, "peft"), oracle.adapted_model(base, adapter)
    config = json.loads((out / "adapter_config.json").read_bytes())
    assert config["r"] == config["lora_alpha"]
    assert not (config["use_rslora"] or config["rank_pattern"] or config["alpha_pattern"])
    tensors = safetensors.torch.load((out / "adapter_model.safetensors").read_bytes())
    for key, layer in original.named_modules():
        if hasattr(layer, "lora_A"):
            a, b = tensors.pop(f"{key}.lora_A.weight"), tensors.pop(f"{key}.lora_B.weight")
            update = layer.get_delta_weight("default")
            torch.testing.assert_close(b @ a, update.T if layer.fan_in_fan_out else update)
            assert len(a) == config["r"]
    assert not tensors
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|fan_in_fan_out)")
        torch.testing.assert_close(cases.logits(AutoPeftModelForCausalLM.from_pretrained(out)), cases.logits(original))


@grid(name=["tied", "some rows", "tied and adapted"], quick=["tied"])
def test_token_rows_load_in_peft_and_vllm_is_not_offered(command, tmp_path, name):
    base, adapter = cases.with_rows(tmp_path, name)
    result = command("export", adapter, to="peft", out=tmp_path / "out")
    assert result.code == 0 and serving_command(result.out) is None
    assert "vLLM refuses adapters with rows for single tokens" in result.err
    actual, expected = (new_tokens.logits(new_tokens.adapted_model(base, x)) for x in (tmp_path / "out", adapter))
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_the_serving_command_is_quoted_and_what_vllm_gets_wrong_is_told(command, recipe, tmp_path):
    run = anytune.train(**recipe | {"rank": 20}, quantize="nf4", targets="q_proj,lm_head")
    out = tmp_path / "it's here"
    result = command("export", run.path, to="peft", out=out)
    assert serving_command(result.out) == [
        *("vllm", "serve", str(recipe["model"]), "--enable-lora", "--max-lora-rank", "32"),
        *("--lora-modules", f"it-s-here={out}", "--tokenizer", str(out)),
        *("--chat-template", str(out / "chat_template.jinja")),
    ]
    assert (out / "chat_template.jinja").read_text("utf-8") == tiny.CHATML
    assert all(words in result.err for words in ("refuses rank 20 unless", "on the head", "against NF4 weights"))
    losses = [json.loads(command("eval", x, "--json", data=recipe["data"]).out)["loss"] for x in (out, run.path)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_a_template_that_the_adapter_never_saw_is_not_exported(tmp_path, capsys):
    tiny.model().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer(template=None).save_pretrained(base)
    out = cases.export(cases.adapter(base, tmp_path / "adapter"), "peft")
    assert (out / "tokenizer.json").exists() and not (out / "chat_template.jinja").exists()
    assert "so the export has none" in capsys.readouterr().err
