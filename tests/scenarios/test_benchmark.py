import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from anytune.data.examples import IGNORED, Example
from benchmarks import gpu, kernels, methods, plot
from benchmarks.gpu_heat import Heat, Outcome
from benchmarks.gpu_results import Contest
from benchmarks.limit import Flops, necessary_flops
from benchmarks.results import OURS, SPED_UP, TRL, UNSLOTH, Finisher, Result
from benchmarks.task import Setting
from tests import oracle, tiny
from tests.parity.compare import prepare
from tests.preferences import pairs

TINY_GPU_RUN = ["tiny", "--device", "cpu", "--precision", "fp32", "--rows", "2", "--length", "24", "--steps", "1"]


def python(*args):
    return subprocess.check_output([sys.executable, *map(str, args)], cwd=Path(__file__).parents[2], text=True)


def without(*packages):
    """Code after which they cannot be imported."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages})); "


@pytest.mark.parametrize(
    "config", [{}, {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}], ids=["dense", "experts"]
)
def test_necessary_flops_are_those_that_torch_counts_for_peft(recipe, model_folder, tmp_path, config):
    recipe = recipe | {"model": model_folder(**config)}
    job = prepare(recipe, data=[{"text": " ".join(tiny.WORDS)}]).job
    (row,), targets = job.splits.training, list(job.start.modules)
    model = oracle.adapted_model(recipe["model"], oracle.save_adapter(recipe["model"], tmp_path / "start", targets))
    # torch counts no grouped matmul.
    model.set_experts_implementation("eager")
    embedded = model.get_input_embeddings()(torch.tensor([row.input_ids])).requires_grad_()
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=embedded, logits_to_keep=row.label_count).logits.sum().backward()
    # Eager attention also computes the pairs that its mask hides.
    hidden_pairs = len(row) * (len(row) - 1) // 2
    wasted = 12 * hidden_pairs * model.config.hidden_size * model.config.num_hidden_layers
    # RoPE's angles are a small matmul in some releases of transformers.
    assert sum(necessary_flops(job, [row])) == pytest.approx(counter.get_total_flops() - wasted, rel=1e-3)


def test_a_shared_prefix_counts_once_and_nothing_counts_after_the_last_target(recipe):
    job = prepare(recipe).job

    def row(ids, targets):
        return Example("", ids, [token if index in targets else IGNORED for index, token in enumerate(ids)])

    def flops(tokens, logits, pairs):
        frozen = 2 * 48 * (48 + 24 + 24 + 48 + 3 * 88)
        trained = 2 * 4 * (2 * (48 + 48) + 2 * (48 + 24) + 3 * (48 + 88))
        return 4 * frozen * tokens + 4 * 48 * tiny.VOCABULARY * logits, 6 * trained * tokens + 12 * 2 * 48 * pairs

    rows = [row([1, 2, 3, 4, 5, 6], {3, 4}), row([1, 2, 3, 7, 8], {3, 4}), row([9, 2, 3], {2})]
    assert necessary_flops(job, rows) == flops(6 + 5 + 3, 5, 21 + 15 + 6)
    # The trie is 1 2 3 (4 | 7) and 9 2. Logits are read at 3, 4, 7 and the second 2.
    assert necessary_flops(job, rows, shared=True) == flops(7, 4, (1 + 2 + 3 + 4 + 4) + (1 + 2))
    assert necessary_flops(job, rows * 2, shared=True) == necessary_flops(job, rows, shared=True)


def test_int16s_limit_has_only_the_frozen_matmuls_at_its_rate():
    flops, rates = Flops(frozen=60, other=10), {"int16": 20, "fp32": 10}
    assert (flops.seconds("int16", rates), flops.seconds("fp32", rates)) == (4, 7)


def test_a_setting_is_read_as_it_is_printed():
    assert Setting.parse("2,padding-free") == Setting(2, padding_free=True)
    assert str(Setting.parse("1,checkpointing,bf16-storage")) == "1,checkpointing,bf16-storage"
    for text in ("", "0", "compile", "1,fast"):
        with pytest.raises(ValueError, match="rows per micro-batch"):
            Setting.parse(text)


@pytest.fixture
def result():
    ours = Finisher(OURS, "defaults", "int16", {}, [1.0, 1.0], [2.0, 1.5, 1.0], 100 << 20, 110 << 20, 1.5)
    trl = replace(ours, name=TRL, precision="fp32", seconds=[4.0, 4.0], peak_bytes=200 << 20, predicted_bytes=None)
    unsloth = replace(trl, name=UNSLOTH, seconds=[2.0, 4.0], peak_bytes=400 << 20)
    workload = {"name": "chat", "model": "tiny", "quantize": "none", "steps": 2, "batch_size": 8}
    return Result(workload, "cpu", 2, 1000, {"fp32": 1e9, "int16": 2e9}, [ours, trl, unsloth])


def test_speed_is_told_against_the_faster_peer_and_memory_against_both(result):
    for text in ("3.00 times the tokens/s of Unsloth", "0.50 times TRL + PEFT's and 0.25 times Unsloth's", "+10%"):
        assert text in str(result)
    assert "losses agree" in str(result) and "anytune in int16 has" in str(result) and "75%" in str(result)


def test_speed_up_is_told_against_the_trainer_that_it_changed(result):
    result.finishers.append(replace(result.finishers[0], name=SPED_UP, seconds=[2.0, 2.0]))
    assert "speed_up in int16 has 2.00 times the tokens/s of TRL + PEFT" in str(result)


@pytest.mark.parametrize("loss", [1.51, float("nan")])
def test_a_loss_that_differs_in_any_step_is_told(result, loss):
    result.finishers[2] = replace(result.finishers[2], losses=[2.0, loss, 1.0])
    assert "DO NOT AGREE" in str(result)


def test_a_method_is_told_against_its_trainers_plain_lora_and_the_peers_same_method():
    seconds = {(OURS, "lora"): [1, 1], (OURS, "subset"): [0.5, 1], (OURS, "dora"): [1, 1.5], (TRL, "dora"): [4, 3]}
    assert methods.table(seconds, dict.fromkeys(seconds, 1 << 20), 1000)[3:] == [
        "| subset | anytune | 667 | 1 | 1.33 (1.00 to 2.00) |  |",
        "| dora | anytune | 400 | 1 | 0.80 (0.67 to 1.00) | 2.80 (2.00 to 4.00) |",
        "| dora | TRL + PEFT | 143 | 1 |  |  |",
    ]


def test_a_stored_result_is_plotted(result, tmp_path):
    pytest.importorskip("matplotlib")
    result.write(tmp_path / "chat.json")
    plot.main([str(tmp_path / "chat.json"), "--out", str(tmp_path / "plot.svg")])
    assert "500 tokens/s" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="it is Linux that hands a parent's peak down")
def test_a_trainers_peak_memory_is_its_own():
    # This process has imported torch, and so is larger.
    assert 0 < int(python("-c", "from benchmarks.turns import peak_bytes; print(peak_bytes('cpu'))")) < 100 << 20


def test_peers_need_no_anytune():
    python("-c", without("anytune") + "import benchmarks.trl_peer, benchmarks.unsloth_peer, benchmarks.gpu_peers")


@pytest.mark.any_device
def test_every_kernel_benchmark_runs(device, capsys, monkeypatch):
    monkeypatch.setattr(kernels, "reuse_freed_memory", lambda device: None)
    kernels.main(["--device", str(device), "--shape", "tiny", "--rows", "2", "--length", "8", "--seconds", "1e-6"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == list(kernels.BENCHMARKS)


HEAT = Heat("", "cpu", "fp32", "none", 4, 10, False, 1, 3, Setting(4))
OUTCOME = Outcome("plan", [9.0, 1.0, 1.0, 8.0], [3.0, 2.9, 2.8, 2.7], 0.5, 1 << 30, 2 << 30)


def contest_with(*peer_outcomes):
    return Contest("cuda", "tiny", "long", HEAT, {OURS: [OUTCOME], "PEFT": list(peer_outcomes)})


def test_the_gpu_race_compares_the_median_timed_step_with_the_peers_fastest_setting():
    slower = replace(OUTCOME, seconds=[0.1, 4.0, 4.0, 4.0])
    faster = replace(OUTCOME, seconds=[9.0, 2.0, 2.0, 2.0], peak_bytes=4 << 30)
    contest = contest_with(slower, faster)
    assert contest.speed(OUTCOME) == 40 and contest.is_sound
    assert "2.00 times the tokens/s of PEFT, the fastest peer, in 0.25 times its memory" in str(contest)


@pytest.mark.parametrize("change", [{"first_grad_norm": 0.51}, {"losses": [3.0, 2.9, float("nan"), 2.7]}])
def test_the_gpu_race_notices_another_gradient_or_loss_in_any_setting(change):
    contest = contest_with(OUTCOME, replace(OUTCOME, **change))
    assert not contest.is_sound and "DO NOT AGREE" in str(contest)


def test_the_gpu_races_chats_differ_in_length_from_step_to_step():
    tokens = Contest("cuda", "tiny", "chat", replace(HEAT, is_chat=True, rows=8, length=220, steps=19)).tokens
    assert len(set(tokens)) > 15 and sum(tokens) / 20 / 8 == pytest.approx(220, rel=0.1)


def test_a_peer_that_does_not_fit_gets_smaller_micro_batches_and_then_checkpointing():
    class Cramped:
        name, tried = "PEFT", []

        def send(self, line):
            self.tried.append(str(Heat.parse(line).setting))

        def receive(self):
            return {"versions": {}, "outcome": vars(OUTCOME) if self.tried[-1] == "2,checkpointing" else None}

    contest = Contest("cuda", "tiny", "long", HEAT)
    gpu._take_turn(Cramped(), [Setting(4)], HEAT, contest)
    assert Cramped.tried == ["4", "2", "1", "4,checkpointing", "2,checkpointing"]
    assert contest.outcomes == {"PEFT": [OUTCOME]}


@pytest.mark.parametrize(("variant", "quantize"), [("dropout", "none"), ("subset", "nf4"), ("dora", "none")])
@pytest.mark.full
def test_the_gpu_race_runs_each_variant(capsys, variant, quantize):
    gpu.main([*TINY_GPU_RUN, "--variant", variant, "--quantize", quantize, "--peers", "peft"])
    verdict = "losses are not compared" if variant == "dropout" else "losses agree"
    assert capsys.readouterr().out.count(verdict) == 2


@pytest.mark.full
def test_a_peer_that_crashes_is_reported_and_the_gpu_race_goes_on(capsys, tmp_path):
    # This environment has no Unsloth.
    peers = ["--peers", "unsloth", "peft", "--unsloth", sys.executable]
    gpu.main([*TINY_GPU_RUN, *peers, "--workloads", "chat", "--json", str(tmp_path / "race.json")])
    (contest,) = json.loads((tmp_path / "race.json").read_text(encoding="utf-8"))
    assert "No module named 'unsloth'" in contest["failures"][UNSLOTH]
    (ours,), (padded, joined) = contest["outcomes"][OURS], contest["outcomes"]["PEFT"]
    assert padded["losses"] == pytest.approx(ours["losses"], rel=1e-5) == joined["losses"]
    assert "Unsloth FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_the_gpu_race_runs_on_torch_and_transformers_alone(tmp_path, monkeypatch):
    bare = without("pydantic", "typer", "rich", "trl", "datasets", "peft", "accelerate")
    # Every process of the race reads this file as it starts.
    (tmp_path / "sitecustomize.py").write_text(bare, encoding="utf-8")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    output = python("-c", "from benchmarks import gpu, kernels; gpu.main()", *TINY_GPU_RUN, "--workloads", "chat")
    assert "timed alone" in output and "fused layers" in output


@pytest.mark.full
def test_the_race_runs_and_all_trainers_learn_the_same(recipe, tmp_path):
    flags = ["--model", recipe["model"], "--data", recipe["data"], "--workload", "long", "--max-length", "200"]
    flags += ["--batch-size", "2", "--steps", "2", "--warm-up-tokens", "8", "--device", "cpu"]
    flags += ["--trl-setting", "1", "2,padding-free", "--precision", "auto", "fp32", "--speed-up"]
    output = python("-m", "benchmarks.race", *flags, "--json", tmp_path / "race.json")
    ours, exact, theirs, sped_up = json.loads((tmp_path / "race.json").read_text(encoding="utf-8"))["finishers"]
    assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-2) == sped_up["losses"]
    assert exact["precision"] == "fp32" and exact["setting"].startswith("precision fp32;")
    assert sped_up["name"] == SPED_UP and "checkpointing" in theirs["setting"]
    assert "Ratio:" in output and "losses agree" in output


@pytest.mark.full
def test_the_race_on_pairs_learns_as_trls_dpo_trainer_does(recipe, tmp_path):
    (system := tmp_path / "system.txt").write_text("the ship sails north")
    flags = ["--model", recipe["model"], "--data", tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs(12))]
    flags += ["--workload", "pairs", "--steps", "2", "--device", "cpu", "--precision", "fp32", "--system", system]
    assert "losses agree" in python("-m", "benchmarks.race", *flags, "--trl-setting", "2")


@pytest.mark.full
def test_the_methods_race_and_dora_learns_as_pefts_does(recipe):
    flags = ["--model", recipe["model"], "--data", recipe["data"], "--batch-size", "2", "--steps", "2"]
    output = python("-m", "benchmarks.methods", *flags, "--device", "cpu", "--peer", "dora")
    assert output.count("| anytune |") == 4 and "The losses of dora agree" in output
