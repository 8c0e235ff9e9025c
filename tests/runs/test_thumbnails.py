"""Images in the report: beside samples, mistakes and rollouts, and in the data section."""

import base64
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import anytune
from anytune.images.files import EncodedImage
from anytune.images.spans import ImageSpan
from anytune.inference import samples
from anytune.inference.engine.scheduler import Engine
from anytune.runs.report.thumbnails import thumbnails_of
from tests import seeing, tiny
from tests.resuming import record_of
from tests.runs.reports import HOSTILE, SHOWN, Page, save_run
from tests.tiers import slow


def opened(thumbnail):
    return Image.open(io.BytesIO(base64.b64decode(thumbnail)))


def span_of(image):
    return ImageSpan(image, 1, 1, 0, 1, (), (), 1)


def shown_in(run):
    sources = [x["src"] for x in Page(run / "report.html").elements if x["tag"] == "img"]
    assert all(x.startswith("data:image/jpeg;base64,") for x in sources)
    return [x.partition(",")[2] for x in sources]


def assert_shows_its_row(entry, rows, folder):
    parts = rows[int(entry["origin"].split()[-1]) - 1]["messages"][0]["content"]
    files = [folder / part["image"] for part in parts if part["type"] == "image"]
    assert entry["prompt"].split() == "".join(part.get("text", "") for part in parts).split()
    for thumbnail, file in zip(entry.get("thumbnails", []), files, strict=True):
        assert np.abs(np.asarray(opened(thumbnail), float) - np.asarray(Image.open(file))).mean() < 12


def test_a_thumbnail_is_small_and_upright_and_has_no_metadata(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010E: "secret"})
    seeing.picture(0, 2000, 1000).save(file := io.BytesIO(), "JPEG", exif=exif, comment="secret", xmp=b"secret")
    photo, gone = span_of(EncodedImage.of(file.getvalue())), span_of(EncodedImage.at(str(tmp_path / "gone.png"), "0"))
    fields = thumbnails_of((gone, *[photo] * 5))
    first = fields["thumbnails"][0]
    assert fields == {"images": 6, "thumbnails": [first] * 3} and thumbnails_of(()) == {}
    assert opened(first).size == (96, 192) and not opened(first).getexif()
    assert len(first) < 8000 and b"secret" not in base64.b64decode(first)


@pytest.mark.parametrize(
    "thumbnail", [HOSTILE, "http://127.0.0.1/a.jpg", '/9j/A" onerror="', "/9j/A\n", "/9j/" * 40_000], ids=range(5)
)
def test_a_doctored_thumbnail_is_refused(command, tmp_path, thumbnail):
    outcome = command("report", save_run(tmp_path / "run", samples=[{"images": 1, "thumbnails": [thumbnail]}]))
    assert outcome.code == 2 and "damaged at samples.0.thumbnails.0" in outcome.err
    assert not (tmp_path / "run" / "report.html").exists()


def test_images_are_counted_and_their_texts_stay_text(command, tmp_path):
    data = {"rows": 9, "images": {"count": 1200, "rows": 8, "tokens": [64, 1088], "largest": HOSTILE}}
    command("report", run := save_run(tmp_path / "run", data=data, samples=[{"images": 3, "thumbnails": ["/9j/AA=="]}]))
    text = Page(run / "report.html").text
    assert f"1,200 images in 8 rows, of 64 to 1,088 tokens. The largest is {SHOWN}." in text
    assert "2 images not shown" in text and shown_in(run) == ["/9j/AA=="]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("idefics3", {"train_vision": True}),
        slow("idefics3", {}),
        slow("idefics3", {"train_vision": True, "method": "full", "rank": None}),
        slow("gemma3", {"train_vision": True}),
        slow("qwen3_vl", {"train_vision": True}),
    ],
)
def test_samples_show_their_images_and_before_is_the_base(
    kind, keys, seeing_folder, image_recipe, command, monkeypatch
):
    rounds, complete = [], Engine.completions

    def completions(*args):
        rounds.append(dict(complete(*args)))
        return iter(rounds[-1].items())

    monkeypatch.setattr(Engine, "completions", completions)
    # The shortest run still gets samples.
    monkeypatch.setattr(samples, "seconds_allowed", lambda _: 0.0)
    keys = image_recipe | {"model": (base := seeing_folder(kind)), "samples": 5} | keys
    run, folder = anytune.train(**{k: x for k, x in keys.items() if x is not None}).path, keys["data"].parent
    found, processor, model = record_of(run)["samples"], seeing.processor_of(base), seeing.loaded(base)
    assert sum(x.get("images", 0) for x in found) == 5
    for index, sample in enumerate(found):
        assert_shows_its_row(sample, seeing.ROWS, folder)
        question = seeing.ROWS[int(sample["origin"].split()[-1]) - 1]["messages"][:1]
        with torch.no_grad():
            logits = model(**seeing.inputs_of(processor, question, folder, as_prompt=True)).logits[0, -1]
        after, before = (x[index].logprobs[0] for x in rounds)
        assert before == pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-4) != after
    thumbnails = [x for sample in found for x in sample.get("thumbnails", ())]
    holders = {x.name for x in run.rglob("*") if x.is_file() and thumbnails[0].encode() in x.read_bytes()}
    assert holders == {"run.json", "report.html"}
    shutil.rmtree(folder)
    (run / "report.html").unlink()
    assert command("report", run).code == 0 and shown_in(run) == thumbnails
    assert "3 images in 4 rows" in Page(run / "report.html").text


@pytest.mark.slow
def test_a_classifiers_mistakes_show_their_images(image_recipe):
    # Each image has both labels, so half of the answers are wrong.
    rows = [seeing.chat(label, image, "What is it?") for image in seeing.SIZES for label in ("cat", "dog")]
    folder = image_recipe["data"].parent
    keys = {"data": seeing.write_rows(folder, rows), "eval_data": tiny.write_jsonl(folder / "held_out.jsonl", rows)}
    run = anytune.train(**image_recipe | keys, classify=True).path
    mistakes = record_of(run)["classifier"]["mistakes"]
    for mistake in mistakes:
        assert_shows_its_row(mistake, rows, folder)
    assert len(mistakes) == 3 and shown_in(run) == [x["thumbnails"][0] for x in mistakes]


@pytest.mark.slow
def test_rollouts_show_their_images(image_recipe):
    def first_token(completion_ids, **_):
        return [ids[0] for ids in completion_ids]

    run = anytune.train(**image_recipe, reward=[first_token], generations=4, max_new_tokens=4).path
    shown = record_of(run)["rollouts"]["shown"]
    for entry in shown:
        assert_shows_its_row(entry, seeing.ROWS, image_recipe["data"].parent)
    assert shown_in(run) == [x for entry in shown for x in entry.get("thumbnails", ())] != []
