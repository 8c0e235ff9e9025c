"""What shaped a run travels with it: to its held-out rows, and to a run that starts from it."""

import json
import re
import shutil

import pytest
import torch

import anytune
from anytune.runs.saved_recipe import read_run_recipe
from anytune.runs.trained_recipe import read_system
from tests import oracle, tiny
from tests.resuming import outcome_of, record_of, stop_after
from tests.tiers import tiered

SYSTEM = "Sort the tickets."
COLUMNS = {"prompt": "body", "response": "queue"}
QUICK = {"device": "cpu", "precision": "fp32", "samples": 0, "batch_size": 2, "lr": 5e-3}
TICKETS = [{"body": " ".join(tiny.WORDS[i : i + 4]), "queue": tiny.WORDS[i % 3]} for i in range(6)]
BROUGHT = ("model", "quantize", "rope_scaling", "system", "columns")


def with_system(rows, system=SYSTEM):
    return [{"messages": [{"role": "system", "content": system}, *row["messages"]]} for row in rows]


def brought(run):
    return {key: read_run_recipe(run.path)[key] for key in BROUGHT}


def first_eval_loss(run):
    return record_of(run.path)["first_eval_loss"]


def planned(run, topic):
    return record_of(run.path)["plan"][topic]["value"]


def words_of(outcome):
    return " ".join(outcome.out.split())


@pytest.fixture(scope="module")
def kept():
    return {}


@pytest.fixture
def parent(kept, model_folder, tmp_path_factory):
    """Tests must not change it."""
    if not kept:
        keys = {"quantize": "nf4", "rope_scaling": "linear:2", "system": SYSTEM, "columns": COLUMNS, "rank": 4}
        rows = {"data": TICKETS, "eval_data": TICKETS, "chat_template": "vicuna"}
        kept["run"] = anytune.train(model=model_folder(), out=tmp_path_factory.mktemp("parent"), **rows | keys | QUICK)
    return kept["run"]


@pytest.fixture
def child(tmp_path):
    return QUICK | {"data": TICKETS, "eval_data": TICKETS, "out": tmp_path / "child"}


def test_a_system_prompt_that_all_rows_share_is_the_runs_and_its_held_out_rows(recipe, tmp_path):
    keys, held_out = recipe | {"data": with_system(tiny.chats(4)), "overwrite": True}, tiny.chats(3, seed=1)
    asked_with_it = anytune.train(**keys, eval_data=with_system(held_out)).eval_loss
    run = anytune.train(**keys, eval_data=held_out, system="For rows without one.")
    assert run.eval_loss == asked_with_it and (run.path / "system.txt").read_bytes() == f"{SYSTEM}\n".encode()
    assert read_system(run.path) == read_system(run.path / "checkpoints/step-000001") == SYSTEM
    assert anytune.train(**keys, eval_data=held_out, share_system=False).eval_loss != asked_with_it


@pytest.mark.full
def test_a_run_whose_rows_differ_has_only_the_system_prompt_that_it_was_given(recipe):
    keys = recipe | {"data": with_system(tiny.chats(2)) + tiny.chats(2), "overwrite": True}
    assert read_system(anytune.train(**keys, system="Be brief.").path) == "Be brief."
    assert not (anytune.train(**keys).path / "system.txt").exists()
    (keys["out"] / "system.txt").write_bytes(b"A note of the user's.")
    assert read_system(keys["out"]) is None


@pytest.mark.parametrize(
    "start", tiered(["run", "checkpoint", "stray checkpoint", "export", "upload"], quick=[0], slow=[4])
)
def test_init_adapter_goes_on_with_the_very_model_that_its_run_ended_with(parent, child, tmp_path, start):
    folder = parent.path / "checkpoints/step-000003" if "checkpoint" in start else parent.path
    if start == "stray checkpoint":
        folder = shutil.copytree(folder, tmp_path / "stray")
    if start == "export":
        folder = anytune.export(folder, to="peft", out=tmp_path / "peft")
    if start == "upload":
        folder = shutil.copytree(folder, tmp_path / "upload", ignore=shutil.ignore_patterns("run.json", "recipe.yaml"))
    run = anytune.train(**child, init_adapter=folder)
    assert brought(run) == brought(parent)
    assert first_eval_loss(run) == pytest.approx(parent.eval_loss, abs=1e-5)


