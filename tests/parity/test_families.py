"""Each family through the fused blocks, against transformers + PEFT running each row alone."""

import random

import pytest
import torch
from transformers import CONFIG_MAPPING

import anytune
from anytune.models import families, gguf_families
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.models.rotary import angles_of
from anytune.nn.attention import Heads
from anytune.nn.instances import class_name
from anytune.nn.stream import Norm
from tests import oracle, seeing, tiny
from tests.exports import gguf_cases, image_cases
from tests.families import FUSED, NEWER, OWN_CODE, TARGETS, long_rope
from tests.parity.compare import GRADIENT_TOLERANCE, assert_learns_alike
from tests.parity.test_same_gradients import (
    LEVELS,
    SOME,
    assert_gradient_is_slope,
    check_trees,
    expected_of,
    pair,
    worst_error,
)
from tests.tiers import tiered
from tests.tiny import WORDS, own_code_calls, random_tree, relative_error
from tests.toolkit.common import TOLERANCES, token_ids

pytestmark = pytest.mark.any_device


def fused_pair(recipe, folder, tmp_path, targets=TARGETS, **keys):
    ours, theirs = pair(recipe, folder, tmp_path, targets, **keys)
    assert [(ours.plan[x].value, ours.plan[x].reason) for x in ("layers", "head")] == [("fused", "")] * 2
    return ours, theirs


def test_every_described_family_is_tested_here_and_in_llama_cpp(seeing_folder):
    decoders = {class_name(tiny.model(**config).get_decoder()) for config in (FUSED | NEWER).values()}
    # The decoders that come only beside a vision tower are in test_images.py.
    decoders |= {class_name(seeing.loaded(seeing_folder(x)).get_decoder()) for x in seeing.KINDS if "qwen" in x}
    assert decoders == {f"transformers.models.{x}" for x in families._FAMILIES if x.partition(".")[0] in CONFIG_MAPPING}
    in_llama_cpp = {config["family"] for config in gguf_cases.FAMILIES.values()}
    in_llama_cpp |= {f"{x}_text" for x in image_cases.FOR_LLAMA_CPP if "_vl" in x}
    assert in_llama_cpp == set(gguf_families.FAMILIES)


@pytest.mark.parametrize("name", tiered(FUSED, quick=["llama", "gemma3"], rest="slow"))
def test_loss_and_gradients_with_and_without_sharing_and_recomputation(recipe, model_folder, tmp_path, name):
    ours, theirs = fused_pair(recipe, model_folder(**FUSED[name]), tmp_path)
    assert ours.plan["sharing"].reason != "its RoPE depends on a row's length"
    with own_code_calls(ours.stepper.network.model, *OWN_CODE) as own_calls:
        assert_learns_alike(ours, theirs)
        assert check_trees(ours, theirs, [0], SOME[::2])["cached"]
    assert own_calls == []


@pytest.mark.parametrize("name", tiered(FUSED, slow=["gemma3 with vision", "phi3"]))
def test_peft_reads_the_adapter_of_a_run(recipe, model_folder, name):
    """The other direction starts each test above."""
    folder, ids = model_folder(**FUSED[name]), token_ids(1, 20)
    run = anytune.train(**recipe | {"model": folder, "max_steps": 1, "lr": 0.05, "warmup_steps": 0})
    model, _ = anytune.load(run.path, precision="fp32", device="cpu")
    with torch.no_grad(), own_code_calls(model, "self_attn") as own_calls:
        ours, theirs = (
            x(input_ids=ids, use_cache=False).logits for x in (model, oracle.adapted_model(folder, run.path))
        )
        assert relative_error(ours, theirs) < 1e-5 < relative_error(ours, oracle.base_model(folder)(ids).logits) / 1000
    assert own_calls == []


@pytest.mark.slow
def test_long_rope_is_chosen_for_each_row(recipe, model_folder, tmp_path):
    ours, theirs = fused_pair(recipe, model_folder(**long_rope(32)), tmp_path)
    assert {len(row) > 32 for row in ours.steps[0]} == {True, False}
    assert_learns_alike(ours, theirs)
    assert ours.plan["sharing"].reason == "its RoPE depends on a row's length"


@pytest.mark.parametrize(("kind", "context"), tiered([("dynamic", 32), ("yarn", 256)], slow=[("dynamic", 32)]))
def test_each_type_of_layer_follows_its_own_rope(recipe, model_folder, tmp_path, kind, context):
    config = FUSED["gemma3"]
    scaled = {"rope_type": kind, "rope_theta": 900.0, "factor": 4.0}
    ropes = config["rope_parameters"] | {"full_attention": scaled}
    folder = model_folder(**config | {"rope_parameters": ropes, "max_position_embeddings": context})
    assert_learns_alike(*fused_pair(recipe, folder, tmp_path))


@pytest.mark.parametrize("name", tiered(["gemma2", "gemma3", "granite"], slow=["gemma2"]))
def test_a_16_bit_checkpoint_is_scaled_in_fp32(recipe, model_folder, tmp_path, name):
    assert_learns_alike(*fused_pair(recipe, model_folder(dtype=torch.bfloat16, **FUSED[name]), tmp_path))


