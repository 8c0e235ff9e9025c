"""Whole runs of GRPO and distillation: their figures, files, stops, plans and refusals."""

import json
import signal
from statistics import fmean, stdev

import pytest
import torch
import yaml

import anytune
from anytune.distributed import signals
from anytune.errors import InputError, TrainingError
from anytune.inference import passes
from anytune.inference.engine.scheduler import Engine
from anytune.inference.rollouts.player import Player
from anytune.objectives import grpo
from tests import oracle, tiny
from tests.preferences import Steps
from tests.resuming import checkpoints_in, outcome_of, record_of, stop_after
from tests.rollouts import keys_for, level, prompts, vowels
from tests.runs.reports import HOSTILE, SHOWN, Page
from tests.tiers import grid, slow


def lines_of(out):
    return tiny.read_jsonl(out / "metrics.jsonl")


@pytest.fixture
def keys_of(recipe, model_folder, tmp_path):
    def make(kind="grpo", **more):
        held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", prompts(5, seed=1))
        keys = keys_for(kind, recipe, model_folder) | {"eval_data": held_out, "epochs": 2, "shuffle": True}
        return {key: value for key, value in (keys | more).items() if value is not None}

    return make


@pytest.fixture
def no_weights(monkeypatch):
    for module in ("training.prepare", "inference.teacher"):
        monkeypatch.setattr(f"anytune.{module}.load_model", None)


def test_the_reward_rises_and_every_output_leads_with_it(keys_of, command, tmp_path):
    keys = keys_of(lr=2e-2, epochs=8, generations=8, samples=1, quantize="nf4", eval_every=6)
    keys["reward"], out = keys["reward"].replace(":level", ":vowels"), keys["out"]
    keys["data"] = tiny.write_jsonl(tmp_path / "odd.jsonl", [x | {"prompt": HOSTILE} for x in prompts(7)])
    outcome = command("train", "--keep-best", "--shuffle", **{k: x for k, x in keys.items() if k != "shuffle"})
    lines, summary = lines_of(out), record_of(out)["summary"]
    assert fmean(x["reward"] for x in lines[-4:]) > 2 * fmean(x["reward"] for x in lines[:4])
    assert summary["eval_reward"] == max(x.get("eval_reward", 0) for x in lines) > summary["first_eval_reward"]
    assert outcome.out.startswith(f"Trained 24 steps: reward {lines[-1]['reward']:.4f}, held-out reward ")
    assert "step 0/24  held-out reward" in outcome.err and "step 24/24  reward" in outcome.err
    assert "loss" not in outcome.err.partition("step 0/24")[2] + outcome.out
    page = Page(out / "report.html")
    plots = [x["id"] for x in page.elements if x["tag"] == "figure" and "id" in x]
    assert plots[:4] == ["reward", "eval_reward", "completion_tokens", "cut_off"] and "loss" not in plots
    shown = record_of(out)["rollouts"]["shown"]
    assert [shown[0]["step"], shown[-1]["step"]] == [1, 24] and 4 <= len(shown) <= 7
    assert all(x["best"]["reward"] == vowels([x["best"]["text"]])[0] >= x["worst"]["reward"] for x in shown)
    assert "Best and worst samples" in page.text and " ".join(SHOWN.split()) in page.text
    assert not [x for x in page.elements if x["tag"] in ("script", "img")]

    asked = {"data": keys["eval_data"], "precision": "fp32"}
    assert anytune.evaluate(out, trust_remote_code=True, **asked)["reward"] == summary["eval_reward"]
    assert anytune.evaluate(out, reward=[vowels], **asked)["rewards/vowels"] == summary["eval_reward"]
    assert (anytune.export(out, to="merged", out=tmp_path / "merged") / "model.safetensors").exists()


