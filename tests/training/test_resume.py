import json
import shutil
from dataclasses import replace
from datetime import datetime

import pytest
import torch

import anytune
from anytune.data.batching import Limits
from anytune.hardware import precision
from anytune.hardware.device import describe
from anytune.hardware.selection import named_device
from anytune.recipe import COMPARED_BY_CONTENT, DATA_KEYS, RUNTIME_KEYS
from anytune.recipe.schema import Recipe
from anytune.training import identity, job
from tests import new_tokens, oracle, tiny
from tests.data.readers.stand_in_hub import hub as hub
from tests.resuming import before_step, checkpoints_in, outcome_of, record_of, stop_after
from tests.tiers import tiered
from tests.training.test_overflow import RARE, overflowing
from tests.training.test_settings import CHANGES


@pytest.fixture
def keys(recipe):
    """Six steps over two epochs."""
    return recipe | {"epochs": 2, "dropout": 0.2}


def assert_resumes_to_the_same_bits(keys, stops=(2, 4)):
    whole = anytune.train(**keys | {"out": keys["out"].with_name("whole")})
    for step in stops:
        stop_after(step, **keys, resume=True)
    resumed = anytune.train(**keys, resume=True)
    assert outcome_of(resumed.path) == outcome_of(whole.path)
    assert record_of(resumed.path)["resumed_at"] == list(stops) and replace(resumed, path=whole.path) == whole


KINDS = {
    "lora": {"weight_decay": 0.1},
    "qlora": {"quantize": "nf4"},
    "bf16": {"precision": "bf16"},
    "int16": {"precision": "int16"},
    "int16 on nf4": {"precision": "int16", "quantize": "nf4", "method": "dora"},
    "held out": {"eval_split": 0.2, "eval_every": 3},
    "the head": {"targets": "lm_head,v_proj"},
    "short epochs": {"max_steps_per_epoch": 2, "epochs": 3},
    "rows from Python": {"data": tiny.chats(11)},
    "recomputed": {"recompute": "all"},
}


@pytest.mark.any_device
@pytest.mark.parametrize("kind", tiered(KINDS, quick=["lora", "qlora", "bf16", "held out"], rest="slow"))
def test_a_resumed_run_ends_with_the_same_bits(keys, kind, device):
    if device.type != "cpu" and kind != "lora":
        pytest.skip("one kind shows that a GPU's state is restored")
    if "int16" in kind and not describe(device).is_x86:
        pytest.skip("int16 runs only on x86 CPUs")
    if device.type != "cpu":
        # Its attention adds in no fixed order.
        keys = keys | {"kernels": "reference"}
    assert_resumes_to_the_same_bits(keys | KINDS[kind])


def test_with_a_models_own_layers_and_their_own_dropout(keys, model_folder):
    assert_resumes_to_the_same_bits(keys | {"model": model_folder("gpt2", head_dim=..., num_key_value_heads=...)})


@pytest.mark.slow
def test_with_new_tokens(keys, tmp_path):
    assert_resumes_to_the_same_bits(keys | {"model": new_tokens.save_model(tmp_path / "model")})
    assert json.loads((keys["out"] / "adapter_config.json").read_bytes())["trainable_token_indices"]


@pytest.mark.slow
def test_from_a_stored_adapter(keys, tmp_path):
    options = {"rank_pattern": {"k_proj": 3}, "use_rslora": True}
    start = oracle.save_adapter(keys["model"], tmp_path / "start", ["k_proj", "up_proj"], **options)
    assert_resumes_to_the_same_bits(keys | {"init_adapter": start})


def test_the_loss_scale_and_its_count_of_steps_come_back(keys, monkeypatch):
    monkeypatch.setattr("anytune.training.stepper._STEPS_BEFORE_GROWTH", 3)
    keys, seen = keys | {"precision": "fp16"}, []
    stop_after(4, **keys)
    with before_step(5, lambda stepper: seen.append(stepper.scaling)):
        anytune.train(**keys, resume=True)
    assert seen == [{"precision": "fp16", "scale": 256, "steps": 1}]


