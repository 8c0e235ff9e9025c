"""Dropout under recomputation, where torch's checkpoint restores no generator, as on Apple GPUs."""

import contextlib
import functools
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from transformers import LlamaModel

import anytune
from anytune.models.fused.decoder import use_fused_blocks
from anytune.models.network import Network
from anytune.models.own_layers import probe_batch
from anytune.nn.recompute import Recompute
from tests import oracle
from tests.toolkit.common import assert_same_gradients, batch, gradients


@pytest.fixture
def model(model_folder, tmp_path, monkeypatch):
    class TorchWithoutReplay(SimpleNamespace):
        def __getattr__(self, name):
            return getattr(torch, name)

    random = SimpleNamespace(fork_rng=lambda **_: contextlib.nullcontext())
    monkeypatch.setattr(torch.utils.checkpoint, "torch", TorchWithoutReplay(set_rng_state=id, random=random))
    model, _ = anytune.load(model_folder(), precision="fp32", device="cpu")
    return anytune.add_lora(model, dropout=0.5, init_adapter=oracle.save_adapter(model_folder(), tmp_path / "start"))


def after_backward(model, loss):
    """The gradients, and the next random number."""
    model.train().zero_grad()
    torch.manual_seed(0)
    loss().backward()
    return gradients(model), torch.rand(())


@pytest.mark.parametrize("packing", ["flat", "padded"])
def test_a_runs_recomputed_layers_replay_their_masks(model, packing):
    network = Network(model, packing, model.logit_transform, "", "", "")
    loss = functools.partial(network.summed_loss, probe_batch(model, 9, 5))
    # A run's decoder has no entry for other loops, which would see to the masks itself.
    model.get_decoder().__class__ = LlamaModel
    use_fused_blocks(model.get_decoder())
    expected, next_draw = after_backward(model, loss)
    assert after_backward(model, lambda: loss(recompute=Recompute(layers=2, mlps=2)))[1] == next_draw
    assert_same_gradients(model, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_checkpointing_replays_the_masks(model, reentrant):
    expected, next_draw = after_backward(model, lambda: model(**batch()).loss)
    oracle.set_checkpointing(model, True, use_reentrant=reentrant)
    assert after_backward(model, lambda: model(**batch()).loss)[1] == next_draw
    assert_same_gradients(model, expected)