def test_saved_rollouts_are_what_was_trained(keys_of):
    keys = keys_of(reward=[level, vowels], reward_weights=[1, 0.5], temperature=0.8, max_steps=1)
    run = anytune.train(**keys, save_rollouts=(file := keys["out"] / "roll[out]s.jsonl"))
    lines, (metrics,), tokenizer = tiny.read_jsonl(file), lines_of(run.path), tiny.tokenizer()
    assert len(lines) == 12 and len({tuple(x["completion_ids"]) for x in lines}) > 9
    base, rewards = oracle.base_model(keys["model"]), [x["reward"] for x in lines]
    for index, line in enumerate(lines):
        ids, group = line["completion_ids"], rewards[index - index % 4 :][:4]
        logits = base(torch.tensor([line["prompt_ids"] + ids])).logits[0, -len(ids) - 1 : -1]
        assert line["logprobs"] == pytest.approx((logits / 0.8).log_softmax(1)[range(len(ids)), ids].tolist(), abs=1e-4)
        assert line["text"] == tokenizer.decode(ids[: None if line["cut_off"] else -1], skip_special_tokens=True)
        assert line["reward"] == line["rewards"]["level"] + vowels([line["text"]])[0] / 2
        assert line["advantage"] == pytest.approx((line["reward"] - fmean(group)) / (stdev(group) + 1e-4))
    assert (metrics["reward"], metrics["reward_std"]) == pytest.approx((fmean(rewards), stdev(rewards)))
    assert metrics["target_tokens"] == sum(len(x["completion_ids"]) for x in lines)
    assert (run.reward, run.eval_reward, run.eval_loss) == (metrics["reward"], metrics["eval_reward"], None)
    assert rb"/roll\[out\]s.jsonl" in (run.path / ".gitignore").read_bytes().splitlines()


STOPPED = {
    "grpo": ("grpo", {"keep_best": True}),
    "in a batch's updates": ("grpo", {"iterations": 3, "beta": 0.1, "max_steps": 7}),
    "full, with a KL penalty": ("grpo", {"beta": 0.1, "method": "full", "rank": None, "alpha": None}),
    "distill": ("distill", {"dropout": 0.1}),
}


