# DoRA at a low rank, for a small adapter.
model: HuggingFaceTB/SmolLM2-360M-Instruct
method: dora
rank: 8
alpha: 16
epochs: 2
min_steps: 40
eval_split: 0.05
keep_best: true
out: runs/dora
