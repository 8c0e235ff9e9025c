"""Rows with images, in the shapes that people have them, give the tokens and the pixels of the plainest shape."""

import base64
import csv
import io
import itertools
import json
import shutil
import sys
import threading
import time
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer

import datasets
import pandas
import pytest
from PIL import Image

from anytune import InputError
from anytune.data.readers.images import ImageFinder
from anytune.data.splits import encoder_for, read_splits
from anytune.recipe.files import make_recipe
from anytune.training.start import find_start
from tests import seeing, tiny
from tests.data.readers.stand_in_hub import hub as hub
from tests.loopback import Responder
from tests.seeing import chat


@pytest.fixture
def folder(tmp_path):
    return seeing.write_rows(tmp_path / "data").parent


@pytest.fixture
def read(seeing_folder, folder):
    """The splits and the audit of some data. A list of rows is first written to a file beside the images."""

    def run(data, model=None, as_file=True, **keys):
        data = tiny.write_jsonl(folder / "own.jsonl", data) if as_file and isinstance(data, list) else data
        start = find_start(make_recipe(None, {"model": model or seeing_folder(), "data": data, **keys}))
        return read_splits(start.recipe, start.source, encoder_for(start.recipe, start.tokenizer(), model=start.source))

    return run


def content_of(splits):
    return [
        (x.input_ids, x.labels, [(span.start, span.image.pixels().tobytes()) for span in x.images])
        for x in splits[0].training
    ]


def encoded(folder, name="a.png"):
    return base64.b64encode((folder / name).read_bytes()).decode()


def asking(*parts, **beside):
    return {"messages": [{"role": "user", "content": list(parts), **beside}, {"role": "assistant", "content": "a cat"}]}


def sharegpt(question):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "a cat"}]}


def test_each_shape_of_one_image_reads_the_same(read, folder):
    data, text, pair = encoded(folder), {"type": "text", "text": "What?"}, {"question": "What?", "answer": "a cat"}
    url = f"data:image/png;base64,{data}"
    rows = [
        *(asking({"type": "image", key: "a.png"}, text) for key in ("image", "path", "url")),
        asking({"type": "image_url", "image_url": {"url": url, "detail": "high"}}, text),
        asking({"type": "image_url", "image_url": (folder / "a.png").as_uri()}, text),
        asking({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}),
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, text),
        asking({"image": {"format": "png", "source": {"bytes": data}}}, {"text": "What?"}),
        asking({"inlineData": {"mimeType": "image/png", "data": data}}, {"text": "What?"}),
        asking({"image": "a.png"}, {"text": "What?"}),
        asking(text, images=[data]),
        asking({"type": "image", "text": None, "index": 0}, text) | {"images": ["a.png"]},
        asking({"type": "image", "image": "a.png"}, text) | {"image": "a.png"},
        *(sharegpt(x) | {"image": "a.png"} for x in ("<image>\nWhat?", "<image>What?", "<image>\r\nWhat?", "What?")),
        *(pair | {name: "a.png"} for name in ("image", "Image Path", "img", "file_name", "filename")),
        *(
            pair | {"images": x}
            for x in (["a.png"], "['a.png']", [{"bytes": None, "path": "./a.png"}], " ..\\data\\a.png ")
        ),
        pair | {"image": str(folder / "a.png"), "image_name": "a.png", "image_url": "http://127.0.0.1:1/a.png"},
        pair | {"image": "elsewhere/a.png", "decoded_image": url},
        pair | {"page": url},
        {"instruction": "<image>What?", "output": "a cat", "images": ["a.png"]},
        asking({"type": "image", "image": "a.png"}, {"type": "text", "text": "<image>\nWhat?"}),
        {"images": ["a.png"], "texts": [{"user": "What?", "assistant": "a cat"}]},
    ]
    (expected,) = content_of(read([chat("a cat", "a.png", "What?")]))
    for row in rows:
        assert content_of(read([row])) == [expected], row


