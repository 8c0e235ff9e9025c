import itertools

import pytest

from anytune import InputError
from anytune.data.dataset import build_dataset
from anytune.data.encoder import Encoder
from tests import tiny


def chat(*texts):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def marked(row, template=tiny.CHATML, adds_bos=False, system=None, train_on="assistant"):
    """The row as text, with its trained tokens in brackets."""
    tokenizer = tiny.tokenizer(template, adds_bos)
    (example,) = build_dataset([row], Encoder(tokenizer), system, train_on, 999).examples
    assert all(label in (token, -100) for token, label in zip(example.input_ids, example.labels, strict=True))
    runs = itertools.groupby(zip(example.input_ids, example.labels, strict=True), key=lambda pair: pair[1] != -100)
    texts = [(trained, tokenizer.decode([token for token, _ in run])) for trained, run in runs]
    return "".join(f"[{text}]" if trained else text for trained, text in texts)


TWO_ANSWERS = "<|start|>user\na<|end|>\n<|start|>assistant\n{}\n<|start|>user\nc<|end|>\n<|start|>assistant\n{}\n"


def test_targets_are_each_answer_and_its_end_token_even_when_that_is_the_pad_token():
    assert marked(chat("a", "b", "c", "d")) == TWO_ANSWERS.format("[b<|end|>]", "[d<|end|>]")


def test_train_on():
    row = chat("a", "b", "c", "d")
    assert marked(row, train_on="last") == TWO_ANSWERS.format("b<|end|>", "[d<|end|>]")
    assert marked(row, train_on="all") == f"[{TWO_ANSWERS.format('b<|end|>', 'd<|end|>')}]"


def test_answers_inside_a_prompt_are_context():
    row = {"prompt": chat("a", "b", "c")["messages"], "completion": "d"}
    assert marked(row) == TWO_ANSWERS.format("b<|end|>", "[d<|end|>]")


@pytest.mark.parametrize("text", ["ship", "assistant", "", "naïve \U0001f600", "{{ 7 * 7 }}"])
def test_an_answer_that_repeats_its_prompt_is_still_found(text):
    expected = f"<|start|>user\n{text}<|end|>\n<|start|>assistant\n[{text}<|end|>]\n"
    assert marked({"prompt": text, "completion": text}) == marked(chat(text, text)) == expected


def test_the_system_prompt_goes_only_to_rows_without_one():
    assert marked(chat("a", "b"), system="given").startswith("<|start|>system\ngiven<|end|>\n<|start|>user")
    own = {"messages": [{"role": "system", "content": "own"}, *chat("a", "b")["messages"]]}
    assert marked(own, system="given") == marked(own)


def test_a_template_that_trims_and_a_token_that_spans_the_header():
    template = (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}Q: {{ m.content }} A:"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
    )
    assert marked(chat("the", "  ship\n"), template, adds_bos=True) == "<s>Q: the A:[ ship <|end|>]"


@pytest.mark.parametrize("text", ["ship", "<s>ship", "ship<|end|>"])
def test_plain_text_has_one_start_token_and_trains_its_end_token(text):
    assert marked({"text": text}, adds_bos=True) == "[<s>ship<|end|>]"


def test_a_model_without_a_template_gets_a_stated_one(capsys):
    assert marked(chat("a", "b"), template=None) == "<s>User:\na\nAssistant:\n[b<|end|>]\n"
    assert "no chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "refused it: roles must alternate"),
        ("{% for m in messages %}{{ m.content }}{{ m.content }}{% endfor %}", "one findable place"),
    ],
)
def test_a_template_that_cannot_be_labelled_is_refused(template, cause):
    with pytest.raises(InputError, match=cause):
        marked(chat("a", "b"), template)


def test_generation_starts_from_the_tokens_that_training_saw():
    encoder, row = Encoder(tiny.tokenizer()), chat("the ship", "sails", "north", "at dawn")
    (example,) = build_dataset([row], encoder, None, "last", 999).examples
    prompt = encoder.prompt_ids("", row["messages"][:3])
    assert prompt == example.input_ids[: [label != -100 for label in example.labels].index(True)]
    assert encoder.stop_ids() == {[label for label in example.labels if label != -100][-1]}


def test_every_cut_and_dropped_row_is_reported_with_its_reason(capsys):
    rows = [chat("a", "b") | {"id": 1}, chat("a", "ship " * 50), chat("ship " * 50, "b"), chat("a"), {"text": ""}]
    dataset = build_dataset(rows, Encoder(tiny.tokenizer()), None, "assistant", 30)
    dataset.report()
    assert [example.origin for example in dataset.examples] == ["row 1", "row 2"]
    assert len(dataset.examples[1]) == 30
    report = capsys.readouterr().err
    reasons = ("not used: id", "1 row cut:\n  row 2", "row 3: max_length 30 cuts off", "4: it has no assistant turn")
    assert all(reason in report for reason in (*reasons, "row 5: it has no text"))