def test_a_model_that_went_over_to_fp32_stays_there(keys, tmp_path, monkeypatch, capsys):
    best = precision._best_precision
    monkeypatch.setattr(precision, "_best_precision", lambda device: best(named_device("t4")))
    rows = [{"text": f"the {RARE} ship"}] + [{"text": "the ship sails"}] * 4
    keys |= {"model": overflowing(tmp_path / "model", always=False), "data": rows, "precision": "auto"}
    assert_resumes_to_the_same_bits(keys | {"batch_size": 1, "epochs": 1, "shuffle": False})
    assert "other rounding" not in capsys.readouterr().err


def test_a_plan_that_changed_on_the_way_is_the_one_reused(keys):
    def shrink(stepper):
        stepper.workspace.memory = stepper.workspace.planner.plan_with(Limits(40), stepper.workspace.memory.recompute)

    plain = outcome_of(anytune.train(**keys | {"out": keys["out"].with_name("plain")}).path)
    with before_step(2, shrink):
        whole = anytune.train(**keys | {"out": keys["out"].with_name("whole")})
        stop_after(3, **keys)
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(whole.path) != plain


@pytest.mark.slow
def test_a_template_that_writes_the_date_keeps_the_first_days(keys, tmp_path, monkeypatch):
    class LastYear(datetime):
        @classmethod
        def now(cls):
            return datetime(2025, 3, 1)

    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML, encoding="utf-8")
    keys |= {"chat_template": tmp_path / "dated.jinja", "eval_split": 0.2}
    with monkeypatch.context() as patch:
        patch.setattr(job, "datetime", LastYear)
        whole = anytune.train(**keys | {"out": tmp_path / "whole"})
        stop_after(2, **keys)
    today = anytune.train(**keys | {"out": tmp_path / "today"})
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(whole.path) != outcome_of(today.path)


def test_resume_starts_on_a_new_or_empty_folder_and_does_nothing_on_a_finished_one(recipe, command):
    (recipe["out"]).mkdir()
    (recipe["out"] / "job-17.log").write_bytes(b"")
    first = command("train", "--resume", **recipe)
    files = tiny.files_in(recipe["out"])
    again = command("train", "--resume", **recipe | {"device": "cuda:7"})
    assert (first.code, again.code, again.out) == (0, 0, first.out) and "already finished" in again.err
    assert tiny.files_in(recipe["out"]) == files


def test_out_and_resume_are_enough(keys, command, tmp_path):
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys | {"data": tiny.chats(11)})
    assert command("train", "--resume", out=keys["out"]).code == 0
    assert outcome_of(keys["out"]) == outcome_of(whole.path)


def test_every_key_is_of_one_kind():
    kinds = [RUNTIME_KEYS, COMPARED_BY_CONTENT, DATA_KEYS]
    assert sum(map(len, kinds)) == len(set().union(*kinds)) and set().union(*kinds) <= Recipe.model_fields.keys()
    assert CHANGES.keys() & RUNTIME_KEYS == {"precision"}


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.slow
def test_each_changed_learning_setting_is_refused_by_name(recipe, is_finished):
    anytune.train(**recipe) if is_finished else stop_after(1, **recipe)
    files = tiny.files_in(recipe["out"])
    for key in CHANGES.keys() - {"precision"}:
        with pytest.raises(anytune.InputError, match=f"cannot be resumed: {key} (was|names)"):
            anytune.train(**recipe | {key: CHANGES[key]}, resume=True)
    assert tiny.files_in(recipe["out"]) == files