@pytest.mark.parametrize("level", tiered(["nothing", "tiles"], slow=["tiles"]))
def test_residual_dropout_is_drawn_again_as_forward_drew_it(recipe, model_folder, tmp_path, level):
    ours, _ = fused_pair(recipe, model_folder("phi3", resid_pdrop=0.3), tmp_path, dropout=0.2)
    assert_gradient_is_slope(ours, level)


FAULTS = {
    "a layer without RoPE": ("smollm3", "models.fused.self_test.angles_of", lambda *_: None),
    "a norm's offset": ("gemma", "models.fused.reading.Norm", lambda weight, eps, _: Norm(weight, eps)),
    "the embedding's multiplier": ("granite", "models.fused.self_test.start_stream", lambda _, __, x, dtype: x),
    "the soft cap": ("gemma2", "models.families.Family.cap", lambda *_: None),
    "the norms of heads": ("qwen3", "models.fused.layer.Heads", lambda counts, width, *_: Heads(counts, width)),
    "a later layer's RoPE": (
        "gemma3",
        "models.fused.self_test.angles_of",
        lambda rotary, _, layout: angles_of(rotary, "sliding_attention", layout),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_test_notices_a_wrong_option(model_folder, monkeypatch, fault):
    name, target, wrong = FAULTS[fault]
    monkeypatch.setattr(f"anytune.{target}", wrong)
    network = prepare_network(
        load_model(find_model(str(model_folder(**FUSED[name]))), Storage(torch.device("cpu"), torch.float32))
    )
    assert network.packing == "padded" and "its results differ" in network.layers_reason


def with_a_large_stream(folder):
    """As in the real Gemma 3, the norms after each block have weights in the thousands."""
    model = tiny.model(**FUSED["gemma3"])
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight.data.fill_(3e4)
        layer.post_feedforward_layernorm.weight.data.fill_(3e4)
    model.half().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    assert not oracle.base_model(folder, torch.float16)(token_ids(1, 9)).logits.isfinite().all()
    return folder


@pytest.mark.slow
def test_gemma_3_trains_in_fp16_though_its_stream_overflows_it(recipe, tmp_path):
    ours, theirs = fused_pair(recipe, with_a_large_stream(tmp_path / "model"), tmp_path, precision="fp16")
    rows = random_tree(random.Random(0))
    expected = expected_of(theirs, rows)
    for _, level, limits in SOME[::2]:
        ours.replan(limits=limits, recompute=LEVELS[level])
        assert worst_error(ours, rows, expected, loss_tolerance=5e-3) < TOLERANCES["fp16"]
    assert ours.stepper.network.dtype == torch.float16


@pytest.mark.parametrize("name", tiered(FUSED, slow=["phi3"]))
def test_nf4(recipe, model_folder, tmp_path, name):
    ours, theirs = fused_pair(recipe, model_folder(**FUSED[name]), tmp_path, quantize="nf4")
    assert ours.plan["weights"].value.startswith("nf4,") and check_trees(ours, theirs, [0], SOME)["cached"]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.full
def test_16_bit_error_is_at_most_one_and_a_half_times_pefts(recipe, model_folder, tmp_path, name, precision, dtype):
    tiny.skip_unless_supported(torch.device(recipe["device"]), dtype)
    folder = model_folder(dtype=dtype, **FUSED[name])
    ours, exact = fused_pair(recipe, folder, tmp_path, precision=precision)
    rows, narrow = ours.job.splits.training, oracle.adapted_model(folder, tmp_path / "start", dtype)
    (oracle.mean_loss(narrow, rows) * 1024).backward()
    ours.step(1, rows, lr=0.0)
    _, expected = expected_of(exact, rows)
    by_peft = {name: parameter.grad / 1024 for name, parameter in oracle.trainable(narrow).items()}
    joined = [torch.cat([x[name].flatten().cpu() for name in expected]) for x in (ours.gradients(), by_peft, expected)]
    ratio = relative_error(joined[0], joined[2]) / relative_error(joined[1], joined[2])
    print(f"our error over PEFT's: {ratio:.2f}")
    assert ratio <= 1.5


@pytest.mark.parametrize(
    ("name", "kernels"),
    tiered(
        [("gemma3", "triton"), ("phi4", "triton"), ("gemma2", "none"), ("olmo2", "none"), ("phi4", "none")],
        slow=[("gemma2", "none")],
    ),
)
def test_other_back_ends(recipe, model_folder, tmp_path, use_kernels, name, kernels):
    use_kernels(kernels)
    # The interpreter takes a tenth of a second for each token.
    data = [{"text": " ".join(WORDS[:length])} for length in (10, 2)]
    ours, theirs = fused_pair(recipe, model_folder(**FUSED[name]), tmp_path, data=data)
    assert ("Triton" in ours.plan["kernels"].value) == (kernels == "triton")
    assert ours.plan["attention"].value == ("tiled" if name == "gemma2" else "SDPA")
    assert worst_error(ours, ours.steps[0], expected_of(theirs, ours.steps[0])) <= GRADIENT_TOLERANCE
