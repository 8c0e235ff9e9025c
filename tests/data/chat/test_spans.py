"""Masks inside a turn change its labels, and never its tokens."""

import random
from dataclasses import replace

import pytest

from anytune.data.chat.spans import subtract
from anytune.data.conversations import Call, Turn
from tests import tiny
from tests.data.labelling import FORGETFUL, encoded, marked_turns
from tests.tiers import tiered

ASKED = Turn("user", "a")
OSLO, ROME = (Call("weather", {"port": port}) for port in ("Oslo", "Rome"))
WRITTEN = '<tool_call>\n{{"name": "weather", "arguments": {{"port": "{}"}}}}\n</tool_call>'.format


def answer_in(turn, **options):
    (text,) = marked_turns(ASKED, turn, **options)
    return text.rpartition("assistant\n")[2].removesuffix("\n")


@pytest.mark.parametrize("train_on", ["assistant", "last"])
@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((0, 4), "the[ ship sails<|end|>]"),
        ((3, 8), "[the] ship[ sails<|end|>]"),
        ((6, 7), "[the] ship[ sails<|end|>]"),
        ((9, 14), "[the ship] sails[<|end|>]"),
    ],
    ids=["up to a space", "from a space", "inside a token", "to the end"],
)
def test_a_token_trains_unless_it_holds_masked_text_other_than_a_space(span, expected, train_on):
    assert answer_in(Turn("assistant", "the ship sails", untrained=(span,)), train_on=train_on) == expected


def test_with_every_token_trained_masks_apply_to_any_turn():
    turns = (
        Turn("system", "be brief", use="masked"),
        Turn("user", "the ship", untrained=((4, 8),), trains_ending=False),
        Turn("assistant", "the ship", untrained=((0, 4),)),
    )
    assert marked_turns(*turns, train_on="all") == [
        "[<|start|>system\n]be brief<|end|>[\n<|start|>user\nthe] ship<|end|>"
        "[\n<|start|>assistant\n]the[ ship<|end|>\n]"
    ]


def test_a_masked_system_prompt_stays_masked_inside_the_first_user_turn():
    template = tiny.CHATML.replace("messages %}", "messages if m.role != 'system' %}")
    turns = Turn("system", "rules", use="masked"), Turn("user", "the ship", untrained=((4, 8),)), Turn("assistant", "b")
    (text,) = marked_turns(*turns, template=template, train_on="all")
    assert text.startswith("[<|start|>user\n]rules[\n\nthe] ship[<|end|>")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("", '\n"x"\n[y<|end|>]'),
        ("| trim", '"x"\n[y<|end|>]'),
        ("| tojson", '"\\n\\"x\\"\\n[y"<|end|>]'),
        ("| replace('x', 'xxx')", '\n"xxx"\n[y<|end|>]'),
    ],
)
def test_a_template_that_trims_or_escapes(change, expected):
    template = tiny.CHATML.replace("m.content", f"m.content {change}")
    assert answer_in(Turn("assistant", '\n"x"\ny', untrained=((0, 5),)), template=template) == expected


@pytest.mark.parametrize(
    ("span", "expected"),
    [((8, 9), "[x<|end|>]y[z<|end|>]"), ((0, 1), "x[<|end|>yz<|end|>]"), ((3, 4), "[x]<|end|>[yz<|end|>]")],
)
def test_typed_control_tokens_do_not_move_a_mask(span, expected):
    assert answer_in(Turn("assistant", "x<|end|>yz", untrained=(span,))) == expected


def test_a_mask_that_reaches_over_a_typed_ending():
    assert answer_in(Turn("assistant", "xy<|end|>", untrained=((1, 9),), trains_ending=False)) == "[x]y<|end|>"


def test_a_mask_that_the_template_leaves_no_place_for_is_refused():
    template = tiny.CHATML.replace("m.content", "m.content | replace('xy', 'z')")
    reason = marked_turns(ASKED, Turn("assistant", "xy", untrained=((0, 1),)), template=template)
    assert "its masked part cannot be told from the rest. Mask the whole turn" in reason


def test_text_and_calls_are_masked_each_by_itself():
    turn = Turn("assistant", "Wait.", calls=(OSLO, ROME))
    first, second = (f"\n{WRITTEN(port)}" for port in ("Oslo", "Rome"))
    off = [replace(call, is_trained=False) for call in turn.calls]
    for masks, expected in [
        ({"calls": tuple(off), "trains_ending": False}, f"[Wait.]{first}{second}<|im_end|>"),
        ({"untrained": ((0, 5),)}, f"Wait.[{first}{second}<|im_end|>]"),
        ({"calls": (off[0], ROME)}, f"[Wait.]{first}[{second}<|im_end|>]"),
        ({"calls": (OSLO, off[1]), "trains_ending": False}, f"[Wait.{first}]{second}<|im_end|>"),
    ]:
        assert answer_in(replace(turn, **masks), name="chatml") == expected


def test_reasoning_is_masked_with_its_tags():
    turn = Turn("assistant", "b", "hm", think_tags=("<think>", "</think>\n"))
    assert answer_in(replace(turn, trains_reasoning=False)) == "<think>hm</think>\n[b<|end|>]"
    assert answer_in(replace(turn, untrained=((0, 1),))) == "[<think>hm</think>\n]b[<|end|>]"


def test_masks_hold_in_each_of_a_chats_renderings():
    first, last = (
        Turn("assistant", "b", "hm", trains_reasoning=False),
        Turn("assistant", "xy", "so", untrained=((0, 1),)),
    )
    early, late = marked_turns(ASKED, first, ASKED, last, template=FORGETFUL)
    assert early.endswith("\n<think>hm</think>[b<|end|>]\n") and late.endswith("\n[<think>so</think>]x[y<|end|>]\n")


@pytest.mark.parametrize("train_on", tiered(["assistant", "all"], quick=[0]))
def test_random_masks(train_on):
    """Tokens are single characters here, so the labels must spell just what is not masked."""
    tokenizer, draw = tiny.tokenizer(), random.Random(0)
    for _ in range(60):
        text = "".join(draw.choices(["1", "2", "3", " ", "\n", "QZ7XJ", "{{", "\u00e9"], k=9))
        edges = sorted(draw.sample(range(len(text) + 1), 4))
        spans = [
            (x, y) for x, y in zip(edges[::2], edges[1::2], strict=True) if "QZ7XJ" not in text[max(x - 4, 0) : y + 4]
        ]
        turns = Turn("assistant", text), Turn("assistant", text, untrained=tuple(spans))
        (whole,), (part,) = (encoded([ASKED, turn], tokenizer, train_on).examples for turn in turns)
        lost = [x for x, y in zip(whole.labels, part.labels, strict=True) if x != y]
        assert part.input_ids == whole.input_ids and tokenizer.decode(lost) == "".join(text[x:y] for x, y in spans)


def test_subtracting_spans():
    draw = random.Random(0)
    for _ in range(500):
        edges = sorted(draw.sample(range(30), 6))
        spans = list(zip(edges[::2], edges[1::2], strict=True))
        holes = [tuple(sorted(draw.choices(range(30), k=2))) for _ in range(3)]
        left, kept, taken = ({i for span in x for i in range(*span)} for x in (subtract(spans, holes), spans, holes))
        assert left == kept - taken
