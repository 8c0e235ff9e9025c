"""How near to the unquantised model a real one starts, with LoftQ and without."""

from pathlib import Path

import pytest
import torch

import anytune
from anytune.cli.chat import DEMO_RECIPE
from tests import tiny

pytestmark = pytest.mark.full


@torch.no_grad()
def predictions(quantize, **adapter):
    model, tokenizer = anytune.load(DEMO_RECIPE["model"], quantize=quantize, precision="fp32", device="cpu")
    model = anytune.add_lora(model, seed=0, **adapter) if adapter else model
    rows = tiny.read_jsonl(Path(DEMO_RECIPE["data"]))[:16]
    turns = [zip(("user", "assistant"), row.values(), strict=True) for row in rows]
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
    ids = [torch.tensor([tokenizer.apply_chat_template(chat, return_dict=False)]) for chat in chats]
    return torch.cat([model(row).logits[0].log_softmax(-1) for row in ids])


def test_loftq_starts_nearer_than_plain_nf4(online):
    exact = predictions("none")
    starts = (predictions("nf4", **keys) for keys in ({}, *({"init": "loftq", "rank": rank} for rank in (16, 64))))
    plain, low, high = ((exact.exp() * (exact - start)).sum(-1).mean().item() for start in starts)
    print(f"KL from the unquantised model: NF4 {plain:.3f}, LoftQ at rank 16 {low:.3f}, at rank 64 {high:.3f}")
    assert high < low < plain
