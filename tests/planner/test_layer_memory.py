"""The planner's formulas for hybrids, mixtures and Gemma 4, against the bytes that a pass really holds on a CPU."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anytune.data.batching import Limits, MicroBatch
from anytune.data.collating import CollatedBatch
from anytune.inference.passes import run_passes
from anytune.inference.scoring import NextTokenLoss
from anytune.nn.recompute import Recompute
from anytune.ops.inventory import LayerShape
from anytune.ops.layout import FlatBatch, Layout
from anytune.planner.layer_memory import TokenCounts
from tests.families import NEWER
from tests.parity.compare import prepare
from tests.tiers import tiered
from tests.toolkit.common import token_ids

LEVELS = {
    "cheap ops": Recompute(),
    "MLPs and some layers": Recompute(mlps=4, layers=1, tile=256),
    "all but attention": Recompute(mlps=4, layers=4, tile=256, attention=4),
    "all layers": Recompute(mlps=4, layers=4, tile=256),
}
LENGTHS = (128, 110, 128, 120)
# Real proportions, in which the few values for each token and head are as nothing.
_WIDER = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 4}
_WHERE_GIVEN = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "global_head_dim": 64,
    "indexer_head_dim": 32,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


class Counter(TorchDispatchMode):
    """Tracks the live and peak bytes of the storages that ops make while it is active."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self._seen = 0, 0, set()

    def _free(self, key, size):
        self._seen.discard(key)
        self.live -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not any(x.alias_info for x in op._schema.returns) and op is not torch.ops.aten._unsafe_view.default:
            for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
                if id(storage) not in self._seen:
                    self._seen.add(id(storage))
                    self.live += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage), storage.nbytes())
            self.peak = max(self.peak, self.live)
        return result


def ratios_of(recipe, model_folder, name, changes=None, **keys):
    config = NEWER[name] | _WIDER | {key: x for key, x in _WHERE_GIVEN.items() if key in NEWER[name]} | (changes or {})
    if len(config.get("layer_types", ())) == 2:
        config["layer_types"] = config["layer_types"] * 2
    ours = prepare(recipe, model=model_folder(**config), **keys)
    network, footprint = ours.stepper.network, ours.stepper.workspace.planner.footprint
    ids, ratios = token_ids(sum(LENGTHS)), {}
    tensors = FlatBatch(ids, Layout.of(LENGTHS, ids.device), torch.arange(len(ids)), ids)
    batch = CollatedBatch(MicroBatch(), tensors, len(ids), ())
    # The first pass makes the gradients, which are counted elsewhere, and runs the self-tests.
    run_passes(network, NextTokenLoss(), [batch])
    for level, recompute in LEVELS.items():
        with Counter() as counter:
            run_passes(network, NextTokenLoss(), [batch], recompute=recompute)
        predicted = footprint.activation_bytes(TokenCounts(max(LENGTHS), len(ids), len(ids)), recompute)
        ratios[level] = round(predicted / counter.peak, 2)
    print("ratios", name, keys, ratios)
    return ratios


# Between them they have every kind of block.
_UNLIKE = ("qwen3_next", "gemma4 with experts", "gpt_oss", "qwen4_moe", "lfm2", "gemma4")


@pytest.mark.parametrize("name", tiered([x for x in _UNLIKE if x in NEWER], quick=[0], slow=[1]))
def test_the_predicted_peak(recipe, model_folder, name):
    ratios = ratios_of(recipe, model_folder, name)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mixtral", {"targets": "all-linear,experts"}),
        *((name, {"precision": "bf16"}) for name in ("gemma4 with experts", "qwen4") if name in NEWER),
    ],
)
def test_the_predicted_peak_with_other_keys(recipe, model_folder, name, keys):
    ratios = ratios_of(recipe, model_folder, name, **keys)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.full
def test_the_predicted_peak_of_the_chunked_delta_rule(recipe, model_folder, monkeypatch):
    """Its estimate allows for rows that fill their last chunk less well than these."""
    monkeypatch.setattr("anytune.ops.delta_rule.why_no_kernels", lambda *_: "it is left out")
    ratios = ratios_of(recipe, model_folder, "qwen3_5")
    assert all(1 <= ratio <= 1.3 for ratio in ratios.values()), ratios


_HYBRID = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "layer_types": ["linear_attention", "full_attention"],
}
_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
ON_A_GPU = {
    "qwen3_5_text": (LayerShape(2560, 9216, 16, 4, 256), 2, _HYBRID),
    "gemma4_text": (LayerShape(1536, 6144, 8, 1, 256), 4, _SHARING | {"use_double_wide_mlp": True}),
}


@pytest.mark.parametrize("family", tiered(ON_A_GPU, slow=[0]))
def test_on_a_simulated_gpu_a_step_never_waits_and_takes_what_was_predicted(monkeypatch, family):
    pytest.importorskip("triton")
    from tests.simulated_gpu import Sizes, simulated_gpu
    from tests.training.test_gpu_path import Trainer, rows_of

    monkeypatch.setattr("anytune.models.fused.reading.autocast_to", lambda *_: nullcontext())
    (shape, layers, options), rows = ON_A_GPU[family], rows_of([250] * 32)
    with simulated_gpu("h100") as gpu:
        trainer = Trainer(gpu, Sizes(shape, layers, 262_144, True, family, options), layers)
        for recompute in (Recompute(cheap_ops=False), Recompute(mlps=layers, layers=layers, tile=4096)):
            predicted, simulated = trainer.predicted_and_simulated(rows, recompute, Limits(1 << 20))
            print("ratios", family, round(predicted / simulated, 2))
            assert 0.95 <= predicted / simulated <= 1.15
