"""DoRA, and weights that train, against PEFT's own layer."""

import dataclasses
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F

from anytune.hardware.self_tests import Samples
from anytune.ops import dora
from anytune.ops.adapters import Adapter, Projection, ReplacedRows, kept_by
from anytune.ops.dora import LoopBuffers, row_norms
from anytune.ops.losses import LogitTransform, head_loss
from anytune.ops.projection import Joined, project, project_reference
from anytune.ops.quantized import nf4_quantize
from tests.tiny import relative_error

WIDTH = 64
TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@pytest.fixture
def make():
    return Samples(torch.device("cpu"), torch.float32)


def peft_layer(make, out, rank, alpha, dropout=0.0, use_dora=True, base="frozen", bias=True):
    """PEFT's layer with all its values moved from their start, and our projection of the same tensors."""
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, out, bias))
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, use_dora=use_dora, target_modules=["0"])
    layer = peft.inject_adapter_in_model(config, model)[0]
    for name, parameter in layer.named_parameters():
        parameter.data = 0.1 * make.normal(*parameter.shape) + ("magnitude" in name)
        parameter.requires_grad_("lora_" in name or base == "trained")
    weight = layer.base_layer.weight
    if base == "nf4":
        weight = nf4_quantize(weight)
        weight.decode_into(layer.base_layer.weight.data)
    magnitude = layer.lora_magnitude_vector.default.weight if use_dora else None
    adapter = Adapter(layer.lora_A.default.weight, layer.lora_B.default.weight, alpha / rank, dropout, magnitude)
    return layer, Projection(weight, layer.base_layer.bias, adapter)


def give_mask(layer, key, rate):
    def drop(module, args, output):
        return args[0] * kept_by(key, *args[0].shape, rate) / (1 - rate)

    layer.lora_dropout.default.register_forward_hook(drop)


def assert_same(actual, expected, leaves, grad, tolerance):
    assert relative_error(actual, expected) < tolerance
    for ours, exact in zip(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)), strict=True):
        assert relative_error(ours, exact) < tolerance


def trained(*layers):
    return [x for layer in layers for x in layer.parameters() if x.requires_grad]


@dtypes
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("base", ["frozen", "nf4", "trained"])
def test_joined_projections_of_different_ranks_scales_and_kinds_match_peft(make, base, dropout, dtype):
    layers, projections = zip(
        peft_layer(make, 24, 4, 8, dropout, base=base),
        peft_layer(make, 8, 2, 1, dropout, use_dora=False, base=base),
        peft_layer(make, 16, 7, 21, dropout / 2, base=base, bias=False),
        strict=True,
    )
    x = make.normal(50, WIDTH).requires_grad_()
    actual = project(x, Joined(projections, dtype), torch.float32)
    if dropout:
        keys = actual.grad_fn.next_functions[0][0].saved_tensors[1:-1:2]
        for layer, projection, key in zip(layers, projections, keys, strict=True):
            give_mask(layer, key, projection.adapter.dropout)
    expected = torch.cat([layer(x) for layer in layers], 1)
    # A gradient that fp16 can carry only with a scale.
    assert_same(actual, expected, [x, *trained(*layers)], 1e-9 * make.normal(50, 48), TOLERANCES[dtype])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("base", ["nf4", "trained"])
def test_the_reference_matches_peft(make, base, bias, dropout):
    layer, projection = peft_layer(make, 24, 4, 8, dropout, base=base, bias=bias)
    x = make.normal(2, 9, WIDTH).requires_grad_()
    torch.manual_seed(0)
    actual = project_reference(x, projection)
    torch.manual_seed(0)
    assert_same(actual, layer(x), [x, *trained(layer)], make.normal(2, 9, 24), 1e-5)


@dtypes
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("base", ["frozen", "trained"])
def test_the_fused_head_matches_peft_over_several_chunks(make, base, use_dora, dtype):
    layer, projection = peft_layer(make, 101, 4, 8, use_dora=use_dora, base=base)
    hidden, targets, counts = make.normal(600, WIDTH).requires_grad_(), make.integers(101, 600), make.integers(3, 600)
    actual = head_loss(hidden, Joined([projection], dtype), targets, LogitTransform(), 8.0, counts)
    expected = (F.cross_entropy(layer(hidden), targets, reduction="none") * counts).sum()
    assert_same(actual, expected, [hidden, *trained(layer)], torch.tensor(0.3), TOLERANCES[dtype])


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_replaced_rows_are_part_of_the_weight(make, dropout):
    layer, projection = peft_layer(make, 24, 4, 8, dropout)
    rows = ReplacedRows(torch.tensor([3, 20]), make.normal(2, WIDTH).requires_grad_())
    x, weight = make.normal(30, WIDTH).requires_grad_(), projection.weight.index_copy(0, rows.ids, rows.values)
    actual = project(x, Joined([dataclasses.replace(projection, rows=rows)], x.dtype), x.dtype)
    if dropout:
        give_mask(layer, actual.grad_fn.next_functions[0][0].saved_tensors[1], dropout)
    expected = torch.func.functional_call(layer, {"base_layer.weight": weight}, x)
    assert_same(actual, expected, [x, rows.values, *trained(layer)], make.normal(30, 24), 1e-5)


@pytest.mark.parametrize("stored", ["fp32", "bf16", "transposed", "nf4"])
def test_row_norms_are_those_of_the_adapted_weight(make, stored, monkeypatch):
    monkeypatch.setattr(dora, "_PIECE", 10 * WIDTH)
    dense, adapter = make.normal(33, WIDTH).bfloat16(), Adapter(make.normal(3, WIDTH), make.normal(33, 3), 0.4)
    weight = {"fp32": dense.float(), "bf16": dense, "transposed": dense.T.contiguous().T, "nf4": nf4_quantize(dense)}
    exact = weight["nf4"].decode_into(torch.empty(33, WIDTH)) if stored == "nf4" else dense.float()
    torch.testing.assert_close(row_norms(weight[stored], None), exact.norm(dim=1))
    with torch.autocast("cpu"):
        norms = row_norms(weight[stored], adapter)
    torch.testing.assert_close(norms, (exact + 0.4 * adapter.b @ adapter.a).norm(dim=1))


def test_a_row_of_zeros_stays_zero(make):
    weight = make.normal(5, WIDTH).index_fill_(0, torch.tensor(2), 0)
    adapter = Adapter(make.normal(3, WIDTH), torch.zeros(5, 3), 2.0, 0.0, row_norms(weight, None).requires_grad_())
    x = make.normal(4, WIDTH)
    y = project(x, Joined([Projection(weight, None, adapter)], x.dtype), x.dtype)
    torch.testing.assert_close(y, x @ weight.T)
    assert torch.autograd.grad(y.sum(), adapter.magnitude)[0].isfinite().all()


def test_a_loop_computes_norms_once_until_it_says_that_weights_have_changed(make):
    layer, projection = peft_layer(make, 24, 4, 8, base="nf4")
    projection, x = dataclasses.replace(projection, buffers=LoopBuffers()), make.normal(4, WIDTH)
    with (
        mock.patch.object(dora, "_squares", wraps=dora._squares) as squares,
        mock.patch.object(dora, "_with_update", wraps=dora._with_update) as with_update,
    ):
        for _ in range(2):
            for _ in range(3):
                assert relative_error(project(x, Joined([projection], x.dtype), x.dtype), layer(x)) < 1e-5
            projection.adapter.b.data.mul_(3)
            projection.buffers.of_trained.clear()
    assert (squares.call_count, with_update.call_count) == (1, 2)
