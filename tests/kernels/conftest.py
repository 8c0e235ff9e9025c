"""The `bench` fixture, which runs a test on each package of kernels. Without a GPU, Triton runs its interpreter."""

import importlib
import os

import pytest
import torch

from anytune.hardware.device import describe
from anytune.hardware.self_tests import Samples
from anytune.kernels import KernelUnavailableError, kernels_for
from tests import tiny

# A 16-bit result may be one step from the fp32 reference: the interpreter cuts bf16 off where a GPU rounds.
RELATIVE = {torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
BACKENDS = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    ("triton", torch.float32),
    pytest.param(("triton", torch.float16), marks=pytest.mark.full),
    pytest.param(("triton", torch.bfloat16), marks=pytest.mark.full),
]


class Bench(Samples):
    """Random inputs, and one package of kernels to check on them."""

    def __init__(self, package, device, dtype):
        super().__init__(device, dtype)
        self.kernels = importlib.import_module(f"anytune.kernels.{package}")

    def laid_out(self, layout, *shape):
        if layout == "sliced":
            return self.normal(*(size + 3 for size in shape))[tuple(slice(1, size + 1) for size in shape)]
        if layout == "transposed":
            return self.normal(*shape[::-1]).permute(*range(len(shape))[::-1])
        return self.normal(*shape)

    def close(self, actual, expected):
        floor = 2e-6 * expected.abs().max().item() + 1e-7
        torch.testing.assert_close(actual.float(), expected, rtol=RELATIVE[actual.dtype], atol=floor)

    def check(self, op, *args):
        before = [upcast(value) for value in args]
        result = getattr(self.kernels, op.name)(*args)
        assert result.dtype == self.dtype
        self.close(result, op.plain(*before))
        assert all(torch.equal(x.float(), y) for x, y in zip(args, before, strict=True) if torch.is_tensor(x))


def upcast(value):
    return value.to(torch.float32, copy=True) if torch.is_tensor(value) else value


@pytest.fixture(params=BACKENDS, ids=lambda x: f"{x[0]}-{str(x[1])[6:]}")
def bench(request, device, several_threads):
    package, dtype = request.param
    if package == "triton" and device.type == "cpu":
        if "TRITON_INTERPRET" not in os.environ:
            pytest.skip("Triton compiles for this machine's GPU; run with --gpu")
        pytest.importorskip("triton")
    else:
        device = device if package == "triton" else torch.device("cpu")
        tiny.skip_unless_supported(device, dtype)
        try:
            kernels_for(describe(device), dtype)
        except KernelUnavailableError as error:
            pytest.skip(str(error))
    return Bench(package, device, dtype)
