"""Exports of adapters that are more than plain LoRA, against PEFT."""

import pytest
import torch

from anytune.errors import InputError, TrainingError
from anytune.exports import merging
from tests import methods
from tests.exports import cases

pytestmark = pytest.mark.usefixtures("several_blocks")

CASES = methods.CASES | methods.FOREIGN


def assert_same(model, expected):
    torch.testing.assert_close(cases.logits(model), cases.logits(expected), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("rslora", "some biases", "dora")])
def test_the_merged_model_and_the_portable_adapter_predict_as_peft_does(model_folder, tmp_path, capsys, name):
    case, base = CASES[name], model_folder(**CASES[name].base)
    adapter = case.adapter(base, tmp_path / "adapter")
    expected = case.oracle(base, adapter)
    assert_same(cases.loaded(cases.export(adapter, quantize=case.quantize)), expected)
    assert_same(
        case.oracle(base, cases.export(adapter, "peft", out=tmp_path / "peft", quantize=case.quantize)), expected
    )
    assert ("vLLM refuses adapters with" in capsys.readouterr().err) == (name != "embedding and head")


@pytest.mark.parametrize("name", ["dora", "dora on conv1d"])
def test_a_merge_that_leaves_out_doras_magnitudes_is_caught(model_folder, tmp_path, monkeypatch, name):
    adapter = CASES[name].adapter(model_folder(**CASES[name].base), tmp_path / "adapter")
    cases.export(adapter, quant="bf16", out=tmp_path / "rounded")
    monkeypatch.setattr(merging.Merge, "_merged", merging.Merge._summed)
    with pytest.raises(TrainingError, match="differs by more than rounding"):
        cases.export(adapter, quant="bf16")


@pytest.mark.parametrize(
    ("name", "cause"), [("dora with ranks that differ", "DoRA"), ("whole tables", "modules_to_save")]
)
def test_a_gguf_adapter_refuses_what_it_cannot_hold(model_folder, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        cases.export(CASES[name].adapter(model_folder(), tmp_path / "adapter"), "gguf-adapter")
