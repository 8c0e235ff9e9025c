"""Tiny random models in the real llama.cpp, against transformers and PEFT."""

import random

import pytest
import torch
from gguf import LlamaFileType
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from anytune.data.chat.choice import set_template
from anytune.data.chat.named import FORMATS
from anytune.data.encoder import Encoder
from anytune.errors import TrainingError
from anytune.exports.gguf.files import LLAMA_CPP_QUANTS, GgufFile
from anytune.exports.gguf.tokenizer import chat_of
from anytune.models import gguf_tokenizers
from tests import multimodal, new_tokens, oracle, tiny
from tests.exports import gguf_cases as cases
from tests.exports import llama_cpp
from tests.exports.gguf_cases import export
from tests.exports.llama_cpp import EXACT, flags_of, serving
from tests.tiers import grid

pytestmark = llama_cpp.needed

IDS = random.Random(0).choices(range(3, 300), k=60)
# The longer ones lie past the window.
LENGTHS = (1, 5, cases.WINDOW + 3, len(IDS))
# llama.cpp looks GELU up in a table of f16 values.
TOLERANCE, WITH_GELU = 1e-4, 5e-3


@torch.no_grad()
def predictions(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)


def largest_gap(flags, model, ids=IDS):
    """In the log-probability of any token."""
    expected, letter = predictions(model, ids), tiny.tokenizer().convert_tokens_to_ids("a")
    with serving(*flags, *EXACT) as server:
        found = {x: server.log_probabilities(ids[:x], expected.shape[-1], letter) for x in LENGTHS}
    return max((found[x] - expected[x - 1]).abs().max().item() for x in LENGTHS)


def gaps(base, adapter, folder, model, ids=IDS):
    """Of the merged model, of base and adapter, and in transformers of the base alone."""
    merged = flags_of(export(adapter, folder / "merged", quant="f32"))
    apart = flags_of(export(adapter, folder / "apart", "gguf-adapter"))
    export(base, folder / "apart/base", quant="f32")
    result = [largest_gap(flags, model, ids) for flags in (merged, apart)]
    with model.disable_adapter():
        alone = predictions(model, ids)
    result.append((alone - predictions(model, ids))[[x - 1 for x in LENGTHS]].abs().max().item())
    print("largest gap: merged {:.1e}, base and adapter {:.1e}, base alone {:.1e}".format(*result))
    return result


@grid(name=cases.FAMILIES, slow=["llama", "qwen3_5", "gemma3", "mixtral"])
def test_each_family_predicts_as_in_transformers(tmp_path, name):
    base = cases.save_model(tmp_path / "base", **cases.FAMILIES[name])
    adapter = cases.save_adapter(base, tmp_path / "adapter")
    merged, apart, alone = gaps(base, adapter, tmp_path, oracle.adapted_model(base, adapter))
    tolerance = WITH_GELU if name.startswith(("gemma", "gpt2")) else TOLERANCE
    assert max(merged, apart) < tolerance < alone / 10


@pytest.mark.full
@pytest.mark.parametrize("kind", cases.WITH_TOWERS)
def test_a_multimodal_checkpoints_text_decoder_predicts_as_in_transformers(tmp_path, kind):
    base = cases.save_with_towers(tmp_path / "base", kind)
    config = LoraConfig(target_modules=r".*language_model.*\.(q|up)_proj", init_lora_weights=False, lora_alpha=2)
    (model := get_peft_model(multimodal.loaded(base), config)).save_pretrained(adapter := tmp_path / "adapter")
    merged, apart, alone = gaps(base, adapter, tmp_path, model)
    assert max(merged, apart) < (WITH_GELU if kind.startswith("gemma") else TOLERANCE) < alone / 10


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4"])
def test_the_quantiser_takes_recurrent_layers_and_per_layer_inputs(tmp_path, name):
    base = cases.save_model(tmp_path / "base", **cases.FAMILIES[name] | {"hidden_size": 256})
    expected, letter = predictions(oracle.base_model(base), IDS[:5])[-1], tiny.tokenizer().convert_tokens_to_ids("a")
    with serving(*flags_of(export(base, tmp_path / "out", quant="q4_k_m"))) as server:
        found = server.log_probabilities(IDS[:5], len(expected), letter)
    print(alike := torch.stack([found, expected]).corrcoef()[0, 1].item())
    assert alike > 0.9


@pytest.mark.slow
def test_an_adapter_keeps_each_scale_and_rank(tmp_path):
    base = cases.save_model(tmp_path / "base")
    patterns = {"rank_pattern": {"k_proj": 3, "up_proj": 6}, "alpha_pattern": {"up_proj": 1, "q_proj": 5}}
    targets = ["q_proj", "k_proj", "up_proj", "lm_head", "embed_tokens"]
    adapter = cases.save_adapter(base, tmp_path / "adapter", use_rslora=True, target_modules=targets, **patterns)
    merged, apart, alone = gaps(base, adapter, tmp_path, oracle.adapted_model(base, adapter))
    assert max(merged, apart) < TOLERANCE < alone / 10


