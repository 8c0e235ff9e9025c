"""Tiny models and tokenizers of every kind that can go to GGUF."""

import json
import warnings

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedTokenizerFast
from transformers.models.qwen3_5 import tokenization_qwen3_5 as qwen3_5

from anytune.exports import job
from anytune.exports.destination import Destination
from anytune.exports.gguf import programs
from anytune.exports.gguf.tokenizer import AWKWARD_TEXT
from anytune.exports.options import Options
from benchmarks import tiny_models
from tests import oracle, tiny
from tests.families import FUSED, NEWER, linear_targets

# Rows of 64 and 96 values fill q8_0's blocks.
SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
WINDOW = 8


def _rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


_ORIGINAL = {"original_max_position_embeddings": 64}
_GEMMA = {"query_pre_attn_scalar": 24, "head_dim": 24, "sliding_window": WINDOW}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
_LONG_ROPE = {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 8.0, 9.0], "partial_rotary_factor": 0.5}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_DELTA = {
    "linear_value_head_dim": 16,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
}
_MINISTRAL3 = _rope("yarn", factor=16.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.4)
_MSCALE = {"rope_parameters": _MINISTRAL3["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.8}}
_GEMMA4 = {"global_head_dim": 32, "sliding_window": WINDOW}
FAMILIES = {
    "llama": {"family": "llama"},
    "llama with biases and wide heads": {"family": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "llama 3, tied": {
        "family": "llama",
        "tie_word_embeddings": True,
        **_rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    },
    "llama with linear rope": {"family": "llama", **_rope("linear", factor=4.0)},
    "llama with dynamic rope": {"family": "llama", **_rope("dynamic", factor=4.0)},
    "llama with yarn": {"family": "llama", **_rope("yarn", factor=4.0, **_ORIGINAL)},
    "mistral": {"family": "mistral", "sliding_window": 64},
    "ministral": {"family": "ministral", "sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"]},
    "ministral3": {"family": "ministral3", **_MINISTRAL3},
    "ministral3 with mscale": {"family": "ministral3", **_MSCALE},
    "mixtral": {"family": "mixtral", **_EXPERTS},
    "granite": FUSED["granite"] | {"attention_bias": True, "mlp_bias": True},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 4},
    "qwen2": {"family": "qwen2", **_rope("yarn", factor=4.0, **_ORIGINAL)},
    "qwen3": {"family": "qwen3", "head_dim": 24},
    "qwen3_moe": {"family": "qwen3_moe", **_EXPERTS, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "qwen3_5": NEWER["qwen3_5"]
    | _DELTA
    | _rope("yarn", factor=4.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], **_ORIGINAL),
    "qwen3_5_moe": NEWER["qwen3_5_moe"] | _DELTA | {"intermediate_size": ..., "linear_num_value_heads": 2},
    "lfm2": NEWER["lfm2"] | {"conv_bias": False},
    "lfm2_moe": NEWER["lfm2_moe"],
    "gemma": {"family": "gemma", "head_dim": 24},
    "gemma with the exact gelu": {"family": "gemma", "hidden_act": "gelu"},
    "gemma2": {"family": "gemma2", **_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3": {"family": "gemma3_text", **_GEMMA, "num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE},
    "gemma4": NEWER["gemma4"] | _GEMMA4,
    "gemma4 with experts": NEWER["gemma4 with experts"] | _GEMMA4,
    "gemma4_unified": NEWER["gemma4_unified"] | _GEMMA4 | {"final_logit_softcapping": None},
    "phi3": {"family": "phi3"},
    "phi3 with longrope": {"family": "phi3", **_ORIGINAL, **_rope("longrope", **_LONG_ROPE)},
    "phi4, tied": {"family": "phi3", "tie_word_embeddings": True, **_rope("default", partial_rotary_factor=0.75)},
    "olmo2": {"family": "olmo2"},
    "gpt2": {"family": "gpt2", "head_dim": ..., "num_key_value_heads": ..., "intermediate_size": ...},
}


def save_model(folder, tokenizer=None, family="llama", **config):
    tokenizer = tokenizer or tiny.tokenizer()
    sizes = {"vocab_size": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    if "vocab_size_per_layer_input" in config:
        config["vocab_size_per_layer_input"] = sizes["vocab_size"]
    tiny.model(family, **SIZES | sizes | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


# By multimodal type, the case of its text decoder.
WITH_TOWERS = {"gemma3": "gemma3", "gemma4": "gemma4 with experts", "mistral3": "ministral3", "qwen3_5": "qwen3_5"}


def save_with_towers(folder, kind):
    """In bf16, as they are published."""
    text = AutoModelForCausalLM.from_pretrained(save_model(folder, **FAMILIES[WITH_TOWERS[kind]]))
    config = tiny_models.save_tiny(kind, folder).config
    config.text_config, config.tie_word_embeddings = text.config, text.config.tie_word_embeddings
    model = AutoModelForMultimodalLM.from_config(config)
    model.get_decoder().load_state_dict(text.get_decoder().state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def save_adapter(base, folder, **options):
    """Written by PEFT, with a scale that is not 1."""
    config = json.loads((base / "config.json").read_bytes())
    if config.keys() & {"num_local_experts", "num_experts"}:
        # llama.cpp adapts no projection of all the layers' inputs.
        targets = r"(?!.*per_layer_model)" + linear_targets({"family": config["model_type"]})
        options = {"target_modules": targets} | options
    with warnings.catch_warnings(action="ignore"):
        return oracle.save_adapter(base, folder, **options)


# With combining marks.
MARKED = "\u0928\u092e\u0938\u094d\u0924\u0947"
TEXTS = (
    AWKWARD_TEXT,
    "1 12 123 1234 12345  67 3.14159 \u00b2\u00bd \u0663\u0664",
    "He's here, WE'LL see; they'RE camelCase/HTTPServer/\n/x",
    " leading,   inner\u00a0and trailing  ",
    "tabs\t\tand\r\nbreaks \n \n\n  end\n",
    "na\u00efve \u00dcber \u3053\u3093\u306b\u3061\u306f \U0001f468\u200d\U0001f469",
    MARKED,
)
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
_LLAMA3 += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = _TEKKEN.replace("}]+|[", f"}}]+{_CONTRACTION}|[").replace(r"}]*|\p{N}", f"}}]*{_CONTRACTION}|" + r"\p{N}{1,3}")


def _split(pattern, behaviour="isolated"):
    split = pre_tokenizers.Split(Regex(pattern), behaviour, invert=behaviour == "removed")
    return [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


# By llama.cpp's name: the pre-tokenizer's steps, and `ignore_merges`.
SPLITTERS = {
    "gpt-2": ([pre_tokenizers.ByteLevel(add_prefix_space=False)], False),
    "smollm": ([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)], False),
    "llama-bpe": (_split(_LLAMA3), True),
    "dbrx": (_split(_LLAMA3, "removed"), False),
    "qwen2": (_split(_LLAMA3.replace("{1,3}", "")), False),
    "qwen35": (_split(qwen3_5.PRETOKENIZE_REGEX), False),
    "tekken": (_split(_TEKKEN), True),
    "gpt-4o": (_split(_GPT4O, "removed"), False),
}


def _wrapped(backend, template, adds_bos):
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def byte_level(steps, ignore_merges=False, template=tiny.CHATML, adds_bos=False):
    """Its merges are learnt from uncut text, so the ids show each place where a text is cut."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    specials, alphabet = ["<s>", "</s>", "<|start|>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([text[x : x + 3] for text in TEXTS for x in range(len(text))], trainer)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return _wrapped(backend, template, adds_bos)


def sentence_piece(scheme, template, added=("<|start|>", "<|end|>"), rstrip=False):
    """As transformers converts one: every way to cut a token in two is a merge, ranked as that token is."""
    text = " ".join((*tiny.WORDS, "user", "assistant", "[INST] <|user|>", *TEXTS[:4])).replace(" ", "\u2581")
    pieces = {text[x : x + size] for size in (1, 2, 3) for x in range(len(text))}
    pieces = sorted((x for x in pieces if x.replace("\u2581", "").isascii() and x.isprintable()), key=lambda x: x[::-1])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [(x[:cut], x[cut:]) for x in pieces for cut in range(1, len(x)) if x[:cut] in pieces and x[cut:] in pieces]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    if scheme in ("first", "always"):
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        prepend = [normalizers.Prepend("\u2581")] * (scheme == "regardless")
        backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", "\u2581")])
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.add_special_tokens(tokens[:2])
    backend.add_special_tokens([AddedToken(x, rstrip=rstrip and x != "<|endoftext|>") for x in ("</s>", *added)])
    # As Gemma's has.
    backend.add_tokens([AddedToken("\u2581\u2581", normalized=False)] * (scheme == "never"))
    return _wrapped(backend, template, adds_bos=True)


WITH_BOS = "{{ bos_token }}" + tiny.CHATML
SPELLED = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
# The arguments of `sentence_piece`.
SENTENCE_PIECES = {
    "Gemma's": ("never", WITH_BOS),
    "Llama 2's": ("first", WITH_BOS),
    "TinyLlama's, whose chats start with text": ("first", SPELLED),
    "the older Llama's": ("regardless", WITH_BOS),
    "one that always has a space": ("always", WITH_BOS),
    "Phi-3's": (
        "regardless",
        tiny.CHATML.replace("|>{{ m.role }}", "|>\n"),
        ("<|start|>", "<|end|>", "<|endoftext|>"),
        True,
    ),
    "a base model's": ("first", None),
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Beside it lies "base". Tests must change neither."""
    folder = tmp_path_factory.mktemp("gguf")
    return save_adapter(save_model(folder / "base"), folder / "adapter")


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setattr(programs, "is_installed", lambda program: False)


def export(name, out, to="gguf", quant=None, base=None, **loading):
    """What the command does, with its result."""
    options = Options(
        str(name), to, str(out), quant, base and str(base), None, {"device": "cpu", "precision": "fp32"} | loading
    )
    return job.export(options, Destination(str(out), overwrite=False)).written
