"""Mixtures of experts against transformers + PEFT, with adapters going both ways."""

import itertools
import json

import pytest
import safetensors.torch
import torch
from peft import PeftModel, get_peft_model_state_dict
from torch.utils._python_dispatch import TorchDispatchMode

import anytune
from anytune.errors import InputError
from anytune.models.network import prepare_network
from anytune.nn import experts as experts_module
from anytune.ops import grouped
from anytune.ops.layout import FlatBatch, Layout
from tests import families, mixtures, multimodal, oracle, tiny
from tests.exports import cases, gguf_cases
from tests.mixtures import MODELS, loaded_by_peft, logits
from tests.parity.compare import assert_learns_alike, prepare
from tests.quantized import save_int8_twin
from tests.tiers import tiered
from tests.tiny import relative_error
from tests.training.test_resume import assert_resumes_to_the_same_bits

pytestmark = pytest.mark.any_device


@pytest.fixture
def own_code(monkeypatch):
    """Gains an entry whenever experts of ours run their own code."""
    calls, own_forward = [], experts_module.FastExperts.own_forward

    def counted(*args, **kwargs):
        calls.append(1)
        return own_forward(*args, **kwargs)

    monkeypatch.setattr(experts_module.FastExperts, "own_forward", counted)
    return calls


def load(name, device, **keys):
    return anytune.load(name, **{"precision": "fp32", "device": str(device)} | keys)[0]


@pytest.mark.parametrize(
    ("name", "quantize"),
    tiered(
        [
            ("qwen3_moe", "none"),
            ("gpt_oss", "nf4"),
            ("mixtral", "nf4"),
            ("gpt_oss", "none"),
            ("qwen2_moe", "none"),
            ("gpt_oss", "int8"),
        ],
        quick=[("gpt_oss", "nf4")],
        slow=[("qwen3_moe", "none"), ("qwen2_moe", "none")],
    ),
)
def test_pefts_adapter_learns_here_as_there(recipe, model_folder, tmp_path, own_code, name, quantize):
    base = model_folder(**MODELS[name])
    adapter = mixtures.adapter(name, base, tmp_path / "adapter")
    ours = prepare(recipe, model=base, init_adapter=adapter, quantize=quantize, max_length=256)
    twin = save_int8_twin(base, tmp_path / "twin") if quantize == "int8" else base
    assert_learns_alike(ours, loaded_by_peft(twin, adapter, nf4=quantize == "nf4"))
    assert ours.plan["experts"].value.startswith("sorted by expert") and not own_code


@pytest.mark.parametrize("name", tiered(["qwen3_moe", "gpt_oss"], quick=["qwen3_moe"]))
def test_changing_one_row_never_changes_anothers_loss(model_folder, tmp_path, device, name):
    """The new row has one token throughout, so it crowds a few experts and moves every other row in their order."""
    model = load(model_folder(**MODELS[name]), device, quantize="nf4")
    with_moved_adapter(model, tmp_path, f"all-linear,experts,{'router' if name == 'gpt_oss' else 'gate'}")
    network, lengths = prepare_network(model), (20, 40, 13)
    assert network.packing == "flat"
    ids, layout = torch.randint(3, tiny.VOCABULARY, (sum(lengths),), device=device), Layout.of(lengths, device)
    rows = torch.arange(len(ids), device=device).split(lengths)
    before, after = (
        [network.summed_loss(FlatBatch(x, layout, row[:-1], x[row[1:]])).item() for row in rows]
        for x in (ids, ids.index_fill(0, rows[1], 7))
    )
    # A matmul's rounding depends on how many rows it has.
    assert after[::2] == pytest.approx(before[::2], rel=1e-6) and after[1] != pytest.approx(before[1], rel=1e-4)


def with_moved_adapter(model, folder, targets):
    for name, matrix in anytune.add_lora(model, rank=3, targets=targets).named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(matrix, std=0.05)
    anytune.save_adapter(model, folder)
    return folder


@pytest.mark.parametrize(
    ("name", "router"), [("qwen3_next", "gate"), ("lfm2_moe", "gate"), ("gemma4 with experts", "router.proj")]
)
@pytest.mark.full
def test_other_families_adapters_learn_in_peft_as_here(recipe, model_folder, tmp_path, device, own_code, name, router):
    base = model_folder(**families.NEWER[name])
    adapter = with_moved_adapter(load(base, device), tmp_path / "adapter", f"all-linear,experts,{router}")
    ours = prepare(recipe, model=base, init_adapter=adapter, quantize="nf4", max_length=256)
    assert_learns_alike(ours, loaded_by_peft(base, adapter, nf4=True))
    assert ours.plan["layers"].value == "fused" and not own_code


