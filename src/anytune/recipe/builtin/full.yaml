# Train every weight, at the lower rate that this needs.
model: HuggingFaceTB/SmolLM2-360M-Instruct
method: full
batch_size: 32
eval_split: 0.05
out: runs/full
