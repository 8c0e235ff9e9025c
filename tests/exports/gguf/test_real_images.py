"""The real SmolVLM, exported and run as the export says in the real llama.cpp, against anytune."""

import json
import subprocess

import pytest

import anytune
from anytune.data.conversations import IMAGE_MARK, Conversation, Turn
from anytune.images.files import as_png, data_url
from anytune.inference.trained_model import TrainedModel
from tests import seeing
from tests.exports import llama_cpp
from tests.exports.gguf_cases import export

pytestmark = [pytest.mark.full, llama_cpp.needed, pytest.mark.usefixtures("online")]

MODEL, QUESTION, MOST_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "Where is the red square?", 12
CORNERS = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}


def picture(seed, corner, side):
    image, (x, y) = seeing.picture(seed, side, side).convert("L").convert("RGB"), CORNERS[corner]
    image.paste("red", tuple(side * edge // 8 for edge in (1 + 4 * x, 1 + 4 * y, 3 + 4 * x, 3 + 4 * y)))
    return as_png(image)


def both_answers(output_of, name, written, images, folder):
    """For each image: anytune's answer, llama.cpp's, and how many more tokens llama.cpp read."""
    found, encoder = [], TrainedModel(str(name), {}).encoder
    with llama_cpp.serving(*llama_cpp.flags_of(written)) as server:
        for image in images:
            (file := folder / "image.png").write_bytes(image)
            flags = "--image", file, "--prompt", QUESTION, "--max-new-tokens", MOST_TOKENS, "--precision", "fp32"
            ours, reply = output_of("chat", name, *flags), server.about_images([image, QUESTION], MOST_TOKENS)
            chat = Conversation((Turn("user", IMAGE_MARK + QUESTION, images=(data_url(image),)),))
            more = reply["usage"]["prompt_tokens"] - len(encoder.prompt(chat, set()).input_ids)
            found.append((ours.strip(), reply["choices"][0]["message"]["content"].strip(), more))
    return found


def test_a_run_on_unsplit_images(output_of, tmp_path):
    rows = [
        {"image": data_url(picture(seed, corner, 256)), "question": QUESTION, "answer": f"Corner: {corner}."}
        for seed, corner in enumerate([*CORNERS] * 2)
    ]
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    keys = {"processor_args": {"do_image_splitting": False}, "batch_size": 4, "max_steps": 16, "lr": 1e-3, "samples": 0}
    run = anytune.train(model=MODEL, data=data, out=tmp_path / "run", precision="fp32", **keys).path
    written = export(run, tmp_path / "out")
    images = [picture(100, "top left", 256), picture(101, "bottom right", 512)]
    print(found := both_answers(output_of, run, written, images, tmp_path))
    # The one more token is the limit that the export names.
    assert [(theirs, more) for _, theirs, more in found] == [(ours, 1) for ours, _, _ in found]
    assert found[0][0] != found[1][0]

    asking = next(list(command) for purpose, command in written.commands if "image" in purpose)
    once = "--single-turn", "--offline", "--temp", "0", "--threads", "1", "-n", str(MOST_TOKENS)
    options = {"stdin": subprocess.DEVNULL, "encoding": "utf-8", "timeout": 900, "cwd": tmp_path}
    assert found[-1][0] in subprocess.check_output([*asking[:-1], QUESTION, *once], **options)


def test_the_base_with_its_usual_tiles(output_of, tmp_path):
    written = export(MODEL, tmp_path / "out")
    # A wide image has five tiles, and a square one seventeen.
    image = seeing.picture(0, 1024, 256).convert("L").convert("RGB")
    image.paste("red", (64, 64, 192, 192))
    print(found := both_answers(output_of, MODEL, written, [as_png(image)], tmp_path))
    assert found[0][1:] == (found[0][0], 0)
