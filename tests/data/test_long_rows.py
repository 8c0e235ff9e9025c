"""A long row costs work in step with its size, and no call of the tokenizer sees all of it."""

import random

import numpy as np
import pytest
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from anytune.data import encoder, tokenising
from anytune.data.chat.template import Template
from anytune.data.conversations import Call, PlainText, RowError, Turn
from anytune.data.readers.rows import Origin
from anytune.data.store import packed
from anytune.data.tokenising import BatchTokenizer
from tests import tiny
from tests.data.labelling import FORGETFUL, SOURCES, chat, dataset_of, encoded, tokens_of
from tests.tiers import tiered

ASKED, ANSWER = Turn("user", "the ship"), Turn("assistant", "sails north")
STEP = Turn("assistant", "", calls=(Call("weather", {"port": "Oslo"}),)), Turn("tool", "Calm")
CHATS = {
    "questions": lambda size: [ASKED, ANSWER] * size,
    "blank turns": lambda size: [ASKED, *[Turn("assistant", ""), Turn("user", "")] * 6, ANSWER] * (size // 5),
    "calls": lambda size: [ASKED, *STEP * size, ANSWER],
}


@pytest.fixture
def rendered(monkeypatch):
    """The number of messages in each rendering."""
    counts, render = [], Template.render

    def counting(self, messages, *args, **options):
        counts.append(len(messages))
        return render(self, messages, *args, **options)

    monkeypatch.setattr(Template, "render", counting)
    return counts


@pytest.mark.parametrize("kind", tiered(CHATS, quick=[0]))
def test_four_times_the_turns_take_four_times_the_rendering(rendered, kind):
    tokenizer, work = tiny.tokenizer(SOURCES["qwen2_5"]), []
    for size in (50, 200):
        rendered.clear()
        turns = CHATS[kind](size)
        (example,) = encoded(turns, tokenizer, trains_blank=True).examples
        trained = tokenizer.decode([label for label in example.labels if label != -100])
        assert trained.count("<|im_end|>") == sum(turn.is_answer for turn in turns) and "assistant" not in trained
        work.append(sum(rendered))
    assert work[1] < 4.5 * work[0]


@pytest.mark.slow
def test_a_templates_own_search_for_a_neighbouring_turn_ends_when_it_has_found_it(monkeypatch):
    tokenizer, reads, work = tiny.tokenizer(SOURCES["gemma4"]), [], []
    read = SandboxedEnvironment.getattr
    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *args: reads.append(1) or read(*args))
    for size in (25, 100):
        reads.clear()
        (example,) = encoded([ASKED, ANSWER] * size, tokenizer).examples
        work.append(len(reads))
    messages = chat(*[ASKED.content, ANSWER.content] * size)["messages"]
    assert example.input_ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert work[1] < 4.5 * work[0]


def test_a_long_run_of_blank_turns_is_refused():
    turns = [Turn("user", ""), Turn("assistant", "")] * 500
    assert "over 100 turns in a row are blank" in encoded(turns, tiny.tokenizer(), trains_blank=True).reason


def test_answers_that_each_need_a_row_are_refused_past_the_limit_before_those_rows_are_made(rendered):
    turns = [Turn("user", "the ship " * 50), Turn("assistant", "sails", "hm")] * 500
    assert "32,000,000 characters, which is the limit" in encoded(turns, tiny.tokenizer(FORGETFUL)).reason
    assert sum(rendered) < 4 * len(turns)
    assert len(encoded(turns, tiny.tokenizer(FORGETFUL), max_length=500).examples) < 10


