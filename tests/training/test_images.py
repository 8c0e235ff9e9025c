"""Whole runs on rows with images."""

import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import anytune
from anytune.errors import DivergedError, InputError
from anytune.models.vision import Vision
from tests import oracle, seeing, tiny
from tests.parity.test_images import their_loss
from tests.preferences import Steps
from tests.resuming import outcome_of, record_of, stop_after
from tests.seeing import ROWS, chat
from tests.tiers import grid

pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def tower_passes(monkeypatch):
    """How often the tower has run on each image, by its file's name."""
    passes, run = Counter(), Vision._run_tower

    def counted(self, span, inputs):
        passes[span.image.path[-5:]] += 1
        return run(self, span, inputs)

    monkeypatch.setattr(Vision, "_run_tower", counted)
    return passes


def test_a_frozen_tower_runs_once_for_each_image_and_that_changes_nothing(image_recipe, tower_passes, tmp_path):
    keys = image_recipe | {"epochs": 3, "eval_data": image_recipe["data"]}
    first = anytune.train(**keys)
    second = anytune.train(**keys | {"out": tmp_path / "second"})
    assert tower_passes == {"a.png": 1, "b.png": 1, "c.png": 1}
    uncached = anytune.train(**keys | {"out": tmp_path / "uncached", "feature_cache": "none"})
    assert tower_passes["b.png"] > 4
    assert outcome_of(first.path) == outcome_of(second.path) == outcome_of(uncached.path)


@pytest.mark.slow
def test_cached_features_serve_no_other_tower_setting_or_precision(image_recipe, tower_passes, tmp_path):
    shutil.copytree(image_recipe["model"], other := tmp_path / "other")
    model = seeing.loaded(other)
    model.model.vision_model.post_layernorm.bias.data[0] += 1
    model.save_pretrained(other)
    changes = {}, {"model": other}, {"processor_args": "resample=0"}, {"precision": "bf16"}
    for number, change in enumerate(changes, 1):
        anytune.train(**image_recipe | change | {"overwrite": True})
        assert tower_passes["b.png"] == number


def their_eval_loss(model, keys):
    examples, folder = Steps(keys | {"out": keys["out"].with_name("unused")}).job.splits.training, keys["data"].parent
    args = keys.get("processor_args", {})
    with torch.no_grad():
        return their_loss(model, seeing.processor_of(keys["model"], **args), ROWS, folder, examples)


@grid(
    kind=["idefics3", "gemma3", "qwen3_vl"],
    change=[
        {},
        {"train_vision": True},
        {"train_vision": True, "method": "full", "lr": 1e-3, "rank": 16},
        {"method": "full", "lr": 1e-3, "rank": 16},
    ],
    quick=[0, 5],
    rest="slow",
)
def test_transformers_loads_the_run_and_measures_what_eval_does(image_recipe, seeing_folder, kind, change):
    args = {"processor_args": {"do_image_splitting": False}} if kind == "idefics3" else {}
    keys = image_recipe | {"model": seeing_folder(kind), "eval_data": image_recipe["data"]} | args | change
    run = anytune.train(**keys)
    is_full = "method" in change
    theirs = seeing.loaded(run.path) if is_full else seeing.adapted(keys["model"], run.path)
    expected = their_eval_loss(theirs, keys)
    assert run.history[-1]["eval_loss"] == pytest.approx(expected, abs=1e-4)
    found = anytune.evaluate(run.path, data=keys["data"], precision="fp32", device=keys["device"])
    assert (found["loss"], found["rows_trained_on"]) == (pytest.approx(expected, abs=1e-4), 5)
    before, after = (
        seeing.loaded(keys["model"]).state_dict(),
        (theirs if is_full else theirs.merge_and_unload()).state_dict(),
    )
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert any("vis" in name for name in moved) == ("train_vision" in change)


@grid(change=[{}, {"train_vision": True, "dropout": 0.1}, {"quantize": "nf4"}], quick=[0], rest="slow")
def test_a_resume_ends_as_the_whole_run_does(image_recipe, tmp_path, change):
    keys = image_recipe | change | {"epochs": 2}
    stop_after(2, **keys)
    resumed = anytune.train(**keys, resume=True)
    assert outcome_of(resumed.path) == outcome_of(anytune.train(**keys | {"out": tmp_path / "whole"}).path)


