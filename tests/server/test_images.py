"""Images in chat completions, through OpenAI's own client, against transformers + PEFT."""

import io
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import openai
import pytest
import safetensors.torch
import torch
from PIL import Image, ImageFile

import anytune
from anytune.errors import InputError
from anytune.images import cache, processor
from anytune.images.files import data_url
from anytune.models.vision import Vision
from anytune.server import app, images, requests
from anytune.server.models import load_all, with_bases
from tests import seeing
from tests.server.test_api import wait_until

CPU = {"device": "cpu", "precision": "fp32"}
GREEDY = {"temperature": 0, "max_tokens": 4}
HELLO = [{"role": "user", "content": "Hello"}]


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def asking(*images, **more):
    urls = (x if isinstance(x, str) else data_url(x, "image/png") for x in images)
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


SMALL = file_of(seeing.picture(0))


@pytest.fixture
def client(serving, seeing_models):
    with serving(models=seeing_models) as server:
        yield server.client


def refusal_of(client, messages, model="tower"):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=model, messages=messages, **GREEDY)
    assert (refusal.value.param, refusal.value.type) == ("messages", "invalid_request_error")
    return refusal.value.body["message"]


def assert_as_transformers(client, name, model, base, folder, row):
    """Asks a row of `seeing.ROWS`, and returns the answer's log-probabilities."""

    def sent(part):
        url = part["type"] == "image" and data_url((folder / part["image"]).read_bytes(), "image/png")
        return {"type": "image_url", "image_url": {"url": url}} if url else part

    (question, _), theirs = row["messages"], seeing.processor_of(base)
    messages = [{"role": "user", "content": list(map(sent, question["content"]))}]
    reply = client.chat.completions.create(model=name, messages=messages, logprobs=True, **GREEDY)
    inputs = seeing.inputs_of(theirs, [question], folder, as_prompt=True)
    with torch.no_grad():
        made = model.generate(
            **inputs, do_sample=False, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
    length, (choice,) = inputs["input_ids"].shape[1], reply.choices
    assert reply.usage.prompt_tokens == length
    assert (
        choice.message.content == theirs.tokenizer.decode(made.sequences[0, length:], skip_special_tokens=True).strip()
    )
    found = tuple(x.logprob for x in choice.logprobs.content)
    assert found == pytest.approx([x.log_softmax(-1).max().item() for x in made.logits], abs=1e-4)
    return found


@pytest.mark.parametrize(
    "kind", ["idefics3", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma3", "qwen3_vl"))]
)
def test_models_on_one_base_answer_at_once_as_transformers_does_alone(kind, serving, seeing_folder, tmp_path):
    base, folder = seeing_folder(kind), seeing.write_rows(tmp_path / "data").parent
    adapters = [seeing.save_adapter(base, tmp_path / name, name == "tower") for name in ("tower", "decoder")]
    models = load_all(with_bases(list(map(str, adapters)), CPU))
    oracles = [seeing.loaded(base), *(seeing.adapted(base, x) for x in adapters)]
    with serving(models=models) as server, ThreadPoolExecutor(3) as threads:
        assert [x.takes_images for x in server.client.models.list().data] == [True] * 3

        def answers(served, model):
            return [assert_as_transformers(server.client, served.name, model, base, folder, x) for x in seeing.ROWS]

        found = list(threads.map(answers, models, oracles))
    # The first and the last row differ only in their image.
    assert len({x[index] for x in found for index in (0, 4)}) == 6
    pointers = [{x.data_ptr() for x in served.trained.network().model.parameters()} for served in models]
    assert pointers[0] <= pointers[2] and len(pointers[0] - pointers[1]) <= 1
    assert not any(cache.cache_folder().iterdir())


def test_many_choices_share_one_pass_of_the_tower(client, monkeypatch):
    passes, run = [], Vision._run_tower
    monkeypatch.setattr(Vision, "_run_tower", lambda *args: passes.append(1) or run(*args))
    messages = asking(file_of(seeing.picture(77), "JPEG"), detail="auto")
    *chunks, last = client.chat.completions.create(
        model="tower", messages=messages, n=16, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    texts = ["".join(x.choices[0].delta.content for x in chunks if x.choices[0].index == i) for i in range(16)]
    whole = client.chat.completions.create(model="tower", messages=messages, **GREEDY)
    assert set(texts) == {whole.choices[0].message.content} and len(passes) == 1
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens


def test_a_request_reads_no_file_and_fetches_no_address(client, tmp_path):
    (file := tmp_path / "a.png").write_bytes(SMALL)
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        for name in (str(file), file.as_uri(), f"http://127.0.0.1:{web.server_port}/a.png"):
            assert "is no data URL" in refusal_of(client, asking(name))
            assert "is no data URL" in refusal_of(client, [HELLO[0] | {"images": [name]}])
        web.shutdown()
    assert not fetched


def test_bad_images_are_refused(client):
    frames = file_of(seeing.picture(0), "GIF", save_all=True, append_images=[seeing.picture(1)])
    for messages, cause in (
        (asking(SMALL, b"no image"), "image 2 is damaged"),
        (asking(SMALL[: len(SMALL) // 2]), "is damaged"),
        (asking(file_of(seeing.picture(0), "TIFF")), "none of PNG"),
        (asking(frames), "several frames"),
        (asking("data:image/png;base64,A"), "not valid base64"),
        (asking(""), "is no data URL"),
        (asking(SMALL, detail="low"), "'detail'"),
        (asking(*[file_of(seeing.picture(0, 32, 32))] * images.MOST_IMAGES), "fill the model's context"),
        ([asking(SMALL)[0] | {"role": "system"}, *HELLO], "only a user's turn"),
    ):
        assert cause in refusal_of(client, messages)
    assert client.chat.completions.create(model="tower", messages=asking(SMALL), **GREEDY).choices


def test_outsized_images_are_refused_before_any_is_decoded(client, monkeypatch):
    large, huge, thin = (
        file_of(Image.new("1", x)) for x in ((4000, 4000), (14000, 14000), (images.LONGEST_SIDE + 1, 1))
    )
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    for files, cause in (
        ([SMALL, large, large], "pixels in all"),
        ([huge], "image 1 has more than 25,000,000 pixels"),
        ([thin], "a side of more than"),
        ([SMALL] * (images.MOST_IMAGES + 1), "33 images"),
    ):
        assert cause in refusal_of(client, asking(*files))
    assert not decoded


def test_an_image_that_the_tower_has_no_memory_for_is_refused(serving, seeing_models):
    with serving(models=[replace(seeing_models[1], spare_bytes=1000)]) as server:
        assert "40 x 24 pixels needs more memory" in refusal_of(server.client, asking(SMALL))


def test_only_images_may_make_a_body_large(client):
    padded = data_url(SMALL + bytes(requests.MOST_TEXT_BYTES), "image/png")
    for messages, status in (
        (asking(padded), 200),
        ([{"role": "user", "content": padded}], 413),
        (asking(padded + "A" * app.MOST_BODY_BYTES), 413),
    ):
        body = json.dumps({"model": "tower", "messages": messages, **GREEDY})
        assert httpx.post(f"{client.base_url}chat/completions", content=body, timeout=60).status_code == status


def test_a_slow_image_holds_up_no_text_and_waiting_bodies_are_bounded(client, monkeypatch):
    begun, may_go_on, decode = threading.Event(), threading.Event(), processor.decode
    monkeypatch.setattr(processor, "decode", lambda *args: (begun.set(), may_go_on.wait(60), decode(*args))[-1])
    monkeypatch.setattr(app, "MOST_HELD_BYTES", 20_000)
    keys = {"model": "tower", "messages": asking(SMALL + bytes(10_000)), **GREEDY}
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(client.chat.completions.create, **keys)
        try:
            wait_until(begun.is_set)
            assert client.chat.completions.create(model="tower", messages=HELLO, **GREEDY).choices and not slow.done()
            with pytest.raises(openai.RateLimitError):
                client.chat.completions.create(**keys)
        finally:
            may_go_on.set()
    assert slow.result().choices and client.chat.completions.create(**keys).choices


def _without_processor(folder):
    (folder / "preprocessor_config.json").write_text("{", encoding="utf-8")


def _without_tower(folder, lists_shard=False):
    tensors = safetensors.torch.load_file(file := folder / "model.safetensors")
    shards = {key: "tower.safetensors" if "vision_model" in key else "text.safetensors" for key in tensors}
    text = {key: x.clone() for key, x in tensors.items() if shards[key] == "text.safetensors"}
    del tensors
    file.unlink()
    safetensors.torch.save_file(text, folder / "text.safetensors" if lists_shard else file)
    if lists_shard:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}), encoding="utf-8")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_without_processor, "processor"),
        (_without_tower, "missing"),
        (lambda folder: _without_tower(folder, lists_shard=True), "lacks its shard"),
    ],
)
def test_a_model_that_cannot_see_serves_text_and_says_why(damage, cause, serving, seeing_folder, tmp_path, capsys):
    base = shutil.copytree(seeing_folder(), tmp_path / "base")
    adapters = [str(seeing.save_adapter(base, tmp_path / name, name == "tower")) for name in ("tower", "decoder")]
    whole, folder = seeing.adapted(seeing_folder(), adapters[1]), seeing.write_rows(tmp_path / "data").parent
    damage(base)
    with serving(models=load_all(with_bases(adapters[1:], CPU))) as server:
        assert "'decoder' is served for text alone" in capsys.readouterr().err
        assert [x.takes_images for x in server.client.models.list().data] == [False] * 2
        assert cause in refusal_of(server.client, asking(SMALL), "decoder")
        assert_as_transformers(server.client, "decoder", whole, seeing_folder(), folder, seeing.ROWS[1])
    with pytest.raises(InputError, match=cause):
        load_all(with_bases(adapters, CPU))


