# Long worked answers, with a higher rank.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rank: 64
alpha: 16
rslora: true
lr: 1.0e-4
eval_split: 0.02
out: runs/reasoning
