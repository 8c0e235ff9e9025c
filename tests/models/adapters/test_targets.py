"""`all-linear` takes just the layers that learn, as transformers' own backward shows."""

import functools

import pytest
import torch

import anytune
from anytune.models.adapters.targets import resolve_targets
from anytune.models.linears import find_linears
from anytune.models.loading.source import find_model
from benchmarks import tiny_models

MORE_KINDS = (
    "qwen4_text",
    "deepseek_v32",
    "deepseek_v4",
    "kolibri1_1",
    "minimax_m3_vl_text",
    "glm5_next",
    "mllama",
    "bart",
    "blt",
)


@pytest.mark.parametrize("kind", ["gemma3n_text", *(pytest.param(x, marks=pytest.mark.full) for x in MORE_KINDS)])
def test_all_linear_leaves_out_what_no_gradient_reaches(kind, tmp_path):
    if kind not in tiny_models.CLASSES:
        pytest.skip("this transformers lacks the family")
    model, reached = tiny_models.save_tiny(kind, tmp_path).train(), set()

    def watch(name, _layer, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda _: reached.add(name))

    for name, layer in find_linears(model).items():
        layer.register_forward_hook(functools.partial(watch, name))
    model(input_ids=torch.arange(5, 145)[None], use_cache=False).logits.square().sum().backward()
    chosen = set(resolve_targets(find_model(str(tmp_path)).meta_model(), "all-linear"))
    assert chosen == {name for name in reached if name != "lm_head" and not name.endswith((".gate", ".router"))}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3n_text", "deepseek_v32"])
def test_a_weight_that_the_model_also_reads_is_not_quantised(kind, tmp_path):
    tiny_models.save_tiny(kind, tmp_path)
    model = anytune.load(tmp_path, quantize="nf4", device="cpu")[0].train()
    assert model(input_ids=torch.arange(5, 15)[None], use_cache=False).logits.isfinite().all()


@pytest.mark.slow
def test_a_model_that_casts_an_input_to_packed_bytes_is_refused(tmp_path, monkeypatch):
    tiny_models.save_tiny("deepseek_v32", tmp_path)
    monkeypatch.setattr("anytune.models.linears._ALSO_READ", {})
    with pytest.raises(anytune.InputError, match="casts a layer's input"):
        anytune.load(tmp_path, quantize="nf4", device="cpu")
