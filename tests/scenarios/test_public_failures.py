"""Five failures that were reported against other trainers."""

import json
import subprocess
import sys

import pytest
import torch

import anytune
from anytune.hardware.precision import DTYPES, choose_precision, dtype_name
from anytune.hardware.selection import choose_device
from anytune.ops.attend import choice
from tests import oracle, stand_ins
from tests.tiny import relative_error
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, token_ids

MI250X = {"name": "AMD Instinct MI250X", "capability": (9, 0), "gcn": "gfx90a:sramecc+:xnack-", "warp_size": 64}


def auto_precision():
    device = choose_device()
    assert device.torch_device == torch.device("cuda:0")
    return dtype_name(choose_precision(device).compute)


def qlora_pair(folder, tmp_path, precision, **keys):
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    model, _ = anytune.load(folder, quantize="nf4", precision=precision, device="cpu")
    return anytune.add_lora(model, init_adapter=adapter, **keys).train(), oracle.adapted_model(
        folder, adapter, nf4=True
    )


def test_torchtune_mi250x_gets_bf16_without_a_cuda_version_and_nf4_decodes_to_any_dtype(
    monkeypatch, model_folder, tmp_path
):
    with monkeypatch.context() as patch:
        stand_ins.gpu(patch, **MI250X)
        assert torch.version.cuda is None and auto_precision() == "bf16"
    for precision in DTYPES:
        model, expected = qlora_pair(model_folder(dtype=torch.bfloat16), tmp_path, precision)
        for each in (model, expected):
            each(**batch()).loss.backward()
        assert_same_gradients(model, expected, TOLERANCES[precision])


@pytest.mark.parametrize(
    "card",
    [
        {"name": "NVIDIA GeForce RTX 4090", "capability": (8, 9), "system": "Windows"},
        {"name": "Radeon RX 7900 XT", "capability": (11, 0), "gcn": "gfx1100"},
    ],
    ids=["rtx 4090 on windows", "rx 7900 xt"],
)
def test_torchtune_bf16_needs_neither_nccl_nor_cuda(monkeypatch, card):
    stand_ins.gpu(monkeypatch, **card)
    assert auto_precision() == "bf16"
    assert choose_precision(choose_device("cuda"), "bf16").compute == torch.bfloat16


@pytest.mark.parametrize("precision", [None, "bf16", "fp16", "fp32"])
def test_fastchat_fp32_activations_never_reach_flash_attention(monkeypatch, model_folder, tmp_path, precision):
    with monkeypatch.context() as patch:
        stand_ins.gpu(patch, "NVIDIA A100", (8, 0))
        a100 = stand_ins.as_if(choose_device())
    monkeypatch.setattr(choice, "describe", lambda device: a100)
    handed = stand_ins.flash_kernel(monkeypatch)
    folder = model_folder(dtype=torch.bfloat16, head_dim=8)
    adapter = oracle.save_adapter(folder, tmp_path)
    model, expected = oracle.adapted_model(folder, adapter, torch.bfloat16), oracle.adapted_model(folder, adapter)
    # As PEFT prepares a model for QLoRA: all but the projections go to fp32, and the activations follow.
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data if "base_layer" in name else parameter.data.float()
    anytune.speed_up(model, precision).train()
    handed.clear()
    for each in (model, expected):
        each(**batch()).loss.backward()
    assert handed == ([] if precision == "fp32" else [DTYPES[precision or "bf16"]] * 2)
    assert_same_gradients(model, expected, TOLERANCES[precision or "bf16"])


@pytest.mark.parametrize("dropout", [0, 0.05])
def test_unsloth_own_loop_on_a_v100_without_autocast_and_with_a_scaler(monkeypatch, model_folder, tmp_path, dropout):
    with monkeypatch.context() as patch:
        stand_ins.gpu(patch, "Tesla V100", (7, 0))
        precision = auto_precision()
    assert precision == "fp16"
    model, _ = qlora_pair(model_folder(dtype=torch.bfloat16), tmp_path, precision, dropout=dropout)
    optimizer, scaler = torch.optim.AdamW(oracle.trainable(model).values(), lr=1e-2), torch.amp.GradScaler("cpu")
    ids, losses = token_ids(2, 9), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids).loss)
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert {x.grad.dtype for x in oracle.trainable(model).values()} == {torch.float32}
    assert scaler.get_scale() == 2**16 and relative_error(losses[-1], losses[0]) > 0.1 and losses[-1] < losses[0]


@pytest.mark.parametrize("gcn", ["gfx90a:sramecc+:xnack-", "gfx942"])
def test_liger_no_launch_has_2048_threads_on_64_lanes(monkeypatch, gcn):
    pytest.importorskip("triton")
    from anytune.hardware.self_tests import Samples
    from anytune.kernels import triton
    from anytune.kernels.triton.launch import intercepting_launches
    from anytune.ops.inventory import MODELS, kernel_uses

    stand_ins.gpu(monkeypatch, **MI250X | {"gcn": gcn})
    device, threads = choose_device(), []
    with intercepting_launches(
        device, lambda kernel, args, constants, options: threads.append(options["num_warps"] * 64)
    ):
        for shapes in MODELS.values():
            for op, sizes in kernel_uses(*shapes, ["nf4"]).items():
                for args in op.examples(Samples(torch.device("cpu"), torch.bfloat16), *sizes):
                    getattr(triton, op.name)(*args)
    assert len(threads) > 50 and 64 <= min(threads) < max(threads) <= 1024


@pytest.mark.slow
def test_liger_a_launch_forced_to_32_warps_on_gfx90a_is_caught(monkeypatch):
    pytest.importorskip("triton")
    script = """if True:
        from anytune.cli import doctor, main
        from anytune.kernels.triton import launch
        from anytune.ops import inventory
        launch.warps_for = lambda device, tile_elements: 32
        # Matmuls take their threads from a tiling instead.
        inventory.has_matrix_units = lambda device, dtype: False
        doctor.call_in_child = lambda function, *args: function(*args) if "135M" in args[-1] else []
        main()
    """
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    command = [sys.executable, "-c", script, "doctor", "--as", "mi250x", "--compile", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stderr)
    assert result.returncode == 1 and "it needs 2,048 threads, and gfx90a allows 1,024" in result.stderr
    assert {launch["threads"] for launch in json.loads(result.stdout)["launches"]} == {2048}
