"""The trainer with an objective that is not next-token loss, against transformers + PEFT."""

import pytest
import torch
from safetensors.torch import load_file

import anytune
from anytune.recipe.files import make_recipe
from anytune.training import job, prepare
from tests import oracle, pairs, tiny
from tests.resuming import outcome_of, stop_after


@pytest.fixture
def keys(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "make_objective", pairs.Pairs)
    start = oracle.save_adapter(recipe["model"], tmp_path / "start")
    keys = {key: value for key, value in recipe.items() if key not in ("rank", "alpha")}
    steady = {"shuffle": False, "schedule": "constant", "warmup_steps": 0, "max_grad_norm": 0, "weight_decay": 0}
    return keys | steady | {"init_adapter": start, "eval_data": tiny.chats(3, seed=1), "lr": 1e-4}


def means_of(model, units):
    def logprobs(row):
        ids, labels = torch.tensor([row.input_ids]), torch.tensor(row.labels[1:])
        return model(input_ids=ids).logits[0, :-1].log_softmax(-1)[labels != -100, labels[labels != -100]]

    figures = [torch.stack(pairs.margin_loss(*map(logprobs, unit))) for unit in units]
    return torch.stack(figures).mean(0)


def test_its_loss_metrics_and_held_out_figures_are_those_of_peft(keys, tmp_path):
    splits = job.check(make_recipe(None, keys)).splits
    run = anytune.train(**keys)
    theirs, units = oracle.adapted_model(keys["model"], keys["init_adapter"]), pairs.paired(splits.training)
    optimizer = torch.optim.AdamW(oracle.trainable(theirs).values(), lr=keys["lr"], weight_decay=0)
    lines = tiny.read_jsonl(run.path / "metrics.jsonl")
    for start, line in zip(range(0, len(units), 4), lines, strict=True):
        optimizer.zero_grad()
        loss, margin = means_of(theirs, units[start : start + 4])
        loss.backward()
        norm = torch.nn.utils.get_total_norm([x.grad for x in oracle.trainable(theirs).values()])
        assert [line["loss"], line["margin"]] == pytest.approx([loss.item(), margin.item()], abs=1e-5)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        optimizer.step()
    held_out = means_of(theirs, pairs.paired(splits.held_out)).tolist()
    assert [lines[-1]["eval_loss"], lines[-1]["eval_margin"]] == pytest.approx(held_out, abs=1e-5)
    theirs.save_pretrained(tmp_path / "theirs")
    ours, expected = (load_file(x / "adapter_model.safetensors") for x in (run.path, tmp_path / "theirs"))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_it_resumes_to_the_same_bits(keys, tmp_path):
    stop_after(1, **keys)
    unbroken = anytune.train(**keys | {"out": tmp_path / "unbroken"})
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(unbroken.path)