def test_images_keep_their_places_and_their_order(read):
    expected = content_of(read([chat("a cat", "Is ", "b.png", " or ", "a.png", "?")]))
    slots = [{"type": "image"} if x is None else {"type": "text", "text": x} for x in ("Is ", None, " or ", None, "?")]
    for row in (
        sharegpt("Is <image> or <image>?") | {"images": ["b.png", "a.png"]},
        sharegpt("Is <image> or <image>?") | {"image_1": "b.png", "image_2": "a.png", "image_3": None},
        sharegpt("Is <image> or <image>?") | {"image_10": "a.png", "image_9": "b.png"},
        asking(*slots) | {"images": ["b.png", "a.png"]},
        asking({"type": "text", "text": "Is <image> or <image>?"}, images=["b.png", "a.png"]),
    ):
        assert content_of(read([row])) == expected
    named = {"left": "b.png", "right": "a.png", "reply": "a cat"}
    for order in ("left,right", "right,left"):
        columns = {"image": order, "prompt": "Is {left} or {right}?", "response": "reply"}
        assert content_of(read([named], columns=columns)) == expected
    assert content_of(read([sharegpt("What?\n<image>") | {"image": "a.png"}])) == content_of(
        read([chat("a cat", "What?", "a.png")])
    )


def test_embedded_images_read_as_their_files_do(read, folder, hub, monkeypatch):
    rows = [{"image": name, "question": "What?", "answer": str(name)} for name in ("a.png", None, "b.png", "a.png")]
    expected = content_of(read(rows))
    assert [len(images) for *_, images in expected] == [1, 0, 1, 1]
    opened = [row | {"image": row["image"] and Image.open(folder / row["image"])} for row in rows]
    table = datasets.Dataset.from_list(
        [row | {"image": row["image"] and (folder / row["image"]).read_bytes()} for row in rows]
    )
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(folder / "train.parquet")
    hub.publish({"data/train.parquet": (folder / "train.parquet").read_bytes()})
    for data in (
        opened,
        pandas.DataFrame(opened),
        table,
        table.to_iterable_dataset(),
        folder / "train.parquet",
        "owner/chats",
    ):
        assert content_of(read(data, as_file=False)) == expected, data
    monkeypatch.chdir(folder)
    assert content_of(read(rows, as_file=False)) == expected


def write_csv(path, *lines):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(lines)
    return path


def test_an_image_may_be_all_of_a_prompt(read, folder, hub, tmp_path):
    expected = content_of(read([chat("cat", "a.png"), chat("dog", "b.png")]))
    for header in (("file_name", "text"), ("filename", "label"), ("image", "caption"), ("path", "answer")):
        table = write_csv(
            folder / "rows.csv", ("id", *header), (1, "a.png", "cat"), (2, "b.png", "dog"), (3, "", "owl")
        )
        splits, audit = read(table)
        assert content_of((splits, audit)) == expected, header
        assert "its prompt is blank" in next(iter(audit.datasets[0].dropped))
    (images := tmp_path / "set" / "train").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        shutil.copy(folder / name, images)
    tiny.write_jsonl(
        images / "metadata.jsonl", [{"file_name": "a.png", "text": "cat"}, {"file_name": "b.png", "text": "dog"}]
    )
    hub.publish({f"train/{file.name}": file.read_bytes() for file in images.iterdir()})
    for data in (images, images.parent, "owner/chats"):
        assert content_of(read(data)) == expected


@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_file_is_found_under_either_spelling_of_an_accent(read, folder, forms):
    saved, named = (unicodedata.normalize(form, "café.png") for form in forms)
    shutil.copy(folder / "a.png", folder / saved)
    assert content_of(read([chat("a cat", named)])) == content_of(read([chat("a cat", "a.png")]))


