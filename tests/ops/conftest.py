import pytest
import torch

from anytune.hardware.device import describe
from anytune.kernels import why_no_kernels
from anytune.kernels.cpu import library

# Each of x86's builds, with the feature that a CPU needs for it.
BUILDS = {
    "sse2": ("DEFAULT", False),
    "avx2": ("AVX2", False),
    "avx_vnni": ("AVX2", True),
    "avx512_bw": ("AVX512", False),
}


@pytest.fixture(params=[None, *(pytest.param(x, marks=pytest.mark.full) for x in BUILDS)], ids=str)
def lanes(request, monkeypatch):
    """Runs a test on this CPU's own build of the kernels, and on each other build that it can run."""
    cpu = describe(torch.device("cpu"))
    if reason := why_no_kernels(cpu, torch.float32):
        pytest.skip(reason)
    if request.param:
        if request.param not in cpu.features or BUILDS[request.param] == library.instruction_set():
            pytest.skip("this is no other build that this CPU can run")
        monkeypatch.setattr(library, "instruction_set", lambda: BUILDS[request.param])
    library._load.cache_clear()
    yield
    library._load.cache_clear()
