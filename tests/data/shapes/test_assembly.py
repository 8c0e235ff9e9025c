"""A column that carries the task is used, or the file is refused with its cause. Metadata changes nothing."""

import csv
import json

import pytest

from anytune import InputError
from anytune.recipe.files import make_recipe
from tests.data.labelling import chat, dataset_of, marked, tokens_of

SHOP, ASK, REPLY = "The north shop closes at five.", "When does it close?", "At five."
WORKED = "Ten twelves are 120, and two more make 144."
GRAINS = ["Pear", "Leek", "Rye", "Plum"]
WHICH = "Which is a grain?\n\nA. Pear\nB. Leek\nC. Rye\nD. Plum"
METADATA = {
    "id": 7,
    "uuid": "9f3c-11",
    "context_id": "c 12",
    "createdAt": "2026-01-05 10:00",
    "n_tokens": 31,
    "": 0,
    "source": "a survey of the shops in town",
    "url": "https://example.org/a",
    "license": "CC BY 4.0",
    "lang": "en",
    "title": "Opening hours of the north shop",
    "notes": "checked twice by a second model",
    "score": 0.93,
    "meta": {"about": "a long remark on where this row came from"},
    "document": "hours.pdf",
    "author": "A Writer",
}


def columns(text):
    return make_recipe(None, {"columns": text}).columns


def thought(reasoning, answer):
    return {"content": answer, "reasoning_content": reasoning}


@pytest.mark.parametrize(
    "name", ["context", "Passage", "article", "document", "background", "schema", "text", "dialog"]
)
def test_a_context_comes_before_the_question(name):
    assert marked({"question": ASK, name: SHOP, "answer": REPLY}) == marked(chat(f"{SHOP}\n\n{ASK}", REPLY))


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": "Add", "input": "2", "response": "3"}, "Add\n\n2", "3"),
        ({"question": "Sort", "input": [2, 1], "output": "1 2"}, "Sort\n\n[2, 1]", "1 2"),
        ({"instruction": "Add 2 to", "input": "2", "output": "4"}, "Add 2 to\n\n2", "4"),
        ({"instruction": "Say", "context": SHOP, "input": ASK, "output": REPLY}, f"Say\n\n{SHOP}\n\n{ASK}", REPLY),
        ({"instruction": "Say", "context": SHOP, "question": ASK, "answer": REPLY}, f"Say\n\n{SHOP}\n\n{ASK}", REPLY),
        (
            {"contexts": [SHOP, "It is small."], "query": ASK, "answer": REPLY},
            f"{SHOP}\n\nIt is small.\n\n{ASK}",
            REPLY,
        ),
        ({"context": "", "question": ASK, "answer": REPLY}, ASK, REPLY),
        # What the prompt has already is not written twice.
        ({"prompt": f"{SHOP} {ASK}", "context": SHOP, "question": ASK, "completion": REPLY}, f"{SHOP} {ASK}", REPLY),
        ({"instruction": ASK, "output": REPLY, "text": f"Q: {ASK} A: {REPLY}", "prompt": f"Q: {ASK}"}, ASK, REPLY),
        (
            {"context": SHOP, "question": ASK, "answers": {"text": ["five", "5"], "answer_start": [25, 25]}},
            None,
            "five",
        ),
        ({"context": SHOP, "question": ASK, "answers": [{"text": "five", "answer_start": 25}]}, None, "five"),
        ({"context": SHOP, "question": ASK, "answers": "{'text': ['five'], 'answer_start': [25]}"}, None, "five"),
        ({"problem": "12 * 12?", "solution": WORKED, "answer": 144}, "12 * 12?", WORKED),
        ({"problem": "12 * 12?", "solution": "Add 24 to 120.", "answer": "144"}, "12 * 12?", "Add 24 to 120.\n\n144"),
        ({"problem": "12 * 12?", "solution": "", "answer": "144"}, "12 * 12?", "144"),
        ({"question": "12 * 12?", "rationale": WORKED, "answer": "144"}, "12 * 12?", thought(WORKED, "144")),
        ({"Question": "12 * 12?", "Complex_CoT": WORKED, "Response": "144"}, "12 * 12?", thought(WORKED, "144")),
        ({"question": "12 * 12?", "explanation": WORKED, "response": WORKED}, "12 * 12?", WORKED),
    ],
)
def test_columns_that_carry_the_task(row, prompt, answer):
    assert marked(row) == marked(chat(prompt or f"{SHOP}\n\n{ASK}", answer))


