# Prefer the chosen answer of each pair, with DPO. Pass --init-adapter to go on from an SFT run, or --model.
objective: dpo
lr: 5.0e-5
eval_split: 0.05
keep_best: true
out: runs/dpo
