"""Models, batches, and what one process of plain transformers and PEFT learns from the batches of both."""

import re
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import anytune
from tests import oracle
from tests.sharding.ranks import RANKS, report, told
from tests.tiny import relative_error
from tests.toolkit.common import batch

LEARNING_RATE = 0.05


class Files(NamedTuple):
    model: Path
    adapter: Path


def plain(route, files):
    """The untouched model that a route is compared with."""
    if route == "full":
        return oracle.base_model(files.model).train()
    return oracle.adapted_model(*files, nf4=route == "nf4").train()


def fast(route, files):
    if route == "nf4":
        model, _ = anytune.load(files.model, quantize="nf4", precision="fp32", device="cpu")
    elif route == "add_lora":
        model = AutoModelForCausalLM.from_pretrained(files.model)
    else:
        return anytune.speed_up(plain(route, files))
    return anytune.add_lora(model, init_adapter=files.adapter).train()


def steps():
    """Each step's batch for each process: one is padded and the other not, and then one has no target."""
    padded, whole, left = batch((19, 7, 12)), batch((9, 9)), batch((5, 14), side="left")
    del whole["attention_mask"]
    return [(padded, whole), (whole | {"labels": torch.full((2, 9), -100)}, left), (left, padded)]


def share_of_targets(batches):
    """Gradients are averaged over processes, so each divides its loss by this."""
    return sum(int((x["labels"][:, 1:] != -100).sum()) for x in batches) / RANKS


def trained_alone(model, schedule=None):
    """Each step's loss, and how far each weight has moved."""
    start, losses = weights(model), []
    optimizer = torch.optim.SGD(oracle.trainable(model).values(), LEARNING_RATE)
    for batches in schedule or steps():
        loss = sum(model(**x, num_items_in_batch=share_of_targets(batches)).loss for x in batches) / RANKS
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, start, weights(model)


def train(model, schedule=None, update=None):
    """Each step's loss over both processes. `update` takes a loss, and stands in for backward and SGD."""
    optimizer, losses = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], LEARNING_RATE), []
    for batches in schedule or steps():
        loss = model(**batches[dist.get_rank()], num_items_in_batch=share_of_targets(batches)).loss
        if update is None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            update(loss)
        dist.all_reduce(total := loss.detach().float())
        losses.append(total.item() / RANKS)
    return losses


def weights(model):
    """Copies of the trainable weights, by the names that they have without any wrapper."""
    wrappers = r"_(fsdp|checkpoint)_wrapped_module\.|^module\."
    named = {
        re.sub(wrappers, "", name).removeprefix("base_model.model."): x for name, x in oracle.trainable(model).items()
    }
    return {name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone() for name, x in named.items()}


def saved_weights(files, folder):
    """The weights of a saved adapter, as PEFT reads them."""
    return weights(oracle.adapted_model(files.model, folder))


def assert_learned_the_same(losses, learned, expected, tolerance=1e-4):
    """Weights are compared by how far they have moved, so that their start hides no error."""
    expected_losses, start, end = expected
    assert learned.keys() == end.keys(), learned.keys() ^ end.keys()
    of_losses = [abs(ours / theirs - 1) for ours, theirs in zip(losses, expected_losses, strict=True)]
    of_weights = {name: relative_error(x - start[name], end[name] - start[name]) for name, x in learned.items()}
    assert all(error <= tolerance for error in of_losses), (losses, expected_losses)
    assert all(error <= tolerance for error in of_weights.values()), of_weights
    report(
        f"losses {[round(x, 5) for x in losses]}, one process {[round(x, 5) for x in expected_losses]}; "
        f"the largest relative error among {len(learned)} updates is {max(of_weights.values()):.1e}"
    )


@contextmanager
def fused_ops():
    """For each call that gives a loss, the names of the autograd nodes behind it."""
    calls = []

    def note(module, _, output):
        if (loss := getattr(output, "loss", None)) is not None and "lm_head" in module._modules:
            seen, waiting = set(), [loss.grad_fn]
            while waiting:
                if (node := waiting.pop()) is not None and node not in seen:
                    seen.add(node)
                    waiting += [following for following, _ in node.next_functions]
            calls.append([node.name() for node in seen])

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield calls


def assert_ran_fused(calls, layers=2, head=1):
    counts = {tuple(map(x.count, ("_ToHeadsBackward", "_WholeMlpBackward", "_HeadLossBackward"))) for x in calls}
    assert counts == {(layers, layers, head)}, counts


def shard(model, head="alone", **options):
    """FSDP2 on each layer and the root. The head is a unit `alone`, `with the norm`, or `in the root`."""
    options["mesh"], decoder = init_device_mesh("cpu", (RANKS,)), model.get_decoder()
    for layer in decoder.layers if hasattr(decoder, "layers") else decoder.h:
        fully_shard(layer, **options)
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    if head != "in the root":
        unit = [output] if head == "alone" else [decoder.norm, output]
        if embedding.weight is output.weight:
            unit.insert(0, embedding)
        else:
            fully_shard(embedding, **options)
        fully_shard(unit, **options)
    return fully_shard(model, **options)


def assert_refused(words, call, *args, **kwargs):
    with pytest.raises(anytune.InputError, match=words):
        call(*args, **kwargs)


def was_told(words):
    return any(words in line for line in told)


def assert_same_adapter(files, folder, expected):
    saved = saved_weights(files, folder)
    assert saved.keys() == expected.keys(), saved.keys() ^ expected.keys()
    assert all(torch.equal(x, expected[name].float()) for name, x in saved.items())


def checkpoint_layers(model, how):
    if how.startswith("transformers"):
        oracle.set_checkpointing(model, True, use_reentrant="re-entrant" in how)
    else:
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "LlamaDecoderLayer")
    return model


@torch.no_grad()
def assert_answers_the_same(model, alone):
    ids = steps()[0][1]["input_ids"][dist.get_rank()][None]
    model.eval(), alone.eval()
    assert relative_error(model(input_ids=ids).logits, alone(input_ids=ids).logits) < 1e-4
    options = {"input_ids": ids, "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**options, synced_gpus=True), alone.generate(**options))
