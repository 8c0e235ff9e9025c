"""Rows as prompts for the model to complete: what it sees, and what only the rewards do."""

import pytest

from anytune.errors import InputError
from tests import tiny
from tests.data.labelling import dataset_of

ASK = "the ship sails north"
USER, ANSWER = {"role": "user", "content": ASK}, {"role": "assistant", "content": "72"}
PROMPT = f"<|start|>user\n{ASK}<|end|>\n<|start|>assistant\n"
WORKED = "First 48, then 24 more, which makes 72 in all over 2 days."
# Each row, whether TRL would give its prompt as messages, and its answer.
SHAPES = {
    "a prompt alone": ({"prompt": ASK}, False, None),
    "GSM8K": ({"question": ASK, "answer": "48 + 24\n#### 72"}, False, "48 + 24\n#### 72"),
    "a number": ({"Question": ASK, "Answer": 72}, False, "72"),
    "a zero": ({"question": ASK, "answer": 0}, False, "0"),
    "a worked solution": ({"problem": ASK, "solution": WORKED, "answer": "72"}, False, "72"),
    "a solution alone": ({"problem": ASK, "solution": WORKED}, False, WORKED),
    "TRL": ({"prompt": [USER], "ground_truth": "72", "task": "maths"}, True, "72"),
    "TRL, after a map": ({"question": ASK, "answer": "72", "prompt": [USER]}, True, "72"),
    "verl": ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "72"}}, True, "72"),
    "a whole chat": ({"messages": [USER, ANSWER]}, True, "72"),
    "an open chat": ({"messages": [USER]}, True, None),
    "ms-swift": ({"messages": [USER], "solution": "72"}, True, "72"),
    "Alpaca": ({"instruction": ASK, "input": "", "output": "72"}, False, "72"),
    "a JSON answer": ({"prompt": ASK, "answer": {"total": 72}}, False, '{"total": 72}'),
    "a puzzle": ({"prompt": ASK, "nums": [48, 24], "target": 72}, False, "72"),
    "operands": ({"prompt": ASK, "a": 48, "b": 24, "target": 72}, False, "72"),
    "other right answers": ({"question": ASK, "answer": "Paris", "answers": ["Paris", "Lutetia"]}, False, "Paris"),
    "a gold passage": ({"prompt": [USER], "answer": "72", "context": WORKED}, True, "72"),
    "a rendered copy": ({"question": ASK, "text": f"### Q: {ASK}\n### A: 72", "ground_truth": 72}, False, "72"),
    "tests beside it": ({"prompt": ASK, "checker": f"assert solve() == 72  # {WORKED}"}, False, None),
}


def read(rows, prompts="always", **settings):
    return dataset_of(rows, prompts=prompts, **settings)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_model_sees_the_prompt_and_never_the_answer(shape):
    row, is_chat, answer = SHAPES[shape]
    (example,) = read([row]).examples
    assert tiny.tokenizer().decode(example.input_ids) == PROMPT and not example.label_count
    assert example.task == {"prompt": [USER] if is_chat else ASK, "answer": answer, "columns": row}


def test_choices_and_a_context_join_a_text_prompt_as_in_sft():
    for own in ({"answer": "B"}, {"ground_truth": "B"}):
        (example,) = read([{"context": WORKED, "question": ASK, "A": "dawn", "B": "water", **own}]).examples
        assert (example.task["prompt"], example.task["answer"]) == (f"{WORKED}\n\n{ASK}\n\nA. dawn\nB. water", "B")


def test_a_text_that_is_no_copy_joins_the_question():
    (example,) = read([{"question": ASK, "text": WORKED, "ground_truth": 72}]).examples
    assert example.task["prompt"] == f"{ASK}\n\n{WORKED}"


@pytest.mark.parametrize("row", [{"expression": "3+4", "answer": "7"}, {"numbers": [3, 8], "solution": "3 * 8"}])
def test_the_answer_is_never_taken_for_the_prompt(row):
    with pytest.raises(InputError, match="--columns prompt=COLUMN"):
        read([row])


