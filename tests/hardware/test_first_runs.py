"""Facts of GPUs and their systems that would spoil a first run, each with a stand-in for what torch reports."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import anytune
from anytune.data import collating
from anytune.data.batching import Limits, Packing
from anytune.data.examples import Example, Units
from anytune.hardware import allocator, memory, self_tests
from anytune.hardware import device as devices
from anytune.hardware.device import describe, device_from_report
from anytune.hardware.memory import free_memory_on
from anytune.hardware.selection import PROFILES
from anytune.inference.engine.rows import Request
from anytune.models import own_layers
from anytune.ops.attend import rows
from anytune.ops.attend.plain import Scoring, sdpa_attention
from anytune.ops.layout import Layout
from tests import oracle, stand_ins
from tests.families import NEWER
from tests.inference.engines import Opened, requests
from tests.parity.compare import assert_learns_alike, prepare
from tests.tiny import relative_error

GIB, CPU = 1 << 30, torch.device("cpu")


def present(profile, **changes):
    report = dataclasses.replace(PROFILES[profile], **changes)
    return device_from_report(report, torch.device(report.kind, 0), present=True)


@pytest.fixture
def card(monkeypatch):
    """torch's module for a GPU on which 1 GiB is allocated and 6 GiB are free, in a job with 40 of 64 GiB free."""
    card = SimpleNamespace(fraction=1.0, settings=[], mem_get_info=lambda _: (6 * GIB, 0))
    card.memory_allocated = card.memory_reserved = card.max_memory_allocated = lambda _: GIB
    card.get_per_process_memory_fraction = lambda _: card.fraction
    card.set_per_process_memory_fraction = lambda fraction, _: setattr(card, "fraction", fraction)
    monkeypatch.setattr(torch, "get_device_module", lambda _: card)
    monkeypatch.setattr(allocator, "set_allocator_settings", card.settings.append)
    monkeypatch.setattr(self_tests, "why_fails", lambda *_: "")
    monkeypatch.setattr(memory, "_host_limits", lambda: [(256 * GIB, 30 * GIB), (64 * GIB, 24 * GIB)])
    for name in allocator._SETTINGS_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return card


def test_a_self_test_has_exact_fp32_in_a_container_that_forces_tf32():
    def precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cuda.matmul.allow_tf32

    before = torch.get_float32_matmul_precision()
    # As TORCH_ALLOW_TF32_CUBLAS_OVERRIDE does.
    torch.set_float32_matmul_precision("high")
    try:
        assert self_tests.attempt(precisions).value == ("ieee", False)
        assert precisions() == ("tf32", True)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("profile", ["rtx4090", "rtx4090-windows", "rx7900xt", "arc-b580"])
@pytest.mark.parametrize("limit", [None, 4 * GIB])
def test_the_allocator_is_capped_with_or_without_a_limit(card, profile, limit):
    device = present(profile)
    free = free_memory_on(device, limit)
    with allocator.tuned_allocator(device, free):
        cap = card.fraction * device.memory_bytes - GIB
    assert free.usable_bytes < cap <= min(6 * GIB, limit or 6 * GIB) and card.fraction == 1


@pytest.mark.parametrize(
    ("profile", "obstacle"),
    [("h100", None), ("h100", "own settings"), ("h100", "self-test"), ("rtx4090-windows", "system")],
)
def test_segments_expand_where_they_can(card, monkeypatch, profile, obstacle):
    if obstacle == "own settings":
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64")
    monkeypatch.setattr(self_tests, "why_fails", lambda *_: "it raised" * (obstacle == "self-test"))
    with allocator.tuned_allocator(device := present(profile), free_memory_on(device, None)):
        assert card.settings == ["expandable_segments:True"] * (obstacle is None)
    assert card.settings[1:] == ["expandable_segments:False"] * (obstacle is None)


@pytest.mark.any_device
def test_the_self_test_of_segments_passes_on_nvidia_under_linux(device):
    if (describe(device).vendor, describe(device).system, device.type) != ("nvidia", "Linux", "cuda"):
        pytest.skip("only there are segments made to expand")
    assert allocator._may_expand_segments(describe(device))


def test_unified_memory_is_the_hosts(card, monkeypatch):
    stand_ins.gpu(monkeypatch, "NVIDIA GB10", (12, 1))
    vars(torch.cuda.get_device_properties(0)).update(is_integrated=True, total_memory=64 * GIB)
    device = describe(torch.device("cuda:0"))
    assert memory.free_bytes(device) == 40 * GIB and not device.has_own_memory


def test_a_device_that_cannot_report_its_free_memory_has_all_that_this_process_does_not_hold(card):
    def cannot(_):
        raise RuntimeError("The device doesn't support querying the available free memory")

    card.mem_get_info = cannot
    assert memory.free_bytes(present("arc-b580")) == 11 * GIB


@pytest.mark.parametrize(("profile", "ranks", "exists"), [("rtx4090", 2, 24), ("cpu-avx2", 1, 64), ("cpu-avx2", 2, 32)])
def test_a_memory_limit_is_believed_up_to_the_memory_that_exists(card, profile, ranks, exists):
    believed, too_much = (free_memory_on(present(profile), size * GIB, ranks) for size in (exists - 1, exists + 1))
    assert believed.limit_bytes == (exists - 1) * GIB > believed.most_bytes and believed.is_requested
    assert too_much.limit_bytes == too_much.most_bytes and not too_much.is_requested