@pytest.mark.parametrize("row", [{"question": ASK, "answer": REPLY}, chat(ASK, REPLY), {"text": SHOP}])
def test_metadata_changes_nothing(row):
    described = {} if "text" in row else {"category": "opening hours", "level": 2, "options": {"temperature": 1}}
    assert tokens_of([row | METADATA | described]) == tokens_of([row])


@pytest.mark.parametrize(
    ("given", "answer"),
    [
        ({"choices": GRAINS, "answer": "C"}, "C"),
        ({"options": json.dumps(GRAINS), "answer": "Rye", "label": 0}, "Rye"),
        ({"options": dict(zip("ABCD", GRAINS, strict=True)), "answer_idx": "C"}, "C"),
        ({"choices": {"text": GRAINS, "label": list("ABCD")}, "answerKey": "C"}, "C"),
        ({"choices": [{"label": x, "text": y} for x, y in zip("ABCD", GRAINS, strict=True)], "answerKey": "C"}, "C"),
        ({"choices": "['Pear' 'Leek' 'Rye'\n 'Plum']", "answer": "C"}, "C"),
        ({"answers": GRAINS, "correct_answer": "Rye"}, "Rye"),
        ({f"Answer {x}": y for x, y in zip("ABCD", GRAINS, strict=True)} | {"answer": "C"}, "C"),
        ({"options": WHICH.splitlines()[2:], "correct": "C"}, "C"),
        (dict(zip("ABCD", GRAINS, strict=True)) | {"answer": "C"}, "C"),
        ({f"option_{x}": y for x, y in enumerate(GRAINS, 1)} | {"label": "Rye"}, "Rye"),
    ],
)
def test_choices_are_in_the_prompt(given, answer):
    assert marked({"question": "Which is a grain?", **given}) == marked(chat(WHICH, answer))


def test_a_single_word_is_a_context_where_other_rows_have_more():
    rows = [{"instruction": "Rate", "text": text, "output": "good"} for text in ("Great", "Fresh bread")]
    assert tokens_of(rows) == tokens_of([chat("Rate\n\nGreat", "good"), chat("Rate\n\nFresh bread", "good")])


def test_choices_that_the_prompt_lists_are_not_listed_again():
    assert marked({"question": WHICH, "choices": GRAINS, "answer": "C"}) == marked(chat(WHICH, "C"))


def numbered(*answers, choices=GRAINS):
    return [{"question": "Which is a grain?", "choices": choices, "answer": answer} for answer in answers]


def test_the_rows_show_whether_choices_count_from_0_or_from_1():
    assert tokens_of(numbered(2, 0)) == tokens_of([chat(WHICH, "C. Rye"), chat(WHICH, "A. Pear")])
    assert tokens_of(numbered("3", "4")) == tokens_of([chat(WHICH, "C. Rye"), chat(WHICH, "D. Plum")])
    assert tokens_of(numbered(2, 9, choices=[9, 2]))[0] == tokens_of([chat("Which is a grain?\n\nA. 9\nB. 2", "2")])[0]
    with pytest.raises(InputError, match="row 1: 'answer' is 2, which may mean 'Rye' or 'Leek'"):
        dataset_of(numbered(2, 1))
    assert marked(numbered(2)[0], columns=columns("first_choice=0")) == marked(chat(WHICH, "C. Rye"))
    assert marked(numbered(2)[0], columns=columns("first_choice=1")) == marked(chat(WHICH, "B. Leek"))
    with pytest.raises(InputError, match="row 2: 'answer' is 4, which fits no choice"):
        dataset_of(numbered(0, 4))


