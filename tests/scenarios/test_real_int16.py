"""int16's gradient on real checkpoints, whose activations have outliers that random models lack."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from anytune.cli.chat import DEMO_RECIPE
from anytune.data.examples import Example
from tests import oracle, tiny
from tests.int16 import assert_int16_is_near, gradient_errors, on_x86

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("online"), on_x86]


@pytest.mark.parametrize("base", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "gpt2"])
def test_the_whole_lora_gradient(base, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16, lora_alpha=32)
    adapted = get_peft_model(oracle.base_model(base), config)
    for name, parameter in adapted.named_parameters():
        if ".lora_B." in name:
            # About the size that B has after a short run.
            torch.nn.init.normal_(parameter, std=0.005)
    adapted.save_pretrained(tmp_path)
    del adapted
    chats, tokenizer = tiny.read_jsonl(Path(DEMO_RECIPE["data"]))[:2], AutoTokenizer.from_pretrained(base)
    texts = ["\n".join(chat.values()) for chat in chats]
    rows = [Example("", ids, ids) for ids in tokenizer(texts)["input_ids"]]
    print(f"{base}, rows of {[len(row.input_ids) for row in rows]} tokens:", end=" ")
    assert_int16_is_near(gradient_errors(base, tmp_path, rows))