def test_a_resume_notices_a_changed_image_but_not_a_moved_one(image_recipe, tmp_path):
    stop_after(1, **image_recipe)
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    seeing.picture(9).save(tmp_path / "data" / "c.png")
    with pytest.raises(InputError, match="data now gives other rows, tokens, labels or images"):
        anytune.train(**image_recipe, resume=True)
    moved = image_recipe | {"data": tmp_path / "moved" / "rows.jsonl", "resume": True}
    with pytest.raises(InputError, match="processor_args was not set and is now"):
        anytune.train(**moved, processor_args="resample=0")
    assert anytune.train(**moved).steps == 3


def test_an_image_that_changes_during_a_run_stops_it(image_recipe, tmp_path):
    def overwrite(_):
        seeing.picture(9).save(tmp_path / "data" / "c.png")

    with pytest.raises(InputError, match=r"c\.png' has changed since the data was read"):
        anytune.train(**image_recipe, shuffle=False, on_step=overwrite)


def test_rows_from_python_are_saved_so_that_the_recipe_repeats_the_run(image_recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "data")
    images = "a.png", Image.open("b.png"), "..\\data\\b.png", "['a.png', 'c.png']"
    rows = [{"image": x, "question": "What?", "answer": "a.png"} for x in images] + seeing.ROWS[:1]
    run = anytune.train(**image_recipe | {"data": rows})
    monkeypatch.chdir(tmp_path)
    assert outcome_of(anytune.train(run.path / "recipe.yaml", out=tmp_path / "again").path) == outcome_of(run.path)


def test_nf4_quantises_the_decoder_and_not_the_tower(image_recipe, tmp_path):
    theirs = seeing.loaded(image_recipe["model"])
    for layer in (x for x in theirs.get_decoder().modules() if type(x) is torch.nn.Linear):
        layer.weight.data = oracle.through_nf4(layer.weight.data)
    run = anytune.train(**image_recipe | {"batch_size": 5}, quantize="nf4")
    assert run.history[0]["loss"] == pytest.approx(their_eval_loss(theirs, image_recipe), abs=1e-4)


@grid(kind=["idefics3", "gemma3", "gemma4", "qwen3_vl"], precision=["bf16", "fp16", "auto"], quick=[0], rest="slow")
def test_each_precision_trains_the_tower_nearly_as_fp32_does(image_recipe, seeing_folder, kind, precision, tmp_path):
    # At a higher rate Adam's first steps, which go by a gradient's sign, take the two runs to different weights.
    keys = image_recipe | {"model": seeing_folder(kind, torch.bfloat16), "train_vision": True, "lr": 1e-5}
    exact, found = (anytune.train(**keys | {"precision": x, "out": tmp_path / x}).history for x in ("fp32", precision))
    for name, share in (("loss", 0.01), ("grad_norm", 0.1)):
        assert [x[name] for x in found] == pytest.approx([x[name] for x in exact], rel=share)


def answer_logprob(model, processor, folder, prompt, ids):
    inputs = seeing.inputs_of(processor, prompt, folder, as_prompt=True)
    inputs = {
        "pixel_values": inputs["pixel_values"],
        "input_ids": torch.cat([inputs["input_ids"], torch.tensor([ids])], 1),
    }
    return -F.cross_entropy(model(**inputs).logits[0, -len(ids) - 1 : -1], torch.tensor(ids), reduction="none")


PAIRS = [
    {"image": name, "prompt": "What is it?", "chosen": good, "rejected": bad}
    for name, good, bad in (("a.png", "a cat", "a dog"), ("c.png", "a dog", "a cat"), ("b.png", "an owl", "no"))
]


