"""What a row marks as not to be trained is not, and a mark that cannot be honoured is refused."""

import json
import re

import pytest

from anytune import InputError
from tests.data.labelling import WEATHER, chat, dataset_of, marked, tokens_of

GOOD = chat("7 times 8?", "It is 56.")
CALL = json.dumps({"name": "weather", "arguments": {"port": "Oslo"}})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        *(("label", *values) for values in [(True, False), ("TRUE", "FALSE"), (1, 0), (1, -1), ("good", "bad")]),
        *[("kto_tag", True, False), ("is_correct", "yes", "no"), ("weight", 1.0, 0.0), ("rejected", False, True)],
    ],
)
@pytest.mark.parametrize("row", [chat("6 times 9?", "Go away."), {"prompt": "6 times 9?", "completion": "Go away."}])
def test_a_row_that_is_marked_bad_is_dropped_and_counted(row, name, good, bad):
    rows = [row | {name: bad}, GOOD | {name: good}]
    assert tokens_of(rows) == tokens_of([GOOD])
    (dropped,) = dataset_of(rows).dropped
    assert dropped.startswith(f"row 1: its {name} is {str(bad).lower()}")
    assert len(tokens_of(rows, columns={"ignore": name})) == 2


def test_a_false_label_drops_its_row_among_labels_of_other_kinds_too():
    assert len(tokens_of([chat("q", f"answer {x}") | {"label": x} for x in ("true", "unsure", "false")])) == 2


def test_false_is_a_verdict_even_on_answers_of_one_word_and_so_is_0_beside_a_stray_label():
    rows = [{"prompt": f"q{x}", "completion": ["Yes", "No"][x % 2], "label": x % 2 == 0} for x in range(4)]
    assert len(tokens_of(rows)) == 2
    assert len(tokens_of([GOOD | {"label": x} for x in ("1", "0", "?")])) == 2


def test_a_label_that_is_a_class_drops_nothing():
    assert len(tokens_of([chat(f"q{x}", "a long answer") | {"label": x} for x in range(3)])) == 3
    assert (
        len(tokens_of([{"prompt": f"q{x}", "response": ["no", "yes"][x % 2], "label": x % 2} for x in range(4)])) == 4
    )
    assert dataset_of([GOOD | {"label": "sums", "weight": 1}]).remarks() == ["columns not used: label."]
    named = {"prompt": "text", "response": "label"}
    assert marked({"text": "a", "label": False}, columns=named) == marked(chat("a", "false"))


@pytest.mark.parametrize("blank", ["", " \n", None, "\u200b", "#N/A", " #DIV/0! ", "#WERT!"])
def test_blank_answers_and_spreadsheet_errors_are_dropped_and_counted(blank):
    rows = [
        GOOD,
        {"question": "a", "answer": blank},
        chat("a", "b", "c", {"content": blank}),
        chat("a") | {"answer": blank},
    ]
    assert tokens_of(rows) == tokens_of([GOOD]) and len(dataset_of(rows).dropped) == 3
    assert len(dataset_of([{"q": "a", "a": blank}], columns={"prompt": "q", "response": "It is {a}."}).dropped) == 1


def test_an_error_in_a_prompt_drops_the_row_but_one_in_an_unused_column_does_not():
    row = {"question": "a", "answer": "b"}
    assert tokens_of([row | {"context": "#REF!"}, row | {"id": "#REF!"}]) == tokens_of([row])


def test_blank_answers_can_be_asked_for():
    assert marked(chat("a", ""), blank_answers="train").endswith("assistant\n[<|end|>]\n")
    assert marked(chat("a", "#N/A"), blank_answers="train").endswith("[#N/A<|end|>]\n")


@pytest.mark.parametrize(
    "mark", [{"loss_scale": 0.0}, {"loss": False}, {"training": "false"}, {"masked": True}, {"label": False}]
)
def test_a_turn_that_is_marked_is_context(mark):
    row = chat("a", {"content": "wrong", **mark}, "again", {"content": "right", "loss_scale": 1})
    assert marked(row) == marked(chat("a", "wrong", "again", "right"), train_on="last")


