"""FP8, MXFP4 and 4-bit experts against transformers' and bitsandbytes' own dequantisation."""

import functools
import json

import pytest
import torch

import anytune
from anytune.errors import InputError
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import choose_storage, weights_to_store
from benchmarks import tiny_models
from tests import mixtures, multimodal, oracle, packed
from tests.exports import cases
from tests.mixtures import MODELS, loaded_by_peft, logits
from tests.parity.compare import assert_learns_alike, prepare
from tests.tiers import tiered
from tests.tiny import relative_error

pytestmark = pytest.mark.any_device

FORMS = {
    "fp8 in blocks": (MODELS["qwen3_moe"], packed.save_fp8),
    "fp8 by tensor": ({"family": "mistral"}, functools.partial(packed.save_fp8, block=None)),
    "fp8 by row": (MODELS["mixtral"], packed.save_compressed),
    # The last block of every row and column is short, even where two blocks would divide it evenly.
    "fp8 in short blocks": (MODELS["mixtral"], functools.partial(packed.save_compressed, block=(32, 32))),
    "fp8 in stacks": (MODELS["gpt_oss"], packed.save_fp8_stacks),
    "fbgemm": ({"family": "mistral"}, packed.save_fbgemm),
    "nf4 by expert": (MODELS["mixtral"], packed.save_experts_in_nf4),
    "mxfp4": (MODELS["gpt_oss"] | {"dtype": torch.bfloat16}, packed.save_mxfp4),
}


@pytest.fixture(scope="module")
def checkpoint(model_folder, tmp_path_factory):
    @functools.cache
    def make(form):
        config, save = FORMS[form]
        return save(model_folder(**config), tmp_path_factory.mktemp("packed"))

    return make


@pytest.mark.parametrize("form", tiered(FORMS, quick=["fp8 in blocks", "mxfp4"], rest="slow"))
def test_it_stays_packed_and_predicts_as_its_twin(checkpoint, device, capsys, form):
    folder, twin = checkpoint(form)
    expected = logits(oracle.base_model(twin))
    capsys.readouterr()
    model, _ = anytune.load(folder, precision="fp32", device=str(device))
    assert relative_error(logits(model), expected) < 1e-5
    assert "of its checkpoint" not in (said := capsys.readouterr().err) and "decoded" not in said

    source = find_model(str(folder))
    storage = choose_storage(source, meta_model := source.meta_model(), device, torch.float32, "none")
    weights = {name: model.get_parameter(name) for name in weights_to_store(meta_model)}
    skips_attention = form in ("mxfp4", "fp8 in stacks", "fbgemm")
    assert all((x.dtype != torch.uint8) == (skips_attention and "self_attn" in name) for name, x in weights.items())
    held = sum(x.nbytes for x in weights.values()) + sum(
        x.nbytes for k, x in model.named_buffers() if k.endswith("scales")
    )
    assert storage.linear_bytes(meta_model) + sum(storage.expert_bytes(meta_model).values()) == pytest.approx(
        held, rel=1e-3
    )


@pytest.mark.parametrize(
    ("form", "name"), tiered([("fp8 in blocks", "qwen3_moe"), ("mxfp4", "gpt_oss")], slow=[("mxfp4", "gpt_oss")])
)
def test_it_learns_and_merges_as_its_twin(recipe, checkpoint, tmp_path, device, form, name):
    folder, twin = checkpoint(form)
    adapter = mixtures.adapter(name, twin, tmp_path / "adapter")
    expected = logits(theirs := loaded_by_peft(twin, adapter))
    ours = prepare(recipe, model=folder, init_adapter=adapter, max_length=256)
    assert_learns_alike(ours, theirs)
    assert ours.plan["weights"].value.startswith("bf16 and mxfp4" if form == "mxfp4" else "fp8")
    assert device.type != "cpu" or form == "mxfp4" or ours.plan["experts"].value.endswith("for each expert")

    merged = cases.export(adapter, base=folder, quant="f32")
    assert relative_error(logits(cases.loaded(merged)), expected) < 1e-5
    assert cases.on_disk(merged).keys() == cases.on_disk(twin).keys()


@pytest.mark.parametrize("kind", ["mistral3", "qwen3_vl_moe"])
@pytest.mark.full
def test_fp8_beside_a_tower_stays_packed(tmp_path, device, kind):
    model = tiny_models.save_tiny(kind, plain := tmp_path / "plain")
    if kind == "mistral3":
        folder, twin = packed.save_fp8_beside_tower(plain, tmp_path)
    else:
        # Its stacks are published the other way round, and transformers turns them.
        model.save_pretrained(plain, save_original_format=False)
        folder, twin = packed.save_fp8_stacks(plain, tmp_path, is_transposed=True)
    ours, _ = anytune.load(folder, precision="fp32", device=str(device))
    assert all(x.dtype == torch.uint8 for name, x in ours.named_parameters() if ".mlp." in name and "_proj" in name)
    assert relative_error(logits(ours, multimodal.IDS), multimodal.logits(multimodal.loaded(twin))) < 1e-5


def _without(ending):
    return lambda tensors: {key: x for key, x in tensors.items() if not key.endswith(ending)}


def _changed(ending, change):
    return lambda tensors: {key: change(x) if key.endswith(ending) else x for key, x in tensors.items()}


@pytest.mark.parametrize(
    ("form", "damage", "message"),
    [
        ("fp8 in blocks", _without("experts.3.up_proj.weight_scale_inv"), "in FP8, but no scales"),
        ("fp8 in blocks", _without("0.self_attn.q_proj.weight"), "its weight is missing"),
        ("fp8 in blocks", _changed("o_proj.weight_scale_inv", lambda x: x[:2]), "do not suit its shape"),
        ("fp8 in blocks", _changed("1.down_proj.weight_scale_inv", lambda x: x / 0), "not finite"),
        ("fp8 by row", _changed("k_proj.weight", lambda x: x.view(torch.int8)), "not in FP8"),
        ("mxfp4", _without("down_proj_scales"), "its scales is missing"),
        ("mxfp4", _changed("down_proj_blocks", lambda x: x[:, 1:]), "do not suit its scales"),
        ("mxfp4", _changed("up_proj_scales", lambda x: x | 255), "not a number"),
    ],
)
def test_damage_is_named(checkpoint, tmp_path, form, damage, message):
    folder, _ = checkpoint(form)
    config = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    damaged = packed.rewrite(folder, tmp_path / "model", damage(packed.tensors_of(folder)), config)
    with pytest.raises(InputError, match=message):
        anytune.load(damaged, device="cpu")
