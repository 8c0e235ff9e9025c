"""The number of processes, and how the model lies over them, change nothing that is learned."""

import json

import pytest
import torch

import anytune
from tests import classes, methods, new_tokens, oracle, rollouts, seeing, tiny
from tests.distributed.launching import TOLERANCE, assert_same_run, gaps, run_jobs, srun, torchrun
from tests.int16 import time_int16_at
from tests.packed import save_compressed
from tests.preferences import OBJECTIVES, keys_for, rows_for
from tests.quantized import save_four_bit
from tests.resuming import record_of, stop_after
from tests.training.test_overflow import RARE, overflowing


def compare(cases, launcher, tmp_path, shards=("none", "fsdp")):
    jobs = {
        f"{name}, shard {shard}": keys | {"shard": shard, "out": tmp_path / name / shard}
        for name, keys in cases.items()
        for shard in shards
    }
    outcomes = run_jobs(launcher, jobs, tmp_path)
    for name, keys in cases.items():
        own = {key: value for key, value in keys.items() if key != "trick"}
        alone = anytune.train(**own | {"out": tmp_path / name / "alone"})
        for shard in shards:
            first, *others = outcomes[job := f"{name}, shard {shard}"]
            assert [x.get("error", x.get("steps")) for x in outcomes[job]] == [alone.steps] * len(outcomes[job]), job
            assert not any(other["told"] for other in others), job
            assert_same_run(jobs[job]["out"], alone.path, job)
            plan, is_fused = record_of(jobs[job]["out"])["plan"], record_of(alone.path)["plan"]["layers"]["value"]
            assert ("sharded" in plan["processes"]["value"]) == (shard == "fsdp"), job
            assert all(("run_layer" in x["counts"]) == (is_fused == "fused") for x in outcomes[job]), job
            assert "calls its own modules" not in first["told"] and "drifted" not in first["told"], job
    return outcomes


@pytest.mark.slow
def test_two_nodes_train_as_one_process_with_any_objective(keys, tmp_path):
    cases = {"qlora": keys | {"quantize": "nf4", "trick": "small passes"}, "dpo": with_feedback("dpo", keys)}
    compare(cases, torchrun(2, 1), tmp_path)


@pytest.mark.slow
def test_ranks_train_on_images_as_one_process_even_when_one_has_none(image_recipe, tmp_path):
    keys = image_recipe | {"eval_data": image_recipe["data"], "device": "cpu", "shuffle": False, "lr": 1e-3}
    cases = {"frozen": keys, "train_vision": keys | {"train_vision": True}}
    compare(cases, torchrun(2, 1), tmp_path)
    (rewards := tmp_path / "rewards.py").write_text(rollouts.REWARDS_FILE, encoding="utf-8")
    rows = [{"image": name, "prompt": "What is it?"} for name in ("a.png", None, "b.png", "c.png")]
    sampled = {"data": seeing.write_rows(tmp_path / "data", rows, "prompts.jsonl"), "eval_data": None}
    sampled |= {"reward": f"{rewards}:vowels", "generations": 3, "max_new_tokens": 8}
    compare({"grpo": keys | sampled}, srun(2), tmp_path, shards=["none"])


def with_feedback(objective, keys, trained=True):
    """Nine rows, in passes so small that some ranks have long pairs and others none."""
    held_out = tiny.write_jsonl(keys["out"].with_name(f"held-{objective}.jsonl"), rows_for(objective, 5, seed=1))
    keys = keys_for(objective, keys, count=9) | {"eval_data": held_out, "trick": "small passes", "lr": 1e-4}
    if trained:
        keys["init_adapter"] = oracle.save_adapter(keys["model"], keys["out"].with_name("start"))
    return keys