def detail(*ranges):
    return [{"begin_offset": start, "end_offset": end, "train": trains} for start, end, trains in ranges]


def parts(*pieces):
    return [{"type": "text", "text": text, "train": trains} for text, trains in pieces]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ({"content": "54.\n56.", "train_detail": detail((0, 3, False), (4, 6, True))}, "54.\n[56.<|end|>]"),
        ({"content": "54.\n56.", "train_detail": json.dumps(detail((4, 99, True)))}, "54.\n[56.<|end|>]"),
        ({"content": parts(("54.\n", False), ("56.", True))}, "54.\n[56.<|end|>]"),
        ({"content": [{"text": "54.\n56.", "train_detail": detail((4, 6, True))}]}, "54.\n[56.<|end|>]"),
        ({"content": parts(("56.", True), ("\n54.", False))}, "[56.]\n54.<|end|>"),
        ({"content": parts(("<think>hm</think>", False), ("56.", True))}, "<think>hm</think>[56.<|end|>]"),
    ],
)
def test_a_stretch_of_an_answer_can_be_masked(answer, expected):
    assert marked(chat("a", answer)).endswith(f"assistant\n{expected}\n")


def test_a_mask_on_a_call_or_on_the_text_before_it_does_not_change_the_rendering():
    def shown(text_trains, call_trains):
        said = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "Wait.", "loss": text_trains},
            {"role": "tool_call", "content": CALL, "loss": call_trains},
        ]
        return marked({"messages": said, "tools": [WEATHER]}, name="chatml").rpartition("assistant\n")[2]

    call = f"<tool_call>\n{CALL}\n</tool_call><|im_end|>"
    assert shown(True, True) == f"[Wait.\n{call}]\n"
    assert shown(True, False) == f"[Wait.]\n{call}\n"
    assert shown(False, True) in (f"Wait.[\n{call}]\n", f"Wait.\n[{call}]\n")


def test_where_all_turns_train_a_question_can_be_masked_too():
    shown = marked(chat({"content": "secret", "train": False}, "b", "open", "d"), train_on="all")
    trained = "".join(re.findall(r"\[(.*?)\]", shown, re.DOTALL))
    assert "open" in trained and "secret" not in trained and "secret" in shown


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("a", {"content": "b", "loss_scale": 2.0}), "turn 2, the loss_scale is 2.0"),
        (chat("a", {"content": [{"type": "text", "text": "b", "weight": 0.5}]}), "the weight is 0.5"),
        (GOOD | {"loss_mask": [0, 1]}, "'loss_mask' seems to say what trains"),
        (GOOD | {"loss_scale": "last_round"}, "the loss_scale is 'last_round'"),
        (GOOD | {"chat_template_kwargs": {"enable_thinking": False}}, "--template-args"),
        ({"input_ids": [5, 6], "target_mask": [0, 1]}, "'target_mask' may say which tokens train"),
        (GOOD | {"sample_weight": 3}, "the sample_weight is 3.*ignore=sample_weight"),
        (chat("a", {"content": "b", "token_mask": [0]}), "'token_mask' seems to say what trains"),
        (chat({"content": "a", "train": True}, "b"), "a user turn is marked to be trained. Pass --train-on all"),
        (chat("a", {"content": "abc", "train_detail": detail((0, 1, True), (1, 2, False))}), "overlap"),
        (chat("a", {"content": "abc", "train_detail": detail((5, 6, True))}), "outside the turn's 3 characters"),
        (chat("a", {"content": "abc", "train_detail": [{"train": True}]}), "with 'begin_offset'"),
        (chat("a", {"content": parts(("<think>h", False), ("m</think>b", True))}), "only a part of its reasoning"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mark_that_cannot_be_honoured_is_refused_by_name(row, cause):
    with pytest.raises(InputError, match=f"^row 1: .*{cause}"):
        dataset_of([row])