def test_an_answer_beside_a_chat_is_its_last_turn_and_the_chat_is_context():
    row = chat("Hello", "Hi", ASK) | {"reasoning": "Look it up.", "answer": REPLY, "model": "teacher"}
    expected = marked(chat("Hello", "Hi", ASK, thought("Look it up.", REPLY)), train_on="last")
    assert marked(row) == expected
    assert (
        marked({"history": row["messages"][:2], "question": ASK, "reasoning": "Look it up.", "answer": REPLY})
        == expected
    )
    assert marked(chat(ASK) | {"context": SHOP, "label": 5}) == marked(chat(f"{SHOP}\n\n{ASK}", "5"))


def test_a_whole_chat_takes_a_context_and_reasoning_but_no_copy_of_itself():
    expected = marked(chat(f"{SHOP}\n\n{ASK}", thought("Look it up.", REPLY)))
    assert marked(chat(ASK, REPLY) | {"documents": [SHOP], "reasoning": "Look it up."}) == expected
    assert marked(chat({"content": ASK, "context": SHOP}, thought("Look it up.", REPLY))) == expected
    assert marked(chat(SHOP, WORKED) | {"problem": SHOP, "solution": WORKED, "answer": 144}) == marked(
        chat(SHOP, WORKED)
    )


def test_two_system_prompts_are_refused():
    row = {"system": "Be brief.", "messages": [{"role": "system", "content": "Rhyme."}, *chat("a", "b")["messages"]]}
    with pytest.raises(InputError, match="'system' has another system prompt"):
        dataset_of([row])
    assert marked(row, columns=columns("ignore=system")) == marked(chat("a", "b"), system="Rhyme.")


def test_columns_can_name_a_context_or_leave_one_out():
    row = {"question": ASK, "context": SHOP, "hint": "It is north.", "answer": REPLY}
    assert marked(row, columns=columns("ignore=Context,hint")) == marked(chat(ASK, REPLY))
    assert marked(row, columns=columns("prompt=question,response=answer")) == marked(chat(ASK, REPLY))
    assert marked(row, columns=columns("context=hint")) == marked(chat(f"It is north.\n\n{SHOP}\n\n{ASK}", REPLY))
    with pytest.raises(InputError, match="columns ignores 'contxt', which no row has"):
        dataset_of([row], columns=columns("ignore=contxt"))


def test_a_template_takes_its_first_alternative_that_is_filled():
    named = columns("prompt={q}: {more}{|}{q}?,response=a")
    rows = [{"q": "x", "more": "y", "a": "z"}, {"q": "x", "more": " ", "a": "z"}, {"q": "x", "a": "z"}]
    assert tokens_of(rows, columns=named) == tokens_of([chat("x: y", "z"), chat("x?", "z"), chat("x?", "z")])


@pytest.mark.parametrize(
    "beside", [{"category": "billing"}, {"label": 0}, {"Label_ID": 3}, {"team": "billing"}, {"urgent": True}, {"y": 1}]
)
def test_a_text_beside_a_label_is_no_plain_text_unless_that_is_asked_for(beside):
    row, (name,) = {"id": 5, "text": SHOP, **beside}, beside
    with pytest.raises(InputError, match=f"'text' stands beside '{name}'.*\"text=text\""):
        dataset_of([row])
    assert tokens_of([row], columns=columns("text=text")) == tokens_of([{"text": SHOP}])