def test_a_text_model_refuses_images(serving, model_folder, capsys):
    (served,) = models = load_all(with_bases([str(model_folder())], CPU))
    with serving(models=models) as server:
        assert (
            not server.client.models.retrieve(served.name).takes_images and "text alone" not in capsys.readouterr().err
        )
        assert "reads text alone" in refusal_of(server.client, asking(SMALL), served.name)


@pytest.mark.slow
def test_a_base_sizes_images_as_its_run_does_and_shares_its_weights(serving, image_recipe):
    run = anytune.train(**image_recipe, processor_args={"do_image_splitting": False}, train_vision=True)
    models = load_all(with_bases([str(run.path)], CPU))
    assert len({x.trained.network().model.get_input_embeddings().weight.data_ptr() for x in models}) == 1
    with serving(models=models) as server:
        replies = [
            server.client.chat.completions.create(model=x.name, messages=asking(SMALL), **GREEDY) for x in models
        ]
    unsplit = seeing.processor_of(image_recipe["model"], do_image_splitting=False)
    inputs = seeing.inputs_of(unsplit, seeing.ROWS[0]["messages"][:1], image_recipe["data"].parent, as_prompt=True)
    assert [x.usage.prompt_tokens for x in replies] == [inputs["input_ids"].shape[1]] * 2
