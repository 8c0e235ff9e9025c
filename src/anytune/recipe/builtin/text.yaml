# Go on pre-training on plain text, such as the documents of a field.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rank: 64
alpha: 16
rslora: true
min_steps: 40
eval_split: 0.02
keep_best: true
out: runs/text
