"""Checkpoints that bitsandbytes saved, against what it decodes them to."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import anytune
from anytune import InputError
from anytune.models.linears import decoder_linears, is_transposed
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.nn.linear import QuantizedLinear
from tests import oracle
from tests.exports import cases
from tests.parity.compare import assert_learns_alike, prepare
from tests.quantized import save_four_bit
from tests.tiers import tiered

CPU = torch.device("cpu")
# As in Unsloth's dynamic checkpoints: a whole MLP, and one of three projections that are multiplied together.
DYNAMIC = ["lm_head", "multi_modal_projector", "model.layers.1.mlp", "model.layers.0.self_attn.k_proj"]
# The model's config, and how it is quantised.
FORMS = {
    "nf4": ({}, {}),
    "fp4 with plain scales": ({"dtype": torch.float16}, {"kind": "fp4", "nested": False}),
    "skip list in shards": ({"dtype": torch.bfloat16}, {"skipped": DYNAMIC, "shard": "3KB"}),
    "bytes stored as bf16": ({"family": "qwen2", **cases.TIED}, {"storage": "bfloat16"}),
    "blocks of 32": ({}, {"block": 32, "nested": False}),
    "blocks of 256": ({}, {"block": 256, "kind": "fp4"}),
    "quantised head": ({"dtype": torch.bfloat16}, {"skipped": ["v_proj"]}),
    "gpt2": (cases.GPT2, {}),
}


@pytest.fixture(scope="module")
def saved(model_folder, tmp_path_factory):
    made = {}

    def make(form):
        if form not in made:
            config, options = FORMS[form]
            made[form] = save_four_bit(model_folder(**config), tmp_path_factory.mktemp("four-bit"), **options)
        return made[form]

    return make


def load(folder, quantize="none"):
    source = find_model(str(folder))
    return load_model(source, Storage.of(source, CPU, torch.float32, quantize))


@pytest.mark.parametrize(
    "form", tiered(FORMS, quick=["nf4", "fp4 with plain scales", "skip list in shards"], rest="slow")
)
def test_weights_keep_their_bytes_and_decode_to_the_same_values(saved, form):
    folder, twin = saved(form)
    model, expected = load(folder), oracle.base_model(twin)
    stored = {k: x for file in folder.glob("*.safetensors") for k, x in safetensors.torch.load_file(file).items()}
    for name, linear in decoder_linears(model).items():
        theirs = expected.get_submodule(name)
        weight = theirs.weight.T if is_transposed(theirs) else theirs.weight
        assert isinstance(linear, QuantizedLinear) == (f"{name}.weight.absmax" in stored)
        if isinstance(linear, QuantizedLinear):
            assert torch.equal(linear.weight, stored[f"{name}.weight"].view(torch.uint8).view(-1, 1))
            for reference in (False, True):
                assert torch.equal(linear.base_weight().decode_into(torch.empty(weight.shape), reference), weight)
    torch.testing.assert_close(cases.logits(model), cases.logits(expected), rtol=1e-4, atol=1e-4)
    # Only a tensor's own state gives its block size, and the plan reads none.
    if "blocks" not in form:
        source = find_model(str(folder))
        held = [x for linear in decoder_linears(model).values() for x in linear.state_dict().values()]
        size = sum(x.nbytes for x in held if x.dim() == 2 or not x.is_floating_point())
        tables = sum(isinstance(x, QuantizedLinear) for x in model.modules()) * 4 * (16 + 256)
        planned = Storage.of(source, CPU, torch.float32, "none").linear_bytes(source.meta_model())
        assert planned == pytest.approx(size - tables, rel=0.005)


@pytest.mark.parametrize(
    ("form", "stored"),
    tiered(
        [("fp4 with plain scales", "fp4"), ("skip list in shards", "bf16 and nf4")],
        slow=[("skip list in shards", "bf16 and nf4")],
    ),
)
def test_it_learns_as_peft_does_on_the_fused_path(saved, recipe, tmp_path, form, stored):
    folder, twin = saved(form)
    adapter = oracle.save_adapter(twin, tmp_path / "adapter")
    ours = prepare(recipe, model=folder, init_adapter=adapter)
    assert ours.plan["layers"].value == "fused" and ours.plan["weights"].value.startswith(f"{stored}, ")
    assert_learns_alike(ours, oracle.adapted_model(twin, adapter))


@pytest.mark.parametrize("form", tiered(["skip list in shards", "quantised head", "gpt2"], slow=["quantised head"]))
def test_a_merged_export_is_a_plain_model_of_the_decoded_weights(saved, tmp_path, form):
    folder, twin = saved(form)
    adapter = cases.adapter(twin, tmp_path / "adapter")
    cases.export(adapter, base=folder, quant="f32")
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_bytes())
    expected = cases.logits(oracle.adapted_model(twin, adapter))
    torch.testing.assert_close(cases.logits(cases.loaded(tmp_path / "out")), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.full
def test_every_command_keeps_the_checkpoints_format(saved, recipe, command, tmp_path):
    (folder, twin), run = saved("fp4 with plain scales"), recipe["out"]
    told = command("train", **recipe | {"model": folder, "quantize": "nf4", "max_steps": 1})
    assert told.code == 0 and told.err.count("quantize is 'nf4', but") == 1 and "already in FP4" in told.err
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", bare)
    assert "fp4, " in command("plan", model=bare).out
    for kind in ("peft", "gguf", "gguf-adapter"):
        assert command("export", run, to=kind, out=tmp_path / kind).code == 0
    assert command("chat", tmp_path / "peft", prompt="north", max_new_tokens=2).code == 0
    keys = {"data": recipe["data"], "precision": "fp32", "device": "cpu"}
    ours, theirs = (json.loads(command("eval", run, "--json", model=x, **keys).out)["loss"] for x in (folder, twin))
    assert ours == pytest.approx(theirs, abs=1e-5)


def test_casting_the_model_rounds_no_scale(saved):
    model = anytune.load(saved("blocks of 32")[0], device="cpu", precision="fp32")[0]
    layer = model.model.layers[0].mlp.up_proj
    before = layer.base_weight().decode_into(torch.empty(88, 48))
    model.to(torch.bfloat16)
    assert torch.equal(layer.base_weight().decode_into(torch.empty(88, 48)), before)


@pytest.mark.slow
def test_it_loads_where_bitsandbytes_cannot_be_imported(saved, tmp_path):
    folder, twin = saved("skip list in shards")
    (tmp_path / "bitsandbytes.py").write_text("raise ImportError('not installed')", encoding="utf-8")
    script = (
        "import sys, torch, anytune; model, _ = anytune.load(sys.argv[1], device='cpu', precision='fp32');"
        "torch.save(model(torch.arange(9)[None]).logits, sys.argv[2])"
    )
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    arguments = [sys.executable, "-c", script, folder, tmp_path / "logits.pt"]
    subprocess.run(arguments, check=True, env=os.environ | {"PYTHONPATH": path})
    expected = oracle.base_model(twin)(torch.arange(9)[None]).logits
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("part", ["", ".absmax", ".nested_absmax", ".quant_map", ".quant_state.bitsandbytes__nf4"])
@pytest.mark.parametrize("fault", ["missing", "short"])
def test_a_damaged_part_never_reaches_a_kernel(saved, tmp_path, part, fault):
    folder, name = shutil.copytree(saved("nf4")[0], tmp_path / "model"), "model.layers.1.mlp.up_proj.weight"
    tensors = safetensors.torch.load_file(saved("nf4")[0] / "model.safetensors")
    short = tensors.pop(name + part)[1:].clone()
    safetensors.torch.save_file(
        tensors | {name + part: short} if fault == "short" else tensors, folder / "model.safetensors"
    )
    with pytest.raises(InputError, match=f"'{name}' in .* is damaged"):
        load(folder)


def test_a_config_that_disagrees_with_its_weights(saved, tmp_path, capsys):
    (folder, twin), plain, packed = saved("nf4"), tmp_path / "plain", tmp_path / "packed"
    shutil.copy(folder / "config.json", shutil.copytree(twin, plain))
    with pytest.raises(InputError, match="none of its weights is"):
        load(plain)
    shutil.copy(twin / "config.json", shutil.copytree(folder, packed))
    torch.testing.assert_close(cases.logits(load(packed)), cases.logits(oracle.base_model(twin)), rtol=1e-4, atol=1e-4)
    assert "14 4-bit weights of the checkpoint" in capsys.readouterr().err
