"""The planner's formulas for hybrids, mixtures and Gemma 4, against the bytes that a pass really holds on a CPU."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anytune.nn.recompute import Recompute
from anytune.ops.layout import FlatBatch, Layout
from anytune.training.footprint import Load
from anytune.training.passes import Passes
from tests.families import NEWER, quick_only_for
from tests.parity.compare import prepare
from tests.toolkit.common import token_ids

LEVELS = {
    "cheap ops": Recompute(),
    "MLPs and some layers": Recompute(mlps=4, layers=1, tile=256),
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
    """Of the storages that ops make while it is on."""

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
    batch = FlatBatch(ids, Layout.of(LENGTHS, ids.device), torch.arange(len(ids)), ids)
    # It makes the gradients, which are counted elsewhere, and runs the trials.
    Passes(network).summed_loss([batch])
    for level, recompute in LEVELS.items():
        with Counter() as counter:
            Passes(network, recompute=recompute).summed_loss([batch])
        predicted = footprint.activation_bytes(Load(max(LENGTHS), len(ids), len(ids)), recompute)
        ratios[level] = round(predicted / counter.peak, 2)
    print("ratios", name, keys, ratios)
    return ratios


@pytest.mark.parametrize(
    "name",
    quick_only_for(
        "qwen3_next", among=[x for x in NEWER if x not in ("ministral3", "qwen3_5_moe", "lfm2_moe", "gemma4_unified")]
    ),
)
def test_the_predicted_peak(recipe, model_folder, name):
    ratios = ratios_of(recipe, model_folder, name)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("mixtral", {"targets": "all-linear,experts"}),
        *((name, {"precision": "bf16"}) for name in ("gemma4", "gemma4 with experts", "qwen4") if name in NEWER),
    ],
)
def test_the_predicted_peak_with_other_keys(recipe, model_folder, name, keys):
    ratios = ratios_of(recipe, model_folder, name, **keys)
    assert all(0.95 <= ratio <= 1.15 for ratio in ratios.values()), ratios


@pytest.mark.slow
def test_the_predicted_peak_of_the_chunked_delta_rule(recipe, model_folder, monkeypatch):
    """Its estimate allows for rows that fill their last chunk less well than these."""
    monkeypatch.setattr("anytune.ops.delta.choice.why_no_kernels", lambda *_: "it is left out")
    ratios = ratios_of(recipe, model_folder, "qwen3_5")
    assert all(1 <= ratio <= 1.3 for ratio in ratios.values()), ratios