def test_a_hub_data_set_names_only_its_own_files(read, folder, hub):
    for name, cause in ((str(folder / "a.png"), "outside"), ("../../a.png", "outside"), ("gone.png", "was not found")):
        hub.publish({"rows.jsonl": json.dumps({"image": name, "text": "cat"}).encode()})
        with pytest.raises(InputError, match=f"rows.jsonl, line 1: .*{cause}"):
            read("owner/chats")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("x", "gone.png", "What?"), "gone.png' was not found"),
        (chat("x", "cut.png", "What?"), "image 'cut.png' is damaged"),
        (sharegpt("What?") | {"image": "data:image/png;base64,AAAA"}, "an embedded image is damaged"),
        (sharegpt("What?") | {"image": "."}, "was not found"),
        (sharegpt("What?") | {"image": 7}, "'image' should name an image"),
        (sharegpt("<image><image>What?") | {"image": "a.png"}, "2 places for an image, and it has 1 image"),
        (sharegpt("<image>What?") | {"images": ["a.png", "b.png"]}, "1 place for an image, and it has 2 images"),
        (sharegpt("<image>\nWhat?"), "placeholder <image>, and the row has no image"),
        (sharegpt("Picture 1: <img>a.png</img>\nWhat?"), "<img>a.png</img>, and the row has no image"),
        (asking(*({"type": "image", "index": x} for x in (1, 0))) | {"images": ["a.png", "b.png"]}, "the indices"),
        (asking({"type": "text", "text": "<image><image>"}, images=["a.png"]), "2 places for an image, and 1 image"),
        ({"image": "a.png", "Image": "b.png", "caption": "x"}, "are one name"),
        ({"prompt": [{"image": "a.png"}, {"text": "Why?"}], "completion": "x"}, "'prompt' should be text"),
        ({"image": "a.png", "caption": ["x", "y"]}, "'caption' is a list"),
        (asking({"type": "image"}), "1 place for an image, and it has 0 images"),
        (chat("x", "a.png") | {"image": "b.png"}, "both in its messages and in a column"),
        (asking({"type": "image", "image": "a.png", "max_pixels": 64}), "max_pixels of its own"),
        (chat([{"type": "image", "image": "a.png"}], "Draw."), "only a user's turn can have"),
        (chat("x", "a.png", "\ufdd0"), "U\\+FDD0"),
        (chat("x", "a.png") | {"video": "a.mp4"}, "text and images alone"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "text and images alone"),
        ({"image": "a.png", "text": "Why?", "label": "meme"}, "not clear which of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_or_skipped(read, folder, row, cause):
    (folder / "cut.png").write_bytes((folder / "a.png").read_bytes()[:300])
    rows = [chat("a cat", "a.png", "What?"), row]
    with pytest.raises(InputError, match=f"own.jsonl, line 2: .*{cause}"):
        read(rows)
    assert len(read(rows, skip_bad_rows=True)[0].training) == 1


def test_a_web_address_is_fetched_only_on_request(read, folder, monkeypatch):
    asked = []

    class Handler(Responder):
        def response(self):
            asked.append(self.path)
            return (200, (folder / "a.png").read_bytes(), {}) if self.path == "/a%20cat.png" else (404, b"", {})

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        found, lost = ([chat("a cat", f"http://127.0.0.1:{server.server_port}/{x}.png")] for x in ("a cat", "gone"))
        with pytest.raises(InputError, match=r"line 1: .*only with --fetch-images"):
            read(found)
        assert not asked
        assert content_of(read(found, fetch_images=True)) == content_of(read([chat("a cat", "a.png")]))
        with pytest.raises(InputError, match=r"line 1: .*cannot be downloaded.*404"):
            read(lost, fetch_images=True)
        server.shutdown()


def test_threads_that_download_at_once_each_get_their_own_image(monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", lambda request, timeout: io.BytesIO(request.full_url.encode()))
    finder, addresses = ImageFinder(fetches=True), [f"http://127.0.0.1/{index}.png" for index in range(200)]
    pauses = itertools.cycle([0, 1e-4, 2e-3, 0, 0, 5e-4, 1e-3])

    def yield_to_others(frame, event, arg):
        # Threads take turns after each line of the finder, where they otherwise seldom would.
        time.sleep(next(pauses) * (event == "line"))
        return yield_to_others if frame.f_code is ImageFinder.__call__.__code__ else None

    with ThreadPoolExecutor(8, initializer=sys.settrace, initargs=[yield_to_others]) as threads:
        assert [image.read().decode() for image in threads.map(finder, addresses)] == addresses


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen2_vl"])
def test_no_image_token_is_a_label_and_no_cut_is_inside_an_image(read, seeing_folder, kind):
    turns = [*chat("No.", "Is it?")["messages"], *chat("Yes.", "And ", "a.png", "b.png", "?")["messages"]]
    (whole,) = read([{"messages": turns}], seeing_folder(kind), train_on="all")[0].training
    inside = {index for span in whole.images for index in range(span.start, span.end)}
    assert len(whole.images) == 2 and {i for i, label in enumerate(whole.labels) if label == -100} == inside
    for span in whole.images:
        for length, kept in ((span.start + 1, span.start), (span.end - 1, span.start), (span.end, span.end)):
            (cut,) = read([{"messages": turns}], seeing_folder(kind), max_length=length)[0].training
            assert cut.input_ids == whole.input_ids[:kept]
            assert cut.images == tuple(x for x in whole.images if x.end <= kept)


def test_the_image_token_stays_text_where_it_is_typed(read):
    splits, audit = read([chat("<image> is a tag.", "a.png", "Is <image></image> a tag?")])
    (row,), tokenizer = splits.training, audit.encoder.tokenizer
    assert tokenizer.convert_tokens_to_ids("<image>") not in row.text_ids()
    assert tokenizer.decode([x for x in row.labels if x != -100]) == "<image> is a tag.<|end|>"


def test_a_row_that_is_tokenised_in_pieces_has_the_same_spans(read, monkeypatch):
    rows = [chat("a cat", "so " * 99, "a.png", " and " * 50, "b.png")]
    expected = content_of(read(rows))
    monkeypatch.setattr("anytune.data.encoder.WINDOW", 10)
    assert content_of(read(rows, max_rows=1)) == expected


def test_cached_tokens_follow_the_images(read, folder, tmp_path, monkeypatch):
    def state(data=folder / "rows.jsonl", **keys):
        splits, audit = read(data, **keys)
        return splits.fingerprints["data"], audit.datasets[0].was_cached

    first, _ = state()
    assert state() == (first, True)
    assert state(processor_args="do_image_splitting=false")[0] != first
    shutil.copytree(folder, tmp_path / "moved")
    seeing.picture(9).save(folder / "c.png")
    changed, _ = state()
    assert changed != first
    # The same relative name then means another file's images.
    for place, expected in ((folder, changed), (tmp_path / "moved", first)):
        monkeypatch.chdir(place)
        assert state("rows.jsonl")[0] == expected
    (tmp_path / "moved" / "c.png").rename(tmp_path / "c.png")
    assert state("rows.jsonl", skip_bad_rows=True)[0] != first
    (tmp_path / "c.png").rename(tmp_path / "moved" / "c.png")
    assert state("rows.jsonl", skip_bad_rows=True)[0] == first


def test_rows_about_one_image_are_held_out_together(read, folder):
    for index in range(8):
        seeing.picture(index).save(folder / f"{index}.png")
    splits, audit = read([chat("x", f"{i}.png", f"Question {j}") for i in range(8) for j in range(3)], eval_split=0.25)
    trained, held = ({row.images[0].image for row in rows} for rows in (splits.training, splits.held_out))
    assert (len(trained), len(held), audit.datasets[0].duplicates()) == (6, 2, 0)
    assert len(read([chat("x", "a.png", f"Question {j}") for j in range(8)], eval_split=0.25)[0].held_out) == 2


@pytest.mark.parametrize("common", range(4))
def test_an_image_that_most_rows_have_does_not_change_the_held_out_share(read, folder, common):
    for index in range(12):
        seeing.picture(index).save(folder / f"{index}.png")
    rows = [chat("x", f"{index if index < 12 else common}.png", f"Question {index}") for index in range(100)]
    assert len(read(rows, eval_split=0.1)[0].held_out) == 10


def test_a_pair_is_held_out_whole_when_one_side_is_cut_before_an_image(read, folder):
    def pair(index):
        seeing.picture(index).save(folder / f"{index}.png")
        later = chat("So.", "b.png", "And this?")["messages"]
        chosen, rejected = ([*chat(x, f"{index}.png", "What?")["messages"], *later] for x in ("A cat.", "No. " * 40))
        return {"chosen": chosen, "rejected": rejected}

    rows = list(map(pair, range(12)))
    splits, _ = read(rows, eval_split=0.25, max_length=len(read(rows)[0].training[0]))
    for examples, pairs in ((splits.training, 9), (splits.held_out, 3)):
        assert [len(row.images) for row in examples] == [2, 1] * pairs
        assert [row.origin for row in examples][::2] == [row.origin for row in examples][1::2]


def test_anytune_data_shows_each_images_size_and_tokens(output_of, seeing_folder, folder):
    shown = output_of("data", folder / "rows.jsonl", "--model", seeing_folder("qwen2_vl"))
    assert "<image of 18 x 44 pixels, 12 tokens><|vision_end|> or <|vision_start|><image of 40 x 24 pixels, 15" in shown
    assert "3 images in 4 rows, of 12 to 15 tokens; the largest is 40 x 24 pixels" in shown
    first = json.loads(
        output_of("data", folder / "rows.jsonl", "--model", seeing_folder("qwen2_vl"), "--json").split("\n")[0]
    )
    assert first["images"] == [{"path": str(folder / "a.png"), "width": 40, "height": 24, "start": 7, "tokens": 15}]


def test_a_model_that_takes_no_images_is_named(read, model_folder, tmp_path):
    from benchmarks import tiny_models

    tiny_models.save_tiny("llama4", tmp_path / "llama4")
    for model, cause in (
        (model_folder(), "of type llama, reads text alone"),
        (tmp_path / "llama4", "of type llama4, only"),
    ):
        for row in (chat("x", "a.png"), sharegpt("What?") | {"image": "a.png"}, {"file_name": "a.png", "text": "cat"}):
            with pytest.raises(InputError, match=f"line 1: .*{cause}"):
                read([row], model)
    # Here the name only says where the text came from.
    assert len(read([{"file_name": "scan.png", "text": "cat"}], model_folder())[0].training) == 1


def test_named_columns_keep_the_images_unless_those_are_ignored(read):
    rows, columns = [{"image": "a.png", "q": "What?", "a": "a cat"}], "prompt=q,response=a"
    assert content_of(read(rows, columns=columns)) == content_of(read([chat("a cat", "a.png", "What?")]))
    assert content_of(read(rows, columns=f"{columns},ignore=image")) == content_of(read([chat("a cat", "What?")]))
    with pytest.raises(InputError, match="'imgae', which no row has"):
        read(rows, columns=f"{columns},image=imgae")


def test_a_column_of_file_names_is_text_to_a_part_that_is_named_for_it(read):
    rows = [{"file_name": "a.png", "text": "a cat"}]
    for columns, expected in (
        ("prompt=text,response=file_name", chat("a.png", "a cat")),
        ("prompt=File {file_name}?,response=text", {"prompt": "File a.png?", "completion": "a cat"}),
        ("text=text", {"text": "a cat"}),
        ("image=file_name,prompt={file_name}Describe this.,response=text", chat("a cat", "a.png", "Describe this.")),
        ("image=file_name,prompt=text,response=file_name", chat("a.png", "a.png", "a cat")),
    ):
        assert content_of(read(rows, columns=columns)) == content_of(read([expected])), columns


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ({"figure": "a.png"}, "image=figure"),
        ({"image": "a.png", "reference_image": ["b.png"]}, "image=image,reference_image"),
        ({"context": "a.png"}, "image=context"),
        ({"meta": {"page": 3, "scan": "a.png"}}, "image=meta.scan"),
        ({"media": [{"type": "image", "path": "a.png"}]}, "image=media"),
        ({"file_name": "gone.png"}, "was not found"),
        ({"image_url": "http://127.0.0.1:1/a.png"}, "--fetch-images"),
        ({"photos": 3}, "should name an image"),
    ],
)
def test_a_column_that_may_be_an_image_is_shown_or_ignored_by_name(read, more, advice):
    rows, column = [{"question": "What?", "answer": "a cat"} | more], list(more)[-1]
    with pytest.raises(InputError, match=f"line 1: .*{advice}.*--columns ignore={column}"):
        read(rows)
    assert len(read(rows, columns=f"ignore={column}")[0].training[0].images) == len(more) - 1


