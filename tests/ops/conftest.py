import pytest
import torch

from anytune.hardware.device import describe
from anytune.kernels import why_no_kernels
from anytune.kernels.cpu import build


@pytest.fixture(params=[None, *(pytest.param(x, marks=pytest.mark.full) for x in (4, 8, 16))], ids=str)
def lanes(request, monkeypatch):
    """The compiler splits or pads a vector that the CPU lacks, so other CPUs' tiles can run here."""
    if reason := why_no_kernels(describe(torch.device("cpu")), torch.float32):
        pytest.skip(reason)
    if request.param:
        monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-O1", f"-DLANES={request.param}"))
    build._load.cache_clear()
    yield
    build._load.cache_clear()
