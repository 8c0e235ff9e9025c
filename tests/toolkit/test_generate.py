"""`anytune.generate`."""

import json
import math

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import anytune
from tests import oracle, tiny

CHAT = [{"role": "user", "content": "the ship"}]


@pytest.fixture
def loaded(model_folder):
    return anytune.load(model_folder(), device="cpu", precision="fp32")


def test_each_kind_of_prompt_gives_transformers_answer(loaded, model_folder):
    model, tokenizer = loaded
    prompts = [tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False), [5, 6]]
    prompts.append(tokenizer("the ship")["input_ids"])
    found = anytune.generate(model, tokenizer, [CHAT, torch.tensor([5, 6]), "the ship"], max_new_tokens=6)
    for ids, completion in zip(prompts, found, strict=True):
        expected = oracle.base_model(model_folder()).generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)
        assert (completion.prompt_ids, completion.ids) == (ids, expected[0, len(ids) :].tolist())
        assert completion.text == tokenizer.decode(completion.ids, skip_special_tokens=True)
    assert [x.ids for x in anytune.generate(model, tokenizer, CHAT, max_new_tokens=6)] == [found[0].ids]


def test_samples_follow_torchs_seed_and_the_live_adapter_and_leave_the_model_as_it_was(loaded):
    model, tokenizer = loaded
    anytune.add_lora(model, rank=4, dropout=0.5).train()
    optimizer, drawn = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.05), []
    for _ in range(2):
        torch.manual_seed(0)
        drawn.append(completions := anytune.generate(model, tokenizer, ["the ship", "gulls"], n=4, max_new_tokens=5))
        assert model.training and len({tuple(x.ids) for x in completions}) == 8
        assert completions[3].prompt_ids != completions[4].prompt_ids == completions[7].prompt_ids
        ids, labels = (
            [x.prompt_ids + x.ids for x in completions],
            [[-100] * len(x.prompt_ids) + x.ids for x in completions],
        )
        logprobs = torch.cat(anytune.logprobs(model.eval(), ids, labels))
        assert logprobs.tolist() == pytest.approx([y for x in completions for y in x.logprobs], abs=1e-4)
        torch.manual_seed(0)
        assert anytune.generate(model, tokenizer, ["the ship", "gulls"], n=4, max_new_tokens=5) == completions
        logprobs.sum().backward()
        optimizer.step()
        model.train()
    assert drawn[0] != drawn[1]


@pytest.mark.slow
def test_a_peft_model_after_speed_up(model_folder, tmp_path):
    adapter = oracle.save_adapter(model_folder(), tmp_path / "adapter")
    model, ids = oracle.adapted_model(model_folder(), adapter), torch.tensor([[5, 6, 7]])
    expected = model.generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, 3:].tolist()
    assert (
        anytune.generate(anytune.speed_up(model), tiny.tokenizer(), ids.tolist(), max_new_tokens=6)[0].ids == expected
    )


def test_a_schema_and_a_stop_string(loaded):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": [1, "é"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    for completion in anytune.generate(*loaded, ["the"], n=6, json_schema=schema, seed=0):
        assert completion.finished and json.loads(completion.text) in ({"a": 1}, {"a": "é"})
    (whole,) = anytune.generate(*loaded, ["the"], max_new_tokens=30)
    stop = next(x for x in whole.text[3:] if x.isalpha())
    (stopped,) = anytune.generate(*loaded, ["the"], max_new_tokens=30, stop=stop)
    assert (stopped.text, stopped.finished) == (whole.text.partition(stop)[0], True)


@pytest.mark.parametrize(
    ("prompts", "keys", "cause"),
    [
        ([""], {}, "no tokens"),
        ([[5, 331]], {}, "none of the 331"),
        ([[5] * 256], {}, "fill the context"),
        ([5, 6], {}, "should be a text"),
        ([[{"role": "sailor", "content": "a"}]], {}, "sailor"),
        (torch.ones(2, 3, dtype=torch.int64), {}, "padding"),
        (["a"], {"n": 0}, "n is 0"),
        (["a"], {"top_k": 5}, "top_k does nothing"),
        (["a"], {"stop": [""]}, "not empty"),
        (["a"], {"json_schema": {"not": {"type": "string"}}}, "schema cannot be used"),
    ],
)
def test_bad_input(loaded, prompts, keys, cause):
    with pytest.raises(anytune.InputError, match=cause):
        anytune.generate(*loaded, prompts, **keys)


def test_a_hook_on_the_model_is_heeded(loaded):
    loaded[0].register_forward_hook(lambda *call: setattr(call[2], "logits", call[2].logits * 0))
    assert anytune.generate(*loaded, [[5]], max_new_tokens=1)[0].logprobs == pytest.approx([-math.log(tiny.VOCABULARY)])


@pytest.mark.slow
def test_prompt_tuning_is_refused(model_folder):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = anytune.speed_up(get_peft_model(oracle.base_model(model_folder()), config))
    with pytest.raises(anytune.InputError, match="extends the prompt"):
        anytune.generate(model, tiny.tokenizer(), ["a"])


def test_a_plain_model_is_refused(model_folder):
    with pytest.raises(anytune.InputError, match="generate needs"):
        anytune.generate(AutoModelForCausalLM.from_pretrained(model_folder()), tiny.tokenizer(), ["a"])