def texts(length):
    draw = random.Random(0)
    drawn = {
        "words": [f" {word}" for word in tiny.WORDS] + ["\n", ".", "  "],
        "no spaces": tiny.WORDS,
        "digits": "0123456789",
        "several bytes": "\u4e16\u754c\U0001f6a2e\u0301\ufb01",
    }
    repeated = {"one letter": "a", "spaces": " ", "a period": "abc", "control tokens": "<a>"}
    made = {kind: "".join(draw.choices(parts, k=length))[:length] for kind, parts in drawn.items()}
    return made | {kind: "x" + part * (length // len(part)) + "y" for kind, part in repeated.items()}


@pytest.fixture(scope="module", params=tiered(["bytes", "groups of digits", "metaspace"], quick=[0]))
def trained_tokenizer(request):
    core = Tokenizer(models.BPE(unk_token="?"))
    core.normalizer = normalizers.NFKC()
    core.pre_tokenizer = {
        "bytes": pre_tokenizers.ByteLevel(),
        "groups of digits": pre_tokenizers.Split(Regex(r"\d{1,3}|\s*\D{1,40}"), "isolated"),
        "metaspace": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    }[request.param]
    if request.param == "bytes":
        core.post_processor = processors.ByteLevel(trim_offsets=True)
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["?", "<a>"], show_progress=False, max_token_length=24)
    core.train_from_iterator(texts(300).values(), trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", texts(9))
def test_pieces_have_the_tokens_and_offsets_of_the_whole(monkeypatch, trained_tokenizer, kind):
    monkeypatch.setattr(tokenising, "WINDOW", 4000)
    text = texts(12_000)[kind]
    whole = trained_tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    found = list(tokenising.in_pieces(text, BatchTokenizer(trained_tokenizer).one))
    assert len(found) > 3 and [token for piece in found for token in piece.ids] == whole["input_ids"]
    assert [tuple(x) for piece in found for x in piece.offsets().tolist()] == whole["offset_mapping"]


def test_a_text_that_no_seam_can_split_is_refused(monkeypatch):
    monkeypatch.setattr(tokenising, "WINDOW", 4000)
    core = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    with pytest.raises(RowError, match="Split it into shorter rows"):
        list(tokenising.in_pieces("a" * 9000, BatchTokenizer(PreTrainedTokenizerFast(tokenizer_object=core)).one))


@pytest.mark.parametrize("kind", tiered(["words", "no spaces"], quick=[0]))
def test_a_long_row_gets_the_same_labels_from_calls_of_a_bounded_size(monkeypatch, kind):
    text, sizes, whole = texts(20_000)[kind], [], BatchTokenizer.whole
    rows = [{"text": f"<s>{text}"}, chat(text, text, "a", "b"), chat(f"{text}<|end|>", text), *tiny.chats(2)]
    expected = tokens_of(rows, tiny.tokenizer(adds_bos=True))

    def measuring(self, batch, **options):
        sizes.extend(map(len, batch))
        return whole(self, batch, **options)

    monkeypatch.setattr(BatchTokenizer, "whole", measuring)
    for module in (tokenising, encoder):
        monkeypatch.setattr(module, "WINDOW", 4000)
    # Another max_length keeps the cache from answering.
    assert tokens_of(rows, tiny.tokenizer(adds_bos=True), max_length=99_999) == expected
    assert max(sizes) == 4000


@pytest.mark.parametrize("long_rows", ["cut", "drop"])
def test_a_long_chats_tokens_past_the_cut_are_counted_and_not_kept(monkeypatch, long_rows):
    text = texts(9000)["words"]
    rows = [chat("a", text), chat(text, "b"), *tiny.chats(2)]

    def read(**settings):
        dataset = dataset_of(rows, max_length=99, long_rows=long_rows, **settings)
        return dataset.examples.store.index.tolist(), dataset.examples.store.notes["reasons"]

    expected = read()
    for module in (tokenising, encoder):
        monkeypatch.setattr(module, "WINDOW", 4000)
    # Another setting keeps the cache from answering.
    assert read(skip_bad_rows=True) == expected
    (example,) = encoded([ASKED, Turn("assistant", text)], tiny.tokenizer(), max_length=99).examples
    assert len(example) == len(example.labels) == 99 and example.uncut.length > 1000


def test_a_long_texts_tokens_are_not_copied_for_the_store(monkeypatch):
    monkeypatch.setattr(encoder, "WINDOW", 4000)
    entry = encoder.Entry(Origin("row", 1), PlainText(texts(9000)["words"]))
    (row,) = encoder.Encoder(tiny.tokenizer()).encode_all([entry], "assistant", 99)
    assert np.shares_memory(packed(row.examples[0]), np.asarray(row.examples[0].input_ids))
