"""Runs of format 1, whose rows are read otherwise by default now. The release that had that format wrote them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import anytune
from anytune.runs.saved_recipe import read_run_recipe
from anytune.runs.trained_recipe import read_prompt_keys, read_system
from tests import oracle, tiny
from tests.resuming import record_of, stop_after
from tests.tiers import grid, tiered

STORED = Path(__file__).parent / "stored"
SYSTEM = "Answer as the ship's cook."
# The commands that started them. Each killed run had made three of its six steps, and saved two. The Alpaca file also
# has a blank answer and a text that was cut. The chats share a system prompt, which their held-out rows lack.
COMMON = {"model": "model", "rank": 2, "alpha": 4, "targets": "q_proj,down_proj", "batch_size": 2, "epochs": 2}
COMMON |= {"lr": 0.02, "precision": "fp32", "device": "cpu", "samples": 0, "save_every": 2, "keep_checkpoints": 1}
KEYS = {
    "alpaca": COMMON | {"data": "alpaca.jsonl"},
    "chats": COMMON | {"data": "chats.jsonl", "eval_data": "held_out.jsonl"},
}
AS_THEN = {"max_length": 256, "long_text": "cut", "blank_answers": "train"}
each_kind = pytest.mark.parametrize("kind", KEYS)


@pytest.fixture(autouse=True)
def _as_where_they_were_written(tmp_path, monkeypatch):
    here = shutil.copytree(STORED / "format-1-killed-and-finished", tmp_path / "stored")
    shutil.copytree(STORED / "format-1/model", here / "model")
    for file in (*here.glob("*/recipe.yaml"), *here.glob("*/adapter_config.json")):
        file.write_bytes(file.read_bytes().replace(b"/tmp/stored", here.as_posix().encode()))
    monkeypatch.chdir(here)


def assert_is_the_unbroken_run(run, kind):
    ours, theirs = (load_file(Path(x, "adapter_model.safetensors")) for x in (run.path, f"{kind}-finished"))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    summary = record_of(Path(f"{kind}-finished"))["summary"]
    assert (run.loss, run.eval_loss) == pytest.approx((summary["loss"], summary["eval_loss"]), abs=1e-5)


def edit(name, old, new):
    """The first place in the file."""
    Path(name).write_text(Path(name).read_text("utf-8").replace(old, new, 1), "utf-8")


@each_kind
@grid(way=["its command", "its folder", "its recipe"], quick=["its command"], rest="slow")
def test_a_killed_run_resumes_to_the_unbroken_runs_adapter(kind, way):
    out = f"{kind}-killed"
    keys = {"its command": KEYS[kind] | {"out": out}, "its folder": {"out": out}}.get(way, {})
    run = anytune.train(f"{out}/recipe.yaml" if way == "its recipe" else None, **keys, resume=True)
    assert_is_the_unbroken_run(run, kind)
    assert (record_of(run.path)["format_version"], record_of(run.path)["resumed_at"]) == (2, [2])


@pytest.mark.slow
@each_kind
def test_its_first_command_still_resumes_it_once_it_has_the_new_format(kind):
    stop_after(4, out=f"{kind}-killed", resume=True)
    assert_is_the_unbroken_run(anytune.train(**KEYS[kind], out=f"{kind}-killed", resume=True), kind)
    assert_is_the_unbroken_run(anytune.train(f"{kind}-killed/recipe.yaml", out="again"), kind)


@pytest.mark.slow
@each_kind
def test_its_recipe_repeats_it_and_its_command_now_means_another_run(kind):
    assert_is_the_unbroken_run(anytune.train(f"{kind}-finished/recipe.yaml", out="again"), kind)
    now, then = (record_of(Path(x)) for x in (anytune.train(**KEYS[kind], out="now"), f"{kind}-finished"))
    assert now["identity"]["fingerprints"] != then["identity"]["fingerprints"]


@each_kind
def test_a_finished_run_stays_finished(kind, command):
    files = tiny.files_in(out := Path(f"{kind}-finished"))
    for keys in (KEYS[kind], {}):
        outcome = command("train", "--resume", **keys, out=out)
        assert outcome.code == 0 and "already finished" in outcome.err and "not be compared" not in outcome.err
    del files[next(name for name in files if str(name) == "run.json")]
    assert tiny.files_in(out).items() > files.items() and (out / ".gitignore").is_file()
    # This one names a model and data that are gone.
    shutil.copy(STORED / "format-1-killed-and-finished" / out / "recipe.yaml", out)
    assert command("train", "--resume", out=out).code == 0


@each_kind
@grid(adapter=["finished", "killed/checkpoints/step-000002"], slow=["finished"])
def test_it_evaluates_and_exports(kind, adapter, command):
    name, base = f"{kind}-{adapter}", {"model": "model"} if "killed" in adapter else {}
    outcome = command("eval", name, "--json", data=KEYS[kind]["data"], precision="fp32", device="cpu", **base)
    rows = command("data", KEYS[kind]["data"], "--json", "--alpaca-preamble", model="model", **AS_THEN).out
    model, summed, count = oracle.adapted_model("model", Path(name)), 0, 0
    for row in map(json.loads, rows.splitlines()):
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor([row["labels"]])
        trained = int((labels[0, 1:] != -100).sum())
        summed, count = summed + model(ids, labels=labels).loss.item() * trained, count + trained
    assert count == record_of(Path(f"{kind}-finished"))["audit"]["target_tokens"]
    assert json.loads(outcome.out)["loss"] == pytest.approx(summed / count, abs=1e-5)
    merged = anytune.export(name, to="merged", out="merged", precision="fp32", base=base.get("model"))
    ids = torch.arange(9)[None]
    logits = anytune.load(merged, precision="fp32", device="cpu")[0](ids).logits
    assert tiny.relative_error(logits, model(ids).logits) < 1e-5
    assert read_system(merged) == (SYSTEM if kind == "chats" else None)


def test_a_key_is_set_only_where_it_may_have_mattered():
    alpaca, chats = (read_run_recipe(Path(f"{kind}-finished")) for kind in KEYS)
    assert alpaca.items() >= (AS_THEN | {"alpaca_preamble": True, "inherit": False}).items()
    assert not alpaca.keys() & {"encoding", "share_system"} and chats["share_system"] is False
    record = record_of(Path("chats-finished"))
    record["identity"]["fingerprints"]["eval_data"] = None
    Path("chats-finished/run.json").write_text(json.dumps(record), encoding="ascii")
    assert not read_run_recipe(Path("chats-finished")).keys() & {"alpaca_preamble", "long_text", "share_system"}


DAMAGED = {"heading": "1 row skipped", "rows": 1, "first": ["a, line 3: it holds bytes that are not text in the file"]}
IN_GBK = "'data/alpaca.jsonl' is not UTF-8, and was read as Windows-936 (GBK). If its letters look wrong, save it as"


@pytest.mark.parametrize(
    ("audit", "encoding"),
    [
        ({"listings": [DAMAGED]}, "utf-8"),
        ({"listings": [DAMAGED | {"first": ["a, line 3: it is not JSON"]}]}, None),
        ({"remarks": [IN_GBK]}, "gb18030"),
        ({"remarks": [IN_GBK.replace("Windows-936", "an unknown page")]}, None),
        ({"remarks": [IN_GBK.replace("alpaca.jsonl", "one-of-several.jsonl")]}, None),
    ],
)
def test_its_encoding_is_the_one_that_its_audit_tells_of(audit, encoding):
    record = record_of(out := Path("alpaca-finished"))
    record["audit"] |= audit
    (out / "run.json").write_text(json.dumps(record), encoding="ascii")
    assert read_run_recipe(out).get("encoding") == encoding and read_run_recipe(out)["alpaca_preamble"]


@pytest.mark.slow
def test_a_run_whose_data_is_gone_exports_with_the_system_prompt_that_its_record_shows(capsys):
    Path("chats.jsonl").unlink()
    assert read_system(anytune.export("chats-finished", to="peft", out="shown")) == SYSTEM
    edit("chats-finished/run.json", SYSTEM, "long " * 200)
    assert read_system(anytune.export("chats-finished", to="peft", out="lost")) is None
    assert "its data no longer gives. Pass --system" in capsys.readouterr().err


def test_the_system_prompt_that_its_chats_shared_is_recovered():
    assert read_system(Path("chats-finished")) == read_system(Path("chats-killed/checkpoints/step-000002")) == SYSTEM
    resumed = anytune.train(out="chats-killed", resume=True).path
    edit("chats.jsonl", "cook", "mate")
    assert read_system(resumed) == read_system(Path("chats-finished")) == SYSTEM


@pytest.mark.slow
def test_a_run_that_starts_from_it_gets_that_prompt_without_its_data_or_is_refused():
    Path("chats.jsonl").unlink()
    keys = {"init_adapter": "chats-finished", "data": "held_out.jsonl", "samples": 0, "device": "cpu"}
    assert read_system(anytune.train(**keys, out="next").path) == SYSTEM
    edit("chats-finished/run.json", SYSTEM, "long " * 200)
    with pytest.raises(anytune.InputError, match="which it did not save"):
        anytune.train(**keys, out="lost")
    assert read_system(anytune.train(**keys, out="none", system="").path) is None


def test_a_long_prompt_is_read_from_hub_data_in_the_cache(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    (snapshot := Path("hub/datasets--owner--chats/snapshots/abc")).mkdir(parents=True)
    edit("chats.jsonl", SYSTEM, long := "long " * 200)
    Path("chats.jsonl").rename(snapshot / "train.jsonl")
    edit("chats-finished/recipe.yaml", Path("chats.jsonl").absolute().as_posix(), "owner/chats")
    edit("chats-finished/run.json", SYSTEM, long)
    edit("chats-finished/run.json", "chats.jsonl, line", "owner/chats/train.jsonl, line")
    assert read_system(Path("chats-finished")) == long


@pytest.mark.slow
def test_resuming_a_finished_run_gives_it_what_an_upload_needs_even_without_its_data(command):
    for kind in KEYS:
        Path(KEYS[kind]["data"]).rename(f"{kind}-moved.jsonl")
        shutil.copy(STORED / f"format-1-killed-and-finished/{kind}-finished/recipe.yaml", f"{kind}-finished")
        assert command("train", "--resume", out=f"{kind}-finished").code == 0
        refusal = command("train", "--resume", out=f"{kind}-killed").err
        assert "was not found" in refusal and "differently" not in refusal
        shutil.copytree(f"{kind}-finished", kind, ignore=shutil.ignore_patterns("run.json", "recipe.yaml"))
    assert read_system(Path("chats")) == SYSTEM and read_prompt_keys(Path("alpaca")) == {"alpaca_preamble": True}
    anytune.train(**COMMON, data="held_out.jsonl", out="chats-finished", overwrite=True)
    assert not Path("chats-finished/system.txt").exists()


@grid(lines=["chat_template: qwen3", "deepspeed: my/zero.json"], slow=[0])
def test_it_resumes_from_another_trainers_file_that_now_means_something_else(lines):
    theirs = "base_model: model\nadapter: lora\nsequence_len: 256\nlearning_rate: 0.02\noutput_dir: chats-killed\n"
    theirs += "datasets: [{path: chats.jsonl, type: chat_template}]\nwarmup_ratio: 0.03\nseed: 0\n"
    Path("theirs.yaml").write_text(theirs + lines, "ascii")
    keys = {key: value for key, value in KEYS["chats"].items() if key != "lr"} | {"resume": True}
    for _ in ("killed", "finished"):
        assert_is_the_unbroken_run(anytune.train("theirs.yaml", **keys), "chats")
    edit("theirs.yaml", "0.02", "0.01")
    with pytest.raises(anytune.InputError, match=r"lr was 0\.02 and is now 0\.01"):
        anytune.train("theirs.yaml", **keys)


@grid(names=[("day.jsonl", "night_train.jsonl"), ("a.json", "a.jsonl")], slow=[0])
def test_it_resumes_on_the_files_that_its_folder_gave_then(names):
    lines, files = Path("chats.jsonl").read_bytes().splitlines(keepends=True), [Path("folder", x) for x in names]
    Path("folder").mkdir()
    for file, part in zip(files, (lines[:3], lines[3:]), strict=True):
        file.write_bytes(b"".join(part))
    for _ in ("killed", "finished"):
        run = anytune.train(**KEYS["chats"] | {"data": "folder"}, out="chats-killed", resume=True)
        assert_is_the_unbroken_run(run, "chats")
    assert read_run_recipe(run.path)["data"] == [str(file.absolute()) for file in files]


@pytest.mark.parametrize(
    ("then", "now"),
    tiered(
        [({"system": ""}, {"empty_system_turn": True}), ({"template_args": {"mesages": 1}}, {"template_args": None})],
        slow=[0],
    ),
    ids=str,
)
def test_a_value_that_now_means_another_thing_or_is_refused_stands_in_its_resume(then, now, capsys):
    keys = COMMON | {"data": "held_out.jsonl", "out": "run"} | then
    record = record_of(out := anytune.train(**keys | now).path)
    record["identity"]["settings"] = {k: x for k, x in record["identity"]["settings"].items() if k not in now} | then
    record["identity"]["settings"] |= {"max_length": 256}
    record["identity"]["settings"].pop("blank_answers")
    (out / "run.json").write_text(json.dumps(record | {"format_version": 1}), encoding="ascii")
    anytune.train(**keys, resume=True)
    assert "not be compared" not in capsys.readouterr().err


def test_a_flag_that_contradicts_what_it_meant_is_refused():
    with pytest.raises(anytune.InputError, match="alpaca_preamble was true and is now false"):
        anytune.train(**KEYS["alpaca"], out="alpaca-killed", resume=True, alpaca_preamble=False)


@grid(mark=['"loss_scale": 0', '"loss_scale": "some"'], slow=['"loss_scale": 0'])
def test_a_run_whose_rows_were_misread_is_refused_by_name_and_its_adapter_goes_on(command, mark):
    # Format 1 passed over this key, so its fingerprint is that of these rows too.
    edit("chats.jsonl", '"role": "assistant"', f'{mark}, "role": "assistant"')
    files = tiny.files_in(out := Path("chats-killed").resolve())
    outcome = command("train", "--resume", **KEYS["chats"], out=out)
    assert outcome.code == 2 and f"'{out}' cannot be resumed" in outcome.err and tiny.files_in(out) == files
    assert "this release reads that data differently" in outcome.err
    start = outcome.err.partition("--init-adapter '")[2].partition("'")[0]
    assert anytune.train(init_adapter=start, data="held_out.jsonl", out="next", samples=0, device="cpu").steps == 1
