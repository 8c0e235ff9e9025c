"""The choice between attention back ends that all pass their self-tests."""

from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from anytune.hardware import self_tests
from anytune.hardware.device import describe
from anytune.hardware.selection import named_device
from anytune.ops.attend import choice
from anytune.ops.attend.choice import Need, choose_attention
from anytune.ops.attend.plain import tiled_attention
from tests import stand_ins

NEED = Need(torch.bfloat16, 16, heads=6, kv_heads=3)
CARD = stand_ins.as_if(named_device("a100-80gb"))


@pytest.fixture
def race(monkeypatch):
    """Back ends that are right, and whose calls at the model's heads move a clock by their `costs`."""
    race = SimpleNamespace(costs={}, calls=Counter(), now=0.0)

    def stand_in(name):
        def attend(q, k, v, layout, scoring):
            race.calls[name, q.shape[1], k.shape[1]] += 1
            if q.shape[1] == NEED.heads:
                # A first call compiles.
                race.now += race.costs[name] / 1000 + (race.calls[name, q.shape[1], k.shape[1]] == 1)
            return tiled_attention(q, k, v, layout, scoring)

        return attend, lambda device, need: "it is not installed" if name == "flash-attn" else ""

    monkeypatch.setattr(choice, "_BACKENDS", {name: stand_in(name) for name in choice._BACKENDS})
    monkeypatch.setattr(choice, "time", SimpleNamespace(perf_counter=lambda: race.now))
    for name, value in {"_TIMED_ROWS": (5, 3), "_TIMED_VALUES": 1, "_TIMED_ROUNDS": 2}.items():
        monkeypatch.setattr(choice, name, value)
    return race


@pytest.mark.parametrize(("varlen", "winner"), [(3.0, "Triton"), (1.9, "Triton"), (1.7, "varlen_attn")])
def test_triton_is_taken_unless_another_is_clearly_faster(race, varlen, winner):
    race.costs = {"Triton": 2.0, "varlen_attn": varlen}
    chosen = choose_attention(CARD, NEED)
    assert chosen.backend == winner and f"{varlen:.2f} ms in varlen_attn, 2.00 ms in Triton" in chosen.reason
    assert ("deterministic" in chosen.reason) == (varlen == 1.9)
    assert race.calls["Triton", 6, 3] and {name for name, _, _ in race.calls} == {"Triton", "varlen_attn"}


def test_later_starts_and_other_batches_make_the_same_choice_without_a_timing(race):
    race.costs = {"Triton": 2.0, "varlen_attn": 1.0}
    first, timed = choose_attention(CARD, NEED), race.calls["Triton", 6, 3]
    race.costs["Triton"] = 0.1
    self_tests._measurements.clear()
    for need in (NEED, Need(torch.bfloat16, 16, windowed=True, shared=True, heads=6, kv_heads=3)):
        assert choose_attention(CARD, need) == first
    assert race.calls["Triton", 6, 3] == timed


def test_a_timing_that_fails_leaves_torchs_kernel_and_says_so(race):
    race.costs = {"varlen_attn": 1.0}
    chosen = choose_attention(CARD, NEED)
    assert (chosen.backend, chosen.reason) == ("varlen_attn", "it could not be timed against Triton")


@pytest.mark.any_device
def test_a_gpu_with_two_flash_kernels_times_them(device):
    if not describe(device).flash_in_torch:
        pytest.skip("this device has one flash kernel at most")
    chosen = choose_attention(describe(device), Need(torch.bfloat16, 128, heads=32, kv_heads=8))
    assert " ms in varlen_attn" in chosen.reason and " ms in Triton" in chosen.reason