def test_classify_reads_a_text_and_its_label(tmp_path):
    rows = [[SHOP, "hours", 0], ["I was charged twice", "billing", 1]]
    expected = tokens_of([chat(text, label) for text, label, _ in rows])
    for header in (["text", "category", "id"], ["Sentence", "label_text", "label"], ["review", "team", "row_id"]):
        with (tmp_path / "tickets.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        assert tokens_of([tmp_path / "tickets.csv"], classify=True) == expected
    assert tokens_of([chat("a", "b")], classify=True) == tokens_of([chat("a", "b")])
    assert make_recipe("classify", {}).classify
    with pytest.raises(InputError, match="stands beside 'intent', 'sentiment'"):
        dataset_of([{"text": SHOP, "intent": "hours", "sentiment": "calm"}], classify=True)


@pytest.mark.parametrize("row", [{"text": ASK, "role": "prompter"}, {"content": ASK, "role": "user", "chat_id": 1}])
def test_one_message_to_a_row_is_refused(row):
    with pytest.raises(InputError, match=r"one message of a chat.*under 'messages'") as caught:
        dataset_of([row], classify=True)
    assert "--columns" not in str(caught.value)


@pytest.mark.parametrize(
    "beside",
    [
        {"text": f"<s>[INST] {ASK.lower()} [/INST] {REPLY}</s>"},
        {"conversation": f"User: {ASK}\nAssistant: {REPLY}"},
        {"document": json.dumps({"q": ASK, "a": REPLY})},
        {"text": f"Answer: {REPLY}"},
        *({"reasoning": "off"}, {"thinking": False}, {"steps": 2}, {"solution": True}, {"table": "Table 3"}),
        *({"document": "Annual Report 2023.pdf"}, {"options": "temperature=0.2, top_p=0.9"}, {"a": 0, "b": 1}),
    ],
)
def test_a_copy_a_switch_or_a_reference_stays_out_of_the_chat(beside):
    assert marked({"question": ASK, "answer": REPLY} | beside) == marked(chat(ASK, REPLY))


def test_human_as_a_label_or_a_source_is_no_role():
    assert marked({"text": SHOP, "label": "human"}, classify=True) == marked(chat(SHOP, "human"))
    assert marked({"text": SHOP, "source": "human"}) == marked({"text": SHOP})


def test_a_blank_instruction_and_a_rendered_copy():
    row = {"instruction": "", "input": ASK, "output": REPLY, "text": f"### Input: {ASK} ### Response: {REPLY}"}
    assert marked(row) == marked(chat(ASK, REPLY))


def test_scores_and_a_remark_on_one_row_are_harmless():
    rows = [{"prompt": f"q{x // 2}", "response": f"a{x}", "helpfulness": x % 5} for x in range(20)]
    rows[0]["issue"] = "The reviewer thought this was too short."
    assert len(tokens_of(rows)) == 20
    assert len(tokens_of([{"text": SHOP, "views": x, "quality": x / 7} for x in (1200, 45, 300)])) == 3


def test_a_column_that_starts_late_in_a_file_is_judged_too():
    rows = [{"question": f"q{x}", "answer": "a"} for x in range(300)]
    with pytest.raises(InputError, match=r"row 301: .* may depend on 'leaflet'"):
        dataset_of([*rows, *(row | {"leaflet": SHOP} for row in rows[:40])])


def test_choices_keep_their_letters_and_an_answer_must_name_one():
    row = {"question": "q", "A": "x", "B": "y", "C": "", "D": "z", "answer": "D"}
    assert marked(row) == marked(chat("q\n\nA. x\nB. y\nD. z", "D"))
    row = {"question": "q", "choice1": "x", "choice2": "y", "label": "choice2"}
    assert marked(row) == marked(chat("q\n\nA. x\nB. y", "B. y"))
    assert marked(chat("Which is a grain?", "C") | {"choices": GRAINS}) == marked(chat(WHICH, "C"))
    with pytest.raises(InputError, match="'answer' is E, but the choices end at D"):
        dataset_of([{"question": "q", "choices": GRAINS, "answer": "E"}])
    with pytest.raises(InputError, match="'answers' has 'correct'"):
        dataset_of([{"question": "q", "answers": [{"text": "x", "correct": False}, {"text": "y", "correct": True}]}])


def test_a_rendered_text_may_keep_the_columns_that_it_was_made_from():
    text = f"Customer: {ASK} Shop: {SHOP}"
    assert tokens_of([{"text": text, "customer": ASK, "shop": SHOP}]) == tokens_of([{"text": text}])