def test_no_image_that_is_at_hand_goes_unshown(read):
    expected, pair = content_of(read([chat("a cat", "a.png", "What?")])), {"question": "What?", "answer": "a cat"}
    nested, named = {"inputs": {"image": "a.png", "question": "What?"}, "answer": "a cat"}, "prompt=inputs.question"
    for rows, columns, advice in (
        ([nested], named, "image=inputs.image"),
        ([pair | {"media": [{"type": "image", "path": "a.png"}]}], "prompt=question", "image=media"),
        ([pair | {"scan": "gone.png"}, pair | {"scan": "a.png"}], "prompt=question", "image=scan"),
    ):
        with pytest.raises(InputError, match=f'line {len(rows)}: .*--columns "{advice}" to show it'):
            read(rows, columns=columns)
        assert content_of(read(rows[-1:], columns=f"{columns},{advice}")) == expected
    assert content_of(read([asking("What?", attachments=["a.png"]), asking("What?", files="a.png")])) == expected * 2
    with pytest.raises(InputError, match=r"line 2: .*b.pdf' was not found"):
        read([pair | {"file_name": "a.png"}, pair | {"file_name": "b.pdf"}])


def test_a_file_without_the_named_image_column_keeps_its_own_images(read, folder):
    scans, usual, unknown = (
        tiny.write_jsonl(folder / f"{key}.jsonl", [{key: "a.png", "question": "What?", "answer": "a cat"}])
        for key in ("scan", "image", "figure")
    )
    splits, _ = read([scans, usual], as_file=False, columns="image=scan", eval_data=usual)
    assert [len(row.images) for row in (*splits.training, *splits.held_out)] == [1, 1, 1]
    with pytest.raises(InputError, match=r"figure.jsonl, line 1: 'figure' names image"):
        read([scans, unknown], as_file=False, columns="image=scan")


