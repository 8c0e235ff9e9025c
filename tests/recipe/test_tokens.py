"""The tokens that other trainers' files train."""

import math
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
from anytune.runs.trained_recipe import source_of
from tests import tiny
from tests.recipe.theirs import ASKED, CHATS, HIGH, LOW, PAIR, PREFERENCE_ROWS, TORCHTUNE, TORCHTUNE_DPO, TURNS, written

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


@pytest.mark.parametrize("family", TURNS)
@pytest.mark.parametrize(("loss", "name"), PREFERENCE_ROWS)
def test_a_type_of_preference_data_gives_axolotls_texts(axolotl, texts, family, loss, name):
    row = PREFERENCE_ROWS[loss, name]
    file = axolotl([row], {"type": f"{family}.{name}"}, rl=loss, micro_batch_size=2)
    assert [text.rstrip() for text in texts(file)] == written(family, row)


def in_other_keys(turn):
    return {"who": turn["role"], "said": turn["content"]}


@pytest.mark.parametrize(
    ("entry", "row"),
    [
        ({}, {"messages": [ASKED], "chosen": LOW, "rejected": HIGH}),
        ({}, {"messages": [ASKED], **CHATS}),
        ({"field_messages": "q", "field_chosen": "a", "field_rejected": "b"}, {"q": "tide", "a": "low", "b": [HIGH]}),
        (
            {"message_property_mappings": {"role": "who", "content": "said"}},
            {"messages": [in_other_keys(ASKED)], "chosen": in_other_keys(LOW), "rejected": in_other_keys(HIGH)},
        ),
        ({"type": "chat_template.argilla_chat"}, CHATS),
        ({"type": "chat_template.argilla"}, {"prompt": "tide", **CHATS}),
        ({"type": "chatml.argilla"}, PREFERENCE_ROWS["dpo", "default"]),
    ],
)
def test_pairs_of_chats_go_through_the_files_template(axolotl, texts, entry, row):
    file = axolotl([row], entry, rl="dpo", chat_template="chatml")
    assert [text.rstrip() for text in texts(file)] == written("chatml", {})


def test_nectar_prefers_its_last_answer(axolotl, texts):
    answers = [{"answer": answer, "rank": rank} for rank, answer in enumerate(("calm", "high", "low"), 1)]
    file = axolotl([{"prompt": "tide", "answers": answers}], {"type": "zephyr.nectar"}, rl="dpo")
    expected = [f"<|user|>\ntide<|end|>\n<|assistant|>\n{answer}<|end|>" for answer in ("low", "high")]
    assert [text.rstrip() for text in texts(file)] == expected


@pytest.mark.parametrize("opening", ["Q: ", "<|start|>"])
def test_a_preference_format_of_ones_own_keeps_its_wording(axolotl, texts, opening):
    own = {"field_prompt": "q", "field_system": "mood", "prompt_format": opening + "{system}{{{prompt}}}\n"}
    rows = [{"q": "tide", "mood": "Hush", **PAIR}, {"q": "wind", **PAIR}]
    file = axolotl(rows, {"type": own | {"chosen_format": "{chosen}.</s>"}}, rl="dpo")
    prompts = f"{opening}Hush{{tide}}\n", f"{opening}{{wind}}\n"
    assert texts(file) == [f"{prompt}{answer}<|end|>" for prompt in prompts for answer in ("low.", "high")]


def test_a_control_token_in_a_prompts_format_is_that_token(axolotl):
    own = {"prompt_format": "<|start|>{prompt}\n", "field_completion": "a", "field_label": "ok"}
    file = axolotl([{"prompt": "tide", "a": "low", "ok": False}], {"type": own}, rl="kto", micro_batch_size=2)
    source = source_of(recipe := make_recipe(file, {}))
    (row,) = DataInput.of(recipe, source).read(source, encoder_for(recipe, tokenizer := source.tokenizer())).examples
    assert tokenizer.convert_tokens_to_ids("<|start|>") in row.input_ids
    assert tokenizer.decode(row.input_ids[row.first_label :]) == "low<|end|>"


def test_torchtunes_pairs_get_its_tokenizers_markup(texts, model_folder, tmp_path):
    (file := tmp_path / "theirs.yaml").write_text(TORCHTUNE_DPO, encoding="utf-8")
    (tmp_path / "stack/data/rl").mkdir(parents=True)
    row = {"qid": 7, "question": "tide", "response_j": "low", "response_k": "high"}
    tiny.write_jsonl(tmp_path / "stack/data/rl/rows.jsonl", [row])
    assert texts(file, f"dataset.source={tmp_path / 'stack'}", model=model_folder()) == written("llama3", {})
    chats = f"dataset.source={tiny.write_jsonl(tmp_path / 'chats.jsonl', [CHATS])}"
    assert texts(file, "dataset=torchtune.datasets.preference_dataset", chats, model=model_folder()) == written(
        "llama3", {}
    )


PAIRS = [{"question": word, **PAIR} for word in tiny.WORDS[:4]]


@pytest.mark.parametrize(("loss", "at_start"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_axolotls_preference_file_trains(axolotl, loss, at_start):
    labelled = [{"question": word, "completion": "low", "label": word > "p"} for word in tiny.WORDS[:4]]
    keys = {"adapter": "lora", "lora_target_linear": True, "micro_batch_size": 4, "bf16": False}
    run = anytune.train(
        axolotl(PAIRS if loss == "dpo" else labelled, {"type": "chatml.intel"}, rl=loss, **keys), samples=0
    )
    assert (run.steps, run.loss) == (1, pytest.approx(at_start, abs=1e-3))


def test_torchtunes_dpo_file_trains(model_folder, tmp_path):
    (file := tmp_path / "theirs.yaml").write_text(TORCHTUNE_DPO, encoding="utf-8")
    flags = {"data": tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS), "device": "cpu", "precision": "fp32"}
    run = anytune.train(file, model=model_folder(), out=tmp_path / "run", epochs=2, lr=0.01, samples=0, **flags)
    assert run.steps == 2 and run.loss < math.log(2)
