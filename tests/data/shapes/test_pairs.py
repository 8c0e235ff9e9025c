"""Preference pairs and labelled answers, in the shapes that people have."""

import json

import pandas as pd
import pytest

from anytune import InputError
from anytune.data.dataset import hold_out
from anytune.recipe.objectives import OBJECTIVES
from tests import tiny
from tests.data.labelling import FORGETFUL, chat, dataset_of, shown, tokens_of, tool_chat

ASK, GOOD, BAD = "When does the bakery open?", "It opens at seven.", "Go away."
ASKED, (_, RIGHT), WRONG = chat(ASK)["messages"], chat(ASK, GOOD)["messages"], chat(ASK, BAD)["messages"][1]
HH = f"\n\nHuman: {ASK}\n\nAssistant:"
PAIR = {"prompt": ASK, "chosen": GOOD, "rejected": BAD}
SHAPES = {
    "text": PAIR,
    "Orca": {"system": "", "question": ASK, "rejected": BAD, "chosen": GOOD, "rejected_model": "small"},
    "messages": {"prompt": ASKED, "chosen": [RIGHT], "rejected": [WRONG]},
    "whole chats": {"chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WRONG]},
    "whole chats with their prompt": {"prompt": ASKED, "chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WRONG]},
    "UltraFeedback": chat(ASK, GOOD)
    | {"prompt": ASK, "prompt_id": "a81f3c", "chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WRONG]}
    | {"score_chosen": 8.0, "score_rejected": 1.0},
    "HH-RLHF": {"chosen": f"{HH} {GOOD}", "rejected": f"{HH} {BAD}"},
    "HH-RLHF, cut": {"prompt": HH, "chosen": f" {GOOD}", "rejected": f" {BAD}"},
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": ASK}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "LLaMA-Factory's Alpaca": {"instruction": ASK, "input": "", "chosen": GOOD, "rejected": BAD},
    "OpenAI": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [RIGHT],
        "non_preferred_output": [WRONG],
    },
    "ms-swift": chat(ASK, GOOD) | {"rejected_response": BAD},
    "ms-swift's chats": chat(ASK, GOOD) | {"rejected_messages": [*ASKED, WRONG]},
    "Stack Exchange": {"qid": 7, "question": ASK, "response_j": GOOD, "response_k": BAD},
    "a sheet's headings": {"Question": ASK, "Bad answer": BAD, "Good answer": GOOD},
}


def read(rows, objective="auto", **settings):
    return dataset_of(rows, feedback=OBJECTIVES[objective].feedback, **settings)


def texts(rows, **settings):
    return [shown(example, tiny.tokenizer()) for example in read(rows, **settings).examples]


def judged(dataset):
    return [(x.input_ids, x.labels, x.extras.get("preferred")) for x in dataset.examples]


@pytest.fixture
def expected():
    return [(*tokens, answer == GOOD) for answer in (GOOD, BAD) for tokens in tokens_of([chat(ASK, answer)])]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_both_answers_and_sft_the_chosen_one(shape, expected):
    dataset = read([SHAPES[shape]])
    assert dataset.feedback == "pairs" and judged(dataset) == expected
    assert judged(read([SHAPES[shape]], "sft")) == [(*expected[0][:2], None)]


@pytest.mark.parametrize("ending", ["csv", "xlsx", "parquet"])
def test_every_shape_reads_the_same_once_pandas_has_saved_it(ending, expected, tmp_path):
    for number, (shape, row) in enumerate(SHAPES.items()):
        file, frame = tmp_path / f"{number}.{ending}", pd.DataFrame([row])
        getattr(frame, f"to_{ending.replace('xlsx', 'excel')}")(file, index=False)
        assert judged(read([file])) == expected, shape


def test_what_data_prints_as_json_trains_as_it_is(model_folder, tmp_path, output_of):
    votes = [chat(ASK, GOOD) | {"label": True}, chat(ASK, BAD) | {"label": False}]
    for rows, keys in (([PAIR], {"chosen", "rejected"}), (votes, {"input_ids", "labels", "label"})):
        arguments = "data", tiny.write_jsonl(tmp_path / "rows.jsonl", rows), "--model", model_folder()
        lines = list(map(json.loads, output_of(*arguments, "--json").splitlines()))
        assert lines[0].keys() == keys and judged(read(lines)) == judged(read(rows))
        assert f"[[{GOOD}<|end|>]]" in (printed := output_of(*arguments)) and f"[[{BAD}<|end|>]]" in printed
        assert BAD not in output_of(*arguments, "--objective", "sft")


def test_named_columns_and_the_advice_that_names_them(expected):
    row = {"mail": ASK, "a": {"text": GOOD}, "b": BAD}
    assert judged(read([row], columns={"prompt": "mail", "chosen": "a.text", "rejected": "{b}"})) == expected
    with pytest.raises(InputError, match=r'preference pairs.*--columns "prompt=mail"'):
        read([row := {"mail": ASK, "bad_answer": BAD, "good_answer": GOOD}])
    assert judged(read([row], columns={"prompt": "mail"})) == expected
    # To name one answer is to train that one.
    assert judged(read([PAIR], columns={"response": "chosen"})) == [(*expected[0][:2], None)]


def test_only_the_turns_after_the_common_start_are_judged():
    start = (
        "<|start|>user\na<|end|>\n<|start|>assistant\n{}\n<|start|>user\nc<|end|>\n<|start|>assistant\n[{}<|end|>]\n"
    )
    both = [start.format("b<|end|>", answer) for answer in "de"]
    assert texts([{"chosen": chat(*"abcd")["messages"], "rejected": chat(*"abce")["messages"]}]) == both
    assert texts([{"instruction": "c", "history": [["a", "b"]], "chosen": "d", "rejected": "e"}]) == both
    assert texts([chat(*"abcd") | {"label": True}, chat(*"abce") | {"label": False}]) == both
    forked = texts([{"chosen": chat(*"abcd")["messages"], "rejected": chat(*"axce")["messages"]}])
    assert forked == [start.format("[b<|end|>]", "d"), start.format("[x<|end|>]", "e")]


def test_a_pair_may_prefer_a_tool_call():
    asked, call, *_ = (row := tool_chat())["messages"]
    pair = {"messages": [asked], "tools": row["tools"], "chosen": call, "rejected": BAD}
    chosen, rejected = texts([pair], name="chatml")
    assert "Oslo" in chosen.rpartition("assistant\n[")[2] and "Tells the weather" in rejected and "Oslo" not in rejected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"chosen": [*ASKED, RIGHT], "rejected": chat("Why?", BAD)["messages"]}, "different prompts, from turn 1"),
        ({"chosen": [{"role": "system", "content": "s"}, *ASKED, RIGHT], "rejected": [*ASKED, WRONG]}, "different"),
        ({"chosen": chat(*"abcd")["messages"], "rejected": chat(*"axyd")["messages"]}, "different prompts"),
        ({"chosen": f"{HH} {GOOD}", "rejected": f"\n\nHuman: Why?\n\nAssistant: {BAD}"}, "different prompts"),
        ({"prompt": chat("Why?")["messages"], "chosen": [*ASKED, RIGHT], "rejected": [*ASKED, WRONG]}, "another"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "Give the prompt a column"),
        ({"chosen": ASKED, "rejected": [*ASKED, WRONG]}, "no answer to judge"),
        (
            {x: {"input_ids": [y, 6, 9], "labels": [-100, -100, 9]} for x, y in [("chosen", 4), ("rejected", 7)]},
            "differ",
        ),
        (PAIR | {"image": "shop.png"}, "text alone"),
        ({"prompt": ASK, "response_a": BAD, "response_b": GOOD, "winner": "b"}, "in a column 'chosen'"),
        (chat(ASK, GOOD), "no rejected answer"),
    ],
)
def test_a_row_that_is_no_sound_pair_is_refused_or_skipped_whole(row, cause, expected):
    with pytest.raises(InputError, match=cause):
        read([row, PAIR])
    dataset = read([PAIR, row, PAIR], skip_bad_rows=True)
    assert judged(dataset) == expected * 2 and len(dataset.skipped) == 1


