"""A batch gets the tokens and spans that each of its texts gets alone."""

import itertools
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from anytune import InputError
from anytune.data import encoder, store
from anytune.data.tokenising import BatchTokenizer
from tests import tiny
from tests.data.labelling import dataset_of, tokens_of
from tests.tiers import tiered

PIECES = ["the", " ship", "s", " ", "  ", "\n", "e\u0301", "\ufb01", "\U0001f600", "<a>", "<a>", "<b>", "x", ">"]
CONTROLS = {
    "plain": [AddedToken("<a>", normalized=False), AddedToken("<b>", normalized=False)],
    "stripping": [AddedToken("<a>", normalized=False, rstrip=True), AddedToken("<b>", normalized=False, lstrip=True)],
    "fussy": [AddedToken("<a>", normalized=False, single_word=True), AddedToken("<b>", normalized=True)],
    "nested": [AddedToken(text, normalized=False) for text in ("<a>", "<b>", "s<a>x", "><b")],
}


def tokenizer_of(kind, controls):
    core = Tokenizer(models.BPE(unk_token="?"))
    core.normalizer = normalizers.NFKC()
    if kind == "bytes":
        core.pre_tokenizer, core.post_processor = pre_tokenizers.ByteLevel(), processors.ByteLevel(trim_offsets=True)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["?"], show_progress=False)
    core.train_from_iterator(["the ships  sail\n\U0001f600 x \u00e9 fi >"] * 3, trainer)
    core.add_tokens(controls)
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("kind", "controls"), tiered(itertools.product(["bytes", "metaspace"], CONTROLS), quick=[0, 7])
)
def test_random_texts_that_begin_alike(kind, controls):
    tokenizer, draw, shared = tokenizer_of(kind, CONTROLS[controls]), random.Random(0), 0
    batches = BatchTokenizer(tokenizer)
    for _ in range(300):
        head = "".join(draw.choices(PIECES, k=draw.randrange(8)))
        texts = [head + "".join(draw.choices(PIECES, k=draw.randrange(5))) for _ in range(3)]
        for text, tokens in zip(texts, batches.sharing_head(texts), strict=True):
            alone = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
            assert tokens.ids == alone["input_ids"]
            start, end = sorted(draw.choices(range(len(text) + 1), k=2))
            inside = [i for i, (left, right) in enumerate(alone["offset_mapping"]) if right > start and left < end]
            assert tokens.overlapping([(start, end)]) == inside
            shared += bool(tokens.head_characters)
    assert bool(shared) == (controls != "fussy")


def test_a_tokenizer_with_code_of_its_own_gets_one_text_at_a_time():
    class Shouting(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    tokenizer = Shouting(tokenizer_object=tiny.tokenizer().backend_tokenizer)
    texts = ["a<|end|>b", "a<|end|>c"]
    expected = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
    assert [tokens.ids for tokens in BatchTokenizer(tokenizer).sharing_head(texts)] == expected


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_the_size_of_a_batch_changes_nothing(monkeypatch, tmp_path, train_on):
    rows = [*tiny.chats(9), {"text": "the ship"}, {"text": ""}, *tiny.chats(4)]
    datasets = []
    for characters in (1, 500, 1 << 20):
        monkeypatch.setattr(encoder, "_BATCH_CHARACTERS", characters)
        monkeypatch.setattr(store, "cache_folder", lambda size=characters: tmp_path / str(size))
        datasets.append(tokens_of(rows, tiny.tokenizer(adds_bos=True), system="be brief", train_on=train_on))
    assert datasets[0] == datasets[1] == datasets[2]


def test_the_first_faulty_row_is_the_one_named():
    template = (
        "{% for m in messages %}{{ raise_exception('no') if m.content == 'refused' }}{{ m.content }}"
        "{{ m.content if messages[0].content == 'twice' }}{{ eos_token }}{% endfor %}"
    )
    rows = [{"prompt": prompt, "completion": "b"} for prompt in ("a", "twice", "refused")]
    with pytest.raises(InputError, match=r"row 2: .* one findable place"):
        dataset_of(rows, tiny.tokenizer(template))
