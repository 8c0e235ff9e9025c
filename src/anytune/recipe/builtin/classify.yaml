# Short answers from a fixed set, such as labels or intents.
model: HuggingFaceTB/SmolLM2-360M-Instruct
train_on: last
classify: true
epochs: 3
min_steps: 60
metrics: [accuracy, f1]
eval_split: 0.1
keep_best: true
out: runs/classify
