"""What the tests of `precision: int16` share."""

import pytest
import torch

import anytune
from anytune.hardware.device import describe
from anytune.kernels import why_no_kernels
from anytune.ops.matmul import why_no_int16
from tests import oracle, tiny

CPU = describe(torch.device("cpu"))
on_x86 = pytest.mark.skipif(not CPU.is_x86, reason="int16 runs only on x86 CPUs")


def require_kernel():
    """Skips where the machine cannot have the kernel. One that fails its self-test fails the test."""
    if "avx2" not in CPU.features or CPU.system == "Darwin" or why_no_kernels(CPU, torch.float32):
        pytest.skip("this machine has no int16 kernel")
    assert not why_no_int16(CPU)


def time_int16_at(monkeypatch, gain):
    """Stands in for the timing by which `auto` chooses."""
    require_kernel()
    monkeypatch.setattr("anytune.ops.precision._gain_of_int16", lambda device, dtype: gain)


def whole_gradient(model):
    return torch.cat([x.grad.flatten() for _, x in sorted(oracle.trainable(model).items())])


def gradient_errors(base, adapter, rows, precisions=("int16", "bf16"), **keys):
    """By precision, the relative error of the adapter's whole gradient against that of transformers + PEFT in fp32."""
    exact = oracle.adapted_model(base, adapter, nf4=keys.get("quantize") == "nf4")
    oracle.mean_loss(exact, rows).backward()
    expected, errors = {name: x.grad for name, x in oracle.trainable(exact).items()}, {}
    del exact
    for precision in precisions:
        model = anytune.load_adapter(anytune.load(base, precision=precision, device="cpu", **keys)[0], adapter).eval()
        values = torch.cat(anytune.logprobs(model, [x.input_ids for x in rows], [x.labels for x in rows]))
        (-values.mean()).backward()
        found = [oracle.laid_out_as(x, oracle.trainable(model)[name].grad) for name, x in expected.items()]
        errors[precision] = tiny.relative_error(
            *(torch.cat([x.flatten() for x in xs]) for xs in (found, expected.values()))
        )
    return errors


def assert_int16_is_near(errors):
    print(", ".join(f"{name} is off by {error:.4%}" for name, error in errors.items()))
    # fp32 itself is nearer than the lower bound, so int16 has really run.
    assert 1e-5 < errors["int16"] < min(0.01, errors["bf16"] / 3)