def test_dpo_judges_each_pair_by_its_own_image(image_recipe, tmp_path):
    data = seeing.write_rows(tmp_path / "data", PAIRS)
    run = anytune.train(
        **image_recipe | {"data": data, "batch_size": 3, "epochs": 3}, eval_data=data, train_vision=True
    )
    assert run.history[0]["loss"] == pytest.approx(0.693147, abs=1e-5)
    processor, base = seeing.processor_of(image_recipe["model"]), seeing.loaded(image_recipe["model"])
    policy, margins = seeing.adapted(image_recipe["model"], run.path), []
    for row in PAIRS:
        prompt, ratios = chat("", row["image"], row["prompt"])["messages"][:1], []
        for side in ("chosen", "rejected"):
            ids = processor.tokenizer.encode(row[side] + "<|end|>")
            new, old = (answer_logprob(x, processor, data.parent, prompt, ids).sum().item() for x in (policy, base))
            ratios.append(new - old)
        margins.append(0.1 * (ratios[0] - ratios[1]))
    assert run.history[-1]["eval_loss"] == pytest.approx(-F.logsigmoid(torch.tensor(margins)).mean().item(), abs=1e-4)


@pytest.mark.parametrize("objective", ["orpo", "kto"])
def test_objectives_that_make_rows_of_their_own_keep_the_images(image_recipe, tmp_path, objective, monkeypatch):
    from anytune.data import collating

    rows, collate = [], collating.MicroBatch.__init__
    monkeypatch.setattr(
        collating.MicroBatch, "__init__", lambda self, **x: (collate(self, **x), rows.append(self.rows))[0]
    )
    anytune.train(**image_recipe | {"data": seeing.write_rows(tmp_path / "data", PAIRS)}, objective=objective)
    assert any(rows)
    for row in (row for some in rows for row in some):
        (span,) = row.images
        assert set(row.labels[span.start : span.end]) == {-100}


def test_a_pair_that_diverges_in_the_tower_is_traced(image_recipe, tmp_path):
    weights = load_file(file := shutil.copytree(image_recipe["model"], tmp_path / "broken") / "model.safetensors")
    next(x for name, x in weights.items() if name.endswith("post_layernorm.bias")).fill_(torch.nan)
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(DivergedError, match="post_layernorm"):
        anytune.train(**image_recipe | {"model": file.parent, "data": seeing.write_rows(tmp_path / "data", PAIRS)})


def test_a_full_fine_tunes_processor_has_the_runs_settings(image_recipe):
    keys = {key: x for key, x in image_recipe.items() if key not in ("rank", "alpha")}
    run = anytune.train(**keys, method="full", processor_args="do_image_splitting=false")
    assert seeing.processor_of(image_recipe["model"]).image_processor.do_image_splitting
    assert not seeing.processor_of(run.path).image_processor.do_image_splitting


def test_dora_adapts_gemmas_tower(image_recipe, seeing_folder):
    run = anytune.train(**image_recipe | {"model": seeing_folder("gemma3")}, method="dora", train_vision=True)
    assert any("vision_tower" in x and "magnitude" in x for x in load_file(run.path / "adapter_model.safetensors"))


def widths(completions, images, **_):
    return [len(text) % 3 + own[0].width for text, own in zip(completions, images, strict=True)]


def test_grpo_samples_and_trains_with_each_prompts_image(image_recipe, tmp_path, tower_passes):
    rows = [{"image": row["image"], "prompt": row["prompt"]} for row in PAIRS]
    keys = image_recipe | {"data": seeing.write_rows(tmp_path / "data", rows), "reward": widths, "batch_size": 3}
    keys |= {
        "generations": 4,
        "max_new_tokens": 5,
        "iterations": 2,
        "epochs": 2,
        "lr": 1e-9,
        "shuffle": False,
        "beta": 0.1,
    }
    stop_after(1, **keys, save_rollouts=tmp_path / "rollouts.jsonl")
    run = anytune.train(**keys, save_rollouts=tmp_path / "rollouts.jsonl", resume=True)
    assert run.steps == 4 and tower_passes == {"a.png": 1, "b.png": 1, "c.png": 1}
    processor, base = seeing.processor_of(image_recipe["model"]), seeing.loaded(image_recipe["model"])
    lines = [x for x in tiny.read_jsonl(tmp_path / "rollouts.jsonl") if max(x["completion_ids"]) < 260]
    assert len(lines) > 5
    for line in lines:
        row = rows[int(line["origin"][-1]) - 1]
        prompt = chat("", row["image"], row["prompt"])["messages"][:1]
        expected = answer_logprob(base, processor, tmp_path / "data", prompt, line["completion_ids"])
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
        assert line["reward"] - seeing.SIZES[row["image"]][0] in (0, 1, 2)