@pytest.mark.full
def test_experts_beside_a_tower_go_to_peft_and_into_a_merge(tmp_path, device):
    base = multimodal.save("qwen3_5_moe", tmp_path / "base")
    adapter = with_moved_adapter(model := load(base, device), tmp_path / "adapter", "all-linear,experts,gate")
    theirs = PeftModel.from_pretrained(multimodal.loaded(base), adapter)
    assert get_peft_model_state_dict(theirs).keys() == cases.on_disk(adapter).keys()
    for other in (theirs, multimodal.loaded(cases.export(adapter)), load(adapter, device)):
        assert relative_error(logits(other, multimodal.IDS), logits(model, multimodal.IDS)) < 1e-5


@pytest.mark.slow
def test_the_reference_learns_alike_through_the_experts_own_code(recipe, model_folder, tmp_path, own_code):
    base = model_folder(**MODELS["gpt_oss"])
    adapter = mixtures.adapter("gpt_oss", base, tmp_path / "adapter")
    ours = prepare(recipe, model=base, init_adapter=adapter, quantize="nf4", kernels="reference", max_length=256)
    assert_learns_alike(ours, loaded_by_peft(base, adapter, nf4=True))
    assert ours.plan["experts"].value == "the model's own" and own_code


@pytest.mark.parametrize(
    ("name", "targets", "quantize"),
    [
        pytest.param("qwen3_moe", "all-linear,experts,gate", "nf4", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "all-linear,experts,router", "none", marks=pytest.mark.full),
        pytest.param("mixtral", "experts.down_proj", "none", marks=pytest.mark.full),
        pytest.param("qwen2_moe", "all-linear", "nf4", marks=pytest.mark.full),
    ],
)
def test_peft_and_the_exports_give_a_runs_logits(
    recipe, model_folder, tmp_path, monkeypatch, device, name, targets, quantize
):
    # A stack is then several blocks, and the last is short.
    monkeypatch.setattr("anytune.models.loading.stored._BLOCK_VALUES", 7000)
    base, nf4 = model_folder(**MODELS[name]), quantize == "nf4"
    # Of these, only gpt-oss's router has a bias.
    keys = {"model": base, "bias": "lora_only" if name == "gpt_oss" else "none"}
    run = anytune.train(**recipe | keys, targets=targets, quantize=quantize, dropout=0.1, max_steps=2).path
    ours = logits(model := load(run, device))
    assert relative_error(logits(oracle.base_model(base, nf4=nf4)), ours) > 1e-3
    assert relative_error(logits(theirs := loaded_by_peft(base, run, nf4)), ours) < 1e-5
    assert oracle.trainable(theirs).keys() == oracle.trainable(model).keys()
    assert {x.lora_dropout for x in model.modules() if hasattr(x, "lora_dropout")} <= {0.1}

    merged = cases.export(run, out=tmp_path / "merged")
    assert relative_error(logits(cases.loaded(merged)), ours) < 1e-5
    assert cases.on_disk(merged).keys() == cases.on_disk(base).keys()
    portable = cases.export(run, to="peft", out=tmp_path / "peft")
    assert relative_error(logits(loaded_by_peft(base, portable, nf4)), ours) < 1e-5


@pytest.mark.slow
def test_gguf_takes_adapted_experts_only_merged(tmp_path):
    base = gguf_cases.save_model(tmp_path / "base", **gguf_cases.FAMILIES["mixtral"])
    adapter = mixtures.adapter("mixtral", base, tmp_path / "adapter")
    agreement = gguf_cases.export(adapter, tmp_path / "out", quant="f32").agreement
    assert agreement.divergence < 1e-6 < agreement.base_divergence and agreement.update_kept == pytest.approx(1)
    with pytest.raises(InputError, match="no GGUF adapter for experts"):
        cases.export(adapter, to="gguf-adapter", out=tmp_path / "refused")


@pytest.mark.parametrize("name", tiered(["qwen3_moe", "mixtral", "qwen2_moe"], quick=["qwen3_moe"], slow=["mixtral"]))
def test_all_linear_leaves_experts_and_routers_alone_here_and_in_peft(model_folder, tmp_path, device, name):
    base = model_folder(**MODELS[name])
    anytune.save_adapter(model := anytune.add_lora(load(base, device), rank=2), tmp_path)
    trained = oracle.trainable(loaded_by_peft(base, tmp_path))
    assert trained.keys() == oracle.trainable(model).keys()
    assert not any(".experts." in key or ".gate." in key for key in trained)
    assert any(".mlp." in key for key in trained) == (name != "mixtral")


@pytest.mark.parametrize("name", tiered(["mixtral", "gpt_oss"], quick=["mixtral"]))
def test_an_adapter_of_pefts_is_saved_again_as_it_was(model_folder, tmp_path, device, name):
    base = model_folder(**MODELS[name])
    adapter = mixtures.adapter(name, base, tmp_path / "adapter")
    anytune.save_adapter(load(adapter, device), tmp_path / "again")
    before, after = (cases.on_disk(tmp_path / folder) for folder in ("adapter", "again"))
    assert before.keys() == after.keys() and all(torch.equal(x, after[key]) for key, x in before.items())
    assert torch.equal(logits(loaded_by_peft(base, tmp_path / "again")), logits(loaded_by_peft(base, adapter)))


