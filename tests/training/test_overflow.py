"""A model whose activations do not fit in fp16, on a device where `auto` picks fp16."""

import dataclasses
import json

import pytest
import torch

import anytune
from anytune.hardware import precision
from anytune.hardware.selection import named_device
from anytune.nn.linear import AdaptableLinear
from tests import oracle, tiny
from tests.parity.compare import prepare
from tests.toolkit.common import assert_same_gradients

RARE = "\x07"


@pytest.fixture(autouse=True)
def _auto_is_as_on_a_t4(monkeypatch):
    best = precision._best_precision
    monkeypatch.setattr(precision, "_best_precision", lambda device: best(named_device("t4")))


def overflowing(folder, family="llama", always=True):
    """With `always` off, only the rare character overflows, so the probe at loading cannot know."""
    model, tokenizer = tiny.model(family), tiny.tokenizer()
    layer, (rare,) = model.model.layers[0], tokenizer(RARE)["input_ids"]
    with torch.no_grad():
        for module in (layer.self_attn.o_proj, layer.mlp.gate_proj, layer.mlp.up_proj):
            module.weight[0] = 0
        model.model.embed_tokens.weight[:, 0] = 1 if always else 0
        model.model.embed_tokens.weight[rare, 0] = 50
        layer.mlp.gate_proj.weight[0, 0] = layer.mlp.up_proj.weight[0, 0] = 5000 if always else 100
    model.half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("family", ["llama", "helium"])
def test_auto_keeps_the_storage_and_computes_in_fp32(recipe, tmp_path, family, quantize, capsys):
    keys = {"model": overflowing(tmp_path / "model", family), "quantize": quantize}
    auto, exact = (prepare(recipe, **keys, precision=name) for name in ("auto", "fp32"))
    assert dataclasses.astuple(auto.plan["precision"]) == ("fp32", "the model overflows fp16 in forward")
    assert auto.plan["layers"] == exact.plan["layers"] and "overflows fp16" in capsys.readouterr().err
    linears = [x for x in auto.stepper.network.model.modules() if isinstance(x, AdaptableLinear)]
    assert all(linear.weight.element_size() <= 2 for linear in linears)
    ours, expected = (x.step(1, x.steps[0], 1e-3) for x in (auto, exact))
    assert (ours.loss, ours.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-4)


def test_an_overflow_in_a_later_step_loses_no_step(recipe, tmp_path, command):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "the ship"}, {"text": f"the {RARE} ship"}] * 2)
    keys = {"model": overflowing(tmp_path / "model", always=False), "data": data, "batch_size": 1, "precision": "auto"}
    outcome = command("train", "--no-shuffle", **recipe | keys)
    assert outcome.code == 0 and outcome.err.index(", in fp16") < outcome.err.index("overflows fp16")
    record = json.loads((recipe["out"] / "run.json").read_bytes())
    assert (record["summary"]["steps"], record["plan"]["precision"]["value"]) == (4, "fp32")
    for outcome in (
        command("eval", recipe["out"], data=data),
        command("chat", recipe["out"], prompt=RARE, max_new_tokens=2),
    ):
        assert outcome.code == 0 and "overflows fp16" in outcome.err


def test_fp16_that_was_asked_for_is_not_changed(recipe, tmp_path, command):
    outcome = command("train", **recipe | {"model": overflowing(tmp_path / "model"), "precision": "fp16"})
    assert outcome.code == 1 and "Try --precision fp32" in outcome.err


def test_in_an_own_loop(tmp_path):
    folder = overflowing(tmp_path / "model", always=False)
    adapter = oracle.save_adapter(folder, tmp_path / "start")
    model, tokenizer = anytune.load(adapter, device="cpu")
    expected, ids = oracle.adapted_model(folder, adapter), torch.tensor([tokenizer(f"the {RARE} ship")["input_ids"]])
    for each in (model.train(), expected):
        each(ids, labels=ids).loss.backward()
    assert_same_gradients(model, expected, 1e-3)
