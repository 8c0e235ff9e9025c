"""Each kernel against its plain PyTorch form."""

from dataclasses import replace

import pytest
import torch

from anytune.ops import dispatch
from anytune.ops.activations import clamped_backward, clamped_forward, gated_backward, gated_forward
from anytune.ops.delta_rule import DeltaHeads
from anytune.ops.inventory import DECODERS, LayerShape, generation_uses, kernel_uses, method_uses
from anytune.ops.losses import cross_entropy_
from anytune.ops.norms import head_norm_backward_, head_norm_forward, rms_norm_backward, rms_norm_forward
from anytune.ops.quantized import (
    Fp8Weight,
    code_tables,
    fp8_decode,
    int8_decode,
    int8_quantize,
    levels_of,
    nf4_decode,
    nf4_quantize,
    sample_of_checkpoint,
)
from anytune.ops.rotation import rope_rotate
from tests.kernels.conftest import upcast

pytestmark = pytest.mark.any_device

# The last is wider than a Triton tile.
WIDTHS = [1, 7, 64, 577, 4099]
LAYER = LayerShape(24, 40, 4, 2, 16, query_norm=16, delta=DeltaHeads(1, 2, 8, 8))
USES = kernel_uses(LAYER, 101, DECODERS) | generation_uses(LAYER) | method_uses()
# Dense inputs are what the tests of whole ops and models give.
layouts = pytest.mark.parametrize("layout", [pytest.param("dense", marks=pytest.mark.full), "sliced", "transposed"])


@pytest.mark.slow
@pytest.mark.parametrize("bench", [("triton", torch.bfloat16)], indirect=True, ids=str)
@pytest.mark.parametrize("op", USES, ids=lambda op: op.name)
def test_each_triton_kernel_passes_its_self_test_in_bf16(bench, op, monkeypatch):
    monkeypatch.setattr(dispatch, "kernels_for", lambda *_: bench.kernels)
    assert dispatch._matches_plain(bench.device, bench.dtype, op.plain.__module__, op.name, USES[op])


@layouts
@pytest.mark.parametrize("width", WIDTHS[1:])
def test_rms_norm(bench, layout, width):
    x, grad, skip = (bench.laid_out(layout, 3, width) for _ in range(3))
    weight = bench.normal(2 * width)[::2]
    bench.check(rms_norm_forward, x, weight, 1e-2)
    bench.check(rms_norm_backward, x, weight, 1e-2, grad, None)
    bench.check(rms_norm_backward, x, weight, 1e-2, grad, skip)


def test_a_norms_weight_and_its_offset_are_added_in_fp32(bench):
    """Rounded to 16 bits, the weight or the sum would be far off."""
    x, grad, weight = bench.normal(3, 50), bench.normal(3, 50), bench.normal(50, dtype=torch.float32) / 1000 - 1
    bench.check(rms_norm_forward, x, weight, 1e-2, 1.0)
    bench.check(rms_norm_backward, x, weight, 1e-2, grad, None, 1.0)


@layouts
@pytest.mark.parametrize(("heads", "width"), [(3, 14), (37, 160), (1, 4099)])
def test_head_norm(bench, layout, heads, width):
    x, weight = bench.laid_out(layout, 3, heads, width), bench.normal(width)
    for op in (head_norm_forward, head_norm_backward_):
        expected = upcast(out := bench.laid_out(layout, 3, heads, width))
        op.plain(upcast(x), upcast(weight), 1e-2, 1.0, expected)
        getattr(bench.kernels, op.name)(x, weight, 1e-2, 1.0, out)
        bench.close(out, expected)


def test_a_broadcast_gradient_is_read_by_its_strides(bench):
    grad = bench.normal(1).expand(3, 50)
    bench.check(rms_norm_backward, bench.normal(3, 50), bench.normal(50), 1e-5, grad, grad)
    bench.check(gated_backward, bench.normal(3, 100), grad, False)


@layouts
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("gelu", [False, True])
def test_swiglu_and_geglu(bench, layout, width, gelu):
    gate_up = bench.laid_out(layout, 3, 2 * width).mul_(4)
    bench.check(gated_forward, gate_up, gelu)
    bench.check(gated_backward, gate_up, bench.laid_out(layout, 3, width), gelu)


