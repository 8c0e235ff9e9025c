"""Tiny random Llamas in the original format that Meta publishes, and their logits as Meta defines them."""

import base64
import io
import json
import random

import sentencepiece
import torch
import torch.nn.functional as F

from tests import tiny

_SHARD_AXES = {"wq": 0, "wk": 0, "wv": 0, "wo": 1, "w1": 0, "w2": 1, "w3": 0, "output": 0}
_LLAMA_2_RULES = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def sentencepiece_model(rules=_LLAMA_2_RULES):
    draw, file = random.Random(0), io.BytesIO()
    lines = [draw.choice([" ", " ", "  ", "    "]).join(draw.choices(tiny.WORDS, k=9)) for _ in range(60)]
    sizes = {"vocab_size": 330, "hard_vocab_limit": False, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **sizes, **rules)
    return file.getvalue()


def tiktoken_ranks():
    starts = (word[:end].encode() for x in tiny.WORDS for word in (x, f" {x}") for end in range(2, len(word) + 1))
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *sorted(starts, key=len)])
    return {token: rank for rank, token in enumerate(tokens)}


def save_original_llama(folder, shards=1, version=2, dtype=torch.float32, tied=False, **params):
    """`version` is 2, 3 or 3.1, and `params` go to params.json. The weights do not depend on `shards`."""
    folder.mkdir(parents=True, exist_ok=True)
    usual = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32, "norm_eps": 1e-5}
    if version == 2:
        content = sentencepiece_model()
        tokens = len(sentencepiece.SentencePieceProcessor(model_proto=content))
    else:
        content = b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in tiktoken_ranks().items())
        tokens = len(tiktoken_ranks()) + 256
        usual |= {"ffn_dim_multiplier": 1.3, "rope_theta": 500000.0} | (
            {"use_scaled_rope": True} if version > 3 else {}
        )
    tokens += -tokens % 4
    params = usual | {"vocab_size": -1 if version == 2 else tokens} | params
    (folder / "tokenizer.model").write_bytes(content)
    (folder / "params.json").write_text(json.dumps(params), encoding="utf-8")
    weights = {key: x.to(dtype) for key, x in _weights(params, tokens, tied).items()}
    axes = _SHARD_AXES | {"tok_embeddings": 1 if version == 2 else 0}
    for number in range(shards):
        cut = {key: axes.get(key.split(".")[-2]) for key in weights}
        shard = {
            key: x if cut[key] is None else x.chunk(shards, cut[key])[number].clone() for key, x in weights.items()
        }
        unused = {"rope.freqs": torch.ones(params["dim"] // params["n_heads"] // 2)} if version == 2 else {}
        torch.save(shard | unused, folder / f"consolidated.{number:02}.pth")
    return folder


def _weights(params, tokens, tied):
    width, step = params["dim"], params["multiple_of"]
    hidden = -(-int(params.get("ffn_dim_multiplier", 1) * int(8 * width / 3)) // step) * step
    keys = width // params["n_heads"] * (params["n_kv_heads"] or params["n_heads"])
    layer = {"attention.wq": (width, width), "attention.wk": (keys, width), "attention.wv": (keys, width)}
    layer |= {"attention.wo": (width, width), "attention_norm": (width,), "ffn_norm": (width,)}
    layer |= {
        "feed_forward.w1": (hidden, width),
        "feed_forward.w2": (width, hidden),
        "feed_forward.w3": (hidden, width),
    }
    shapes = {"tok_embeddings": (tokens, width), "norm": (width,), "output": (tokens, width)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(params["n_layers"]) for name, shape in layer.items()}
    draw = torch.Generator().manual_seed(0)
    weights = {
        f"{x}.weight": torch.randn(shape, generator=draw) * 0.15 + (len(shape) == 1) for x, shape in shapes.items()
    }
    return weights | ({"output.weight": weights["tok_embeddings.weight"]} if tied else {})


def original_logits(folder, ids, factor=None):
    """The logits of a checkpoint in one shard. RoPE rotates a head's neighbouring values as complex numbers."""
    params = json.loads((folder / "params.json").read_bytes())
    weights = {key.removesuffix(".weight"): x.float() for key, x in torch.load(folder / "consolidated.00.pth").items()}
    size = params["dim"] // params["n_heads"]
    speeds = params.get("rope_theta", 1e4) ** -(torch.arange(0, size, 2) / size)
    if factor:
        # Waves that turn under once in the first context are slowed, and those that turn four times are kept.
        kept = ((8192 * speeds / (2 * torch.pi) - 1) / 3).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / factor)
    turns = torch.exp(1j * torch.outer(torch.arange(len(ids)), speeds))

    def normed(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[name], params["norm_eps"])

    def turned(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turns).flatten(-2)

    x = weights["tok_embeddings"][ids]
    for layer in (f"layers.{i}." for i in range(params["n_layers"])):
        h = normed(x, f"{layer}attention_norm")
        q, k, v = ((h @ weights[f"{layer}attention.w{y}"].T).unflatten(1, (-1, size)).transpose(0, 1) for y in "qkv")
        mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ weights[f"{layer}attention.wo"].T
        h = normed(x, f"{layer}ffn_norm")
        gate, down, up = (weights[f"{layer}feed_forward.w{i}"] for i in (1, 2, 3))
        x = x + (F.silu(h @ gate.T) * (h @ up.T)) @ down.T
    return normed(x, "norm") @ weights["output"].T
