"""A loss over units of several rows, run through the passes, against transformers + PEFT running each row alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from anytune.data.batching import Limits, Packing, every_micro_batch
from anytune.data.collating import lay_out
from anytune.data.examples import Example
from anytune.data.splits import Splits
from anytune.inference.passes import LossSums, run_idle_pass, run_passes
from anytune.inference.scoring import NextTokenLoss
from anytune.models.adapters.lora import attach
from anytune.models.loading.load import load_model
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from anytune.models.network import prepare_network
from anytune.nn.recompute import Recompute
from anytune.objectives.sft import SFT
from anytune.planner.schedule import Schedule
from anytune.recipe.files import make_recipe
from anytune.runs.adapter_files import read_adapter
from tests import oracle
from tests.data.test_batching import random_units
from tests.parity.compare import row_logprobs, weighted_sum
from tests.toolkit.common import TOLERANCES, assert_same_gradients, gradients

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

SHARING = Packing("flat", shares=True, whole_rows=False)


def unit_loss(policy):
    """Not a sum over rows or tokens, so it is wrong unless it gets each unit whole and in order."""
    return (weighted_sum(policy) / 10).square()


class UnitLoss:
    metrics = ("rows", "logprob")
    reads_logprobs = True

    def loss(self, scores):
        policy = scores.logprobs()
        total = torch.stack(list(map(unit_loss, policy))).sum()
        rows = [row for unit in policy for row in unit]
        return LossSums(total, len(scores.units), (total.new_tensor(len(rows)), torch.cat(rows).sum()))


@pytest.fixture
def models(model_folder, tmp_path, device):
    def make(dtype=torch.float32, targets=("q_proj", "v_proj", "down_proj", "lm_head"), **config):
        """Our network and PEFT's model, with the same adapter."""
        base = model_folder(**config)
        adapter = oracle.save_adapter(base, tmp_path, list(targets))
        network = prepare_network(load_model(find_model(str(base)), Storage(device, dtype)))
        attach(network.model, read_adapter(adapter).lora)
        return network, oracle.adapted_model(base, adapter)

    return make


def expected_totals(theirs, units):
    """It leaves the gradients on `theirs`."""
    theirs.zero_grad()
    policy = [row_logprobs(theirs, unit) for unit in units]
    (total := sum(map(unit_loss, policy))).backward()
    return [total.item(), sum(map(len, units)), sum(row.sum().item() for unit in policy for row in unit)]


def assert_same_totals(network, batches, units, expected, theirs, recompute=None):
    network.model.zero_grad()
    totals = run_passes(network, UnitLoss(), batches, recompute=recompute)
    assert totals.terms == len(units) and totals.sums.tolist() == pytest.approx(expected, rel=1e-4)
    assert_same_gradients(network.model, theirs)


def test_units_get_their_rows_through_any_tree_and_any_cut(models, device):
    (network, theirs), seen = models(), Counter()
    recomputed = Recompute(mlps=2, layers=2, tile=7)
    for seed in range(4):
        units = random_units(random.Random(seed))
        expected = expected_totals(theirs, units)
        for limits, recompute in [
            (Limits(1, max_cached_prefix=999), recomputed),
            (Limits(40, max_cached_prefix=9), None),
            (Limits(999), None),
        ]:
            batches = lay_out(units, SHARING, limits, device)
            assert_same_totals(network, batches, units, expected, theirs, recompute)
            for batch in every_micro_batch([x.source for x in batches]):
                if batch.continuations:
                    seen["a unit ends in a cached prefix" if batch.units else "a prefix alone"] += 1
                    seen["nested prefixes"] += batch.starts[0] > 0
            seen["labels in a cached prefix"] += any(x.continuations and x.label_count for x in batches)
    assert len(+seen) == 4, seen


@pytest.mark.parametrize(("packing", "is_head_fused"), [("padded", True), ("single", True), ("padded", False)])
def test_a_models_own_layers_and_logits(models, device, packing, is_head_fused):
    network, theirs = models(family="cohere", logit_scale=0.5, tie_word_embeddings=False)
    network = replace(network, packing=packing, logit_transform=network.logit_transform if is_head_fused else None)
    units = random_units(random.Random(0))
    batches = lay_out(units, Packing(packing), Limits(200), device)
    assert_same_totals(network, batches, units, expected_totals(theirs, units), theirs)


def test_fp16_gradients_carry_the_loss_scale_through_a_cached_prefix(models, device):
    network, theirs = models(torch.float16)
    units = random_units(random.Random(0))
    batches = lay_out(units, SHARING, Limits(1, max_cached_prefix=999), device)
    assert any(batch.continuations for batch in batches)
    run_passes(network, UnitLoss(), batches, loss_scale=16.0)
    expected_totals(theirs, units)
    assert_same_gradients(network.model, theirs, 3 * TOLERANCES["fp16"], factor=16)


@pytest.mark.parametrize("loss", [UnitLoss(), NextTokenLoss()], ids=["units", "sft"])
def test_a_rank_without_rows_has_zero_totals_and_can_keep_in_step(models, device, monkeypatch, loss):
    network, passes = models()[0], []
    totals = run_passes(network, loss, [])
    assert totals.terms == 0 and totals.sums.tolist() == [0.0] * (1 + len(loss.metrics))

    monkeypatch.setattr(type(network), "run_pass", lambda _, work: passes.append(torch.is_grad_enabled()) or work())
    run_idle_pass(network)
    assert all(grad is not None and not grad.any() for grad in gradients(network.model).values())
    idle = passes.copy()
    run_passes(network, loss, lay_out(random_units(random.Random(0)), SHARING, Limits(9999), device))
    assert idle and passes == idle * 2


def test_sft_gives_each_row_once_an_epoch_and_resumes_in_the_same_order():
    rows = [Example(str(index), [1, index], [1, index]) for index in range(7)]
    recipe = make_recipe(None, {"model": "unused", "data": "unused", "batch_size": 2, "epochs": 2})
    objective = SFT(recipe, Splits(rows[:5], rows[5:]), Schedule.of(recipe.model_copy(update={"lr": 1}), 5))
    steps = list(objective.steps(0))
    assert list(map(len, steps)) == [2, 2, 1] * 2 and list(objective.steps(4)) == steps[4:]
    assert sorted(row.origin for step in steps[:3] for (row,) in step) == list("01234")
    assert list(objective.held_out) == [(rows[5],), (rows[6],)] and not SFT(recipe).held_out