def test_changed_contents_are_refused_by_name(recipe, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.chats(3, seed=1))
    model = shutil.copytree(recipe["model"], tmp_path / "model")
    start = oracle.save_adapter(model, tmp_path / "start")
    keys = recipe | {"model": model, "eval_data": held_out, "init_adapter": start, "resume": True}
    stop_after(1, **keys)

    def edit(file, change):
        return file, change(file.read_bytes())

    edits = {
        "data now gives": edit(keys["data"], lambda x: x.replace(b"ship", b"dawn", 1)),
        "eval_data now gives": edit(held_out, lambda x: b"".join(x.splitlines(True)[1:])),
        "model has other weights": edit(model / "model.safetensors", lambda x: x[:-4] + bytes(4)),
        "model has other weights or another config": edit(model / "config.json", lambda x: x.replace(b"silu", b"gelu")),
    }
    for told, (file, content) in edits.items():
        before = file.read_bytes()
        file.write_bytes(content)
        with pytest.raises(anytune.InputError, match=f"cannot be resumed: {told}"):
            anytune.train(**keys)
        file.write_bytes(before)
    with pytest.raises(anytune.InputError, match="cannot be resumed: init_adapter is not"):
        anytune.train(**keys | {"init_adapter": oracle.save_adapter(model, tmp_path / "other", ["q_proj"])})
    assert anytune.train(**keys).steps == 3


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.slow
def test_the_adapter_that_it_started_from_may_be_gone(keys, tmp_path, has_checkpoint):
    template = tmp_path / "greeting.jinja"
    template.write_text("{{ greeting }}" + tiny.CHATML, encoding="utf-8")
    parent = anytune.train(**keys | {"out": tmp_path / "parent"}, chat_template=template, template_args="greeting=a")
    keys |= {"init_adapter": parent.path / "checkpoints/step-000006", "template_args": "greeting=b"}
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys)
    shutil.rmtree(parent.path)
    if not has_checkpoint:
        shutil.rmtree(keys["out"] / "checkpoints")
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(whole.path)
    assert len({(out / "chat_template.jinja").read_bytes() for out in (whole.path, keys["out"])}) == 1
    assert anytune.train(**keys, resume=True).steps == 6


def test_a_finished_run_stays_finished_when_its_inputs_are_gone(recipe, command, tmp_path):
    keys = recipe | {"model": shutil.copytree(recipe["model"], tmp_path / "scratch")}
    anytune.train(**keys)
    keys["data"].unlink()
    shutil.rmtree(keys["model"])
    for given in (keys, {"out": keys["out"]}):
        outcome = command("train", "--resume", **given)
        assert outcome.code == 0 and "could not be compared" in outcome.err
    assert command("train", "--resume", **keys, epochs=2).code == 2


@pytest.mark.slow
def test_a_moved_run_finds_its_saved_rows_and_its_recipe_finds_it(keys, tmp_path):
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys | {"data": tiny.chats(11)})
    moved = keys["out"].rename(tmp_path / "moved")
    assert outcome_of(anytune.train(moved / "recipe.yaml", resume=True).path) == outcome_of(whole.path)
    assert record_of(moved)["resumed_at"] == [2] and not keys["out"].exists()


@pytest.mark.slow
def test_eval_every_may_change_unless_it_chooses_the_result(recipe):
    keys = recipe | {"eval_split": 0.2, "resume": True}
    stop_after(1, **keys, keep_best=True, eval_every=1)
    with pytest.raises(anytune.InputError, match="eval_every was 1 and is now 2"):
        anytune.train(**keys, keep_best=True, eval_every=2)
    stop_after(1, **(keys := keys | {"out": keys["out"].with_name("other")}), eval_every=1)
    assert anytune.train(**keys, eval_every=2).steps == 3


def test_a_recipe_that_was_edited_in_the_folder_is_a_change(recipe):
    stop_after(1, **recipe)
    saved = recipe["out"] / "recipe.yaml"
    saved.write_bytes(saved.read_bytes().replace(b"lr: 0.005", b"lr: 0.001"))
    with pytest.raises(anytune.InputError, match=r"lr was 0\.005 and is now 0\.001"):
        anytune.train(saved, resume=True)


def test_the_run_its_model_and_its_data_may_move(keys, tmp_path, capsys):
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys | {"targets": "all-linear,q_proj"})
    moved = {
        "out": keys["out"].rename(tmp_path / "elsewhere"),
        "model": shutil.copytree(keys["model"], tmp_path / "scratch"),
        "data": keys["data"].rename(tmp_path / "rows.jsonl"),
    }
    other = {"memory_limit": "20GB", "save_every": 1, "keep_checkpoints": 3}
    assert outcome_of(anytune.train(**keys | moved | other, resume=True).path) == outcome_of(whole.path)
    assert "other rounding" not in capsys.readouterr().err
    assert checkpoints_in(moved["out"]) == ["step-000004", "step-000005", "step-000006"]
    assert anytune.load(moved["out"])[0].name_or_path == str(moved["model"])