@grid(case=STOPPED, quick=["in a batch's updates"], rest="slow")
def test_a_stopped_run_resumes_to_the_same_bits(keys_of, tmp_path, case):
    keys = keys_of(STOPPED[case][0], **STOPPED[case][1])
    whole = anytune.train(**keys | {"out": tmp_path / "whole", "save_rollouts": tmp_path / "whole.jsonl"})
    keys |= {"save_rollouts": tmp_path / "parts.jsonl", "resume": True}
    for step in (2, 3, 4):
        stop_after(step, **keys)
    anytune.train(out=keys["out"], resume=True, trust_remote_code=True)
    assert outcome_of(keys["out"]) == outcome_of(whole.path) and record_of(keys["out"])["resumed_at"] == [2, 3, 4]
    assert (tmp_path / "parts.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes() != b""
    assert record_of(keys["out"])["rollouts"] == record_of(whole.path)["rollouts"]
    if "beta" in keys:
        assert lines_of(whole.path)[0]["kl"] < 1e-9 < lines_of(whole.path)[-1]["kl"]


def test_a_reward_that_fails_costs_no_step_and_the_run_goes_on_once_it_is_mended(keys_of, command, tmp_path):
    keys, file = keys_of(shuffle=None), tmp_path / "rewards.py"
    whole, mended = anytune.train(**keys | {"out": tmp_path / "whole"}), file.read_text("ascii")
    broken = mended.replace(
        "    return [len(text) % 5", '    1 / (kwargs["trainer_state"].global_step - 2)\n    return [len(text) % 5'
    )
    file.write_text(broken, "ascii")
    outcome = command("train", **keys)
    assert outcome.code == 1 and "Traceback" not in outcome.err and checkpoints_in(keys["out"]) == ["step-000002"]
    assert "Reward 'level', on " in outcome.err and "prompts.jsonl, line" in outcome.err
    assert "ZeroDivisionError" in outcome.err and "--resume goes on after step 2" in outcome.err
    file.write_text(mended, "ascii")
    assert command("train", "--resume", **keys).code == 0 and outcome_of(keys["out"]) == outcome_of(whole.path)


def test_equal_rewards_cost_no_pass_and_the_moments_still_move(keys_of, monkeypatch):
    def reward(completions, level, trainer_state, **_):
        return [own * (trainer_state.global_step != 1) * x for own, x in zip(level, vowels(completions), strict=True)]

    ran, run = [], passes._Passes._run
    monkeypatch.setattr(passes._Passes, "_run", lambda self, x, *y: ran.extend(x.source.units) or run(self, x, *y))
    # A KL penalty too small to count makes every pass run.
    found = []
    for beta in (0, 1e-30):
        steps, counts = Steps(keys_of(reward=[reward], beta=beta, max_steps=3, shuffle=False)), []
        for line in steps:
            counts.append((len(ran), line))
            ran.clear()
        found.append((counts, steps.stepper.parameters))
    (skipping, weights), (running, expected) = found
    assert skipping[0][0] <= 8 and skipping[1][0] == 0 and running[1][0] >= 12
    assert [x["loss"] for _, x in skipping] == pytest.approx([x["loss"] for _, x in running], abs=1e-6)
    assert all(tiny.relative_error(x, expected[name]) < 1e-4 for name, x in weights.items())


def test_a_run_whose_rewards_never_differ_stops_and_fails(keys_of, monkeypatch):
    monkeypatch.setattr(grpo, "_FLAT_PROMPTS", 40)
    keys = keys_of(reward=[lambda completions, **_: [1] * len(completions)], max_steps=500, max_new_tokens=2)
    with pytest.raises(TrainingError, match="learned nothing: all completions of a prompt got the same reward"):
        anytune.train(**keys)
    assert len(lines_of(keys["out"])) == 20 and not (keys["out"] / "adapter_config.json").exists()


def test_a_run_that_has_nothing_left_to_learn_finishes_early(keys_of, monkeypatch, capsys):
    def solved(completions, trainer_state, **_):
        return vowels(completions) if trainer_state.global_step < 2 else [1] * len(completions)

    monkeypatch.setattr(grpo, "_FLAT_BATCHES", 3)
    monkeypatch.setattr(grpo, "_FLAT_PROMPTS", 4)
    stop_after(5, **(keys := keys_of(reward=[solved], max_steps=500, resume=True)))
    run = anytune.train(**keys)
    assert (run.steps, run.eval_reward, record_of(run.path)["summary"]["status"]) == (5, 1, "finished")
    assert "further steps would teach nothing" in capsys.readouterr().err


def test_ruined_weights_are_not_saved(keys_of):
    keys = keys_of(lr=1e30, save_every=1, eval_data=None, reward=[vowels])
    with pytest.raises(TrainingError, match="diverged"):
        anytune.train(**keys)
    assert not (keys["out"] / "adapter_config.json").exists() and "diverged" in checkpoints_in(keys["out"])[-1]


def test_a_recipe_file_runs_code_only_with_trust(keys_of, command, tmp_path):
    mark, file = tmp_path / "ran", tmp_path / "rewards.py"
    keys = {key: str(x) if key in ("model", "data", "eval_data", "out") else x for key, x in keys_of(epochs=1).items()}
    file.write_text(f"{file.read_text('ascii')}\nopen({str(mark)!r}, 'w').close()\n", "ascii")
    for changes in ({}, {"trust_remote_code": True}, {"reward": ["number"], "tools": str(file)}):
        (tmp_path / "own.yaml").write_text(yaml.safe_dump(keys | changes), "utf-8")
        for name in ("train", "plan"):
            outcome = command(name, tmp_path / "own.yaml")
            assert outcome.code == 2 and "--trust-remote-code" in outcome.err and not mark.exists()
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(keys), "utf-8")
    assert command("train", tmp_path / "own.yaml", "--trust-remote-code").code == 0 and mark.exists()
    file.write_text(f"{file.read_text('ascii')}\n", "ascii")
    mark.unlink()
    outcome = command("eval", keys["out"], data=tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(2)))
    assert outcome.code == 0 and "--trust-remote-code" in outcome.err and not mark.exists()


def test_a_runs_record_cannot_trust_its_own_recipe(keys_of):
    stop_after(1, **(keys := keys_of(reward_weights=2)))
    (record := record_of(keys["out"]))["identity"]["implied"] = {"trust_remote_code": True, "reward": keys["reward"]}
    (keys["out"] / "run.json").write_text(json.dumps(record), "ascii")
    with pytest.raises(InputError, match="--trust-remote-code"):
        anytune.train(out=keys["out"], resume=True)
    assert anytune.train(out=keys["out"], resume=True, reward=keys["reward"]).steps == 6


