"""A graph replays the C kernels on new inputs, and never leaves out what torch would have done."""

import weakref

import pytest
import torch

from anytune.kernels.cpu.graphs import Graphs
from anytune.ops.activations import gated_forward

BETWEEN = {
    "a view": (lambda x: x.unflatten(1, (2, -1)).flatten(1), True),
    "arithmetic": (lambda x: x * 2, False),
    "arithmetic in place": (lambda x: x.mul_(2), False),
    "a copy that looks like a view": (lambda x: x[:, ::2].contiguous(), False),
    "an index": (lambda x: x[[1, 0]], False),
    "a value read by Python": (lambda x: x[:, : 8 if x[0, 0].item() > 0 else 4], False),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_a_function_of_kernels_and_views_is_replayed(name):
    (between, is_replayed), graphs, calls = BETWEEN[name], Graphs(True), []

    def function(x):
        return gated_forward(between(gated_forward(x, False)), True)

    # The two shapes share one pool.
    for seed, rows in enumerate([2, 300] * 5):
        x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
        expected = function(x.clone())
        assert torch.equal(graphs.run(lambda x=x: calls.append(None) or function(x), [x]), expected)
    assert len(calls) == (4 if is_replayed else 10)


def test_graphs_of_many_shapes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("anytune.kernels.cpu.graphs._MOST_BYTES", 10_000)
    graphs, inputs = Graphs(True), []
    for rows in range(20, 40):
        for _ in range(3):
            inputs.append(weakref.ref(x := torch.rand(rows, 64)))
            assert torch.equal(graphs.run(lambda x=x: gated_forward(x, False), [x]), gated_forward(x, False))
    assert sum(x() is not None for x in inputs) <= 3
