"""Tiny random models, a tokenizer and rows, all made on the spot."""

import json
import random
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from anytune.data.examples import Example
from anytune.hardware.device import describe

WORDS = ("the", "ship", "sails", "north", "and", "gulls", "follow", "over", "cold", "grey", "water", "at", "dawn")
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 331
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def tokenizer(template=CHATML, adds_bos=False):
    """Byte-level BPE, so that it encodes any text. Its pad token is its end token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS), "user", "assistant", "system"], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|end|>", pad_token="<|end|>", chat_template=template
    )


def model(family="llama", **config):
    """A value of ... leaves a size at the family's own default."""
    sizes = {key: value for key, value in (_SIZES | config).items() if value is not ...}
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    with torch.no_grad():
        # The usual start has zero biases, norms of one and flat attention, which would hide faults.
        for parameter in built.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
        for name, tensor in built.state_dict().items():
            if name.endswith(("layer_scalar", "expert_bias")):
                tensor.add_(torch.randn_like(tensor), alpha=0.15)
            # A state would otherwise be forgotten within a token or two.
            elif name.endswith("linear_attn.A_log"):
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        # Gemma 4 leaves the scale of its scores to its norms. Without one, rounding would decide what a token sees.
        for module in built.modules():
            if hasattr(module, "is_kv_shared_layer") and module.scaling == 1:
                module.q_norm.weight.mul_(module.head_dim**-0.5)
    return built


def save_model(folder, family="llama", dtype=torch.float32, **config):
    model(family, **config).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def chats(count, seed=0):
    """Chats of very uneven lengths, with one or two answers each."""
    draw = random.Random(seed)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.choice([1, 2, 5, 9, 23])))}

    return [{"messages": [turn(role) for role in ("user", "assistant") * draw.choice([1, 1, 2])]} for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return ((actual - expected).norm() / expected.norm()).item()


def skip_unless_supported(device, dtype):
    if dtype == torch.bfloat16 and device.type != "cpu" and not describe(device).native_bf16:
        pytest.skip("this GPU has no bf16")


@contextmanager
def own_code_calls(model, *endings):
    """A list that gains a module's name whenever it is called. A hook would itself turn the fast path off."""
    names, calls = {module: name for name, module in model.named_modules() if name.endswith(endings)}, []

    def note(module, _):
        if module in names:
            calls.append(names[module])

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield calls


def random_tree(draw):
    """Rows that start with any part of an earlier row: forks, continuations, prefixes and copies.

    Each has its own targets, which may be shared tokens.
    """
    rows = []
    for _ in range(draw.randint(2, 9)):
        parent = draw.choice(rows).input_ids if rows and draw.random() < 0.85 else []
        tokens = parent[: draw.choice([len(parent), draw.randint(0, len(parent))])]
        tokens += draw.choices(range(VOCABULARY), k=max(draw.choice([0, 1, 3, 11, 24]), 2 - len(tokens)))
        share, surely = draw.choice([0, 0.3, 1]), draw.randrange(1, len(tokens))
        labels = [token if draw.random() < share or i == surely else -100 for i, token in enumerate(tokens)]
        rows.append(Example(f"row {len(rows)}", tokens, labels))
    return rows