def test_a_signal_gives_up_long_sampling_and_saves_the_step_before(keys_of, monkeypatch):
    play, step, decoded = Player.play, Engine.step, []

    def signalled(player, rollouts, scorer):
        if rollouts[0].prompt.extras["step"] == 3:
            monkeypatch.setattr(
                Engine, "step", lambda x: decoded.append(signal.raise_signal(signal.SIGTERM)) or step(x)
            )
        play(player, rollouts, scorer)

    monkeypatch.setattr(Player, "play", signalled)
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0)
    with pytest.raises(SystemExit):
        anytune.train(**(keys := keys_of(eval_data=None)))
    assert len(decoded) == 1 and checkpoints_in(keys["out"]) == ["step-000002"]


def test_a_function_from_python_has_to_be_given_again(keys_of):
    stop_after(1, **(keys := keys_of(reward=[vowels])))
    assert yaml.safe_load((keys["out"] / "recipe.yaml").read_bytes())["reward"] == ["python:vowels"]
    with pytest.raises(InputError, match="'vowels' was a function in a Python program"):
        anytune.train(out=keys["out"], resume=True)
    with pytest.raises(InputError, match=r'reward was \["vowels"\] and is now \["level"\]'):
        anytune.train(out=keys["out"], resume=True, reward=level)
    assert anytune.train(out=keys["out"], resume=True, reward=vowels).steps == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None, "objective": "grpo"}, "needs a reward"),
        ({"reward": "numbr"}, "should be exact, number, json or FILE.py:FUNCTION"),
        ({"reward": "absent.py:f"}, "'absent.py' cannot be loaded: FileNotFoundError"),
        ({"reward": "number"}, "No row has an answer that reward 'number' can read"),
        (
            {"reward": [lambda completions, **_: [x[0]["content"] for x in completions]]},
            "trial.*a completion is a text",
        ),
        ({"reward": [lambda completions, solution: []]}, "missing 1 required positional argument: 'solution'"),
        ({"reward_weights": [1, 2]}, "reward_weights has 2 entries, and reward 1"),
        ({"generations": 1}, "generations is 1"),
        ({"temperature": 0}, "temperature is 0"),
        ({"teacher": "any"}, "teacher is set, but objective 'grpo' has no use for it"),
        ({"objective": "sft"}, "is set, but objective 'sft' has no use for it"),
        ({"save_rollouts": "nowhere/rollouts.jsonl"}, "a folder that exists"),
    ],
)
def test_a_mistake_is_refused_before_any_weights_load(keys_of, no_weights, changes, message):
    with pytest.raises(InputError, match=message):
        anytune.train(**(keys := keys_of(**changes)))
    assert not keys["out"].exists()


def test_saving_rollouts_replaces_nothing(keys_of, no_weights, tmp_path):
    keys, earlier = keys_of(), tiny.write_jsonl(tmp_path / "earlier.jsonl", [{"step": 1, "completion_ids": [3]}])
    before = tiny.files_in(tmp_path)
    for changes, message in [
        ({"save_rollouts": keys["data"], "overwrite": True}, "does not hold rollouts"),
        ({"save_rollouts": earlier, "resume": True}, "rollouts of another run"),
        ({"save_rollouts": keys["out"] / "metrics.jsonl"}, "the run's own files"),
        ({"save_rollouts": tmp_path}, "should be a file"),
    ]:
        with pytest.raises(InputError, match=message):
            anytune.train(**keys | changes)
    assert tiny.files_in(tmp_path) == before


def test_distillation_from_a_run_nears_it_and_eval_measures_that(keys_of, recipe, tmp_path):
    keys = keys_of("distill", lr=1e-2, epochs=6, data=tiny.chats(6), eval_data=(held_out := tiny.chats(4, seed=1)))
    teacher = anytune.train(**recipe | {"model": keys["teacher"], "out": tmp_path / "teacher", "lr": 2e-2})
    run = anytune.train(**keys | {"teacher": teacher})
    assert run.eval_loss < 0.9 * record_of(run.path)["first_eval_loss"]
    asked = {"data": held_out, "precision": "fp32"}
    assert anytune.evaluate(run, **asked)["loss"] == pytest.approx(run.eval_loss, abs=1e-4)
    before = anytune.evaluate(keys["model"], teacher=teacher, **asked)["loss"]
    assert before == pytest.approx(record_of(run.path)["first_eval_loss"], abs=1e-4)
    assert anytune.evaluate(teacher, teacher=teacher, **asked)["loss"] == pytest.approx(0, abs=1e-5)
    assert abs(anytune.evaluate(keys["model"], teacher=keys["teacher"], **asked)["loss"] - before) > 0.01