def test_a_fault_in_either_answer_takes_its_whole_pair(expected):
    reasoned = [{"role": "assistant", "content": "b", "reasoning_content": "hm"}, *chat("c", "d")["messages"]]
    rows = [{"chosen": chat(*"axce")["messages"], "rejected": [*chat("a")["messages"], *reasoned]}, PAIR]
    dataset = read(rows, tokenizer=tiny.tokenizer(FORGETFUL), skip_bad_rows=True)
    assert judged(dataset) == expected and "--train-on last" in next(iter(dataset.skipped))


def test_equal_blank_and_cut_off_answers_are_dropped_and_counted():
    long = " ".join(tiny.WORDS * 5)
    rows = [
        *[PAIR] * 3,
        PAIR | {"rejected": GOOD},
        PAIR | {"chosen": f"{long} a", "rejected": f"{long} b"},
        PAIR | {"rejected": " "},
        PAIR | {"chosen": "#N/A"},
        PAIR | {"prompt": long},
        PAIR | {"chosen": long, "rejected": f"a {long}"},
    ]
    dataset = read(rows, max_length=60)
    causes = "are equal", "equal once it is cut to 60", "is blank", "spreadsheet error", "cuts off all"
    assert all(cause in line for cause, line in zip(causes, dataset.dropped, strict=True))
    assert (len(dataset.examples), len(dataset.cut), dataset.duplicates()) == (8, 1, 2)
    assert len(read(rows, max_length=60, long_rows="drop").examples) == 6
    assert "answers are equal" in read(rows[3:4]).why_unusable()


