"""QLoRA in a hand-written loop: python examples/own_loop.py [MODEL] [OUT]"""

import sys

import torch

import anytune

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "own-loop-adapter"

model, tokenizer = anytune.load(name, quantize="nf4")
model = anytune.add_lora(model, rank=16, alpha=32, dropout=0.05).train()
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)

texts = ["The harbour opens at dawn.", "The ferry leaves from the north pier, once every hour."]
batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

for step in range(1, 11):
    loss = model(**batch, labels=labels).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

anytune.save_adapter(model, out)
