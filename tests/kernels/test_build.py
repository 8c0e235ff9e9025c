import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anytune.hardware.device import describe
from anytune.kernels.cpu import build
from anytune.ops.attend.choice import Need, choose_attention
from anytune.ops.grouped import choose_groups
from anytune.ops.inventory import DECODERS, MODELS, kernel_uses, method_uses
from anytune.planner.decisions import describe_kernels


@pytest.mark.parametrize("int16", [False, True])
def test_every_c_kernel_builds_and_passes_its_self_test(int16):
    """A kernel that does not is turned off, and other tests would then skip it or pass through its fallback."""
    cpu, dtype = describe(torch.device("cpu")), torch.float32
    if sys.platform != "linux" or not shutil.which("gcc") or (int16 and "avx2" not in cpu.features):
        pytest.skip("this machine has no such kernels")
    uses = kernel_uses(*MODELS["SmolLM2 135M"], DECODERS) | method_uses()
    kernels = describe_kernels(cpu, dtype, uses, int16)
    assert kernels.value == "C", kernels.reason
    assert not choose_groups(cpu, dtype).reason and choose_attention(cpu, Need(dtype, 16)).backend == "C"


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_truncated_library_is_compiled_again_before_anything_maps_it(tmp_path, monkeypatch, kept):
    if not shutil.which("gcc"):
        pytest.skip("there is no C compiler")
    (tmp_path / "answer.c").write_text("char table[1 << 16] = {42}; int answer(void) { return table[0]; }")
    monkeypatch.setattr(build, "_SOURCES", tmp_path)
    monkeypatch.setattr(build, "cache_folder", lambda: tmp_path)
    # The real loader would end this process.
    monkeypatch.setattr(build.ctypes, "CDLL", lambda path: build.Path(path).stat())
    load = build._load.__wrapped__
    whole = load(torch.float32)
    assert load(torch.float32).st_ino == whole.st_ino
    (library,) = tmp_path.glob("kernels/*.so")
    library.write_bytes(library.read_bytes()[:kept])
    assert load(torch.float32).st_size == whole.st_size


def test_threads_start_in_one_place():
    starts = re.compile(r"pragma omp (?!simd)|\bomp[._]|pthread")
    assert [path.name for path in build._SOURCES.iterdir() if starts.search(path.read_text())] == ["threads.c"]


@pytest.mark.full
@pytest.mark.parametrize("threads", ["-fopenmp", "-fopenmp-simd"], ids=["with OpenMP", "without"])
def test_the_kernels_pass_their_tests_when_clang_builds_them(tmp_path, threads):
    probe = ["clang", threads, "-x", "c", "-", "-o", str(tmp_path / "probe")]
    if not shutil.which("clang") or subprocess.run(probe, input=b"int main() {}", check=False).returncode:
        pytest.skip("there is no such clang")
    (gcc := tmp_path / "gcc").write_text(
        f'#!/bin/bash\nexec clang -Werror=implicit-function-declaration "${{@/#-fopenmp/{threads}}}"\n'
    )
    gcc.chmod(0o755)
    variables = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path)}
    names = "attention", "delta_rule", "experts", "int16", "matmul", "projection", "quantized"
    ops = [f"tests/ops/test_{name}.py" for name in names]
    command = [sys.executable, "-m", "pytest", "-xq", "tests/kernels", *ops, "-k", "not triton and not flex"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True, check=False)
    assert result.returncode == 0, result.stdout.decode()[-3000:]
    libraries = [path.read_bytes() for path in tmp_path.glob("anytune/kernels/*.so")]
    assert len(libraries) == 2 and all(b"clang version" in library for library in libraries)
