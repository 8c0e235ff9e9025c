import pytest
import safetensors.torch
import torch

from anytune.errors import TrainingError
from anytune.exports.verification import compare, require_exact
from tests import oracle
from tests.exports import cases
from tests.tiers import tiered

QUERY = "model.layers.1.self_attn.q_proj.weight"

pytestmark = pytest.mark.usefixtures("several_blocks")


def merged_tensors(subject):
    return {name: tensor(torch.float32) for name, tensor in subject.merge.tensors().items()}


def compared(subject, tensors, config=None):
    return compare(subject, config or subject.merged_config(), {name: x.clone for name, x in tensors.items()})


@pytest.mark.parametrize(
    ("name", "nf4"),
    tiered([("rslora and patterns", False), ("gpt2", True), ("mixtral", False)], quick=[0], rest="slow"),
)
def test_merged_tensors_are_pefts_and_agree(model_folder, tmp_path, name, nf4):
    base = model_folder(**cases.CASES[name][0])
    subject = cases.subject(cases.adapter(base, tmp_path, **cases.CASES[name][1]), quantize="nf4" if nf4 else "none")
    expected = oracle.adapted_model(base, tmp_path, nf4=nf4).merge_and_unload()
    merged = merged_tensors(subject)
    torch.testing.assert_close(merged, {name: x.data for name, x in expected.named_parameters()}, rtol=0, atol=1e-6)
    require_exact(agreement := compared(subject, merged))
    assert agreement.divergence < 1e-6 < 1e-3 < agreement.base_divergence
    assert agreement.same_token == 1 and agreement.update_kept == pytest.approx(1, abs=1e-4)


@pytest.fixture
def faint(model_folder, tmp_path):
    """An adapter on a tied bf16 base, whose effect on predictions is no more than that of rounding."""
    base = model_folder(dtype=torch.bfloat16, **cases.TIED)
    file = cases.adapter(base, tmp_path, target_modules=["lm_head", "q_proj"]) / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name: x / 100 if "lora_B" in name else x for name, x in tensors.items()}, file)
    subject = cases.subject(tmp_path)
    return subject, merged_tensors(subject), oracle.base_model(base).state_dict()


FAULTS = {
    "dropped": lambda merged, base: base,
    "doubled": lambda merged, base: base + 2 * (merged - base),
    "transposed": lambda merged, base: base + (merged - base).T,
    "permuted": lambda merged, base: base + (merged - base).roll(1, 0),
    "not a number": lambda merged, base: merged.index_fill(0, torch.tensor([3]), torch.nan),
}


def test_rounding_passes_and_each_fault_in_one_faint_matrix_fails(faint):
    subject, merged, base = faint
    rounded = {name: x.bfloat16() for name, x in merged.items()}
    require_exact(honest := compared(subject, rounded))
    assert honest.base_divergence < 1e-4 and honest.update_kept < 0.9
    for fault in FAULTS.values():
        with pytest.raises(TrainingError, match=f"in 1 tensor, such as '{QUERY}', it differs by more than rounding"):
            require_exact(compared(subject, rounded | {QUERY: fault(merged[QUERY], base[QUERY]).bfloat16()}))


def test_the_share_of_the_update_is_measured(faint):
    subject, merged, base = faint
    for share in (0, 2):
        scaled = {name: base[name] + share * (x - base[name]) for name, x in merged.items()}
        assert compared(subject, scaled).update_kept == pytest.approx(share, abs=1e-3)


def test_a_head_left_tied_or_left_out_fails(faint):
    subject, merged, _ = faint
    del merged["lm_head.weight"]
    assert compared(subject, merged, subject.source.config).inexact == ("lm_head.weight",)
    with pytest.raises(TrainingError, match=r"lacks 'lm_head\.weight'"):
        compared(subject, merged)


def test_lost_token_rows_fail(tmp_path):
    base, adapter = cases.with_rows(tmp_path, "some rows")
    subject, embedding = cases.subject(adapter), "model.embed_tokens.weight"
    merged = merged_tensors(subject)
    require_exact(compared(subject, merged))
    merged[embedding][5] = oracle.base_model(base).state_dict()[embedding][5]
    assert compared(subject, merged).inexact == (embedding,)
    with pytest.raises(TrainingError, match="its config says"):
        compared(subject, merged, subject.source.config)


def test_a_wrong_config_fails_though_every_weight_is_right(model_folder, tmp_path):
    subject = cases.subject(cases.adapter(model_folder(), tmp_path))
    config = subject.merged_config()
    config.rope_parameters["rope_theta"] = 100.0
    with pytest.raises(TrainingError, match="nats away"):
        require_exact(compared(subject, merged_tensors(subject), config))