def test_a_mark_drops_a_prompt_and_a_label_is_its_answer():
    rows = [{"prompt": ASK, "ground_truth": "72", "skip": True}, {"prompt": ASK, "label": False}]
    dataset = read(rows)
    assert list(dataset.dropped) == ["row 1: its skip is true"] and dataset.examples[0].task["answer"] == "false"


def test_named_columns_decide_and_a_misspelled_one_is_refused():
    rows = [{"mail": ASK, "answer": "no", "facts": {"total": 72}}]
    (example,) = read(rows, columns={"prompt": "mail", "response": "facts.total"}).examples
    assert (tiny.tokenizer().decode(example.input_ids), example.task["answer"]) == (PROMPT, "72")
    with pytest.raises(InputError, match="columns names 'fact'"):
        read(rows, columns={"prompt": "mail", "response": "fact"})


def test_a_prompt_is_never_cut_and_a_blank_one_is_dropped():
    rows = [{"prompt": text} for text in (ASK, " ".join(tiny.WORDS * 3), " ", ASK + " at dawn")]
    dataset = read(rows, max_length=30)
    assert [example.task["prompt"] for example in dataset.examples] == [ASK, ASK + " at dawn"]
    long, blank = dataset.dropped
    assert "row 2: max_length 30" in long and blank == "row 3: its prompt is blank" and not dataset.cut


def test_the_start_of_an_answer_is_not_dropped_silently():
    with pytest.raises(InputError, match="ends with the start of an answer"):
        read([{"prompt": [USER, {"role": "assistant", "content": "Let me think."}]}])


def test_a_changed_answer_changes_the_fingerprint():
    first, second = (read([{"prompt": ASK, "answer": x}]).examples for x in ("72", "73"))
    assert first[0].input_ids == second[0].input_ids and first.fingerprint() != second.fingerprint()


def test_distillation_completes_only_the_rows_without_an_answer():
    answered = [{"prompt": ASK, "completion": "72"}, {"messages": [USER, ANSWER]}, {"text": ASK}]
    unanswered = [{"prompt": ASK}, {"prompt": ASK, "completion": ""}, {"messages": [USER]}]
    examples = list(read([*answered, *unanswered], "unanswered").examples)
    assert examples[:3] == list(dataset_of(answered).examples)
    assert [tiny.tokenizer().decode(x.input_ids) for x in examples[3:] if x.task] == [PROMPT] * 3
    with pytest.raises(InputError, match='--columns "response=target"'):
        read([{"input": ASK, "target": 72}], "unanswered")
    with pytest.raises(InputError, match='--columns "response=target"'):
        read([{"input": ASK, "target": "72"}], "unanswered")
    with pytest.raises(InputError, match="should be text"):
        read([{"prompt": ASK, "completion": {"total": 72}}], "unanswered")


def test_distillation_notices_an_answer_that_only_a_late_row_has():
    rows = [{"input": ASK}] * 3000 + [{"input": ASK, "reward_model": {"ground_truth": 72}}]
    with pytest.raises(InputError, match=r"3,?001.*leaves out 'reward_model'"):
        read(rows, "unanswered")


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": ASK, "email": WORKED},
        {"question": ASK, "reply": "72"},
        {"question": ASK, "sql": "SELECT 72"},
        {"input": ASK, "target": "72"},
        {"prompt": [USER], "context": WORKED},
    ],
)
def test_distillation_loses_no_column_that_may_be_part_of_the_task(row):
    name, value = list(row.items())[1]
    with pytest.raises(InputError, match=f"leaves out '{name}'.*response={name}.*context={name}.*ignore={name}"):
        read([row], "unanswered")
    answered, longer, bare = (
        read([row], "unanswered", columns={use: name}).examples[0] for use in ("response", "context", "ignore")
    )
    decode = tiny.tokenizer().decode
    assert answered.task is None and decode(answered.input_ids).startswith(PROMPT + value)
    assert longer.task and value in decode(longer.input_ids) and decode(bare.input_ids) == PROMPT


def test_distillation_names_the_other_columns_of_its_prompts():
    assert "columns not used: category." in read([{"prompt": ASK, "category": "sea"}], "unanswered").remarks()
