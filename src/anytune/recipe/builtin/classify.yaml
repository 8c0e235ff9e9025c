# Short answers from a fixed set, such as labels or intents.
model: HuggingFaceTB/SmolLM2-360M-Instruct
train_on: last
classify: true
epochs: 3
lr: 4.0e-4
eval_split: 0.1
keep_best: true
out: runs/classify