@pytest.mark.full
def test_dora_and_whole_modules_are_merged(tmp_path):
    base = cases.save_model(tmp_path / "base", tie_word_embeddings=True)
    adapter = cases.save_adapter(base, tmp_path / "adapter", use_dora=True, modules_to_save=["embed_tokens", "norm"])
    flags = flags_of(export(adapter, tmp_path / "out", quant="f32"))
    assert largest_gap(flags, oracle.adapted_model(base, adapter)) < TOLERANCE


@pytest.mark.full
def test_an_adapter_holds_the_token_rows_of_an_untied_model(tmp_path):
    base = new_tokens.save_model(tmp_path / "base", vocab_size=new_tokens.GROWN)
    rows = {"embed_tokens": [new_tokens.OPEN, IDS[1]], "lm_head": [new_tokens.CLOSE, 7]}
    adapter = new_tokens.save_adapter(base, tmp_path / "adapter", rows, ["q_proj"])
    model = new_tokens.adapted_model(base, adapter)
    merged, apart, alone = gaps(base, adapter, tmp_path, model, [new_tokens.OPEN, *IDS])
    assert max(merged, apart) < TOLERANCE < alone / 10


@pytest.mark.full
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_a_grown_vocabulary_and_an_untied_head(tmp_path, targets):
    base = new_tokens.save_model(tmp_path / "base", tie_word_embeddings=True)
    ids = [new_tokens.OPEN, new_tokens.UNUSED, new_tokens.CLOSE]
    adapter = new_tokens.save_adapter(base, tmp_path / "adapter", ids, targets)
    flags = flags_of(export(adapter, tmp_path / "out", quant="f32"))
    assert largest_gap(flags, new_tokens.adapted_model(base, adapter), [*ids, *IDS]) < TOLERANCE


@pytest.mark.full
def test_phis_long_rope_factors_give_a_long_text_what_transformers_does(tmp_path):
    config = cases.FAMILIES["phi3 with longrope"] | {"max_position_embeddings": 1024}
    model, ids = oracle.base_model(base := cases.save_model(tmp_path / "base", **config)), IDS * 5
    export(base, tmp_path / "out", quant="f32")
    expected, letter = predictions(model, ids)[-1], tiny.tokenizer().convert_tokens_to_ids("a")
    with serving("-m", tmp_path / "out/model.gguf", "-c", 1024, *EXACT) as server:
        assert (server.log_probabilities(ids, len(expected), letter) - expected).abs().max() < TOLERANCE


@pytest.mark.full
def test_a_window_that_llama_cpp_lacks_is_never_passed(tmp_path):
    export(cases.save_model(tmp_path / "base", **cases.FAMILIES["mistral"]), tmp_path / "out")
    with serving("-m", tmp_path / "out/model.gguf") as server:
        assert server.ask("/completion", prompt=IDS * 2, n_predict=1)["error"]["type"] == "exceed_context_size_error"


def messages_of(chat):
    return [{"role": turn.role, "content": turn.content} for turn in chat.turns]


CHATS = [chat_of(None, cases.TEXTS[0]), chat_of("Be brief.", cases.TEXTS[1], cases.TEXTS[2], "Why?")]


def assert_same_chats(server, tokenizer):
    for chat in CHATS:
        ids = server.token_ids(server.prompt(messages_of(chat)), add_special=True)
        assert ids == Encoder(tokenizer).prompt_ids(chat, set())


@grid(name=cases.SPLITTERS, slow=["llama-bpe"])
def test_byte_level_tokenizers_give_the_same_ids_or_say_where_not(tmp_path, capsys, name):
    tokenizer = cases.byte_level(*cases.SPLITTERS[name], cases.WITH_BOS, adds_bos=name in ("llama-bpe", "qwen2"))
    with serving(*flags_of(export(cases.save_model(tmp_path / "base", tokenizer), tmp_path / "out"))) as server:
        differing = [x for x in cases.TEXTS if server.token_ids(x, add_special=True) != tokenizer(x)["input_ids"]]
        assert differing == [cases.MARKED] * ("cuts words at combining marks" in capsys.readouterr().err)
        assert_same_chats(server, tokenizer)


@grid(name=cases.SENTENCE_PIECES, slow=["Phi-3's"])
def test_sentence_piece_tokenizers_give_the_same_ids(tmp_path, name):
    tokenizer = cases.sentence_piece(*cases.SENTENCE_PIECES[name])
    # Such a name would have llama.cpp strip white space, or fail to load.
    base = cases.save_model(tmp_path / "my-phi3", tokenizer)
    with serving(*flags_of(export(base, tmp_path / "out"))) as server:
        texts = [f"<s>x{text}" if tokenizer.chat_template else f"x{text}" for text in cases.TEXTS]
        assert list(map(server.token_ids, texts)) == tokenizer(texts, add_special_tokens=False)["input_ids"]
        assert server.ask("/detokenize", tokens=server.token_ids("a  b   c"))["content"].strip() == "a  b   c"
        if tokenizer.chat_template:
            assert_same_chats(server, tokenizer)


