"""Whole runs, in processes of their own, on installations that lack something or whose kernels are broken."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import anytune
import hatch_build
from anytune.hardware.device import describe
from anytune.kernels import KernelUnavailableError, kernels_for
from anytune.kernels.cpu.builds import library_name
from anytune.kernels.cpu.library import instruction_set
from tests import tiny

pytestmark = pytest.mark.slow


def losses(out):
    return [line["loss"] for line in tiny.read_jsonl(out / "metrics.jsonl")]


def train_apart(recipe, tmp_path, before="", **variables):
    """Returns the plan and stderr, once the losses have matched those of the reference kernels."""
    keys = {key: str(value) for key, value in recipe.items()} | {"quantize": "nf4"}
    script = f"import json, sys, anytune\n{before}\nanytune.train(**json.loads(sys.argv[1]))"
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | variables
    result = subprocess.run(
        [sys.executable, "-c", script, json.dumps(keys)], env=variables, capture_output=True, text=True
    )
    print(result.stderr)
    assert result.returncode == 0
    expected = anytune.train(**keys | {"out": tmp_path / "reference"}, kernels="reference")
    assert losses(recipe["out"]) == pytest.approx(losses(expected.path), abs=1e-5)
    return json.loads((recipe["out"] / "run.json").read_bytes())["plan"], result.stderr


def train_with_faults(recipe, tmp_path, faults):
    """Each fault is a file of the CPU's kernels, some text that it has once, and what that becomes."""
    try:
        kernels_for(describe(torch.device("cpu")), torch.float32)
    except KernelUnavailableError as error:
        pytest.skip(str(error))
    kernels = shutil.copytree(Path(anytune.__file__).parent, tmp_path / "site" / "anytune") / "kernels" / "cpu"
    for name, right, wrong in faults:
        source = (kernels / name).read_text(encoding="utf-8")
        assert source.count(right) == 1
        (kernels / name).write_text(source.replace(right, wrong), encoding="utf-8")
    build = instruction_set()[0], "fp32"
    name = library_name(platform.system(), *build, kernels / "csrc")
    hatch_build.compile_library(hatch_build.own_target(), *build, kernels / "lib" / name, kernels / "csrc")
    return train_apart(recipe, tmp_path, PYTHONPATH=str(tmp_path / "site"))[0]


def test_kernels_that_are_wrong_raise_or_abort_are_replaced_and_the_losses_stay_right(recipe, tmp_path):
    faults = [
        ("csrc/rowwise.c", "low * cosines[i] - high * sine", "low * cosines[i] + high * sine"),
        (
            "rowwise.py",
            '    launch("gated_backward"',
            '    raise RuntimeError("launch failed")\n    launch("gated_backward"',
        ),
        ("csrc/cross_entropy.c", "largest = -INFINITY;", "largest = -INFINITY;\n    __builtin_abort();"),
        ("csrc/matmul.c", "if (k0)", "if (0)"),
        ("csrc/attention.c", "(AT(grads + at) - means[v])", "AT(grads + at)"),
    ]
    plan = train_with_faults(recipe, tmp_path, faults)
    assert (plan["layers"]["value"], plan["kernels"]["value"]) == ("fused", "C and PyTorch")
    for reason in ("rope_rotate is off: its results differ", "RuntimeError: launch failed", "the process (SIGABRT)"):
        assert reason in plan["kernels"]["reason"]
    assert "matmul is off: its results differ" in plan["kernels"]["reason"]
    assert plan["attention"]["value"] == "SDPA" and "its results differ" in plan["attention"]["reason"]


def test_a_wrong_kernel_for_projections_gives_way_to_separate_matmuls(recipe, tmp_path):
    plan = train_with_faults(recipe, tmp_path, [("csrc/deferred.h", " * relative_slope(GATE, open, gelu)", "")])
    assert plan["layers"]["value"] == "fused"
    assert plan["kernels"]["reason"].startswith("the C kernel projection is off: its results differ")


def hidden(*packages):
    """Python code after which the packages seem not to be installed."""
    return f"sys.modules.update(dict.fromkeys({packages!r}))"


def test_qlora_trains_without_triton_bitsandbytes_peft_or_a_compiler(recipe, tmp_path):
    absent = hidden("triton", "bitsandbytes", "peft", "trl", "accelerate", "datasets")
    plan, _ = train_apart(recipe, tmp_path, absent, PATH=str(tmp_path))
    assert (plan["layers"]["value"], plan["kernels"]["value"]) == ("fused", "C")
    assert plan["weights"]["value"].startswith("nf4")


def test_the_library_needs_only_torch_and_transformers(recipe, tmp_path):
    script = f"""if True:
        import sys
        {hidden("pydantic", "peft", "accelerate", "bitsandbytes", "triton")}
        import anytune, torch
        model = anytune.add_lora(anytune.load(sys.argv[1], quantize="nf4", device="cpu")[0]).train()
        model(torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss.backward()
        anytune.save_adapter(model, sys.argv[2])
    """
    subprocess.run([sys.executable, "-c", script, recipe["model"], tmp_path / "adapter"], check=True)
    assert (tmp_path / "adapter" / "adapter_config.json").exists()
