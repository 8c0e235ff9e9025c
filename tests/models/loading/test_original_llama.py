import json
import random
import shutil
from fractions import Fraction

import gguf
import pytest
import sentencepiece
import tiktoken
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

import anytune
from anytune import InputError
from anytune.models.gguf_tokenizers import gguf_tokenizer
from anytune.models.loading import original_llama
from anytune.models.loading.load import load_model
from anytune.models.loading.original_llama import OriginalTokenizer
from anytune.models.loading.source import find_model
from anytune.models.loading.storage import Storage
from tests import tiny
from tests.original_llama import original_logits, save_original_llama, sentencepiece_model, tiktoken_ranks

IDS = torch.arange(3, 203)
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def logits(path):
    return load_model(find_model(str(path)), Storage(torch.device("cpu"), torch.float32))(IDS[None]).logits[0]


def texts():
    draw = random.Random(0)
    parts = (*tiny.WORDS, *[" "] * 9, "   ", "\n", "\t", "12345", "naïve", "東京", "🙂", "don't", "Ship")
    return ["".join(draw.choices(parts, k=draw.randint(1, 20))) for _ in range(200)]


@pytest.mark.parametrize(
    ("release", "factor", "context"),
    [
        ({"version": 2, "n_kv_heads": None}, None, 4096),
        pytest.param({"version": 3, "dtype": torch.bfloat16}, None, 8192, marks=pytest.mark.full),
        pytest.param({"version": 3.1}, 8, 131072, marks=pytest.mark.full),
        ({"version": 3.1, "tied": True}, 32, 131072),
    ],
    ids=["2", "3", "3.1", "3.2"],
)
def test_one_shard_and_two_give_the_logits_that_meta_defines(tmp_path, monkeypatch, release, factor, context):
    monkeypatch.setattr(original_llama, "_MOST_MAPPED_BYTES", 100_000)
    one, two = (save_original_llama(tmp_path / str(shards), shards, **release) for shards in (1, 2))
    torch.testing.assert_close(logits(one), original_logits(one, IDS, factor), rtol=1e-4, atol=1e-4)
    assert torch.equal(logits(two), logits(one))
    source = find_model(str(two))
    assert (source.context_length, source.config.tie_word_embeddings) == (context, factor == 32)
    assert source.checkpoint_dtype == release.get("dtype", torch.float32)


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.full), 2])
def test_it_gives_the_logits_of_its_transformers_twin(tmp_path, shards):
    """Made by gguf's table of both sets of names, and by transformers' reader of GGUF, whose rows are Meta's."""
    one = save_original_llama(tmp_path / "one", version=3)
    stored = torch.load(one / "consolidated.00.pth")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    by_gguf_name = {names.get_name(key, try_suffixes=[".weight"]): x for key, x in stored.items()}
    sizes = {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16, "vocab_size": len(stored["output.weight"])}
    twin = tiny.model(**sizes, rope_theta=5e5, rms_norm_eps=1e-5)
    rows = LlamaTensorProcessor(twin.config.to_dict())
    for name, parameter in twin.named_parameters():
        key = names.get_name(name, try_suffixes=[".weight"])
        parameter.data = torch.from_numpy(rows.process(by_gguf_name[key].numpy(), key).weights)
    actual = logits(save_original_llama(tmp_path / "cut", shards, version=3))
    torch.testing.assert_close(actual, twin(IDS[None]).logits[0], rtol=1e-5, atol=1e-5)


def test_the_places_and_names_that_downloads_have(tmp_path):
    folder = save_original_llama(tmp_path / "llama-2-13b", shards=2)
    expected = logits(folder)
    shutil.move(folder / "tokenizer.model", tmp_path)
    assert find_model(str(folder / "consolidated.01.pth")).name == str(folder)
    assert torch.equal(logits(folder), expected)

    single = save_original_llama(tmp_path / "single")
    (single / "consolidated.00.pth").rename(single / "consolidated.pth")
    assert torch.equal(logits(single), expected)
    # Beside a config.json, only the file's own name means Meta's format.
    tiny.model().config.save_pretrained(single)
    with pytest.raises(InputError, match=r"Give '.*consolidated\.pth' as the model"):
        logits(single)
    assert torch.equal(logits(find_model(str(single / "consolidated.pth")).name), expected)


@pytest.mark.parametrize("rules", ["llama", "default"])
def test_text_is_cut_as_sentencepiece_cuts_it(tmp_path, rules):
    file = save_original_llama(tmp_path) / "tokenizer.model"
    if rules == "default":
        file.write_bytes(sentencepiece_model({}))
    ours, theirs = OriginalTokenizer(file, False).build(), sentencepiece.SentencePieceProcessor(str(file))
    assert ours(texts()).input_ids == theirs.encode(texts(), add_bos=True)
    assert ours("dawn</s><s>at").input_ids == [1, *theirs.encode("dawn"), 2, 1, *theirs.encode("at")]
    if rules == "llama":
        assert ours.batch_decode(ours(texts()).input_ids, skip_special_tokens=True) == texts()
        assert not gguf_tokenizer(ours).obstacle