@pytest.mark.parametrize(
    ("name", "block", "projections"),
    [("mixtral", "block_sparse_moe", ("w1", "w3", "w2")), ("qwen3_moe", "mlp", ("gate_proj", "up_proj", "down_proj"))],
)
def test_an_adapter_with_a_layer_for_each_expert_loads(model_folder, tmp_path, device, name, block, projections):
    """transformers 4 had those, so adding each product to the checkpoint's own tensor gives the expected model."""
    base, tensors = model_folder(**MODELS[name]), {}
    weights, targets = cases.on_disk(base), ["gate", *projections]
    for key, weight in weights.items():
        if f".{block}." in key and key.split(".")[-2] in targets:
            a, b = 0.1 * torch.randn(3, weight.shape[1]), 0.1 * torch.randn(len(weight), 3)
            tensors |= {f"base_model.model.{key[:-7]}.lora_{x}.weight": m for x, m in (("A", a), ("B", b))}
            weights[key] = weight + 7 / 3 * b @ a
    config = {"peft_type": "LORA", "r": 3, "lora_alpha": 7, "target_modules": targets}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    plain = oracle.base_model(base)
    expected = logits(type(plain).from_pretrained(None, config=plain.config, state_dict=weights))
    assert relative_error(logits(anytune.load_adapter(load(base, device), tmp_path)), expected) < 1e-5

    lacking = {key: x for key, x in tensors.items() if f"experts.1.{projections[0]}" not in key}
    safetensors.torch.save_file(lacking, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match=r"adapts '.*experts\.0"):
        anytune.load_adapter(load(base, device), tmp_path)


class _Largest(TorchDispatchMode):
    """The most values in a matrix or stack that any op has made. A kernel's flat work space does not count."""

    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim > 1 and not function.is_view:
            self.values = max(self.values, result.numel())
        return result


def test_speed_up_runs_pefts_expert_adapters_without_a_change_of_a_weight(model_folder, tmp_path, device, own_code):
    base = model_folder(**MODELS["qwen3_moe"] | {"num_experts": 16, "num_hidden_layers": 2})
    adapter, ids = mixtures.adapter("qwen3_moe", base, tmp_path), mixtures.IDS.to(device)
    theirs, ours = (loaded_by_peft(base, adapter).to(device).train() for _ in range(2))
    anytune.speed_up(ours)
    largest = []
    for model in (theirs, ours):
        with _Largest() as seen:
            model(input_ids=ids, labels=ids).loss.backward()
        largest.append(seen.values)
    expected = oracle.trainable(theirs)
    assert all(relative_error(x.grad, expected[name].grad) < 1e-4 for name, x in oracle.trainable(ours).items())
    assert largest[1] < 16 * 32 * 48 < largest[0] and not own_code
    with ours.disable_adapter():
        assert relative_error(logits(ours), logits(oracle.base_model(base))) < 1e-5


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_nf4_experts_take_under_three_tenths_of_bf16(model_folder, device, name):
    base = model_folder(**MODELS[name], dtype=torch.bfloat16)
    state = load(base, device, quantize="nf4").state_dict()
    held = sum(x.untyped_storage().nbytes() for key, x in state.items() if ".experts." in key and "bias" not in key)
    in_bf16 = sum(x.nbytes for key, x in cases.on_disk(base).items() if ".experts." in key and "bias" not in key)
    print(f"{name}: {held / in_bf16:.1%}")
    assert 0.25 < held / in_bf16 < 0.3


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(recipe, model_folder):
    keys = {"model": model_folder(**MODELS["qwen3_moe"]), "targets": "q_proj,experts,gate", "quantize": "nf4"}
    assert_resumes_to_the_same_bits(recipe | keys | {"epochs": 2, "dropout": 0.1}, stops=(2,))


@pytest.mark.parametrize(
    ("name", "precision"),
    tiered(itertools.product(["qwen3_moe", "gpt_oss"], ["bf16", "fp16"]), slow=[("gpt_oss", "fp16")]),
)
def test_16_bits_stay_near(model_folder, tmp_path, device, name, precision):
    """Every token has every expert, since rounding may change a choice among them."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    tiny.skip_unless_supported(device, dtype)
    base = model_folder(**MODELS[name] | {"num_experts_per_tok": 5 if name == "qwen3_moe" else 4})
    adapter = mixtures.adapter(name, base, tmp_path)
    theirs, ours = loaded_by_peft(base, adapter), load(adapter, device, precision=precision).train()
    for model in (theirs, ours):
        model(input_ids=mixtures.IDS.to(model.device), labels=mixtures.IDS.to(model.device)).loss.backward()
    expected = oracle.trainable(theirs)
    errors = [
        relative_error(oracle.laid_out_as(expected[key], x.grad), expected[key].grad)
        for key, x in oracle.trainable(ours).items()
    ]
    assert max(errors) < 30 * torch.finfo(dtype).eps


def test_a_gpu_with_grouped_matmuls_uses_them(device):
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("Triton uses matrix units from Ampere on")
    assert grouped._chosen(device, torch.bfloat16) is grouped.TritonGroupedMatmul