def test_a_classifier_of_images_learns_and_predicts(image_recipe, tmp_path, command):
    colours = {"red": (220, 30, 30), "blue": (30, 30, 220)}
    for name, count in (("train", 24), ("new", 6)):
        for index in range(count):
            tint = Image.new("RGB", (16, 16), list(colours.values())[index % 2])
            Image.blend(seeing.picture(index + count, 16, 16), tint, 0.8).save(tmp_path / f"{name}{index}.png")
        lines = [f"{name}{index}.png" + f",{list(colours)[index % 2]}" * (name == "train") for index in range(count)]
        (tmp_path / f"{name}.csv").write_text(
            "\n".join(["file_name" + ",label" * (name == "train"), *lines]), encoding="utf-8"
        )
    keys = {"data": tmp_path / "train.csv", "epochs": 12, "batch_size": 8, "eval_split": 0.2, "lr": 1e-2}
    run = anytune.train(**image_recipe | keys, processor_args="do_image_splitting=false")
    assert run.history[-1]["eval_accuracy"] == 1
    rows = anytune.predict(run.path, data=tmp_path / "new.csv")
    assert [row["prediction"] for row in rows] == ["red", "blue"] * 3


def test_predict_drops_neither_an_image_nor_its_question(image_recipe, tmp_path):
    def answer(run, row, **keys):
        data = seeing.write_rows(tmp_path / "data", [row], "asked.jsonl")
        return anytune.predict(run, data=data, max_new_tokens=9, temperature=0, **keys)[0]["prediction"]

    base, question = image_recipe["model"], "How many cubes are there?"
    asked, unasked = answer(base, {"image": "a.png", "prompt": question}), answer(base, {"image": "a.png"})
    assert len({asked, unasked, answer(base, {"prompt": question})}) == 3
    for row, columns, expected in (
        ({"image": "a.png", "text": question}, "prompt=text", asked),
        ({"image": "a.png", "text": question}, "response=text", unasked),
        ({"image": "a.png", "question_text": question, "answer": "3"}, "prompt=question_text", asked),
        ({"scan": "a.png", "prompt": question}, "image=scan", asked),
    ):
        with pytest.raises(InputError, match=f'line 1: .*--columns "{columns}"'):
            answer(base, row)
        assert answer(base, row, columns=columns) == expected
    assert answer(base, {"image": "a.png", "prompt": question}, columns="image=scan") == asked
    # A run knows that this column held its answers.
    captions = seeing.write_rows(tmp_path / "data", [row := {"image": "a.png", "text": question}], "captions.jsonl")
    run = anytune.train(**image_recipe | {"data": captions}).path
    assert answer(run, row) == answer(run, {"image": "a.png"})


def test_predict_and_eval_generate_transformers_answers(image_recipe, tmp_path):
    run = anytune.train(**image_recipe | {"epochs": 4})
    theirs, processor = seeing.adapted(image_recipe["model"], run.path), seeing.processor_of(image_recipe["model"])
    expected = []
    for row in ROWS:
        inputs = seeing.inputs_of(processor, row["messages"][:1], tmp_path / "data", as_prompt=True)
        ids = theirs.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(processor.decode(ids).removesuffix("<|end|>").strip())
    rows = anytune.predict(run.path, data=image_recipe["data"], max_new_tokens=5, temperature=0, precision="fp32")
    assert [row["prediction"] for row in rows] == expected
    answered = [
        {"messages": [row["messages"][0], {"role": "assistant", "content": x}]}
        for row, x in zip(ROWS, expected, strict=True)
    ]
    data = seeing.write_rows(tmp_path / "data", answered, "answered.jsonl")
    assert anytune.evaluate(run.path, data=data, generate=True, max_new_tokens=5, precision="fp32")["exact_match"] == 1


