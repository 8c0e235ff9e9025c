"""Advice is given only if it reads the rows, and what it then trains is the answer."""

import re
import shlex

import pytest

from anytune import InputError
from anytune.recipe.files import make_recipe
from tests.data.labelling import chat, dataset_of, tokens_of

ASK, GOOD, BAD, SHOP = "When does the bakery open?", "It opens at seven.", "Go away.", "The bakery is open from 7 to 5."
ASKED, (_, RIGHT), WRONG = chat(ASK)["messages"], chat(ASK, GOOD)["messages"], chat(ASK, BAD)["messages"][1]


def refusal(rows):
    """The message, and the columns of each flag in it, as a shell would pass them."""
    with pytest.raises(InputError) as caught:
        dataset_of(rows)
    quoted = re.findall(r"""--columns ("[^"]*"|'[^']*')""", message := str(caught.value))
    return message, [make_recipe(None, {"columns": shlex.split(text)[0]}).columns for text in quoted]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"ticket": "T-1042", "ref": "a81f3c", "mail": ASK, "reply": GOOD}, ASK, GOOD),
        ({"qid": "q17", "reply": GOOD, "request": ASK, "created": "2026-01-05"}, ASK, GOOD),
        ({"url": "https://example.org/1", "article": SHOP, "highlights": GOOD}, SHOP, GOOD),
        ({"premise": SHOP, "hypothesis": GOOD, "label": "true"}, f"{SHOP}\n\n{GOOD}", "true"),
        ({"id": 1, "translation": {"en": ASK, "fr": "Quand ouvre-t-elle ?"}}, ASK, "Quand ouvre-t-elle ?"),
        ({"question": ASK, "context": [SHOP], "long_answer": GOOD}, f"{SHOP}\n\n{ASK}", GOOD),
        ({"ctx": ASK, "endings": ["7", "9"], "label": "A"}, f"{ASK}\n\nA. 7\nB. 9", "A"),
        ({"source": ASK, "target": GOOD}, ASK, GOOD),
        ({"text": SHOP, "summary": GOOD}, SHOP, GOOD),
        ({"dialogue": SHOP, "summary": GOOD}, SHOP, GOOD),
        ({"log": [{"who": "user", "said": ASK}, {"who": "bot", "said": GOOD}]}, ASK, GOOD),
        ({"$(ask) `me`": ASK, "reply": GOOD}, ASK, GOOD),
    ],
)
def test_the_advice_for_unknown_columns_trains_the_answer(row, prompt, answer):
    message, (columns, *_) = refusal([row])
    assert tokens_of([row], columns=columns) == tokens_of([chat(prompt, answer)])
    assert not re.search(r'"[^"]*[$`][^"]*"', message)


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a81f3c", "key": "k-22"},
        {"mail": ASK, "draft_reply": BAD, "final_reply": GOOD},
        {"first": ASK, "second": GOOD, "third": SHOP},
        {"log": [{"role": "user"}], "id": 1},
    ],
)
def test_without_a_clear_prompt_and_answer_the_columns_are_only_listed(row):
    message, flags = refusal([row])
    assert flags == [] and all(f"'{name}'" in message for name in row)


def test_advice_that_fails_on_later_rows_is_not_given():
    assert refusal([{"mail": ASK, "reply": GOOD}, *[{"mail": None, "reply": GOOD}] * 3])[1] == []


@pytest.mark.parametrize(
    ("rows", "prompts"),
    [
        ([{"question": ASK, "leaflet": SHOP, "answer": GOOD}] * 70, [f"{SHOP}\n\n{ASK}"] * 70),
        (
            [{"question": ASK, "shop": x, "answer": f"{x} at 7"} for x in ("east", "west")],
            [f"east\n\n{ASK}", f"west\n\n{ASK}"],
        ),
        ([chat(ASK, GOOD) | {"instruction": SHOP}], [f"{SHOP}\n\n{ASK}"]),
    ],
)
def test_an_unknown_column_that_answers_may_depend_on_is_refused_with_both_ways_on(rows, prompts):
    message, (using, ignoring) = refusal(rows)
    answers = [row.get("answer", GOOD) for row in rows]
    assert "may depend on" in message
    assert tokens_of(rows, columns=using) == tokens_of(list(map(chat, prompts, answers)))
    assert tokens_of(rows, columns=ignoring) == tokens_of([chat(ASK, answer) for answer in answers])


@pytest.mark.parametrize("name", ["tweet", "comment", "title", "target_language"])
def test_the_input_of_a_fixed_question_is_missed_whatever_its_name_and_its_classes(name):
    rows = [
        {"instruction": "Rate", name: "nice " + "o" * x, "output": "bad" if x % 5 == 4 else "good"} for x in range(20)
    ]
    assert refusal(rows)[1] == [{"context": name}, {"ignore": name}]


def test_reasoning_is_not_offered_as_context_nor_one_of_several_answers_as_the_answer():
    assert refusal([{"question": ASK, "cot_content": SHOP, "answer": GOOD}])[1][0] == {"reasoning": "cot_content"}
    assert refusal([{"prompt": ASK, "response_a": BAD, "response_b": GOOD, "label": "b"}])[1] == []
    assert refusal([{"sentence": SHOP, "option1": "x", "option2": "y", "answer": "1"}])[1] == []
    assert refusal([{"question": ASK, "response": BAD, "ground_truth": "7 am"}])[1][0] == {"response": "ground_truth"}


def test_a_second_answer_or_a_further_question_is_not_passed_over():
    row = {"question": ASK, "answer": "7", "long_answer": SHOP}
    assert tokens_of([row], columns=refusal([row])[1][0]) == tokens_of([chat(ASK, SHOP)])
    row = chat("Hello", "Hi") | {"question": ASK, "answer": GOOD}
    assert tokens_of([row], columns=refusal([row])[1][0]) == tokens_of(
        [chat("Hello", "Hi", ASK, GOOD)], train_on="last"
    )