def test_a_teacher_that_cannot_serve_is_refused_before_it_loads(keys_of, model_folder, no_weights, tmp_path):
    other, tokenizer = tiny.save_model(tmp_path / "other"), tiny.tokenizer()
    tokenizer.add_tokens(["<|tide|>"])
    tokenizer.save_pretrained(other)
    for changes, message in [
        ({"teacher": other}, r"another vocabulary than the model: id \d+ is '<\|tide\|>' to the teacher and no token"),
        ({"teacher": model_folder(max_position_embeddings=40)}, "the context of teacher .* is 40"),
        ({"teacher": tmp_path / "absent"}, "The teacher cannot be opened"),
        ({"teacher": None, "objective": "distill"}, "needs a teacher"),
        ({"beta": 2}, "from 0, the forward KL, to 1"),
    ]:
        with pytest.raises(InputError, match=message):
            anytune.train(**keys_of("distill", **changes))


def test_a_resume_notices_another_teacher(keys_of, model_folder):
    stop_after(1, **(keys := keys_of("distill")))
    with pytest.raises(InputError, match="teacher has other weights"):
        anytune.train(**keys | {"teacher": model_folder(), "resume": True})


@pytest.fixture
def plan(command, keys_of):

    def run(*flags, objective="grpo", **changes):
        keys = keys_of(objective, shuffle=None, device=None, precision=None, **changes)
        return command("plan", "--as", "rtx4090", *flags, **keys)

    return run


@pytest.fixture
def large(model_folder, tmp_path):
    """A model of a real size, of which only the config exists."""

    def make(name, **sizes):
        (folder := tmp_path / name).mkdir()
        config = json.loads((model_folder() / "config.json").read_bytes()) | {"max_position_embeddings": 32_768}
        (folder / "config.json").write_text(json.dumps(config | {"head_dim": 128, **sizes}), "ascii")
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return make


def test_the_plan_covers_the_kv_cache_and_the_teacher(plan, large):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": 16}
    student = large("student", hidden_size=1024, intermediate_size=2048, **heads)
    teacher = large("teacher", hidden_size=4096, intermediate_size=16_384, **heads)

    def peak(**changes):
        return json.loads(plan("--json", model=student, max_new_tokens=1024, recompute="all", **changes).out)[
            "peak_bytes"
        ]

    # A token has a key and a value in bf16 for each head of each layer.
    assert peak(generations=32) - peak(generations=16) >= 3 * 16 * 1024 * (2 * 2 * 128 * 16 * 16)
    weights = 16 * (3 * 4096 * 16_384 + 4 * 4096 * 2048)
    alone, whole = peak(objective="distill", teacher=student), peak(objective="distill", teacher=teacher)
    quantised = peak(objective="distill", teacher=teacher, teacher_quantize="nf4")
    assert whole - alone > 1.8 * weights and whole - quantised == pytest.approx(1.5 * weights, rel=0.1)
    assert "--max-new-tokens" in plan(model=student, max_new_tokens=30_000, memory_limit="3GiB").out


@pytest.mark.parametrize("objective", ["grpo", slow("distill")])
def test_a_sharded_model_is_refused_up_front(plan, objective):
    outcome = plan(objective=objective, processes=2, shard="fsdp")
    assert outcome.code == 2 and "sampling would gather the whole model" in outcome.err


def test_data_shows_a_prompt_apart_from_its_answer(recipe, output_of, tmp_path):
    file = tiny.write_jsonl(tmp_path / "sums.jsonl", [{"question": "the ship", "answer": "72"}])
    shown, line = (
        output_of("data", file, "--model", recipe["model"], "--reward", "number", *x) for x in ([], ["--json"])
    )
    assert "hidden answer is '72'" in shown and "<|start|>assistant\n[[the model's completion]]" in shown
    assert json.loads(line)["answer"] == "72" and "72" not in tiny.tokenizer().decode(json.loads(line)["prompt_ids"])
