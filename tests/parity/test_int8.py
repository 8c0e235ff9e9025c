"""The int8 base against bitsandbytes' and torch's quantisers, and against PEFT on the rounded weights."""

import pytest
import torch
from bitsandbytes import functional

import anytune
from anytune.models.linears import decoder_linears
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.ops.quantized import int8_quantize
from tests import oracle
from tests.exports import cases
from tests.parity.compare import assert_learns_alike, prepare
from tests.quantized import save_int8_twin

GPT2 = cases.GPT2 | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (7, 65), (1030, 1021)], ids=str)
def test_each_value_gets_its_nearest_level(shape, dtype):
    draw = torch.Generator().manual_seed(0)
    weight = (torch.randn(shape, generator=draw) * torch.rand(shape[0], 1, generator=draw)).to(dtype)
    ours, (codes, largest, _) = int8_quantize(weight), functional.int8_vectorwise_quant(weight.float())
    torch.testing.assert_close(ours.scales * 127, largest, rtol=1e-6, atol=0)
    # The two may part only where a value lies halfway between levels.
    levels = weight.double() / largest[:, None] * 127
    assert ((ours.packed.view(shape) == codes) | ((levels % 1 - 0.5).abs() < 1e-4)).all()
    assert ((ours.decode_into(torch.empty(shape)) - weight).abs() <= ours.scales[:, None] * 0.5001).all()


def test_a_row_of_zeros_decodes_exactly():
    assert not int8_quantize(torch.zeros(3, 5)).decode_into(torch.ones(3, 5)).any()


@pytest.mark.parametrize(
    ("config", "kernels", "layers"),
    [
        pytest.param({}, "C", "fused", id="llama", marks=pytest.mark.slow),
        pytest.param({}, "none", "fused", id="llama without kernels", marks=pytest.mark.full),
        pytest.param(GPT2, "C", "the model's own", id="gpt2", marks=pytest.mark.full),
    ],
)
def test_it_learns_as_peft_does_on_the_rounded_weights(
    model_folder, recipe, tmp_path, use_kernels, config, kernels, layers
):
    if kernels == "none":
        use_kernels("none")
    twin = save_int8_twin(model_folder(**config), tmp_path / "twin")
    adapter = cases.adapter(twin, tmp_path / "adapter")
    ours = prepare(recipe, model=model_folder(**config), quantize="int8", init_adapter=adapter)
    assert ours.plan["layers"].value == layers and ours.plan["weights"].value.startswith("int8, ")
    assert_learns_alike(ours, oracle.adapted_model(twin, adapter))


@pytest.mark.slow
def test_a_run_is_loaded_planned_and_exported_on_its_int8_base(recipe, command, tmp_path):
    anytune.train(**recipe, quantize="int8", max_steps=2)
    run, twin = recipe["out"], save_int8_twin(recipe["model"], tmp_path / "twin")
    expected = cases.logits(oracle.adapted_model(twin, run))
    model = anytune.load(run, device="cpu", precision="fp32")[0]
    cases.export(run)
    for actual in (model, cases.loaded(tmp_path / "out")):
        torch.testing.assert_close(cases.logits(actual), expected, rtol=1e-4, atol=1e-4)
    assert "its INT8 ones, decoded" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert "int8, " in command("plan", model=recipe["model"], quantize="int8").out
    source = find_model(str(recipe["model"]))
    held = sum(x.weight.nbytes + x.scales.nbytes for x in decoder_linears(model).values())
    assert Storage.of(source, torch.device("cpu"), torch.float32, "int8").linear_bytes(source.meta_model()) == held
