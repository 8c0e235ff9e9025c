"""DPO in a hand-written loop, with no second model: python examples/dpo.py [MODEL] [OUT]"""

import sys

import torch

import anytune

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
out = sys.argv[2] if len(sys.argv) > 2 else "dpo-adapter"
beta = 0.1

model, tokenizer = anytune.load(name)
model = anytune.add_lora(model, rank=16, alpha=32, seed=0).train()
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-4)

# A question, the chosen answer and the rejected one.
pairs = [
    ("When does the harbour open?", "At dawn.", "Ask someone else."),
    ("Where does the ferry leave from?", "From the north pier, once every hour.", "From the water."),
]
input_ids, labels = [], []
for question, *answers in pairs:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for answer in answers:
        completion = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
        input_ids.append(prompt + completion)
        labels.append([-100] * len(prompt) + completion)


def answer_logprobs(adapter):
    """[pairs, 2]. A pair's prompt is computed once for both of its answers."""
    rows = anytune.logprobs(model, input_ids, labels, adapter=adapter)
    return torch.stack([row.sum() for row in rows]).view(-1, 2)


for step in range(1, 11):
    chosen, rejected = (answer_logprobs("current") - answer_logprobs("start")).unbind(dim=1)
    loss = -torch.nn.functional.logsigmoid(beta * (chosen - rejected)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.5f}")

anytune.save_adapter(model, out)
