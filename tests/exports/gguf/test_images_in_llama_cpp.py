"""Tiny random models with their mmproj files in the real llama.cpp, against transformers and PEFT."""

import pytest
import torch
from PIL import Image
from transformers import AutoTokenizer

from anytune.errors import InputError
from anytune.exports.gguf import images
from anytune.images.files import as_png
from tests import seeing
from tests.exports import image_cases as cases
from tests.exports import llama_cpp
from tests.exports.gguf_cases import export
from tests.exports.llama_cpp import EXACT, flags_of, serving

pytestmark = [llama_cpp.needed, pytest.mark.slow]

# Every tower has a GELU, which llama.cpp looks up in a table of f16 values.
TOLERANCE = 5e-3
# Two sizes that llama.cpp leaves as they are. Qwen2.5-VL's second spans two windows.
SIZES = {
    "gemma3": [(32, 32)] * 2,
    "qwen2_vl": [(40, 24), (16, 32)],
    "qwen2_5_vl": [(40, 24), (128, 16)],
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), [(16, 16)] * 2),
}


def questions_about(first, second):
    return [(first, "What is it?"), ("Is ", second, " or ", first, " larger?"), ("What is a cat?",)]


def gaps(written, base, model, questions):
    """For each question: how many more tokens llama.cpp reads, and the largest gap in a token's log-probability."""
    processor, letter, found = seeing.processor_of(base), AutoTokenizer.from_pretrained(base).vocab["a"], []
    with serving(*flags_of(written), *EXACT) as server:
        for parts in questions:
            expected = cases.next_token(model, inputs := cases.inputs_for(processor, parts))
            # The server reports probabilities only with whole characters, so it is made to write one.
            options = {"logprobs": True, "top_logprobs": len(expected), "logit_bias": [[letter, 1000]]}
            reply = server.about_images([x if isinstance(x, str) else as_png(x) for x in parts], 1, **options)
            by_id = {x["id"]: x["logprob"] for x in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}
            gap = (torch.tensor([by_id[x] for x in range(len(expected))]) - expected).abs().max().item()
            found.append((reply["usage"]["prompt_tokens"] - inputs["input_ids"].shape[1], gap))
    print("surplus tokens and largest gap:", ", ".join(f"{more} and {gap:.1e}" for more, gap in found))
    return found


def assert_as_trained(tmp_path, base, questions, to="gguf"):
    adapter = cases.save_adapter(base, tmp_path / "adapter")
    written = export(adapter, tmp_path / "out", to, "f32")
    if to == "gguf-adapter":
        export(base, tmp_path / "out/base", quant="f32")
    model = seeing.adapted(base, adapter)
    assert all(more == 0 and gap < TOLERANCE for more, gap in gaps(written, base, model, questions))
    # The comparison would show the loss of the tower's adapter.
    inputs = cases.inputs_for(seeing.processor_of(base), questions[0])
    trained = cases.next_token(model, inputs)
    for name, parameter in model.named_parameters():
        if ".lora_B." in name and "language_model" not in name and "text_model" not in name:
            parameter.data.zero_()
    assert (cases.next_token(model, inputs) - trained).abs().max() > 4 * TOLERANCE
    return written


@pytest.mark.parametrize("name", SIZES)
def test_each_family_predicts_as_in_transformers(tmp_path, name):
    base = cases.save_for_llama_cpp(name, tmp_path / "base")
    assert_as_trained(tmp_path, base, questions_about(*(seeing.picture(i, *x) for i, x in enumerate(SIZES[name]))))


def test_an_adapter_brings_its_tower_along(tmp_path):
    base = cases.save_for_llama_cpp("gemma3", tmp_path / "base")
    assert_as_trained(tmp_path, base, [(seeing.picture(0, 32, 32), "What is it?")], "gguf-adapter")


def test_tiles_get_the_tokens_of_training(tmp_path):
    # Images of one colour are the same after any filter.
    plain = Image.new("RGB", (32, 32), "teal"), Image.new("RGB", (64, 32), "orange")
    assert_as_trained(tmp_path, cases.save_for_llama_cpp("idefics3", tmp_path / "base"), questions_about(*plain))


def test_a_template_that_places_images_otherwise_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images.ImageHandling, "template_for", lambda self, for_text, for_images: for_text)
    with pytest.raises(InputError, match="cannot run the chat template as it was trained"):
        export(cases.save_for_llama_cpp("gemma3", tmp_path / "base"), tmp_path / "out")


def test_an_unsplit_image_gets_one_more_token_unless_the_template_writes_it(tmp_path):
    base = cases.save_for_llama_cpp("smolvlm", tmp_path / "base")
    cases.update(base / "preprocessor_config.json", do_image_splitting=False, size={"longest_edge": 16})
    questions = questions_about(seeing.picture(0, 16, 16), seeing.picture(1, 16, 16))
    written = export(base, tmp_path / "plain", quant="f32")
    assert [more for more, _ in gaps(written, base, seeing.loaded(base), questions)] == [1, 2, 0]
    assert any("two line breaks" in limit for limit in written.limits)

    # As in SmolVLM's template, a colon ends the role. A line break there would share a token with those that follow.
    source = (template := base / "chat_template.jinja").read_text("utf-8").replace("role }}\n", "role }}:")
    template.write_text(source.replace("<image>", r"{{ '\n\n<image>' }}"), "utf-8")
    assert not any("two line breaks" in limit for limit in assert_as_trained(tmp_path, base, questions).limits)
