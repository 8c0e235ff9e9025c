"""Our NF4 against bitsandbytes."""

import pytest
import torch
from bitsandbytes import functional

from anytune.ops.quantized import code_tables, nf4_quantize
from tests import oracle

SHAPES = [(64, 64), (576, 192), (1, 1), (3, 5), (7, 65), (131, 129), (257, 64), (1030, 1021)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def weight_of(shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(shape[0])
    return (torch.randn(shape, generator=generator) * torch.rand(shape[0], 1, generator=generator) / 10).to(dtype)


def test_code_tables_are_bitsandbytes():
    levels, scale_levels = code_tables(torch.device("cpu"))
    assert torch.equal(levels, functional.get_4bit_type("nf4", device="cpu"))
    assert torch.equal(scale_levels, functional.create_dynamic_map())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_bytes_and_decoded_values_are_equal(shape, dtype):
    weight = weight_of(shape, dtype)
    ours, (packed, state) = nf4_quantize(weight), oracle.bitsandbytes_nf4(weight)
    assert torch.equal(ours.packed, packed)
    assert torch.equal(ours.scales, state.absmax)
    # For a group of zeros, the portable kernel stores its floor and the C kernel stores zero, as we do.
    assert torch.equal(ours.group_scales.clamp(min=1e-38), state.state2.absmax)
    assert ours.offset == state.offset.item()
    decoded = functional.dequantize_4bit(packed, state).view(shape)
    assert torch.equal(ours.decode_into(torch.empty_like(decoded)), decoded)
    assert torch.equal(ours.decode_into(torch.empty_like(decoded), reference=True), decoded)


@pytest.mark.parametrize("shape", SHAPES)
def test_its_cpu_kernel_differs_only_by_a_neighbouring_scale_code(shape):
    weight = weight_of(shape)
    ours = nf4_quantize(weight)
    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=True)
    assert torch.equal(ours.packed, packed)
    assert torch.equal(ours.group_scales, state.state2.absmax)
    # Where the two differ, ours must be the nearer level.
    scales = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")[1].absmax - state.offset
    group_scales = ours.group_scales.repeat_interleave(256)[: len(scales)]
    our_error, their_error = (
        (state.state2.code[codes.long()] * group_scales - scales).abs() for codes in (ours.scales, state.absmax)
    )
    assert (our_error <= their_error).all()
    # A group of one scale is all zero once centred, so any code decodes alike.
    assert ((ours.scales != state.absmax) & (group_scales != 0)).float().mean() < 0.01


def test_blocks_of_zeros_and_equal_scales_decode_exactly():
    assert torch.equal(nf4_quantize(torch.zeros(5, 64)).decode_into(torch.empty(5, 64)), torch.zeros(5, 64))
    assert torch.equal(nf4_quantize(torch.ones(5, 64)).decode_into(torch.empty(5, 64)), torch.ones(5, 64))
