"""The plan against a simulated step, with each way in which an attention back end repeats keys and values."""

import pytest

pytest.importorskip("triton")

from anytune.data.batching import Limits
from anytune.ops.attend import choice, fast
from anytune.planner import layer_memory
from tests.simulated_gpu import LLAMA_8B, QWEN_06B, simulated_gpu
from tests.tiers import grid
from tests.training.test_gpu_path import Trainer, levels, rows_of

SIZES = {"8B": LLAMA_8B, "0.6B": QWEN_06B}
# The back end, and whether torch's `varlen_attn` takes grouped heads.
WAYS = {
    "repeated heads": ("varlen_attn", False),
    "grouped heads": ("varlen_attn", True),
    "in place": ("Triton", False),
}
# Each nearly fills a micro-batch, and the tiles of its MLPs, as the planner assumes.
LOADS = {
    "short rows": (rows_of([512] * 8), Limits(4096)),
    "a shared prefix": (rows_of([447] * 16, 1024), Limits(8192)),
    "a held prefix": (rows_of([*[256] * 16, 2048], 1024), Limits(4096, max_cached_prefix=1024)),
}


@grid(way=WAYS, name=SIZES, load=LOADS, slow=[("repeated heads", "8B", "a shared prefix")])
def test_the_predicted_peak(monkeypatch, way, name, load):
    (backend, has_gqa), (rows, limits), ratios = WAYS[way], LOADS[load], {}
    if has_gqa and not fast.has_enable_gqa():
        pytest.skip("this torch has no enable_gqa")
    monkeypatch.setattr(choice, "_best_first", lambda _: (backend,))
    for module in (fast, layer_memory):
        monkeypatch.setattr(module, "has_enable_gqa", lambda: has_gqa)
    with simulated_gpu("h100") as gpu:
        trainer = Trainer(gpu, SIZES[name], 4)
        for level, recompute in levels(4).items():
            predicted, simulated = trainer.predicted_and_simulated(rows, recompute, limits)
            ratios[level] = round(predicted / simulated, 3)
    print(way, name, load, list(ratios.values()))
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios
