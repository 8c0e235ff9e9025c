"""TRL's SFTTrainer and a PEFT model, sped up by one line: python examples/sft_trainer.py [MODEL] [OUT]"""

import sys

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import anytune

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "sft-adapter"

base = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
model = anytune.speed_up(model, precision="auto")

rows = Dataset.from_dict({"text": ["The harbour opens at dawn.", "The ferry leaves from the north pier."] * 4})
# speed_up has chosen the precision, so the trainer needs no autocast.
config = SFTConfig(out, max_steps=10, learning_rate=1e-3, logging_steps=1, bf16=False, report_to="none")
trainer = SFTTrainer(model, config, train_dataset=rows)
trainer.train()
trainer.save_model(out)
