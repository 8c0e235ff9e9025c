import pytest

from anytune.errors import InputError
from anytune.hardware import collectives
from anytune.hardware.collectives import backend_name, device_of_process
from anytune.hardware.selection import named_device


@pytest.mark.parametrize(
    ("name", "backend"),
    [("h100", "NCCL"), ("mi250x", "RCCL"), ("rtx4090-windows", "gloo"), ("arc-b580", "XCCL"), ("cpu-avx2", "gloo")],
)
def test_each_make_has_its_back_end(name, backend):
    assert backend_name(named_device(name)) == backend


@pytest.fixture
def cards(monkeypatch):
    """Makes this machine seem to have such devices. Gives the list of those that are then asked for."""

    def pretend(**counts):
        asked = []
        monkeypatch.setattr(collectives, "device_counts", lambda: {"cuda": 0, "mps": 0, "cpu": 1} | counts)
        monkeypatch.setattr(collectives, "choose_device", lambda name: asked.append(name) or named_device("h100"))
        monkeypatch.setattr("torch.accelerator.set_device_index", lambda _: None)
        return asked

    return pretend


def test_a_process_takes_the_card_of_its_local_rank_or_the_one_that_a_scheduler_left_it(cards):
    asked = cards(cuda=4)
    device_of_process("auto", 3, False), device_of_process("cuda", 1, True), device_of_process("cpu", 9, False)
    assert asked == ["cuda:3", "cuda:1", "cpu"]
    asked = cards(cuda=1)
    device_of_process("auto", 3, True)
    assert asked == ["cuda:0"]


def test_a_process_takes_its_card_before_a_child_tries_it(cards, monkeypatch):
    asked = cards(cuda=4)
    monkeypatch.setattr("torch.accelerator.set_device_index", asked.append)
    device_of_process("auto", 3, False)
    assert asked == [3, "cuda:3"]


@pytest.mark.parametrize(
    ("counts", "device", "message"),
    [
        ({"cuda": 1}, "auto", "a GPU of its own, and this machine has 1"),
        ({"cuda": 4}, "cuda:2", "CUDA_VISIBLE_DEVICES"),
        ({"mps": 1}, "auto", "cannot share Apple's GPU"),
    ],
)
def test_processes_share_no_gpu(cards, counts, device, message):
    cards(**counts)
    with pytest.raises(InputError, match=message):
        device_of_process(device, 1, False)