def test_plain_text_trains_beside_questions_about_images(read):
    rows = [{"text": "A document."}, {"image": "a.png", "question": "What?", "answer": "a cat"}]
    assert content_of(read(rows)) == [content_of(read([row]))[0] for row in rows]


def test_a_question_of_an_unknown_name_is_not_left_out_of_a_rollouts_prompt(read):
    rows = [{"image": "a.png", "question_text": "How many cubes are there?", "answer": "3"}]
    with pytest.raises(InputError, match=r"line 1: 'question_text' may be the question.*prompt=question_text"):
        read(rows, reward="exact")
    asked = read(rows, reward="exact", columns="prompt=question_text")
    assert content_of(asked) == content_of(read([chat("3", "a.png", "How many cubes are there?")], reward="exact"))


def test_a_row_that_has_lost_its_image_is_refused(read):
    with pytest.raises(InputError, match=r"line 2: .*<image>, and the row has no image"):
        read([sharegpt("<image>Who?") | {"images": x} for x in (["a.png"], [])])


def test_an_image_from_python_that_is_not_loaded_stays_its_file(read, folder):
    seeing.picture(1).save(folder / "photo.jpg")
    with Image.open(folder / "photo.jpg") as image:
        (row,) = read([{"image": image, "text": "a cat"}], as_file=False)[0].training
        assert row.images[0].image.read() == (folder / "photo.jpg").read_bytes() and image.tile
        image.paste("red", (0, 0, 9, 9))
        (row,) = read([{"image": image, "text": "a cat"}], as_file=False)[0].training
        assert row.images[0].image.pixels().getpixel((0, 0)) == (255, 0, 0)


