# Ten small steps, to see that a model and its data train at all.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_rows: 40
batch_size: 4
max_steps: 10
samples: 0
out: runs/quick
