"""`chat --image`, against transformers + PEFT."""

import io

import pytest
import torch

from anytune.inference.engine.scheduler import Engine
from anytune.notices import printable
from tests import seeing

KEYS = {"max_new_tokens": 4, "precision": "fp32", "device": "cpu"}


@pytest.fixture
def folder(tmp_path):
    return seeing.write_rows(tmp_path / "data").parent


@pytest.mark.parametrize("with_tower", [False, True], ids=["frozen", "train_vision"])
def test_the_answer_about_two_images_is_that_of_transformers(command, seeing_folder, folder, monkeypatch, with_tower):
    adapter = seeing.save_adapter(base := seeing_folder(), folder.parent / "adapter", with_tower)
    rows, add, processor = [], Engine.add, seeing.processor_of(base)
    monkeypatch.setattr(Engine, "add", lambda *args: rows.append(add(*args)) or rows[-1])
    outcome = command("chat", adapter, "--image", folder / "c.png", image=folder / "a.png", prompt="Which?", **KEYS)
    question = seeing.chat("", "c.png", "a.png", "Which?")["messages"][:1]
    inputs = seeing.inputs_of(processor, question, folder, as_prompt=True)
    with torch.no_grad():
        options = {"do_sample": False, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        made = seeing.adapted(base, adapter).generate(**inputs, **options)
    text = processor.tokenizer.decode(made.sequences[0, -4:], skip_special_tokens=True)
    assert outcome.out == printable(text) + "\n" and rows[0].tokens == made.sequences[0].tolist()
    # A random model writes much the same of any image, but not with the same probabilities.
    assert rows[0].logprobs == pytest.approx([x.log_softmax(-1).max().item() for x in made.logits], abs=1e-4)


def test_an_image_goes_with_the_first_question_and_outlives_its_file(command, seeing_folder, folder, monkeypatch):
    asked, add, content = [], Engine.add, (folder / "a.png").read_bytes()

    def add_and_remove_file(engine, request):
        asked.append(request)
        (folder / "a.png").unlink(missing_ok=True)
        return add(engine, request)

    monkeypatch.setattr(Engine, "add", add_and_remove_file)
    monkeypatch.setattr("sys.stdin", io.StringIO("What is it?\nAre you sure?\n"))
    assert command("chat", seeing_folder(), image=folder / "a.png", **KEYS).code == 0
    first, second = asked
    assert [x.image.read() for x in first.images] == [content] and second.images == first.images
    assert second.prompt[: len(first.prompt)] == first.prompt


def test_what_cannot_be_shown_is_refused_before_weights_load(command, seeing_folder, model_folder, folder, monkeypatch):
    monkeypatch.setattr("anytune.inference.trained_model.load_model", None)
    (folder / "half.png").write_bytes((folder / "a.png").read_bytes()[:200])
    for model, image, keys, cause in (
        (seeing_folder(), "absent.png", {}, "absent.png' was not found"),
        (seeing_folder(), "half.png", {}, "half.png' is damaged"),
        (seeing_folder(), "rows.jsonl", {"prompt": "What is it?"}, "is none of JPEG"),
        (seeing_folder(), "a.png", {"chat_template": "chatml"}, "has no place for an image"),
        (model_folder(), "a.png", {}, "reads text alone"),
    ):
        outcome = command("chat", model, image=folder / image, **keys, **KEYS)
        assert outcome.code == 2 and cause in outcome.err
