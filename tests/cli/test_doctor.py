import json

import pytest

from anytune.hardware.selection import PROFILES, named_device
from anytune.training import benchmark
from tests.tiers import grid

KERNELS = {
    *("cached_attention_kernel", "cached_delta_rule_kernel"),
    *("masked_kernel", "scale_columns_kernel", "scale_columns_backward_kernel", "adamw8bit_kernel"),
    *(
        "int8_decode_kernel",
        "fp8_decode_kernel",
        "short_conv_kernel",
        "gated_norm_kernel",
        "clamped_forward_kernel",
        "clamped_backward_kernel",
    ),
    *("rms_norm_forward_kernel", "rms_norm_backward_kernel", "rope_kernel", "cross_entropy_kernel"),
    *("swiglu_geglu_forward_kernel", "swiglu_geglu_backward_kernel", "nf4_decode_kernel", "head_norm_kernel"),
}


@pytest.mark.any_device
def test_every_self_test_passes_on_this_device(command, device):
    report = json.loads(command("doctor", "--json", device=device).out)
    assert report["device"] == str(device) and all(report["reasons"].values())
    assert report["trials"] and [self_test for self_test in report["trials"] if self_test["failure"]] == []
    assert "passed" in command("doctor", device=device).out


@grid(name=PROFILES, quick=["t4", "mi300x", "apple-m2", "cpu-avx2"])
def test_every_profile_is_explained(command, name):
    report = json.loads(command("doctor", "--as", name, "--json").out)
    assert report["kernels"] == {"apple-m2": "PyTorch", "cpu-avx2": "C"}.get(name, "Triton")
    assert report["reasons"].keys() == {"device", "precision", "attention", "experts", "kernels"}
    assert report["trials"] == []


def test_mistakes(command):
    assert "Did you mean 'mi300x'" in command("doctor", "--as", "mi300").err
    assert (
        command("doctor", "--as", "t4", precision="bf16").code
        == command("doctor", "--as", "t4", device="cpu").code
        == 2
    )


def test_a_device_whose_kernels_cannot_be_built_ahead_says_so(command):
    outcome = command("doctor", "--as", "apple-m2", "--compile", "--json")
    assert (outcome.code, json.loads(outcome.out)["launches"]) == (0, []) and "nothing is compiled" in outcome.err


@grid(name=["mi250x", "rx7900xt", "h100", "t4"], slow=["h100"])
def test_every_kernel_compiles_and_fits(command, name):
    pytest.importorskip("triton")
    outcome, device = command("doctor", "--as", name, "--compile", "--json"), named_device(name)
    launches = json.loads(outcome.out)["launches"]
    parts = ("forward", "queries_backward", "keys_backward", "parts") if device.native_bf16 else ()
    attention = {f"attention_{part}_kernel" for part in parts}
    parts = ("grouped_matmul", "grouped_outer", "lora_shrink", "lora_expand", "lora_grads") if parts else ()
    matmuls = {f"{part}_kernel" for part in parts}
    assert outcome.code == 0 and {launch["kernel"] for launch in launches} == KERNELS | attention | matmuls
    assert all(x["threads"] <= 1024 and x["shared_bytes"] <= device.shared_bytes for x in launches)
    assert all(x["threads"] % device.warp_size == 0 and not x["failure"] for x in launches)


@pytest.fixture
def small_benchmark(monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 300}
    monkeypatch.setattr(benchmark, "_SIZES", benchmark._SIZES | sizes | {"num_attention_heads": 4})
    for name in ("_CPU_STEP", "_GPU_STEP"):
        monkeypatch.setattr(benchmark, name, (2, 24))
    monkeypatch.setattr(benchmark, "_MOST_STEPS", 2)


@pytest.mark.any_device
@grid(precision=["fp32", "auto"], quick=["fp32"], rest="slow")
def test_the_benchmark_passes_and_prints_a_block_to_paste(command, device, small_benchmark, precision):
    outcome = command("doctor", "--benchmark", device=device, precision=precision)
    assert outcome.code == 0 and outcome.out.startswith("```\nanytune ") and outcome.out.endswith("times that\n```\n")
    assert "layers     fused" in outcome.out and "step       passed" in outcome.out


def test_the_benchmark_fails_a_wrong_step(command, small_benchmark, monkeypatch):
    monkeypatch.setattr("anytune.training.stepper.foreach_mul_", lambda grads, by: [x.mul_(by * 1.01) for x in grads])
    outcome = command("doctor", "--benchmark", "--json", device="cpu", precision="fp32")
    result = json.loads(outcome.out)["benchmark"]
    assert outcome.code == 1 and not result["passed"] and result["gradient_error"] == pytest.approx(0.01, rel=0.01)
    assert command("doctor", "--benchmark", "--as", "t4").code == 2