@pytest.mark.full
def test_every_preference_objective_trains_and_resumes_as_in_one_process(keys, tmp_path):
    cases = {objective: with_feedback(objective, keys) for objective in OBJECTIVES}
    cases["qlora"] = with_feedback("dpo", keys, trained=False) | {"quantize": "nf4"}
    cases["one row at a time"] = cases["dpo"] | {"kernels": "reference", "batch_size": 3}
    for objective in ("dpo", "kto"):
        cases[f"full {objective}"] = with_feedback(objective, keys, trained=False) | {"method": "full", "lr": 1e-5}
    compare(cases, srun(2), tmp_path)
    jobs = {}
    for name in ("dpo", "full kto"):
        own = {key: value for key, value in cases[name].items() if key != "trick"}
        stop_after(1, **own | {"out": (out := tmp_path / name / "resumed")})
        jobs[name] = own | {"out": out, "resume": True, "shard": "fsdp"}
    run_jobs(srun(2), jobs, tmp_path)
    for name, job in jobs.items():
        assert_same_run(job["out"], tmp_path / name / "alone", name)


@pytest.mark.slow
def test_each_rank_samples_its_share_of_the_same_rollouts(keys, model_folder, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held-prompts.jsonl", rollouts.prompts(5, seed=1))
    grpo, distill = (
        rollouts.keys_for(objective, keys, model_folder) | {"eval_data": held_out, "epochs": 1, "lr": 1e-4}
        for objective in ("grpo", "distill")
    )
    start = {"init_adapter": oracle.save_adapter(grpo["model"], tmp_path / "start")}
    cases = {"grpo": grpo | {"keep_best": True}, "distill": distill | {"trick": "small passes"}}
    cases["KL penalty"] = grpo | start | {"beta": 0.1, "iterations": 2, "temperature": 0.8}
    compare(cases, srun(2), tmp_path, shards=["auto"])
    taught = keys | {"teacher": distill["teacher"], "epochs": 1, "trick": "small passes"}
    compare({"distill on answers": taught}, srun(2), tmp_path, shards=["fsdp"])


@pytest.mark.slow
def test_metrics_labels_and_sources_are_measured_as_in_one_process(keys, tmp_path):
    files = [str(classes.write_csv(tmp_path / f"{seed}.csv", classes.tickets(12, seed))) for seed in (0, 1)]
    mixed = {"data": [{"path": files[0], "weight": 1.5}, files[1]], "eval_data": None, "eval_split": 0.25}
    classifier = keys | mixed | {"classify": True, "metrics": "f1", "patience": 2, "epochs": 1}
    compare({"classifier": classifier}, srun(2), tmp_path)
    compare(
        {"generated": keys | {"metrics": "f1", "max_new_tokens": 3, "epochs": 1}}, srun(2), tmp_path, shards=["auto"]
    )


@pytest.mark.full
def test_lora_qlora_and_full_train_as_in_one_process(keys, model_folder, tmp_path):
    system = "the ship sails north and gulls follow over cold grey water at dawn"
    cases = {
        "lora": keys,
        "qlora": keys | {"quantize": "nf4"},
        "uneven passes": keys | {"trick": "small passes", "batch_size": 8},
        "shared prefixes": keys | {"trick": "small passes", "system": system, "recompute": "all"},
        "tied and 16-bit": keys | {"model": model_folder(dtype=torch.bfloat16, **methods.TIED), "weight_decay": 0.1},
        "full": keys | {"method": "full", "lr": 1e-4, "trick": "small passes"},
    }
    outcomes = compare(cases, torchrun(1, 3), tmp_path)
    assert tiny.read_jsonl(tmp_path / "lora/alone/metrics.jsonl")[2]["tokens"] < 100
    passes = {x["counts"]["run_layer"] for x in outcomes["uneven passes, shard none"]}
    assert len(passes) > 1 and len({x["counts"]["run_layer"] for x in outcomes["uneven passes, shard fsdp"]}) == 1
    assert all(x["counts"]["all_reduce"] == x["steps"] for x in outcomes["uneven passes, shard none"])


@pytest.mark.full
def test_every_method_and_kind_of_model_trains_as_in_one_process(keys, model_folder, tmp_path):
    keys |= {"epochs": 1}
    cases = {
        name: keys | {"model": model_folder(**case.base), "quantize": case.quantize} | case.keys
        for name, case in methods.CASES.items()
    }
    whole = {"modules_to_save": ["layers.0.mlp", "lm_head"]}
    full, experts = {"method": "full", "lr": 1e-4}, model_folder("mixtral", num_local_experts=3)
    cases |= {
        "int8": keys | {"quantize": "int8"},
        "loftq": keys | {"quantize": "nf4", "init": "loftq"},
        "four-bit checkpoint": keys | {"model": save_four_bit(keys["model"], tmp_path / "four-bit")[0]},
        "stored adapter": keys | {"init_adapter": oracle.save_adapter(keys["model"], tmp_path / "start", **whole)},
        "new tokens": keys | {"model": new_tokens.save_model(tmp_path / "new", **methods.TIED)},
        "reference": keys | {"kernels": "reference"},
        "own layers, recomputed": keys | {"model": model_folder("helium"), "recompute": "all"},
        "experts": keys | {"model": experts, "quantize": "nf4", "targets": "q_proj,experts,gate"},
        "fp8": keys | {"model": save_compressed(experts, tmp_path / "fp8")[0]},
        "full with experts": keys | full | {"model": experts},
        "full and tied, at its best": keys | full | {"model": model_folder(**methods.TIED), "keep_best": True},
        "shards in the host": keys | {"trick": "in host", "quantize": "nf4"},
    }
    compare(cases, srun(2), tmp_path, shards=["fsdp"])


@pytest.mark.full
def test_sharded_runs_resume_and_export_and_send_what_the_plan_says(keys, model_folder, tmp_path, command):
    aligned = model_folder(hidden_size=64, intermediate_size=128, head_dim=16, vocab_size=336)
    full = keys | {"method": "full", "lr": 1e-4, "model": aligned, "keep_best": True, "eval_every": 1}
    cases = {"qlora": keys | {"quantize": "nf4"}, "full": full, "8-bit": full | {"optimizer": "adamw8bit"}}
    jobs = {}
    for name, own in cases.items():
        anytune.train(**own | {"out": tmp_path / name / "unbroken"})
        stop_after(2, **own | {"out": tmp_path / name / "from one"})
        jobs[f"{name} from one"] = own | {"out": tmp_path / name / "from one", "shard": "fsdp", "resume": True}
        jobs[f"{name} to one"] = own | {"out": tmp_path / name / "to one", "shard": "fsdp", "trick": "signal"}
    one_step = keys | {"model": aligned, "max_steps": 1, "epochs": 1, "batch_size": 9, "eval_data": None}
    sent = {"none": {}, "fsdp": {"quantize": "nf4"}, "fsdp, full": {"method": "full"}}
    jobs |= {x: one_step | own | {"shard": x[:4], "out": tmp_path / x} for x, own in sent.items()}
    jobs |= {x: keys | {"precision": x, "shard": "fsdp", "out": tmp_path / x} for x in ("bf16", "fp16")}
    outcomes = run_jobs(srun(2), jobs, tmp_path)

    for name, own in cases.items():
        assert [x["error"] for x in outcomes[f"{name} to one"]] == ["SystemExit: 143"] * 2
        assert "processes was 1 and is now 2" in outcomes[f"{name} from one"][0]["told"]
        anytune.train(**own | {"out": tmp_path / name / "to one", "resume": True})
        for way in ("from one", "to one"):
            assert record_of(tmp_path / name / way)["resumed_at"] == [2]
            if name == "8-bit":
                # Its rounding by chance goes by a value's place in its piece.
                assert max(gaps(tmp_path / name / way, tmp_path / name / "unbroken")) < 1e-2
            else:
                assert_same_run(tmp_path / name / way, tmp_path / name / "unbroken", f"{name} {way}")
        anytune.export(tmp_path / name / "from one", to="merged", out=tmp_path / name / "merged", precision="fp32")
    for name in sent:
        flags = {key: value for key, value in jobs[name].items() if value is not None}
        predicted = json.loads(command("plan", "--json", processes=2, **flags).out)["sent_bytes"]
        assert outcomes[name][0]["counts"]["sent"] == pytest.approx(predicted, rel=0.02), name
    for name in ("bf16", "fp16"):
        alone = anytune.train(**keys | {"precision": name, "out": tmp_path / f"{name} alone"})
        assert gaps(tmp_path / name, alone.path)[0] < 2e-2


@pytest.mark.full
def test_all_processes_take_int16_together_and_keep_it(keys, tmp_path, monkeypatch):
    time_int16_at(monkeypatch, 2.0)
    keys |= {"precision": "auto"}
    alone = anytune.train(**keys)
    stop_after(2, **keys | {"out": tmp_path / "resumed"})
    jobs = {shard: keys | {"trick": "timings differ", "shard": shard} for shard in ("none", "fsdp")}
    jobs["resumed"] = keys | {"trick": "int16 is slow", "resume": True}
    outcomes = run_jobs(srun(2), {name: own | {"out": tmp_path / name} for name, own in jobs.items()}, tmp_path)
    for name in jobs:
        assert [x.get("error", x.get("steps")) for x in outcomes[name]] == [alone.steps] * 2
        assert record_of(tmp_path / name)["plan"]["precision"]["value"] == "int16"
        assert gaps(tmp_path / name, alone.path)[:2] == pytest.approx((0, 0), abs=TOLERANCE), name


@pytest.mark.slow
def test_what_befalls_one_process_is_told_and_dealt_with_in_all(keys, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rare.jsonl", [{"text": "the ship"}, {"text": f"the {RARE} ship"}] * 2)
    overflow = keys | {"model": overflowing(tmp_path / "model", always=False), "data": rows, "eval_data": None}
    overflow |= {"batch_size": 2, "shuffle": False}
    jobs = {
        "no memory": keys | {"trick": "no memory"},
        "drift": keys | {"trick": "drift", "save_every": 1},
        "not finite": keys | {"trick": "not finite"},
        "not finite, sharded": keys | {"trick": "not finite", "shard": "fsdp"},
        "bad key": keys | {"rank": 0},
        "dropout": keys | {"dropout": 0.3, "shard": "fsdp"},
        "dropout again": keys | {"dropout": 0.3, "shard": "fsdp"},
        "overflow": overflow | {"trick": "fp16 by choice", "precision": "auto"},
        "overflow, sharded": overflow | {"trick": "fp16 by choice", "precision": "auto", "shard": "fsdp"},
        "no memory, sharded": keys | {"trick": "no memory", "shard": "fsdp"},
    }
    outcomes = run_jobs(srun(2), {name: own | {"out": tmp_path / name} for name, own in jobs.items()}, tmp_path)
    told = {name: first["told"] for name, (first, _) in outcomes.items()}
    errors = {name: [x.get("error", "") for x in both] for name, both in outcomes.items()}

    assert "on rank 1, step 2 ran out of memory, and runs again" in told["no memory"]
    assert_same_run(tmp_path / "no memory", anytune.train(**keys).path)
    assert told["drift"].count("the weights of rank 1 had drifted") == 1 and errors["drift"] == ["", ""]
    for name in ("not finite", "not finite, sharded"):
        assert "step 2 was skipped" in told[name] and record_of(tmp_path / name)["summary"]["status"] == "failed"
        assert all("3 steps in a row" in error or "diverged" in error for error in errors[name])
    assert all(error.startswith("InputError") and "rank" in error for error in errors["bad key"])
    assert gaps(tmp_path / "dropout", tmp_path / "dropout again") == (0, 0, 0)
    in_fp32 = anytune.train(**overflow | {"out": tmp_path / "fp32"})
    for name in ("overflow", "overflow, sharded"):
        assert "overflows fp16" in told[name]
        assert_same_run(tmp_path / name, in_fp32.path, name)
    assert all("Rank 1 of 2" in x and "ran out of memory" in x for x in errors["no memory, sharded"])
    assert "--resume goes on after step 1" in told["no memory, sharded"]