@pytest.mark.parametrize(("chosen", "rejected"), [(56, 54), (True, False), (1, 0), ("yes", "no")])
def test_answers_may_be_numbers_or_truths(chosen, rejected):
    found = texts([{"question": ASK, "chosen": chosen, "rejected": rejected}])
    assert [text.rpartition("[")[2].partition("<")[0] for text in found] == [str(x).lower() for x in (chosen, rejected)]


def test_one_cell_that_looks_like_a_flag_is_an_answer_among_other_answers():
    rows = [{"prompt": ASK, "response": GOOD, "rejected": answer} for answer in ("5", "No", "yes", BAD)]
    assert len(read(rows).examples) == 8 and len(read(rows, "sft").examples) == 4
    assert len(read(rows[:1], "dpo").examples) == 2
    assert read([{"prompt": ASK, "response": "True", "rejected_response": "False"}]).feedback == "pairs"
    assert "Human: hi" in texts([PAIR | {"rejected": "Human: hi"}])[1]


def test_a_named_chat_is_the_one_that_trains_and_the_rejected_answer_is_noted():
    dataset = read([SHAPES["whole chats"] | {"own": chat(ASK, "Soon.")["messages"]}], columns={"messages": "own"})
    assert judged(dataset) == [(*tokens_of([chat(ASK, "Soon.")])[0], None)] and "rejected" in dataset.remarks()[0]


@pytest.mark.parametrize(
    "flags",
    [{"rejected": False}, {"rejected": "0", "chosen": "1"}, {"rejected": "", "accepted": "x"}, {"bad_response": 0}],
)
def test_flags_that_are_named_like_answers_make_no_pair(flags):
    assert judged(read([{"prompt": ASK, "response": GOOD} | flags])) == [(*tokens_of([chat(ASK, GOOD)])[0], None)]


def test_a_judges_reasoning_is_never_trained_as_an_answers(expected):
    rows = [PAIR | {"reasoning": "The first reply tells the customer the hour, and the second is rude."}]
    with pytest.raises(InputError, match="ignore=reasoning"):
        read(rows)
    assert judged(read(rows, columns={"ignore": "reasoning"})) == expected


@pytest.mark.parametrize(
    ("name", "true", "false"),
    [("label", True, False), ("Label", "TRUE", "FALSE"), ("label", 1, 0), ("kto_tag", True, False)],
)
def test_true_and_false_labels_are_feedback_however_late_the_first_false_one_comes(name, true, false, expected):
    good, bad = {"prompt": ASK, "completion": GOOD, name: true}, {"prompt": ASK, "completion": BAD, name: false}
    dataset = read([good] * 300 + [bad, bad | {name: ""}])
    assert dataset.feedback == "labels" and judged(dataset) == expected[:1] * 300 + expected[1:]
    assert list(dataset.dropped) == ["row 302: its label is blank"]
    assert len(read([good, bad], "sft").examples) == 1 and read([good] * 2).feedback == "none"


def test_other_verdicts_filter_rows_unless_kto_or_columns_asks_for_them(expected):
    rows = [chat(ASK, GOOD) | {"approved": "yes"}, chat(ASK, BAD) | {"approved": "no"}]
    assert read(rows).feedback == "none" and len(read(rows).examples) == 1
    assert judged(read(rows, "kto")) == judged(read(rows, columns={"label": "approved"})) == expected
    assert len(read(rows, "sft", columns={"label": "approved"}).examples) == 1


def test_a_label_that_is_itself_the_response_stays_a_class():
    rows = [{"text": f"{ASK} {index}", "label": bool(index % 2)} for index in range(6)]
    for settings in ({"classify": True}, {"columns": {"prompt": "text", "response": "label"}}):
        dataset = read(rows, **settings)
        assert dataset.feedback == "none" and len(dataset.examples) == 6
    asked = read([chat(row["text"]) | {"label": row["label"]} for row in rows])
    assert asked.feedback == "none" and len(asked.examples) == 6


def test_all_pairs_of_a_prompt_are_held_out_together():
    rows = [PAIR | {"prompt": f"{ASK} {index % 8}", "rejected": f"{BAD} {index}"} for index in range(24)]
    parts = hold_out(read(rows).examples, 0.25)
    training, held_out = ({tuple(x.input_ids[: x.first_label]) for x in part} for part in parts)
    assert (len(training), len(held_out), len(parts[1])) == (6, 2, 12) and training.isdisjoint(held_out)
    assert [x.extras["preferred"] for x in parts[1]] == [True, False] * 6
