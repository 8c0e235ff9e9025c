"""What has to hold on every operating system and CPU. It starts few processes, since emulators run it too."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import anytune
from anytune.data.examples import Example
from anytune.hardware.device import describe
from anytune.ops.attend.choice import Need, choose_attention
from anytune.ops.cpu_lora import why_kernel_fails
from anytune.ops.delta_rule import DeltaHeads, choose_delta_rule
from anytune.ops.grouped import choose_groups
from anytune.ops.inventory import DECODERS, LayerShape, generation_uses, kernel_uses, method_uses
from anytune.planner.decisions import describe_kernels
from tests import oracle, tiny
from tests.inference.engines import Opened, greedy_ids, requests
from tests.int16 import assert_int16_is_near, gradient_errors

CPU = describe(torch.device("cpu"))
STORED = Path(__file__).parents[1] / "runs" / "stored" / "format-1"
# Outside ASCII, and outside every single Windows code page.
NAME = "Übung 訓練 жд"
KEYS = {"device": "cpu", "precision": "fp32", "batch_size": 2, "max_steps": 4, "rank": 4, "lr": 1e-2, "samples": 0}
# The losses of those keys on x86 Linux.
LINUX_LOSSES = {"none": [5.892517, 5.889418, 5.88852, 5.59015], "nf4": [5.87992, 5.899122, 5.863093, 5.544508]}


@pytest.mark.parametrize("precision", ["fp32", "bf16", *["int16"] * ("avx2" in CPU.features)])
def test_every_c_kernel_passes_its_self_test(precision):
    """A kernel that does not is turned off, and other tests would then skip it or pass through its fallback."""
    dtype, delta = torch.bfloat16 if precision == "bf16" else torch.float32, DeltaHeads(1, 2, 24, 40)
    layer = LayerShape(72, 200, 4, 2, 24, query_norm=24, delta=delta)
    uses = kernel_uses(layer, 1001, DECODERS) | generation_uses(layer) | method_uses()
    kernels = describe_kernels(CPU, dtype, uses, precision == "int16")
    assert kernels.value == "C", kernels.reason
    assert choose_attention(CPU, Need(dtype, 72, windowed=True, shared=True)).backend == "C"
    assert choose_delta_rule(CPU, dtype, delta)[0].backend == "C"
    assert CPU.system == "Darwin" or dtype != torch.float32 or choose_groups(CPU, dtype).backend.endswith("in C")
    assert CPU.system == "Darwin" or not why_kernel_fails(precision == "int16", is_bound=True)


def test_the_gradient_is_that_of_transformers_and_peft(model_folder, tmp_path):
    base, ids = model_folder(), torch.randint(tiny.VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
    rows, adapter = [Example("", row, row) for row in ids.tolist()], oracle.save_adapter(base, tmp_path / "adapter")
    assert gradient_errors(base, adapter, rows, ["fp32"])["fp32"] < 1e-5
    if CPU.is_x86:
        assert_int16_is_near(gradient_errors(base, adapter, rows))


def test_generation_is_that_of_transformers(model_folder):
    asked, reference = requests(rows=1), oracle.base_model(model_folder())
    assert [x.ids for x in Opened(model_folder()).complete(asked)] == [greedy_ids(reference, x) for x in asked]


@pytest.fixture
def keys(tmp_path):
    home = tmp_path / NAME
    model = shutil.copytree(STORED / "model", home / "modèle")
    return KEYS | {"model": model, "data": shutil.copy(STORED / "rows.jsonl", home / "行.jsonl"), "out": home / NAME}


def losses(out):
    return [line["loss"] for line in tiny.read_jsonl(out / "metrics.jsonl")]


@pytest.mark.parametrize("quantize", LINUX_LOSSES)
def test_the_losses_are_those_of_linux(keys, quantize):
    out = anytune.train(**keys, quantize=quantize).path
    plan = json.loads((out / "run.json").read_bytes())["plan"]
    assert [plan[topic]["value"] for topic in ("layers", "attention", "kernels")] == ["fused", "C", "C"]
    assert losses(out) == pytest.approx(LINUX_LOSSES[quantize], abs=1e-4)


@pytest.mark.slow
def test_exports_hold_the_trained_model(keys, command):
    run = anytune.train(**keys).path
    for kind in ("merged", "peft", "gguf"):
        outcome = command("export", run, to=kind, out=run.with_name(f"{NAME} {kind}"))
        assert outcome.code == 0, outcome.err
    merged = tiny.AutoModelForCausalLM.from_pretrained(run.with_name(f"{NAME} merged"))
    adapted, ids = oracle.adapted_model(keys["model"], run.with_name(f"{NAME} peft")), torch.arange(3, 30)[None]
    assert tiny.relative_error(merged(ids).logits, adapted(ids).logits) < 1e-5
    assert [path.read_bytes()[:4] for path in run.with_name(f"{NAME} gguf").glob("*.gguf")] == [b"GGUF"]


@pytest.mark.slow
def test_a_killed_command_resumes_to_the_same_bits_and_prints_through_any_encoding(keys, tmp_path):
    keys |= {"max_steps": 24, "save_every": 1, "dropout": 0.1}
    flags = [text for key, value in keys.items() for text in (f"--{key.replace('_', '-')}", str(value))]
    # As on Windows, where a pipe has the system's code page.
    variables = os.environ | {"PYTHONIOENCODING": "cp1252", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": variables}
    command = [sys.executable, "-m", "anytune", "train", *flags]
    with subprocess.Popen(command, **pipes) as process:
        while not any(keys["out"].glob("checkpoints/step-*/SHA256SUMS")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        psutil.Process(process.pid).kill()
    assert not (keys["out"] / "adapter_model.safetensors").exists()
    resumed = subprocess.run([*command, "--resume"], **pipes, check=False)
    assert resumed.returncode == 0 and "Übung".encode("cp1252") in resumed.stdout, resumed.stdout

    whole = anytune.train(**keys | {"out": tmp_path / "whole"}).path
    assert losses(keys["out"]) == losses(whole)
    found, expected = (load_file(out / "adapter_model.safetensors") for out in (keys["out"], whole))
    assert all(torch.equal(found[name], expected[name]) for name in expected)
