# Long worked answers, with a higher rank.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rank: 64
alpha: 16
rslora: true
eval_split: 0.02
out: runs/reasoning
