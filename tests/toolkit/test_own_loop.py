"""Gradients in a hand-written loop, in every mix of dtypes, against transformers + PEFT in fp32."""

import itertools
from unittest import mock

import pytest
import torch

import anytune
from anytune.hardware.precision import DTYPES
from anytune.ops.adapters import kept_by
from anytune.ops.projection import Joined
from tests import oracle, tiny
from tests.tiers import grid
from tests.toolkit.common import TOLERANCES, assert_same_gradients, batch, gradients, on, token_ids

pytestmark = pytest.mark.any_device

BASES = {"16-bit": torch.bfloat16, "fp32": torch.float32, "nf4": torch.float32}


def adapted(route, folder, adapter, base, compute, dropout, device):
    if route != "speed_up":
        model, _ = anytune.load(folder, quantize="nf4" if base == "nf4" else "none", precision=compute, device=device)
        return anytune.add_lora(model, init_adapter=adapter, dropout=dropout)
    model = oracle.adapted_model(folder, adapter, BASES[base], nf4=base == "nf4")
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module["default"] = torch.nn.Dropout(dropout)
    return anytune.speed_up(model.to(device), precision=compute)


def backward(model, ids, autocast=None, scaled=False):
    """The loop under test. Returns the dropout masks that forward drew."""
    masks, forward = [], Joined.forward

    def watched(self, x, *args, **options):
        y, saved = forward(self, x, *args, **options)
        drawn = zip(saved[0::2], self.projections, strict=False)
        masks.extend(kept_by(key, *x.shape, own.adapter.dropout).cpu() for key, own in drawn if key is not None)
        return y, saved

    optimizer = torch.optim.SGD(oracle.trainable(model).values(), lr=0)
    scaler = torch.amp.GradScaler(ids.device.type, enabled=scaled)
    optimizer.zero_grad()
    torch.manual_seed(0)
    with mock.patch.object(Joined, "forward", watched), torch.autocast(ids.device.type, autocast, autocast is not None):
        loss = -model(ids).logits.float().mean()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    return masks


def reference_gradients(folder, adapter, base, ids, masks, dropout):
    model, masks = oracle.adapted_model(folder, adapter, nf4=base == "nf4"), iter(masks)
    for name, module in model.named_modules():
        if dropout and name.endswith("lora_A.default"):
            module.register_forward_pre_hook(lambda _, args: args[0] * next(masks).view(args[0].shape) / (1 - dropout))
    (-model(ids).logits.float().mean()).backward()
    assert next(masks, None) is None
    return gradients(model)


@grid(
    dropout=[0, 0.05],
    compute=DTYPES,
    base=BASES,
    route=["load", "speed_up", "own layers"],
    slow=[(0.05, "fp16", "nf4", "load"), (0, "bf16", "16-bit", "speed_up"), (0.05, "fp32", "fp32", "own layers")],
)
def test_every_combination(model_folder, tmp_path, device, route, base, compute, dropout):
    tiny.skip_unless_supported(device, DTYPES[compute])
    folder, ids = model_folder("helium" if route == "own layers" else "llama", BASES[base]), token_ids(2, 11)
    adapter = oracle.save_adapter(folder, tmp_path)
    model = adapted(route, folder, adapter, base, compute, dropout, device).train()
    expected = reference_gradients(folder, adapter, base, ids, backward(model, ids.to(device)), dropout)
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported()
    autocasts, errors = [None, torch.float16, *[torch.bfloat16] * has_bf16], []
    for checkpointing, autocast, scaled in itertools.product([False, True], autocasts, [False, True]):
        oracle.set_checkpointing(model, checkpointing)
        with tiny.own_code_calls(model, "self_attn", "mlp") as own_calls:
            backward(model, ids.to(device), autocast, scaled)
        assert bool(own_calls) == (route == "own layers")
        assert all(x.dtype == torch.float32 and x.isfinite().all() and x.any() for x in gradients(model).values())
        errors.append(assert_same_gradients(model, expected, TOLERANCES[compute]))
    print(f"{len(errors)} combinations, worst gradient off by {max(errors):.1e}")


@grid(family=["llama", "helium"], through=["logits", "labels"], slow=[("llama", "labels")])
def test_fp16_without_a_scaler_at_32000_by_2048_logits(model_folder, tmp_path, device, family, through):
    """Each logit's gradient is 1.5e-8, which fp16 rounds to zero."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "num_hidden_layers": 1}
    folder, ids = model_folder(family, vocab_size=32_000, **sizes), token_ids(16, 128)
    adapter = oracle.save_adapter(folder, tmp_path)
    model, expected = adapted("load", folder, adapter, "fp32", "fp16", 0, device), oracle.adapted_model(folder, adapter)
    for each, ids_there in ((model.train(), ids.to(device)), (expected, ids)):
        output = each(ids_there, labels=ids_there if through == "labels" else None)
        (output.loss if through == "labels" else -output.logits.float().mean()).backward()
    print(f"worst gradient off by {assert_same_gradients(model, expected, TOLERANCES['fp16']):.1e}")


@grid(checkpointing=[False, True], family=["llama", "helium", "mixtral"], quick=[(True, "llama"), (False, "mixtral")])
def test_fp16_by_the_callers_autocast_without_a_scaler(model_folder, tmp_path, device, family, checkpointing):
    folder, ids = model_folder(family), token_ids(2, 11)
    adapter = oracle.save_adapter(folder, tmp_path, ["q_proj", "k_proj", "o_proj"])
    model, expected = (oracle.adapted_model(folder, adapter) for _ in range(2))
    oracle.set_checkpointing(anytune.speed_up(model.to(device)).train(), checkpointing)
    with torch.autocast(device.type, torch.float16):
        loss = model(ids.to(device)).logits.float().mean()
    for each in (loss, expected(ids).logits.mean()):
        (each * 1e-6).backward()
    assert assert_same_gradients(model, expected, TOLERANCES["fp16"]) > 1e-5


@grid(
    compute=["fp32", "fp16"],
    family=["llama", "helium"],
    reentrant=[None, False, True],
    quick=[("fp16", "llama", False), ("fp32", "helium", True)],
)
def test_two_padded_batches_with_factors_and_a_penalty_in_one_backward(
    model_folder, tmp_path, device, family, compute, reentrant
):
    folder = model_folder(family)
    adapter = oracle.save_adapter(folder, tmp_path)
    model, expected = (
        adapted("load", folder, adapter, "fp32", compute, 0, device),
        oracle.adapted_model(folder, adapter),
    )
    oracle.set_checkpointing(model.train(), reentrant is not None, use_reentrant=bool(reentrant))
    for each, where in ((model, device), (expected, "cpu")):
        first, second = (each(**on(where, rows)).loss for rows in (batch(), batch((4, 9), "left")))
        penalty = sum(x.square().sum() for x in oracle.trainable(each).values())
        # Backward under autocast must compute as forward did.
        with torch.autocast(device.type, torch.float16, enabled=each is model and family == "llama"):
            (first * -3 + second * 1e-3 + penalty * 1e-2).backward()
    assert_same_gradients(model, expected, TOLERANCES[compute])


def test_a_scaler_sees_a_loss_that_overflowed(model_folder, tmp_path, device):
    model = adapted("load", model_folder(), oracle.save_adapter(model_folder(), tmp_path), "fp32", "fp16", 0, device)
    (model.train()(token_ids(1, 5).to(device)).logits.mean() * torch.inf).backward()
    assert not any(grad.isfinite().all() for grad in gradients(model).values())