@pytest.mark.parametrize("columns", ["image=scan", "ignore=scan"])
def test_a_run_goes_on_with_rows_that_lack_the_first_runs_column(image_recipe, tmp_path, columns):
    scans = seeing.write_rows(tmp_path / "data", [{"scan": "a.png", "prompt": "What?", "completion": "x"}], "s.jsonl")
    first = anytune.train(**image_recipe | {"data": scans}, columns=columns)
    second = anytune.train(**image_recipe | {"out": tmp_path / "second"}, init_adapter=first.path)
    assert record_of(second.path)["data"]["images"]["rows"] == 4


def test_a_run_that_goes_on_keeps_the_towers_adapter_and_the_processors_settings(image_recipe, tmp_path):
    first = anytune.train(**image_recipe, train_vision=True, processor_args="do_image_splitting=false")
    keys = {key: image_recipe[key] for key in ("data", "device", "precision", "samples")}
    second = anytune.train(**keys, init_adapter=first.path, out=tmp_path / "second")
    assert record_of(second.path)["data"]["images"]["tokens"] == [7, 7]
    before, after = (load_file(x.path / "adapter_model.safetensors") for x in (first, second))
    assert before.keys() == after.keys() and not any(torch.equal(before[x], after[x]) for x in before if "vision" in x)
    text = anytune.train(**keys | {"data": tiny.chats(2)}, init_adapter=first.path, out=tmp_path / "text")
    assert load_file(text.path / "adapter_model.safetensors").keys() == before.keys()


def test_what_images_rule_out_is_refused_before_training(image_recipe, model_folder):
    for change, cause in (
        ({"train_vision": True, "data": tiny.chats(2)}, "no training row has an image"),
        ({"train_vision": True, "model": model_folder()}, "reads text alone"),
        ({"teacher": image_recipe["model"]}, "A teacher cannot be shown images"),
    ):
        with pytest.raises(InputError, match=cause):
            anytune.train(**image_recipe | change)


def test_the_plan_counts_the_tower(image_recipe):
    def plan(**change):
        return Steps(image_recipe | change).job.planner

    text, small, large = plan(data=tiny.chats(5)), plan(processor_args="do_image_splitting=false"), plan()
    tower = sum(
        x.nbytes
        for name, x in seeing.loaded(image_recipe["model"]).named_parameters()
        if "text_model" not in name and "head" not in name
    )
    assert small.footprint.resident.weight_bytes - text.footprint.resident.weight_bytes == tower
    assert (
        text.tower is None
        and 0 < small.tower.pass_bytes < large.tower.pass_bytes < plan(train_vision=True).tower.pass_bytes
    )


def test_gemma_takes_its_own_layers_if_its_masks_are_not_as_described(image_recipe, seeing_folder, monkeypatch):
    keys = image_recipe | {"model": seeing_folder("gemma3"), "batch_size": 5}
    monkeypatch.setattr("anytune.models.families.Family.both_ways", lambda *_: "")
    run = anytune.train(**keys)
    assert "off for images" in record_of(run.path)["plan"]["layers"]["reason"]
    assert run.history[0]["loss"] == pytest.approx(their_eval_loss(seeing.loaded(keys["model"]), keys), abs=1e-4)


@grid(kind=["qwen2_5_vl", "qwen3_vl", "gemma3"], quick=[1], rest="slow")
def test_speed_up_leaves_a_users_own_images_right(seeing_folder, kind, tmp_path):
    seeing.write_rows(tmp_path)
    inputs = seeing.inputs_of(seeing.processor_of(seeing_folder(kind)), ROWS[2]["messages"], tmp_path)
    plain, fast = seeing.loaded(seeing_folder(kind)), seeing.loaded(seeing_folder(kind))
    anytune.speed_up(fast)
    losses = [x.train()(**inputs, labels=inputs["input_ids"]).loss.item() for x in (plain, fast)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
