import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

from anytune import InputError
from anytune.hardware import installation, selection
from anytune.hardware.device import describe, device_from_report
from anytune.hardware.precision import check_tf32, choose_precision, dtype_name
from anytune.hardware.selection import PROFILES, choose_device, named_device
from tests import stand_ins


def auto(device):
    return dtype_name(choose_precision(device).compute)


def test_the_precision_of_every_profile():
    expected = dict.fromkeys(PROFILES, "bf16") | dict.fromkeys(["v100-16gb", "v100-32gb", "t4", "rx6600"], "fp16")
    assert {name: auto(named_device(name)) for name in PROFILES} == expected | {"cpu-avx2": "fp32"}


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        (["avx512_f", "onednn"], "fp32"),
        (["avx512_f", "avx512_bf16", "onednn"], "bf16"),
        (["amx_bf16", "onednn"], "bf16"),
        (["neon", "bf16", "onednn"], "bf16"),
        (["neon", "bf16"], "fp32"),
    ],
    ids=str,
)
def test_a_cpu_gets_bf16_only_where_it_is_fast(features, expected):
    report = dataclasses.replace(PROFILES["cpu-avx2"], features=frozenset(features))
    assert auto(device_from_report(report, torch.device("cpu"), present=False)) == expected


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_an_emulated_dtype_is_honoured_with_a_notice(name, capsys):
    assert dtype_name(choose_precision(named_device("cpu-avx2"), name).compute) == name
    assert f"this CPU emulates {name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("card", "architecture"),
    [
        (("Tesla T4", (7, 5)), "sm_75"),
        (("Radeon RX 6800", (10, 3), "gfx1030"), "gfx1030"),
        (("MI50", (9, 0), "gfx906"), "gfx906"),
    ],
)
def test_bf16_is_refused_with_the_condition_although_torch_claims_it(monkeypatch, card, architecture):
    stand_ins.gpu(monkeypatch, *card)
    device = choose_device()
    assert auto(device) == "fp16"
    with pytest.raises(InputError, match=rf"{architecture}\) has no native bf16"):
        choose_precision(device, "bf16")
    with pytest.raises(InputError, match="has no tf32"):
        check_tf32(device, choose_precision(device, "fp32"))


@pytest.mark.parametrize(
    ("broken", "expected"), [([torch.bfloat16], "fp16"), ([torch.bfloat16, torch.float16], "fp32")]
)
def test_a_dtype_that_fails_its_self_test_is_passed_over_or_refused(monkeypatch, capsys, broken, expected):
    stand_ins.gpu(monkeypatch, "NVIDIA A100", (8, 0), arithmetic=lambda device, dtype: dtype not in broken)
    assert auto(choose_device()) == expected
    assert "bf16 is off: its results differ" in capsys.readouterr().err
    with pytest.raises(InputError, match="its results differ"):
        choose_precision(choose_device(), "bf16")


def test_a_gpu_that_this_torch_has_no_kernels_for_is_passed_over_or_refused(monkeypatch, capsys):
    def no_kernels(device, dtype):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    stand_ins.gpu(monkeypatch, "NVIDIA GeForce RTX 5090", (12, 0), arithmetic=no_kernels)
    assert choose_device().is_cpu and "no kernel image" in (note := capsys.readouterr().err)
    assert "--reinstall-package torch" in note
    with pytest.raises(InputError, match=r"(?s)no kernel image.*--reinstall-package torch"):
        choose_device("cuda")
    with pytest.raises(InputError, match="sees 1 cuda devices"):
        choose_device("cuda:1")


def test_an_intel_gpu_is_read(monkeypatch):
    card = SimpleNamespace(name="Arc A770", total_memory=16 << 30, sub_group_sizes=[8, 16, 32], max_work_group_size=512)
    card.has_subgroup_matrix_multiply_accumulate = True
    monkeypatch.setattr("torch.xpu.get_device_properties", lambda device: card)
    device = describe(torch.device("xpu:0"))
    assert (device.vendor, device.native_bf16, device.warp_size, device.max_threads) == ("intel", True, 32, 512)


@pytest.mark.parametrize("recent", [True, False])
def test_an_apple_gpu_is_read(monkeypatch, recent):
    monkeypatch.setattr("torch.mps.recommended_max_memory", lambda: 10 << 30)
    monkeypatch.setattr("torch.backends.mps.is_macos_or_newer", lambda major, minor: recent)
    device = describe(torch.device("mps:0"))
    assert (device.vendor, device.native_bf16, device.triton_target) == ("apple", recent, None)


@pytest.fixture
def cpu_build(monkeypatch, tmp_path):
    """A CPU build of torch, on a machine whose PCI devices and programs are those in `tmp_path`."""
    for name in ("cuda", "hip", "xpu"):
        monkeypatch.setattr(torch.version, name, None)
    monkeypatch.setattr("anytune.hardware.selection.device_counts", lambda: {"cuda": 0, "cpu": 1})
    monkeypatch.setattr(installation, "_PCI_DEVICES", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("ids", "vendor"),
    [
        (("0x030200", "0x10de", "0x20b0"), "NVIDIA"),
        (("0x120000", "0x1002", "0x74a1"), "AMD"),
        (("0x030000", "0x8086", "0xe20b"), "Intel"),
        (("0x030000", "0x8086", "0x3e92"), None),
        (("0x040300", "0x10de", "0x1aef"), None),
    ],
)
def test_a_gpu_on_the_bus_that_torch_cannot_use(cpu_build, tmp_path, ids, vendor):
    (tmp_path / "card").mkdir()
    for name, value in zip(("class", "vendor", "device"), ids, strict=True):
        (tmp_path / "card" / name).write_text(value + "\n", encoding="ascii")
    advice = selection.advice_on_unused_gpu()
    assert f"an {vendor} GPU" in advice if vendor else not advice


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in for nvidia-smi is a shell script")
def test_doctor_and_train_give_the_install_command(cpu_build, tmp_path, command, recipe):
    from anytune.notices import notify_once

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4090'\n", encoding="ascii")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for name, keys, code in (
        ("doctor", {}, 0),
        ("train", recipe | {"device": "cuda"}, 2),
        ("train", recipe | {"device": "auto"}, 0),
    ):
        notify_once.cache_clear()
        outcome = command(name, **keys)
        assert outcome.code == code and "an NVIDIA GPU, but torch" in outcome.err and "is a CPU build" in outcome.err
        assert "pip install --reinstall-package torch" in outcome.err


def test_a_gpu_that_a_fitting_torch_cannot_open(cpu_build, monkeypatch, capsys):
    def old_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", old_driver)
    monkeypatch.setattr(installation, "_vendors_on_pci", lambda: {"NVIDIA"})
    monkeypatch.setattr(selection, "_VISIBILITY", ())
    assert choose_device().is_cpu and "cannot open it: The NVIDIA driver" in (note := capsys.readouterr().err)
    assert "--reinstall-package torch --torch-backend auto" in note


def test_a_gpu_that_raised_once_is_tried_again(monkeypatch):
    errors = [RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED")]

    def arithmetic(device, dtype):
        if errors:
            raise errors.pop()
        return True

    stand_ins.gpu(monkeypatch, "NVIDIA A100", (8, 0), arithmetic=arithmetic)
    assert [choose_device().vendor for _ in range(2)] == ["cpu", "nvidia"]
