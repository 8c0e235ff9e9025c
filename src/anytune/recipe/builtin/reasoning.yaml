# Long worked answers, with a higher rank.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rank: 64
alpha: 16
rslora: true
min_steps: 40
eval_split: 0.02
keep_best: true
out: runs/reasoning
