"""Models that train through their own layers, against transformers + PEFT running each row alone."""

import pytest

from tests import oracle
from tests.parity.compare import assert_learns_alike, prepare
from tests.tiers import tiered
from tests.tiny import own_code_calls

pytestmark = pytest.mark.any_device

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
FAMILIES = {
    "gpt2": NO_DROPOUT | {"head_dim": ..., "num_key_value_heads": ...},
    "gpt_neox": {"head_dim": ..., "num_key_value_heads": ...},
    "opt": {"dropout": 0.0, "ffn_dim": 88, "word_embed_proj_dim": 24, "pad_token_id": 1},
    "olmo": {},
    "vaultgemma": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "cohere": {"logit_scale": 0.5},
}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "quantize"),
    tiered([*((x, "none") for x in FAMILIES), ("gpt2", "nf4"), ("olmo", "nf4")], quick=[("gpt2", "nf4")], rest="slow"),
)
def test_families(recipe, model_folder, tmp_path, family, quantize):
    folder = model_folder(family, **FAMILIES[family])
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    ours = prepare(recipe, model=folder, init_adapter=adapter, quantize=quantize)
    assert_learns_alike(ours, oracle.adapted_model(folder, adapter, nf4=quantize == "nf4"))
    assert (ours.plan["layers"].value, ours.plan["head"].value) == ("the model's own", "fused")
    assert family in ours.plan["layers"].reason
    assert ours.stepper.network.packing == "padded"


@pytest.mark.slow
def test_rows_run_alone_where_rope_depends_on_the_longest(recipe, model_folder, tmp_path):
    rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 500.0}
    folder = model_folder("olmo", max_position_embeddings=32, rope_parameters=rope)
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    ours = prepare(recipe, model=folder, init_adapter=adapter, max_length=256)
    assert_learns_alike(ours, oracle.adapted_model(folder, adapter))
    assert ours.stepper.network.packing == "single"


def test_the_plan_says_so_before_any_weights_load(recipe, model_folder, command):
    planned = command("plan", **recipe | {"model": model_folder("gpt2", **FAMILIES["gpt2"])})
    assert "layers     the model's own  [there are no fused blocks for gpt2]" in planned.out


@pytest.mark.parametrize("quantize", tiered(["none", "nf4"], quick=["nf4"]))
def test_reference_kernels_run_the_models_own_code(recipe, tmp_path, quantize):
    adapter = oracle.save_adapter(recipe["model"], tmp_path / "start")
    ours = prepare(recipe, init_adapter=adapter, kernels="reference", quantize=quantize)
    with own_code_calls(ours.stepper.network.model, "layers.0.mlp", "lm_head") as own_calls:
        assert_learns_alike(ours, oracle.adapted_model(recipe["model"], adapter, nf4=quantize == "nf4"))
    assert len(own_calls) == 2 * len(ours.job.splits.training)
