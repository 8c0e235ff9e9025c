"""When a run takes int16, and that it keeps the precision that it began with."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import anytune
from anytune.hardware import self_tests
from anytune.hardware.device import device_from_report
from anytune.hardware.selection import PROFILES, named_device
from anytune.ops import precision
from anytune.ops.precision import precision_for
from anytune.recipe.files import make_recipe
from anytune.training.precision import precision_of_all, precision_of_run
from tests.int16 import CPU, on_x86, time_int16_at
from tests.resuming import outcome_of, record_of, stop_after
from tests.tiers import tiered

ARM_REPORT = replace(PROFILES["cpu-avx2"], name="Neoverse", features=frozenset({"neon", "onednn"}))
ARM = device_from_report(ARM_REPORT, torch.device("cpu"), present=False)


def precision_of(run):
    return record_of(run)["plan"]["precision"]["value"]


@pytest.mark.parametrize(
    ("native_bf16", "gain", "expected"),
    [(False, 1.3, "int16"), (False, 0.9, "fp32"), (True, 0.9, "int16"), (True, 0.3, "bf16"), (True, None, "bf16")],
)
def test_auto_takes_the_faster(monkeypatch, native_bf16, gain, expected):
    time_int16_at(monkeypatch, gain)
    device = replace(CPU, native_bf16=native_bf16)
    assert precision_for(device, "auto").name == expected
    usual = "bf16" if native_bf16 else "fp32"
    assert (
        precision_for(device, "auto", is_full=True).name == precision_for(device, "auto", reference=True).name == usual
    )
    assert precision_for(device, "fp32").name == "fp32" and precision_for(device, "int16").name == "int16"


@on_x86
def test_the_timing_is_made_once_and_doctor_makes_it_again(monkeypatch, request):
    gains, timed = [1.5, 0.5], []

    def timing(device, dtype):
        timed.append(dtype)
        return gains.pop(0)

    def at_a_new_start():
        precision._gain_of_int16.cache_clear()
        return precision_for(replace(CPU, native_bf16=True), "auto").name

    request.addfinalizer(precision._gain_of_int16.cache_clear)
    monkeypatch.setattr(precision, "why_no_int16", lambda device: "")
    monkeypatch.setattr(precision, "_time_int16_against", timing)
    assert [at_a_new_start(), at_a_new_start()] == ["int16", "int16"] and timed == [torch.bfloat16]
    self_tests.forget_results()
    assert at_a_new_start() == "bf16"


@on_x86
def test_timing_leaves_the_threads_and_the_random_state_alone(several_threads):
    state = torch.get_rng_state()
    assert precision._time_int16_against(CPU.torch_device, torch.float32) > 0
    assert torch.get_num_threads() == 3 and torch.equal(torch.get_rng_state(), state)


@on_x86
def test_auto_passes_over_a_kernel_that_fails_its_self_test(monkeypatch, capsys):
    time_int16_at(monkeypatch, 2.0)
    monkeypatch.setattr(precision, "why_no_int16", lambda device: "int16 is off: its results differ")
    chosen = precision_for(replace(CPU, native_bf16=False), "auto")
    assert chosen.name == "fp32" and "results differ" in chosen.reason and "results differ" in capsys.readouterr().err


@pytest.mark.parametrize("device", [ARM, named_device("h100"), named_device("apple-m2")], ids=str)
def test_other_devices_refuse_int16_and_auto_never_takes_it(device):
    assert not precision_for(device, "auto").int16
    with pytest.raises(anytune.InputError, match=f"'int16' runs only on x86 CPUs.*{device.name}"):
        precision_for(device, "int16")


def test_plan_and_doctor_name_it(command, recipe):
    for name, keys in (("doctor", {}), ("plan", {"model": recipe["model"]})):
        assert json.loads(command(name, "--as", "cpu-avx2", "--json", **keys).out)["precision"] == "int16"
        refused = command(name, "--as", "t4", precision="int16", **keys)
        assert refused.code == 2 and "only on x86 CPUs" in refused.err


@on_x86
@pytest.mark.parametrize("keys", tiered([{"kernels": "reference"}, {"method": "full"}], rest="slow"), ids=str)
def test_a_run_that_has_no_use_for_int16_says_so_and_is_exact(recipe, tmp_path, capsys, keys):
    run = anytune.train(**recipe | keys | {"precision": "int16"})
    assert "precision 'int16' is not used" in capsys.readouterr().err and precision_of(run.path) == "fp32"
    assert outcome_of(run.path) == outcome_of(anytune.train(**recipe | keys | {"out": tmp_path / "fp32"}).path)


@pytest.mark.slow
def test_without_c_kernels_auto_is_fp32_and_int16_runs_in_plain_pytorch(recipe, tmp_path, monkeypatch, use_kernels):
    time_int16_at(monkeypatch, 2.0)
    in_c = anytune.train(**recipe | {"precision": "int16"})
    use_kernels("none")
    auto, plain = (anytune.train(**recipe | {"precision": x, "out": tmp_path / x}) for x in ("auto", "int16"))
    chosen = record_of(auto.path)["plan"]["precision"]
    assert chosen["value"] != "int16" and "no C kernels" in chosen["reason"]
    assert precision_of(plain.path) == "int16" and record_of(plain.path)["plan"]["kernels"]["value"] == "PyTorch"
    assert plain.loss != auto.loss and plain.loss == pytest.approx(in_c.loss, rel=1e-4)


def test_a_default_run_trains_evaluates_answers_and_exports(recipe, command, monkeypatch, tmp_path):
    time_int16_at(monkeypatch, 2.0)
    exact = anytune.train(**recipe | {"out": tmp_path / "fp32"}, eval_data=recipe["data"])
    outcome = command("train", **recipe | {"precision": "auto", "samples": 1}, eval_data=recipe["data"])
    record = record_of(run := recipe["out"])
    assert "in int16" in outcome.err and "int16" in (run / "report.html").read_text(encoding="utf-8")
    assert [record["plan"][topic]["value"] for topic in ("precision", "layers")] == ["int16", "fused"]
    loss = record["summary"]["eval_loss"]
    assert loss != exact.eval_loss and loss == pytest.approx(exact.eval_loss, rel=1e-4) and record["samples"]
    auto, int16, fp32 = (
        json.loads(command("eval", run, "--json", data=recipe["data"], precision=name).out)["loss"]
        for name in ("auto", "int16", "fp32")
    )
    assert auto == int16 != fp32 and auto == pytest.approx(fp32, rel=1e-4)
    answers = [command("chat", run, prompt="gulls", max_new_tokens=5, precision=name) for name in ("auto", "fp32")]
    assert answers[0].code == 0 and answers[0].out == answers[1].out
    checks = [
        json.loads(
            (anytune.export(run, to="merged", out=tmp_path / f"as {x}", precision=x) / "export.json").read_bytes()
        )
        for x in ("int16", "fp32")
    ]
    assert checks[0]["verification"] == checks[1]["verification"]


@on_x86
def test_the_self_test_of_the_fused_layers_is_as_sharp_as_in_fp32(recipe, monkeypatch):
    from anytune.models.fused import self_test

    run_layer = self_test.run_layer
    monkeypatch.setattr(self_test, "run_layer", lambda *args: run_layer(*args) * 1.0003)
    anytune.train(**recipe | {"precision": "int16"}, max_steps=1)
    plan = record_of(recipe["out"])["plan"]
    assert "its results differ" in plan["layers"]["reason"]
    assert [plan[topic]["value"] for topic in ("precision", "head", "rows")] == [
        "int16",
        "fused",
        "padded, sorted by length",
    ]


@pytest.mark.parametrize(
    ("gains", "name"), tiered([((0.5, 2.0), "fp32"), ((2.0, 0.5), "int16")], quick=[0], rest="slow")
)
@pytest.mark.skipif(CPU.native_bf16, reason="auto's other choice is bf16 here")
def test_a_resume_keeps_what_auto_chose_at_the_start(recipe, tmp_path, monkeypatch, capsys, gains, name):
    keys = recipe | {"precision": "auto", "epochs": 2}
    time_int16_at(monkeypatch, gains[0])
    whole = anytune.train(**keys | {"out": tmp_path / "whole"})
    stop_after(2, **keys)
    time_int16_at(monkeypatch, gains[1])
    stop_after(4, **keys, resume=True)
    resumed = anytune.train(out=keys["out"], resume=True)
    assert outcome_of(resumed.path) == outcome_of(whole.path) and precision_of(resumed.path) == name
    told = capsys.readouterr().err
    assert f"the run stays in {name}" in told and "other rounding" not in told


@on_x86
@pytest.mark.slow
def test_a_resume_takes_the_precision_that_it_is_given_and_keeps_that(recipe, monkeypatch, capsys):
    time_int16_at(monkeypatch, 0.5)
    stop_after(2, **recipe, epochs=2)
    stop_after(4, **recipe | {"precision": "int16"}, epochs=2, resume=True)
    assert "precision was fp32 and is now int16" in capsys.readouterr().err
    assert precision_of(anytune.train(**recipe | {"precision": "auto"}, epochs=2, resume=True).path) == "int16"


@pytest.mark.parametrize(
    ("stored", "began_on", "profile", "keys", "expected"),
    [
        ("fp32", "t4", "t4", {}, "fp32"),
        ("fp16", "t4", "h100", {}, "fp16"),
        ("bf16", "h100", "t4", {}, "fp16"),
        ("int16", "cpu-avx2", "h100", {}, "bf16"),
        ("bf16", "h100", "cpu-avx2", {}, "int16"),
        ("bf16", "cpu-avx2", "cpu-avx2", {}, "bf16"),
        ("int16", "cpu-avx2", "cpu-avx2", {"kernels": "reference"}, "fp32"),
        ("fp32", "cpu-avx2", "h100", {"precision": "bf16"}, "bf16"),
    ],
)
def test_a_run_that_has_moved_keeps_its_precision_if_the_device_has_it(stored, began_on, profile, keys, expected):
    plan = {"conditions": {"precision": stored, "device": named_device(began_on).name}, "is_widened": False}
    assert precision_of_run(named_device(profile), make_recipe(None, keys), plan).name == expected


@pytest.mark.parametrize(
    ("names", "other_has_int16", "expected"),
    [
        ({"int16", "fp32"}, True, "int16"),
        ({"int16", "bf16"}, True, "int16"),
        ({"int16", "bf16"}, False, "fp32"),
        ({"int16", "fp32"}, False, "fp32"),
        ({"bf16", "fp16"}, False, "fp16"),
        ({"bf16", "fp32"}, True, "fp32"),
    ],
)
def test_ranks_that_chose_differently_settle_on_one_precision(names, other_has_int16, expected):
    world = SimpleNamespace(all_gather=lambda own: [own, other_has_int16])
    assert precision_of_all(world, named_device("cpu-avx2"), names).name == expected
