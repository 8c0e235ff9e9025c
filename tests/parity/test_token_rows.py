"""Rows for single tokens learn what PEFT's `trainable_token_indices` learn, on every path."""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from anytune.data.batching import Limits
from tests import new_tokens, oracle
from tests.families import FUSED
from tests.new_tokens import CLOSE, GROWN, OPEN, UNUSED
from tests.parity.compare import GRADIENT_TOLERANCE, SIXTEEN_BITS, assert_learns_alike, prepare
from tests.parity.test_own_layers import FAMILIES
from tests.parity.test_same_gradients import LEVELS, expected_of, worst_error
from tests.tiers import tiered
from tests.tiny import VOCABULARY, random_tree, relative_error, skip_unless_supported

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

IDS = [CLOSE, OPEN, UNUSED]
BOTH = {"embed_tokens": IDS, "lm_head": IDS}
TIED = {"tie_word_embeddings": True}
ON_HEAD = ["lm_head", "q_proj"]
GEMMA = {"family": "vaultgemma", **FAMILIES["vaultgemma"]}
# The model, the adapter's indices and targets, the recipe's keys, and the layers that must run.
CASES = {
    "tied": (TIED, IDS, "all-linear", {}, "fused"),
    "untied": ({}, BOTH, "all-linear", {}, "fused"),
    "tied, not grown": (TIED | {"vocab_size": GROWN + 5}, [CLOSE, 7], "all-linear", {}, "fused"),
    "untied, not grown": (
        {"vocab_size": GROWN},
        {"embed_tokens": [OPEN], "lm_head": [CLOSE, 7]},
        ["q_proj"],
        {},
        "fused",
    ),
    "the embedding alone": ({}, [OPEN], "all-linear", {}, "fused"),
    "tied, with rows of their own": (TIED, {"embed_tokens": [OPEN], "lm_head": [CLOSE]}, ["q_proj"], {}, "fused"),
    "LoRA on a tied head": (TIED, IDS, ON_HEAD, {}, "fused"),
    "LoRA on the head": ({}, {"embed_tokens": IDS, "lm_head.base_layer": IDS}, ON_HEAD, {}, "fused"),
    "a padding row": (TIED | {"vocab_size": GROWN, "pad_token_id": CLOSE}, IDS, "all-linear", {}, "fused"),
    "nf4": ({}, BOTH, "all-linear", {"quantize": "nf4"}, "fused"),
    "narrow storage": (TIED | {"dtype": torch.bfloat16}, IDS, "all-linear", {}, "fused"),
    "reference": (TIED, IDS, ON_HEAD, {"kernels": "reference"}, "the model's own"),
    "gpt2": ({"family": "gpt2", **FAMILIES["gpt2"]}, IDS, "all-linear", {"recompute": "all"}, "the model's own"),
    "a scaled embedding": (GEMMA, IDS, "all-linear", {}, "the model's own"),
    "a scaled embedding, fused": (FUSED["gemma2"] | {"dtype": torch.bfloat16}, IDS, "all-linear", {}, "fused"),
    "a bias": ({"family": "phi"}, BOTH, "all-linear", {}, "the model's own"),
    "a bias, reference": ({"family": "phi"}, BOTH, "all-linear", {"kernels": "reference"}, "the model's own"),
}


def pair(recipe, tmp_path, model, indices, targets="all-linear", **keys):
    folder = new_tokens.save_model(tmp_path / "model", **model)
    adapter = new_tokens.save_adapter(folder, tmp_path / "start", indices, targets)
    ours = prepare(recipe, model=folder, init_adapter=adapter, max_length=256, **keys)
    return ours, new_tokens.adapted_model(folder, adapter, nf4="quantize" in keys)


@pytest.mark.parametrize(
    "name", tiered(CASES, quick=["LoRA on a tied head"], slow=["untied", "nf4", "a bias", "reference"])
)
def test_losses_and_every_gradient(recipe, tmp_path, name):
    model, indices, targets, keys, layers = CASES[name]
    ours, theirs = pair(recipe, tmp_path, model, indices, targets, **keys)
    assert_learns_alike(ours, theirs)
    assert ours.plan["layers"].value == layers
    assert ours.plan["head"].value == ("the model's own" if "kernels" in keys else "fused")
    assert any("trainable_tokens" in name for name in ours.gradients())


@pytest.mark.slow
def test_a_models_own_logits(recipe, tmp_path):
    ours, theirs = pair(recipe, tmp_path, GEMMA, IDS)
    ours.stepper.network = replace(ours.stepper.network, logit_transform=None)
    assert_learns_alike(ours, theirs)


@pytest.mark.slow
def test_shared_prefixes_and_recomputation(recipe, tmp_path):
    # Random rows use every token, so a third of them get rows.
    model = TIED | {"vocab_size": VOCABULARY}
    ours, theirs = pair(recipe, tmp_path, model, list(range(0, VOCABULARY, 3)), max_grad_norm=0)
    counted = cached = 0
    for seed in range(3):
        expected = expected_of(theirs, rows := random_tree(random.Random(seed)))
        for level, limits in itertools.product(
            ("cheap ops", "offload"), (Limits(1, max_cached_prefix=999), Limits(999))
        ):
            ours.replan(limits=limits, recompute=LEVELS[level])
            assert worst_error(ours, rows, expected) <= GRADIENT_TOLERANCE
            counted += any(batch.tensors.label_counts is not None for batch in ours.batches(rows))
            cached += any(batch.continuations for batch in ours.batches(rows))
    assert counted and cached


@pytest.mark.parametrize(("precision", "dtype"), tiered(SIXTEEN_BITS.items(), slow=[("fp16", torch.float16)]))
def test_16_bit_error_is_at_most_one_and_a_half_times_pefts(recipe, tmp_path, precision, dtype):
    skip_unless_supported(torch.device(recipe["device"]), dtype)
    ours, exact = pair(recipe, tmp_path, {"dtype": dtype}, BOTH, precision=precision, max_grad_norm=0)
    rows, theirs = (
        ours.job.splits.training,
        new_tokens.adapted_model(tmp_path / "model", tmp_path / "start", dtype=dtype),
    )
    _, expected = expected_of(exact, rows)
    (oracle.mean_loss(theirs, rows) * 1024).backward()
    ours.step(1, rows, lr=0.0)
    grads = {name: grad for name, grad in ours.gradients().items() if "trainable_tokens" in name}
    assert [grad.dtype for grad in grads.values()] == [torch.float32] * 2
    for name, grad in grads.items():
        limit = 1.5 * relative_error(oracle.trainable(theirs)[name].grad.float() / 1024, expected[name])
        assert relative_error(grad, expected[name]) <= limit
