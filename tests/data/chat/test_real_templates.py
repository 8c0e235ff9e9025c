"""The chat templates that TRL ships, against transformers' own rendering and assistant mask."""

import copy
import functools
import re
from dataclasses import replace

import pytest
from tokenizers import AddedToken

from anytune.data.conversations import Call, Conversation, Turn
from anytune.data.encoder import Encoder, Entry
from anytune.data.examples import Example
from anytune.data.readers.rows import BadRow, Origin
from anytune.data.shapes.interpreter import Interpreter
from tests import tiny
from tests.data.labelling import SOURCES, chat, runs_of, tool_chat
from tests.tiers import tiered

TAG = re.compile(
    r"<(?:[|\uff5c][^<>\s'\"]+|[^<>\s'\"]+\||/?think|/?(?:user|assistant|tool_call)|\w+_of_\w+)>|\[/?[A-Z_]{3,}\]"
)
FAMILIES = [name for name in SOURCES if not re.search(r"_v\d|_training", name)]
# Common families, and TRL's marked copies of them, are checked on every change. The others are in the full tier.
COMMON = {"qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "gemma4", "gptoss", "glm4moe", "mistral_nemo"}
COMMON |= {"deepseek_r1_distill", "deepseekv3", "phi3", "cohere", "smolvlm"}

PLAIN = {
    "one answer": chat("ASK1", "REPLY1"),
    "two answers": chat("ASK1", "REPLY1", "ASK2", "REPLY2"),
    "spaces": chat(" ASK1\n", "\n REPLY1 \n", "ASK2 REPLY1", "REPLY2 \U0001f600 "),
    "system": {"messages": [{"role": "system", "content": "RULES"}, *chat("ASK1", "REPLY1")["messages"]]},
}
REASONED = chat("ASK1", {"content": "REPLY1", "reasoning_content": "WHY1"}, "ASK2", "<think>\nWHY2\n</think>\n\nREPLY2")


@functools.cache
def _base_tokenizer():
    return tiny.tokenizer(None, adds_bos=True)


class Case:
    """A template with a tokenizer that has its tags as tokens, or has to spell them out."""

    def __init__(self, name, has_tokens):
        self.name, self.tokenizer = name, copy.deepcopy(_base_tokenizer())
        tags = sorted(set(TAG.findall(SOURCES[name]))) * has_tokens
        self.tokenizer.add_tokens([AddedToken(tag, special="think" not in tag, normalized=False) for tag in tags])
        self.tokenizer.add_special_tokens({"eos_token": "</s>"})
        self.tokenizer.chat_template = SOURCES[name]
        self.encoder, self.takes_parts = Encoder(self.tokenizer), False
        self.takes_parts = "REPLY1" not in (self.theirs(PLAIN["one answer"]) or "")

    def ours(self, row):
        item = row if isinstance(row, Conversation) else Interpreter(None, None).interpret(row).item
        entry = Entry(Origin("row", 1), item)
        (result,) = self.encoder.encode_all([entry], "assistant", 10**6)
        assert not isinstance(result, BadRow) or "chat template" in result.reason
        return result

    def theirs(self, row, turns=None, **options):
        """None if the template refuses the row."""
        messages = row["messages"][:turns]
        if self.takes_parts:
            messages = [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]
        try:
            return self.tokenizer.apply_chat_template(messages, row.get("tools"), **{"tokenize": False} | options)
        except Exception:
            return None

    def trained(self, example):
        return [text for trained, text in runs_of(example, self.tokenizer) if trained]

    def without_added_ending(self, row, example):
        """The ids are transformers', and then a stop if the template writes nothing after the last answer."""
        theirs = self.theirs(row, tokenize=True, return_dict=False)
        added = self.tokenizer.decode(example.input_ids[len(theirs) :])
        assert example.input_ids[: len(theirs)] == theirs
        is_open = self.name.startswith("glm") and not has_markers(self.name)
        assert added == "<|user|>" * is_open and added in ["", *self.encoder.stops()]
        return Example(example.origin, theirs, example.labels[: len(theirs)])

    def check_against_mask(self, row, example, source, ignored="(?!)"):
        """We train transformers' mask, less each turn's header and what follows the token that ends it."""
        options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
        theirs = self.theirs(row, chat_template=source, **options)
        ours = [label != -100 for label in example.labels]
        assert theirs["input_ids"] == example.input_ids
        if re.search(ignored, self.tokenizer.decode(example.input_ids).rpartition("ASK1")[2]):
            return
        marks = "".join("-OMB"[mine + 2 * masked] for mine, masked in zip(ours, theirs["assistant_masks"], strict=True))
        shape = re.sub(r"(.)\1+", r"\1", marks)
        assert "O" not in shape and "-M-" not in f"-{shape}-", (shape, self.trained(example))
        answers = [index for index, turn in enumerate(row["messages"]) if turn["role"] == "assistant"]
        prompts = [self.theirs(row, turn, add_generation_prompt=True) for turn in answers]
        for run in re.finditer(r"(M*)B+(M*)", marks):
            header, trailer = (self.tokenizer.decode(example.input_ids[slice(*run.span(x))]) for x in (1, 2))
            assert any(prompt.endswith(header) for prompt in prompts), header
            assert trailer.strip() in ("", "</s>"), trailer
            assert not trailer or self.tokenizer.decode(example.input_ids[: run.start(2)]).endswith((">", "]"))


def by_tier(names):
    names = list(names)
    return tiered(names, slow=[i for i, name in enumerate(names) if name.removesuffix("_training") in COMMON])


def has_markers(name):
    return "endgeneration" in SOURCES[name]


@pytest.fixture(scope="module", params=by_tier(SOURCES))
def case(request):
    return Case(request.param, has_tokens=True)


@pytest.fixture(scope="module", params=by_tier(FAMILIES))
def family(request):
    return Case(request.param, has_tokens=True)


def check_plain_chats(case):
    for kind, row in PLAIN.items():
        entry, text = case.ours(row), case.theirs(row)
        (example,) = entry.examples
        trained = case.trained(example)
        assert [re.findall(r"(?:ASK|REPLY|RULES)\d?", x) for x in trained] == [["REPLY1"], ["REPLY2"]][: len(trained)]
        assert len(trained) == len(row["messages"]) // 2
        if kind == "system" and "RULES" not in (text or ""):
            assert "RULES\n\nASK1" in case.tokenizer.decode(example.input_ids)
            continue
        example = case.without_added_ending(row, example)
        assert all(x.endswith((">", "]")) for x in trained), trained
        if has_markers(case.name):
            case.check_against_mask(row, example, SOURCES[case.name])
        elif (twin := SOURCES.get(f"{case.name}_training")) and case.theirs(row, chat_template=twin) == text:
            # TRL's copy with markers. Its authors differ on whether an empty reasoning block is header or answer.
            case.check_against_mask(row, example, twin, ignored="</?think>")


def test_plain_chats(case):
    check_plain_chats(case)


def test_tool_calls_are_trained_and_their_results_are_not(case):
    entry = case.ours(tool_chat())
    text = case.theirs(tool_chat()) or ""
    if isinstance(entry, BadRow):
        assert not all(x in text for x in ("Oslo", "RESULT", "Tells the weather")), entry.reason
        return
    (example,) = entry.examples
    call, answer = case.trained(example)
    assert re.findall("weather|Oslo|RESULT|ASK1|REPLY1", call)[-2:] == ["weather", "Oslo"] and call.endswith((">", "]"))
    assert re.findall("weather|Oslo|RESULT|ASK1|REPLY1", answer) == ["REPLY1"]
    assert case.ours(tool_chat('{"port": "Oslo"}')).examples == [example]
    if "Oslo" in text and "{'port'" not in text:
        example = case.without_added_ending(tool_chat(), example)
        if has_markers(case.name):
            case.check_against_mask(tool_chat(), example, SOURCES[case.name])


ASKED = Turn("user", "ASK1")
OSLO, ROME = (Call("weather", {"port": port}) for port in ("Oslo", "Rome"))


@pytest.mark.parametrize("calls", [(), (OSLO,), (OSLO, ROME)], ids=len)
@pytest.mark.parametrize("text", ["", "TEXT"])
def test_the_last_answer_ends_where_generation_stops(family, text, calls):
    entry = family.ours(Conversation((ASKED, Turn("assistant", text or "REPLY1" * (not calls), calls=calls))))
    if isinstance(entry, BadRow):
        assert re.search("tool.calls?|tool call", entry.reason)
        return
    (completion,) = family.trained(entry.examples[0])
    assert completion.endswith(tuple(family.encoder.stops())) and text in completion


def test_a_mask_inside_an_answer_changes_only_its_labels(family):
    answer = Turn("assistant", "WRONG1 RIGHT WRONG2")
    masked = replace(answer, untrained=((0, 6), (12, 19)))
    ((whole,), (part,)) = (family.ours(Conversation((ASKED, x))).examples for x in (answer, masked))
    assert part.input_ids == whole.input_ids
    kept, ending = family.trained(part)
    assert kept == " RIGHT" and ending.endswith(tuple(family.encoder.stops()))


def test_each_piece_of_an_answer_is_masked_with_its_markup(family):
    """The pieces share out the answer's tokens."""
    for text, calls, reasoning in [("TEXT", 2, "WHY"), ("", 2, "WHY"), ("TEXT", 2, ""), ("", 2, ""), ("TEXT", 1, "")]:
        answer = Turn("assistant", text, reasoning, calls=(OSLO, ROME)[:calls])
        if isinstance(entry := family.ours(Conversation((ASKED, answer))), BadRow):
            continue
        (whole,), seen = entry.examples, []
        names = [x for x in (reasoning, text, *("Oslo", "Rome")[:calls], "ending") if x]
        for name in names:
            masked = replace(
                answer,
                untrained=() if name == text or not text else ((0, len(text)),),
                trains_reasoning=name == reasoning,
                trains_ending=name == "ending",
                calls=tuple(replace(x, is_trained=x.arguments["port"] == name) for x in answer.calls),
            )
            (example,) = family.ours(Conversation((ASKED, masked))).examples
            (trained,) = family.trained(example)
            assert example.input_ids == whole.input_ids
            assert [x for x in names if x in trained] == [name] * (name != "ending"), trained
            assert trained.count("weather") >= (name in ("Oslo", "Rome")) == ("weather" in trained)
            assert trained.count("<tool_call>") == trained.count("</tool_call>")
            seen += [index for index, label in enumerate(example.labels) if label != -100]
        assert sorted(seen) == [index for index, label in enumerate(whole.labels) if label != -100]


def test_each_answer_is_trained_once_with_its_reasoning_after_the_prompt_that_generation_gets(case):
    source = "{% set enable_thinking = true %}" + SOURCES[case.name]
    thinking = copy.copy(case)
    thinking.tokenizer = copy.deepcopy(case.tokenizer)
    thinking.tokenizer.chat_template = source
    thinking.encoder = Encoder(thinking.tokenizer)
    entry = thinking.ours(REASONED)
    if isinstance(entry, BadRow):
        assert "WHY1" not in (thinking.theirs(REASONED, 2) or ""), entry.reason
        return
    trained = [text for example in entry.examples for text in thinking.trained(example)]
    assert [re.findall(r"(?:ASK|REPLY|WHY)\d", x) for x in trained] == [["WHY1", "REPLY1"], ["WHY2", "REPLY2"]]
    assert all(x.count("</think>") <= 1 for x in trained)
    read_back = thinking.encoder.replies.turn(trained[-1])
    assert (read_back.content, read_back.reasoning) == ("REPLY2", "WHY2")


@pytest.mark.parametrize("name", by_tier(x for x in SOURCES if not re.search(r"_v\d", x)))
def test_a_tokenizer_that_spells_the_templates_tags_out(name):
    check_plain_chats(Case(name, has_tokens=False))