@layouts
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 14), (12, 64), (37, 160)])
def test_rope(bench, layout, inverse, heads, head_dim):
    x, out = bench.laid_out(layout, 3, heads, head_dim), bench.laid_out(layout, 3, heads, head_dim)
    cos, sin = bench.normal(3, head_dim // 2, 2, dtype=torch.float32).unbind(-1)
    expected = upcast(x)
    rope_rotate.plain(upcast(x), cos, sin, expected, inverse)
    for target in (out, x):
        bench.kernels.rope_rotate(x, cos, sin, target, inverse)
        bench.close(target, expected)


def test_rope_in_place_leaves_the_other_heads_and_values_alone(bench):
    heads = bench.normal(3, 7, 10)
    before, turned = heads.clone(), heads[:, :5, :6]
    bench.kernels.rope_rotate(turned, *bench.normal(2, 3, 3, dtype=torch.float32), turned, False)
    assert torch.equal(heads[:, 5:], before[:, 5:]) and torch.equal(heads[..., 6:], before[..., 6:])


@layouts
@pytest.mark.parametrize(("scale", "cap"), [(1.0, 0.0), (0.5, 3.0)])
@pytest.mark.parametrize("width", [2, 7, 577, 9001])
def test_cross_entropy(bench, layout, width, scale, cap):
    logits = bench.laid_out(layout, 3, width).mul_(3)
    targets = torch.tensor([0, width - 1, width // 2], device=bench.device)
    expected_grad = upcast(logits)
    expected = cross_entropy_.plain(expected_grad, targets, scale, cap, 8.0)

    before = logits.clone()
    torch.testing.assert_close(bench.kernels.cross_entropy_(logits, targets, scale, cap, 0.0), expected)
    assert torch.equal(logits, before)
    torch.testing.assert_close(bench.kernels.cross_entropy_(logits, targets, scale, cap, 8.0), expected)
    bench.close(logits, expected_grad)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_an_overflowed_logit_gives_a_loss_that_is_not_finite(bench, bad):
    logits = bench.normal(2, 100)
    logits[1, 50] = bad
    losses = bench.kernels.cross_entropy_(logits, bench.integers(10, 2), 1.0, 0.0, 1.0)
    assert losses.isfinite().tolist() == [True, False]


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (7, 65), (64, 64), (131, 129)])
def test_nf4_decode(bench, shape):
    check_decode(bench, nf4_decode, nf4_quantize(bench.normal(*shape)))


@pytest.mark.parametrize(("block", "is_nested"), [(32, True), (64, False), (128, False), (4096, True)])
def test_nf4_decode_of_a_checkpoints_forms(bench, block, is_nested):
    check_decode(bench, nf4_decode, sample_of_checkpoint(bench, (67, 129), block, is_nested))


@pytest.mark.parametrize(("heights", "width"), [((40, 8, 33), 128), ((67, 3), 129)])
def test_nf4_weights_decode_one_after_another(bench, heights, width):
    """The second has levels of its own, as each weight of a checkpoint does."""
    weights = [nf4_quantize(bench.normal(height, width) * height) for height in heights]
    weights[1] = replace(weights[1], tables=tuple(table.flip(0) for table in code_tables(bench.device)))
    out = bench.normal(sum(heights) + 1, width).fill_(7)
    bench.kernels.nf4_decode(out[:-1], [weight.as_part() for weight in weights])
    expected = [x.decode_into(torch.empty(x.shape, device=bench.device), reference=True) for x in weights]
    bench.close(out[:-1], torch.cat(expected))
    assert (out[-1] == 7).all()


@pytest.mark.parametrize("shape", [(1, 1), (7, 65), (5, 4099)])
def test_int8_decode(bench, shape):
    check_decode(bench, int8_decode, int8_quantize(bench.normal(*shape)))


@pytest.mark.parametrize(("shape", "run"), [((1, 1), 1), ((9, 577), 128), ((3, 4099), 4099)])
def test_fp8_decode(bench, shape, run):
    codes = bench.normal(*shape).cpu().to(torch.float8_e4m3fn)
    scales = bench.normal(shape[0], -(-shape[1] // run), dtype=torch.float32)
    packed, levels = codes.view(torch.uint8).view(-1, 1), levels_of(codes.dtype)
    weight = Fp8Weight(packed.to(bench.device), levels.to(bench.device), scales, run, shape)
    check_decode(bench, fp8_decode, weight)
    expected = codes.float() * scales.cpu().repeat_interleave(run, 1)[:, : shape[1]]
    assert torch.equal(weight.decode_into(scales.new_empty(shape), reference=True).cpu(), expected)


@pytest.mark.parametrize("width", [1, 577, 4099])
def test_clamped(bench, width):
    pairs = bench.laid_out("sliced", 3, 2 * width)
    bench.check(clamped_forward, pairs, 1.702, 1.0)
    bench.check(clamped_backward, pairs, bench.normal(3, width), 1.702, 1.0)


def check_decode(bench, op, weight):
    arguments, shape = [[weight.as_part()]] if op is nf4_decode else weight.kernel_arguments(), weight.shape
    expected = torch.empty(shape, device=bench.device)
    op.plain(expected, *arguments)
    buffer = torch.full((expected.numel() + 64,), 7.0, dtype=bench.dtype, device=bench.device)
    getattr(bench.kernels, op.name)(buffer[:-64].view(shape), *arguments)
    bench.close(buffer[:-64].view(shape), expected)
    assert (buffer[-64:] == 7).all()


def test_no_rows(bench):
    assert bench.kernels.rms_norm_forward(bench.normal(0, 8), bench.normal(8), 1e-5).shape == (0, 8)
    assert bench.kernels.gated_forward(bench.normal(0, 8), False).shape == (0, 4)
    assert bench.kernels.cross_entropy_(bench.normal(0, 8), bench.integers(8, 0), 1.0, 0.0, 1.0).shape == (0,)