@pytest.fixture
def sdpa_calls(monkeypatch):
    """For each call of SDPA, the shapes of its queries and keys, and whether cuDNN could have served it."""
    calls, sdpa = [], F.scaled_dot_product_attention

    def noted(q, k, *args, **kwargs):
        calls.append((q.shape, k.shape, torch.backends.cuda.cudnn_sdp_enabled()))
        return sdpa(q, k, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    return calls


def random_batches(packing):
    draw = random.Random(0)
    for _ in range(200):
        ids = [[row + 1] * draw.randint(100, 400) for row in range(4)]
        units = Units([Example("", row, row) for row in ids])
        yield from (batch.tensors for batch in collating.lay_out(units, Packing(packing), Limits(4096), CPU))


def test_an_apple_gpu_meets_few_shapes(monkeypatch):
    for module in (collating, rows):
        monkeypatch.setattr(module, "describe", lambda _: present("apple-m2"))
    batches = list(random_batches("flat"))
    assert len({len(x.input_ids) for x in batches}) <= 16 and len({len(x.labels) for x in batches}) <= 16
    # The multiples of 16 up to 256, and of 32 up to 416.
    assert len({keys for x in batches for _, keys in rows.row_batches(x.layout).key_shapes}) <= 21
    # All the sizes up to 1,600.
    assert len({len(x.labels) for x in random_batches("padded")}) <= 37


@pytest.mark.parametrize(("profile", "rounds"), [("h100", True), ("b200", True), ("apple-m2", True), ("t4", False)])
def test_a_models_own_attention_meets_few_widths_where_each_is_compiled(monkeypatch, profile, rounds):
    monkeypatch.setattr(own_layers, "describe", lambda _: present(profile))
    config = SimpleNamespace(model_type="olmo", max_position_embeddings=405)
    config.get_text_config = lambda decoder: config
    inputs = (own_layers.padded_inputs(SimpleNamespace(config=config), x, True) for x in random_batches("padded"))
    widths = {arguments["input_ids"].shape[1] for arguments, _ in inputs}
    assert (len(widths) <= 20) == rounds and max(widths) <= 405


@pytest.mark.parametrize(("family", "fused_head"), [("llama", True), ("olmo", True), ("olmo", False)])
def test_rounded_shapes_learn_the_same(recipe, model_folder, tmp_path, monkeypatch, family, fused_head):
    monkeypatch.setattr(devices.Device, "compiles_each_shape", True)
    if not fused_head:
        monkeypatch.setattr(own_layers, "probe_head", lambda _: (None, "its logits are its own"))
    adapter = oracle.save_adapter(folder := model_folder(family), tmp_path / "start")
    assert_learns_alike(prepare(recipe, model=folder, init_adapter=adapter), oracle.adapted_model(folder, adapter))


def test_logprobs_rounds_its_widths_too(model_folder, monkeypatch):
    model, _ = anytune.load(model_folder("olmo"), device="cpu", precision="fp32")
    batches = [[list(range(3, length)), [5, 6, 7]] for length in range(24, 34)]
    expected, widths = [torch.cat(anytune.logprobs(model, ids, ids)) for ids in batches], set()
    monkeypatch.setattr(devices.Device, "compiles_each_shape", True)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: widths.add(x[0].shape[1]))
    torch.testing.assert_close([torch.cat(anytune.logprobs(model, ids, ids)) for ids in batches], expected)
    assert widths == {32}


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_generation_through_a_models_own_layers_leaves_cudnn_out(model_folder, sdpa_calls, kernels):
    engine = Opened(model_folder("olmo"), kernels=kernels).engine()
    sdpa_calls.clear()
    list(engine.completions(requests()))
    assert {may_use for *_, may_use in sdpa_calls} == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("config", [{}, NEWER["qwen3_5"]], ids=["llama", "hybrid"])
def test_generation_meets_few_shapes_on_an_apple_gpu_and_gives_the_same(model_folder, monkeypatch, config):
    opened, sizes = Opened(model_folder(**config)), set()
    asked = [Request(list(range(length, 2 * length)), 3) for length in range(17, 48)]
    expected = [opened.complete([request])[0].ids for request in asked]
    monkeypatch.setattr(devices.Device, "compiles_each_shape", True)
    opened.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.add(len(x[0])))
    assert [opened.complete([request])[0].ids for request in asked] == expected and sizes == {1, 32, 48}


def test_sdpa_takes_rows_in_a_few_batches(sdpa_calls):
    lengths, make = random.Random(0).choices(range(20, 200), k=64), self_tests.Samples(CPU, torch.float32)
    q, k, v = make.normal(sum(lengths), 4, 8).split([2, 1, 1], dim=1)
    out = sdpa_attention(q, k, v, Layout.of(lengths, CPU), Scoring(0.3))
    padded = sum(shape[0] * shape[2] for shape, *_ in sdpa_calls)
    assert len(sdpa_calls) <= 6 and padded <= rows.MOST_PADDING * sum(lengths)
    assert relative_error(out, oracle.textbook_attention(q, k, v, lengths, 0.3)) < 1e-5