@pytest.mark.parametrize("change", [{"kernels": "reference"}, {"recompute": "all"}, {"precision": "fp16"}], ids=str)
@pytest.mark.slow
def test_running_it_another_way_is_told_and_learns_the_same(recipe, tmp_path, capsys, change):
    whole = anytune.train(**recipe | {"out": tmp_path / "whole"}, epochs=2)
    stop_after(2, **recipe, epochs=2)
    resumed = anytune.train(**recipe | change, epochs=2, resume=True)
    assert resumed.loss == pytest.approx(whole.loss, rel=2e-3 if "precision" in change else 1e-5)
    told = next(line for line in capsys.readouterr().err.splitlines() if "plan cannot be reused" in line)
    assert f"{next(iter(change))} was" in told


def test_a_stored_plan_that_no_longer_fits_gives_way(keys, monkeypatch, capsys):
    stop_after(2, **keys)
    budget = json.loads(next(keys["out"].rglob("state.json")).read_bytes())["plan"]["budget"]
    stored = Limits(budget["tokens"], budget["held"], budget["pass_cost"])
    plan_with = job.Planner.plan_with
    monkeypatch.setattr(
        job.Planner, "plan_with", lambda self, limits, *x: replace(plan_with(self, limits, *x), fits=limits != stored)
    )
    assert anytune.train(**keys, resume=True).steps == 6
    assert "plan cannot be reused: it needs" in capsys.readouterr().err


def test_a_branch_that_has_moved_does_not_move_the_run():
    before = identity.Identity({}, {}, "2025-03-01", "owner/model", "abc", None, "main", [])
    asked = [("owner/model", "main"), ("owner/model", None), ("owner/model", "v2"), ("other/model", None)]
    assert [before.pinned(*x) for x in asked] == ["abc", "abc", "v2", None]


def test_hub_data_stays_at_its_commit_for_a_resume_and_for_the_runs_recipe(keys, hub, tmp_path):
    commit = hub.publish({"train.jsonl": keys["data"].read_bytes()})
    stop_after(2, **(keys := keys | {"data": "owner/chats"}))
    hub.publish({"train.jsonl": tiny.write_jsonl(tmp_path / "newer.jsonl", tiny.chats(5, seed=1)).read_bytes()})
    assert f"owner/chats@{commit}" in (keys["out"] / "recipe.yaml").read_text("utf-8")
    whole = anytune.train(keys["out"] / "recipe.yaml", out=tmp_path / "whole")
    assert outcome_of(anytune.train(**keys, resume=True).path) == outcome_of(whole.path) and whole.steps == 6


def test_keep_best_gives_the_state_with_the_lowest_held_out_loss(keys, tmp_path, command):
    # So few rows are soon learned by heart.
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", tiny.chats(4, seed=1))
    keys |= {"data": tiny.chats(2), "eval_data": held_out, "epochs": 20, "lr": 0.05, "keep_best": True}
    assert_resumes_to_the_same_bits(keys, stops=(17,))
    losses = {x["step"]: x["eval_loss"] for x in tiny.read_jsonl(keys["out"] / "metrics.jsonl") if "eval_loss" in x}
    summary = record_of(keys["out"])["summary"]
    assert list(losses) == list(range(2, 21, 2)) and summary["result_step"] == min(losses, key=losses.get) < 17
    measured = json.loads(command("eval", keys["out"], "--json", data=held_out, precision="fp32").out)
    assert measured["loss"] == pytest.approx(min(losses.values()), abs=1e-5) == summary["eval_loss"]


def test_a_checkpoint_is_an_adapter_with_its_runs_template(recipe, tmp_path, command):
    keys = recipe | {"chat_template": "vicuna", "system": "Be brief.", "eval_data": recipe["data"], "eval_every": 2}
    run = anytune.train(**keys, save_every=2)
    checkpoint, expected = run.path / "checkpoints/step-000002", tiny.read_jsonl(run.path / "metrics.jsonl")[1]
    measured = json.loads(command("eval", checkpoint, "--json", data=recipe["data"], precision="fp32").out)
    assert measured["loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
    (ours, tokenizer), ids = anytune.load(checkpoint, precision="fp32"), torch.arange(9)[None]
    assert tiny.relative_error(ours(ids).logits, oracle.adapted_model(recipe["model"], checkpoint)(ids).logits) < 1e-5
    assert "USER" in tokenizer.chat_template
    again = anytune.train(**keys | {"out": tmp_path / "again", "chat_template": None}, init_adapter=checkpoint)
    assert record_of(again.path)["summary"]["first_eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-5)