def test_a_template_needs_a_place_for_images(read, seeing_folder, tmp_path):
    with pytest.raises(InputError, match="'chatml' has no place for an image"):
        read(seeing.ROWS, chat_template="chatml")
    # Some models leave images to their processor's template.
    shutil.copytree(seeing_folder(), model := tmp_path / "model")
    own = (model / "chat_template.jinja").read_text(encoding="utf-8")
    (model / "chat_template.json").write_text(json.dumps({"chat_template": own}), encoding="utf-8")
    (model / "chat_template.jinja").write_text(seeing.tiny_models.tokenizer().chat_template, encoding="utf-8")
    assert content_of(read(seeing.ROWS, model)) == content_of(read(seeing.ROWS))


def test_processor_args_are_checked(read, seeing_folder, model_folder):
    with pytest.raises(InputError, match=r"'do_image_spliting', which .* Did you mean 'do_image_splitting'"):
        read(seeing.ROWS, processor_args="do_image_spliting=false")
    with pytest.raises(InputError, match="processor_args is set, but the model"):
        read(tiny.chats(2), model_folder(), processor_args="max_pixels=256")
    small = read(seeing.ROWS[:1], seeing_folder("qwen2_vl"), processor_args="max_pixels=256")[0].training[0]
    assert small.images[0].grid == (1, 2)
