"""The tokens that other trainers' files train."""

import shutil

import pytest
import yaml
from transformers import AutoTokenizer

import anytune
from anytune import InputError
from anytune.data.chat.choice import FAMILIES
from anytune.data.chat.named import FORMATS
from anytune.data.splits import DataInput, encoder_for
from anytune.recipe.files import make_recipe
from anytune.recipe.foreign.axolotl_data import TEMPLATES
from anytune.training.start import source_of
from tests import tiny
from tests.recipe.theirs import TORCHTUNE

CHAT = {"messages": [{"role": "user", "content": "tide"}, {"role": "assistant", "content": "low"}]}
CHATML = "<|im_start|>user\ntide<|im_end|>\n<|im_start|>assistant\nlow<|im_end|>"
ALPACA = {"instruction": "tide", "input": "north", "output": "low"}
WORDED = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n"
    "### Instruction:\ntide\n\n### Input:\nnorth\n\n### Response:\n"
)


@pytest.fixture
def model_with(model_folder, tmp_path):
    """A model whose own template is that one."""

    def make(template):
        folder = shutil.copytree(model_folder(), tmp_path / "base")
        (folder / "chat_template.jinja").unlink()
        if template:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        return folder

    return make


@pytest.fixture
def axolotl(model_folder, tmp_path):
    def write(rows, entry=None, model=None, **keys):
        data = {"path": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "type": "chat_template", **(entry or {})}
        file = {"base_model": str(model or model_folder()), "datasets": [data], "output_dir": str(tmp_path / "run")}
        (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(file | keys), encoding="utf-8")
        return tmp_path / "theirs.yaml"

    return write


@pytest.fixture
def texts():
    """Each row that a file trains, decoded."""

    def read(file, *edits, **flags):
        recipe = make_recipe(file, flags, edits)
        source = source_of(recipe)
        encoder = encoder_for(recipe, tokenizer := source.tokenizer())
        rows = DataInput.of(recipe, source).read(source, encoder).examples
        return [tokenizer.decode(row.input_ids).removeprefix(tokenizer.bos_token) for row in rows]

    return read


def test_each_of_axolotls_names_is_a_template_of_ours():
    assert set(TEMPLATES.values()) <= FORMATS.keys() | FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("phi_3", "<|user|>\ntide<|end|>\n<|assistant|>\nlow<|end|>"),
        ("gemma3", "<start_of_turn>user\ntide<end_of_turn>\n<start_of_turn>model\nlow<end_of_turn>"),
        ("qwen_25", "<|im_start|>system\nYou are Qwen, created by Alibaba Cloud."),
        ("qwen3", CHATML.replace("low", "<think>\n\n</think>\n\nlow")),
        ("alpaca", "### Instruction:\ntide\n\n### Response:\nlow"),
    ],
)
def test_a_named_template_is_written_for_a_model_of_another_family(axolotl, texts, model_with, name, start):
    model = model_with("{% for x in messages %}{{ x.role }} says {{ x.content }}{{ eos_token }}{% endfor %}")
    assert texts(axolotl([CHAT], model=model, chat_template=name))[0].startswith(start)


def test_a_format_that_we_cannot_write_needs_the_models_own_template(axolotl, texts, model_with):
    file = axolotl([CHAT], chat_template="mistral_v3_tekken")
    with pytest.raises(InputError, match=r"format mistral-tekken.*this model has another.*--chat-template with own"):
        texts(file)
    assert "[INST]" not in texts(file, chat_template="own")[0]
    own = "{% for x in messages %}{{ '[INST]' ~ x.content ~ '[/INST]' if x.role == 'user' else x.content ~ eos_token }}"
    assert texts(file, model=model_with(own + "{% endfor %}"))[0].startswith("[INST]tide[/INST]low")


def test_a_fallback_serves_only_a_model_without_a_template(axolotl, texts, model_with):
    file = axolotl([CHAT], {"chat_template": "tokenizer_default_fallback_chatml"}, chat_template="gemma")
    assert texts(file) == texts(file, chat_template="own")
    assert texts(file, model=model_with(None))[0].startswith(CHATML)


def test_inline_jinja_trains_and_stays_with_the_run(axolotl, texts):
    jinja = "{% for x in messages %}{{ x.role }} says {{ x.content }}{{ eos_token }}{% endfor %}"
    file = axolotl([CHAT], chat_template="jinja", chat_template_jinja=jinja, bf16=False)
    assert texts(file)[0].startswith("user says tide")
    run = anytune.train(file, samples=0)
    assert yaml.safe_load((run.path / "recipe.yaml").read_bytes())["chat_template"] == jinja
    assert AutoTokenizer.from_pretrained(run.path).chat_template == jinja


def test_the_files_end_token_ends_each_answer(axolotl, texts):
    entry = {"type": {"format": "{instruction} "}}
    assert texts(axolotl([ALPACA], entry, special_tokens={"eos_token": "<|start|>"})) == ["tide low<|start|>"]
    with pytest.raises(InputError, match="not one of this model's special tokens"):
        texts(axolotl([ALPACA], entry, special_tokens={"eos_token": "<over>"}))


def test_each_row_gets_the_format_that_fits_it(axolotl, texts):
    own = {"format": "{instruction} ({input}) ", "no_input_format": "{instruction}? ", "system_format": "[{system}] "}
    rows = [ALPACA | {"system": "Hush"}, ALPACA | {"input": ""}, {"instruction": "wind", "output": "low"}]
    expected = ["[Hush] tide (north) low", "tide? low", "wind? low"]
    assert [text.removesuffix("<|end|>") for text in texts(axolotl(rows, {"type": own}))] == expected
    assert texts(axolotl(rows, {"type": own | {"system_prompt": "Sing"}}))[2].startswith("[Sing] wind? ")


def test_a_long_chat_is_dropped_unless_the_file_truncates(axolotl, texts):
    long = {"messages": [CHAT["messages"][0], {"role": "assistant", "content": "low " * 100}]}
    assert len(texts(axolotl([CHAT, long], sequence_len=40))) == 1
    assert len(texts(axolotl([CHAT, long], sequence_len=40, excess_length_strategy="truncate"))) == 2


def test_a_long_text_goes_on_for_axolotl_and_is_cut_for_torchtune(axolotl, texts, model_folder, tmp_path):
    file = axolotl([{"text": (text := " ".join(tiny.WORDS * 3))}], {"type": "completion"}, sequence_len=16)
    first, *_, last = texts(file)
    assert text.startswith(first) and f"{text}<|end|>".endswith(last)
    file.write_text(TORCHTUNE, encoding="utf-8")
    edits = "dataset=torchtune.datasets.text_completion_dataset", "tokenizer.max_seq_len=16"
    (kept,) = texts(file, *edits, model=model_folder(), data=tmp_path / "rows.jsonl")
    assert text.startswith(kept) and kept != text


def test_alpacas_wording_stays_wherever_the_file_means_it(axolotl, texts, model_folder, tmp_path):
    file = axolotl([ALPACA], {"type": "alpaca"})
    assert texts(file)[0].startswith(f"{WORDED}low")
    assert texts(file, chat_template="chatml")[0].startswith(CHATML.replace("tide", WORDED))
    file.write_text(TORCHTUNE, encoding="utf-8")
    (text,) = texts(file, model=model_folder(), data=tmp_path / "rows.jsonl")
    assert text.startswith(f"<|start_header_id|>user<|end_header_id|>\n\n{WORDED}<|eot_id|>")
