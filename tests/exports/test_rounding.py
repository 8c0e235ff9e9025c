import pytest
import torch

from anytune.exports.merging import rounding_noise, stochastic_round


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_of_the_dtype_stay_and_others_go_to_a_neighbour_without_bias(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    every = every[every.isfinite() & ((every.abs() > 1e-30) | (every == 0))].unique()
    draws = rounding_noise("weight", 0, every.shape)
    assert torch.equal(stochastic_round(every, dtype, draws), every)
    below, above = every[:-1], every[1:]
    usable = (below != 0) & (above != 0)
    rounded = stochastic_round(below.lerp(above, 0.25), dtype, draws[1:])
    assert ((rounded == below) | (rounded == above))[usable].all()
    assert (rounded == above)[usable].float().mean().item() == pytest.approx(0.25, abs=0.01)
