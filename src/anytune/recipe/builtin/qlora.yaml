# Teach from chats in the least memory, with a 4-bit base and an 8-bit optimiser.
model: HuggingFaceTB/SmolLM2-360M-Instruct
quantize: nf4
optimizer: adamw8bit
epochs: 2
min_steps: 40
eval_split: 0.05
keep_best: true
out: runs/qlora