def test_text_is_cut_as_tiktoken_cuts_it(tmp_path):
    ranks = tiktoken_ranks()
    theirs = tiktoken.Encoding("tiny", pat_str=LLAMA_3_WORDS, mergeable_ranks=ranks, special_tokens={})
    source, first = find_model(str(save_original_llama(tmp_path, version=3.1))), len(ranks)
    ours = source.tokenizer()
    assert ours(texts()).input_ids == [[first, *theirs.encode(text)] for text in texts()]
    # Llama 3.1's ids, less the 128,000 ranks.
    special = {"end_of_text": 1, "start_header_id": 6, "eom_id": 8, "eot_id": 9, "reserved_special_token_247": 255}
    assert {name: ours.convert_tokens_to_ids(f"<|{name}|>") - first for name in special} == special
    assert [token - first for token in source.config.eos_token_id] == [1, 8, 9]
    assert gguf_tokenizer(ours).pre_tokenizer == "llama-bpe"


@pytest.mark.parametrize(
    "release",
    [
        pytest.param({"version": 2}, id="2", marks=pytest.mark.full),
        pytest.param({"version": 3.1, "tied": True}, id="3.2", marks=pytest.mark.slow),
    ],
)
def test_every_command_takes_it_and_the_export_is_a_transformers_model(tmp_path, recipe, command, release):
    folder, run = save_original_llama(tmp_path / "llama", shards=2, **release), recipe["out"]
    anytune.train(**recipe | {"model": folder / "consolidated.00.pth", "max_steps": 2})
    for args in (
        ("plan", "--model", folder),
        ("data", recipe["data"], "--model", folder),
        ("eval", run, "--data", recipe["data"]),
        ("chat", folder, "--prompt", "north", "--max-new-tokens", 2),
        ("export", run, "--to", "merged", "--out", tmp_path / "merged"),
        ("export", run, "--to", "gguf", "--out", tmp_path / "gguf"),
    ):
        outcome = command(*args)
        assert outcome.code == 0, outcome.err
    trained, tokenizer = anytune.load(run, precision="fp32", device="cpu")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(IDS[None]).logits, trained(IDS[None]).logits, rtol=1e-4, atol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged")(texts()).input_ids == tokenizer(texts()).input_ids


def test_an_adapter_from_the_library_holds_nothing_else(tmp_path):
    model = anytune.add_lora(anytune.load(save_original_llama(tmp_path / "llama"), precision="fp32", device="cpu")[0])
    anytune.save_adapter(model, tmp_path / "adapter")
    assert {x.name for x in (tmp_path / "adapter").iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}


def set_params(**changes):
    def change(folder):
        file = folder / "params.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")

    return change


def without_head(folder):
    for file in folder.glob("*.pth"):
        torch.save({key: x for key, x in torch.load(file).items() if key != "output.weight"}, file)


def with_smaller_tokenizer(folder):
    """Llama 3's weights find Llama 2's tokenizer in the folder above."""
    shutil.copy(folder / "tokenizer.model", folder.parent)
    (save_original_llama(folder, shards=2, version=3) / "tokenizer.model").unlink()


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: (x / "consolidated.00.pth").unlink(), "lacks its shard 'consolidated.00.pth'"),
        (lambda x: (x / "consolidated.01.pth").unlink(), "A shard may be missing"),
        (lambda x: (x / "params.json").unlink(), "has no params.json"),
        (lambda x: (x / "tokenizer.model").unlink(), "has no tokenizer.model"),
        (lambda x: torch.save({"step": Fraction(1)}, x / "consolidated.01.pth"), "holds more than tensors"),
        (lambda x: torch.save([1], x / "consolidated.00.pth"), "not a Llama in Meta's format"),
        (lambda x: save_original_llama(x, shards=1), "shards of different models"),
        (lambda x: shutil.copy(save_original_llama(x / "3", version=3) / "tokenizer.model", x), "has embeddings for"),
        (cut_short("consolidated.01.pth"), "01.pth' cannot be read: it is cut off"),
        (without_head, "output.weight is missing"),
        (with_smaller_tokenizer, "has embeddings for"),
        (cut_short("params.json"), "params.json' cannot be read"),
        (cut_short("tokenizer.model"), "neither SentencePiece's file nor tiktoken's"),
        (set_params(n_layers=1), "there are 2 layers, not 1"),
        (set_params(n_kv_heads=4), r"k_proj is \[32, 64\], not \[64, 64\]"),
        (set_params(use_scaled_rope="false"), "should be true or false"),
        (set_params(dim=None), "lacks 'dim'"),
        (set_params(quantization_args={"group_size": 32}), "has 'quantization_args'"),
    ],
)
def test_a_damaged_download_is_named(tmp_path, damage, message):
    damage(folder := save_original_llama(tmp_path / "llama", shards=2))
    with pytest.raises(InputError, match=message):
        find_model(str(folder))