THINKING = tiny.CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
OWN_TEMPLATES = {
    "thinking turned off": (THINKING, {"enable_thinking": False}),
    "other arguments": (
        "{{ tone }} {{ marks | join('+') }}\n" + tiny.CHATML,
        {"tone": 'a "dry" \u00e9\n', "marks": [1, 2]},
    ),
    "no system prompt": (tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"), None),
    "no generation prompt": (tiny.CHATML.partition("{% if add")[0] + "\n", None),
    "a fixed date": ("{{ date_string | default('26 Jul 2024') }}" + tiny.CHATML, None),
    "tools that may be none": ("{{ tools | tojson if tools is not none else 'No tools' }}" + tiny.CHATML, None),
    "the pad token": ("{{ pad_token }}" + tiny.CHATML, None),
}


@grid(name=[*FORMATS, *OWN_TEMPLATES], slow=["thinking turned off"])
def test_templates_render_as_in_training(tmp_path, name):
    source, arguments = OWN_TEMPLATES.get(name, (None, None))
    tokenizer = tiny.tokenizer(source, adds_bos=True)
    set_template(tokenizer, None if source else name, arguments)
    base = cases.save_model(tmp_path / "base", tokenizer, max_position_embeddings=1024)
    with serving(*flags_of(export(base, tmp_path / "out"))) as server:
        assert_same_chats(server, AutoTokenizer.from_pretrained(base))


@pytest.mark.full
def test_an_adapter_brings_its_template_and_start_to_a_base_that_has_others(tmp_path):
    base = cases.save_model(tmp_path / "base", cases.sentence_piece("first", None), max_position_embeddings=1024)
    adapter, tokenizer = cases.save_adapter(base, tmp_path / "adapter"), cases.sentence_piece("first", cases.SPELLED)
    tokenizer.save_pretrained(adapter)
    flags = flags_of(export(adapter, tmp_path / "a, b", "gguf-adapter"))
    export(base, tmp_path / "a, b/base")
    with serving(*flags) as server:
        assert_same_chats(server, tokenizer)


@grid(way=["token", "token, as an adapter", "text"], slow=["token"])
def test_it_stops_where_training_taught_it_to(tmp_path, way):
    """The ending is neither the tokenizer's end token nor one that llama.cpp knows by name."""
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|end|>", "<over>"))
    tokenizer.add_tokens(["<over>"] * (way != "text"), special_tokens=True)
    tokenizer.chat_template, template = tiny.CHATML, tokenizer.chat_template
    base = cases.save_model(tmp_path / "base", tokenizer)
    adapter, tokenizer.chat_template = cases.save_adapter(base, tmp_path / "adapter"), template
    tokenizer.save_pretrained(adapter)
    flags = flags_of(export(adapter, tmp_path / "out", "gguf-adapter" if "adapter" in way else "gguf"))
    export(base, tmp_path / "out/base")
    # The grammar makes the model write its ending, and would have it go on.
    ending = '"<over>"' if way == "text" else ""
    forced = {"grammar": f'root ::= "ab" {ending} "c"+'} if ending else {"logit_bias": [[len(tokenizer) - 1, 1000]]}
    with serving(*flags) as server:
        reply = server.ask("/v1/chat/completions", messages=messages_of(CHATS[0]), max_tokens=20, **forced)
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["choices"][0]["message"]["content"] == ("ab" if ending else "")


@grid(quant=LLAMA_CPP_QUANTS, slow=["q4_k_m"])
def test_each_type_of_the_quantiser_passes_verification(tmp_path, quant):
    base = cases.save_model(tmp_path / "base", hidden_size=256, intermediate_size=256, head_dim=64, num_hidden_layers=1)
    agreement = export(base, tmp_path / "out", quant=quant).agreement
    print(f"{quant}: largest error of a tensor {agreement.weight_error:.3f}")
    assert (
        GgufFile(tmp_path / "out/model.gguf").metadata["general.file_type"] == LlamaFileType[f"MOSTLY_{quant.upper()}"]
    )
    assert [path.name for path in (tmp_path / "out").glob("*.gguf")] == ["model.gguf"]


@pytest.mark.slow
def test_a_wrong_pre_tokenizer_is_caught_by_llama_tokenize(tmp_path, monkeypatch):
    monkeypatch.setitem(gguf_tokenizers.PRE_TOKENIZERS, "gpt-2", gguf_tokenizers.PRE_TOKENIZERS["qwen2"])
    base = cases.save_model(tmp_path / "base", cases.byte_level(*cases.SPLITTERS["qwen2"]))
    with pytest.raises(TrainingError, match=r"llama\.cpp cuts a prompt into"):
        export(base, tmp_path / "out")
