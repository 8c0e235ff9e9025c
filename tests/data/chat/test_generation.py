"""A run's generation prompt is the one that its trained answers followed."""

import json

import pytest
from transformers import AutoTokenizer

from anytune import InputError
from anytune.data.chat.choice import set_template
from anytune.data.conversations import Conversation, Turn
from tests import tiny
from tests.data.labelling import SOURCES, after_training, encoded, shown
from tests.exports import gguf_cases
from tests.tiers import tiered

ASKED, PLAIN, REASONED = Turn("user", "a"), Turn("assistant", "b"), Turn("assistant", "b", "hm")
OPENS_REASONING = tiny.CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")


def prompt_of(tokenizer):
    return tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize(
    ("name", "answer"),
    tiered(
        [("deepseek_r1_distill", PLAIN), ("glm4_7", PLAIN), ("gemma4_v7", PLAIN), ("qwen3_5_nothink", REASONED)],
        quick=[0],
        slow=[3],
    ),
)
def test_the_prompt_becomes_what_stood_before_the_trained_tokens(name, answer, train_on):
    tokenizer = tiny.tokenizer(SOURCES[name])
    (example,) = encoded([ASKED, answer], tokenizer).examples
    untrained = tokenizer.decode(example.input_ids[: [x != -100 for x in example.labels].index(True)])
    assert prompt_of(tokenizer) != untrained
    encoder = after_training(tokenizer, [answer], train_on)
    assert prompt_of(tokenizer) == untrained == tokenizer.decode(encoder.prompt_ids(Conversation((ASKED,)), set()))
    assert encoded([ASKED, answer], tokenizer).examples == [example]


def test_the_prompt_stays_where_most_answers_follow_it():
    tokenizer = tiny.tokenizer(SOURCES["glm4_7"])
    after_training(tokenizer, [PLAIN, REASONED, REASONED])
    assert tokenizer.chat_template == SOURCES["glm4_7"]


def test_a_later_run_on_other_answers_changes_the_prompt_again():
    tokenizer = tiny.tokenizer(SOURCES["glm4_7"])
    for answer, ending in ((PLAIN, "<|assistant|></think>"), (REASONED, "<|assistant|><think>")):
        after_training(tokenizer, [answer])
        assert prompt_of(tokenizer).endswith(f"a{ending}")
    assert shown(encoded([ASKED, REASONED], tokenizer).examples[0], tokenizer).endswith("<think>[hm</think>b<|user|>]")


def test_the_runs_prompt_outlasts_the_recipes_template_and_arguments():
    tokenizer, source, arguments = tiny.tokenizer(None), "{{ lead }}" + OPENS_REASONING, {"lead": "!"}
    set_template(tokenizer, source, arguments)
    after_training(tokenizer, [PLAIN])
    set_template(tokenizer, source, arguments)
    assert prompt_of(tokenizer) == "!<|start|>user\na<|end|>\n<|start|>assistant\n"


def test_a_template_whose_prompt_cannot_be_set_right_is_refused():
    with pytest.raises(InputError, match=r"asked in a way that it was not trained on\. Correct the template"):
        after_training(tiny.tokenizer("{{ messages | length }}" + OPENS_REASONING), [PLAIN])


@pytest.mark.slow
def test_a_run_and_its_export_ask_and_stop_as_trained(command, tmp_path):
    tokenizer = tiny.tokenizer(SOURCES["glm4_7"])
    tokenizer.add_tokens(["<|user|>", "<|assistant|>", "<|observation|>"], special_tokens=True)
    base, run, merged = gguf_cases.save_model(tmp_path / "base", tokenizer), tmp_path / "run", tmp_path / "merged"
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chats(4))
    trained = command("train", model=base, data=data, out=run, max_steps=1, precision="fp32")
    assert trained.code == 0, trained.err
    assert (exported := command("export", run, to="merged", out=merged)).code == 0, exported.err
    for folder in (run, merged):
        assert prompt_of(AutoTokenizer.from_pretrained(folder)).endswith("a<|assistant|></think>")
        stops = json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
        assert {"<|user|>", "<|observation|>"} <= set(tokenizer.convert_ids_to_tokens(stops))