def test_plan_takes_the_same_from_it(parent, command, tmp_path):
    data = tiny.write_jsonl(tmp_path / "tickets.jsonl", TICKETS)
    outcome = command("plan", init_adapter=parent.path, data=data, eval_data=data, device="cpu")
    assert re.search("weights +nf4", outcome.out) and 'quantize "nf4"' in outcome.err
    assert all(planned(parent, topic) in words_of(outcome) for topic in ("data", "context", "adapter"))


@pytest.mark.slow
def test_flags_say_otherwise(parent, child, tmp_path):
    model = shutil.copytree(brought(parent)["model"], tmp_path / "copy")
    flags = {"model": str(model), "quantize": "none", "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    flags |= {"system": "Be brief.", "columns": {"prompt": "queue", "response": "body"}}
    assert brought(anytune.train(**child | flags, init_adapter=parent)) == flags
    keys = child | {"data": tiny.chats(2), "eval_data": None, "model": model, "overwrite": True}
    bare = brought(anytune.train(**keys, init_adapter=parent, inherit=False))
    assert bare == dict.fromkeys(BROUGHT) | {"model": str(model), "quantize": "none"}


@pytest.mark.full
def test_flags_turn_off_its_rope_scaling_and_its_system_prompt(parent, child, tmp_path):
    run = anytune.train(**child, init_adapter=parent, rope_scaling="none", system="")
    assert read_system(run.path) is None and "context" not in record_of(run.path)["plan"]
    assert anytune.load(parent.path, rope_scaling="none", device="cpu")[0].added_rope_scaling is None
    asked = record_of(run.path)["audit"]
    assert SYSTEM not in str(asked["example"]) and not asked["has_one_system"]
    again = anytune.train(run.path / "recipe.yaml", out=tmp_path / "again")
    assert again.eval_loss == run.eval_loss and first_eval_loss(run) != pytest.approx(parent.eval_loss, abs=1e-4)


@pytest.mark.full
def test_its_columns_serve_held_out_rows_that_alone_have_them(parent, child):
    child |= {"data": tiny.chats(4), "init_adapter": parent.path}
    stop_after(1, **child)
    run = anytune.train(**child, resume=True)
    assert first_eval_loss(run) == pytest.approx(parent.eval_loss, abs=1e-5) and brought(run)["columns"] is None


@pytest.mark.parametrize(
    "rows", tiered([tiny.chats(2), [{"prompt": "the ship", "completion": "sails", "body": ""}]], quick=[1])
)
def test_its_columns_are_left_where_the_new_rows_lack_any(parent, child, rows):
    run = anytune.train(**child | {"data": rows, "eval_data": None}, init_adapter=parent)
    assert brought(run) == brought(parent) | {"columns": None}


@pytest.mark.slow
def test_a_run_that_inherited_resumes_without_its_start_and_its_recipe_repeats_it(parent, child, tmp_path):
    child |= {"init_adapter": shutil.copytree(parent.path, tmp_path / "start")}
    stop_after(1, **child)
    whole = anytune.train(child["out"] / "recipe.yaml", out=tmp_path / "whole")
    shutil.rmtree(child["init_adapter"])
    stop_after(2, out=child["out"], resume=True)
    assert outcome_of(anytune.train(**child, resume=True).path) == outcome_of(whole.path)
    with pytest.raises(anytune.InputError, match='quantize was "nf4" and is now "none"'):
        anytune.train(**child, resume=True, quantize="none")


@pytest.mark.slow
def test_a_base_that_has_changed_is_not_taken_unasked(model_folder, child, tmp_path):
    model = shutil.copytree(model_folder(), tmp_path / "model")
    start = anytune.train(**child | {"out": tmp_path / "start"}, model=model, columns=COLUMNS)
    assert anytune.train(**child, init_adapter=start, rope_scaling="linear:2").steps == 3
    (model / "config.json").write_bytes((model / "config.json").read_bytes().replace(b"silu", b"gelu"))
    with pytest.raises(anytune.InputError, match="has changed since training"):
        anytune.train(**child, init_adapter=start, overwrite=True)
    assert anytune.train(**child, init_adapter=start, overwrite=True, model=model).steps == 3


@pytest.mark.slow
def test_a_resume_passes_over_a_key_of_the_bases_config_that_changes_nothing(model_folder, child, tmp_path):
    child |= {"model": shutil.copytree(model_folder(), tmp_path / "model"), "columns": COLUMNS}
    stop_after(1, **child)
    config = json.loads((file := child["model"] / "config.json").read_bytes())
    file.write_text(json.dumps(config | {"use_cache": not config["use_cache"]}), "utf-8")
    assert anytune.train(**child, resume=True).steps == 3


@pytest.mark.slow
def test_a_plain_peft_folder_brings_its_base_or_says_why_not(model_folder, child, tmp_path):
    start, child = oracle.save_adapter(model_folder(), tmp_path / "start"), child | {"columns": COLUMNS}
    config = json.loads((start / "adapter_config.json").read_bytes())
    assert brought(anytune.train(**child, init_adapter=start))["model"] == str(model_folder())
    for base, told in ((None, "does not name its base"), ("/gone", "base which init_adapter names. Pass --model")):
        (start / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": base}), "utf-8")
        with pytest.raises(anytune.InputError, match=told):
            anytune.train(**child, init_adapter=start, overwrite=True)


@pytest.mark.full
def test_a_full_fine_tune_given_as_the_model_brings_the_same_and_is_never_overwritten(model_folder, child, tmp_path):
    keys = {"system": SYSTEM, "columns": COLUMNS, "rope_scaling": "linear:2", "out": tmp_path / "full"}
    full = anytune.train(**child | keys, model=model_folder(), method="full")
    run = anytune.train(**child, model=full.path)
    assert first_eval_loss(run) == pytest.approx(full.eval_loss, abs=1e-5) and read_system(run.path) == SYSTEM
    with pytest.raises(anytune.InputError, match="also holds the model"):
        anytune.train(**child | {"out": full.path}, init_adapter=run, overwrite=True)


@pytest.mark.parametrize("key", [{"method": "dora"}, {"modules_to_save": "norm"}, {"bias": "all"}], ids=str)
def test_weights_that_the_adapter_lacks_are_not_left_untrained_in_silence(parent, child, key):
    with pytest.raises(anytune.InputError, match=f"sets {next(iter(key))}, but init_adapter"):
        anytune.train(**child | key, init_adapter=parent)


@pytest.mark.slow
def test_a_model_folder_with_an_adapter_trains_from_both(model_folder, tmp_path, command):
    both = oracle.save_adapter(model_folder(), shutil.copytree(model_folder(), tmp_path / "both"))
    data = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": "the ship sails north"}])
    keys = QUICK | {"model": both, "data": data, "eval_data": data, "epochs": 2, "out": tmp_path / "run"}
    ids = torch.tensor([json.loads(command("data", data, "--json", model=model_folder()).out)["input_ids"]])
    expected = oracle.adapted_model(model_folder(), both)(ids, labels=ids).loss.item()
    stop_after(1, **keys)
    run = anytune.train(**keys, resume=True)
    assert first_eval_loss(run) == pytest.approx(expected, abs=1e-5)
    assert planned(run, "adapter") in words_of(command("plan", model=both))
    measured = json.loads(command("eval", run.path, "--json", data=data, precision="fp32", device="cpu").out)
    assert measured["loss"] == pytest.approx(run.eval_loss, abs=1e-5)
    alone = anytune.train(**keys, overwrite=True, inherit=False)
    assert first_eval_loss(alone) != pytest.approx(expected, abs=1e-3)
