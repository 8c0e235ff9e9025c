"""Our reading of each template's name, and of each type of preference data, against what Axolotl ships."""

import runpy
import subprocess
import sys
import zipfile
from pathlib import PurePosixPath

import pytest
from transformers import AutoTokenizer

from anytune.data.chat.choice import FAMILIES, for_this_model, set_template
from anytune.recipe.foreign.axolotl_data import TEMPLATES
from tests.recipe.theirs import PREFERENCE_ROWS, TURNS, written

pytestmark = pytest.mark.slow

ROLES = ("system", "user", "assistant", "user", "assistant")
CHAT = [{"role": role, "content": f"Turn {number}"} for number, role in enumerate(ROLES)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axolotl")
    options = "--quiet", "--no-deps", "--ignore-requires-python", "--only-binary", ":all:", "--dest", folder
    subprocess.run([sys.executable, "-m", "pip", "download", *options, "axolotl==0.21.0"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        yield wheel


@pytest.fixture(scope="module")
def theirs(wheel):
    names = [name for name in wheel.namelist() if "chat_templates/templates/" in name and name.endswith(".jinja")]
    return {PurePosixPath(name).stem: wheel.read(name).decode() for name in names}


def test_a_model_with_the_familys_template_keeps_it(theirs, model_folder):
    assert theirs.keys() - TEMPLATES.keys() == {"llava", "metharme"}
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    for name, ours in TEMPLATES.items():
        if ours in FAMILIES:
            tokenizer.chat_template = theirs[name]
            assert for_this_model(tokenizer, ours) is None, name


@pytest.mark.parametrize("name", ["chatml", "llama3", "gemma3", "alpaca", "phi_3", "qwen_25", "qwen3", "falcon_h1"])
def test_a_format_that_we_write_gives_their_text(theirs, model_folder, name):
    tokenizer = AutoTokenizer.from_pretrained(model_folder())
    tokenizer.chat_template = None
    set_template(tokenizer, TEMPLATES[name], None)
    for chat in (CHAT, CHAT[1:]):
        texts = (tokenizer.apply_chat_template(chat, chat_template=x, tokenize=False) for x in (None, theirs[name]))
        ours, expected = (text.removeprefix(tokenizer.bos_token).rstrip("\n") for text in texts)
        assert ours == expected


@pytest.mark.parametrize("family", TURNS)
def test_preference_rows_are_written_as_our_tests_expect(wheel, tmp_path, family):
    for (loss, name), row in PREFERENCE_ROWS.items():
        types = runpy.run_path(wheel.extract(f"axolotl/prompt_strategies/{loss}/{family}.py", tmp_path))
        given = types[name](None)(dict(row))
        answers = ["completion"] if loss == "kto" else ["chosen", "rejected"]
        assert [given["prompt"] + given[answer] for answer in answers] == written(family, row), (loss, name)
